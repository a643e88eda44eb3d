//! The shard's event loop. One turn reads the clock once, handles all that is ready, and writes once to each peer.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::AsyncRead;

use kaon_schema::Message;

use super::alarm::Alarm;
use super::backend::{self, BackendError, ShardExecutor, ShardStream};
use super::connections::{DetachedConnections, SocketNetwork};
use super::mailbox::{MAX_BATCHES, Mailbox, MailboxWaker};
use super::migration::MigrationTarget;
use super::network::{ConnId, Network, Shard};
use super::readiness::{self, EarlyTurn, ReadyEvent};
use crate::metrics::ShardLoad;
use crate::process::adaptive_yield::AdaptiveYield;
use crate::process::threads::spawn_pinned;

/// A turn that takes longer than this is logged.
const STALL_THRESHOLD: Duration = Duration::from_millis(250);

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

/// A shard that is starting. Its thread lasts as long as the process.
pub struct ShardThread(mpsc::Receiver<Result<(), BackendError>>);

impl ShardThread {
    /// Starts a shard. Mail can be sent to it at once.
    pub fn spawn<S: Shard + Send>(
        name: String,
        cpu: Option<usize>,
        mailbox: Mailbox<S::Mail>,
        shard: S,
    ) -> Result<Self, StartError> {
        let (report, started) = mpsc::sync_channel(1);
        let alarm = Alarm::new(mailbox.waker.clone())?;
        spawn_pinned(name, cpu, move || match ShardExecutor::new() {
            Err(error) => drop(report.send(Err(error))),
            Ok(executor) => executor.run(async move {
                drop(report.send(Ok(())));
                let Mailbox { batches, waker, wake_socket } = mailbox;
                let (wake_socket, connections) = (wake_socket.into(), DetachedConnections::default());
                EventLoop::new(ShardParts { shard, batches, waker, wake_socket, alarm, connections })
                    .run()
                    .await;
                // The HTTP connections that were open when the shard moved are served here to their end.
                std::future::pending().await
            }),
        })?;
        Ok(Self(started))
    }

    /// Waits until it runs.
    pub fn started(&self) -> Result<(), StartError> {
        Ok(self.0.recv().map_err(|_| io::Error::other("the thread ended"))??)
    }
}

/// All that a shard brings to its thread.
struct ShardParts<S: Shard> {
    shard: S,
    batches: mpsc::Receiver<Vec<S::Mail>>,
    waker: Arc<MailboxWaker>,
    wake_socket: OwnedFd,
    alarm: Alarm,
    connections: DetachedConnections,
}

struct EventLoop<S: Shard> {
    shard: S,
    io: SocketNetwork,
    batches: mpsc::Receiver<Vec<S::Mail>>,
    waker: Arc<MailboxWaker>,
    wake_socket: ShardStream,
    on_wake: Waker,
    alarm: Alarm,
    adaptive_yield: AdaptiveYield,
    load: ShardLoad,
    events: Vec<ReadyEvent>,
    /// What the turn last handled, for the stall detector.
    last_work: &'static str,
    migration_target: Option<MigrationTarget<ShardParts<S>>>,
}

impl<S: Shard + Send> EventLoop<S> {
    fn new(ShardParts { shard, batches, waker, wake_socket, alarm, connections }: ShardParts<S>) -> Self {
        Self {
            shard,
            io: SocketNetwork::new(connections),
            batches,
            waker,
            wake_socket: ShardStream::new(wake_socket),
            on_wake: ReadyEvent::Mailbox.waker(),
            alarm,
            adaptive_yield: AdaptiveYield::default(),
            load: ShardLoad::of(thread::current().name().unwrap_or_default()),
            events: vec![ReadyEvent::Mailbox],
            last_work: "",
            migration_target: None,
        }
    }

