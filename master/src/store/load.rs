//! Reads what a master needs in order to serve. Results, inputs and templates stay in the store until they are wanted.

use std::collections::{BTreeMap, BTreeSet};

use kaon_schema::{AgentId, JobId};

use super::rows::{
    DesiredService, FORMAT, JobDescription, JobRow, RowKind, ServiceRow, StoredAgent, StoredJobState,
    StoredUsage, StoredUser, TaskStateRun,
};
use super::{Store, StoreError};
use crate::auth::User;

pub(crate) struct LoadedJob {
    pub description: JobDescription,
    pub job_state: StoredJobState,
    pub pages: Vec<(u64, Vec<TaskStateRun>)>,
}

#[derive(Default)]
pub(crate) struct LoadedService {
    pub desired: DesiredService,
    pub versions: BTreeMap<u32, Vec<u8>>,
}

#[derive(Default)]
pub(crate) struct LoadedState {
    pub services: BTreeMap<JobId, LoadedService>,
    pub last_job: u64,
    pub agent_sessions: BTreeMap<AgentId, StoredAgent>,
    pub drained: BTreeSet<String>,
    pub users: Vec<User>,
    /// With the first two numbers of their keys.
    pub usage: Vec<([u64; 2], StoredUsage)>,
    pub jobs: BTreeMap<JobId, LoadedJob>,
    /// Jobs whose inputs were still coming.
    pub abandoned: Vec<JobId>,
    pub segment_uses: Vec<(JobId, u64)>,
}

/// The epoch of the last master that used the store, or 0. The next must have a higher one.
pub fn last_epoch(store: &mut dyn Store) -> Result<u32, StoreError> {
    check_format(store)?;
    Ok(all::<u32, 0>(store, RowKind::Epoch)?.pop().map_or(0, |(_, epoch)| epoch))
}

fn check_format(store: &mut dyn Store) -> Result<(), StoreError> {
    match all::<u32, 0>(store, RowKind::Format)?.pop() {
        None | Some((_, 1..=FORMAT)) => Ok(()),
        Some((_, other)) => Err(StoreError::new(format!(
            "{} has format version {other}, and this kaon reads up to {FORMAT}; upgrade kaon",
            store.name()
        ))),
    }
}

pub(super) fn load(store: &mut dyn Store, epoch: u32) -> Result<LoadedState, StoreError> {
    if last_epoch(store)? >= epoch {
        return Err(StoreError::new(format!(
            "{} was used by a master of epoch {epoch} or later",
            store.name()
        )));
    }
    store.commit(&[RowKind::Format.put(&[], &FORMAT), RowKind::Epoch.put(&[], &epoch)])?;
    let mut loaded = LoadedState {
        last_job: all::<u64, 0>(store, RowKind::LastJob)?.pop().map_or(0, |(_, last)| last),
        agent_sessions: all(store, RowKind::Agent)?
            .into_iter()
            .map(|([agent], stay)| (AgentId(agent), stay))
            .collect(),
        users: users(store)?,
        usage: all(store, RowKind::Usage)?,
        drained: all::<_, 1>(store, RowKind::Drained)?.into_iter().map(|(_, name)| name).collect(),
        segment_uses: all(store, RowKind::Segment)?
            .into_iter()
            .map(|([job, number], ())| (JobId(job), number))
            .collect(),
        ..LoadedState::default()
    };
    let (mut described, mut incomplete) = (None, None);
    RowKind::Job.scan(store, &[], &[], |[job], part| {
        match (part, described.take()) {
            (JobRow::Description(description), None) => described = Some((job, description)),
            (JobRow::State(job_state), Some((same, description))) if same == job => {
                loaded.jobs.insert(JobId(job), LoadedJob { description, job_state, pages: Vec::new() });
            }
            (JobRow::Template(_), None) => {}
            _ => incomplete = Some(job),
        }
        incomplete.is_none()
    })?;
    if let Some(job) = incomplete.or(described.map(|(job, _)| job)) {
        return Err(StoreError::new(format!("{} is damaged, in job {job}", store.name())));
    }
    for ([job, page], runs) in all(store, RowKind::Marks)? {
        if let Some(job) = loaded.jobs.get_mut(&JobId(job)) {
            job.pages.push((page, runs));
        }
    }
    for ([service, version], part) in all(store, RowKind::Service)? {
        let service = loaded.services.entry(JobId(service)).or_default();
        match part {
            ServiceRow::Desired(desired) => service.desired = desired,
            ServiceRow::Version(frame) => _ = service.versions.insert(version as u32, frame),
        }
    }
    RowKind::Inputs.scan_keys(store, |job| {
        if !loaded.jobs.contains_key(&JobId(job)) && loaded.abandoned.last() != Some(&JobId(job)) {
            loaded.abandoned.push(JobId(job));
        }
    })?;
    loaded.last_job =
        loaded.jobs.keys().chain(&loaded.abandoned).fold(loaded.last_job, |last, job| last.max(job.0));
    Ok(loaded)
}

/// The users that an admin has added.
pub fn users(store: &mut dyn Store) -> Result<Vec<User>, StoreError> {
    let users = all::<StoredUser, 1>(store, RowKind::User)?.into_iter().map(|(_, stored)| stored.into_user());
    users
        .collect::<Option<_>>()
        .ok_or_else(|| StoreError::new(format!("{} is damaged, in a token", store.name())))
}

fn all<T: serde::de::DeserializeOwned, const N: usize>(
    store: &mut dyn Store,
    kind: RowKind,
) -> Result<Vec<([u64; N], T)>, StoreError> {
    let mut rows = Vec::new();
    kind.scan(store, &[], &[], |numbers, row| {
        rows.push((numbers, row));
        true
    })?;
    Ok(rows)
}
