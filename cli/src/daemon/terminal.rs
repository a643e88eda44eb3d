//! Tells the SIGHUP of a terminal that hangs up from one that asks for a reload.
//!
//! A shell passes its terminal's SIGHUP on with an ordinary `kill`, so the signal itself shows nothing. But by then the
//! terminal is gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use signal_hook::consts::SIGHUP;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Whether this process has a terminal, and was not started under `nohup`. Call it before SIGHUP gets a handler.
pub fn would_end_on_hang_up() -> bool {
    kaon_runtime::attributes::current().ignored_signals & 1 << (SIGHUP - 1) == 0 && has_terminal()
}

/// Whether a process is to end with its terminal.
pub struct TerminalWatch(Arc<AtomicBool>);

impl TerminalWatch {
    /// A terminal may also go with no SIGHUP, as after `disown`. A thread notices, so that a later SIGHUP reloads.
    pub fn start(ends_with_terminal: bool) -> std::io::Result<Self> {
        let is_attached = Arc::new(AtomicBool::new(ends_with_terminal));
        if ends_with_terminal {
            let is_attached = is_attached.clone();
            kaon_runtime::spawn_pinned("terminal".into(), None, move || {
                while has_terminal() {
                    std::thread::sleep(CHECK_INTERVAL);
                }
                // Its SIGHUP may be on its way.
                std::thread::sleep(2 * CHECK_INTERVAL);
                is_attached.store(false, Ordering::Relaxed);
                tracing::info!("its terminal is gone");
            })?;
        }
        Ok(Self(is_attached))
    }

    /// Whether it still has the terminal that it is to end with, or has only just lost that.
    pub fn is_attached(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Whether a SIGHUP that has just come is the terminal's.
    pub fn has_hung_up(&self) -> bool {
        self.is_attached() && !has_terminal()
    }
}

/// A terminal that has hung up is no process's controlling terminal any more.
fn has_terminal() -> bool {
    let opened =
        rustix::fs::open("/dev/tty", OFlags::NOCTTY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
    // A shortage of descriptors says nothing of the terminal.
    matches!(opened, Ok(_) | Err(Errno::MFILE | Errno::NFILE))
}
