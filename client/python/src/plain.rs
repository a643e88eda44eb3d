//! Values made of built-in types alone. Reading them runs no Python code.
//!
//! A body's last byte says what it is. Numbers and short strings are written here, in a few nanoseconds each. Containers
//! are marshaled, which is several times as fast as pickling. `kaon/_payload.py` makes the pickled bodies.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::buffer::BorrowedBuffer;
use crate::future::FutureBase;

const MARSHALED: u8 = b'M';
/// One scalar for a value, or one for each argument.
const SCALARS: u8 = b'S';

// The first byte of each scalar.
const NONE: u8 = 0;
const FALSE: u8 = 1;
const TRUE: u8 = 2;
const INTEGER: u8 = 3;
const FLOAT: u8 = 4;
const TEXT: u8 = 5;
const BYTES: u8 = 6;
/// The call's next argument among its pool's values.
const FUTURE: u8 = 7;
/// A `u32` count of such arguments follows.
const LIST_OF_FUTURES: u8 = 8;

/// Larger values are pickled. This also ends the walk of a value that holds itself.
const MOST_WEIGHT: usize = 1 << 20;
const ITEM_WEIGHT: usize = 16;
const MOST_DEPTH: u32 = 12;

/// A call's arguments.
pub struct Arguments<'py> {
    pub positional: Bound<'py, PyTuple>,
    pub keywords: Option<Bound<'py, PyDict>>,
}

/// Replaces `body` with that of a value. Returns whether the value is plain.
pub fn dump_value(value: &Bound<'_, PyAny>, body: &mut Vec<u8>) -> PyResult<bool> {
    body.clear();
    if write_scalar(value, body).is_none() {
        return marshal(value, body);
    }
    body.push(SCALARS);
    Ok(true)
}

/// The same for a call's arguments. Futures among scalars, and lists of futures, are added to `futures`.
pub fn dump_arguments<'py>(
    positional: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
    body: &mut Vec<u8>,
    futures: &mut Vec<Bound<'py, FutureBase>>,
) -> PyResult<bool> {
    body.clear();
    let keywords = keywords.filter(|keywords| !keywords.is_empty());
    let mut write = |argument: Borrowed<'_, 'py, PyAny>| {
        write_scalar(&argument, body).or_else(|| write_futures(&argument, body, futures)).is_some()
    };
    if keywords.is_none() && positional.iter_borrowed().all(&mut write) {
        body.push(SCALARS);
        return Ok(true);
    }
    futures.clear();
    marshal((positional, keywords).into_pyobject(positional.py())?.as_any(), body)
}

/// Whether [`load_value`] or [`load_arguments`] reads this body.
pub fn is_plain(body: &[u8]) -> bool {
    matches!(body.last(), Some(&(SCALARS | MARSHALED)))
}

/// Whether a plain value can't be changed in place.
pub fn is_immutable(body: &[u8], value: &Bound<'_, PyAny>) -> bool {
    body.last() == Some(&SCALARS)
        || value.is_exact_instance_of::<PyString>()
        || value.is_exact_instance_of::<PyBytes>()
}

/// The value of a body that is plain.
pub fn load_value<'py>(py: Python<'py>, body: &[u8]) -> PyResult<Option<Bound<'py, PyAny>>> {
    static LOADS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    match body.split_last() {
        Some((&SCALARS, mut scalar)) => read_scalar(py, &mut scalar).map(Some).ok_or_else(malformed),
        Some((&MARSHALED, marshaled)) => {
            LOADS.import(py, "marshal", "loads")?.call1((PyBytes::new(py, marshaled),)).map(Some)
        }
        _ => Ok(None),
    }
}

/// The arguments in a body that is plain. `values` are those of its futures.
pub fn load_arguments<'py>(
    py: Python<'py>,
    body: &[u8],
    values: &[Bound<'py, PyAny>],
) -> PyResult<Option<Arguments<'py>>> {
    let Some((&SCALARS, mut rest)) = body.split_last() else {
        let Some(pair) = load_value(py, body)? else { return Ok(None) };
        let (positional, keywords) = pair.extract()?;
        return Ok(Some(Arguments { positional, keywords }));
    };
    let mut values = values;
    let mut read = |rest: &mut &[u8]| read_scalar(py, rest).or_else(|| read_futures(py, rest, &mut values));
    let first = read(&mut rest);
    let positional = match first {
        Some(only) if rest.is_empty() => PyTuple::new(py, [only])?,
        _ => {
            PyTuple::new(py, Vec::from_iter(first.into_iter().chain(std::iter::from_fn(|| read(&mut rest)))))?
        }
    };
    if rest.is_empty() { Ok(Some(Arguments { positional, keywords: None })) } else { Err(malformed()) }
}

fn write_futures<'py>(
    value: &Bound<'py, PyAny>,
    body: &mut Vec<u8>,
    futures: &mut Vec<Bound<'py, FutureBase>>,
) -> Option<()> {
    let before = futures.len();
    let Ok(list) = value.cast_exact::<PyList>() else {
        futures.push(value.cast::<FutureBase>().ok()?.clone());
        body.push(FUTURE);
        return Some(());
    };
    for item in list {
        futures.push(item.cast_into::<FutureBase>().ok()?);
    }
    let count = u32::try_from(futures.len() - before).ok().filter(|&count| count > 0)?;
    body.push(LIST_OF_FUTURES);
    body.extend_from_slice(&count.to_le_bytes());
    Some(())
}

