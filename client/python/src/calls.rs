//! A pool's calls and their futures.
//!
//! A plain value is put in its future by whichever thread sees it first, if nothing watches that future. All else
//! runs Python code, which a Ctrl-C could cut short, so it becomes a [`PythonEvent`] for the pool's own Python thread.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use kaon_client::calls::{self, ByIndex, Listener, PoolEvent, Sequence};
use kaon_client::{Stream, limits};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyByteArray, PyBytes, PyDict, PyTuple};
use rustc_hash::FxHashMap;

use crate::connection::ClusterKeywords;
use crate::future::FutureBase;
use crate::job::JobKeywords;
use crate::map::MapProgress;
use crate::watch::ReferenceWatch;
use crate::{CallError, ClusterError, SLICE, interruptibly, locked, plain, to_exception};

#[pyclass(frozen, module = "kaon._native", name = "Blob")]
pub struct SharedBlob(kaon_client::Blob);

#[pymethods]
impl SharedBlob {
    #[getter]
    fn number(&self) -> u64 {
        self.0.number()
    }
}

#[derive(Default)]
struct EventInbox {
    /// What has come, and whether the pool's thread should look.
    events: Mutex<(Vec<PoolEvent>, bool)>,
    woken: Condvar,
    /// Output that the pool's thread has not taken.
    output_bytes: AtomicUsize,
    /// The maps that may yet get answers, by their sequences' numbers.
    maps: Mutex<FxHashMap<u64, Arc<Mutex<MapProgress>>>>,
    is_shut: AtomicBool,
}

impl EventInbox {
    /// Returns whether the pool's thread should hear of it.
    fn on_items(&self, answers: calls::ItemAnswers) -> bool {
        let (mut maps, sequence) = (locked(&self.maps), answers.sequence);
        let Some(mut progress) = maps.get(&sequence).map(|progress| locked(progress)) else { return false };
        progress.on_answers(answers);
        let (is_finished, is_over) = (progress.unfinished == 0, progress.is_over());
        drop(progress);
        if is_over {
            maps.remove(&sequence);
        }
        is_over || (is_finished && self.is_shut.load(Ordering::SeqCst))
    }

    fn wake(&self) {
        if !std::mem::replace(&mut locked(&self.events).1, true) {
            self.woken.notify_one();
        }
    }
}

impl Listener for EventInbox {
    fn on_events(&self, events: &mut Vec<PoolEvent>, is_awaited: bool) {
        let (mut must_wake, mut kept) = (false, locked(&self.events));
        for event in events.drain(..) {
            match &event {
                PoolEvent::Output(chunk) => {
                    _ = self.output_bytes.fetch_add(chunk.window_bytes() as usize, Ordering::Relaxed)
                }
                PoolEvent::Closed(why) => {
                    for (_, progress) in locked(&self.maps).drain() {
                        locked(&progress).on_closed(why.clone());
                    }
                }
                _ => {}
            }
            if let PoolEvent::Items(answers) = event {
                must_wake |= self.on_items(answers);
            } else {
                must_wake |= !is_awaited;
                kept.0.push(event);
            }
        }
        drop(kept);
        if must_wake {
            self.wake();
        }
    }

    fn is_behind(&self) -> bool {
        self.output_bytes.load(Ordering::Relaxed) > limits::JOB_WINDOW_BYTES as usize
    }
}

/// What the pool's Python thread has to deal with.
#[pyclass(frozen, eq, hash, module = "kaon._native", rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum EventKind {
    Value,
    Pickled,
    Raised,
    Withdrawn,
    Unsent,
    Mark,
    TimedOut,
    Broke,
    Stdout,
    Stderr,
    Notice,
    Closed,
}

/// A call's future, and what must live as long as the call may run.
type Pending = (Py<FutureBase>, Py<PyAny>);
/// Its kind, its call if it has one, and its data.
type PythonEvent = (EventKind, Option<Pending>, Py<PyAny>);

