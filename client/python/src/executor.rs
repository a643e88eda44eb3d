//! An executor's connection to its agent. A call's input is the body of its arguments, and then the number of
//! the blob that holds its function.

use kaon_client::executor::{self, ExecutorError};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::{ClusterError, plain};

#[pyclass(module = "kaon._native")]
pub struct Executor(executor::Executor);

#[pymethods]
impl Executor {
    #[new]
    fn new() -> PyResult<Self> {
        executor::Executor::connect().map(Self).map_err(to_exception)
    }

    fn next_call<'py>(&mut self, py: Python<'py>) -> PyResult<Option<(u64, Bound<'py, PyAny>)>> {
        let Some(input) = py.detach(|| self.0.next_call()).map_err(to_exception)? else { return Ok(None) };
        let (body, function) =
            input.split_last_chunk().ok_or_else(|| ClusterError::new_err("a call names no function"))?;
        let arguments = plain::load(py, body)?.unwrap_or_else(|| PyByteArray::new(py, body).into_any());
        Ok(Some((u64::from_le_bytes(*function), arguments)))
    }

    fn has_next_call(&self) -> bool {
        self.0.has_next_call()
    }

    fn answer_if_plain(&mut self, value: &Bound<'_, PyAny>) -> PyResult<bool> {
        let Some(body) = plain::dump(value, &[])? else { return Ok(false) };
        self.0.answer(Ok(&body)).map(|()| true).map_err(to_exception)
    }

    fn answer(&mut self, py: Python<'_>, body: &[u8], is_error: bool) -> PyResult<()> {
        py.detach(|| self.0.answer(if is_error { Err(body) } else { Ok(body) })).map_err(to_exception)
    }

    fn fetch<'py>(&mut self, py: Python<'py>, blob: u64) -> PyResult<Bound<'py, PyByteArray>> {
        Ok(PyByteArray::new(py, &py.detach(|| self.0.fetch(blob)).map_err(to_exception)?))
    }
}

fn to_exception(error: ExecutorError) -> PyErr {
    ClusterError::new_err(error.to_string())
}
