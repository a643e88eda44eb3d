//! A hash of a buffer, at the speed of memory.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use twox_hash::XxHash3_128;

/// `Py_buffer`. It joined the stable ABI in 3.11, with the layout and the functions that 3.10 has too.
#[repr(C)]
struct Buffer {
    buf: *const u8,
    obj: *mut PyObject,
    len: isize,
    itemsize: isize,
    readonly: c_int,
    ndim: c_int,
    format: *mut c_char,
    shape: *mut isize,
    strides: *mut isize,
    suboffsets: *mut isize,
    internal: *mut c_void,
}

/// `PyBUF_ANY_CONTIGUOUS`. Without a format, NumPy also gives the bytes of dates and the addresses of objects.
const ANY_CONTIGUOUS: c_int = 0x98;

#[allow(unsafe_code)]
unsafe extern "C" {
    fn PyObject_GetBuffer(exporter: *mut PyObject, view: *mut Buffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut Buffer);
}

#[pyfunction]
#[allow(unsafe_code)]
pub fn digest(data: &Bound<'_, PyAny>) -> PyResult<u128> {
    let mut view = MaybeUninit::<Buffer>::uninit();
    // SAFETY: this thread has the interpreter's lock. A call that succeeds fills the view, whose `len` bytes at `buf`
    // stay in place until it is released.
    unsafe {
        if PyObject_GetBuffer(data.as_ptr(), view.as_mut_ptr(), ANY_CONTIGUOUS) != 0 {
            return Err(PyErr::fetch(data.py()));
        }
        let Buffer { buf, len, .. } = *view.as_ptr();
        let hash =
            XxHash3_128::oneshot(if len > 0 { std::slice::from_raw_parts(buf, len as usize) } else { &[] });
        PyBuffer_Release(view.as_mut_ptr());
        Ok(hash)
    }
}
