//! `--after`. The master holds back a submitted job. It stores nothing of a `kaon run`, which therefore waits here.

use bpaf::Parser;
use kaon_client::detached::{JobRef, Jobs};
use kaon_client::{JobId, JobState, Options};

use super::failures::has_failed;
use crate::cluster::connect::{self, LONG_RECONNECT_TIMEOUT};
use crate::failure::Failure;
use crate::output::sink;

pub fn after() -> impl Parser<Vec<JobRef>> {
    bpaf::long("after")
        .help("Start once every task of this job has succeeded; repeatable")
        .argument("JOB")
        .many()
}

/// Looks up the ids of the jobs that a new job comes after. The flag is set if one has failed, so that the new job
/// will be skipped.
pub fn resolve(jobs: &mut Jobs, after: Vec<JobRef>) -> Result<(Vec<JobId>, bool), Failure> {
    let after = after.into_iter().map(|job| jobs.status(job)).collect::<Result<Vec<_>, _>>()?;
    let failed = after.iter().find(|info| has_failed(info)).map(|info| info.job);
    if let Some(JobId(id)) = failed {
        sink::warn(&format!(
            "the new job is skipped, because job {id} did not succeed\n  hint: `kaon explain {id}` says what to retry"
        ));
    }
    Ok((after.iter().map(|info| info.job).collect(), failed.is_some()))
}

/// Waits for the jobs to end, and returns whether they all succeeded.
pub fn wait(after: Vec<JobRef>, options: &Options) -> Result<bool, Failure> {
    if after.is_empty() {
        return Ok(true);
    }
    if options.local {
        return Err(Failure::usage("an embedded cluster has no job to come --after").hint("drop --local"));
    }
    let mut jobs = Jobs::from(connect::connect(options, "a job to come --after")?);
    jobs.set_reconnect_timeout(LONG_RECONNECT_TIMEOUT);
    let after = after.into_iter().map(|job| jobs.status(job).map(|info| info.job));
    for job in after.collect::<Result<Vec<_>, _>>()? {
        if jobs.status(job)?.ended_us.is_none() {
            sink::warn(&format!("the run waits for job {}", job.0));
        }
        if jobs.wait(job, None)?.state != JobState::Succeeded {
            sink::warn(&format!("the run is skipped, because job {} did not succeed", job.0));
            return Ok(false);
        }
    }
    Ok(true)
}
