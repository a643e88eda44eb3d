//! Which of the newer system calls this process may make. An old kernel and a seccomp filter look alike.

#![allow(unsafe_code)]

use std::io;

use libc::c_long;
use rustix::thread::CapabilitySet;

use super::syscalls::syscall;

/// Each with the Linux that brought it.
const CONTAINER_CALLS: [(&str, c_long, &str); 5] = [
    ("open_tree", libc::SYS_open_tree, "5.2"),
    ("move_mount", libc::SYS_move_mount, "5.2"),
    ("pidfd_open", libc::SYS_pidfd_open, "5.3"),
    ("openat2", libc::SYS_openat2, "5.6"),
    ("mount_setattr", libc::SYS_mount_setattr, "5.12"),
];

/// Why a process can't run containers.
#[derive(Debug, thiserror::Error)]
pub enum NoContainers {
    /// It lacks `CAP_SYS_ADMIN`.
    #[error("that takes root")]
    Unprivileged,
    /// A system call is missing or forbidden.
    #[error("{call} fails: {cause}; it needs Linux {since}, and a seccomp profile that allows it")]
    Hidden {
        /// The system call.
        call: &'static str,
        /// The version of Linux that added it.
        since: &'static str,
        /// Its error.
        cause: io::Error,
    },
}

/// A filter that leaves no program a way to start a thread or a process.
#[derive(Debug, thiserror::Error)]
#[error(
    "a seccomp filter answers clone3 with EPERM, so the C library can start no thread\n  \
     hint: have it answer ENOSYS, as a current Docker's does"
)]
pub struct NoThreads;

/// Whether this process can run containers.
pub fn check_containers() -> Result<(), NoContainers> {
    if !rustix::thread::capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::SYS_ADMIN)) {
        return Err(NoContainers::Unprivileged);
    }
    CONTAINER_CALLS.into_iter().try_for_each(|(call, number, since)| {
        probe(number).map_err(|cause| NoContainers::Hidden { call, since, cause })
    })
}

/// For a launcher whose agent has said that it runs none.
pub(crate) fn why_no_containers() -> String {
    let by_choice = "that takes a state directory, and an --isolation other than none";
    check_containers().err().map_or(by_choice.into(), |why| why.to_string())
}

/// glibc tries `clone3` from 2.34 on, and falls back to `clone` only on `ENOSYS`.
pub fn check_threads() -> Result<(), NoThreads> {
    let is_denied = |error: io::Error| error.raw_os_error() == Some(libc::EPERM);
    let start_one = || std::thread::Builder::new().spawn(|| {}).map(|thread| _ = thread.join());
    if probe(libc::SYS_clone3).is_err_and(is_denied) && start_one().is_err_and(is_denied) {
        return Err(NoThreads);
    }
    Ok(())
}

pub(crate) fn has_close_range() -> bool {
    probe(libc::SYS_close_range).is_ok()
}

fn probe(number: c_long) -> io::Result<()> {
    // SAFETY: each of these calls refuses unknown flags or an absurd size before it does anything.
    match -unsafe { syscall(number, [usize::MAX; 5]) } as i32 {
        errno @ (libc::ENOSYS | libc::EPERM) => Err(io::Error::from_raw_os_error(errno)),
        _ => Ok(()),
    }
}
