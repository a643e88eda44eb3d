//! A client that schedules its own commands or calls, with the real dispatcher and a model of its sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kaon_dispatch::{AllocatorRequest, DispatchAction, Dispatcher, JobEvent};
use kaon_runtime::ConnId;
use kaon_schema::message::{Demand, Granted, Heartbeat, Hello, Lend, OpenClaim, Present, Release, Submit};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Message, Template, VERSION, Word, limits};

use crate::agent::SimAgent;
use crate::call_graph::CallGraph;
use crate::master::{AGENT_TIMEOUT, SimMaster};
use crate::net::{Net, SimEvent, SimNode};
use crate::truth::{JobKind, JobPlan, Truth, letter};

const HEARTBEAT: Duration = AGENT_TIMEOUT.checked_div(limits::MISSED_HEARTBEATS).expect("it is not 0");
/// The number of the wake that comes with each heartbeat.
const BEAT: u64 = 1;

struct AgentLink {
    name: String,
    conn: ConnId,
    /// The secrets that wait for the agent's welcome. Absent after that.
    unpresented: Option<Vec<String>>,
    leases: BTreeSet<LeaseId>,
}

/// The task that a client is part of. Such a client stays until the master has closed its connection and the task's lease
/// has ended, so a seed ends only if the master does close it.
#[derive(Default)]
struct ParentTask {
    /// Absent until it has picked a lease.
    token: Option<(LeaseId, String)>,
    is_welcomed: bool,
}

pub struct SimDirectClient {
    parent: Option<ParentTask>,
    number: usize,
    /// Present until it has all its results, or leaves.
    dispatcher: Option<Dispatcher>,
    graph: Option<CallGraph>,
    open_claim: OpenClaim,
    master: Option<ConnId>,
    claim: Option<ClaimId>,
    agents: BTreeMap<AgentId, AgentLink>,
    is_contended: bool,
    /// When it gives up the agents that have not reached a new master.
    absent_agents_due: Option<Duration>,
    /// It is stopped until then, as by SIGSTOP, and what comes meanwhile waits.
    stopped_until: Duration,
    unread: Vec<SimEvent>,
    leaves_at: Duration,
    results: BTreeSet<u64>,
    actions: Vec<DispatchAction>,
}

impl SimDirectClient {
    pub fn start(plan: JobPlan, truth: &mut Truth, net: &mut Net) -> Self {
        let number = truth.add(plan.clone());
        let has_calls = plan.kind == JobKind::Pool;
        let template = Template {
            argv: vec![Word::literal(letter(number))],
            executor: has_calls,
            ..Template::default()
        };
        let is_actor = has_calls && net.rng.u8(..4) == 0;
        let open_claim =
            OpenClaim { affinity: net.rng.u32(1..), is_actor, ..OpenClaim::of(&template, &plan.policy) };
        let submit = Submit {
            template: Arc::new(template),
            policy: plan.policy.clone(),
            ranges: vec![plan.indexes],
            streamed: has_calls,
            ..Submit::default()
        };
        let mut dispatcher =
            Dispatcher::new(JobId(number as u64), submit, 0, net.instant()).expect("it is valid");
        let graph = (has_calls && net.rng.bool()).then(|| CallGraph::new(&plan, &mut net.rng));
        if has_calls && graph.is_none() {
            for index in plan.indexes {
                dispatcher.on_task(index, plan.input(index), kaon_dispatch::History::FRESH, net.instant());
            }
        }
        let start = Duration::from_millis(net.rng.u64(..2000));
        net.wake(SimNode::DirectClient(number), start, BEAT);
        let leaves_early = plan.is_endless() || net.rng.u8(..4) == 0;
        let leaves_at =
            if leaves_early { start + Duration::from_millis(net.rng.u64(..8000)) } else { Duration::MAX };
        Self {
            parent: None,
            number,
            dispatcher: Some(dispatcher),
            graph,
            open_claim,
            master: None,
            claim: None,
            agents: BTreeMap::new(),
            is_contended: false,
            absent_agents_due: None,
            stopped_until: Duration::ZERO,
            unread: Vec::new(),
            leaves_at,
            results: BTreeSet::new(),
            actions: Vec::new(),
        }
    }

    /// A client inside some task, which lends that task's cpus from time to time.
    pub fn start_in_task(truth: &mut Truth, net: &mut Net) -> Self {
        let mut plans = std::iter::repeat_with(|| JobPlan::new(&mut net.rng));
        let plan = plans.find(|it| matches!(it.kind, JobKind::Direct | JobKind::Pool) && !it.is_endless());
        Self {
            parent: Some(ParentTask::default()),
            ..Self::start(plan.expect("plans never end"), truth, net)
        }
    }

    pub fn node(&self) -> SimNode {
        SimNode::DirectClient(self.number)
    }

    pub fn is_done(&self) -> bool {
        self.dispatcher.is_none()
    }

