//! Wakers that record *which* socket woke the shard, so that a turn's cost follows the ready sockets alone.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Wake, Waker};

use super::network::ConnId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReadyEvent {
    Readable(ConnId),
    Writable(ConnId),
    Mailbox,
}

/// Handles a readable socket at once, before the shard has been woken.
pub(super) type EarlyTurn = Rc<dyn Fn(ConnId)>;

#[derive(Default)]
struct ReadyList {
    events: Vec<ReadyEvent>,
    shard: Option<Waker>,
    early_turn: Option<EarlyTurn>,
}

thread_local! {
    // The back end wakes a socket's waker only on the thread that polled it.
    static READY: RefCell<ReadyList> = RefCell::default();
}

impl Wake for ReadyEvent {
    fn wake(self: Arc<Self>) {
        let (shard, early_turn) = READY.with_borrow_mut(|list| {
            list.events.push(*self);
            (list.shard.take(), list.early_turn.take())
        });
        if let (Some(early_turn), Self::Readable(conn)) = (early_turn, *self) {
            early_turn(conn);
        }
        if let Some(shard) = shard {
            shard.wake();
        }
    }
}

impl ReadyEvent {
    pub fn waker(self) -> Waker {
        Arc::new(self).into()
    }
}

/// Moves what has become ready into `events`, and has `shard` woken by whatever comes next.
pub(super) fn collect(events: &mut Vec<ReadyEvent>, shard: &Waker) {
    READY.with_borrow_mut(|list| {
        events.append(&mut list.events);
        list.shard = Some(shard.clone());
        list.early_turn = None;
    });
}

/// Has `turn` called if the next thing to become ready is a readable socket.
pub(super) fn offer(turn: EarlyTurn) {
    READY.with_borrow_mut(|list| list.early_turn = Some(turn));
}
