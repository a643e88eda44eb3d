//! The routes for a job's running tasks, and for one task's status and output.

use kaon_client::detached::{Jobs, Log, Logs, Tail, TaskStatus};
use kaon_client::{JobId, JobInfo, Stream, TaskResult, TaskState, json, limits, values};
use serde_json::{Value, json};

use super::{ApiResult, results};
use crate::query::Query;
use crate::reply::ApiError;
use crate::summary::SummaryCache;

/// The most that is returned of each stream.
const LOG_BYTES: usize = 256 << 10;
/// The most that is read. stdout comes first, so after a huge one, stderr is not reached.
const MAX_READ_BYTES: usize = 16 << 20;

pub fn running(jobs: &mut Jobs, job: JobId, query: Query) -> ApiResult {
    let (start, limit) = (query.start::<usize>()?.unwrap_or(0), query.limit()?);
    let mut tasks = jobs.first_running(Some(job), start.saturating_add(limit + 1))?;
    let end = tasks.len().min(start.saturating_add(limit));
    measure(jobs, &mut tasks[start.min(end)..end], query)?;
    query.page(&tasks, json::task)
}

pub fn status(
    jobs: &mut Jobs,
    info: &JobInfo,
    summaries: &SummaryCache,
    index: u64,
    query: Query,
) -> ApiResult {
    let (mut task, result) = find(jobs, info, summaries, index)?;
    measure(jobs, std::slice::from_mut(&mut task), query)?;
    let mut status = json::task(&task);
    status["times_us"] = json!(result.as_ref().and_then(|result| result.report.stages_us()));
    status["result"] = json!(result.map(|result| results::preview(jobs, result)).transpose()?);
    Ok(status)
}

pub fn cancel(jobs: &mut Jobs, job: JobId, index: u64) -> ApiResult {
    Ok(json::task(&jobs.cancel_tasks(job, &[index])?.pop().ok_or_else(|| no_task(job, index))?))
}

pub fn logs(
    jobs: &mut Jobs,
    info: &JobInfo,
    summaries: &SummaryCache,
    index: u64,
    query: Query,
) -> ApiResult {
    let Some(most_bytes) = query.number("tail_bytes", limits::TAIL_BYTES as u64)? else {
        return start_of_logs(jobs, info.job, index);
    };
    let (task, result) = find(jobs, info, summaries, index)?;
    let mut answer = json!({"lacks": null});
    for stream in [Stream::Stdout, Stream::Stderr] {
        let tail = match &result {
            Some(result) => Tail::of_result(jobs, result, stream, most_bytes as usize)?,
            None if task.state == TaskState::Running => {
                Tail::of_running(jobs, &task, stream, most_bytes as usize)?
            }
            None => Tail::default(),
        };
        add_stream(&mut answer, stream, &tail.bytes, tail.offset > 0 || tail.lacks.is_some());
        if let Some(why) = tail.lacks {
            answer["lacks"] = why.into();
        }
    }
    Ok(answer)
}

/// It is done only on request, since it waits for agents.
fn measure(jobs: &mut Jobs, tasks: &mut [TaskStatus], query: Query) -> Result<(), ApiError> {
    if query.choice("usage", &["true"])?.is_some() {
        jobs.measure(tasks)?;
    }
    Ok(())
}

fn find(
    jobs: &mut Jobs,
    info: &JobInfo,
    summaries: &SummaryCache,
    index: u64,
) -> Result<(TaskStatus, Option<TaskResult>), ApiError> {
    let task = jobs.tasks(info.job, &[index])?.pop().ok_or_else(|| no_task(info.job, index))?;
    if !task.state.is_final() {
        return Ok((task, None));
    }
    Ok((task, summaries.with(info, |summary| summary.result(jobs, index))?))
}

fn no_task(JobId(job): JobId, index: u64) -> ApiError {
    ApiError::not_found(format!("job {job} has no task {index}"))
}

fn start_of_logs(jobs: &mut Jobs, job: JobId, index: u64) -> ApiResult {
    let mut logs = Logs::open(jobs, job, Some(index), false)?;
    let (mut streams, mut read_bytes, mut lacks) = ([Vec::new(), Vec::new()], [0, 0], None);
    let is_cut_short = loop {
        match logs.next(jobs)? {
            None => break false,
            Some(Log::Bytes(_, stream, bytes)) => {
                let kept = &mut streams[stream as usize];
                kept.extend(bytes.iter().take(LOG_BYTES - kept.len()));
                read_bytes[stream as usize] += bytes.len();
            }
            Some(Log::Lacks(_, why)) => lacks = Some(why),
            // The task ran again, so only what follows counts.
            Some(_) => {
                streams = Default::default();
                read_bytes = [0, 0];
                lacks = None;
            }
        }
        if read_bytes[0] + read_bytes[1] > MAX_READ_BYTES {
            break true;
        }
    };
    let mut answer = json!({"lacks": lacks});
    for ((stream, bytes), read) in [Stream::Stdout, Stream::Stderr].into_iter().zip(&streams).zip(read_bytes)
    {
        add_stream(&mut answer, stream, bytes, is_cut_short || read > LOG_BYTES || lacks.is_some());
    }
    Ok(answer)
}

/// Adds the fields that a result has for a stream.
pub fn add_stream(answer: &mut Value, stream: Stream, bytes: &[u8], is_truncated: bool) {
    let name = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    let (text, base64) = json::text(bytes);
    answer[name] = text.into();
    answer[format!("{name}_truncated")] = is_truncated.into();
    if let Some(base64) = base64 {
        answer[format!("{name}_base64")] = base64.into();
    }
}

pub fn parse_index(index: &str) -> Result<u64, ApiError> {
    values::count(index.into()).map_err(|hint| ApiError::invalid(format!("{index:?} is no index: {hint}")))
}
