//! `kaon results` and `kaon logs`.

use std::collections::BTreeSet;

use kaon_client::detached::{Jobs, Log, Logs, Results};
use kaon_client::{JobId, Stream};
use serde_json::json;

use crate::failure::{Failure, status};
use crate::run::{json, plain};
use crate::sink::Sink;
use crate::table::Rows;

/// How many different reasons for lost output get a line.
const MOST_REASONS: usize = 20;

/// Says once for each reason that output is lost.
#[derive(Default)]
struct Losses(BTreeSet<String>);

impl Losses {
    fn add(&mut self, index: u64, why: String, sink: &mut Sink) -> Result<(), Failure> {
        if self.0.len() < MOST_REASONS && self.0.insert(why.clone()) {
            sink.say(&plain(&format!("output is missing, first of task {index}: {why}")))?;
        }
        Ok(())
    }

    fn status(&self) -> u8 {
        if self.0.is_empty() { status::SUCCESS } else { status::TASK_FAILED }
    }
}

pub fn results(jobs: &mut Jobs, job: JobId, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    let (mut results, mut losses) = (Results::of(job, None), Losses::default());
    let mut rows = Rows::new(&[
        ("INDEX", 8),
        ("STATE", 10),
        ("ATTEMPTS", 8),
        ("SECONDS", 9),
        ("AGENT", 12),
        ("INPUT AND CAUSE", 0),
    ]);
    while let Some(result) = if is_json { results.next(jobs)? } else { results.next_without_output(jobs)? } {
        let report = &result.report;
        if is_json {
            sink.write(Stream::Stdout, &json::line(&result))?;
            result.lacks.map_or(Ok(()), |why| losses.add(report.index, why, sink))?;
            continue;
        }
        let input = result.input.as_deref().map(|input| format!("{:.80}", String::from_utf8_lossy(input)));
        let words = plain(&Vec::from_iter(input.into_iter().chain(result.message())).join(": "));
        let (seconds, agent) =
            (format!("{:.3}", report.run_us as f64 / 1e6), result.agent.as_deref().unwrap_or("-"));
        sink.write(
            Stream::Stdout,
            rows.line(&[&report.index, &result.state().word(), &report.attempt, &seconds, &agent, &words])
                .as_bytes(),
        )?;
    }
    Ok(status::SUCCESS)
}

pub fn logs(
    jobs: &mut Jobs,
    (job, index): (JobId, Option<u64>),
    follows: bool,
    is_json: bool,
    sink: &mut Sink,
) -> Result<u8, Failure> {
    let (mut logs, mut losses) = (Logs::open(jobs, job, index, follows)?, Losses::default());
    while let Some(log) = logs.next(jobs)? {
        match log {
            Log::Bytes(index, stream, bytes) if is_json => {
                let (text, base64) = json::text(&bytes);
                let mut line = json!({"job": job.0, "index": index, "stream": if stream == Stream::Stdout { "stdout" } else { "stderr" }, "text": text});
                base64.into_iter().for_each(|base64| line["text_base64"] = base64.into());
                sink.write(Stream::Stdout, format!("{line}\n").as_bytes())?;
            }
            Log::Bytes(_, stream, bytes) => sink.write(stream, &bytes)?,
            Log::Lacks(index, why) => losses.add(index, why, sink)?,
            Log::Again(index, attempt) => {
                sink.say(&format!("task {index} runs again, as attempt {attempt}"))?
            }
            _ => {}
        }
        if !logs.is_ready() {
            sink.flush()?;
        }
    }
    Ok(losses.status())
}