/// Its locks are taken under the interpreter's, and never held while Python code could run.
#[pyclass(frozen, module = "kaon._native", name = "Calls")]
pub struct PythonPool {
    pub calls: calls::Calls,
    inbox: Arc<EventInbox>,
    pending: Mutex<ByIndex<Pending>>,
    events: Mutex<Vec<PythonEvent>>,
    waiters: AtomicUsize,
    #[pyo3(get)]
    is_embedded: bool,
    /// Set in a forked child, which has the sockets and none of the threads.
    is_disowned: AtomicBool,
}

#[pymethods]
impl PythonPool {
    #[new]
    fn new(py: Python<'_>, cluster: ClusterKeywords, flags: JobKeywords) -> PyResult<Self> {
        let job = flags.into_job()?;
        interruptibly(py, move || {
            let inbox = Arc::<EventInbox>::default();
            let client = cluster.connect()?;
            let is_embedded = client.is_embedded();
            let calls = calls::Calls::start(client, &job, inbox.clone()).map_err(to_exception)?;
            let (pending, events, waiters, is_disowned) = Default::default();
            Ok(Self { calls, inbox, pending, events, waiters, is_embedded, is_disowned })
        })?
    }

    fn share(&self, body: PyBackedBytes) -> PyResult<SharedBlob> {
        self.calls.share(body).map(SharedBlob).map_err(refusal)
    }

    fn share_as(&self, number: u64, body: PyBackedBytes) -> PyResult<SharedBlob> {
        self.calls.share_as(number, body).map(SharedBlob).map_err(refusal)
    }

    fn submit_if_plain(
        &self,
        future: Bound<'_, FutureBase>,
        keep: Py<PyAny>,
        trailer: &[u8],
        watch: Option<&ReferenceWatch>,
        positional: &Bound<'_, PyTuple>,
        keywords: &Bound<'_, PyDict>,
    ) -> PyResult<bool> {
        let mut input = Vec::with_capacity(64);
        if !plain::dump_arguments(positional, Some(keywords), &mut input)? {
            return Ok(false);
        }
        input.extend_from_slice(trailer);
        // A watch may run Python code, during which another thread may shut the pool.
        if !watch.map_or(Ok(true), |watch| watch.holds(future.py()))? || self.is_shut() {
            return Ok(false);
        }
        self.start(future, keep, input).map(|()| true)
    }

    fn submit(&self, future: Bound<'_, FutureBase>, keep: Py<PyAny>, input: PyBackedBytes) -> PyResult<()> {
        self.start(future, keep, input)
    }

    fn futures(&self, py: Python<'_>) -> Vec<Py<FutureBase>> {
        locked(&self.pending).values().map(|(future, _)| future.clone_ref(py)).collect()
    }

    #[pyo3(signature = (future, seconds, until_events = false))]
    fn wait(&self, future: &Bound<'_, FutureBase>, seconds: Option<f64>, until_events: bool) -> PyResult<()> {
        self.wait_for(future.py(), || Ok(!future.get().is_pending()), seconds, until_events)
    }

    #[pyo3(signature = (holds, seconds, until_events = false))]
    fn wait_until(&self, holds: &Bound<'_, PyAny>, seconds: Option<f64>, until_events: bool) -> PyResult<()> {
        self.wait_for(holds.py(), || holds.call0()?.is_truthy(), seconds, until_events)
    }

    fn wait_for_events(&self, py: Python<'_>, seconds: Option<u64>) {
        if self.waiters.load(Ordering::Relaxed) > 0 {
            self.calls.announce();
        }
        py.detach(|| {
            let (events, time) =
                (locked(&self.inbox.events), seconds.map_or(Duration::MAX, Duration::from_secs));
            let woken = self.inbox.woken.wait_timeout_while(events, time, |(_, is_woken)| !*is_woken);
            woken.unwrap_or_else(PoisonError::into_inner).0.1 = false;
        });
    }

    fn take_events(&self, py: Python<'_>) -> PyResult<Vec<PythonEvent>> {
        self.handle_events(py)?;
        let was_behind = self.inbox.is_behind();
        self.inbox.output_bytes.store(0, Ordering::Relaxed);
        if was_behind {
            self.calls.announce();
        }
        Ok(std::mem::take(&mut locked(&self.events)))
    }

