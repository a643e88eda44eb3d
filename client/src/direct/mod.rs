//! Direct scheduling: the client runs the job's dispatcher itself, and sends tasks straight to the agents.
//!
//! The master only passes the client's demand to the allocator, and passes leases back, each with a secret that its agent
//! made. Nothing in the cluster waits for such a client. Recalls go to the agent. A client that falls silent loses its
//! leases, and its tasks end with its connection to their agent.
//!
//! [`DirectHolder`] takes and gives the messages that a master would, so a run doesn't care which of the two schedules it.

mod agent_links;
mod local_leases;
mod poller;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use kaon_calls::RingAnswer;
use kaon_dispatch::{AllocatorRequest, DispatchAction, Dispatcher};
use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{
    AgentToHolder, ClaimOpened, CloseClaim, Demand, Heartbeat, JobOutput, MasterToClient, Notice, OpenClaim,
    Release, Submit, Supply, Unfit,
};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Message, limits};

use self::agent_links::{AgentLinks, LinkEvent};
use self::local_leases::{LeaseOutputs, LocalLeases};
pub(crate) use self::poller::{ReadySockets, SocketPoller};
use crate::Error;
use crate::connection::Connector;

/// How long a client that has no lease waits for a master that has gone.
const MASTER_TIMEOUT: Duration = Duration::from_secs(60);
/// How often a client that withholds credit tells its agents that it is alive.
const PAUSED_HEARTBEAT: Duration = Duration::from_secs(1);

/// How many messages a direct client has exchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct Traffic {
    pub to_agents: u64,
    pub from_agents: u64,
    /// In both directions, heartbeats aside.
    pub with_master: u64,
}

/// Holds a claim and its leases in the client, and drives a dispatcher for them.
pub(crate) struct DirectHolder {
    pub dispatcher: Dispatcher,
    job: JobId,
    /// Absent while the master is away, and until it has answered again.
    claim: Option<ClaimId>,
    connector: Connector,
    /// Since when the master has been away, and why.
    outage: Option<(Instant, String)>,
    next_paused_beat: Instant,
    /// When agents that have not reached a new master are given up.
    reconnect_deadline: Option<Instant>,
    agents: AgentLinks,
    pub local: LocalLeases,
    /// For a pool: the calls that succeeded in those leases. They come ahead of what is in `inbox`.
    pub successes: Vec<RingAnswer>,
    supply: Option<Supply>,
    /// The dispatcher's last demand.
    wanted_slots: u32,
    unwanted_agents: Vec<AgentId>,
    heartbeat: Duration,
    next_beat: Instant,
    is_closing: bool,
    pub actions: Vec<DispatchAction>,
    /// For the run or the pool: the messages that a master would send it, and executors' requests for blobs.
    pub inbox: VecDeque<Message>,
    pub traffic: Traffic,
}

impl DirectHolder {
    pub fn open(master: &mut Link, submit: Submit, connector: Connector) -> Result<Self, Error> {
        master.send(OpenClaim::of(&submit.template, &submit.policy));
        let opened = loop {
            // Anything else is about a run that was dropped.
            if let Message::ClaimOpened(opened) = master.receive(None)? {
                break opened;
            }
        };
        let (job, claim, now) = (opened.job, Some(opened.claim), Instant::now());
        let dispatcher = Dispatcher::new(job, submit, 0, now).expect("the job was checked");
        let agents = AgentLinks::new(master, connector.requires_tls()).map_err(Error::Exhausted)?;
        let heartbeat = heartbeat(&opened);
        let mut holder = Self {
            dispatcher,
            job,
            claim,
            connector,
            outage: None,
            next_paused_beat: now,
            reconnect_deadline: None,
            agents,
            local: LocalLeases::default(),
            successes: Vec::new(),
            supply: None,
            wanted_slots: 0,
            unwanted_agents: Vec::new(),
            heartbeat,
            next_beat: now + heartbeat,
            is_closing: false,
            actions: Vec::new(),
            inbox: VecDeque::new(),
            traffic: Traffic::default(),
        };
        holder.take_from_master(master, now)?;
        Ok(holder)
    }

