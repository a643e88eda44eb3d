//! What a job waits for, as far as the first shard knows. The allocator knows the rest.

use kaon_schema::message::{Denied, Explanation, Obstacle, Reason};
use kaon_schema::{ClaimId, JobId, TaskState};

use super::desk::View;
use crate::jobs::gates::Verdict;

pub(super) enum Finding {
    Known(Explanation),
    /// It wants slots, and agents that could give them are up.
    WithAllocator(ClaimId),
}

pub(super) fn job(view: View<'_>, id: JobId) -> Result<Finding, Denied> {
    let is_waiting = view.info(id)?.count(TaskState::Waiting) > 0;
    let claim = view.feeds.all.get(&id).and_then(|feed| feed.claim).filter(|_| is_waiting);
    let limit = || {
        let most = view.jobs.dispatcher(claim?)?.reached_limit()?;
        let message = format!("it runs {most} at once, which is its own limit");
        Some(Reason::new(
            Obstacle::Limit,
            message,
            "it goes on as they end; submit with a higher -j for more",
        ))
    };
    let mut reasons = Vec::from_iter(obstacle(view, id).or_else(limit));
    if reasons.first().is_some_and(|it| it.obstacle == Obstacle::Dependency) {
        reasons.extend(unfitness(view, id));
    }
    Ok(match claim.filter(|_| reasons.is_empty()) {
        Some(claim) => Finding::WithAllocator(claim),
        None => Finding::Known(Explanation { reasons }),
    })
}

/// The same in a sentence. That of a graph is about the first step that has not ended.
pub(super) fn note(view: View<'_>, id: JobId) -> Option<String> {
    let steps = &view.records.jobs.get(&id)?.steps;
    let Some(&step) = steps.iter().find(|step| view.feeds.all.contains_key(step)) else {
        return obstacle(view, id).map(|reason| reason.message);
    };
    Some(format!("{}: {}", view.records.title(step), obstacle(view, step)?.message))
}

/// What keeps all of a job's waiting tasks from running, whatever others do.
fn obstacle(view: View<'_>, id: JobId) -> Option<Reason> {
    let (feed, _) = view.feeds.all.get(&id).zip(view.records.shown(id))?;
    if let Some(error) = view.records.journal.failure().or(feed.fault.as_ref()) {
        let message = format!("it is paused, because the master can't use its store: {error}");
        return Some(Reason::new(Obstacle::Master, message, error.cure));
    }
    if let tasks @ 1.. = feed.expected.unaccounted {
        let message =
            format!("the master has restarted, and waits for the agents that have {tasks} of its tasks");
        return Some(Reason::new(
            Obstacle::Master,
            message,
            "it goes on when they are back, or after --agent-timeout",
        ));
    }
    let dispatcher = feed.claim.and_then(|claim| view.jobs.dispatcher(claim));
    if let Verdict::WaitsFor(other) = feed.gate.verdict(view.records)
        && dispatcher.map_or(feed.expected.waiting, |it| it.depths()[0]) == 0
    {
        let message = format!("it depends on {}, which has not ended", view.records.title(other));
        let cure =
            format!("it goes on as that succeeds; `kaon explain {}` says what that waits for", other.0);
        return Some(Reason::new(Obstacle::Dependency, message, cure));
    }
    unfitness(view, id)
}

/// A job's conditions are in its template, which is read only once it has a dispatcher.
fn unfitness(view: View<'_>, id: JobId) -> Option<Reason> {
    let (feed, (_, shown)) = view.feeds.all.get(&id).zip(view.records.shown(id))?;
    let dispatcher = feed.claim.and_then(|claim| view.jobs.dispatcher(claim));
    view.agent_table.why_unfit("task", shown.standing.policy().needs, dispatcher.map_or(&[], |it| it.on()))
}
