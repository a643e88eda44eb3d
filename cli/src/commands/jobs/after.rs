//! `--after` and `--after-any`. The master holds back a submitted job. It stores nothing of a `kaon run`, which therefore waits here.

use bpaf::Parser;
use kaon_client::detached::{JobRef, Jobs};
use kaon_client::{JobId, JobState, Options};

use super::failures::has_failed;
use crate::cluster::connect::{self, LONG_RECONNECT_TIMEOUT};
use crate::failure::Failure;
use crate::output::sink;

/// The jobs that a new one comes after.
#[derive(Clone)]
pub struct EarlierJobs<T = JobRef> {
    pub to_succeed: Vec<T>,
    pub to_end: Vec<T>,
}

impl<T> EarlierJobs<T> {
    pub fn is_empty(&self) -> bool {
        self.to_succeed.is_empty() && self.to_end.is_empty()
    }
}

pub fn after() -> impl Parser<EarlierJobs> {
    let jobs = |flag, help: &'static str| bpaf::long(flag).help(help).argument("JOB").many();
    let to_succeed = jobs("after", "Start once every task of this job has succeeded; repeatable");
    let to_end = jobs("after-any", "Start once this job has ended, in any way; repeatable");
    bpaf::construct!(EarlierJobs { to_succeed, to_end })
}

fn ids(jobs: &mut Jobs, names: Vec<JobRef>) -> Result<Vec<JobId>, Failure> {
    names.into_iter().map(|job| Ok(jobs.status(job)?.job)).collect()
}

/// Looks up the ids of the jobs that a new job comes after. The flag is set if one has failed, so that the new job
/// will be skipped.
pub fn resolve(jobs: &mut Jobs, after: EarlierJobs) -> Result<(EarlierJobs<JobId>, bool), Failure> {
    let to_end = ids(jobs, after.to_end)?;
    let after = after.to_succeed.into_iter().map(|job| jobs.status(job)).collect::<Result<Vec<_>, _>>()?;
    let failed = after.iter().find(|info| has_failed(info)).map(|info| info.job);
    if let Some(JobId(id)) = failed {
        sink::warn(&format!(
            "the new job is skipped, because job {id} did not succeed\n  hint: `kaon explain {id}` says what to retry"
        ));
    }
    Ok((EarlierJobs { to_succeed: after.iter().map(|info| info.job).collect(), to_end }, failed.is_some()))
}

/// Waits for the jobs to end, and returns whether all succeeded that had to.
pub fn wait(after: EarlierJobs, options: &Options) -> Result<bool, Failure> {
    if after.is_empty() {
        return Ok(true);
    }
    if options.local {
        return Err(Failure::usage("an embedded cluster has no job to come --after").hint("drop --local"));
    }
    let mut jobs = Jobs::from(connect::connect(options, "a job to come --after")?);
    jobs.set_reconnect_timeout(LONG_RECONNECT_TIMEOUT);
    let (to_succeed, to_end) = (ids(&mut jobs, after.to_succeed)?, ids(&mut jobs, after.to_end)?);
    for &job in to_succeed.iter().chain(&to_end) {
        if jobs.status(job)?.ended_us.is_none() {
            sink::warn(&format!("the run waits for job {}", job.0));
        }
        if jobs.wait(job, None)?.state != JobState::Succeeded && to_succeed.contains(&job) {
            sink::warn(&format!("the run is skipped, because job {} did not succeed", job.0));
            return Ok(false);
        }
    }
    Ok(true)
}
