//! The system calls that no safe wrapper offers in the form that the launcher needs.

#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::CStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use libc::c_long;
use rustix::process::Pid;

/// The size of the kernel's signal set.
pub(crate) const SIGSET_BYTES: usize = 8;

/// A system call that leaves `errno` alone, and returns the negated error. Arguments that are left out are 0.
///
/// # Safety
/// The arguments must be right for the call.
#[inline(always)]
pub(crate) unsafe fn syscall<const N: usize>(number: c_long, args: [usize; N]) -> isize {
    let arg = |at: usize| args.get(at).copied().unwrap_or(0);
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: this is the kernel's calling convention, and the caller answers for the call.
    unsafe {
        asm!(
            "syscall", inlateout("rax") number as isize => result,
            in("rdi") arg(0), in("rsi") arg(1), in("rdx") arg(2), in("r10") arg(3), in("r8") arg(4),
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!(
            "svc 0", in("x8") number, inlateout("x0") arg(0) => result,
            in("x1") arg(1), in("x2") arg(2), in("x3") arg(3), in("x4") arg(4), options(nostack),
        );
    }
    result
}

/// The memory that a child runs on until it execs. It calls nothing but the kernel, and no signal handler is installed
/// that could run on it.
#[repr(align(16))]
pub(crate) struct Stack(#[allow(dead_code)] [u8; 16 << 10]);

/// Makes a process that shares this one's memory, and exits with what `entry` returns. With a `cgroup`, which is a
/// directory of version 2, it is born in that. Returns its id, or the negated error. Only a seccomp filter reads `pass`.
///
/// # Safety
/// The stack and `argument` must outlast its use of them. `entry` must not allocate, panic or use thread-local storage.
pub(crate) unsafe fn clone<T>(
    flags: i32,
    cgroup: Option<usize>,
    pass: u64,
    stack: *mut Stack,
    entry: extern "C" fn(&T) -> i32,
    argument: *const T,
) -> isize {
    const INTO_CGROUP: usize = 1 << 33;
    let (flags, signal) = ((flags | libc::CLONE_VM) as usize, libc::SIGCHLD as usize);
    // As `struct clone_args`.
    let clone_args = [
        flags | INTO_CGROUP,
        0,
        0,
        0,
        signal,
        stack as usize,
        size_of::<Stack>(),
        0,
        0,
        0,
        cgroup.unwrap_or(0),
    ];
    let (number, first, second) = match cgroup {
        Some(_) => (libc::SYS_clone3, clone_args.as_ptr() as usize, size_of_val(&clone_args)),
        None => (libc::SYS_clone, flags | signal, stack.wrapping_add(1) as usize),
    };
    let result: isize;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the child starts on its own stack, and never leaves this block.
    unsafe {
        asm!(
            "syscall", "test rax, rax", "jnz 2f",
            "mov rdi, r12", "call r13", "mov edi, eax", "mov eax, {exit}", "syscall",
            "2:", exit = const libc::SYS_exit, inlateout("rax") number as isize => result,
            in("rdi") first, in("rsi") second, in("rdx") pass, in("r12") argument, in("r13") entry,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        asm!(
            "svc 0", "cbnz x0, 2f",
            "mov x0, x9", "blr x10", "mov x8, {exit}", "svc 0",
            "2:", exit = const libc::SYS_exit, in("x8") number, inlateout("x0") first => result,
            in("x1") second, in("x2") pass, in("x9") argument, in("x10") entry, options(nostack),
        );
    }
    result
}

/// Gives every signal its default action, so that tasks inherit none that is ignored. Call before any thread
/// starts: it also resets the two that the C library keeps for threads, which its own `sigaction` refuses to.
pub(crate) fn reset_signals() {
    let default_action = [0usize; 4];
    for signal in 1..=64 {
        // SAFETY: an all-zero `struct sigaction` is the default action. KILL and STOP refuse, harmlessly.
        unsafe {
            syscall(libc::SYS_rt_sigaction, [signal, default_action.as_ptr() as usize, 0, SIGSET_BYTES])
        };
    }
}

/// A signal set of the kernel's.
pub(crate) const fn signal_set(mut signals: &[i32]) -> u64 {
    let mut set = 0;
    while let [first, rest @ ..] = signals {
        set |= 1 << (*first - 1);
        signals = rest;
    }
    set
}

/// Blocks exactly these signals in this thread, and in those that it starts.
pub(crate) fn block_signals(set: u64) {
    let args = [libc::SIG_SETMASK as usize, &raw const set as usize, 0, SIGSET_BYTES];
    // SAFETY: the set outlives the call.
    unsafe { syscall(libc::SYS_rt_sigprocmask, args) };
}

/// A descriptor that reads these signals, which must be blocked.
pub(crate) fn signal_fd(set: u64) -> io::Result<OwnedFd> {
    let flags = (libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) as usize;
    // SAFETY: the set outlives the call.
    match unsafe { syscall(libc::SYS_signalfd4, [usize::MAX, &raw const set as usize, SIGSET_BYTES, flags]) }
    {
        // SAFETY: the descriptor is new, and nothing else owns it.
        fd @ 0.. => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
        error => Err(io::Error::from_raw_os_error(-error as i32)),
    }
}

/// Gives this thread a descriptor table of its own, with the standard three alone in it. Whatever else the agent
/// inherited would leak into tasks, and a shared table stalls for milliseconds whenever it grows. Without
/// `close_range` the table stays shared.
///
/// # Safety
/// No thread may use a descriptor but the standard three that was opened before the call.
pub(crate) unsafe fn keep_standard_descriptors() -> io::Result<()> {
    // SAFETY: the caller has no use for what this closes.
    match unsafe { close_from(3, libc::CLOSE_RANGE_UNSHARE) } {
        0 => Ok(()),
        error => Err(io::Error::from_raw_os_error(-error as i32)),
    }
}

/// Gives this thread a descriptor table of its own, with the standard three and `kept` in it. If the kernel refuses, the
/// table stays shared.
///
/// # Safety
/// This thread may use no other descriptor that was opened before the call.
pub(crate) unsafe fn keep_only_descriptor(kept: impl std::os::fd::AsRawFd) {
    let (kept, unshare) = (kept.as_raw_fd() as usize, libc::CLOSE_RANGE_UNSHARE as usize);
    // SAFETY: the caller has no use for what these close, and no other thread has the table by then.
    unsafe {
        if syscall(libc::SYS_close_range, [kept + 1, u32::MAX as usize, unshare]) != 0 {
            if syscall(libc::SYS_unshare, [libc::CLONE_FILES as usize]) != 0 {
                return;
            }
            close_listed(kept + 1);
        }
        for descriptor in 3..kept {
            syscall(libc::SYS_close, [descriptor]);
        }
    }
}

/// Closes every descriptor from `first` on. Returns 0, or the negated error. A child may call it.
///
/// # Safety
/// Nothing may use them afterwards.
pub(crate) unsafe fn close_from(first: usize, flags: u32) -> isize {
    // SAFETY: the caller has no use for what these close.
    unsafe {
        match syscall(libc::SYS_close_range, [first, u32::MAX as usize, flags as usize]) {
            0 => 0,
            _ => close_listed(first),
        }
    }
}

/// The same without `close_range`. The limit on open files may be a billion, so only those in `/proc` are closed.
unsafe fn close_listed(first: usize) -> isize {
    // As `struct linux_dirent64`.
    const LENGTH_AT: usize = 16;
    const NAME_AT: usize = 19;
    let (path, flags) = (c"/proc/thread-self/fd".as_ptr() as usize, libc::O_DIRECTORY | libc::O_CLOEXEC);
    // SAFETY: the path is a C string.
    let opened = unsafe { syscall(libc::SYS_openat, [libc::AT_FDCWD as usize, path, flags as usize]) };
    let Ok(dir) = usize::try_from(opened) else { return opened };
    let mut page = [0u8; 1024];
    loop {
        // SAFETY: the page has this length.
        let count = unsafe { syscall(libc::SYS_getdents64, [dir, page.as_mut_ptr() as usize, page.len()]) };
        if count <= 0 {
            // SAFETY: it was opened above.
            unsafe { syscall(libc::SYS_close, [dir]) };
            return count;
        }
        let mut entries = page.get(..count as usize).unwrap_or_default();
        while let Some(&[low, high]) = entries.get(LENGTH_AT..LENGTH_AT + 2)
            && let Some((entry, rest)) = entries.split_at_checked(u16::from_ne_bytes([low, high]).into())
        {
            let name = entry.get(NAME_AT..).and_then(|name| CStr::from_bytes_until_nul(name).ok());
            let fd = name.and_then(|name| name.to_str().ok()?.parse::<usize>().ok());
            if let Some(fd) = fd.filter(|&fd| fd >= first && fd != dir) {
                // SAFETY: the caller has no use for it.
                unsafe { syscall(libc::SYS_close, [fd]) };
            }
            entries = rest;
        }
    }
}

/// How a child ended, and what it and the children that it waited for had used.
#[derive(Clone, Copy)]
pub(crate) struct Exit {
    pub status: ExitStatus,
    pub cpu_us: u64,
    pub max_rss_bytes: u64,
}

/// Reaps one child that has ended, if any has.
pub(crate) fn reap() -> Option<(Pid, Exit)> {
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to locals of the right types.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage) };
    let micros = |time: libc::timeval| time.tv_sec as u64 * 1_000_000 + time.tv_usec as u64;
    let exit = Exit {
        status: ExitStatus::from_raw(status),
        cpu_us: micros(usage.ru_utime) + micros(usage.ru_stime),
        max_rss_bytes: usage.ru_maxrss as u64 * 1024,
    };
    Some((Pid::from_raw(pid.max(0))?, exit))
}
