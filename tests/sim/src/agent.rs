//! A real agent from its start to its exit, and through its reloads, with models of the threads that dial the master and supervise launchers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use kaon_agent::{AgentEvent, AgentShard, DialRequest, PRIMARY_SHARD, RetirementPolicy, WorkerSenders};
use kaon_runtime::{ConnId, Leadership, NewConnection, Sender, ShardSenders, saved};
use kaon_schema::message::{Attach, Join};
use kaon_schema::{Message, MilliCpus, MilliItems, Resources, SharedItemId};

use crate::launcher::ModelLauncher;
use crate::master::{AGENT_TIMEOUT, SimMaster};
use crate::net::{Net, SimEvent, SimNode};
use crate::shard::DrivenShard;
use crate::truth::{Truth, gpus};

/// The numbers of the dialer's wakes: this one, or that of a shard whose launcher is to start.
const JOIN: u64 = u64::MAX;
/// How long a store that works may take for a write.
const STORE_TIME: Duration = Duration::from_secs(1);
const GPUS: u32 = 2;

pub struct SimAgent {
    number: usize,
    join: Join,
    shards: Vec<DrivenShard<AgentShard>>,
    /// Every launcher that it has started, by its number. One that has ended is absent.
    pub launchers: Vec<Option<ModelLauncher>>,
    /// The number of each shard's launcher, unless that has yet to be started.
    current_launchers: Vec<Option<u32>>,
    post: ShardSenders<AgentEvent>,
    requests: Receiver<Vec<DialRequest>>,
    /// What each connection that the dialer has is for.
    dialing: BTreeMap<ConnId, DialRequest>,
    pub is_stopping: bool,
    pub leadership: Leadership,
    has_retired: Arc<AtomicBool>,
}

impl SimAgent {
    pub fn start(number: usize, incarnation: u64, cpus: u32, net: &mut Net) -> Self {
        let resources = Resources { named: gpus(GPUS.into()), ..Resources::new(MilliCpus::whole(cpus), 0) };
        let join = Join {
            name: Self::name_of(number),
            identity: number as u64,
            incarnation,
            resources,
            can_attach_later: true,
            keeps_runs: true,
            ..Join::default()
        };
        let (senders, mailboxes): (Vec<_>, Vec<_>) =
            (0..net.rng.u32(1..=2)).map(|_| Sender::to_thread()).unzip();
        let (post, (dialer, requests)) = (ShardSenders::from_iter(senders), Sender::to_thread());
        let shard = |(at, mailbox)| {
            DrivenShard::new(
                SimNode::AgentShard(number, at),
                AgentShard::new(at, &join, post.clone(), WorkerSenders::new(dialer.clone())),
                mailbox,
            )
        };
        let shards: Vec<_> = (0..).zip(mailboxes).map(shard).collect();
        for wake in (0..shards.len() as u64).chain([JOIN]) {
            let delay = net.delay(100);
            net.wake(SimNode::Dialer(number), delay, wake);
        }
        let current_launchers = vec![None; shards.len()];
        Self {
            number,
            join,
            shards,
            launchers: Vec::new(),
            current_launchers,
            post,
            requests,
            dialing: BTreeMap::new(),
            is_stopping: false,
            leadership: Leadership::default(),
            has_retired: Arc::default(),
        }
    }

    pub fn name_of(number: usize) -> String {
        format!("agent-{number}")
    }

    pub fn has_joined(&self) -> bool {
        self.join.has_past
    }

    pub fn name(&self) -> &str {
        &self.join.name
    }

    /// Takes a direct client's connection, and gives the client's end.
    pub fn accept(&mut self, from: SimNode, shard: u32, net: &mut Net) -> Option<ConnId> {
        let driven = self.shards.get_mut(shard as usize)?;
        let [ours, theirs] = net.connect(from, SimNode::AgentShard(self.number, shard));
        self.post.to(shard).send_blocking(AgentEvent::Connected(NewConnection::new(theirs)));
        driven.check_mail(net);
        Some(ours)
    }

    pub fn has(number: usize, node: SimNode) -> bool {
        matches!(node, SimNode::AgentShard(it, _) | SimNode::Launcher(it, _) | SimNode::Dialer(it) if it == number)
    }

    /// The thousandths of a cpu that it has, and that its launchers' leases have.
    pub fn cpus(&self) -> (u64, u64) {
        (
            self.join.resources.milli_cpus.0,
            self.launchers.iter().flatten().map(ModelLauncher::held_milli_cpus).sum(),
        )
    }

