//! Tells a client where tasks stand. One answer is one slice, of a size that holds up no heartbeat, and the client
//! asks for the next.

use kaon_schema::message::{Denial, Denied, Reconcile, TaskStates};
use kaon_schema::{AgentId, JobId, TaskState, limits};
use rustc_hash::FxHashMap;

use super::no_job;
use crate::jobs::marks::Mark;
use crate::jobs::records::Records;

struct Slice<'a> {
    answer: TaskStates,
    places: FxHashMap<AgentId, u32>,
    name: &'a dyn Fn(AgentId) -> String,
}

impl Slice<'_> {
    fn add(&mut self, job: JobId, indexes: impl Iterator<Item = u64>, state: TaskState, mark: Mark) {
        let TaskStates { jobs, indexes: all, states, attempts, agents, names, .. } = &mut self.answer;
        let place = if state != TaskState::Running {
            0
        } else {
            *self.places.entry(mark.agent).or_insert_with(|| {
                names.push((self.name)(mark.agent));
                names.len() as u32 - 1
            })
        };
        all.extend(indexes);
        jobs.resize(all.len(), job.0);
        states.resize(all.len(), state);
        attempts.resize(all.len(), mark.attempts());
        agents.resize(all.len(), place);
    }
}

pub(super) fn answer(
    request: &Reconcile,
    records: &Records,
    name: &dyn Fn(AgentId) -> String,
) -> Result<TaskStates, Denied> {
    let answer = TaskStates { names: vec![String::new()], ..TaskStates::default() };
    let mut slice = Slice { answer, places: FxHashMap::default(), name };
    if request.job == JobId(0) && request.indexes.is_empty() {
        running(request, JobId(u64::MAX), records, &mut slice);
        return Ok(slice.answer);
    }
    let (job, shown) = records.shown(request.job).ok_or_else(|| no_job(request.job))?;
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
        let mark = shown.marks.get(position);
        slice.add(request.job, [index].into_iter(), shown.of(mark.state), mark);
    }
    Ok(slice.answer)
}

/// Every job and run that is looked at counts as a task does, so that a slice is short even if it is empty.
fn running(request: &Reconcile, last_job: JobId, records: &Records, slice: &mut Slice<'_>) {
    let mut left = limits::RECONCILE_TASKS as u64;
    for (&id, job) in records.jobs.range(request.next_job..=last_job) {
        let from = if id == request.next_job { request.next_position } else { 0 };
        let marks =
            job.shown.as_ref().map(|shown| &shown.marks).filter(|marks| marks.count(TaskState::Running) > 0);
        let stop = |slice: &mut Slice<'_>, position| {
            (slice.answer.next_job, slice.answer.next_position) = (id, position)
        };
        if left == 0 {
            return stop(slice, from);
        }
        for (run, mark) in marks.into_iter().flat_map(|marks| marks.within(from..u64::MAX)) {
            let end = if mark.state == TaskState::Running { run.end.min(run.start + left) } else { run.end };
            left -= if mark.state == TaskState::Running { end - run.start } else { 1 };
            if mark.state == TaskState::Running {
                slice.add(
                    id,
                    (run.start..end).map(|position| job.positions.index(position)),
                    mark.state,
                    mark,
                );
            }
            if left == 0 {
                return stop(slice, end);
            }
        }
        left -= 1;
    }
}
