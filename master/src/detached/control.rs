//! Cancel, retry and forget.

use kaon_dispatch::History;
use kaon_schema::message::{Control, Denial, Denied, Verb};
use kaon_schema::{JobId, TaskState};

use super::feeds::Feeds;
use super::journal::Answer;
use super::marks::Mark;
use super::no_job;
use super::records::Records;
use crate::jobs::Jobs;
use crate::users::Users;

pub(super) fn carry_out(
    control: &Control,
    users: &Users,
    records: &mut Records,
    feeds: &mut Feeds,
    jobs: &mut Jobs,
    now_us: u64,
) -> Result<Answer, Denied> {
    let id = control.job;
    let (job, shown) = records.shown(id).ok_or_else(|| no_job(id))?;
    let standing = &job.decided.standing;
    let has_ended = standing.end.is_some() && shown.standing.end.is_some();
    let unfinished =
        || Denied::new(Denial::Conflict, format!("job {} has not ended; wait for it, or cancel it", id.0));
    match control.verb {
        Verb::Cancel => cancel(id, records, feeds, jobs, now_us),
        Verb::Retry if standing.round != control.round => {}
        Verb::Retry | Verb::Forget if !has_ended => return Err(unfinished()),
        Verb::Retry => {
            let mut new = standing.clone();
            (new.round, new.is_canceled, new.end) = (new.round.saturating_add(1), false, None);
            new.round_us = now_us.saturating_sub(job.description.submitted_us);
            new.mem_bytes = control.mem_bytes.unwrap_or(new.mem_bytes);
            (new.timeout_us, new.max_failures) =
                (control.timeout_us.or(new.timeout_us), control.max_failures.or(new.max_failures));
            new.set_on(&control.on);
            new.policy()
                .check()
                .and(kaon_schema::check_constraints(&control.on))
                .map_err(|error| Denied::new(Denial::Invalid, error))?;
            let owner = &job.description.owner.0;
            let revoked = || {
                Denied::new(Denial::Conflict, format!("job {} is {owner}'s, whose token was revoked", id.0))
            };
            users.named(owner).ok_or_else(revoked)?.check_quota(new.policy().needs)?;
            let again = job.decided.marks.within(0..u64::MAX).filter_map(|(range, old)| {
                let new =
                    Mark::waiting(History { attempt: old.attempts().saturating_add(1), ..History::FRESH });
                (old.state != TaskState::Succeeded && new != old).then_some((range, new))
            });
            let again: Vec<_> = again.collect();
            records.mark(id, again);
            records.change_standing(id, |standing| *standing = new);
            feeds.start(id, records);
        }
        Verb::Forget => {
            let info = Box::new(job.info(id));
            records.forget(id);
            return Ok(Answer::Forgotten(info));
        }
    }
    Ok(Answer::Info(id))
}

pub(super) fn cancel_all_of(
    owner: &str,
    records: &mut Records,
    feeds: &mut Feeds,
    jobs: &mut Jobs,
    now_us: u64,
) {
    Vec::from_iter(records.named(owner, ""))
        .into_iter()
        .for_each(|id| cancel(id, records, feeds, jobs, now_us));
}

fn cancel(id: JobId, records: &mut Records, feeds: &mut Feeds, jobs: &mut Jobs, now_us: u64) {
    if records.jobs.get(&id).is_some_and(|job| job.decided.standing.end.is_none()) {
        records.change_standing(id, |standing| standing.is_canceled = true);
        feeds.cancel(id, records, jobs, now_us);
    }
}
