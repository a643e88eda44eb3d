//! The dispatcher: a state machine that fills leases with one job's tasks. It has no I/O and no clock.
//!
//! Its driver calls the `on_*` methods as events come, then [`Dispatcher::step`] once per batch of them,
//! and carries out the [`Action`]s.

mod backlog;
mod by_index;
mod demand;
mod dispatcher;
mod health;
mod history;
mod job;
mod leases;
mod prefetch;
mod stdin;
mod streaks;

#[cfg(test)]
mod tests;

use kaon_schema::message::{JobEnd, Notice, Results};
use kaon_schema::{AgentId, JobId, LeaseId, Message, Report};

pub use dispatcher::Dispatcher;
pub use history::History;
pub use job::{Expected, Refusal};

/// What a dispatcher needs done.
#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    /// Send this to an agent.
    Send(AgentId, Message),
    /// Ask this of the allocator.
    Ask(Request),
    /// Tell the job's client.
    Tell(News),
    /// Tell a detached job's store that the task of this index waits again.
    Requeued(u64, History),
}

/// What a dispatcher asks of the allocator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Request {
    /// It could use this many slots in all, and wants no new ones on these agents.
    #[allow(missing_docs)]
    Demand { slots: u32, avoid: Vec<AgentId> },
    /// It has had its chance to fill the lease, which may be recalled from now on.
    Filled(LeaseId),
    /// It gives back all but `keep` slots of a lease.
    #[allow(missing_docs)]
    Release { lease: LeaseId, keep: u32 },
}

/// What a job's client is told.
#[derive(Debug, PartialEq, Eq)]
pub enum News {
    /// Final results, and the agent that they came from, if any did.
    Finished(Option<AgentId>, Vec<Report>),
    /// The job uses this agent no more, for this reason.
    Benched(AgentId, String),
    /// A task can't start on this agent, for this reason, and waits for another to have room.
    Stranded(AgentId, String),
    /// The task would run again, but has read more of its stdin than the client has kept.
    StdinSpent,
    /// The job is over.
    Ended(JobEnd),
}

impl News {
    /// The message that tells it, given the agents' names.
    pub fn into_message<'a>(self, job: JobId, name: impl Fn(AgentId) -> &'a str) -> Message {
        let notice = |message| Notice { job, message }.into();
        match self {
            Self::Finished(agent, reports) => {
                Results { job, agent: agent.map_or("", name).to_owned(), reports }.into()
            }
            Self::Benched(agent, why) => {
                notice(format!("agent {} is benched for this job: {why}", name(agent)))
            }
            Self::Stranded(agent, why) => {
                notice(format!("a task waits for room on another agent, because on {}: {why}", name(agent)))
            }
            Self::StdinSpent => notice(
                "the task is not run again, because the stdin that it has read is gone; redirect it from a file".into(),
            ),
            Self::Ended(end) => end.into(),
        }
    }
}