    pub fn job(&self) -> JobId {
        self.job
    }

    /// A handle to wait on its sockets with.
    pub fn poller(&self) -> &SocketPoller {
        self.agents.poller()
    }

    /// Takes a message that the run or the pool would send to a master, or one for an executor.
    pub fn send(&mut self, message: Message, now: Instant) {
        match message {
            Message::Inputs(inputs) => {
                self.dispatcher.on_inputs(inputs, now).expect("the input sender keeps to the window")
            }
            Message::Credit(credit) => self.dispatcher.on_credit(&credit),
            Message::StreamData(data) => self
                .dispatcher
                .on_stream_data(data, &mut self.actions)
                .expect("its sender keeps to the window"),
            Message::Cancel(_) => self.dispatcher.cancel(&mut self.actions),
            Message::Piece(piece) => self.agents.send_by_lease(piece.lease, piece.into()),
            Message::PieceTaken(taken) => self.agents.send_by_lease(taken.lease, taken.into()),
            other => unreachable!("a holder takes no {}", other.name()),
        }
    }

    /// Reads what a wait has found, and the answers that are in rings.
    pub fn on_ready(
        &mut self,
        ready: &ReadySockets,
        master: &mut Link,
        now: Instant,
    ) -> Result<(), LinkError> {
        if ready.has_master()
            && self.outage.is_none()
            && let Err(cause) = master.fill().and_then(|()| self.take_from_master(master, now))
        {
            self.on_master_lost(cause, master, now)?;
        }
        self.local.on_ready(ready);
        let (local, mut outputs) = self.local_and_outputs();
        local.collect(&mut outputs, now);
        self.agents.read(ready, now);
        if let Some(link) = self.agents.new_master.take() {
            *master = link;
            self.outage = None;
            master.send(self.dispatcher.claim());
        }
        self.take_from_agents(master, now);
        match &mut self.outage {
            Some((since, _)) if self.agents.has_leases() => *since = now,
            Some((since, why)) if now >= *since + MASTER_TIMEOUT => {
                return Err(LinkError::Dropped(format!("{why}, and it has not come back")));
            }
            _ => {}
        }
        Ok(())
    }

    fn local_and_outputs(&mut self) -> (&mut LocalLeases, LeaseOutputs<'_>) {
        let Self { local, dispatcher, actions, successes, .. } = self;
        (local, LeaseOutputs { dispatcher, actions, successes })
    }

    /// The leases go on. A new master recalls them, and grants others.
    fn on_master_lost(&mut self, cause: LinkError, master: &Link, now: Instant) -> Result<(), LinkError> {
        let why = cause.to_string();
        match Error::Link(cause) {
            error if self.connector.is_worth_redialing(&error) => {
                self.agents.redial_master(master, self.connector.clone())?
            }
            Error::Link(cause) => return Err(cause),
            _ => unreachable!("it was just made"),
        }
        let message = format!("lost the master: {why}; work goes on where it has leases");
        self.inbox.push_back(Notice { job: self.job, message }.into());
        self.claim = None;
        self.outage = Some((now, why));
        self.dispatcher.is_cut_off = true;
        Ok(())
    }

    fn tell_master<M: Into<Message>>(&mut self, master: &mut Link, message: impl FnOnce(ClaimId) -> M) {
        if let Some(claim) = self.claim {
            self.traffic.with_master += 1;
            master.send(message(claim));
        }
    }

