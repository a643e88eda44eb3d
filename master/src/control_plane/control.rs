//! Cancel, retry and forget. What is done to a graph is done to its steps.

use std::collections::{BTreeMap, BTreeSet};

use kaon_dispatch::History;
use kaon_image::Digest;
use kaon_schema::message::{Control, Denial, Denied, JobInfo, SentFiles, Verb};
use kaon_schema::{JobId, Outcome, TaskState, limits};

use super::desk::View;
use super::no_job;
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::Jobs;
use crate::jobs::feeds::Feeds;
use crate::jobs::job::Job;
use crate::jobs::marks::Mark;
use crate::jobs::records::Records;
use crate::journal::Answer;
use crate::store::rows::Standing;
use crate::users::Users;

pub(super) fn carry_out(
    control: &Control,
    users: &Users,
    records: &mut Records,
    feeds: &mut Feeds,
    jobs: &mut Jobs,
    agent_table: &AgentTable,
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
            retry(control, users, records, feeds, now_us)?;
        }
        Verb::Forget => {
            let info = Box::new(View { records, feeds, jobs, agent_table }.info(id)?);
            records.forget([id]);
            return Ok(Answer::Made(info));
        }
        Verb::ListSent => {
            let sent = sent_files(id, records);
            return Ok(Answer::Made(Box::new(JobInfo {
                sent,
                ..View { records, feeds, jobs, agent_table }.info(id)?
            })));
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

/// The jobs whose own failures a retry runs: the job, or a graph's steps that did not succeed.
fn asked_for(id: JobId, records: &Records) -> Vec<JobId> {
    match &records.jobs[&id].steps[..] {
        [] => vec![id],
        steps => steps.iter().copied().filter(|&step| records.success(step) == Some(false)).collect(),
    }
}

/// The jobs that open again with these: their graphs, and whatever of the same owner's was skipped for them.
fn followers(asked_for: &[JobId], records: &Records) -> Vec<JobId> {
    let (mut opened, mut seen) = (asked_for.to_vec(), BTreeSet::from_iter(asked_for.iter().copied()));
    let mut next = 0;
    while let Some(&id) = opened.get(next) {
        next += 1;
        let job = &records.jobs[&id];
        let was_skipped = |other: &JobId| {
            let Job { description, decided, .. } = &records.jobs[other];
            decided.rest() == Some(Outcome::Blocked) && description.owner == job.description.owner
        };
        let others = records.dependents.of(id).filter(was_skipped).chain(job.graph());
        opened
            .extend(others.filter(|it| records.jobs[it].decided.standing.end.is_some() && seen.insert(*it)));
    }
    opened.split_off(asked_for.len())
}

/// The files of the jobs that a retry would run, as far as one answer holds them.
fn sent_files(id: JobId, records: &Records) -> Vec<SentFiles> {
    let (asked_for, mut by_manifest) = (asked_for(id, records), BTreeMap::<_, Vec<u64>>::new());
    for id in asked_for.iter().chain(&followers(&asked_for, records)) {
        let Job { decided, steps, .. } = &records.jobs[id];
        if steps.is_empty() && decided.success() != Some(true) && !decided.standing.manifest.is_empty() {
            by_manifest.entry(&decided.standing.manifest).or_default().push(id.0);
        }
    }
    let mut bytes = 0;
    let fitting = by_manifest.into_iter().take_while(|(manifest, jobs)| {
        bytes += manifest.len() + size_of_val(&jobs[..]) + 64;
        bytes < limits::FRAME_BYTES / 2
    });
    fitting.map(|(manifest, jobs)| SentFiles { jobs, manifest: manifest.clone(), bundle: None }).collect()
}

fn retry(
    control: &Control,
    users: &Users,
    records: &mut Records,
    feeds: &mut Feeds,
    now_us: u64,
) -> Result<(), Denied> {
    let asked_for = asked_for(control.job, records);
    let mut standings = Vec::new();
    for id in &asked_for {
        standings.push((*id, changed(&records.jobs[id], control, users)?));
    }
    let followers = followers(&asked_for, records);
    standings.extend(followers.iter().map(|id| (*id, records.jobs[id].decided.standing.clone())));
    replace_files(&mut standings, &control.sent)?;
    for (at, (id, standing)) in standings.into_iter().enumerate() {
        reopen(id, standing, at < asked_for.len(), records, now_us);
        // One that has not ended may have been about to.
        feeds.changed.extend(records.dependents.of(id));
    }
    asked_for.into_iter().chain(followers).for_each(|id| feeds.start(id, records));
    Ok(())
}

fn replace_files(standings: &mut [(JobId, Standing)], sent: &[SentFiles]) -> Result<(), Denied> {
    let by_job =
        BTreeMap::from_iter(sent.iter().flat_map(|it| it.jobs.iter().map(move |&id| (JobId(id), it))));
    let mut bytes = 0;
    for (id, standing) in standings {
        let Some(SentFiles { manifest, bundle, .. }) = by_job.get(id) else { continue };
        bytes += manifest.len();
        let is_bounded = manifest.len() <= limits::MANIFEST_BYTES && bytes <= limits::GRAPH_BYTES;
        let Some(bundle) = bundle.as_ref().filter(|it| is_bounded && it.digest.parse::<Digest>().is_ok())
        else {
            return Err(Denied::new(
                Denial::Invalid,
                "new files need their parcel, and a manifest of at most 1 MiB",
            ));
        };
        (standing.manifest, standing.bundle) =
            (manifest.clone(), Some((bundle.digest.clone(), bundle.bytes)));
    }
    Ok(())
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
