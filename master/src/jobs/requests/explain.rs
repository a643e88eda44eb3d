//! What a job waits for, as far as the first shard knows. The allocator knows the rest.

use kaon_schema::message::{Denied, Explanation, Obstacle, Reason};
use kaon_schema::{ClaimId, JobId, TaskState};

use super::view::JobView;
use crate::jobs::dependencies::Blocker;

pub(super) enum WaitCause {
    Known(Explanation),
    /// The job wants slots, and agents that fit it are up.
    AskAllocator(ClaimId),
}

pub(super) fn job(view: JobView<'_>, id: JobId) -> Result<WaitCause, Denied> {
    let is_waiting = view.info(id)?.count(TaskState::Waiting) > 0;
    let claim = view.loaders.all.get(&id).and_then(|loader| loader.claim).filter(|_| is_waiting);
    let limit = || crate::work::own_limit(view.dispatchers.dispatcher(claim?)?);
    let mut reasons = Vec::from_iter(obstacle(view, id).or_else(limit));
    if reasons.first().is_some_and(|it| it.obstacle == Obstacle::Dependency) {
        reasons.extend(unfitness(view, id));
    }
    Ok(match claim.filter(|_| reasons.is_empty()) {
        Some(claim) => WaitCause::AskAllocator(claim),
        None => WaitCause::Known(Explanation { reasons }),
    })
}

/// What the job waits for, in a sentence. For a graph, it is about the first step that hasn't ended.
pub(super) fn note(view: JobView<'_>, id: JobId) -> Option<String> {
    let steps = &view.records.jobs.get(&id)?.steps;
    let Some(&step) = steps.iter().find(|step| view.loaders.all.contains_key(step)) else {
        return obstacle(view, id).map(|reason| reason.message);
    };
    Some(format!("{}: {}", view.records.title(step), obstacle(view, step)?.message))
}

/// What keeps all of a job's waiting tasks from running, regardless of other jobs.
fn obstacle(view: JobView<'_>, id: JobId) -> Option<Reason> {
    let (loader, _) = view.loaders.all.get(&id).zip(view.records.stored(id))?;
    if let Some(error) = view.journal.failure().or(loader.fault.as_ref()) {
        let message = format!("it is paused, because the master can't use its store: {error}");
        return Some(Reason::new(Obstacle::Master, message, error.hint));
    }
    if let tasks @ 1.. = loader.expected.unaccounted {
        let message =
            format!("the master has restarted, and waits for the agents that have {tasks} of its tasks");
        return Some(Reason::new(
            Obstacle::Master,
            message,
            "it goes on when they are back, or after --agent-timeout",
        ));
    }
    let dispatcher = loader.claim.and_then(|claim| view.dispatchers.dispatcher(claim));
    if let Blocker::WaitsFor(other) = loader.blocked.blocker(view.records)
        && dispatcher.map_or(loader.expected.waiting, |it| it.depths()[0]) == 0
    {
        let message = format!("it depends on {}, which has not ended", view.records.title(other));
        let hint =
            format!("it goes on as that succeeds; `kaon explain {}` says what that waits for", other.0);
        return Some(Reason::new(Obstacle::Dependency, message, hint));
    }
    unfitness(view, id)
}

/// Why no agent fits the job. Its constraints are in its template, so they count only once it has a dispatcher.
fn unfitness(view: JobView<'_>, id: JobId) -> Option<Reason> {
    let (loader, (_, stored)) = view.loaders.all.get(&id).zip(view.records.stored(id))?;
    let dispatcher = loader.claim.and_then(|claim| view.dispatchers.dispatcher(claim));
    view.agents.why_unfit("task", stored.job_state.policy().needs, dispatcher.map_or(&[], |it| it.on()))
}
