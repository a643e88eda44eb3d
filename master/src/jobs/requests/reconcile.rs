//! Tells a client the states of tasks. Each answer is one page, small enough to delay no heartbeat.

use kaon_schema::message::{Denial, Denied, Reconcile, TaskStates};
use kaon_schema::{AgentId, JobId, TaskState, limits};
use rustc_hash::FxHashMap;

use crate::jobs::no_job;
use crate::jobs::records::JobRecords;
use crate::jobs::task_states::TaskEntry;

struct ReconcilePage<'a> {
    answer: TaskStates,
    places: FxHashMap<AgentId, u32>,
    name: &'a dyn Fn(AgentId) -> String,
}

impl ReconcilePage<'_> {
    fn add(&mut self, job: JobId, indexes: impl Iterator<Item = u64>, state: TaskState, entry: TaskEntry) {
        let TaskStates { jobs, indexes: all, states, attempts, agents, names, .. } = &mut self.answer;
        let place = if state != TaskState::Running {
            0
        } else {
            *self.places.entry(entry.agent).or_insert_with(|| {
                names.push((self.name)(entry.agent));
                names.len() as u32 - 1
            })
        };
        all.extend(indexes);
        jobs.resize(all.len(), job.0);
        states.resize(all.len(), state);
        attempts.resize(all.len(), entry.attempts());
        agents.resize(all.len(), place);
    }
}

pub(super) fn answer(
    request: &Reconcile,
    records: &JobRecords,
    name: &dyn Fn(AgentId) -> String,
) -> Result<TaskStates, Denied> {
    let answer = TaskStates { names: vec![String::new()], ..TaskStates::default() };
    let mut slice = ReconcilePage { answer, places: FxHashMap::default(), name };
    if request.job == JobId(0) && request.indexes.is_empty() {
        running(request, JobId(u64::MAX), records, &mut slice);
        return Ok(slice.answer);
    }
    let (job, stored) = records.stored(request.job).ok_or_else(|| no_job(request.job))?;
    if request.indexes.len() > limits::RECONCILE_TASKS {
        return Err(Denied::new(
            Denial::Invalid,
            format!("one request may name at most {} tasks", limits::RECONCILE_TASKS),
        ));
    }
    if request.indexes.is_empty() {
        running(&Reconcile { next_job: request.job, ..request.clone() }, request.job, records, &mut slice);
    }
    for &index in &request.indexes {
        let position = job.positions.of(index).ok_or_else(|| job.no_task(request.job, index))?;
        let entry = stored.task_states.get(position);
        slice.add(request.job, [index].into_iter(), stored.of(entry.state), entry);
    }
    Ok(slice.answer)
}

/// Lists running tasks. Each job and each run that is skipped counts as one task, so even an empty page is quick.
fn running(request: &Reconcile, last_job: JobId, records: &JobRecords, slice: &mut ReconcilePage<'_>) {
    let mut left = limits::RECONCILE_TASKS as u64;
    for (&id, job) in records.jobs.range(request.next_job..=last_job) {
        let from = if id == request.next_job { request.next_position } else { 0 };
        let task_states = job
            .stored
            .as_ref()
            .map(|stored| &stored.task_states)
            .filter(|task_states| task_states.count(TaskState::Running) > 0);
        let stop = |slice: &mut ReconcilePage<'_>, position| {
            (slice.answer.next_job, slice.answer.next_position) = (id, position)
        };
        if left == 0 {
            return stop(slice, from);
        }
        for (run, entry) in task_states.into_iter().flat_map(|task_states| task_states.within(from..u64::MAX))
        {
            let end = if entry.state == TaskState::Running { run.end.min(run.start + left) } else { run.end };
            left -= if entry.state == TaskState::Running { end - run.start } else { 1 };
            if entry.state == TaskState::Running {
                slice.add(
                    id,
                    (run.start..end).map(|position| job.positions.index(position)),
                    entry.state,
                    entry,
                );
            }
            if left == 0 {
                return stop(slice, end);
            }
        }
        left -= 1;
    }
}
