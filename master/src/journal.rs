//! Group commit, and the rule that makes a restart safe: **nothing leaves the master before all that was decided ahead
//! of it is durable.**
//!
//! So a task goes to an agent only once the store says that it is there, an agent drops a result only once the store has
//! it, and a client hears only of what would survive a crash.
//!
//! One commit is under way at a time, and the next gathers whatever comes meanwhile. Prefetch hides the latency, and a
//! full disk stops dispatch with no further mechanism.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::JobId;
use kaon_schema::message::{Denial, Denied, MasterToClient};

use crate::allocator::AllocatorMail;
use crate::effects::Effect;
use crate::store::rows::RowKind;
use crate::store::{StoreChange, StoreError, StoreWrite};

/// How soon a commit that failed is tried again.
const RETRY: Duration = Duration::from_millis(250);

/// Something that waits for a commit.
#[allow(clippy::large_enum_variant)]
pub(crate) enum HeldOutput {
    Effect(Effect),
    Answer(ConnId, HeldAnswer),
}

/// The answer to a request, which the client gets once the request's writes are stored.
pub(crate) enum HeldAnswer {
    Message(Box<MasterToClient>),
    /// The job's state as it is after the commit.
    JobInfo(JobId),
    /// `Done`, once the allocator has also passed the change on to every shard.
    DoneOnAllShards,
}

#[derive(Default)]
pub(crate) struct Journal {
    /// The writes of the next commit.
    writes: Vec<StoreWrite>,
    /// What this turn has held. At the turn's end it is queued behind all of the turn's writes.
    held_this_turn: Vec<HeldOutput>,
    after_next: Vec<HeldOutput>,
    /// `Some` while a commit is under way.
    after_this: Option<Vec<HeldOutput>>,
    /// What may be sent now.
    pub released: Vec<HeldOutput>,
    /// Why the last commit failed, and when to try again.
    failure: Option<(StoreError, Instant)>,
    /// Why no new jobs are accepted, while the store is nearly full.
    pub shortage: Option<String>,
    /// Why the store is known to be unreachable, even if no commit has failed yet.
    pub outage: Option<String>,
    /// No job id up to this one is used again.
    last_retired_id: u64,
}

impl Journal {
    pub fn new(last_retired_id: u64) -> Self {
        Self { last_retired_id, ..Self::default() }
    }

    pub fn write(&mut self, write: StoreWrite) {
        self.writes.push(write);
    }

    /// Writes a row that belongs to no job.
    pub fn write_row(&mut self, change: StoreChange) {
        self.write(StoreWrite::Row(None, change));
    }

    /// Makes sure that no later start of the master gives out this id again.
    pub fn retire_id(&mut self, id: JobId) {
        self.last_retired_id = self.last_retired_id.max(id.0);
        self.write_row(RowKind::LastJob.put(&[], &self.last_retired_id));
    }

    /// Holds an effect back until all that this turn writes is stored.
    pub fn hold(&mut self, effect: Effect) {
        self.held_this_turn.push(HeldOutput::Effect(effect));
    }

    pub fn hold_answer(&mut self, conn: ConnId, answer: HeldAnswer) {
        self.held_this_turn.push(HeldOutput::Answer(conn, answer));
    }

    /// Refuses a change while commits fail, or would.
    pub fn check_writable(&self) -> Result<(), Denied> {
        match (self.failure(), &self.outage) {
            (Some(error), _) => Err(cant_write(error)),
            (None, Some(outage)) => Err(Denied::new(Denial::Store, outage)),
            (None, None) => Ok(()),
        }
    }

    pub fn failure(&self) -> Option<&StoreError> {
        self.failure.as_ref().map(|(error, _)| error)
    }

    /// Drops the pending writes of these jobs. They may be what a full disk has no room for.
    pub fn drop_writes(&mut self, jobs: &BTreeSet<JobId>) {
        self.writes.retain(|write| write.job().is_none_or(|job| !jobs.contains(&job)));
    }

