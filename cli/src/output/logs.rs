//! Prints the stored output of a job or of a service.

use std::collections::BTreeSet;

use kaon_client::detached::Log;
use kaon_client::{JobId, Stream, json};
use serde_json::{Value, json};

use crate::failure::{Failure, status};
use crate::output::sink::{Sink, escape_control};

/// The most distinct reasons for missing output that are printed.
const MAX_REASONS: usize = 20;

pub struct LogPrinter {
    /// With `--json`, the keys that name the job or service on every line. Otherwise the bytes are printed as they
    /// are.
    owner: Option<Value>,
    /// "task" or "instance".
    noun: &'static str,
    reasons: BTreeSet<String>,
}

impl LogPrinter {
    pub fn of_job(job: JobId, is_json: bool) -> Self {
        Self { owner: is_json.then(|| json!({"job": job.0})), noun: "task", reasons: BTreeSet::new() }
    }

    pub fn of_service(name: &str, is_json: bool) -> Self {
        Self { owner: is_json.then(|| json!({"service": name})), noun: "instance", reasons: BTreeSet::new() }
    }

    /// Marks the following output as that of a step of a graph.
    pub fn set_step(&mut self, job: JobId, step: &str) {
        if let Some(owner) = &mut self.owner {
            *owner = json!({"job": job.0, "step": step});
        }
    }

    pub fn print(&mut self, log: Log, has_more_ready: bool, sink: &mut Sink) -> Result<(), Failure> {
        match (log, self.owner.clone()) {
            (Log::Bytes(index, stream, bytes), Some(mut line)) => {
                let (text, base64) = json::text(&bytes);
                let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
                line["index"] = index.into();
                line["stream"] = stream.into();
                line["text"] = text.into();
                if let Some(base64) = base64 {
                    line["text_base64"] = base64.into();
                }
                sink.write(Stream::Stdout, format!("{line}\n").as_bytes())?;
            }
            (Log::Bytes(_, stream, bytes), None) => sink.write(stream, &bytes)?,
            (Log::Lacks(index, why), _) => self.report_missing(index, why, sink)?,
            (Log::Again(index, attempt), _) => {
                sink.say(&format!("task {index} runs again, as attempt {attempt}"))?
            }
            _ => {}
        }
        if has_more_ready { Ok(()) } else { sink.flush() }
    }

    /// Reports that output is missing, once for each reason.
    pub fn report_missing(&mut self, index: u64, why: String, sink: &mut Sink) -> Result<(), Failure> {
        if self.reasons.len() < MAX_REASONS && self.reasons.insert(why.clone()) {
            sink.say(&escape_control(&format!("output is missing, first of {} {index}: {why}", self.noun)))?;
        }
        Ok(())
    }

    pub fn status(&self) -> u8 {
        if self.reasons.is_empty() { status::SUCCESS } else { status::TASK_FAILED }
    }
}
