//! One seed's cluster: its faults, and what must hold after every step and at the end.

use std::cell::RefCell;
use std::hash::Hasher;
use std::rc::Rc;
use std::time::Duration;

use kaon_schema::message::Masters;
use kaon_schema::{MilliCpus, Policy, Range, Resources};

use crate::agent::SimAgent;
use crate::direct_client::SimDirectClient;
use crate::disk::SimDisk;
use crate::master::{AGENT_TIMEOUT, SimMaster};
use crate::net::{Net, SimEvent, SimNode};
use crate::script::ScriptedClient;
use crate::truth::{ENDLESS_US, JobKind, JobPlan, Truth};
use crate::{job_client, service_client};

/// How long faults go on, and how long all work then has to end.
const FAULT_TIME: Duration = Duration::from_secs(12);
const RECOVERY_TIME: Duration = Duration::from_secs(1200);
const MOST_EVENTS: u64 = 500_000;

/// The numbers of the world's own wakes. Higher ones restart an agent.
const FAULT: u64 = 0;
const START_MASTER: u64 = 1;
const MEND_DISK: u64 = 2;
const TICK: u64 = 3;
const ANNOUNCE_LEADER: u64 = 4;
const END_DEPOSED: u64 = 5;
const START_AGENT: u64 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum SimFault {
    /// From etcd, so that another is elected. With no etcd, this kills it for long, and the next one briefly.
    CutOffLeader,
    PauseLeader,
    KillMaster,
    StallMaster,
    FailDisk,
    ResetClientLinks,
    RetireAgent,
    ReloadAgent,
    ResetAgentLink,
    PartitionAgent,
    KillAgent,
    KillLauncher,
    StopAgent,
    /// An agent's executors and instances.
    CrashProcesses,
    StopDirectClient,
}

/// One that is here twice is twice as likely.
const FAULTS: [SimFault; 18] = {
    use SimFault::*;
    [
        CutOffLeader,
        PauseLeader,
        KillMaster,
        StallMaster,
        FailDisk,
        ResetClientLinks,
        RetireAgent,
        ReloadAgent,
        ReloadAgent,
        ReloadAgent,
        ResetAgentLink,
        PartitionAgent,
        KillAgent,
        KillAgent,
        KillLauncher,
        StopAgent,
        CrashProcesses,
        StopDirectClient,
    ]
};
/// This many, from the first, may cost no task anything.
const GENTLE_FAULTS: usize = 10;

/// What a seed did.
#[derive(Debug, PartialEq, Eq)]
pub struct SeedSummary {
    pub events: u64,
    /// Of each kind of work.
    pub starts: [u32; 6],
    digest: u64,
}

struct SimWorld {
    net: Net,
    disk: SimDisk,
    master: Option<SimMaster>,
    /// A leader whose lease has run out, and that doesn't know it yet.
    deposed: Option<SimMaster>,
    epoch: u32,
    /// Each one's cpus, and its last start if that lives.
    agents: Vec<(u32, Option<SimAgent>)>,
    incarnation: u64,
    clients: Vec<ScriptedClient>,
    direct_clients: Vec<SimDirectClient>,
    truth: Rc<RefCell<Truth>>,
    events: u64,
}

/// Panics if a promise is broken.
pub fn simulate(seed: u64, trace: bool) -> SeedSummary {
    let mut net = Net::new(seed, trace);
    let truth = Rc::new(RefCell::new(Truth::new(net.rng.u8(..3) == 0)));
    let agents = Vec::from_iter((0..net.rng.usize(1..=3)).map(|_| (net.rng.u32(2..=4), None)));
    let (mut clients, mut direct_clients) = (Vec::new(), Vec::new());
    for _ in 0..net.rng.usize(1..=3) {
        let plan = JobPlan::new(&mut net.rng);
        match plan.kind {
            JobKind::Detached | JobKind::Attached => {
                clients.push(job_client::start(plan, false, &truth, &mut net))
            }
            JobKind::Direct | JobKind::Pool => {
                direct_clients.push(SimDirectClient::start(plan, &mut truth.borrow_mut(), &mut net))
            }
        }
    }
    for _ in 0..net.rng.usize(..=2) {
        direct_clients.push(SimDirectClient::start_in_task(&mut truth.borrow_mut(), &mut net));
    }
    if net.rng.u8(..3) == 0 {
        clients.push(service_client::start(&truth, &mut net));
    }
    let starts = (START_AGENT..).take(agents.len()).chain([START_MASTER, FAULT]);
    starts.for_each(|wake| net.wake(SimNode::World, Duration::ZERO, wake));
    let mut world = SimWorld {
        disk: SimDisk::new(net.rng.bool()),
        net,
        master: None,
        deposed: None,
        epoch: 0,
        agents,
        incarnation: 0,
        clients,
        direct_clients,
        truth,
        events: 0,
    };
    if trace {
        println!("gentle: {}; {:#?}", world.truth.borrow().is_gentle, world.truth.borrow().plans);
    }

    world.run_until("all work to end", |world| {
        world.net.now > FAULT_TIME
            && world.clients.iter().all(ScriptedClient::is_done)
            && world.direct_clients.iter().all(SimDirectClient::is_done)
    });
    world.run_until("no process and no lease to be left", SimWorld::is_clear);
    // One job can get every cpu only if the allocator has leaked nothing either.
    let count = world.agents.iter().map(|&(cpus, _)| cpus).sum::<u32>();
    let policy = Policy { needs: Resources::new(MilliCpus::whole(1), 0), ..Policy::default() };
    let probe = JobPlan {
        kind: JobKind::Detached,
        has_inputs: false,
        indexes: Range::upto(count.into()),
        policy,
        longest_task_us: ENDLESS_US,
        failing: u64::MAX,
        by_index: None,
    };
    world.clients.push(job_client::start(probe, true, &world.truth, &mut world.net));
    world.run_until("one job to get every cpu", |world| world.truth.borrow().running() == count);
    let starts = world.truth.borrow().starts;
    SeedSummary { events: world.events, starts, digest: world.net.digest.finish() }
}