/// Takes one argument from `body`, and its values from `values`.
fn read_futures<'py>(
    py: Python<'py>,
    body: &mut &[u8],
    values: &mut &[Bound<'py, PyAny>],
) -> Option<Bound<'py, PyAny>> {
    let (argument, rest) = match body.split_first()? {
        (&FUTURE, rest) => (values.split_off_first()?.clone(), rest),
        (&LIST_OF_FUTURES, rest) => {
            let (&count, rest) = rest.split_first_chunk()?;
            (PyList::new(py, values.split_off(..u32::from_le_bytes(count) as usize)?).ok()?.into_any(), rest)
        }
        _ => return None,
    };
    *body = rest;
    Some(argument)
}

/// The body of a value, if it is plain.
#[pyfunction]
pub fn dump_plain<'py>(value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyBytes>>> {
    let mut body = Vec::new();
    Ok(dump_value(value, &mut body)?.then(|| PyBytes::new(value.py(), &body)))
}

/// The value of a plain body.
#[pyfunction]
pub fn load_plain<'py>(body: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    load_value(body.py(), BorrowedBuffer::new(body)?.bytes())?.ok_or_else(malformed)
}

/// The positional arguments in a plain body that has futures.
#[pyfunction]
pub fn load_plain_arguments<'py>(
    body: &Bound<'py, PyAny>,
    values: Vec<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyTuple>> {
    Ok(load_arguments(body.py(), BorrowedBuffer::new(body)?.bytes(), &values)?
        .ok_or_else(malformed)?
        .positional)
}

fn malformed() -> PyErr {
    PyValueError::new_err("a value is malformed")
}

fn write_scalar(value: &Bound<'_, PyAny>, body: &mut Vec<u8>) -> Option<()> {
    let mut write_bytes = |kind, bytes: &[u8]| {
        body.extend_from_slice(&[kind, u8::try_from(bytes.len()).ok()?]);
        body.extend_from_slice(bytes);
        Some(())
    };
    if let Ok(integer) = value.cast_exact::<PyInt>() {
        let bytes = integer.extract::<i64>().ok()?.to_le_bytes();
        body.push(INTEGER);
        body.extend_from_slice(&bytes);
    } else if value.is_none() {
        body.push(NONE);
    } else if let Ok(float) = value.cast_exact::<PyFloat>() {
        body.push(FLOAT);
        body.extend_from_slice(&float.value().to_le_bytes());
    } else if let Ok(text) = value.cast_exact::<PyString>() {
        // Asking for a long string's UTF-8 would have the string keep a copy.
        if text.len().ok()? > u8::MAX.into() {
            return None;
        }
        write_bytes(TEXT, text.to_str().ok()?.as_bytes())?;
    } else if let Ok(bytes) = value.cast_exact::<PyBytes>() {
        write_bytes(BYTES, bytes.as_bytes())?;
    } else {
        body.push(if value.cast_exact::<PyBool>().ok()?.is_true() { TRUE } else { FALSE });
    }
    Some(())
}

/// Takes one from `body`, or leaves that as it is.
fn read_scalar<'py>(py: Python<'py>, body: &mut &[u8]) -> Option<Bound<'py, PyAny>> {
    let (&kind, rest) = body.split_first()?;
    let (value, rest) = match kind {
        INTEGER | FLOAT => {
            let (&bytes, rest) = rest.split_first_chunk()?;
            let number = match kind {
                INTEGER => PyInt::new(py, i64::from_le_bytes(bytes)).into_any(),
                _ => PyFloat::new(py, f64::from_le_bytes(bytes)).into_any(),
            };
            (number, rest)
        }
        TEXT | BYTES => {
            let (&length, rest) = rest.split_first()?;
            let (bytes, rest) = rest.split_at_checked(length.into())?;
            let string = match kind {
                TEXT => PyString::new(py, str::from_utf8(bytes).ok()?).into_any(),
                _ => PyBytes::new(py, bytes).into_any(),
            };
            (string, rest)
        }
        NONE => (py.None().into_bound(py), rest),
        FALSE | TRUE => (PyBool::new(py, kind == TRUE).to_owned().into_any(), rest),
        _ => return None,
    };
    *body = rest;
    Some(value)
}

fn marshal(value: &Bound<'_, PyAny>, body: &mut Vec<u8>) -> PyResult<bool> {
    static DUMPS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if weigh(value, MOST_DEPTH, &mut { MOST_WEIGHT }).is_none() {
        return Ok(false);
    }
    let marshaled = DUMPS.import(value.py(), "marshal", "dumps")?.call1((value,))?;
    body.clear();
    body.extend_from_slice(marshaled.cast::<PyBytes>()?.as_bytes());
    body.push(MARSHALED);
    Ok(true)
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