    pub fn stop_for(&mut self, time: Duration, net: &mut Net) {
        if !self.is_done() {
            self.stopped_until = self.stopped_until.max(net.now + time);
            net.wake(self.node(), self.stopped_until - net.now, 0);
        }
    }

    pub fn on_event(
        &mut self,
        event: SimEvent,
        mut master: Option<&mut SimMaster>,
        agents: &mut [&mut SimAgent],
        truth: &Truth,
        net: &mut Net,
    ) {
        self.unread.push(event);
        if net.now < self.stopped_until {
            return;
        }
        let Some(mut dispatcher) = self.dispatcher.take() else { return };
        for event in std::mem::take(&mut self.unread) {
            match event {
                SimEvent::Wake(BEAT) => self.beat(master.as_deref_mut(), truth, net),
                SimEvent::Wake(_) => {}
                SimEvent::Closed(conn) if self.master == Some(conn) => {
                    self.master = None;
                    self.claim = None;
                    dispatcher.is_cut_off = true;
                }
                SimEvent::Closed(conn) => self.drop_agents(|_, link| link.conn == conn, &mut dispatcher, net),
                SimEvent::Frame(conn, frame) => {
                    let message = kaon_schema::decode(&frame).expect("it is sound");
                    if self.master == Some(conn) {
                        self.on_master_message(message, &mut dispatcher, agents, net);
                    } else {
                        self.on_agent_message(conn, message, &mut dispatcher, net);
                    }
                }
            }
        }
        if self.absent_agents_due.take_if(|due| *due <= net.now).is_some() && self.claim.is_some() {
            let absent = dispatcher.absent_agents();
            self.drop_agents(|agent, _| absent.contains(&agent), &mut dispatcher, net);
        }
        if let Some(due) = dispatcher.step(net.instant(), self.is_contended, &mut self.actions) {
            net.wake_at(self.node(), due);
        }
        let has_ended = self.carry_out_actions(truth, net);
        if let Some(graph) = self.graph.as_mut().filter(|graph| graph.has_work()) {
            graph.advance(&mut dispatcher, &mut self.results, net.instant());
            net.wake(self.node(), Duration::ZERO, 0);
        }
        let leaves = match self.parent.as_ref().map(|parent| &parent.token) {
            Some(Some((lease, _))) => self.master.is_none() && !truth.lease_tokens.contains_key(lease),
            Some(None) => truth.is_calm,
            None => {
                has_ended
                    || self.results.len() as u64 == truth.plans[self.number].indexes.count
                    || net.now >= self.leaves_at
            }
        };
        if leaves {
            let node = self.node();
            net.kill(|other| other == node);
        } else {
            self.dispatcher = Some(dispatcher);
        }
    }

    /// Sends a heartbeat, or dials a master if it has none.
    fn beat(&mut self, master: Option<&mut SimMaster>, truth: &Truth, net: &mut Net) {
        let node = self.node();
        net.wake(node, HEARTBEAT, BEAT);
        if let Some(parent) = &mut self.parent {
            if parent.token.is_none() {
                parent.token =
                    net.rng.choice(&truth.lease_tokens).map(|(&lease, token)| (lease, token.clone()));
            }
            match (self.master, master, &parent.token) {
                (Some(conn), ..) if parent.is_welcomed => {
                    let slots = net.rng.u32(..4);
                    net.send(conn, Lend { slots, ..Lend::default() });
                }
                (None, Some(master), Some((_, token))) => {
                    parent.is_welcomed = false;
                    self.master = Some(master.dial_with(token, node, net.rng.u32(..), net));
                }
                _ => {}
            }
        } else if let Some(conn) = self.master {
            net.send(conn, Heartbeat::default());
            let leases = Vec::from_iter(self.agents.values().flat_map(|link| &link.leases));
            if let (Some(claim), Some(&lease)) = (self.claim, net.rng.choice(leases)) {
                let slots = net.rng.u32(..2);
                net.send(conn, Lend { slots, claim, lease });
            }
        } else if let Some(master) = master {
            let conn = master.dial(self.node(), net.rng.u32(..), net);
            net.send(conn, self.open_claim.clone());
            self.master = Some(conn);
        }
    }

    fn on_master_message(
        &mut self,
        message: Message,
        dispatcher: &mut Dispatcher,
        agents: &mut [&mut SimAgent],
        net: &mut Net,
    ) {
        match message {
            Message::ClaimOpened(opened) => {
                self.claim = Some(opened.claim);
                self.absent_agents_due = Some(net.now + AGENT_TIMEOUT + HEARTBEAT);
                dispatcher.on_new_claim();
            }
            Message::Supply(supply) => {
                dispatcher.on_supply(supply.fitting as usize);
                self.is_contended = supply.contended;
            }
            Message::Granted(granted) => self.take_up(granted, agents, net),
            Message::AgentLost(lost) => {
                let may_report = |link: &AgentLink| lost.has_left && !link.leases.is_empty();
                self.drop_agents(|_, link| link.name == lost.name && !may_report(link), dispatcher, net);
            }
            Message::Welcome(_) => {
                if let (Some(parent), Some(conn)) = (&mut self.parent, self.master) {
                    parent.is_welcomed = true;
                    net.send(conn, self.open_claim.clone());
                    net.send(conn, Lend { slots: 1, ..Lend::default() });
                }
            }
            Message::Notice(_) | Message::Unfit(_) => {}
            other => panic!("a direct client got {other:?}"),
        }
    }

