//! The shard's event loop. One turn reads the clock once, handles all that is ready, and writes once to each peer.

use std::io;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use kaon_schema::Message;

use super::backend::choice::BackendError;
use super::backend::{self, Event, NoBackend};
use super::connections::{PausedNetwork, SocketNetwork, Source};
use super::mailbox::{MAX_BATCHES, Mailbox};
use super::network::{ConnId, Network, Shard};
use crate::metrics::ShardLoad;
use crate::process::busy_poll::BusyPoll;
use crate::process::cores::Pinning;
use crate::process::threads::spawn_pinned;

/// A turn that takes longer than this is logged.
const STALL_THRESHOLD: Duration = Duration::from_millis(250);

/// How long a shard that is to pause goes on for TLS handshakes, which can't be saved.
const HANDSHAKE_WAIT: Duration = Duration::from_secs(1);

/// A daemon's thread can't start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The system refused the thread.
    #[error("can't start a thread: {0}")]
    Thread(#[from] io::Error),
    /// It has no back end.
    #[error(transparent)]
    Backend(#[from] BackendError),
}

/// A shard without a thread. What it sends waits until it is [resumed](ShardThread::resume).
#[allow(missing_docs)]
pub struct PausedShard<S: Shard> {
    pub shard: S,
    pub network: PausedNetwork,
    pub mailbox: Mailbox<S::Mail>,
}

impl<S: Shard> PausedShard<S> {
    /// Takes a turn with only its mail, as if the time were `now`, and leaves its network ready to be saved. Returns
    /// whether the shard was told of anything.
    pub fn take_mail(&mut self, now: Instant) -> bool {
        let io = SocketNetwork::new(Box::new(NoBackend), self.mailbox.wake_socket.clone());
        let mut io = io.expect("without a back end, nothing can fail");
        io.resume(std::mem::take(&mut self.network));
        io.now = now;
        let mut has_heard = false;
        for mail in std::iter::from_fn(|| self.mailbox.take()).take(MAX_BATCHES).flatten() {
            has_heard = true;
            self.shard.on_mail(mail, &mut io);
        }
        io.make_savable();
        loop {
            for closed in std::mem::take(&mut io.closed) {
                has_heard = true;
                self.shard.on_closed(closed.conn, &closed.peer, closed.cause, &mut io);
            }
            self.shard.end_turn(&mut io);
            if io.closed.is_empty() {
                self.network = io.into_paused();
                return has_heard;
            }
        }
    }
}

/// A shard that is starting. Its thread lasts as long as the process, unless the shard [wants a pause](Shard::wants_pause).
pub struct ShardThread(mpsc::Receiver<Result<(), StartError>>);

impl ShardThread {
    /// Starts a shard. Mail can be sent to it at once.
    pub fn spawn<S: Shard + Send>(
        name: String,
        pinning: Pinning,
        mailbox: Mailbox<S::Mail>,
        shard: S,
    ) -> Result<Self, StartError> {
        Self::resume(name, pinning, PausedShard { shard, network: PausedNetwork::default(), mailbox }, drop)
    }

    /// The same, for a shard that may have connections already. `on_paused` gets it back.
    pub fn resume<S: Shard + Send>(
        name: String,
        pinning: Pinning,
        shard: PausedShard<S>,
        on_paused: impl FnOnce(PausedShard<S>) + Send + 'static,
    ) -> Result<Self, StartError> {
        let (report, started) = mpsc::sync_channel(1);
        spawn_pinned(name, pinning.cpu(), move || match EventLoop::new(shard, pinning) {
            Err(error) => drop(report.send(Err(error))),
            Ok(event_loop) => {
                drop(report.send(Ok(())));
                on_paused(event_loop.run())
            }
        })?;
        Ok(Self(started))
    }

    /// Waits until it runs.
    pub fn started(&self) -> Result<(), StartError> {
        self.0.recv().map_err(|_| io::Error::other("the thread ended"))?
    }
}

struct EventLoop<S: Shard> {
    shard: S,
    io: SocketNetwork,
    mailbox: Mailbox<S::Mail>,
    busy_poll: BusyPoll,
    load: ShardLoad,
    events: Vec<Event>,
    /// What the turn last handled, for the stall detector.
    last_work: &'static str,
}

impl<S: Shard> EventLoop<S> {
    fn new(
        PausedShard { shard, network, mailbox }: PausedShard<S>,
        pinning: Pinning,
    ) -> Result<Self, StartError> {
        let mut io = SocketNetwork::new(backend::open()?, mailbox.wake_socket.clone())?;
        io.resume(network);
        Ok(Self {
            shard,
            io,
            mailbox,
            busy_poll: BusyPoll::new(pinning.owns_core()),
            load: ShardLoad::of(thread::current().name().unwrap_or_default()),
            events: Vec::new(),
            last_work: "",
        })
    }

    fn run(mut self) -> PausedShard<S> {
        let mut pause_due = None;
        loop {
            let mut deadline = self.turn();
            if self.shard.wants_pause() {
                let due = *pause_due.get_or_insert(self.io.now + HANDSHAKE_WAIT);
                if due <= self.io.now || !self.io.has_handshakes() {
                    return self.pause();
                }
                deadline = deadline.into_iter().chain([due]).min();
            }
            self.wait(deadline);
        }
    }

    fn pause(mut self) -> PausedShard<S> {
        // A turn may adopt a connection, and so start to receive again.
        while self.io.is_receiving() {
            self.io.stop_receiving(&mut self.events);
            self.turn();
        }
        PausedShard { shard: self.shard, network: self.io.into_paused(), mailbox: self.mailbox }
    }

    /// Sends what the turn has queued, and returns when there is an event or mail, or at the deadline.
    fn wait(&mut self, deadline: Option<Instant>) {
        while self.busy_poll.is_polling() {
            self.io.exchange(Some(Duration::ZERO), &mut self.events);
            let now = Instant::now();
            if !self.events.is_empty()
                || self.mailbox.waker.is_woken()
                || deadline.is_some_and(|it| it <= now)
            {
                return;
            }
            self.busy_poll.on_idle(now);
        }
        let timeout = match self.mailbox.waker.try_to_sleep() {
            true => deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
            false => Some(Duration::ZERO),
        };
        self.io.exchange(timeout, &mut self.events);
    }

    /// Returns when the next turn is due.
    fn turn(&mut self) -> Option<Instant> {
        self.mailbox.waker.stay_awake();
        self.io.now = Instant::now();
        let has_mail_left = self.take_mail();
        for conn in std::mem::take(&mut self.io.unread) {
            self.read(conn, Source::Inbox);
        }
        let mut events = std::mem::take(&mut self.events);
        for event in events.drain(..) {
            match event {
                Event::Received(conn, buffer) => self.read(conn, Source::Buffer(buffer)),
                Event::Readable(conn) => self.read(conn, Source::Socket),
                Event::Writable(conn) => self.io.on_writable(conn),
                Event::ReceiveFailed(conn, error) | Event::ShortSend(conn, Err(error)) => {
                    self.io.on_failed(conn, error);
                }
                Event::ShortSend(_, Ok(_)) => {}
            }
        }
        self.events = events;
        let deadline = self.finish_turn();
        if has_mail_left || !self.io.unread.is_empty() { Some(self.io.now) } else { deadline }
    }

    /// Returns whether more may be waiting.
    fn take_mail(&mut self) -> bool {
        for _ in 0..MAX_BATCHES {
            let Some(batch) = self.mailbox.take() else { return false };
            self.last_work = "mail";
            self.busy_poll.on_work(self.io.now);
            for mail in batch {
                self.shard.on_mail(mail, &mut self.io);
            }
        }
        true
    }

    fn read(&mut self, conn: ConnId, source: Source) {
        let Some((mut inbox, socket_state)) = self.io.read(conn, source) else { return };
        let mut handle_frames = || {
            while self.io.is_http(conn) {
                let admit = |head: &_| self.shard.admit(conn, head);
                let Some(request) = self.io.next_request(conn, &mut inbox, admit)? else { return Ok(()) };
                self.last_work = "an HTTP request";
                self.busy_poll.on_work(self.io.now);
                self.shard.on_request(conn, request, &mut self.io);
            }
            while let Some(limit) = self.io.frame_limit(conn)
                && let Some(frame) = inbox.next_frame(limit)?
            {
                let message = kaon_schema::decode(frame)?;
                self.last_work = message.name();
                // The heartbeats of a large cluster would keep an idle shard awake.
                if !matches!(message, Message::Heartbeat(_)) {
                    self.busy_poll.on_work(self.io.now);
                }
                match message {
                    Message::Refused(refused) => return Err(refused.into()),
                    message => self.shard.on_message(conn, message, frame, &mut self.io)?,
                }
            }
            Ok(())
        };
        match handle_frames().and(socket_state) {
            Ok(()) => self.io.restore(conn, inbox),
            Err(cause) => self.io.close(conn, cause),
        }
    }

    fn finish_turn(&mut self) -> Option<Instant> {
        let greeting_due = self.io.expire_unauthenticated();
        self.io.expire_silent();
        loop {
            for closed in std::mem::take(&mut self.io.closed) {
                self.shard.on_closed(closed.conn, &closed.peer, closed.cause, &mut self.io);
            }
            let shard_due = self.shard.end_turn(&mut self.io);
            self.io.prepare_sends();
            if self.io.closed.is_empty() {
                let (took, last) = (self.io.now.elapsed(), self.last_work);
                self.load.on_turn(took, took > STALL_THRESHOLD);
                if took > STALL_THRESHOLD {
                    tracing::warn!(?took, last, shard = thread::current().name(), "a turn held its core");
                }
                return [shard_due, greeting_due, self.io.next_silence_check()].into_iter().flatten().min();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use kaon_schema::message::{Heartbeat, Task, Tasks};

    use super::*;
    use crate::{Io, Link, LinkError, NewConnection};

    /// Sends every message back, and a descriptor with each heartbeat.
    struct Echo;

    impl Shard for Echo {
        type Mail = Link;

        fn on_mail(&mut self, link: Link, io: &mut Io) {
            let conn = io.adopt(NewConnection::new(link));
            io.trust(conn);
        }

        fn on_message(
            &mut self,
            conn: ConnId,
            message: Message,
            frame: &[u8],
            io: &mut Io,
        ) -> Result<(), LinkError> {
            match message {
                Message::Heartbeat(_) => {
                    io.send_with_descriptors(conn, message, vec![File::open("/dev/null")?.into()])
                }
                _ => io.forward(conn, frame),
            }
            Ok(())
        }

        fn on_closed(&mut self, _: ConnId, _: &str, _: LinkError, _: &mut Io) {}

        fn end_turn(&mut self, _: &mut Io) -> Option<Instant> {
            None
        }
    }

    #[test]
    fn a_peer_that_reads_late_gets_every_message_and_descriptor_in_order() {
        let (mut sender, mailbox) = Mailbox::new().unwrap();
        ShardThread::spawn("echo".into(), Pinning::Unpinned, mailbox, Echo).unwrap().started().unwrap();
        let (mut link, shards_end) = Link::pair("the shard", "the test").unwrap();
        sender.send_blocking(shards_end);
        link.accept_descriptors();
        let message = |index: u64| match index % 10 {
            9 => Message::from(Heartbeat::default()),
            _ => {
                let task = Task { index, attempt: 1, input: vec![index as u8; 100_000], slot: 0 };
                Tasks { tasks: vec![task], ..Tasks::default() }.into()
            }
        };
        let deadline = Some(Instant::now() + Duration::from_secs(20));
        (0..100).for_each(|index| link.send(message(index)));
        link.drain(deadline);
        for index in 0..100 {
            assert!(link.receive(deadline).unwrap() == message(index));
            assert!(index % 10 < 9 || link.take_descriptor().is_some());
        }
        assert!(link.take_descriptor().is_none());
    }
}