    /// Ends only if the shard moves to another thread.
    async fn run(self) {
        let event_loop = Rc::new(RefCell::new(self));
        let (for_early_turns, for_turns) = (event_loop.clone(), event_loop.clone());
        let early_turn: EarlyTurn = Rc::new(move |conn| for_early_turns.borrow_mut().turn_early(conn));
        let take_turn = move |context: &mut Context<'_>| {
            let mut event_loop = for_turns.borrow_mut();
            event_loop.turn(context.waker());
            let migration = event_loop.prepare_to_move();
            if migration.is_none() {
                readiness::offer(early_turn.clone());
            }
            migration.map_or(Poll::Pending, Poll::Ready)
        };
        let (migration_target, wake_socket) = std::future::poll_fn(take_turn).await;
        let event_loop =
            Rc::into_inner(event_loop).expect("a turn takes back the early one that was on offer");
        let Self { shard, io, batches, waker, alarm, .. } = event_loop.into_inner();
        tracing::info!(shard = thread::current().name(), "a shard moves to epoll, for its many connections");
        migration_target.hand_over(ShardParts {
            shard,
            batches,
            waker,
            wake_socket,
            alarm,
            connections: io.pack(),
        });
    }

    /// Gives the thread that is to take over and a copy of the wake socket, once the shard should and can move.
    fn prepare_to_move(&mut self) -> Option<(MigrationTarget<ShardParts<S>>, OwnedFd)> {
        if !backend::has_too_many_sockets(self.io.count()) {
            return None;
        }
        let start = || MigrationTarget::start(|parts| Box::pin(Self::new(parts).run()));
        if !self.migration_target.get_or_insert_with(start).is_ready() {
            return None;
        }
        let wake_socket = self.wake_socket.as_fd().try_clone_to_owned().ok()?;
        Some((self.migration_target.take()?, wake_socket))
    }

    fn turn(&mut self, task: &Waker) {
        readiness::collect(&mut self.events, task);
        self.acknowledge_wake();
        // Any earlier, and the clock could be short of an alarm whose wake-up has just been acknowledged.
        self.io.now = Instant::now();
        let mail_left = self.take_mail();
        self.events.extend(self.io.unread.drain(..).map(ReadyEvent::Readable));
        let mut events = std::mem::take(&mut self.events);
        for event in events.drain(..) {
            match event {
                ReadyEvent::Readable(conn) => self.read(conn),
                ReadyEvent::Writable(conn) => self.io.mark_for_writing(conn),
                ReadyEvent::Mailbox => {}
            }
        }
        self.events = events;
        let deadline = self.finish_turn();
        self.io.to_drop.clear();
        let is_timed = deadline.is_none_or(|deadline| self.alarm.set(deadline, self.io.now));
        // A task that woke itself would run again before the back end polls, and starve the other sockets.
        // The mailbox's waker goes through the back end, and needs no preemption timer.
        if !is_timed || mail_left || !self.io.unread.is_empty() {
            self.waker.wake();
        }
    }

    /// Between a completion and the task that it wakes, glommio enters the kernel three times to reset its timers,
    /// which takes longer than a turn. So the first socket to be ready is served from its waker. A full turn
    /// follows, which has the back end watch the socket again.
    fn turn_early(&mut self, conn: ConnId) {
        if !self.waker.is_woken() {
            self.io.now = Instant::now();
            self.io.is_early = true;
            self.read(conn);
            self.finish_turn();
            self.io.is_early = false;
            self.adaptive_yield.yield_if_cheap(self.io.now);
        }
    }

    fn acknowledge_wake(&mut self) {
        if self.events.contains(&ReadyEvent::Mailbox) {
            let mut context = Context::from_waker(&self.on_wake);
            while let Poll::Ready(Ok(1..)) =
                Pin::new(&mut self.wake_socket).poll_read(&mut context, &mut [0; 8])
            {}
            self.waker.reset();
        }
    }

    /// Returns whether more may be waiting.
    fn take_mail(&mut self) -> bool {
        for _ in 0..MAX_BATCHES {
            let Ok(batch) = self.batches.try_recv() else { return false };
            self.last_work = "mail";
            for mail in batch {
                self.shard.on_mail(mail, &mut self.io);
            }
        }
        true
    }

    fn read(&mut self, conn: ConnId) {
        let Some((mut inbox, socket_state)) = self.io.read(conn) else { return };
        let mut handle_frames = || {
            while self.io.is_http(conn) {
                let admit = |head: &_| self.shard.admit(conn, head);
                let Some(request) = self.io.next_request(conn, &mut inbox, admit)? else { return Ok(()) };
                self.last_work = "an HTTP request";
                self.shard.on_request(conn, request, &mut self.io);
            }
            while let Some(limit) = self.io.frame_limit(conn)
                && let Some(frame) = inbox.next_frame(limit)?
            {
                let message = kaon_schema::decode(frame)?;
                self.last_work = message.name();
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
            self.io.write_all();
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