    /// Sends what there is to send, and returns when the next step is due.
    pub fn step(&mut self, master: &mut Link, now: Instant) -> Instant {
        let contended = self.supply.as_ref().is_some_and(|supply| supply.contended);
        if self.reconnect_deadline.take_if(|due| *due <= now).is_some() && self.claim.is_some() {
            for agent in self.dispatcher.absent_agents() {
                self.agents.drop_agent(agent);
            }
        }
        if self.next_beat <= now {
            self.agents.drop_unreachable(self.heartbeat * limits::MISSED_HEARTBEATS);
        }
        let retry_due = self.agents.retry(now);
        self.take_from_agents(master, now);
        let due =
            if self.is_closing { None } else { self.dispatcher.step(now, contended, &mut self.actions) };
        self.carry_out_all(master);
        let (local, mut outputs) = self.local_and_outputs();
        let rings_due = local.feed(&mut outputs, now);
        self.carry_out_all(master);
        if self.next_beat <= now {
            self.next_beat = now + self.heartbeat;
            if self.claim.is_some() {
                master.send(Heartbeat {});
            }
        }
        let is_paused = self.dispatcher.is_paused();
        if is_paused && self.next_paused_beat <= now {
            self.next_paused_beat = now + PAUSED_HEARTBEAT;
            self.agents.send_heartbeats();
        }
        let paused_beat = is_paused.then_some(self.next_paused_beat);
        self.agents.flush(master);
        [due, rings_due, retry_due, paused_beat].into_iter().flatten().fold(self.next_beat, Instant::min)
    }

    /// Gives back every lease. What runs in them goes on until this is dropped.
    pub fn close(&mut self, master: &mut Link) {
        if !std::mem::replace(&mut self.is_closing, true) {
            self.tell_master(master, |claim| CloseClaim { claim });
            master.flush();
        }
    }

    /// Whether it has leases that a master will recall.
    pub fn has_leases(&self) -> bool {
        self.claim.is_some() && self.agents.has_leases()
    }