    pub fn may_commit(&self, now: Instant) -> bool {
        self.after_this.is_none() && self.failure.as_ref().is_none_or(|&(_, due)| due <= now)
    }

    pub fn is_idle(&self) -> bool {
        self.after_this.is_none()
    }

    /// Ends a turn, and returns the next commit if it is time for one. `has_unwritten` says that a caller has changes
    /// for the next commit that it has not turned into writes yet.
    pub fn next_commit(&mut self, has_unwritten: bool, now: Instant) -> Option<Vec<StoreWrite>> {
        let queue = match &mut self.after_this {
            _ if has_unwritten || !self.writes.is_empty() => &mut self.after_next,
            Some(after_this) => after_this,
            None => &mut self.released,
        };
        queue.append(&mut self.held_this_turn);
        if self.writes.is_empty() || !self.may_commit(now) {
            return None;
        }
        self.after_this = Some(std::mem::take(&mut self.after_next));
        Some(std::mem::take(&mut self.writes))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.failure.as_ref().filter(|_| self.after_this.is_none()).map(|&(_, due)| due)
    }

    pub fn on_committed(&mut self) {
        if self.failure.take().is_some() {
            tracing::info!("the store can be written again");
        }
        self.released.extend(self.after_this.take().unwrap_or_default());
    }

    /// Queues the writes again. Returns the clients that were waiting for an answer, who must be told at once.
    pub fn on_failed(&mut self, mut writes: Vec<StoreWrite>, error: StoreError, now: Instant) -> Vec<ConnId> {
        if self.failure().is_none() {
            tracing::error!(
                "can't write {error}; detached jobs pause, and new ones are refused, until it works again"
            );
        }
        self.failure = Some((error, now + RETRY));
        writes.append(&mut self.writes);
        self.writes = writes;
        let (mut clients, mut kept) = (Vec::new(), Vec::new());
        let mut held = self.after_this.take().unwrap_or_default();
        held.append(&mut self.after_next);
        held.append(&mut self.held_this_turn);
        for held in held {
            match held {
                HeldOutput::Answer(conn, _) => clients.push(conn),
                // These announce what the commit holds, so they must wait for it.
                HeldOutput::Effect(Effect::Allocator(
                    AllocatorMail::Users(_) | AllocatorMail::Drained(..) | AllocatorMail::AgentForgotten(_),
                )) => kept.push(held),
                // Holding these would keep leases from attached jobs, which need no store.
                HeldOutput::Effect(Effect::Allocator(_)) => self.released.push(held),
                other => kept.push(other),
            }
        }
        self.after_next = kept;
        clients
    }
}

pub(crate) fn cant_write(error: &StoreError) -> Denied {
    let message =
        format!("the master can't write {error}\n  hint: {}; it then goes on by itself", error.hint);
    Denied::new(Denial::Store, message)
}

#[cfg(test)]
mod tests {
    use kaon_schema::ClaimId;

    use super::*;

    #[test]
    fn a_failed_commit_lets_leases_go_and_holds_back_a_drain_until_that_is_stored() {
        let (mut journal, now) = (Journal::default(), Instant::now());
        journal.write(StoreWrite::Row(None, RowKind::Drained.put(&[1], &String::from("a"))));
        for mail in [AllocatorMail::Drained("a".into(), true), AllocatorMail::ClaimClosed(ClaimId(1))] {
            journal.hold(Effect::Allocator(mail));
        }
        let writes = journal.next_commit(false, now).unwrap();
        journal.on_failed(writes, StoreError::new("the disk is full".to_string()), now);
        assert!(matches!(
            journal.released[..],
            [HeldOutput::Effect(Effect::Allocator(AllocatorMail::ClaimClosed(_)))]
        ));
        journal.next_commit(false, now + RETRY).unwrap();
        journal.on_committed();
        assert!(matches!(
            journal.released[..],
            [_, HeldOutput::Effect(Effect::Allocator(AllocatorMail::Drained(..)))]
        ));
    }
}
