//! One seed's cluster: its faults, and what must hold after every step and at the end.

use std::cell::RefCell;
use std::hash::Hasher;
use std::rc::Rc;
use std::time::Duration;

use kaon_schema::message::Masters;
use kaon_schema::{MilliCpus, Policy, Range, Resources};

use crate::agent::Agent;
use crate::client::Client;
use crate::disk::Disk;
use crate::master::{AGENT_TIMEOUT, Master};
use crate::net::{Event, Net, Node};
use crate::truth::{ENDLESS_US, Plan, Truth};

/// How long faults go on, and how long all work then has to end.
const STORM: Duration = Duration::from_secs(12);
const CALM: Duration = Duration::from_secs(1200);
const MOST_EVENTS: u64 = 500_000;

/// The numbers of the world's own wakes. Higher ones restart an agent.
const FAULT: u64 = 0;
const START_MASTER: u64 = 1;
const MEND_DISK: u64 = 2;
const TICK: u64 = 3;
const LOOK_OUT: u64 = 4;
const END_DEPOSED: u64 = 5;
const START_AGENT: u64 = 6;

/// What a seed did.
#[derive(Debug, PartialEq, Eq)]
pub struct Summary {
    pub events: u64,
    digest: u64,
}

struct World {
    net: Net,
    disk: Disk,
    master: Option<Master>,
    /// A leader whose lease has run out, and that doesn't know it yet.
    deposed: Option<Master>,
    epoch: u32,
    /// Each one's cpus, and its last start if that lives.
    agents: Vec<(u32, Option<Agent>)>,
    incarnation: u64,
    clients: Vec<Client>,
    truth: Rc<RefCell<Truth>>,
    events: u64,
}

/// Panics if a promise is broken.
pub fn simulate(seed: u64, trace: bool) -> Summary {
    let mut net = Net::new(seed, trace);
    let truth = Rc::new(RefCell::new(Truth::new(net.rng.u8(..3) == 0)));
    let agents = Vec::from_iter((0..net.rng.usize(1..=3)).map(|_| (net.rng.u32(2..=4), None)));
    let clients = (0..net.rng.usize(1..=3))
        .map(|_| Client::start(Plan::new(&mut net.rng), false, &truth, &mut net))
        .collect();
    let starts = (START_AGENT..).take(agents.len()).chain([START_MASTER, FAULT]);
    starts.for_each(|wake| net.wake(Node::World, Duration::ZERO, wake));
    let mut world = World {
        disk: Disk::new(net.rng.bool()),
        net,
        master: None,
        deposed: None,
        epoch: 0,
        agents,
        incarnation: 0,
        clients,
        truth,
        events: 0,
    };
    if trace {
        println!("gentle: {}; {:#?}", world.truth.borrow().is_gentle, world.truth.borrow().plans);
    }

    world.run_until("all work to end", |world| {
        world.net.now > STORM && world.clients.iter().all(Client::is_done)
    });
    world.run_until("no process and no lease to be left", World::is_clear);
    // Only if the allocator has leaked nothing either can one job have every cpu.
    let count = world.agents.iter().map(|&(cpus, _)| cpus).sum::<u32>();
    let policy = Policy { needs: Resources::new(MilliCpus::whole(1), 0), ..Policy::default() };
    let probe = Plan {
        is_detached: true,
        has_inputs: false,
        indexes: Range::upto(count.into()),
        policy,
        longest_task_us: ENDLESS_US,
        failing: u64::MAX,
        by_index: None,
    };
    world.clients.push(Client::start(probe, true, &world.truth, &mut world.net));
    world.run_until("one job to get every cpu", |world| world.truth.borrow().running() == count);
    Summary { events: world.events, digest: world.net.digest.finish() }
}

