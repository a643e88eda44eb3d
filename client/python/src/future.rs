//! The part of a future that every call touches. `kaon/_future.py` has the rest.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use crate::locked;

/// The states of `concurrent.futures.Future`.
const STATES: [&str; 5] = ["PENDING", "FINISHED", "RUNNING", "CANCELLED", "CANCELLED_AND_NOTIFIED"];
const PENDING: u8 = 0;
const FINISHED: u8 = 1;

#[pyclass(subclass, frozen, module = "kaon._native")]
pub struct FutureBase {
    #[pyo3(get, name = "_pool")]
    pool: Py<PyAny>,
    pub index: AtomicU64,
    /// A place in [`STATES`].
    state: AtomicU8,
    /// Whether it has a lock, and perhaps callbacks or waiters.
    is_watched: AtomicBool,
    value: Mutex<Option<Py<PyAny>>>,
}

#[pymethods]
impl FutureBase {
    #[new]
    fn new(pool: Py<PyAny>) -> Self {
        let (index, is_watched, value) = Default::default();
        Self { pool, index, state: AtomicU8::new(PENDING), is_watched, value }
    }

    #[pyo3(signature = (timeout = None))]
    fn result(this: &Bound<'_, Self>, timeout: Option<Bound<'_, PyAny>>) -> PyResult<Py<PyAny>> {
        let py = this.py();
        match this.get().value(py) {
            Some(value) if this.get().state.load(Relaxed) == FINISHED => Ok(value),
            _ => this.call_method1(intern!(py, "_wait_for_result"), (timeout,)).map(Bound::unbind),
        }
    }

    /// Finishes it if nothing watches it. No Python code runs between the look and the change, so no lock is needed.
    #[pyo3(name = "_settle_if_unwatched")]
    pub fn settle_if_unwatched(&self, value: &Bound<'_, PyAny>) -> bool {
        if self.is_watched.load(Relaxed) {
            return false;
        }
        self.set_value(value.clone().unbind());
        self.state.store(FINISHED, Relaxed);
        true
    }

    #[pyo3(name = "_watch")]
    fn watch(&self) {
        self.is_watched.store(true, Relaxed);
    }

    #[getter(_index)]
    fn index(&self) -> u64 {
        self.index.load(Relaxed)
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
    fn value(&self, py: Python<'_>) -> Option<Py<PyAny>> {
        locked(&self.value).as_ref().map(|value| value.clone_ref(py))
    }

    #[setter(_result)]
    fn set_value(&self, value: Py<PyAny>) {
        // It is dropped after the lock is, since that may run any code.
        let _before = locked(&self.value).replace(value);
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.pool)?;
        self.value.try_lock().map_or(Ok(()), |value| visit.call(&*value))
    }

    fn __clear__(&self) {
        let _before = locked(&self.value).take();
    }
}

impl FutureBase {
    pub fn is_pending(&self) -> bool {
        self.state.load(Relaxed) == PENDING
    }
}
