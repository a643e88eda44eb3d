//! The clients that wait for a job to change or to end.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::JobId;
use kaon_schema::message::{AskJob, Denial, Denied};

use crate::jobs::no_job;
use crate::jobs::records::JobRecords;

const MAX_WAIT: Duration = Duration::from_secs(60);

struct JobWatch {
    job: JobId,
    /// The version that the client has seen. With `None`, it waits for the job's end.
    version: Option<u64>,
    deadline: Instant,
}

#[derive(Default)]
pub(crate) struct Watches {
    all: BTreeMap<ConnId, JobWatch>,
    next_check: Option<Instant>,
}

impl Watches {
    pub fn add(
        &mut self,
        conn: ConnId,
        ask: &AskJob,
        caller: &str,
        records: &JobRecords,
        now: Instant,
    ) -> Result<(), Denied> {
        let job = records.find(ask, caller).ok_or_else(|| match (ask.job.0, &*ask.name) {
            (0, "") => Denied::new(Denial::NotFound, format!("there is no job of {caller}'s yet")),
            (0, name) => Denied::new(
                Denial::NotFound,
                format!("no job is named {name:.200}, of those that are {caller}'s; `kaon jobs` lists them"),
            ),
            _ => no_job(ask.job),
        })?;
        let deadline = now + Duration::from_micros(ask.wait_us).min(MAX_WAIT);
        self.all.insert(conn, JobWatch { job, version: ask.version, deadline });
        self.check_at(now);
        Ok(())
    }

    pub fn remove(&mut self, conn: ConnId) {
        self.all.remove(&conn);
    }

    pub fn check_at(&mut self, time: Instant) {
        self.next_check = Some(time);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_check
    }

    /// Removes the watches whose job has changed or whose time is up.
    pub fn take_finished(&mut self, records: &JobRecords, now: Instant) -> Vec<(ConnId, JobId)> {
        if self.next_check.is_none_or(|due| now < due) {
            return Vec::new();
        }
        let is_finished = |_: &ConnId, watch: &mut JobWatch| {
            let has_changed = records.stored(watch.job).is_none_or(|(job, stored)| {
                watch.version.map_or(stored.job_state.end.is_some(), |version| version != job.version)
            });
            has_changed || watch.deadline <= now
        };
        let finished = self.all.extract_if(.., is_finished).map(|(conn, watch)| (conn, watch.job)).collect();
        self.next_check = self.all.values().map(|watch| watch.deadline).min();
        finished
    }
}
