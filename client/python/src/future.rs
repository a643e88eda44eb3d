//! The part of a future that every call touches. `kaon/_future.py` has the rest.
//!
//! A program may hold millions of futures, and the garbage collector would visit each again and again. So, as CPython does
//! with tuples, a future is left *untracked* until it gets something that could lead back to it.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

use kaon_client::{CallError, Value};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::answer::{DescribedAnswer, describe_answer};
use crate::{gc, locked};

/// The states of `concurrent.futures.Future`.
const STATES: [&str; 5] = ["PENDING", "FINISHED", "RUNNING", "CANCELLED", "CANCELLED_AND_NOTIFIED"];
const PENDING: u8 = 0;
const FINISHED: u8 = 1;

/// The index of a future whose call was never made.
const UNSENT: u64 = u64::MAX;

/// What lets other calls take a future's value.
#[derive(Default)]
pub struct FutureLinks {
    /// A plain call gets one only when it is needed.
    pub value: Option<Value>,
    /// The answer as it came, unless the result is the same whatever the program does with it. Once there is a `value`, it
    /// is only kept until it has been read.
    pub answer: Option<Box<Result<Vec<u8>, CallError>>>,
    /// What must live until the call has ended, or until its value has been read.
    pub held: Option<Py<PyAny>>,
}

#[pyclass(subclass, frozen, module = "kaon._native")]
pub struct FutureBase {
    #[pyo3(get, name = "_pool")]
    pub pool: Py<PyAny>,
    pub index: AtomicU64,
    /// A place in [`STATES`].
    state: AtomicU8,
    /// Whether it has a lock, and perhaps callbacks or waiters.
    is_watched: AtomicBool,
    /// Whether it has ended well, and its value has yet to be fetched or unpickled.
    pub is_unread: AtomicBool,
    /// Whether another call has taken it, and whether its own call takes others.
    pub is_consumed: AtomicBool,
    pub has_arguments: AtomicBool,
    value: Mutex<Option<Py<PyAny>>>,
    pub links: Mutex<FutureLinks>,
}

#[pymethods]
impl FutureBase {
    #[new]
    fn new(pool: Py<PyAny>) -> Self {
        let (is_watched, is_unread, is_consumed, has_arguments, value, links) = Default::default();
        let (index, state) = (AtomicU64::new(UNSENT), AtomicU8::new(PENDING));
        Self { pool, index, state, is_watched, is_unread, is_consumed, has_arguments, value, links }
    }

    #[pyo3(signature = (timeout = None))]
    fn result(this: &Bound<'_, Self>, timeout: Option<Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        let py = this.py();
        if timeout.is_none() && this.get().is_pending() {
            this.get().pool.call_method1(py, intern!(py, "wait"), (this, py.None()))?;
        }
        match this.get().value(py) {
            Some(value) if this.get().state.load(Relaxed) == FINISHED && !this.get().is_unread() => Ok(value),
            _ => this.call_method1(intern!(py, "_wait_for_result"), (timeout,)).map(Bound::unbind),
        }
    }

    /// Finishes it if nothing watches it. No Python code runs between the look and the change, so no lock is needed.
    #[pyo3(name = "_settle_if_unwatched")]
    pub fn settle_if_unwatched(this: &Bound<'_, Self>, value: &Bound<'_, PyAny>) -> bool {
        if this.get().is_watched.load(Relaxed) {
            return false;
        }
        Self::set_value(this, value.clone());
        this.get().state.store(FINISHED, Relaxed);
        true
    }

    fn __setattr__(
        this: &Bound<'_, Self>,
        name: &Bound<'_, PyAny>,
        value: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        gc::track(this);
        gc::change_attribute(this, name, Some(value))
    }

    fn __delattr__(this: &Bound<'_, Self>, name: &Bound<'_, PyAny>) -> PyResult<()> {
        gc::change_attribute(this, name, None)
    }

    #[getter(_is_unread)]
    fn is_unread(&self) -> bool {
        self.is_unread.load(Relaxed)
    }

    #[setter(_is_unread)]
    fn set_unread(&self, is_unread: bool) {
        self.is_unread.store(is_unread, Relaxed);
    }

    #[getter(_is_consumed)]
    fn is_consumed(&self) -> bool {
        self.is_consumed.load(Relaxed)
    }

    #[getter(_has_arguments)]
    fn has_arguments(&self) -> bool {
        self.has_arguments.load(Relaxed)
    }

    #[pyo3(name = "_small_answer")]
    fn small_answer(&self, py: Python<'_>) -> PyResult<Option<DescribedAnswer>> {
        let answer = locked(&self.links).answer.clone();
        answer.map(|answer| describe_answer(py, answer.as_deref())).transpose()
    }

    /// Gives an unread future its result, unless another thread has.
    #[pyo3(name = "_on_read")]
    fn on_read(this: &Bound<'_, Self>, value: Py<PyAny>) {
        let future = this.get();
        if future.is_unread() {
            gc::track(this);
            let mut links = locked(&future.links);
            let _before = (links.answer.take(), links.held.take(), locked(&future.value).replace(value));
            future.is_unread.store(false, Relaxed);
            drop(links);
        }
    }

    #[pyo3(name = "_watch")]
    fn watch(this: &Bound<'_, Self>) {
        gc::track(this);
        this.get().is_watched.store(true, Relaxed);
    }

    #[getter(_index)]
    fn index(&self) -> Option<u64> {
        self.is_sent().then(|| self.index.load(Relaxed))
    }

    #[getter(_state)]
    fn state(&self) -> &'static str {
        STATES[usize::from(self.state.load(Relaxed))]
    }

    #[setter(_state)]
    fn set_state(&self, name: &str) -> PyResult<()> {
        let place = STATES
            .iter()
            .position(|state| *state == name)
            .ok_or_else(|| PyValueError::new_err("no such state"))?;
        self.state.store(place as u8, Relaxed);
        Ok(())
    }

    #[getter(_result)]
    pub fn value(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        locked(&self.value).as_ref().map(|value| value.clone_ref(py))
    }

    #[setter(_result)]
    fn set_value(this: &Bound<'_, Self>, value: Bound<'_, PyAny>) {
        if gc::may_refer_to_others(&value) {
            gc::track(this);
        }
        // It is dropped after the lock is, since that may run any code.
        let _before = locked(&this.get().value).replace(value.unbind());
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.pool)?;
        self.links.try_lock().map_or(Ok(()), |links| visit.call(&links.held))?;
        self.value.try_lock().map_or(Ok(()), |value| visit.call(&*value))
    }

    fn __clear__(&self) {
        let _before = locked(&self.value).take();
        let _held = locked(&self.links).held.take();
    }
}

impl FutureBase {
    pub fn is_sent(&self) -> bool {
        self.index.load(Relaxed) != UNSENT
    }

    pub fn is_pending(&self) -> bool {
        self.state.load(Relaxed) == PENDING
    }
}
