//! Places in a job's results, and in a job's or a service's output.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use kaon_client::detached::{Jobs, Log, Logs, Results};
use kaon_client::limits::CAPTURED_BYTES;
use kaon_client::services;
use kaon_client::{Stream, TaskResult};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyBytes, PyDict};

use crate::connection::Connection;

#[pyclass(module = "kaon._native")]
pub struct ResultReader {
    pub connection: Py<Connection>,
    pub results: Results,
}

#[pymethods]
impl ResultReader {
    fn omitted(&self) -> u64 {
        self.results.omitted().map(|(_, count)| count).sum()
    }

    fn take<'py>(&mut self, py: Python<'py>, seconds: f64) -> PyResult<Option<Vec<Bound<'py, PyDict>>>> {
        let (results, time) =
            (&mut self.results, Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX));
        let taken = self.connection.get().with(py, |jobs: &mut Jobs| {
            let mut taken = Vec::from_iter(results.next(jobs)?);
            if taken.is_empty() {
                results.wait(jobs, time)?;
                taken.extend(results.next(jobs)?);
            }
            let is_small = |result: &TaskResult| result.report.output_bytes() < 1 << 16;
            while results.has_queued() && taken.last().is_some_and(is_small) {
                taken.extend(results.next(jobs)?);
            }
            Ok(taken)
        })?;
        let has_ended = taken.is_empty() && self.results.has_ended();
        (!has_ended).then(|| taken.iter().map(|result| fields(py, result)).collect()).transpose()
    }
}

#[pyclass(module = "kaon._native")]
pub struct LogReader {
    pub connection: Py<Connection>,
    pub logs: AnyLogs,
}

pub enum AnyLogs {
    Job(Logs),
    Service(services::Logs),
}

#[pymethods]
impl LogReader {
    fn next(&mut self, py: Python<'_>) -> PyResult<Option<(u64, &'static str, Vec<u8>)>> {
        loop {
            let log = match &mut self.logs {
                AnyLogs::Job(logs) => self.connection.get().with(py, |jobs| logs.next(jobs))?,
                AnyLogs::Service(logs) => self.connection.get().with(py, |services| logs.next(services))?,
            };
            return Ok(match log {
                Some(Log::Bytes(index, Stream::Stdout, bytes)) => Some((index, "stdout", bytes)),
                Some(Log::Bytes(index, Stream::Stderr, bytes)) => Some((index, "stderr", bytes)),
                Some(Log::Lacks(index, why)) => Some((index, "lacks", why.into())),
                Some(_) => continue,
                None => None,
            });
        }
    }
}

fn fields<'py>(py: Python<'py>, result: &TaskResult) -> PyResult<Bound<'py, PyDict>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (report, fields) = (&result.report, PyDict::new(py));
    fields.set_item("job", result.job.0)?;
    fields.set_item("step", result.step.as_deref())?;
    fields.set_item("index", report.index)?;
    match result.input.as_deref().map(OsStr::from_bytes) {
        Some(row) if result.has_named_input => {
            fields.set_item("input", LOADS.import(py, "json", "loads")?.call1((row,))?)
        }
        Some(batch) if kaon_client::is_batch(batch.as_bytes()) => fields.set_item(
            "input",
            Vec::from_iter(kaon_client::lines_of_batch(batch.as_bytes()).map(OsStr::from_bytes)),
        ),
        line => fields.set_item("input", line),
    }?;
    fields.set_item("cold_start", result.cold_start())?;
    fields.set_item("state", result.state().word())?;
    fields.set_item("reason", result.reason())?;
    fields.set_item("message", result.message())?;
    fields.set_item("exit_code", report.exit_code)?;
    fields.set_item("signal", result.signal_name())?;
    fields.set_item("attempts", report.attempt)?;
    fields.set_item("agent", result.agent.as_deref())?;
    for (name, bytes) in [("stdout", &report.stdout), ("stderr", &report.stderr)] {
        fields
            .set_item(format!("{name}_bytes"), PyBytes::new(py, &bytes[..bytes.len().min(CAPTURED_BYTES)]))?;
        fields
            .set_item(format!("{name}_truncated"), bytes.len() > CAPTURED_BYTES || result.lacks.is_some())?;
    }
    fields.set_item("queued_us", report.queued_us)?;
    fields.set_item("run_us", report.run_us)?;
    let stages =
        report.stages_us().map(|times| kaon_client::trace::STAGES.into_iter().zip(times).into_py_dict(py));
    fields.set_item("stages_us", stages.transpose()?)?;
    fields.set_item("cpu_us", report.cpu_us)?;
    fields.set_item("max_rss_bytes", report.max_rss_bytes)?;
    Ok(fields)
}