    /// Checks that the slots of its launchers' leases fit on its GPUs.
    pub fn check_gpus(&self) {
        let mut taken = BTreeMap::<_, u64>::new();
        for (item, amount) in self.launchers.iter().flatten().flat_map(ModelLauncher::held_gpus) {
            *taken.entry(item).or_default() += amount.0;
        }
        let whole = MilliItems(taken.remove(&SharedItemId(0)).unwrap_or(0)).whole();
        let fits =
            taken.values().all(|&it| it <= MilliItems::ONE.0) && whole + taken.len() as u64 <= GPUS.into();
        assert!(fits, "{} has leased {whole} whole GPUs and the shares {taken:?}", self.name());
    }

    pub fn stop(&mut self, net: &mut Net) {
        self.is_stopping = true;
        self.post.broadcast(|| AgentEvent::Stop);
        self.post.flush_blocking();
        self.shards.iter_mut().for_each(|shard| shard.check_mail(net));
    }

    fn set_retirement_policy(&mut self) {
        let has_retired = self.has_retired.clone();
        let on_retired = Box::new(move || has_retired.store(true, Ordering::Relaxed));
        self.post
            .to(PRIMARY_SHARD)
            .send_blocking(AgentEvent::SetRetirementPolicy(RetirementPolicy::default(), on_retired));
    }

    pub fn retire(&mut self, net: &mut Net) {
        self.set_retirement_policy();
        self.post.to(PRIMARY_SHARD).send_blocking(AgentEvent::Retire);
        self.shards[PRIMARY_SHARD as usize].check_mail(net);
    }

    /// Its shards go on from their saved state, and its dialer and its launchers' supervisors start anew.
    pub fn reload(&mut self, net: &mut Net) {
        // A real one waits for the answer to its join.
        if self.dialing.values().any(|request| matches!(request, DialRequest::Rejoin { .. })) {
            return;
        }
        while self
            .shards
            .iter_mut()
            .fold(false, |is_busy, it| it.take_mail(net) | !it.shard.is_settled() | is_busy)
        {}
        self.has_retired.store(false, Ordering::Relaxed);
        net.kill(|node| node == SimNode::Dialer(self.number));
        self.dialing.clear();
        let dialer;
        (dialer, self.requests) = Sender::to_thread();
        for (at, driven) in (0..).zip(&mut self.shards) {
            let bytes = saved::encode(&driven.shard).expect("a settled shard can be saved");
            driven.shard = saved::decode(&bytes).expect("it reads its own state");
            driven.shard.connect(self.post.clone(), WorkerSenders::new(dialer.clone()), net.instant());
            self.current_launchers[at as usize] = None;
            let delay = net.delay(100);
            net.wake(SimNode::AgentShard(self.number, at), Duration::ZERO, 0);
            net.wake(SimNode::Dialer(self.number), delay, at.into());
        }
        let primary = &self.shards[PRIMARY_SHARD as usize].shard;
        if primary.joined().is_none() {
            self.join = primary.next_join(self.join.clone());
            net.wake(SimNode::Dialer(self.number), Duration::ZERO, JOIN);
        }
        self.set_retirement_policy();
    }

    pub fn kill_any_launcher(&mut self, truth: &mut Truth, net: &mut Net) {
        let living =
            Vec::from_iter((0..).zip(&self.launchers).filter_map(|(at, it)| it.as_ref().map(|_| at)));
        if let Some(number) = net.rng.choice(living) {
            self.kill_launcher(number, truth, net);
        }
    }

    fn kill_launcher(&mut self, number: u32, truth: &mut Truth, net: &mut Net) {
        if let Some(launcher) = self.launchers[number as usize].take() {
            launcher.die(truth, net);
            net.kill(|node| node == SimNode::Launcher(self.number, number));
        }
        if let Some(shard) = self.current_launchers.iter().position(|&it| it == Some(number)) {
            self.current_launchers[shard] = None;
            net.wake(SimNode::Dialer(self.number), Duration::from_millis(100), shard as u64);
        }
    }

