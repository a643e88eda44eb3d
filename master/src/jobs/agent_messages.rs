//! Takes agents' messages about detached tasks, and tells each agent how many of them are stored.
//!
//! An agent keeps a detached task's output and report until it hears that, and sends them again to a new master.

use std::collections::{BTreeMap, BTreeSet};

use kaon_runtime::ConnId;
use kaon_schema::message::{Output, Reports, Retire, Returned, Stored, SurvivingTasks};
use kaon_schema::{AgentId, LeaseId};

use super::{DetachedJobs, JobContext};
use crate::effects::Effect;
use crate::journal::Journal;
use crate::store::StoreWrite;

/// An agent's message whose consequences must be stored.
pub(crate) enum DurableMessage {
    /// The tasks that the agent has from an earlier session.
    SurvivingTasks(SurvivingTasks),
    Reports(Reports),
    Output(Output),
    Returned(Returned),
    /// A retiring agent asks whether all that it has sent is stored, so that it may leave.
    MayLeave,
}

pub(super) struct AgentInbox {
    /// How many reports and outputs have come on each connection.
    received: BTreeMap<ConnId, u64>,
    /// After a restart, messages wait here until each job with running tasks has its template and a dispatcher.
    deferred: Option<Vec<(ConnId, AgentId, DurableMessage)>>,
    /// The agents that have asked whether they may leave.
    leaving: BTreeSet<AgentId>,
}

impl AgentInbox {
    pub fn new() -> Self {
        Self { received: BTreeMap::new(), deferred: Some(Vec::new()), leaving: BTreeSet::new() }
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        self.received.remove(&conn);
    }

    pub fn confirm_retirements(&mut self, journal: &mut Journal) {
        while let Some(agent) = self.leaving.pop_first() {
            journal.hold(Effect::Agent(agent, Retire { is_last: true, ..Retire::default() }.into()));
        }
    }

    fn acknowledge(&mut self, conn: ConnId, journal: &mut Journal) {
        let count = self.received.entry(conn).or_default();
        *count += 1;
        journal.hold(Effect::Stored(conn, Stored { count: *count }));
    }
}

impl DetachedJobs {
    /// Whether the lease may be from before the master's restart, so that its messages name a claim that is gone.
    pub fn may_have_adopted(&self, lease: LeaseId) -> bool {
        self.inbox.deferred.is_some() || self.recovery.adopted.contains_key(&lease)
    }

    pub fn on_agent_message(
        &mut self,
        conn: ConnId,
        agent: AgentId,
        message: DurableMessage,
        cx: &mut JobContext<'_>,
    ) {
        if let Some(deferred) = &mut self.inbox.deferred {
            return deferred.push((conn, agent, message));
        }
        if cx.shard.agents.get(agent).is_none() {
            return;
        }
        let now = cx.shard.now;
        let claim_of = |lease, claim| self.recovery.adopted.get(&lease).copied().unwrap_or(claim);
        match message {
            DurableMessage::MayLeave => {
                self.inbox.leaving.insert(agent);
            }
            DurableMessage::SurvivingTasks(surviving) => {
                self.recovery.on_surviving_tasks(agent, surviving, &mut self.records, &mut self.loaders, cx);
            }
            DurableMessage::Returned(returned) => {
                let claim = claim_of(returned.lease, returned.claim);
                cx.dispatchers
                    .with_claim(claim, |dispatcher, _| dispatcher.on_returned(agent, &returned, now));
            }
            DurableMessage::Reports(reports) => {
                let claim = claim_of(reports.lease, reports.claim);
                cx.dispatchers
                    .with_claim(claim, |dispatcher, out| dispatcher.on_reports(agent, reports, now, out));
                self.inbox.acknowledge(conn, cx.journal);
            }
            DurableMessage::Output(output) => {
                let job = cx.dispatchers.with_claim(claim_of(output.lease, output.claim), |dispatcher, _| {
                    dispatcher.job().filter(|_| dispatcher.on_output(agent, &output))
                });
                if let Some(job) = job.flatten()
                    && self.loaders.all.contains_key(&job)
                {
                    self.records.touch(job);
                    cx.journal.write(StoreWrite::Chunk(job, output.chunk));
                }
                self.inbox.acknowledge(conn, cx.journal);
            }
        }
    }

    pub(super) fn replay_deferred_messages(&mut self, cx: &mut JobContext<'_>) {
        if let Some(deferred) = self.inbox.deferred.take_if(|_| self.loaders.can_adopt()) {
            for (conn, agent, message) in deferred {
                self.on_agent_message(conn, agent, message, cx);
            }
        }
    }
}