    fn take_from_master(&mut self, master: &mut Link, now: Instant) -> Result<(), LinkError> {
        while let Some(message) = master.pop()? {
            self.traffic.with_master += 1;
            let Ok(message) = MasterToClient::try_from(message) else { continue };
            match message {
                MasterToClient::Supply(supply) if Some(supply.claim) == self.claim => self.on_supply(supply),
                MasterToClient::Granted(granted) if Some(granted.claim) == self.claim && !self.is_closing => {
                    self.agents.on_granted(granted, now)
                }
                MasterToClient::ClaimOpened(opened) if self.claim.is_none() && !self.is_closing => {
                    self.heartbeat = heartbeat(&opened);
                    self.claim = Some(opened.claim);
                    self.next_beat = now;
                    self.wanted_slots = 0;
                    self.unwanted_agents.clear();
                    self.reconnect_deadline = Some(now + self.heartbeat * (limits::MISSED_HEARTBEATS + 1));
                    self.dispatcher.on_new_claim();
                }
                MasterToClient::AgentLost(lost) => self.agents.drop_named(&lost.name),
                MasterToClient::Notice(notice) => {
                    self.inbox.push_back(Notice { job: self.job, ..notice }.into())
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn on_supply(&mut self, supply: Supply) {
        self.dispatcher.on_supply(supply.fitting as usize);
        let job = self.job();
        let unfit =
            |it: &Supply| Some(Unfit { job, nearest: it.nearest.clone(), reason: it.reason.clone()? });
        let told = self.supply.as_ref().and_then(unfit).map(|it| it.cause_key());
        if let Some(unfit) = unfit(&supply)
            && Some(unfit.cause_key()) != told
        {
            self.inbox.push_back(unfit.into());
        }
        self.supply = Some(supply);
    }

    fn take_from_agents(&mut self, master: &mut Link, now: Instant) {
        while let Some(event) = self.agents.events.pop_front() {
            match event {
                LinkEvent::Message(agent, message) => self.on_agent_message(agent, message, now),
                LinkEvent::Rings(agent, rings, descriptors) => {
                    let poller = self.poller().clone();
                    if let Err(error) =
                        self.local.on_rings(agent, &rings, descriptors, poller, &mut self.dispatcher, now)
                    {
                        self.agents.avoid(
                            agent,
                            format!("its executors' rings can't be mapped: {error}"),
                            now,
                        );
                    }
                }
                LinkEvent::Gone(agent, leases) => {
                    let (local, mut outputs) = self.local_and_outputs();
                    local.close(|_, on| on == agent, &mut outputs, now);
                    self.dispatcher.on_agent_lost(agent, now, &mut self.actions);
                    for lease in leases {
                        self.release(lease, 0, master);
                    }
                }
                LinkEvent::Unreachable(message) => {
                    self.inbox.push_back(Notice { job: self.job(), message }.into())
                }
                LinkEvent::AvoidanceChanged => self.send_demand(master),
            }
        }
    }

    fn on_agent_message(&mut self, agent: AgentId, message: AgentToHolder, now: Instant) {
        self.traffic.from_agents += 1;
        match message {
            AgentToHolder::Leased(leased) => self.dispatcher.on_leased(agent, &leased),
            AgentToHolder::Reports(reports) => {
                self.dispatcher.on_reports(agent, reports, now, &mut self.actions)
            }
            AgentToHolder::LeaseEnd(end) => {
                let (local, mut outputs) = self.local_and_outputs();
                local.close(|lease, _| lease == end.lease, &mut outputs, now);
                self.dispatcher.on_lease_emptied(agent, end.lease, now);
            }
            AgentToHolder::ExecutorEnd(end) => {
                let (local, mut outputs) = self.local_and_outputs();
                local.on_executor_end(end, &mut outputs, now);
            }
            // These calls were counted as returned when the lease's queue moved here.
            AgentToHolder::Returned(returned) if self.local.has(returned.lease) => {}
            AgentToHolder::Returned(returned) => self.dispatcher.on_returned(agent, &returned, now),
            AgentToHolder::Output(output) if self.dispatcher.on_output(agent, &output) => {
                self.inbox.push_back(JobOutput { job: self.job(), chunk: output.chunk }.into());
            }
            AgentToHolder::StreamCredit(credit) if self.dispatcher.on_stream_credit(agent, &credit) => {
                self.inbox.push_back(credit.into())
            }
            AgentToHolder::Fetch(_) | AgentToHolder::Piece(_) | AgentToHolder::Partial(_) => {
                self.inbox.push_back(message.into())
            }
            // These are from an attempt that has ended.
            AgentToHolder::Output(_) | AgentToHolder::StreamCredit(_) => {}
            AgentToHolder::Rings(_) => unreachable!("it comes as an event of its own"),
        }
    }

    fn carry_out_all(&mut self, master: &mut Link) {
        let mut actions = std::mem::take(&mut self.actions);
        for action in actions.drain(..) {
            self.carry_out(action, master);
        }
        self.actions = actions;
    }

    fn carry_out(&mut self, action: DispatchAction, master: &mut Link) {
        match action {
            DispatchAction::Send(agent, message) => {
                if let Some(message) = self.local.intercept(message, &self.dispatcher) {
                    self.traffic.to_agents += 1;
                    self.agents.send(agent, message);
                }
            }
            DispatchAction::Ask(AllocatorRequest::Demand { slots, avoid }) => {
                self.wanted_slots = slots;
                self.unwanted_agents = avoid;
                self.send_demand(master);
            }
            DispatchAction::Ask(AllocatorRequest::Release { lease, keep }) => {
                self.release(lease, keep, master)
            }
            // A client may hang, so the master doesn't wait to hear that it has filled a lease.
            DispatchAction::Ask(AllocatorRequest::Filled(_)) | DispatchAction::Requeued(..) => {}
            DispatchAction::Tell(event) => {
                self.inbox.push_back(event.into_message(self.job(), |agent| self.agents.name(agent)).into())
            }
        }
    }

    fn send_demand(&mut self, master: &mut Link) {
        let avoid =
            self.unwanted_agents.iter().copied().chain(self.agents.avoided()).map(|agent| agent.0).collect();
        let slots = self.wanted_slots;
        self.tell_master(master, |claim| Demand { claim, slots, avoid });
    }

    fn release(&mut self, lease: LeaseId, keep: u32, master: &mut Link) {
        self.tell_master(master, |claim| Release { claim, lease, keep });
    }
}

fn heartbeat(opened: &ClaimOpened) -> Duration {
    Duration::from_micros(opened.heartbeat_us).clamp(Duration::from_millis(1), Duration::from_secs(3600))
}

impl AsFd for DirectHolder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.agents.as_fd()
    }
}
