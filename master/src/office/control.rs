//! Cancel, retry and forget. What is done to a graph is done to its steps.

use kaon_dispatch::History;
use kaon_schema::message::{Control, Denial, Denied, Verb};
use kaon_schema::{JobId, Outcome, TaskState};

use super::desk::View;
use super::no_job;
use crate::detached::feeds::Feeds;
use crate::detached::job::Job;
use crate::detached::marks::Mark;
use crate::detached::records::Records;
use crate::jobs::Jobs;
use crate::journal::Answer;
use crate::roster::Roster;
use crate::store::rows::Standing;
use crate::users::Users;

pub(super) fn carry_out(
    control: &Control,
    users: &Users,
    records: &mut Records,
    feeds: &mut Feeds,
    jobs: &mut Jobs,
    roster: &Roster,
    now_us: u64,
) -> Result<Answer, Denied> {
    let id = control.job;
    let (job, shown) = records.shown(id).ok_or_else(|| no_job(id))?;
    let standing = &job.decided.standing;
    let has_ended = standing.end.is_some() && shown.standing.end.is_some();
    let conflict = |what: &str| Err(Denied::new(Denial::Conflict, format!("{} {what}", job.title(id))));
    match control.verb {
        Verb::Cancel => cancel(id, records, feeds, jobs),
        Verb::Retry if standing.round != control.round => {}
        Verb::Forget if job.graph().is_some() => return conflict("goes only with its graph; forget that"),
        Verb::Retry | Verb::Forget if !has_ended => {
            return conflict("has not ended; wait for it, or cancel it");
        }
        Verb::Forget if records.has_new_dependent(id) => {
            return conflict("is named by a job that is being submitted; try again");
        }
        Verb::Retry => {
            let steps = job.steps.iter().copied().filter(|&step| records.success(step) == Some(false));
            let changed = |id| Ok((id, changed(&records.jobs[&id], control, users)?));
            let standings = match job.steps.is_empty() {
                true => vec![changed(id)?],
                false => steps.map(changed).collect::<Result<_, Denied>>()?,
            };
            retry(standings, records, feeds, now_us);
        }
        Verb::Forget => {
            let info = Box::new(View { records, feeds, jobs, roster }.info(id)?);
            records.forget([id]);
            return Ok(Answer::Forgotten(info));
        }
    }
    Ok(Answer::Info(id))
}

pub(super) fn cancel_all_of(owner: &str, records: &mut Records, feeds: &mut Feeds, jobs: &mut Jobs) {
    Vec::from_iter(records.named(owner, "")).into_iter().for_each(|id| cancel(id, records, feeds, jobs));
}

fn cancel(id: JobId, records: &mut Records, feeds: &mut Feeds, jobs: &mut Jobs) {
    let Some(job) = records.jobs.get(&id).filter(|job| job.decided.standing.end.is_none()) else { return };
    job.steps.clone().into_iter().for_each(|step| cancel(step, records, feeds, jobs));
    records.change_standing(id, |standing| standing.is_canceled = true);
    feeds.cancel(id, jobs);
}

/// A job's standing with what a retry changes of it. In a graph, a step that was only skipped stays as it was.
fn changed(job: &Job, control: &Control, users: &Users) -> Result<Standing, Denied> {
    let (mut new, owner) = (job.decided.standing.clone(), &job.description.owner.0);
    let was_skipped = job.decided.rest() == Some(Outcome::Blocked) && job.decided.marks.failures() == 0;
    if !(was_skipped && job.graph() == Some(control.job)) {
        new.mem_bytes = control.mem_bytes.unwrap_or(new.mem_bytes);
        (new.timeout_us, new.max_failures) =
            (control.timeout_us.or(new.timeout_us), control.max_failures.or(new.max_failures));
        new.set_on(&control.on);
    }
    new.policy()
        .check()
        .and(kaon_schema::check_constraints(&control.on))
        .map_err(|error| Denied::new(Denial::Invalid, error))?;
    users.check_runner(owner, format_args!("job {}", control.job.0))?.check_quota(new.policy().needs)?;
    Ok(new)
}

/// Opens these jobs again, with their graphs, and whatever of the same owner's was skipped for them.
fn retry(standings: Vec<(JobId, Standing)>, records: &mut Records, feeds: &mut Feeds, now_us: u64) {
    let mut opened = Vec::from_iter(standings.iter().map(|(id, _)| *id));
    standings.into_iter().for_each(|(id, standing)| reopen(id, standing, true, records, now_us));
    let mut next = 0;
    while let Some(&id) = opened.get(next) {
        next += 1;
        let job = &records.jobs[&id];
        let was_skipped = |other: &JobId| {
            let Job { description, decided, .. } = &records.jobs[other];
            decided.rest() == Some(Outcome::Blocked) && description.owner == job.description.owner
        };
        // One that has not ended may have been about to.
        feeds.changed.extend(records.dependents.of(id));
        for other in Vec::from_iter(records.dependents.of(id).filter(was_skipped).chain(job.graph())) {
            let standing = &records.jobs[&other].decided.standing;
            if standing.end.is_some() {
                reopen(other, standing.clone(), false, records, now_us);
                opened.push(other);
            }
        }
    }
    opened.into_iter().for_each(|id| feeds.start(id, records));
}

/// Only a job whose retry was asked for runs its own failures again.
fn reopen(id: JobId, mut new: Standing, is_asked_for: bool, records: &mut Records, now_us: u64) {
    let job = &records.jobs[&id];
    (new.round, new.is_canceled, new.end) = (new.round.saturating_add(1), false, None);
    new.round_us = now_us.saturating_sub(job.description.submitted_us);
    let again = job.decided.marks.within(0..u64::MAX).filter_map(|(range, old)| {
        let new = Mark::waiting(History { attempt: old.attempts().saturating_add(1), ..History::FRESH });
        let is_again = if is_asked_for {
            old.state != TaskState::Succeeded
        } else {
            matches!(old.state, TaskState::Waiting | TaskState::Running | TaskState::Skipped)
        };
        (is_again && new != old).then_some((range, new))
    });
    let again: Vec<_> = again.collect();
    records.mark(id, again);
    records.change_standing(id, |standing| *standing = new);
}
