//! The buffers that a shard lends to whichever connections are busy. A connection that kept its own would hold its largest
//! message for good, and find it cold at every heartbeat.

use std::collections::VecDeque;

use kaon_schema::Inbox;

/// Beyond either, the buffers that have been unused for longest are freed. Each would in time serve a burst, and keep
/// that size.
const MAX_KEPT: usize = 32;
const MAX_KEPT_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct BufferPool {
    /// Connections are read one at a time.
    inbox: Inbox,
    buffers: VecDeque<Vec<u8>>,
    /// The sum of their capacities.
    bytes: usize,
}

impl BufferPool {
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
            *to = self.buffers.pop_back().unwrap_or_default();
            self.bytes -= to.capacity();
        }
    }

    /// A buffer that still has bytes to send stays where it is.
    pub fn take_back(&mut self, from: &mut Vec<u8>) {
        if from.is_empty() && from.capacity() > 0 {
            self.bytes += from.capacity();
            self.buffers.push_back(std::mem::take(from));
            while self.buffers.len() > MAX_KEPT || self.bytes > MAX_KEPT_BYTES {
                self.bytes -= self.buffers.pop_front().map_or(0, |oldest| oldest.capacity());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bursts_leave_a_bounded_number_of_bytes_behind() {
        for (size, kept) in [(100, MAX_KEPT), (MAX_KEPT_BYTES / 4, 4), (MAX_KEPT_BYTES + 1, 0)] {
            let mut buffer_pool = BufferPool::default();
            for _ in 0..2 {
                (0..99).for_each(|_| buffer_pool.take_back(&mut Vec::with_capacity(size)));
                let mut lent = vec![Vec::new(); 99];
                lent.iter_mut().for_each(|buffer| buffer_pool.lend(buffer));
                assert_eq!(lent.iter().filter(|buffer| buffer.capacity() > 0).count(), kept);
            }
        }
    }

    #[test]
    fn a_connection_keeps_only_what_is_unfinished() {
        let (mut buffer_pool, mut outbox, mut inbox) =
            (BufferPool::default(), vec![1; 100], Inbox::default());
        buffer_pool.take_back(&mut outbox);
        assert_eq!(outbox.len(), 100);
        outbox.clear();
        buffer_pool.take_back(&mut outbox);
        assert_eq!(outbox.capacity(), 0);
        buffer_pool.lend(&mut outbox);
        assert!(outbox.is_empty() && outbox.capacity() >= 100);

        inbox.extend(b"part");
        let mut inbox = buffer_pool.take_back_inbox(inbox);
        buffer_pool.lend_inbox(&mut inbox);
        assert_eq!(inbox.waiting(), b"part");
        inbox.consume(4);
        let mut other = buffer_pool.take_back_inbox(inbox);
        buffer_pool.lend_inbox(&mut other);
        other.extend(b"new");
        assert_eq!(other.waiting(), b"new");
    }
}