impl SimWorld {
    fn run_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        let deadline = self.net.now.max(FAULT_TIME) + RECOVERY_TIME;
        self.net.wake(SimNode::World, FAULT_TIME, TICK);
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

    fn step(&mut self, node: SimNode, event: SimEvent) {
        let Self { net, master, deposed, truth, .. } = self;
        match (node, event) {
            // Whoever has spoken to a new leader never goes back, and these clients don't wait for a welcome.
            (SimNode::Client(_) | SimNode::ServiceClient, event) => {
                let client = self.clients.iter_mut().find(|it| it.node() == node).expect("it was started");
                client.on_event(event, master.as_mut(), net);
            }
            (SimNode::DirectClient(_), event) => {
                let client =
                    self.direct_clients.iter_mut().find(|it| it.node() == node).expect("it was started");
                let mut agents = Vec::from_iter(self.agents.iter_mut().flat_map(|(_, agent)| agent));
                client.on_event(event, master.as_mut(), &mut agents, &truth.borrow(), net);
            }
            (SimNode::AgentShard(at, _) | SimNode::Launcher(at, _) | SimNode::Dialer(at), event) => {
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
                agent.check_gpus();
                if agent.is_stopping && agent.launchers.iter().all(Option::is_none) {
                    self.kill_agent(at);
                }
            }
            (SimNode::World, SimEvent::Wake(FAULT)) => self.inject_fault(),
            (SimNode::World, SimEvent::Wake(START_MASTER)) => {
                self.epoch += 1;
                *master = SimMaster::start(self.epoch, net.rng.u32(1..=3), &self.disk, net);
                if master.is_none() {
                    net.wake(SimNode::World, Duration::from_millis(200), START_MASTER);
                } else if let Some(deposed) = deposed {
                    let delays =
                        [net.delay(600), net.delay(600) + deposed.stalled_until.saturating_sub(net.now)];
                    net.wake(SimNode::World, delays[0], ANNOUNCE_LEADER);
                    net.wake(SimNode::World, delays[0] + delays[1], END_DEPOSED);
                }
            }
            (SimNode::World, SimEvent::Wake(ANNOUNCE_LEADER)) => self.announce_leader(),
            (SimNode::World, SimEvent::Wake(END_DEPOSED)) => {
                deposed.take().inspect(|old| net.kill(|node| SimMaster::epoch_of(node) == Some(old.epoch)));
            }
            (SimNode::World, SimEvent::Wake(MEND_DISK)) => self.disk.mend(),
            (SimNode::World, SimEvent::Wake(TICK)) => truth.borrow_mut().is_calm = true,
            (SimNode::World, SimEvent::Wake(number)) => {
                let at = (number - START_AGENT) as usize;
                self.incarnation += 1;
                self.agents[at].1 = Some(SimAgent::start(at, self.incarnation, self.agents[at].0, net));
            }
            (_, event) => {
                let owner =
                    master.iter_mut().chain(deposed).find(|it| SimMaster::epoch_of(node) == Some(it.epoch));
                owner.expect("the dead get no events").on_event(node, event, net)
            }
        }
    }

    /// Every peer hears from a standby that the deposed leader's epoch is over.
    fn announce_leader(&mut self) {
        let Some(old) = self.deposed.as_ref().map(|it| it.epoch) else { return };
        let announcement = Masters { epoch: old + 1, ..Masters::default() };
        self.agents
            .iter_mut()
            .flat_map(|(_, agent)| agent)
            .for_each(|agent| agent.leadership.learn(&announcement));
        let conns = self.net.conns_between(|_| true, |peer| SimMaster::epoch_of(peer) == Some(old));
        conns.into_iter().for_each(|conn| self.net.shut_down(conn));
    }