    fn announce(&self) {
        self.calls.announce();
    }

    fn hurry(&self) {
        if self.check_owner().is_ok() {
            self.calls.hurry();
        }
    }

    fn cancel(&self, py: Python<'_>, indexes: Option<Vec<u64>>) -> PyResult<Vec<Py<FutureBase>>> {
        self.check_owner()?;
        let indexes = indexes.unwrap_or_else(|| locked(&self.pending).keys().copied().collect());
        let canceled = py.detach(|| self.calls.cancel(&indexes));
        let calls: Vec<_> = canceled.iter().filter_map(|index| locked(&self.pending).remove(index)).collect();
        let events: Vec<PythonEvent> = calls
            .iter()
            .map(|(future, _)| (EventKind::Withdrawn, Some((future.clone_ref(py), py.None())), py.None()))
            .collect();
        locked(&self.events).extend(events);
        self.inbox.wake();
        Ok(calls.into_iter().map(|(future, _)| future).collect())
    }

    fn is_running(&self, py: Python<'_>, index: u64) -> PyResult<bool> {
        self.check_owner().map(|()| py.detach(|| self.calls.is_running(index)))
    }

    #[getter]
    fn unfinished(&self) -> usize {
        let in_maps: u64 =
            locked(&self.inbox.maps).values().map(|progress| locked(progress).unfinished).sum();
        locked(&self.pending).len() + in_maps as usize
    }

    #[getter]
    fn is_shut(&self) -> bool {
        self.inbox.is_shut.load(Ordering::Relaxed)
    }

    fn shut(&self) {
        self.inbox.is_shut.store(true, Ordering::SeqCst);
        if self.check_owner().is_ok() {
            self.inbox.wake();
        }
    }

    fn close(&self, py: Python<'_>) {
        if self.check_owner().is_ok() {
            py.detach(|| self.calls.close());
        }
    }

    fn disown(&self) {
        self.is_disowned.store(true, Ordering::Relaxed);
    }
}

impl PythonPool {
    pub fn new_map(&self) -> PyResult<(Sequence, Arc<Mutex<MapProgress>>)> {
        self.check_owner()?;
        let (sequence, progress) = (self.calls.new_sequence(), Arc::<Mutex<MapProgress>>::default());
        locked(&self.inbox.maps).insert(sequence.number(), progress.clone());
        Ok((sequence, progress))
    }

    pub fn forget_maps_that_are_over(&self) {
        if locked(&self.inbox.maps).extract_if(|_, progress| locked(progress).is_over()).count() > 0 {
            self.inbox.wake();
        }
    }

    pub fn check_open(&self) -> PyResult<()> {
        self.check_owner()?;
        if self.is_shut() {
            Err(PyRuntimeError::new_err("cannot schedule new futures after shutdown"))
        } else {
            Ok(())
        }
    }

    pub fn check_owner(&self) -> PyResult<()> {
        match self.is_disowned.load(Ordering::Relaxed) {
            true => Err(ClusterError::new_err(
                "an Executor can't be used across a fork; make another in the child",
            )),
            false => Ok(()),
        }
    }

    fn start(
        &self,
        future: Bound<'_, FutureBase>,
        keep: Py<PyAny>,
        input: impl AsRef<[u8]> + Send + 'static,
    ) -> PyResult<()> {
        self.check_owner()?;
        let index = self.calls.submit(input).map_err(refusal)?;
        future.get().index.store(index, Ordering::Relaxed);
        locked(&self.pending).insert(index, (future.unbind(), keep));
        Ok(())
    }

