//! An executor's connection to its agent. A call's input is the body of its arguments, and then the number of
//! the blob that holds its manifest.

use kaon_client::executor::{self, ExecutorError};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::writes::Writes;
use crate::{ClusterError, plain};

#[pyclass(module = "kaon._native")]
pub struct Executor {
    agent: executor::Executor,
    writes: Writes,
}

#[pymethods]
impl Executor {
    #[new]
    fn new() -> PyResult<Self> {
        Ok(Self { agent: executor::Executor::connect().map_err(to_exception)?, writes: Writes::new() })
    }

    fn next_call<'py>(&mut self, py: Python<'py>) -> PyResult<Option<(u64, Bound<'py, PyAny>)>> {
        let Some(input) = py.detach(|| self.agent.next_call()).map_err(to_exception)? else {
            return Ok(None);
        };
        let (body, manifest) =
            input.split_last_chunk().ok_or_else(|| ClusterError::new_err("a call names no function"))?;
        let arguments = plain::load(py, body)?.unwrap_or_else(|| PyByteArray::new(py, body).into_any());
        self.writes.on_call();
        Ok(Some((u64::from_le_bytes(*manifest), arguments)))
    }

    fn has_written(&mut self) -> bool {
        self.writes.has_more(!self.agent.has_next_call())
    }

    fn forget_writes(&mut self) {
        self.writes.forget();
    }

    fn answer_if_plain(&mut self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(body) = plain::dump(value, &[])? else { return Ok(false) };
        self.agent.answer(Ok(&body)).map(|()| true).map_err(to_exception)
    }

    fn answer(&mut self, py: Python<'_>, body: &[u8], is_error: bool) -> PyResult<()> {
        py.detach(|| self.agent.answer(if is_error { Err(body) } else { Ok(body) })).map_err(to_exception)
    }

    fn refuse(&mut self, py: Python<'_>, reason: &str, error: &[u8]) -> PyResult<()> {
        py.detach(|| self.agent.refuse(reason, error)).map_err(to_exception)
    }

    fn retire(&mut self) {
        self.agent.retire();
    }

    fn fetch<'py>(&mut self, py: Python<'py>, blob: u64) -> PyResult<Option<Bound<'py, PyByteArray>>> {
        match py.detach(|| self.agent.fetch(blob)) {
            Err(ExecutorError::NoBlob(_)) => Ok(None),
            fetched => Ok(Some(PyByteArray::new(py, &fetched.map_err(to_exception)?))),
        }
    }
}

fn to_exception(error: ExecutorError) -> PyErr {
    ClusterError::new_err(error.to_string())
}
