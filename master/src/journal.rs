//! Group commit, and the rule that makes a restart safe: nothing leaves the master before all that was decided
//! ahead of it is durable. So a task goes to an agent only once the store says that it is there, an agent drops a
//! result only once the store has it, and a client hears only of what would survive.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::JobId;
use kaon_schema::message::Stored;

use crate::allocator::Mail;
use crate::holders::dispatchers::Effect;
use crate::store::{StoreError, Write};

/// How soon a commit that failed is tried again.
const RETRY: Duration = Duration::from_millis(250);

/// What waits for a commit.
pub(crate) enum Held {
    Effect(Effect),
    Stored(ConnId, Stored),
    /// A client, and the answer that is then made for it.
    Answer(ConnId, Answer),
}

pub(crate) enum Answer {
    Staged,
    /// For a change that the allocator passes on to the shards.
    Done,
    Accepted(JobId),
    Info(JobId),
    /// One that was made when the request came.
    Made(Box<kaon_schema::message::JobInfo>),
    Services(kaon_schema::message::ServiceList),
}

#[derive(Default)]
pub(crate) struct Journal {
    writes: Vec<Write>,
    /// What this turn has added. It is placed at the turn's end, behind all of the turn's writes.
    unplaced: Vec<Held>,
    after_next: Vec<Held>,
    /// Present while a commit is under way.
    after_this: Option<Vec<Held>>,
    pub released: Vec<Held>,
    /// Why the last commit failed, and when to try again.
    failure: Option<(StoreError, Instant)>,
}

impl Journal {
    pub fn write(&mut self, write: Write) {
        self.writes.push(write);
    }

    pub fn hold(&mut self, held: Held) {
        self.unplaced.push(held);
    }

    pub fn failure(&self) -> Option<&StoreError> {
        self.failure.as_ref().map(|(error, _)| error)
    }

    /// Drops what has not been written of some jobs, which may be what a full disk has no room for.
    pub fn drop_writes(&mut self, jobs: &BTreeSet<JobId>) {
        self.writes.retain(|write| write.job().is_none_or(|job| !jobs.contains(&job)));
    }

    pub fn may_commit(&self, now: Instant) -> bool {
        self.after_this.is_none() && self.failure.as_ref().is_none_or(|&(_, due)| due <= now)
    }

    pub fn is_idle(&self) -> bool {
        self.after_this.is_none()
    }

    /// Ends a turn, and gives the next commit if it is time for one. `has_unwritten` says that changes wait for it
    /// which are not writes yet.
    pub fn cut(&mut self, has_unwritten: bool, now: Instant) -> Option<Vec<Write>> {
        let place = match &mut self.after_this {
            _ if has_unwritten || !self.writes.is_empty() => &mut self.after_next,
            Some(after_this) => after_this,
            None => &mut self.released,
        };
        place.append(&mut self.unplaced);
        (!self.writes.is_empty() && self.may_commit(now)).then(|| {
            self.after_this = Some(std::mem::take(&mut self.after_next));
            std::mem::take(&mut self.writes)
        })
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

    /// Returns the clients that were waiting, who are told at once.
    pub fn on_failed(&mut self, mut writes: Vec<Write>, error: StoreError, now: Instant) -> Vec<ConnId> {
        if self.failure().is_none() {
            tracing::error!(
                "can't write {error}; detached jobs pause, and new ones are refused, until it works again"
            );
        }
        self.failure = Some((error, now + RETRY));
        writes.append(&mut self.writes);
        self.writes = writes;
        let (mut clients, mut kept) = (Vec::new(), Vec::new());
        for held in self
            .after_this
            .take()
            .into_iter()
            .flatten()
            .chain(self.after_next.drain(..))
            .chain(self.unplaced.drain(..))
        {
            match held {
                Held::Answer(conn, _) => clients.push(conn),
                // These tell of what the commit holds.
                Held::Effect(Effect::Allocator(Mail::Users(_) | Mail::Drained(..))) => kept.push(held),
                // Otherwise the leases could not be recalled for jobs that need no store.
                Held::Effect(Effect::Allocator(_)) => self.released.push(held),
                other => kept.push(other),
            }
        }
        self.after_next = kept;
        clients
    }
}

#[cfg(test)]
mod tests {
    use kaon_schema::ClaimId;

    use super::*;
    use crate::store::rows::Kind;

    #[test]
    fn a_failed_commit_lets_leases_go_and_holds_back_a_drain_until_that_is_stored() {
        let (mut journal, now) = (Journal::default(), Instant::now());
        journal.write(Write::Row(None, Kind::Drained.put(&[1], &String::from("a"))));
        for mail in [Mail::Drained("a".into(), true), Mail::ClaimClosed(ClaimId(1))] {
            journal.hold(Held::Effect(Effect::Allocator(mail)));
        }
        let writes = journal.cut(false, now).unwrap();
        journal.on_failed(writes, StoreError::new("the disk is full".to_string()), now);
        assert!(matches!(journal.released[..], [Held::Effect(Effect::Allocator(Mail::ClaimClosed(_)))]));
        journal.cut(false, now + RETRY).unwrap();
        journal.on_committed();
        assert!(matches!(journal.released[..], [_, Held::Effect(Effect::Allocator(Mail::Drained(..)))]));
    }
}
