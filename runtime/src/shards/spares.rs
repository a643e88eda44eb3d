//! The buffers that a shard lends to whichever connections are busy. One that kept its own would hold its largest
//! message for good, and find it cold at every heartbeat.

use kaon_schema::Inbox;

/// Beyond this many, a buffer that comes back is freed.
const MOST_KEPT: usize = 32;

#[derive(Default)]
pub(super) struct Spares {
    /// Connections are read one at a time.
    inbox: Inbox,
    buffers: Vec<Vec<u8>>,
}

impl Spares {
    pub fn lend_inbox(&mut self, to: &mut Inbox) {
        if to.waiting().is_empty() {
            std::mem::swap(to, &mut self.inbox);
        }
    }

    /// Gives what its connection keeps, which is nothing unless a frame has come in part.
    pub fn take_back_inbox(&mut self, inbox: Inbox) -> Inbox {
        if !inbox.waiting().is_empty() {
            return inbox;
        }
        self.inbox = inbox;
        Inbox::default()
    }

    pub fn lend(&mut self, to: &mut Vec<u8>) {
        if to.capacity() == 0 {
            *to = self.buffers.pop().unwrap_or_default();
        }
    }

    /// One that still has bytes to send stays where it is.
    pub fn take_back(&mut self, from: &mut Vec<u8>) {
        if from.is_empty() && from.capacity() > 0 {
            self.buffers.push(std::mem::take(from));
            self.buffers.truncate(MOST_KEPT);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_keeps_only_what_is_unfinished() {
        let (mut spares, mut outbox, mut inbox) = (Spares::default(), vec![1; 100], Inbox::default());
        spares.take_back(&mut outbox);
        assert_eq!(outbox.len(), 100);
        outbox.clear();
        spares.take_back(&mut outbox);
        assert_eq!(outbox.capacity(), 0);
        spares.lend(&mut outbox);
        assert!(outbox.is_empty() && outbox.capacity() >= 100);

        inbox.extend(b"part");
        let mut inbox = spares.take_back_inbox(inbox);
        spares.lend_inbox(&mut inbox);
        assert_eq!(inbox.waiting(), b"part");
        inbox.consume(4);
        let mut other = spares.take_back_inbox(inbox);
        spares.lend_inbox(&mut other);
        other.extend(b"new");
        assert_eq!(other.waiting(), b"new");
    }
}
