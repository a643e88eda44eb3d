//! Starts real clusters on free ports, for tests and benchmarks, and clears them away even after a panic.
//! Whatever goes wrong here is a panic.

mod cluster;
mod etcd;
mod fleet;
pub mod images;
mod light_agent;
pub mod mesos;
mod process;
mod scraper;
mod seccomp;
mod user;

use std::io::Write;
use std::time::{Duration, Instant};

pub use crate::cluster::Cluster;
pub use crate::etcd::Etcd;
pub use crate::fleet::Fleet;
pub use crate::process::{Process, children_of, status_bytes};
pub use crate::scraper::Scraper;
pub use crate::seccomp::forbid;
pub use crate::user::TestUser;

/// How long anything is waited for. It is far beyond what a loaded machine needs.
pub const WAIT_LIMIT: Duration = Duration::from_secs(60);

/// Waits until `check` gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + WAIT_LIMIT;
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Waits until `check` holds.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// Says that a test is skipped for lack of `what`. In CI it fails instead.
pub fn skip(what: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {what}, and CI skips nothing");
    // Unlike eprintln, this gets past the test runner's capture.
    let _ =
        writeln!(std::io::stderr(), "SKIPPED, needs {what}: {}", std::thread::current().name().unwrap_or(""));
}
