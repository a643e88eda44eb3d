//! Direct scheduling: a job's dispatcher, driven by the client. It speaks to its user in the messages that a
//! master would, so a run doesn't care which of the two schedules it.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use kaon_dispatch::{Action, Dispatcher, Request};
use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{
    ClaimOpened, CloseClaim, Demand, Heartbeat, JobOutput, Notice, OpenClaim, Release, Submit, Supply, Unfit,
};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Message, limits};

use crate::Error;
use crate::client::Door;
use crate::peers::{News, Peers, Poller, Ready};

/// How long a client that has no lease waits for a master that has gone.
const MASTER_PATIENCE: Duration = Duration::from_secs(60);
/// How often a client that withholds credit tells its agents that it is alive.
const PAUSED_BEAT: Duration = Duration::from_secs(1);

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

pub(crate) struct Holder {
    pub dispatcher: Dispatcher,
    job: JobId,
    /// Absent while the master is away, and until it has answered again.
    claim: Option<ClaimId>,
    door: Door,
    /// Since when the master has been away, and why.
    outage: Option<(Instant, String)>,
    next_paused_beat: Instant,
    /// When agents that have not reached a new master are given up.
    roll_call: Option<Instant>,
    peers: Peers,
    supply: Option<Supply>,
    /// The dispatcher's last demand.
    demand: (u32, Vec<AgentId>),
    heartbeat: Duration,
    next_beat: Instant,
    is_closing: bool,
    pub actions: Vec<Action>,
    /// For its user: what a master would say, and what executors say beside their answers.
    pub inbox: VecDeque<Message>,
    pub traffic: Traffic,
}

impl Holder {
    pub fn open(master: &mut Link, submit: Submit, door: Door) -> Result<Self, Error> {
        master.send(OpenClaim::of(&submit.template, &submit.policy));
        let opened = loop {
            // Anything else is about a run that was dropped.
            if let Message::ClaimOpened(opened) = master.receive(None)? {
                break opened;
            }
        };
        let (job, claim, now) = (opened.job, Some(opened.claim), Instant::now());
        let dispatcher = Dispatcher::new(job, submit, 0, now).expect("the job was checked");
        let peers = Peers::new(master, door.stays_remote()).map_err(Error::Exhausted)?;
        let heartbeat = heartbeat(&opened);
        let (supply, demand, is_closing, actions, inbox, traffic) = Default::default();
        let next_beat = now + heartbeat;
        let mut holder = Self {
            dispatcher,
            job,
            claim,
            door,
            outage: None,
            next_paused_beat: now,
            roll_call: None,
            peers,
            supply,
            demand,
            heartbeat,
            next_beat,
            is_closing,
            actions,
            inbox,
            traffic,
        };
        holder.take_from_master(master, now)?;
        Ok(holder)
    }

    pub fn job(&self) -> JobId {
        self.job
    }

    /// What to wait on, even without this.
    pub fn poller(&self) -> Poller {
        self.peers.poller()
    }

    /// Takes what its user would send a master, and what it has for an executor.
    pub fn send(&mut self, message: Message, now: Instant) {
        match message {
            Message::Inputs(inputs) => {
                self.dispatcher.on_inputs(inputs, now).expect("the feed keeps to the window")
            }
            Message::Credit(credit) => self.dispatcher.on_credit(&credit),
            Message::StreamData(data) => self
                .dispatcher
                .on_stream_data(data, &mut self.actions)
                .expect("its sender keeps to the window"),
            Message::Cancel(_) => self.dispatcher.cancel(&mut self.actions),
            Message::Piece(ref it) => self.peers.send_by_lease(it.lease, message),
            Message::PieceTaken(ref it) => self.peers.send_by_lease(it.lease, message),
            other => unreachable!("a holder takes no {}", other.name()),
        }
    }

    /// Reads what a wait has found.
    pub fn on_ready(&mut self, ready: &Ready, master: &mut Link, now: Instant) -> Result<(), LinkError> {
        if ready.has_master()
            && self.outage.is_none()
            && let Err(cause) = master.fill().and_then(|()| self.take_from_master(master, now))
        {
            self.on_master_lost(cause, master, now)?;
        }
        self.peers.read(ready, now);
        if let Some(link) = self.peers.new_master.take() {
            (*master, self.outage) = (link, None);
            master.send(self.dispatcher.claim());
        }
        self.take_from_agents(master, now);
        match &mut self.outage {
            Some((since, _)) if self.peers.has_leases() => *since = now,
            Some((since, why)) if now >= *since + MASTER_PATIENCE => {
                return Err(LinkError::Dropped(format!("{why}, and it has not come back")));
            }
            _ => {}
        }
        Ok(())
    }

    /// The leases go on. A new master recalls them, and grants others.
    fn on_master_lost(&mut self, cause: LinkError, master: &Link, now: Instant) -> Result<(), LinkError> {
        let why = cause.to_string();
        match Error::Link(cause) {
            error if self.door.is_worth_redialing(&error) => {
                self.peers.redial_master(master, self.door.clone())?
            }
            Error::Link(cause) => return Err(cause),
            _ => unreachable!("it was just made"),
        }
        let message = format!("lost the master: {why}; work goes on where it has leases");
        self.inbox.push_back(Notice { job: self.job, message }.into());
        (self.claim, self.outage, self.dispatcher.is_cut_off) = (None, Some((now, why)), true);
        Ok(())
    }

    fn tell_master<M: Into<Message>>(&mut self, master: &mut Link, message: impl FnOnce(ClaimId) -> M) {
        if let Some(claim) = self.claim {
            self.traffic.with_master += 1;
            master.send(message(claim));
        }
    }

