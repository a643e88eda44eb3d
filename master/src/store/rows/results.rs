//! The rows of results, and the places of their output.

use kaon_schema::{Outcome, Report};
use serde::{Deserialize, Serialize};

pub(crate) fn outcome(number: u8) -> Outcome {
    Outcome::ALL.get(usize::from(number)).copied().unwrap_or(Outcome::Lost)
}

/// A place in a segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub segment: u64,
    pub offset: u64,
    pub bytes: u32,
    pub checksum: u32,
}

/// Results from one agent, and the output that came in their reports, one after another.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ResultBatch {
    pub agent: String,
    pub results: Vec<StoredResult>,
    pub output: Option<Extent>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredResult {
    pub index: u64,
    attempt: u32,
    outcome: u8,
    exit_code: Option<u8>,
    signal: Option<u8>,
    message: String,
    /// `queued_us`, `spawned_ns`, `run_us`, `cpu_us` and `max_rss_bytes`.
    measures: [u64; 5],
    /// `submitted_us`, `leased_us`, `sent_us`, `received_us`, `spawned_us` and `reported_us`.
    stages: [u64; 6],
    /// Of stdout and stderr: what went in chunks, and what in the report.
    offsets: [u64; 2],
    pub output_bytes: [u32; 2],
}

impl StoredResult {
    pub fn new(report: &Report) -> Self {
        let Report { index, attempt, exit_code, signal, .. } = *report;
        Self {
            index,
            attempt,
            outcome: report.outcome as u8,
            exit_code,
            signal,
            message: report.message.clone(),
            measures: [
                report.queued_us,
                report.spawned_ns,
                report.run_us,
                report.cpu_us,
                report.max_rss_bytes,
            ],
            stages: [
                report.submitted_us,
                report.leased_us,
                report.sent_us,
                report.received_us,
                report.spawned_us,
                report.reported_us,
            ],
            offsets: [report.stdout_offset, report.stderr_offset],
            output_bytes: [report.stdout.len() as u32, report.stderr.len() as u32],
        }
    }

    /// Without its output.
    pub fn into_report(self) -> Report {
        let Self {
            index, attempt, exit_code, signal, message, offsets: [stdout_offset, stderr_offset], ..
        } = self;
        let [queued_us, spawned_ns, run_us, cpu_us, max_rss_bytes] = self.measures;
        let [submitted_us, leased_us, sent_us, received_us, spawned_us, reported_us] = self.stages;
        let outcome = outcome(self.outcome);
        Report {
            index,
            attempt,
            outcome,
            exit_code,
            signal,
            message,
            queued_us,
            spawned_ns,
            run_us,
            cpu_us,
            max_rss_bytes,
            stdout_offset,
            stderr_offset,
            submitted_us,
            leased_us,
            sent_us,
            received_us,
            spawned_us,
            reported_us,
            ..Report::default()
        }
    }
}
