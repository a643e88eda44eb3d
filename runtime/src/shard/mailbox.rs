//! Bounded channels of batches between threads. A shard never waits on a full one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::time::{Duration, Instant};

use rustix::net::{RecvFlags, SendFlags};

/// The most batches in one mailbox.
pub(crate) const MAX_BATCHES: usize = 256;
/// How soon a sender tries a full mailbox again.
const RETRY: Duration = Duration::from_millis(1);

/// A receiver's states. Only one that is asleep costs its sender a system call.
const ASLEEP: u8 = 0;
const WOKEN: u8 = 1;
#[cfg(feature = "shards")]
const AWAKE: u8 = 2;

/// Wakes a receiver through a socket, which every back end can wait for.
pub(crate) struct MailboxWaker {
    write_end: UnixStream,
    state: AtomicU8,
}

impl MailboxWaker {
    pub fn wake(&self) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            // It fails only when the receiver has stopped.
            let _ = rustix::net::send(&self.write_end, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        }
    }

    /// Call before looking for mail, so that later mail makes the socket readable again.
    pub fn reset(&self) {
        self.state.swap(ASLEEP, Ordering::AcqRel);
    }
}

/// For a receiver that says when it sleeps.
#[cfg(feature = "shards")]
impl MailboxWaker {
    /// Call before looking for mail.
    pub fn stay_awake(&self) {
        self.state.swap(AWAKE, Ordering::AcqRel);
    }

    pub fn is_woken(&self) -> bool {
        self.state.load(Ordering::Acquire) == WOKEN
    }

    /// Returns false if mail has come since [`Self::stay_awake`].
    pub fn try_to_sleep(&self) -> bool {
        self.state.compare_exchange(AWAKE, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
    }
}

/// The receiving end, for a shard or for a thread that also waits for a socket. It is readable once a sender has woken it.
pub struct Mailbox<M> {
    batches: Receiver<Vec<M>>,
    pub(crate) waker: Arc<MailboxWaker>,
    pub(crate) wake_socket: Arc<UnixStream>,
}

impl<M> Mailbox<M> {
    /// A mailbox and its first sender.
    pub fn new() -> io::Result<(Sender<M>, Self)> {
        let (write_end, wake_socket) = UnixStream::pair()?;
        let waker = Arc::new(MailboxWaker { write_end, state: AtomicU8::new(ASLEEP) });
        let (mut sender, batches) = Sender::to_thread();
        sender.waker = Some(waker.clone());
        Ok((sender, Self { batches, waker, wake_socket: Arc::new(wake_socket) }))
    }

    /// Call once it is readable, before taking mail.
    pub fn acknowledge(&self) {
        let _ = rustix::net::recv(&self.wake_socket, &mut [0; 8], RecvFlags::DONTWAIT);
        self.waker.reset();
    }

    /// The next batch, if one has come.
    pub fn take(&self) -> Option<Vec<M>> {
        self.batches.try_recv().ok()
    }

    /// The next batch, if one comes in time.
    pub fn take_within(&self, time: Duration) -> Option<Vec<M>> {
        self.batches.recv_timeout(time).ok()
    }
}

impl<M> AsFd for Mailbox<M> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wake_socket.as_fd()
    }
}

/// Collects mail for one receiver, and sends it as a batch.
pub struct Sender<M> {
    channel: SyncSender<Vec<M>>,
    waker: Option<Arc<MailboxWaker>>,
    batch: Vec<M>,
}

impl<M> Sender<M> {
    /// A channel to a plain thread, which blocks on the receiver.
    pub fn to_thread() -> (Self, Receiver<Vec<M>>) {
        let (channel, receiver) = mpsc::sync_channel(MAX_BATCHES);
        (Self { channel, waker: None, batch: Vec::new() }, receiver)
    }

