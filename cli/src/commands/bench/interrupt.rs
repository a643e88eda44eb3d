//! Ctrl-C exits at once. That cancels the jobs, and there is no partial result worth printing.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use signal_hook::low_level;

use crate::failure::status;

static TEMPORARY: OnceLock<Vec<CString>> = OnceLock::new();

#[allow(unsafe_code)]
pub fn install() -> io::Result<()> {
    let on_interrupt = || {
        for path in TEMPORARY.get().into_iter().flatten() {
            let _ = rustix::fs::unlink(path.as_c_str()).or_else(|_| rustix::fs::rmdir(path.as_c_str()));
        }
        low_level::exit(status::INTERRUPTED.into());
    };
    // SAFETY: the handler takes no lock and allocates nothing, and its system calls are async-signal-safe.
    unsafe { low_level::register(libc::SIGINT, on_interrupt) }.map(drop)
}

/// Has Ctrl-C first remove these files and empty folders, in order. Only the first call counts.
pub fn also_remove<'a>(paths: impl IntoIterator<Item = &'a Path>) {
    let paths = paths.into_iter().filter_map(|path| CString::new(path.as_os_str().as_bytes()).ok());
    let _ = TEMPORARY.set(paths.collect());
}