    fn inject_fault(&mut self) {
        let Self { net, master, truth, .. } = self;
        let longest_us = if net.rng.bool() { 100_000 } else { 3_000_000 };
        let next = Duration::from_micros(net.rng.u64(..longest_us));
        if net.now + next < FAULT_TIME {
            net.wake(SimNode::World, next, FAULT);
        }
        let time = Duration::from_millis(net.rng.u64(..7000));
        let at = net.rng.usize(..self.agents.len());
        let kinds = if truth.borrow().is_gentle { GENTLE_FAULTS } else { FAULTS.len() };
        let fault = FAULTS[net.rng.usize(..kinds)];
        if net.trace {
            println!("{:?} fault {fault:?}, on agent {at} or for {time:?}", net.now);
        }
        let is_agents_link = |node| matches!(node, SimNode::AgentShard(it, _) if it == at);
        let to_master = |net: &Net, is_peer: &dyn Fn(SimNode) -> bool| {
            net.conns_between(|node| SimMaster::epoch_of(node).is_some(), is_peer)
        };
        if let Some(etcd) = &self.disk.etcd
            && net.rng.bool()
        {
            etcd.deliver_late_writes();
        }
        let ends_master =
            matches!(fault, SimFault::CutOffLeader | SimFault::PauseLeader | SimFault::KillMaster);
        let may_miss_agent = net.now < truth.borrow().has_unstored_agent_until
            || self.agents.iter().any(|(_, agent)| agent.as_ref().is_none_or(|agent| !agent.has_joined()));
        match fault {
            SimFault::ResetClientLinks | SimFault::RetireAgent => truth.borrow_mut().disturb_attached_jobs(),
            _ if ends_master && may_miss_agent => truth.borrow_mut().disturb_attached_jobs(),
            SimFault::FailDisk | SimFault::StallMaster if may_miss_agent => {
                truth.borrow_mut().has_unstored_agent_until = Duration::MAX
            }
            _ => {}
        }
        let running_agent = self.agents[at].1.as_mut().filter(|agent| !agent.is_stopping);
        match (fault, master.as_mut(), running_agent) {
            (SimFault::CutOffLeader | SimFault::PauseLeader, Some(leader), _)
                if self.disk.etcd.is_some() && self.deposed.is_none() =>
            {
                leader.stall(if fault == SimFault::PauseLeader { time } else { Duration::ZERO }, net);
                self.deposed = master.take();
                net.wake(SimNode::World, time / 8, START_MASTER);
            }
            (
                SimFault::CutOffLeader | SimFault::PauseLeader | SimFault::KillMaster,
                Some(&mut SimMaster { epoch, .. }),
                _,
            ) => {
                *master = None;
                net.kill(|node| SimMaster::epoch_of(node) == Some(epoch));
                net.wake(
                    SimNode::World,
                    if fault == SimFault::CutOffLeader { time } else { time / 100 },
                    START_MASTER,
                );
            }
            (SimFault::StallMaster, Some(master), _) => master.stall(time, net),
            (SimFault::FailDisk, Some(_), _) => {
                self.disk.fail(&mut net.rng);
                net.wake(SimNode::World, time / 4, MEND_DISK);
            }
            (SimFault::ResetClientLinks, ..) => {
                let is_client = |node| {
                    matches!(node, SimNode::Client(_) | SimNode::DirectClient(_) | SimNode::ServiceClient)
                };
                for conn in to_master(net, &is_client) {
                    net.reset(conn);
                }
            }
            (SimFault::RetireAgent, _, Some(agent)) => {
                truth.borrow_mut().may_stop_instances = true;
                agent.retire(net);
            }
            (SimFault::ResetAgentLink, ..) => {
                let conns = to_master(net, &is_agents_link);
                if let Some(conn) = net.rng.choice(conns) {
                    net.reset(conn);
                }
            }
            (SimFault::PartitionAgent, ..) => {
                net.partitions.insert(at, net.now + time);
                if time > AGENT_TIMEOUT * 3 / 2 {
                    for conn in to_master(net, &is_agents_link) {
                        net.reset(conn);
                    }
                }
            }
            (SimFault::KillAgent, _, Some(_)) => self.kill_agent(at),
            (SimFault::KillLauncher, _, Some(agent)) => agent.kill_any_launcher(&mut truth.borrow_mut(), net),
            (SimFault::ReloadAgent, _, Some(agent)) => agent.reload(net),
            (SimFault::StopAgent, _, Some(agent)) => agent.stop(net),
            (SimFault::CrashProcesses, _, Some(agent)) => {
                for launcher in agent.launchers.iter_mut().flatten() {
                    launcher.crash_processes(&mut truth.borrow_mut(), net);
                }
            }
            (SimFault::StopDirectClient, ..) => {
                if let Some(client) = self.direct_clients.first_mut() {
                    client.stop_for(time, net);
                }
            }
            _ => {}
        }
    }

    fn kill_agent(&mut self, at: usize) {
        let launchers = self.agents[at].1.take().into_iter().flat_map(|agent| agent.launchers).flatten();
        for launcher in launchers {
            launcher.die(&mut self.truth.borrow_mut(), &mut self.net);
        }
        self.net.kill(|node| SimAgent::has(at, node));
        let time = self.net.delay(8000);
        self.net.wake(SimNode::World, time, START_AGENT + at as u64);
    }
}
