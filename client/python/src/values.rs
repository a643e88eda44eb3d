//! Values and actors, for a pool's own program and for its calls alike.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use kaon_client::{Actor, CallOptions, Submitter, Value};
use pyo3::prelude::*;

use crate::answer::{DescribedAnswer, describe_error, describe_value, refusal};
use crate::buffer::BorrowedBuffer;
use crate::job::invalid;
use crate::{interruptibly, locked};

#[pyclass(frozen, module = "kaon._native", name = "Value")]
pub struct PythonValue {
    pub value: Value,
    unreachable_since: Mutex<Option<Instant>>,
}

impl From<Value> for PythonValue {
    fn from(value: Value) -> Self {
        Self { value, unreachable_since: Mutex::default() }
    }
}

#[pymethods]
impl PythonValue {
    #[getter]
    fn index(&self) -> u64 {
        self.value.index()
    }

    fn read(&self, py: Python<'_>, seconds: f64, may_be_remote: bool) -> PyResult<Option<DescribedAnswer>> {
        let (value, mut since) = (self.value.clone(), *locked(&self.unreachable_since));
        let mut read = move || (value.try_get(to_duration(seconds), &mut since), since);
        let (found, since) = if may_be_remote { interruptibly(py, read)? } else { py.detach(&mut read) };
        *locked(&self.unreachable_since) = since.filter(|_| found.is_none());
        found
            .map(|found| {
                found.map_or_else(|error| describe_error(py, &error), |body| describe_value(py, body))
            })
            .transpose()
    }

    fn wait(&self, py: Python<'_>, seconds: f64) -> bool {
        py.detach(|| self.value.wait_timeout(to_duration(seconds)))
    }

    fn error(&self, py: Python<'_>) -> PyResult<Option<DescribedAnswer>> {
        py.detach(|| self.value.error()).map(|error| describe_error(py, &error)).transpose()
    }

    fn cancel(&self, py: Python<'_>, force: bool) -> bool {
        py.detach(|| if force { self.value.kill() } else { self.value.cancel() })
    }
}

/// Where calls go: to executors with some options, or to an actor.
#[pyclass(frozen, module = "kaon._native")]
#[derive(Default)]
pub struct Target {
    pub options: CallOptions,
    actor: Option<Actor>,
}

#[pymethods]
impl Target {
    #[new]
    fn new(settings: Vec<(String, String)>, returns: u32, recompute: bool, restarts: u32) -> PyResult<Self> {
        let mut options = CallOptions::default()
            .recompute(recompute)
            .restarts(restarts)
            .returns(returns)
            .map_err(invalid)?;
        for (flag, value) in settings {
            options = options.with(&flag, value).map_err(invalid)?;
        }
        Ok(Self { options, actor: None })
    }

    #[getter]
    fn actor_id(&self) -> Option<u64> {
        self.actor.as_ref().map(Actor::id)
    }

    #[getter]
    fn value(&self) -> Option<PythonValue> {
        self.actor.as_ref().map(|actor| actor.as_value().clone().into())
    }

    fn stop(&self) {
        self.actor.iter().for_each(Actor::stop);
    }

    fn detach(&self) {
        self.actor.iter().for_each(Actor::detach);
    }
}

impl Target {
    /// `blob` is kept as long as the call may run.
    #[inline]
    pub fn start_call(
        &self,
        pool: &Submitter,
        input: Vec<u8>,
        arguments: &[&Value],
        blob: Option<u64>,
    ) -> Result<Vec<Value>, kaon_client::CallError> {
        let with_blob = blob.map(|blob| self.options.clone().keeping_blob(blob));
        let options = with_blob.as_ref().unwrap_or(&self.options);
        match &self.actor {
            Some(actor) => actor.start_call(input, arguments, options),
            None => pool.start_call(input, arguments, options),
        }
    }
}

impl From<Actor> for Target {
    fn from(actor: Actor) -> Self {
        Self { options: CallOptions::default(), actor: Some(actor) }
    }
}

#[pyclass(frozen, module = "kaon._native", name = "Submitter")]
pub struct PythonSubmitter(pub Submitter);

#[pymethods]
impl PythonSubmitter {
    fn put(&self, py: Python<'_>, parts: Vec<Bound<'_, PyAny>>) -> PyResult<PythonValue> {
        let buffers = BorrowedBuffer::of_each(&parts)?;
        let parts = Vec::from_iter(buffers.iter().map(BorrowedBuffer::bytes));
        py.detach(|| self.0.put_parts(&parts)).map(PythonValue::from).map_err(refusal)
    }

    fn put_argument(
        &self,
        py: Python<'_>,
        data: &Bound<'_, PyAny>,
        may_refuse: bool,
    ) -> PyResult<Option<PythonValue>> {
        let buffer = BorrowedBuffer::new(data)?;
        let (bytes, time) = (buffer.bytes(), may_refuse.then_some(Duration::ZERO));
        Ok(py.detach(|| self.0.put_argument(bytes, time)).map_err(refusal)?.map(PythonValue::from))
    }

    fn has_room(&self, py: Python<'_>) -> bool {
        py.detach(|| self.0.wait_for_room(Duration::ZERO))
    }

    fn start_call(
        &self,
        py: Python<'_>,
        input: Vec<u8>,
        arguments: Vec<PyRef<'_, PythonValue>>,
        target: &Target,
        blob: u64,
    ) -> PyResult<Vec<PythonValue>> {
        let arguments = Vec::from_iter(arguments.iter().map(|argument| &argument.value));
        let values =
            py.detach(|| target.start_call(&self.0, input, &arguments, Some(blob))).map_err(refusal)?;
        Ok(values.into_iter().map(PythonValue::from).collect())
    }

    fn start_actor(
        &self,
        py: Python<'_>,
        input: Vec<u8>,
        arguments: Vec<PyRef<'_, PythonValue>>,
        target: &Target,
        blob: u64,
    ) -> PyResult<Target> {
        let arguments = Vec::from_iter(arguments.iter().map(|argument| &argument.value));
        let pool = self.0.options(target.options.clone().keeping_blob(blob));
        py.detach(|| pool.actor(input, &arguments)).map(Target::from).map_err(refusal)
    }

    fn find_actor(&self, id: u64) -> Target {
        self.0.find_actor(id).into()
    }

    fn watch(&self, value: &PythonValue) {
        self.0.watch(&value.value);
    }

    fn next_ended(&self, py: Python<'_>) -> Vec<u64> {
        py.detach(|| self.0.next_ended())
    }
}

fn to_duration(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)
}
