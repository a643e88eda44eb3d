//! Python's buffer protocol, in both directions. It joined the stable ABI in 3.11, with the layout and the functions that
//! 3.10 has too, so pyo3 doesn't offer it here.

#![allow(unsafe_code)]

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;

use kaon_client::ValueBytes;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyByteArray, PyMemoryView};

/// `PyBUF_ANY_CONTIGUOUS`. Without a format, NumPy also gives the bytes of dates and the addresses of objects.
const ANY_CONTIGUOUS: c_int = 0x98;
/// `Py_bf_getbuffer`.
const GET_BUFFER_SLOT: c_int = 1;
/// A smaller value is copied into a `bytearray`.
const COPIED_BYTES: usize = kaon_client::limits::INLINE_BYTES;

/// `Py_buffer`.
#[repr(C)]
struct RawBuffer {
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

unsafe extern "C" {
    fn PyObject_GetBuffer(exporter: *mut PyObject, view: *mut RawBuffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(view: *mut RawBuffer);
    fn PyBuffer_FillInfo(
        view: *mut RawBuffer,
        exporter: *mut PyObject,
        buf: *mut c_void,
        len: isize,
        readonly: c_int,
        flags: c_int,
    ) -> c_int;
}

/// The bytes of a contiguous object, which stay in place while this lives. It is boxed, since an exporter may point into it.
pub struct BorrowedBuffer<'py>(Box<RawBuffer>, Python<'py>);

impl<'py> BorrowedBuffer<'py> {
    pub fn new(exporter: &Bound<'py, PyAny>) -> PyResult<Self> {
        let mut view = Box::new(MaybeUninit::<RawBuffer>::uninit());
        // SAFETY: this thread has the interpreter's lock, and a call that succeeds fills the view.
        unsafe {
            if PyObject_GetBuffer(exporter.as_ptr(), view.as_mut_ptr(), ANY_CONTIGUOUS) != 0 {
                return Err(PyErr::fetch(exporter.py()));
            }
            Ok(Self(view.assume_init(), exporter.py()))
        }
    }

    pub fn of_each(exporters: &[Bound<'py, PyAny>]) -> PyResult<Vec<Self>> {
        exporters.iter().map(Self::new).collect()
    }

    pub fn bytes(&self) -> &[u8] {
        if self.0.len == 0 {
            return &[];
        }
        // SAFETY: the view has `len` bytes at `buf` until it is released.
        unsafe { std::slice::from_raw_parts(self.0.buf, self.0.len as usize) }
    }
}

impl Drop for BorrowedBuffer<'_> {
    fn drop(&mut self) {
        let _has_lock: Python<'_> = self.1;
        // SAFETY: it was filled by `PyObject_GetBuffer`, and is released once, under the interpreter's lock.
        unsafe { PyBuffer_Release(&raw mut *self.0) }
    }
}

/// The Python object that owns a large value's bytes.
#[repr(C)]
struct ValueOwner {
    base: PyObject,
    bytes: *mut ValueBytes,
    start: *mut u8,
    length: usize,
}

/// A writable buffer with these bytes: a `bytearray`, or for a large value a `memoryview` that copies nothing.
pub fn to_python(py: Python<'_>, bytes: ValueBytes) -> PyResult<Bound<'_, PyAny>> {
    static OWNER_TYPE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if bytes.len() <= COPIED_BYTES {
        return Ok(PyByteArray::new(py, &bytes).into_any());
    }
    let owner_type = OWNER_TYPE.get_or_try_init(py, || new_owner_type(py))?;
    // SAFETY: the type's instances are `ValueOwner`s, which start as zeros. The box is freed with the instance.
    let owner = unsafe {
        let owner =
            Bound::from_owned_ptr_or_err(py, ffi::PyType_GenericAlloc(owner_type.as_ptr().cast(), 0))?;
        let fields = &mut *owner.as_ptr().cast::<ValueOwner>();
        fields.bytes = Box::into_raw(Box::new(bytes));
        let whole: &mut [u8] = &mut *fields.bytes;
        (fields.start, fields.length) = (whole.as_mut_ptr(), whole.len());
        owner
    };
    Ok(PyMemoryView::from(&owner)?.into_any())
}

fn new_owner_type(py: Python<'_>) -> PyResult<Py<PyAny>> {
    unsafe extern "C" fn get_buffer(owner: *mut PyObject, view: *mut RawBuffer, flags: c_int) -> c_int {
        // SAFETY: Python passes an instance of this type. The view keeps a reference to it, and so its bytes alive.
        unsafe {
            let ValueOwner { start, length, .. } = *owner.cast::<ValueOwner>();
            PyBuffer_FillInfo(view, owner, start.cast(), length as isize, 0, flags)
        }
    }

    unsafe extern "C" fn free(owner: *mut PyObject) {
        // SAFETY: Python passes an instance of this type once nothing refers to it. An instance of a heap type has a
        // reference to that type.
        unsafe {
            let (bytes, owner_type) = ((*owner.cast::<ValueOwner>()).bytes, ffi::Py_TYPE(owner));
            if !bytes.is_null() {
                drop(Box::from_raw(bytes));
            }
            ffi::PyObject_Free(owner.cast());
            ffi::Py_DECREF(owner_type.cast());
        }
    }

    let mut slots = [
        ffi::PyType_Slot { slot: GET_BUFFER_SLOT, pfunc: get_buffer as *mut c_void },
        ffi::PyType_Slot { slot: ffi::Py_tp_dealloc, pfunc: free as *mut c_void },
        ffi::PyType_Slot::default(),
    ];
    let mut spec = ffi::PyType_Spec {
        name: c"kaon._native.ValueBuffer".as_ptr(),
        basicsize: size_of::<ValueOwner>() as c_int,
        itemsize: 0,
        flags: ffi::Py_TPFLAGS_DEFAULT as _,
        slots: slots.as_mut_ptr(),
    };
    // SAFETY: the spec is complete, its slots end with a zero, and its name is static.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyType_FromSpec(&raw mut spec)).map(Bound::unbind) }
}
