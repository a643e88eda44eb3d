//! A command job. It has a connection and a thread of its own, so it goes on whether or not its results are taken.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, PoisonError, mpsc};
use std::time::Duration;

use kaon_client::limits::CAPTURED_BYTES;
use kaon_client::{Chunk, Client, Event, Job, Remote, Rest, Stream, TaskResult};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use rustc_hash::FxHashMap;

use crate::{ClusterError, SLICE, locked, receive, to_exception};

/// The most results that are taken at once.
const BATCH: usize = 1024;

#[derive(Default)]
struct Progress {
    results: VecDeque<TaskResult>,
    notices: Vec<String>,
    /// Once the job has ended: the tasks that never started, or why it was cut short.
    end: Option<Result<Box<Rest>, String>>,
}

type Shared = Arc<(Mutex<Progress>, Condvar)>;

#[pyclass(frozen, module = "kaon._native")]
pub struct Run {
    #[pyo3(get)]
    job: u64,
    remote: Remote,
    shared: Shared,
}

impl Run {
    pub fn start(
        py: Python<'_>,
        prepare: impl FnOnce() -> PyResult<(Client, Job)> + Send + 'static,
    ) -> PyResult<Self> {
        // With no room in the channel, a job that nobody receives is dropped, and so canceled.
        let (started, receiver) = mpsc::sync_channel(0);
        let follow = move |started: &mpsc::SyncSender<PyResult<Self>>| {
            let (mut client, job) = prepare()?;
            let (needs, is_embedded, shared) = (job.needs, client.is_embedded(), Shared::default());
            let mut run = client.run(job).map_err(to_exception)?;
            let handle = Self {
                job: run.job().0,
                remote: run.remote().map_err(to_exception)?,
                shared: shared.clone(),
            };
            if started.send(Ok(handle)).is_ok() {
                let end =
                    collect(&mut run, &shared, |nearest| kaon_client::Unfit { needs, nearest, is_embedded });
                locked(&shared.0).end = Some(end);
                shared.1.notify_all();
            }
            Ok(())
        };
        let thread = std::thread::Builder::new().name("kaon-run".into());
        thread.spawn(move || follow(&started).unwrap_or_else(|error| drop(started.send(Err(error)))))?;
        receive(py, receiver)?
    }

    /// For a slice at most. Returns whether the condition has ceased.
    fn sleep_while(&self, seconds: f64, holds: impl FnMut(&mut Progress) -> bool) -> bool {
        let time = Duration::try_from_secs_f64(seconds.max(0.0)).map_or(SLICE, |time| time.min(SLICE));
        let slept = self.shared.1.wait_timeout_while(locked(&self.shared.0), time, holds);
        !slept.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }
}

fn collect(
    run: &mut kaon_client::Run<'_>,
    shared: &Shared,
    unfit: impl Fn(Option<kaon_client::AgentInfo>) -> kaon_client::Unfit,
) -> Result<Box<Rest>, String> {
    let mut outputs = FxHashMap::<u64, Output>::default();
    loop {
        match run.next_event().map_err(|error| error.to_string())? {
            Some(Event::Output(chunk)) => outputs.entry(chunk.index).or_default().add(&chunk),
            Some(Event::Finished(mut result)) => {
                let report = &mut result.report;
                if let Some(Output { streams, .. }) =
                    outputs.remove(&report.index).filter(|it| it.attempt == report.attempt)
                {
                    for (mut whole, rest) in streams.into_iter().zip([&mut report.stdout, &mut report.stderr])
                    {
                        whole.append(rest);
                        *rest = whole;
                    }
                }
                locked(&shared.0).results.push_back(result);
                shared.1.notify_all();
            }
            Some(Event::Unfit(nearest)) => locked(&shared.0).notices.extend(unfit(nearest).advice()?),
            Some(Event::Notice(words)) => locked(&shared.0).notices.push(words),
            Some(Event::Ended(rest)) => return Ok(rest),
            _ => {}
        }
    }
}

/// What a task's latest attempt has written, to just beyond the limit.
#[derive(Default)]
struct Output {
    attempt: u32,
    streams: [Vec<u8>; 2],
}

impl Output {
    fn add(&mut self, chunk: &Chunk) {
        if self.attempt != chunk.attempt {
            *self = Self { attempt: chunk.attempt, ..Self::default() };
        }
        let stream = &mut self.streams[usize::from(chunk.stream == Stream::Stderr)];
        if stream.len() <= CAPTURED_BYTES {
            stream.extend_from_slice(&chunk.bytes);
        }
    }
}

#[pymethods]
impl Run {
    fn take<'py>(&self, py: Python<'py>) -> PyResult<Option<Vec<Bound<'py, PyDict>>>> {
        let mut progress = locked(&self.shared.0);
        let count = progress.results.len().min(BATCH);
        let mut results: Vec<_> = progress.results.drain(..count).collect();
        match &mut progress.end {
            Some(Ok(rest)) if results.is_empty() => {
                results.extend(rest.by_ref().take(BATCH));
                if results.is_empty() {
                    return rest.take_input_error().map_or(Ok(None), |error| Err(error.into()));
                }
            }
            Some(Err(why)) if results.is_empty() => return Err(ClusterError::new_err(why.clone())),
            _ => {}
        }
        drop(progress);
        results.iter().map(|result| fields(py, result)).collect::<PyResult<_>>().map(Some)
    }

    fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut locked(&self.shared.0).notices)
    }

    fn wait(&self, py: Python<'_>, seconds: f64) {
        py.detach(|| {
            self.sleep_while(seconds, |progress| progress.results.is_empty() && progress.end.is_none())
        });
    }

    fn join(&self, py: Python<'_>, seconds: f64) -> bool {
        py.detach(|| self.sleep_while(seconds, |progress| progress.end.is_none()))
    }

    fn cancel(&self) {
        self.remote.cancel();
    }
}

fn fields<'py>(py: Python<'py>, result: &TaskResult) -> PyResult<Bound<'py, PyDict>> {
    let (report, fields) = (&result.report, PyDict::new(py));
    fields.set_item("job", result.job.0)?;
    fields.set_item("index", report.index)?;
    fields.set_item(
        "input",
        result.input.as_deref().map(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes),
    )?;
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
        fields.set_item(format!("{name}_truncated"), bytes.len() > CAPTURED_BYTES)?;
    }
    fields.set_item("queued_us", report.queued_us)?;
    fields.set_item("run_us", report.run_us)?;
    fields.set_item("cpu_us", report.cpu_us)?;
    fields.set_item("max_rss_bytes", report.max_rss_bytes)?;
    Ok(fields)
}
