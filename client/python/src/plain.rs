//! Values made of built-in types alone. They are marshaled, which is several times as fast as pickling, and
//! reading them runs no Python code.
//!
//! A body's last byte says what it is. `kaon/_payload.py` makes the pickled ones.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

const MARSHALED: u8 = b'M';
/// Larger values are pickled. This also ends the walk of a value that holds itself.
const MOST_WEIGHT: usize = 1 << 20;
const ITEM_WEIGHT: usize = 16;
const MOST_DEPTH: u32 = 12;

/// The body of a value that is plain, and then `trailer`.
pub fn dump(value: &Bound<'_, PyAny>, trailer: &[u8]) -> PyResult<Option<Vec<u8>>> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if weigh(value, MOST_DEPTH, &mut { MOST_WEIGHT }).is_none() {
        return Ok(None);
    }
    let marshaled = DUMPS.import(value.py(), "marshal", "dumps")?.call1((value,))?;
    Ok(Some([marshaled.cast::<PyBytes>()?.as_bytes(), &[MARSHALED], trailer].concat()))
}

/// The value of a body that is plain.
pub fn load<'py>(py: Python<'py>, body: &[u8]) -> PyResult<Option<Bound<'py, PyAny>>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let Some(marshaled) = body.strip_suffix(&[MARSHALED]) else { return Ok(None) };
    LOADS.import(py, "marshal", "loads")?.call1((PyBytes::new(py, marshaled),)).map(Some)
}

fn weigh(value: &Bound<'_, PyAny>, depth: u32, left: &mut usize) -> Option<()> {
    *left = left.checked_sub(ITEM_WEIGHT)?;
    if value.is_none()
        || value.is_exact_instance_of::<PyInt>()
        || value.is_exact_instance_of::<PyFloat>()
        || value.is_exact_instance_of::<PyBool>()
    {
        return Some(());
    }
    if value.is_exact_instance_of::<PyString>() || value.is_exact_instance_of::<PyBytes>() {
        *left = left.checked_sub(value.len().ok()?)?;
        return Some(());
    }
    let depth = depth.checked_sub(1)?;
    if let Ok(tuple) = value.cast_exact::<PyTuple>() {
        tuple.iter().try_for_each(|item| weigh(&item, depth, left))
    } else if let Ok(list) = value.cast_exact::<PyList>() {
        list.iter().try_for_each(|item| weigh(&item, depth, left))
    } else {
        let dict = value.cast_exact::<PyDict>().ok()?;
        dict.iter()
            .try_for_each(|(key, item)| weigh(&key, depth, left).and_then(|()| weigh(&item, depth, left)))
    }
}
