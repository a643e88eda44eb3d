//! Takes objects out of the garbage collector's sight, and puts them back. PyO3 has no safe way to do that.

#![allow(unsafe_code)]

use pyo3::ffi;
use pyo3::prelude::*;

use crate::future::FutureBase;

/// A cycle through an untracked future is never collected.
pub fn untrack(future: &Bound<'_, FutureBase>) {
    // SAFETY: The object is alive, and its type supports the collector. It may be untracked already.
    unsafe { ffi::PyObject_GC_UnTrack(future.as_ptr().cast()) }
}

pub fn track(future: &Bound<'_, FutureBase>) {
    // SAFETY: The object is alive, its type supports the collector, and it is not tracked twice.
    unsafe {
        if ffi::PyObject_GC_IsTracked(future.as_ptr()) == 0 {
            ffi::PyObject_GC_Track(future.as_ptr().cast());
        }
    }
}

pub fn may_refer_to_others(value: &Bound<'_, PyAny>) -> bool {
    // SAFETY: The type of a live object is alive.
    unsafe { ffi::PyType_IS_GC(value.get_type_ptr()) != 0 }
}

/// Sets or deletes an attribute. `object.__setattr__` refuses to, for a native type that has its own.
pub fn change_attribute(
    future: &Bound<'_, FutureBase>,
    name: &Bound<'_, PyAny>,
    value: Option<&Bound<'_, PyAny>>,
) -> PyResult<()> {
    let value = value.map_or(std::ptr::null_mut(), Bound::as_ptr);
    // SAFETY: All three are alive, but for a null value, which deletes the attribute.
    let status = unsafe { ffi::PyObject_GenericSetAttr(future.as_ptr(), name.as_ptr(), value) };
    if status == 0 { Ok(()) } else { Err(PyErr::fetch(future.py())) }
}
