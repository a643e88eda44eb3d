//! Chooses between io_uring and epoll, and says why.

use std::io;
use std::sync::Once;

use rustix::process::Resource;

use super::uring::Uring;

/// The variable that forces a back end.
const BACKEND_VARIABLE: &str = "KAON_IO";
/// glommio, which serves HTTP, refuses to start with less. Shards keep to the same limit.
const LOCKED_BYTES: u64 = 512 << 10;

/// A thread can't get a back end.
#[derive(Debug, thiserror::Error)]
pub enum BackendError {
    /// The variable has this unknown value.
    #[error("{BACKEND_VARIABLE} can't be `{0}`\n  hint: give uring or epoll, or unset it")]
    Unknown(String),
    /// The variable forces io_uring, which doesn't work.
    #[error("{BACKEND_VARIABLE} asks for io_uring, and {0}\n  hint: unset {BACKEND_VARIABLE} to run on epoll, or {hint}", hint = .0.hint())]
    Uring(UringError),
    /// Not even epoll works.
    #[error("can't set up epoll: {0}\n  hint: raise the limit on open files, `ulimit -n`")]
    Epoll(io::Error),
}

/// Why io_uring can't be used.
#[derive(Debug, thiserror::Error)]
pub enum UringError {
    /// The kernel or a seccomp filter refuses it.
    #[error("io_uring is forbidden or absent here: {0}")]
    Refused(io::Error),
    /// The limit on locked memory is only this many bytes.
    #[error("io_uring needs {} KiB of locked memory, and the limit is {} KiB", LOCKED_BYTES >> 10, .0 >> 10)]
    LockedMemory(u64),
    /// It lacks a feature that a shard's ring needs.
    #[error("this kernel's io_uring is too old")]
    Old,
    /// Anything else.
    #[error("io_uring can't be set up: {0}")]
    Failed(io::Error),
}

impl UringError {
    /// What would make it work.
    pub fn hint(&self) -> &'static str {
        match self {
            Self::Refused(_) => "allow io_uring in the seccomp profile, and set kernel.io_uring_disabled=0",
            Self::LockedMemory(_) => "raise `ulimit -l` to 8192, or LimitMEMLOCK= to 8M",
            Self::Old => "upgrade to Linux 6.1 or later",
            Self::Failed(_) => "raise `ulimit -l` and `ulimit -n`",
        }
    }
}

impl From<io::Error> for UringError {
    fn from(error: io::Error) -> Self {
        match error.raw_os_error() {
            Some(libc::ENOSYS | libc::EPERM | libc::EACCES) => Self::Refused(error),
            Some(libc::EINVAL) => Self::Old,
            _ => Self::Failed(error),
        }
    }
}

/// Sets up a ring as a shard would, and drops it.
pub fn probe_uring() -> Result<(), UringError> {
    Uring::new()?;
    check_locked_memory()
}

fn check_locked_memory() -> Result<(), UringError> {
    match rustix::process::getrlimit(Resource::Memlock).current {
        Some(limit) if limit < LOCKED_BYTES => Err(UringError::LockedMemory(limit)),
        _ => Ok(()),
    }
}

/// Locked memory can run out at any thread, so each chooses for itself.
pub(crate) fn choose<T>(
    uring: impl FnOnce() -> Result<T, UringError>,
    epoll: impl FnOnce() -> io::Result<T>,
) -> Result<T, BackendError> {
    static LOGGED: Once = Once::new();
    let uring = || check_locked_memory().and_then(|()| uring());
    let why = match &*std::env::var_os(BACKEND_VARIABLE).unwrap_or_default().to_string_lossy() {
        "" => match uring() {
            Ok(chosen) => return Ok(chosen),
            Err(why) => why.to_string(),
        },
        "uring" => return uring().map_err(BackendError::Uring),
        "epoll" => format!("{BACKEND_VARIABLE} asks for it"),
        other => return Err(BackendError::Unknown(other.into())),
    };
    LOGGED.call_once(|| tracing::info!("running on epoll, since {why}"));
    epoll().map_err(BackendError::Epoll)
}