    /// The socket through which it wakes a [`Mailbox`]. It uses no other descriptor.
    pub fn wake_socket(&self) -> Option<BorrowedFd<'_>> {
        self.waker.as_ref().map(|waker| waker.write_end.as_fd())
    }

    /// Adds to the next batch.
    pub fn push(&mut self, mail: M) {
        self.batch.push(mail);
    }

    /// Whether all that was pushed has been sent.
    pub fn is_flushed(&self) -> bool {
        self.batch.is_empty()
    }

    /// Sends the batch. If the mailbox is full, keeps it and says when to try again.
    #[must_use]
    pub fn flush(&mut self, now: Instant) -> Option<Instant> {
        if self.batch.is_empty() {
            return None;
        }
        if let Err(TrySendError::Full(batch)) = self.channel.try_send(std::mem::take(&mut self.batch)) {
            self.batch = batch;
            return Some(now + RETRY);
        }
        self.wake();
        None
    }

    /// Sends the batch, and waits for room. Not for shards. Mail for a receiver that has stopped is dropped.
    pub fn flush_blocking(&mut self) {
        if !self.batch.is_empty() {
            let batch = std::mem::take(&mut self.batch);
            self.deliver(batch);
        }
    }

    /// Sends a batch of the caller's own, and waits for room. Returns whether the receiver is still there.
    pub fn deliver(&self, batch: Vec<M>) -> bool {
        let is_sent = self.channel.send(batch).is_ok();
        if is_sent {
            self.wake();
        }
        is_sent
    }

    /// Sends one mail now, and waits for room. Not for shards.
    pub fn send_blocking(&mut self, mail: M) {
        self.push(mail);
        self.flush_blocking();
    }

    /// Wakes the receiver, with or without mail.
    pub fn wake(&self) {
        if let Some(waker) = &self.waker {
            waker.wake();
        }
    }
}

/// One that drops all mail.
impl<M> Default for Sender<M> {
    fn default() -> Self {
        Self::to_thread().0
    }
}

impl<M> Clone for Sender<M> {
    fn clone(&self) -> Self {
        Self { channel: self.channel.clone(), waker: self.waker.clone(), batch: Vec::new() }
    }
}

/// A sender for each shard of a daemon.
pub struct ShardSenders<M>(Vec<Sender<M>>);

impl<M> ShardSenders<M> {
    /// Senders to that many shards, and their mailboxes.
    pub fn new(shards: usize) -> io::Result<(Self, Vec<Mailbox<M>>)> {
        let (senders, mailboxes) = (0..shards).map(|_| Mailbox::new()).collect::<io::Result<_>>()?;
        Ok((Self(senders), mailboxes))
    }

    /// How many shards there are.
    pub fn shards(&self) -> u32 {
        self.0.len() as u32
    }

    /// The sender for a shard, counted modulo their number.
    pub fn to(&mut self, shard: u32) -> &mut Sender<M> {
        let shards = self.0.len();
        &mut self.0[shard as usize % shards]
    }

    /// Sends one mail now, ahead of any batch, and waits for room. Not for shards.
    pub fn deliver(&self, shard: u32, mail: M) {
        self.0[shard as usize % self.0.len()].deliver(vec![mail]);
    }

    /// Adds to every shard's next batch.
    pub fn broadcast(&mut self, mail: impl Fn() -> M) {
        for sender in &mut self.0 {
            sender.push(mail());
        }
    }

    /// As [`Sender::is_flushed`], for each.
    pub fn are_flushed(&self) -> bool {
        self.0.iter().all(Sender::is_flushed)
    }

    /// As [`Sender::flush`], for each.
    #[must_use]
    pub fn flush(&mut self, now: Instant) -> Option<Instant> {
        self.0.iter_mut().filter_map(|sender| sender.flush(now)).min()
    }

    /// As [`Sender::flush_blocking`], for each.
    pub fn flush_blocking(&mut self) {
        for sender in &mut self.0 {
            sender.flush_blocking();
        }
    }
}

impl<M> FromIterator<Sender<M>> for ShardSenders<M> {
    fn from_iter<I: IntoIterator<Item = Sender<M>>>(senders: I) -> Self {
        Self(senders.into_iter().collect())
    }
}

/// For no shard.
impl<M> Default for ShardSenders<M> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<M> Clone for ShardSenders<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_mailbox_keeps_mail_in_order_for_later() {
        let (mut sender, receiver) = Sender::to_thread();
        let now = Instant::now();
        for mail in 0..MAX_BATCHES + 2 {
            sender.push(mail);
            assert_eq!(sender.flush(now).is_some(), mail >= MAX_BATCHES);
        }
        let mut received: Vec<_> = receiver.try_iter().flatten().collect();
        assert_eq!(sender.flush(now), None);
        received.extend(receiver.try_iter().flatten());
        assert_eq!(received, Vec::from_iter(0..MAX_BATCHES + 2));
    }
}