    fn wait_for(
        &self,
        py: Python<'_>,
        is_done: impl Fn() -> PyResult<bool>,
        seconds: Option<f64>,
        until_events: bool,
    ) -> PyResult<()> {
        self.check_owner()?;
        let time = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.max(0.0)).ok());
        self.waiters.fetch_add(1, Ordering::Relaxed);
        let waited = self.take_turns(
            py,
            is_done,
            time.and_then(|time| Instant::now().checked_add(time)),
            until_events,
        );
        self.waiters.fetch_sub(1, Ordering::Relaxed);
        waited
    }

    fn take_turns(
        &self,
        py: Python<'_>,
        is_done: impl Fn() -> PyResult<bool>,
        deadline: Option<Instant>,
        until_events: bool,
    ) -> PyResult<()> {
        let mut is_last_look = false;
        loop {
            let seen = self.calls.round();
            self.handle_events(py)?;
            if is_done()? || is_last_look || (until_events && !locked(&self.events).is_empty()) {
                return Ok(());
            }
            py.check_signals()?;
            let left = deadline.map_or(SLICE, |deadline| deadline.saturating_duration_since(Instant::now()));
            is_last_look = left.is_zero();
            py.detach(|| self.calls.wait(seen, left.min(SLICE)));
        }
    }

    fn handle_events(&self, py: Python<'_>) -> PyResult<()> {
        let events = std::mem::take(&mut locked(&self.inbox.events).0);
        if events.is_empty() {
            return Ok(());
        }
        let mut has_events = false;
        for event in events {
            if let Some(event) = self.sort(py, event)? {
                locked(&self.events).push(event);
                has_events = true;
            }
        }
        if has_events || (self.is_shut() && self.unfinished() == 0) {
            self.inbox.wake();
        }
        Ok(())
    }

    fn sort(&self, py: Python<'_>, event: PoolEvent) -> PyResult<Option<PythonEvent>> {
        let (kind, call, data) = match event {
            PoolEvent::Answer(index, answer) => {
                let Some((future, keep)) = locked(&self.pending).remove(&index) else { return Ok(None) };
                let (kind, data) = describe_answer(py, answer)?;
                if kind == EventKind::Value && future.get().settle_if_unwatched(data.bind(py)) {
                    return Ok(None);
                }
                (kind, Some((future, keep)), data)
            }
            PoolEvent::Output(chunk) => {
                let kind = if chunk.stream == Stream::Stdout { EventKind::Stdout } else { EventKind::Stderr };
                (kind, None, (chunk.index, PyBytes::new(py, &chunk.bytes)).into_py_any(py)?)
            }
            PoolEvent::Notice(words) => (EventKind::Notice, None, words.into_py_any(py)?),
            PoolEvent::Closed(why) => {
                let left = std::mem::take(&mut *locked(&self.pending));
                let futures: Vec<_> = left.into_values().map(|(future, _)| future).collect();
                (EventKind::Closed, None, (&*why, futures).into_py_any(py)?)
            }
            _ => return Ok(None),
        };
        Ok(Some((kind, call, data)))
    }
}

/// A pool that was abandoned as it started.
impl Drop for PythonPool {
    fn drop(&mut self) {
        if !self.is_disowned.load(Ordering::Relaxed) {
            self.calls.close();
        }
    }
}

/// Its kind and its data, for Python.
pub fn describe_answer(
    py: Python<'_>,
    answer: Result<Vec<u8>, kaon_client::CallError>,
) -> PyResult<(EventKind, Py<PyAny>)> {
    Ok(match answer {
        Ok(body) => match plain::load_value(py, &body) {
            Ok(Some(value)) => (EventKind::Value, value.unbind()),
            Ok(None) => (EventKind::Pickled, PyByteArray::new(py, &body).into_py_any(py)?),
            Err(error) => {
                (EventKind::Broke, format!("the call's value can't be read: {error}").into_py_any(py)?)
            }
        },
        Err(kaon_client::CallError::Failed(body)) => {
            (EventKind::Raised, PyByteArray::new(py, &body).into_py_any(py)?)
        }
        Err(kaon_client::CallError::TimedOut) => (EventKind::TimedOut, py.None()),
        Err(kaon_client::CallError::Canceled) => (EventKind::Withdrawn, py.None()),
        Err(error) => (EventKind::Broke, error.to_string().into_py_any(py)?),
    })
}

pub fn refusal(error: kaon_client::CallError) -> PyErr {
    match error {
        kaon_client::CallError::Closed(_) => ClusterError::new_err(error.to_string()),
        _ => CallError::new_err(error.to_string()),
    }
}