    /// Shows a new lease's secret to its agent.
    fn take_up(&mut self, granted: Granted, agents: &mut [&mut SimAgent], net: &mut Net) {
        let Granted { agent, name, installed, .. } = granted;
        if let Some(link) = self.agents.get_mut(&agent) {
            link.leases.insert(installed.lease);
            match &mut link.unpresented {
                Some(secrets) => secrets.push(installed.secret),
                None => net.send(link.conn, Present { secret: installed.secret }),
            }
            return;
        }
        let node = self.node();
        let running = agents.iter_mut().find(|it| it.name() == name);
        let Some(conn) = running.and_then(|it| it.accept(node, installed.shard, net)) else {
            return self.release(installed.lease, 0, net);
        };
        net.send(
            conn,
            Hello {
                version: VERSION,
                oldest_version: VERSION,
                token: installed.secret,
                follows_masters: false,
            },
        );
        self.agents.insert(
            agent,
            AgentLink { name, conn, unpresented: Some(Vec::new()), leases: [installed.lease].into() },
        );
    }

    fn on_agent_message(
        &mut self,
        conn: ConnId,
        message: Message,
        dispatcher: &mut Dispatcher,
        net: &mut Net,
    ) {
        let Some((&agent, link)) = self.agents.iter_mut().find(|(_, link)| link.conn == conn) else { return };
        let now = net.instant();
        match message {
            Message::Welcome(_) => {
                for secret in link.unpresented.take().unwrap_or_default() {
                    net.send(conn, Present { secret });
                }
            }
            Message::Leased(leased) => dispatcher.on_leased(agent, &leased),
            Message::Output(output) => _ = dispatcher.on_output(agent, &output),
            Message::Reports(reports) => dispatcher.on_reports(agent, reports, now, &mut self.actions),
            Message::Returned(returned) => dispatcher.on_returned(agent, &returned, now),
            Message::LeaseEnd(end) => {
                link.leases.remove(&end.lease);
                dispatcher.on_lease_emptied(agent, end.lease, now);
            }
            other => panic!("a direct client got {other:?}"),
        }
    }

    fn drop_agents(
        &mut self,
        is_gone: impl Fn(AgentId, &AgentLink) -> bool,
        dispatcher: &mut Dispatcher,
        net: &mut Net,
    ) {
        let gone = Vec::from_iter(self.agents.extract_if(.., |&agent, link| is_gone(agent, link)));
        for (agent, link) in gone {
            net.close(link.conn);
            dispatcher.on_agent_lost(agent, net.instant(), &mut self.actions);
            self.graph.iter_mut().for_each(|graph| graph.on_agent_lost(agent));
            for lease in link.leases {
                self.release(lease, 0, net);
            }
        }
    }

    /// Returns whether the job has ended.
    fn carry_out_actions(&mut self, truth: &Truth, net: &mut Net) -> bool {
        let mut has_ended = false;
        for action in std::mem::take(&mut self.actions) {
            match action {
                DispatchAction::Send(agent, message) => {
                    if let Some(link) = self.agents.get(&agent) {
                        net.send(link.conn, message);
                    }
                }
                DispatchAction::Ask(AllocatorRequest::Demand { slots, avoid }) => {
                    if let (Some(conn), Some(claim)) = (self.master, self.claim) {
                        net.send(
                            conn,
                            Demand { claim, slots, avoid: avoid.iter().map(|agent| agent.0).collect() },
                        );
                    }
                }
                DispatchAction::Ask(AllocatorRequest::Release { lease, keep }) => {
                    self.release(lease, keep, net)
                }
                DispatchAction::Tell(JobEvent::Finished(agent, reports)) => {
                    for report in reports {
                        truth.check(self.number, &report);
                        assert!(self.results.insert(report.index), "a task has two results");
                        // Its value went with the agent, if that was lost in the same turn.
                        let agent = agent.filter(|agent| self.agents.contains_key(agent));
                        self.graph.iter_mut().for_each(|graph| graph.on_result(agent, &report));
                    }
                }
                DispatchAction::Tell(JobEvent::Ended(end)) => {
                    let is_whole = self.graph.is_some() || end.issued == self.results.len() as u64;
                    assert!(is_whole, "a task has no result");
                    has_ended = true;
                }
                _ => {}
            }
        }
        has_ended
    }

    fn release(&self, lease: LeaseId, keep: u32, net: &mut Net) {
        if let (Some(conn), Some(claim)) = (self.master, self.claim) {
            net.send(conn, Release { claim, lease, keep });
        }
    }
}
