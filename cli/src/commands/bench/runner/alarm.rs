//! A timer that interrupts the runner's wait for a command. Until it rings, it costs the command nothing.

#![allow(unsafe_code)]

use std::time::Duration;

/// It rings again after this long, in case the first signal came before the wait began.
const REPEAT: Duration = Duration::from_millis(20);

/// Makes the signal interrupt system calls, and do nothing else. Linux gives it to the first thread.
pub fn install() {
    extern "C" fn ring(_: libc::c_int) {}

    // SAFETY: zeroes are a valid action with no flags, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ring as extern "C" fn(libc::c_int) as libc::sighandler_t;
        libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut());
    }
}

pub fn ring_after(pause: Duration) {
    set(pause.max(Duration::from_micros(100)), REPEAT);
}

pub fn cancel() {
    set(Duration::ZERO, Duration::ZERO);
}

fn set(first: Duration, repeat: Duration) {
    let [it_value, it_interval] = [first, repeat]
        .map(|it| libc::timeval { tv_sec: it.as_secs() as _, tv_usec: it.subsec_micros() as _ });
    let timer = libc::itimerval { it_interval, it_value };
    // SAFETY: the kernel only reads the timer, which outlives the call.
    unsafe { libc::syscall(libc::SYS_setitimer, libc::ITIMER_REAL, &raw const timer, 0usize) };
}