    /// Sends what there is to send, and says when it next has to.
    pub fn step(&mut self, master: &mut Link, now: Instant) -> Instant {
        let contended = self.supply.as_ref().is_some_and(|supply| supply.contended);
        if self.roll_call.take_if(|due| *due <= now).is_some() && self.claim.is_some() {
            self.dispatcher.absent_agents().into_iter().for_each(|agent| self.peers.drop_agent(agent));
        }
        if self.next_beat <= now {
            self.peers.drop_unreachable(self.heartbeat * limits::MISSED_HEARTBEATS);
        }
        let retry_due = self.peers.retry(now);
        self.take_from_agents(master, now);
        let due =
            (!self.is_closing).then(|| self.dispatcher.step(now, contended, &mut self.actions)).flatten();
        let mut actions = std::mem::take(&mut self.actions);
        actions.drain(..).for_each(|action| self.carry_out(action, master));
        self.actions = actions;
        if self.next_beat <= now {
            self.next_beat = now + self.heartbeat;
            self.claim.inspect(|_| master.send(Heartbeat {}));
        }
        let paused_beat = self.dispatcher.is_paused().then(|| {
            if self.next_paused_beat <= now {
                self.next_paused_beat = now + PAUSED_BEAT;
                self.peers.beat();
            }
            self.next_paused_beat
        });
        self.peers.flush(master);
        [due, retry_due, paused_beat].into_iter().flatten().fold(self.next_beat, Instant::min)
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
        self.claim.is_some() && self.peers.has_leases()
    }

    fn take_from_master(&mut self, master: &mut Link, now: Instant) -> Result<(), LinkError> {
        while let Some(message) = master.pop()? {
            self.traffic.with_master += 1;
            match message {
                Message::Supply(supply) if Some(supply.claim) == self.claim => self.on_supply(supply),
                Message::Granted(granted) if Some(granted.claim) == self.claim && !self.is_closing => {
                    self.peers.on_granted(granted, now)
                }
                Message::ClaimOpened(opened) if self.claim.is_none() && !self.is_closing => {
                    self.heartbeat = heartbeat(&opened);
                    (self.claim, self.next_beat, self.demand) = (Some(opened.claim), now, Default::default());
                    self.roll_call = Some(now + self.heartbeat * (limits::MISSED_HEARTBEATS + 1));
                    self.dispatcher.on_new_claim();
                }
                Message::AgentLost(lost) => self.peers.drop_named(&lost.name),
                Message::Notice(notice) => self.inbox.push_back(Notice { job: self.job, ..notice }.into()),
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
        let told = self.supply.as_ref().and_then(unfit).map(|it| it.gist());
        self.inbox.extend(unfit(&supply).filter(|it| Some(it.gist()) != told).map(Message::from));
        self.supply = Some(supply);
    }

    fn take_from_agents(&mut self, master: &mut Link, now: Instant) {
        while let Some(news) = self.peers.news.pop_front() {
            match news {
                News::Message(agent, message) => self.on_agent_message(agent, message, now),
                News::Gone(agent, leases) => {
                    self.dispatcher.on_agent_lost(agent, now, &mut self.actions);
                    leases.into_iter().for_each(|lease| self.release(lease, 0, master));
                }
                News::Unreachable(message) => {
                    self.inbox.push_back(Notice { job: self.job(), message }.into())
                }
                News::AvoidanceChanged => self.ask(master),
            }
        }
    }

    fn on_agent_message(&mut self, agent: AgentId, message: Message, now: Instant) {
        self.traffic.from_agents += 1;
        match message {
            Message::Leased(leased) => self.dispatcher.on_leased(agent, &leased),
            Message::Reports(reports) => self.dispatcher.on_reports(agent, reports, now, &mut self.actions),
            Message::LeaseEnd(end) => self.dispatcher.on_lease_end(agent, end.lease, now),
            Message::Returned(returned) => self.dispatcher.on_returned(agent, &returned, now),
            Message::Output(output) if self.dispatcher.on_output(agent, &output) => {
                self.inbox.push_back(JobOutput { job: self.job(), chunk: output.chunk }.into());
            }
            Message::StreamCredit(credit) if self.dispatcher.on_stream_credit(agent, &credit) => {
                self.inbox.push_back(credit.into())
            }
            Message::Fetch(_) | Message::Piece(_) => self.inbox.push_back(message),
            _ => {}
        }
    }

    fn carry_out(&mut self, action: Action, master: &mut Link) {
        match action {
            Action::Send(agent, message) => {
                self.traffic.to_agents += 1;
                self.peers.send(agent, message.into());
            }
            Action::Ask(Request::Demand { slots, avoid }) => {
                self.demand = (slots, avoid);
                self.ask(master);
            }
            Action::Ask(Request::Release { lease, keep }) => self.release(lease, keep, master),
            // The master can't wait for a client to say so, which may hang.
            Action::Ask(Request::Filled(_)) | Action::Requeued(..) => {}
            Action::Tell(news) => {
                self.inbox.push_back(news.into_message(self.job(), |agent| self.peers.name(agent)).into())
            }
        }
    }

    fn ask(&mut self, master: &mut Link) {
        let avoid = self.demand.1.iter().copied().chain(self.peers.avoided()).map(|agent| agent.0).collect();
        let slots = self.demand.0;
        self.tell_master(master, |claim| Demand { claim, slots, avoid });
    }

    fn release(&mut self, lease: LeaseId, keep: u32, master: &mut Link) {
        self.tell_master(master, |claim| Release { claim, lease, keep });
    }
}

fn heartbeat(opened: &ClaimOpened) -> Duration {
    Duration::from_micros(opened.heartbeat_us).clamp(Duration::from_millis(1), Duration::from_secs(3600))
}

impl AsFd for Holder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.peers.as_fd()
    }
}
