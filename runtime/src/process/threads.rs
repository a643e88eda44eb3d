//! Starts threads.

use std::io;
use std::thread::{self, JoinHandle};

use super::cores::CpuList;

/// Starts a thread, on one cpu if one is given. Otherwise it inherits the caller's cpus.
pub fn spawn_pinned(
    name: String,
    cpu: Option<usize>,
    body: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name).spawn(move || {
        if let Some(Err(error)) = cpu.map(|cpu| CpuList(vec![cpu]).confine()) {
            tracing::warn!(cpu, %error, "a thread runs unpinned");
        }
        body();
    })
}