impl World {
    fn run_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let deadline = self.net.now.max(STORM) + CALM;
        self.net.wake(Node::World, STORM, TICK);
        while !holds(self) {
            assert!(self.net.now < deadline && self.events < MOST_EVENTS, "waited in vain for {what}");
            let (node, event) = self.net.next().expect("heartbeats never end");
            self.events += 1;
            self.step(node, event);
        }
    }

    fn is_clear(&self) -> bool {
        self.truth.borrow().running() == 0
            && self.agents.iter().all(|(_, agent)| agent.as_ref().is_some_and(|agent| agent.cpus().1 == 0))
    }

    fn step(&mut self, node: Node, event: Event) {
        let Self { net, master, deposed, truth, .. } = self;
        match (node, event) {
            // Whoever has spoken to a new leader never goes back, and these clients don't wait for a welcome.
            (Node::Client(at), event) => self.clients[at].on_event(event, master.as_mut(), net),
            (Node::AgentShard(at, _) | Node::Launcher(at, _) | Node::Dialer(at), event) => {
                let agent = self.agents[at].1.as_mut().expect("the dead get no events");
                let wrong = deposed.as_mut().filter(|it| it.stalled_until <= net.now && net.rng.u8(..4) == 0);
                agent.on_event(node, event, wrong.or(master.as_mut()), &mut truth.borrow_mut(), net);
                let ((cpus, held), running) = (
                    agent.cpus(),
                    agent.launchers.iter().flatten().map(|it| it.running_milli_cpus()).sum::<u64>(),
                );
                assert!(
                    running <= held && held <= cpus,
                    "agent {at} is over-committed: {running} in {held} of {cpus}"
                );
                if agent.is_stopping && agent.launchers.iter().all(Option::is_none) {
                    self.kill_agent(at);
                }
            }
            (Node::World, Event::Wake(FAULT)) => self.strike(),
            (Node::World, Event::Wake(START_MASTER)) => {
                self.epoch += 1;
                *master = Master::start(self.epoch, net.rng.u32(1..=3), &self.disk, net);
                if master.is_none() {
                    net.wake(Node::World, Duration::from_millis(200), START_MASTER);
                } else if let Some(deposed) = deposed {
                    let delays =
                        [net.delay(600), net.delay(600) + deposed.stalled_until.saturating_sub(net.now)];
                    net.wake(Node::World, delays[0], LOOK_OUT);
                    net.wake(Node::World, delays[0] + delays[1], END_DEPOSED);
                }
            }
            (Node::World, Event::Wake(LOOK_OUT)) => self.look_out(),
            (Node::World, Event::Wake(END_DEPOSED)) => {
                deposed.take().inspect(|old| net.kill(|node| Master::epoch_of(node) == Some(old.epoch)));
            }
            (Node::World, Event::Wake(MEND_DISK)) => self.disk.mend(),
            (Node::World, Event::Wake(TICK)) => {}
            (Node::World, Event::Wake(number)) => {
                let at = (number - START_AGENT) as usize;
                self.incarnation += 1;
                self.agents[at].1 = Some(Agent::start(at, self.incarnation, self.agents[at].0, net));
            }
            (_, event) => {
                let owner =
                    master.iter_mut().chain(deposed).find(|it| Master::epoch_of(node) == Some(it.epoch));
                owner.expect("the dead get no events").on_event(node, event, net)
            }
        }
    }

    /// Every peer hears from a standby that the deposed leader's epoch is over.
    fn look_out(&mut self) {
        let Some(old) = self.deposed.as_ref().map(|it| it.epoch) else { return };
        let news = Masters { epoch: old + 1, ..Masters::default() };
        self.agents.iter_mut().flat_map(|(_, agent)| agent).for_each(|agent| agent.leadership.learn(&news));
        let conns = self.net.conns_between(|_| true, |peer| Master::epoch_of(peer) == Some(old));
        conns.into_iter().for_each(|conn| self.net.shut_down(conn));
    }

    fn strike(&mut self) {
        let Self { net, master, truth, .. } = self;
        let longest_us = if net.rng.bool() { 100_000 } else { 3_000_000 };
        let (next, time) =
            (Duration::from_micros(net.rng.u64(..longest_us)), Duration::from_millis(net.rng.u64(..7000)));
        if net.now + next < STORM {
            net.wake(Node::World, next, FAULT);
        }
        let (at, kinds) = (net.rng.usize(..self.agents.len()), if truth.borrow().is_gentle { 7 } else { 13 });
        let fault = net.rng.u8(..kinds);
        if net.trace {
            println!("{:?} fault {fault}, on agent {at} or for {time:?}", net.now);
        }
        let is_agents_link = |node| matches!(node, Node::AgentShard(it, _) if it == at);
        let to_master = |net: &Net, is_peer: &dyn Fn(Node) -> bool| {
            net.conns_between(|node| Master::epoch_of(node).is_some(), is_peer)
        };
        self.disk.etcd.iter().filter(|_| net.rng.bool()).for_each(|etcd| etcd.deliver_late_writes());
        match (fault, master.as_mut(), self.agents[at].1.as_mut()) {
            // It is paused, or cut off from etcd, and another is elected.
            (0 | 1, Some(leader), _) if self.disk.etcd.is_some() && self.deposed.is_none() => {
                leader.stall(time * fault.into(), net);
                self.deposed = master.take();
                net.wake(Node::World, time / 8, START_MASTER);
            }
            (0..=2, Some(&mut Master { epoch, .. }), _) => {
                *master = None;
                net.kill(|node| Master::epoch_of(node) == Some(epoch));
                net.wake(Node::World, time / [1, 100][usize::from(fault > 0)], START_MASTER);
            }
            (3, Some(master), _) => master.stall(time, net),
            (4, Some(_), _) => {
                self.disk.fail(&mut net.rng);
                net.wake(Node::World, time / 4, MEND_DISK);
            }
            (5, ..) => to_master(net, &|node| matches!(node, Node::Client(_)))
                .into_iter()
                .for_each(|conn| net.reset(conn)),
            (6, _, Some(agent)) if !agent.is_stopping => agent.retire(net),
            (7, ..) => net
                .rng
                .clone()
                .choice(to_master(net, &is_agents_link))
                .into_iter()
                .for_each(|conn| net.reset(conn)),
            (8, ..) => {
                net.partitions.insert(at, net.now + time);
                let doomed =
                    to_master(net, &is_agents_link).into_iter().filter(|_| time > AGENT_TIMEOUT * 3 / 2);
                doomed.for_each(|conn| net.reset(conn));
            }
            (9 | 10, _, Some(_)) => self.kill_agent(at),
            (11, _, Some(agent)) if !agent.is_stopping => {
                agent.kill_launcher(net.rng.u32(..2), &mut truth.borrow_mut(), net)
            }
            (12, _, Some(agent)) if !agent.is_stopping => agent.stop(net),
            _ => {}
        }
    }

    fn kill_agent(&mut self, at: usize) {
        let launchers = self.agents[at].1.take().into_iter().flat_map(|agent| agent.launchers).flatten();
        launchers.for_each(|launcher| launcher.die(&mut self.truth.borrow_mut()));
        self.net.kill(|node| Agent::has(at, node));
        let time = self.net.delay(8000);
        self.net.wake(Node::World, time, START_AGENT + at as u64);
    }
}