    pub fn on_event(
        &mut self,
        node: SimNode,
        event: SimEvent,
        mut master: Option<&mut SimMaster>,
        truth: &mut Truth,
        net: &mut Net,
    ) {
        match (node, event) {
            (SimNode::AgentShard(_, shard), event) => self.shards[shard as usize].on_event(event, false, net),
            (SimNode::Launcher(_, number), event) => {
                let launcher = self.launchers[number as usize].as_mut().expect("it lives");
                if matches!(event, SimEvent::Closed(conn) if conn == launcher.conn) {
                    self.kill_launcher(number, truth, net);
                } else {
                    launcher.on_event(event, truth, net);
                    let SimNode::AgentShard(_, shard) = launcher.shard else {
                        unreachable!("it serves a shard")
                    };
                    for conn in launcher.dialed.drain(..) {
                        self.post.to(shard).send_blocking(AgentEvent::Connected(NewConnection::new(conn)));
                    }
                }
            }
            (_, SimEvent::Wake(_)) if self.is_stopping => {}
            (_, SimEvent::Wake(JOIN)) => self.dial(
                DialRequest::Rejoin { can_attach_later: self.join.can_attach_later },
                master.as_deref_mut(),
                net,
            ),
            (_, SimEvent::Wake(shard)) => {
                let (shard, number) = (shard as u32, self.launchers.len() as u32);
                let node = SimNode::Launcher(self.number, number);
                self.current_launchers[shard as usize] = Some(number);
                let [its_own, shards] = net.connect(node, SimNode::AgentShard(self.number, shard));
                self.launchers.push(Some(ModelLauncher::new(
                    node,
                    SimNode::AgentShard(self.number, shard),
                    its_own,
                )));
                self.post.to(shard).send_blocking(AgentEvent::Launcher(NewConnection::new(shards)));
            }
            (_, SimEvent::Frame(conn, frame)) => {
                let had_past = self.join.has_past;
                self.on_answer(conn, kaon_schema::decode(&frame).expect("it is sound"), net);
                if self.join.has_past != had_past {
                    truth.has_unstored_agent_until = truth.has_unstored_agent_until.max(net.now + STORE_TIME);
                }
            }
            (_, SimEvent::Closed(conn)) => {
                self.dialing.remove(&conn).into_iter().for_each(|request| self.on_failed(request, net))
            }
        }
        for request in Vec::from_iter(self.requests.try_iter().flatten()) {
            self.dial(request, master.as_deref_mut(), net);
        }
        if self.has_retired.swap(false, Ordering::Relaxed) && !self.is_stopping {
            self.stop(net);
        }
        self.shards.iter_mut().for_each(|shard| shard.check_mail(net));
    }

    fn dial(&mut self, request: DialRequest, master: Option<&mut SimMaster>, net: &mut Net) {
        let shard = match request {
            DialRequest::Rejoin { can_attach_later } => {
                self.join.can_attach_later = can_attach_later;
                kaon_schema::home_shard(&self.join.name)
            }
            DialRequest::Attach { holder, .. } => holder,
            DialRequest::Masters(_) => return,
        };
        match master {
            Some(master) => {
                _ = self.dialing.insert(master.dial(SimNode::Dialer(self.number), shard, net), request)
            }
            None => self.on_failed(request, net),
        }
    }

    fn on_answer(&mut self, conn: ConnId, answer: Message, net: &mut Net) {
        if let Message::Welcome(welcome) = &answer
            && self.leadership.admit(welcome.masters.as_ref()).is_err()
        {
            net.close(conn);
            return self.dialing.remove(&conn).into_iter().for_each(|request| self.on_failed(request, net));
        }
        let (shard, mail) = match (&self.dialing[&conn], answer) {
            (DialRequest::Rejoin { .. }, Message::Welcome(_)) => return net.send(conn, self.join.clone()),
            (DialRequest::Rejoin { .. }, Message::Joined(joined)) => {
                self.join.has_past = true;
                (PRIMARY_SHARD, AgentEvent::Joined(joined, NewConnection::new(conn)))
            }
            (&DialRequest::Attach { session, agent, holder, reply_to }, Message::Welcome(_)) => {
                net.send(conn, Attach { agent, identity: self.join.identity });
                (reply_to, AgentEvent::Attached(session, holder, NewConnection::new(conn)))
            }
            (_, other) => panic!("the dialer got {other:?}"),
        };
        self.dialing.remove(&conn);
        net.hand_over(conn, SimNode::AgentShard(self.number, shard));
        self.post.to(shard).send_blocking(mail);
    }

    fn on_failed(&mut self, request: DialRequest, net: &mut Net) {
        match request {
            DialRequest::Rejoin { .. } => net.wake(SimNode::Dialer(self.number), AGENT_TIMEOUT / 10, JOIN),
            DialRequest::Masters(_) => {}
            DialRequest::Attach { session, .. } => {
                self.post.to(PRIMARY_SHARD).send_blocking(AgentEvent::Broken(session, "no answer".into()))
            }
        }
    }
}
