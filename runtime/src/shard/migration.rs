//! The thread on epoll to which a shard moves, once it has more sockets than suit io_uring. It has the shard's name,
//! and inherits its cpu.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, SyncSender};

use super::backend::ShardExecutor;
use crate::process::threads::spawn_pinned;

/// `T` is what it takes over.
pub(super) struct MigrationTarget<T> {
    is_ready: Arc<AtomicBool>,
    sender: SyncSender<T>,
}

impl<T: Send + 'static> MigrationTarget<T> {
    /// If the thread can't start, it is never ready, and the shard stays where it is.
    pub fn start(run: fn(T) -> Pin<Box<dyn Future<Output = ()>>>) -> Self {
        let (is_ready, (sender, receiver)) = (Arc::new(AtomicBool::new(false)), mpsc::sync_channel(1));
        let warn = |error: &dyn std::error::Error| tracing::warn!("a shard can't move to epoll: {error}");
        let (name, ready) = (std::thread::current().name().unwrap_or_default().to_owned(), is_ready.clone());
        let serve = move || {
            let Ok(executor) = ShardExecutor::epoll().inspect_err(|error| warn(error)) else { return };
            ready.store(true, Ordering::Release);
            if let Ok(parts) = receiver.recv() {
                executor.run(async move { run(parts).await });
            }
        };
        if let Err(error) = spawn_pinned(name, None, serve) {
            warn(&error);
        }
        Self { is_ready, sender }
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Acquire)
    }

    /// It must be ready.
    pub fn hand_over(self, parts: T) {
        self.sender.try_send(parts).expect("one that is ready waits for just this");
    }
}
