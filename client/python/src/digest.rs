//! A hash of a buffer, at the speed of memory.

use pyo3::prelude::*;
use twox_hash::XxHash3_128;

use crate::buffer::BorrowedBuffer;

#[pyfunction]
pub fn digest(data: &Bound<'_, PyAny>) -> PyResult<u128> {
    Ok(XxHash3_128::oneshot(BorrowedBuffer::new(data)?.bytes()))
}
