//! Keeps an agent's signals for its first thread, and holds them back during a reload.
//!
//! An exec ends every handler, but keeps the signals that are blocked and pending. So one that comes during a reload
//! neither kills the agent nor is lost, as long as no other thread takes it.

#![allow(unsafe_code)]

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};

/// Blocks them in the calling thread, and so in every thread that it starts from now on.
pub fn block() {
    change(libc::SIG_BLOCK);
}

/// Lets the calling thread take them again.
pub fn unblock() {
    change(libc::SIG_UNBLOCK);
}

fn change(how: i32) {
    let mut set = std::mem::MaybeUninit::uninit();
    // SAFETY: the set is a local, which the first call initializes.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for signal in [SIGHUP, SIGINT, SIGTERM, SIGUSR1] {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(how, set.as_ptr(), std::ptr::null_mut());
    }
}
