//! One task: where it stands, and what it wrote.

use kaon_client::detached::{Jobs, Log, Logs, Results};
use kaon_client::{JobId, json, values};
use serde_json::json;

use super::Answer;
use crate::reply::Refusal;
use crate::summary::PREVIEW_BYTES;

/// Of each stream.
const LOG_BYTES: usize = 256 << 10;
/// A stream's bytes are read in order, so a vast stdout is left before its stderr is reached.
const MOST_READ_BYTES: usize = 16 << 20;

pub fn status(jobs: &mut Jobs, job: JobId, index: &str) -> Answer {
    let index = parse(index)?;
    let task = jobs.tasks(job, &[index])?.pop();
    let task = task.ok_or_else(|| Refusal::not_found(format!("job {} has no task {index}", job.0)))?;
    let result =
        if task.state.is_final() { Results::of(job, Some(index)).next_without_output(jobs)? } else { None };
    let mut status = json::task(&task);
    status["times_us"] = json!(result.as_ref().and_then(|result| result.report.stages_us()));
    status["result"] = json!(result.map(|result| json::preview(&result, PREVIEW_BYTES)));
    Ok(status)
}

pub fn logs(jobs: &mut Jobs, job: JobId, index: &str) -> Answer {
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
            Some(_) => (streams, read_bytes, lacks) = Default::default(),
        }
        if read_bytes[0] + read_bytes[1] > MOST_READ_BYTES {
            break true;
        }
    };
    let mut answer = json!({"lacks": lacks});
    for ((name, bytes), read) in ["stdout", "stderr"].into_iter().zip(&streams).zip(read_bytes) {
        let (text, base64) = json::text(bytes);
        answer[name] = text.into();
        answer[format!("{name}_truncated")] = (is_cut_short || read > LOG_BYTES || lacks.is_some()).into();
        base64.into_iter().for_each(|base64| answer[format!("{name}_base64")] = base64.into());
    }
    Ok(answer)
}

fn parse(index: &str) -> Result<u64, Refusal> {
    values::count(index.into()).map_err(|cure| Refusal::invalid(format!("{index:?} is no index: {cure}")))
}
