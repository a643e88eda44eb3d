//! One claim of a direct client: its dispatcher, its leases on this host, and what the master has been told.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use kaon_calls::RingAnswer;
use kaon_dispatch::{DispatchAction, Dispatcher};
use kaon_schema::message::{AgentToHolder, JobOutput, Nested, OpenClaim, Supply, Unfit};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Message, Report};

use super::local_leases::{LeaseOutputs, LocalLeases};

/// Names a claim within its holder. Unlike the master's id for it, this lasts through a restart of the master.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ClaimKey(pub u64);

/// What a holder has for its run or its pool.
#[expect(clippy::large_enum_variant, reason = "each is handled at once, and a box would cost an allocation")]
pub(crate) enum HolderEvent {
    /// What a master would send, or what an executor asks for.
    Message(ClaimKey, Message),
    /// Final results, and the agent that they came from, if any did.
    Finished(ClaimKey, Option<AgentId>, Vec<Report>),
    /// From a call that makes calls.
    Nested(ClaimKey, AgentId, Nested),
    LeaseEnded(LeaseId),
    AgentGone(AgentId),
    /// The claim was refused, or its actor has ended, for this reason. Nothing more is sent for it.
    ClaimEnded(ClaimKey, String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClaimKind {
    Tasks,
    /// It has had no lease yet.
    NewActor,
    /// No other lease may take this one's place.
    Actor(LeaseId),
}

pub(crate) struct HeldClaim {
    pub key: ClaimKey,
    pub dispatcher: Dispatcher,
    pub local: LocalLeases,
    pub actions: Vec<DispatchAction>,
    /// For a pool: the calls that succeeded in the local leases. They come ahead of the holder's events.
    pub successes: Vec<(AgentId, RingAnswer)>,
    pub(super) kind: ClaimKind,
    /// Absent while the master is away, and until it has answered.
    pub(super) id: Option<ClaimId>,
    /// Whether it is an actor's, in a lease that the present master has not granted.
    pub(super) has_former_lease: bool,
    pub(super) supply: Option<Supply>,
    /// The dispatcher's last demand.
    pub(super) wanted_slots: u32,
    pub(super) unwanted_agents: Vec<AgentId>,
    /// How many slots of each lease it has lent.
    pub(super) lent: BTreeMap<LeaseId, u32>,
    /// Whether its dispatcher takes no more steps.
    pub(super) is_stopped: bool,
    /// Whether the master has been asked to take its leases back.
    pub(super) is_closed: bool,
    /// Whether anything has happened to it since its last step, and when the next is due otherwise.
    pub(super) is_changed: bool,
    pub(super) due: Option<Instant>,
}

impl HeldClaim {
    pub(super) fn new(key: ClaimKey, dispatcher: Dispatcher, kind: ClaimKind) -> Self {
        Self {
            key,
            dispatcher,
            local: LocalLeases::default(),
            actions: Vec::new(),
            successes: Vec::new(),
            kind,
            id: None,
            has_former_lease: false,
            supply: None,
            wanted_slots: 0,
            unwanted_agents: Vec::new(),
            lent: BTreeMap::new(),
            is_stopped: false,
            is_closed: false,
            is_changed: true,
            due: None,
        }
    }

    /// How many calls it has that are yet to be answered. Those of a closed claim have been given up.
    #[inline]
    pub fn calls_held(&self) -> u64 {
        if self.is_closed { 0 } else { self.dispatcher.held() }
    }

    /// How many of those are in leases.
    #[inline]
    pub fn calls_out(&self) -> u64 {
        self.dispatcher.depths()[1]
    }

    pub(super) fn terms(&self, identity: &OpenClaim) -> OpenClaim {
        with_identity(
            OpenClaim { is_actor: self.kind != ClaimKind::Tasks, ..self.dispatcher.claim() },
            identity,
        )
    }

    /// Whether it asks a master for leases.
    pub(super) fn wants_leases(&self) -> bool {
        !self.is_stopped && !matches!(self.kind, ClaimKind::Actor(_))
    }

    /// Whether a turn can pass it by. A pool may have thousands of idle actors.
    pub(super) fn is_resting(&self, now: Instant) -> bool {
        !self.is_changed && self.dispatcher.held() == 0 && self.due.is_none_or(|due| due > now)
    }

    pub(super) fn local_and_outputs(&mut self) -> (&mut LocalLeases, LeaseOutputs<'_>) {
        let Self { local, dispatcher, actions, successes, .. } = self;
        (local, LeaseOutputs { dispatcher, actions, successes })
    }

    pub(super) fn on_opened(&mut self, id: ClaimId) {
        self.id = Some(id);
        self.wanted_slots = 0;
        self.unwanted_agents.clear();
        if !self.has_former_lease {
            self.dispatcher.on_new_claim();
        }
    }

    /// Returns why no agent fits, if that is new.
    pub(super) fn on_supply(&mut self, supply: Supply, job: JobId) -> Option<Unfit> {
        if self.has_former_lease {
            return None;
        }
        // An actor stays where it is, however its calls fare there.
        let most = if self.kind == ClaimKind::Tasks { u32::MAX } else { 1 };
        self.dispatcher.on_supply(supply.fitting.min(most) as usize);
        let unfit =
            |it: &Supply| Some(Unfit { job, nearest: it.nearest.clone(), reason: it.reason.clone()? });
        let told = self.supply.as_ref().and_then(unfit).map(|it| it.cause_key());
        let new_cause = unfit(&supply).filter(|unfit| Some(unfit.cause_key()) != told);
        self.supply = Some(supply);
        new_cause
    }

    /// Returns why its actor has ended, if this says so.
    pub(super) fn on_agent_message(
        &mut self,
        agent: AgentId,
        message: AgentToHolder,
        job: JobId,
        events: &mut VecDeque<HolderEvent>,
        now: Instant,
    ) -> Option<String> {
        let (key, is_actors) = (self.key, self.kind == ClaimKind::Actor(message.lease()));
        match message {
            AgentToHolder::Leased(leased) => {
                match self.kind {
                    ClaimKind::NewActor if leased.slots > 0 => {
                        self.kind = ClaimKind::Actor(leased.lease);
                        self.has_former_lease = self.id != Some(leased.claim);
                    }
                    ClaimKind::Actor(_) if !is_actors => return None,
                    // The call that runs may still end well.
                    ClaimKind::Actor(_) => self.is_stopped |= leased.slots == 0,
                    _ => {}
                }
                self.dispatcher.on_leased(agent, &leased);
                self.local.on_resized(leased.lease);
            }
            AgentToHolder::Reports(reports) => {
                self.dispatcher.on_reports(agent, reports, now, &mut self.actions)
            }
            AgentToHolder::LeaseEnd(end) => {
                let (local, mut outputs) = self.local_and_outputs();
                local.close(|lease, _| lease == end.lease, &mut outputs, now);
                self.dispatcher.on_lease_emptied(agent, end.lease, now);
                self.lent.remove(&end.lease);
                events.push_back(HolderEvent::LeaseEnded(end.lease));
                return is_actors.then(|| RECALLED.into());
            }
            AgentToHolder::ExecutorEnd(end) => {
                let why = is_actors
                    .then(|| if self.is_stopped { RECALLED.into() } else { end.report.message.clone() });
                let (local, mut outputs) = self.local_and_outputs();
                local.on_executor_end(end, &mut outputs, now);
                return why;
            }
            // These calls were counted as returned when the lease's queue moved here.
            AgentToHolder::Returned(returned) if self.local.has(returned.lease) => {}
            AgentToHolder::Returned(returned) => self.dispatcher.on_returned(agent, &returned, now),
            AgentToHolder::Output(output) if self.dispatcher.on_output(agent, &output) => {
                events.push_back(HolderEvent::Message(key, JobOutput { job, chunk: output.chunk }.into()));
            }
            AgentToHolder::StreamCredit(credit) if self.dispatcher.on_stream_credit(agent, &credit) => {
                events.push_back(HolderEvent::Message(key, credit.into()))
            }
            AgentToHolder::Fetch(_) | AgentToHolder::Piece(_) | AgentToHolder::Partial(_) => {
                events.push_back(HolderEvent::Message(key, message.into()))
            }
            AgentToHolder::Nested(nested) => events.push_back(HolderEvent::Nested(key, agent, nested)),
            // These are from an attempt that has ended.
            AgentToHolder::Output(_) | AgentToHolder::StreamCredit(_) => {}
            AgentToHolder::Rings(_) => unreachable!("it comes as an event of its own"),
        }
        None
    }
}

/// Adds what all of a holder's claims have in common.
pub(super) fn with_identity(terms: OpenClaim, identity: &OpenClaim) -> OpenClaim {
    OpenClaim {
        affinity: identity.affinity,
        name: identity.name.clone(),
        command: identity.command.clone(),
        ..terms
    }
}

const RECALLED: &str = "its agent took its slot back, as it does when it drains or stops";
