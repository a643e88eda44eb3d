//! What an agent has of detached jobs: each task until its report is stored, and each message that the master has
//! not stored yet. A master that has restarted rebuilds its view from this. No I/O.

use std::collections::{BTreeMap, VecDeque};

use kaon_schema::message::{Leftovers, Reports, Returned, Task, Tasks};
use kaon_schema::{JobId, LeaseId, Outcome, Report, limits};

/// A lease, an index and an attempt.
type Key = (LeaseId, u64, u32);

struct Kept {
    job: JobId,
    input: Vec<u8>,
    is_reported: bool,
}

/// A frame, and the tasks that it reports.
type Held = (Vec<u8>, Vec<Key>);

/// It is bounded because the master sends tasks and windows only as it stores.
#[derive(Default)]
pub(crate) struct Custody {
    tasks: BTreeMap<Key, Kept>,
    held: VecDeque<Held>,
    /// How many messages of the present connection are stored.
    stored: u64,
}

impl Custody {
    pub fn holds_nothing(&self) -> bool {
        self.held.is_empty()
    }

    pub fn on_tasks(&mut self, job: JobId, batch: Tasks) {
        for Task { index, attempt, input } in batch.tasks {
            self.tasks.insert((batch.lease, index, attempt), Kept { job, input, is_reported: false });
        }
    }

    pub fn on_returned(&mut self, Returned { lease, indexes, .. }: &Returned) {
        for &index in indexes {
            let attempts = (*lease, index, 0)..=(*lease, index, u32::MAX);
            self.tasks.extract_if(attempts, |_, kept| !kept.is_reported).for_each(drop);
        }
    }

    pub fn hold_output(&mut self, frame: &[u8]) {
        self.held.push_back((frame.to_vec(), Vec::new()));
    }

    pub fn hold_reports(&mut self, reports: &Reports, frame: &[u8]) {
        let keys = Vec::from_iter(reports.reports.iter().map(|it| (reports.lease, it.index, it.attempt)));
        keys.iter().for_each(|&key| _ = self.tasks.entry(key).and_modify(|kept| kept.is_reported = true));
        self.held.push_back((frame.to_vec(), keys));
    }

    pub fn on_stored(&mut self, count: u64) {
        while self.stored < count
            && let Some((_, keys)) = self.held.pop_front()
        {
            self.stored += 1;
            // One that isn't reported has been sent again since.
            keys.into_iter()
                .for_each(|key| self.tasks.extract_if(key..=key, |_, kept| kept.is_reported).for_each(drop));
        }
    }

    /// Reports as lost all that had no report.
    pub fn on_launcher_lost(&mut self) {
        let lost =
            Vec::from_iter(self.tasks.iter().filter(|(_, kept)| !kept.is_reported).map(|(&key, _)| key));
        let of_each_lease = lost.chunk_by(|one, other| one.0 == other.0);
        for keys in of_each_lease.flat_map(|keys| keys.chunks(limits::PREFETCH_TASKS as usize)) {
            let report = |&(_, index, attempt): &Key| Report {
                index,
                attempt,
                outcome: Outcome::Lost,
                ..Report::default()
            };
            let reports = Reports {
                lease: keys[0].0,
                reports: keys.iter().map(report).collect(),
                durable: true,
                ..Reports::default()
            };
            self.hold_reports(&reports, &kaon_schema::encode(&reports.clone().into()));
        }
    }

    /// What a new connection starts with: the tasks, and then every frame again. The attempts of one index stay
    /// in one message.
    pub fn begin_connection(&mut self) -> (Vec<Leftovers>, impl Iterator<Item = &[u8]>) {
        self.stored = 0;
        let (mut leftovers, mut bytes) = (Vec::<Leftovers>::new(), 0);
        for (&(lease, index, attempt), Kept { job, input, .. }) in &self.tasks {
            let task = Task { index, attempt, input: input.clone() };
            bytes += input.len() + limits::RESULT_BYTES as usize;
            match leftovers.last_mut().filter(|it| {
                (it.lease, it.job) == (lease, *job)
                    && (bytes < limits::BATCH_BYTES
                        || it.tasks.last().is_some_and(|last| last.index == index))
            }) {
                Some(open) => open.tasks.push(task),
                None => {
                    bytes = input.len();
                    leftovers.push(Leftovers { lease, job: *job, tasks: vec![task], last: false });
                }
            }
        }
        leftovers.push(Leftovers { last: true, ..Leftovers::default() });
        (leftovers, self.held.iter().map(|(frame, _)| &frame[..]))
    }
}
