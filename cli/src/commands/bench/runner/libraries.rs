//! Finds the runner's own program and libraries, which a container of any image can then mount and start.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use super::{RunnerError, RunnerFiles};

#[allow(unsafe_code)]
pub fn locate() -> Result<RunnerFiles, RunnerError> {
    extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, loaded: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, whose name is a C string, and the pointer that it was given.
        unsafe {
            let name = OsStr::from_bytes(CStr::from_ptr((*object).dlpi_name).to_bytes());
            (*loaded.cast::<Vec<(u64, PathBuf)>>()).push(((*object).dlpi_addr as _, name.into()));
        }
        0
    }

    let mut loaded = Vec::<(u64, PathBuf)>::new();
    // SAFETY: the list outlives the call, and is of the type that `note` expects.
    let loader_address = unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut loaded).cast());
        libc::getauxval(libc::AT_BASE)
    };
    let program = std::env::current_exe().map_err(|error| RunnerError::Io("find the agent's kaon", error))?;
    // An upgrade may have replaced the file.
    let path = program.as_os_str().as_bytes();
    let program = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
    let mut files = RunnerFiles { program, loader: None, libraries: Vec::new() };
    // The program itself and the kernel's vDSO have no path here.
    for (address, path) in loaded.into_iter().skip(1).filter(|it| it.1.is_absolute()) {
        if address == loader_address { files.loader = Some(path) } else { files.libraries.push(path) }
    }
    Ok(files)
}
