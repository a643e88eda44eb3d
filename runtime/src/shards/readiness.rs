//! Wakers that record *which* socket woke the shard, so that a turn's cost follows the ready sockets alone.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::ConnId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Ready {
    Readable(ConnId),
    Writable(ConnId),
    Doorbell,
    Timer,
}

#[derive(Default)]
struct ReadyList {
    events: Vec<Ready>,
    shard: Option<Waker>,
}

thread_local! {
    // The back end wakes a socket's waker only on the thread that polled it.
    static READY: RefCell<ReadyList> = RefCell::default();
}

impl Wake for Ready {
    fn wake(self: Arc<Self>) {
        let shard = READY.with_borrow_mut(|list| {
            list.events.push(*self);
            list.shard.take()
        });
        if let Some(shard) = shard {
            shard.wake();
        }
    }
}

impl Ready {
    pub fn waker(self) -> Waker {
        Arc::new(self).into()
    }
}

/// Moves what has become ready into `events`, and has `shard` woken by whatever comes next.
pub(super) fn collect(events: &mut Vec<Ready>, shard: Option<&Waker>) {
    READY.with_borrow_mut(|list| {
        events.append(&mut list.events);
        list.shard = shard.cloned();
    });
}
