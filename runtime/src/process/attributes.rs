//! Reads what a child of this thread would inherit: its umask, limits, priorities and ignored signals.

#![allow(unsafe_code)]

use std::io::Read;

use kaon_schema::ProcessAttributes;

/// Makes `ioprio_get` and `ioprio_set` mean one thread.
pub const IOPRIO_WHO_PROCESS: i32 = 1;

/// The calling thread's attributes.
pub fn current() -> ProcessAttributes {
    let mut limits = Vec::with_capacity(2 * ProcessAttributes::RESOURCES);
    for resource in 0..ProcessAttributes::RESOURCES {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
        // SAFETY: the pointer is to a local of the right type.
        unsafe { libc::getrlimit(resource as _, &raw mut limit) };
        limits.extend([limit.rlim_cur, limit.rlim_max]);
    }
    // The `umask` call reads the mask only by changing it, under other threads that may be making files.
    let mut status = [0; 4096];
    let length = std::fs::File::open("/proc/self/status").and_then(|mut file| file.read(&mut status));
    let status = String::from_utf8_lossy(&status[..length.unwrap_or(0)]);
    let field = |name: &str, radix: u32| {
        let value = status.lines().find_map(|line| line.strip_prefix(name))?;
        u64::from_str_radix(value.trim(), radix).ok()
    };
    // SAFETY: neither takes a pointer.
    let (io_priority, scheduling_policy) =
        unsafe { (libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, 0), libc::sched_getscheduler(0)) };
    ProcessAttributes {
        umask: field("Umask:", 8).map(|umask| umask as u32),
        limits,
        nice: rustix::process::getpriority_process(None).unwrap_or(0),
        io_priority: io_priority.max(0) as i32,
        scheduling_policy,
        ignored_signals: field("SigIgn:", 16).unwrap_or(0),
    }
}
