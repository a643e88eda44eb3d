//! The routes for one task's status and output.

use kaon_client::detached::{Jobs, Log, Logs, Results};
use kaon_client::{JobId, json, values};
use serde_json::json;

use super::ApiResult;
use crate::reply::ApiError;
use crate::summary::PREVIEW_BYTES;

/// The most that is returned of each stream.
const LOG_BYTES: usize = 256 << 10;
/// The most that is read. stdout comes first, so after a huge one, stderr is not reached.
const MAX_READ_BYTES: usize = 16 << 20;

pub fn status(jobs: &mut Jobs, job: JobId, index: &str) -> ApiResult {
    let index = parse(index)?;
    let task = jobs.tasks(job, &[index])?.pop();
    let task = task.ok_or_else(|| ApiError::not_found(format!("job {} has no task {index}", job.0)))?;
    let result =
        if task.state.is_final() { Results::of(job, Some(index)).next_without_output(jobs)? } else { None };
    let mut status = json::task(&task);
    status["times_us"] = json!(result.as_ref().and_then(|result| result.report.stages_us()));
    status["result"] = json!(result.map(|result| json::preview(&result, PREVIEW_BYTES)));
    Ok(status)
}

pub fn logs(jobs: &mut Jobs, job: JobId, index: &str) -> ApiResult {
    let mut logs = Logs::open(jobs, job, Some(parse(index)?), false)?;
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
    for ((name, bytes), read) in ["stdout", "stderr"].into_iter().zip(&streams).zip(read_bytes) {
        let (text, base64) = json::text(bytes);
        answer[name] = text.into();
        answer[format!("{name}_truncated")] = (is_cut_short || read > LOG_BYTES || lacks.is_some()).into();
        if let Some(base64) = base64 {
            answer[format!("{name}_base64")] = base64.into();
        }
    }
    Ok(answer)
}

fn parse(index: &str) -> Result<u64, ApiError> {
    values::count(index.into()).map_err(|hint| ApiError::invalid(format!("{index:?} is no index: {hint}")))
}
