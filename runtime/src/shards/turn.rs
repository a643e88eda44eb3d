//! The shard's loop. One turn reads the clock once, handles all that is ready, and writes once per peer.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use futures_lite::AsyncRead;
use hyper::Request;
use kaon_schema::Message;

use super::alarm::Alarm;
use super::backend::{self, BackendError, Executor, Stream};
use super::connections::{Packed, Sockets};
use super::metrics::Load;
use super::readiness::{self, EarlyTurn, Ready};
use super::successor::Successor;
use super::{ConnId, Io, Network};
use crate::cores::CpuList;
use crate::mailbox::{BATCHES, Doorbell};
use crate::{AdaptiveYield, LinkError, Mailbox};

/// A turn that takes longer than this is logged.
const STALL: Duration = Duration::from_millis(250);

/// The logic of one shard. No method may block.
pub trait Shard: 'static {
    /// What other threads send it.
    type Mail: Send + 'static;

    /// Handles mail. A turn's mail comes before its messages.
    fn on_mail(&mut self, mail: Self::Mail, io: &mut Io);

    /// Handles a message, which came as `frame`. An error closes the connection.
    fn on_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError>;

    /// Given the head of an HTTP request: how large its body may be, if its peer is known.
    fn admit(&self, _conn: ConnId, _head: &Request<Vec<u8>>) -> Option<usize> {
        None
    }

    /// Handles an HTTP request. Its connection is read again once that is [answered](Network::answer).
    fn on_request(&mut self, conn: ConnId, _request: Request<Vec<u8>>, io: &mut Io) {
        io.close(conn, LinkError::Unexpected("HTTP"));
    }

    /// Hears, once, that a connection has ended, whichever side ended it.
    fn on_closed(&mut self, conn: ConnId, peer: &str, cause: LinkError, io: &mut Io);

    /// Acts on what the turn brought and on the time, and says when it next needs a turn.
    fn end_turn(&mut self, io: &mut Io) -> Option<Instant>;
}

/// A daemon's thread can't start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum StartError {
    #[error("can't start a thread: {0}")]
    Thread(#[from] io::Error),
    #[error(transparent)]
    Backend(#[from] BackendError),
}

/// Starts a thread, on one cpu if one is given.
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
        let alarm = Alarm::new(mailbox.doorbell.clone())?;
        spawn_pinned(name, cpu, move || match Executor::new() {
            Err(error) => drop(report.send(Err(error))),
            Ok(executor) => executor.run(async move {
                drop(report.send(Ok(())));
                let Mailbox { batches, doorbell, chime } = mailbox;
                let (chime, connections) = (chime.into(), Packed::default());
                Pump::new(Luggage { shard, batches, doorbell, chime, alarm, connections }).run().await;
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
struct Luggage<S: Shard> {
    shard: S,
    batches: mpsc::Receiver<Vec<S::Mail>>,
    doorbell: Arc<Doorbell>,
    chime: OwnedFd,
    alarm: Alarm,
    connections: Packed,
}

struct Pump<S: Shard> {
    shard: S,
    io: Sockets,
    batches: mpsc::Receiver<Vec<S::Mail>>,
    doorbell: Arc<Doorbell>,
    chime: Stream,
    on_chime: Waker,
    alarm: Alarm,
    adaptive_yield: AdaptiveYield,
    load: Load,
    events: Vec<Ready>,
    /// What the turn last handled, for the stall detector.
    last_work: &'static str,
    successor: Option<Successor<Luggage<S>>>,
}

impl<S: Shard + Send> Pump<S> {
    fn new(Luggage { shard, batches, doorbell, chime, alarm, connections }: Luggage<S>) -> Self {
        Self {
            shard,
            io: Sockets::new(connections),
            batches,
            doorbell,
            chime: Stream::new(chime),
            on_chime: Ready::Doorbell.waker(),
            alarm,
            adaptive_yield: AdaptiveYield::default(),
            load: Load::of(thread::current().name().unwrap_or_default()),
            events: vec![Ready::Doorbell],
            last_work: "",
            successor: None,
        }
    }

    /// Ends only if the shard moves to another thread.
    async fn run(self) {
        let pump = Rc::new(RefCell::new(self));
        let (same_pump, own_pump) = (pump.clone(), pump.clone());
        let early_turn: EarlyTurn = Rc::new(move |conn| same_pump.borrow_mut().turn_early(conn));
        let take_turn = move |context: &mut Context<'_>| {
            let mut pump = own_pump.borrow_mut();
            pump.turn(context.waker());
            let departure = pump.prepare_to_move();
            if departure.is_none() {
                readiness::offer(early_turn.clone());
            }
            departure.map_or(Poll::Pending, Poll::Ready)
        };
        let (successor, chime) = std::future::poll_fn(take_turn).await;
        let pump = Rc::into_inner(pump).expect("a turn takes back the early one that was on offer");
        let Self { shard, io, batches, doorbell, alarm, .. } = pump.into_inner();
        tracing::info!(shard = thread::current().name(), "a shard moves to epoll, for its many connections");
        successor.hand_over(Luggage { shard, batches, doorbell, chime, alarm, connections: io.pack() });
    }

    /// Gives the thread that is to take over and a chime for it, once that is called for and ready.
    fn prepare_to_move(&mut self) -> Option<(Successor<Luggage<S>>, OwnedFd)> {
        if !backend::is_crowded(self.io.count()) {
            return None;
        }
        let start = || Successor::start(|luggage| Box::pin(Self::new(luggage).run()));
        self.successor.get_or_insert_with(start).is_ready().then_some(())?;
        let chime = self.chime.as_fd().try_clone_to_owned().ok()?;
        Some((self.successor.take()?, chime))
    }

    fn turn(&mut self, waker: &Waker) {
        readiness::collect(&mut self.events, waker);
        self.answer_doorbell();
        // Any earlier, and the clock could be short of an alarm whose ring has just been answered.
        self.io.now = Instant::now();
        let mail_left = self.take_mail();
        self.events.extend(self.io.unread.drain(..).map(Ready::Readable));
        let mut events = std::mem::take(&mut self.events);
        for event in events.drain(..) {
            match event {
                Ready::Readable(conn) => self.read(conn),
                Ready::Writable(conn) => self.io.mark_for_writing(conn),
                Ready::Doorbell => {}
            }
        }
        self.events = events;
        let deadline = self.finish_turn();
        self.io.to_drop.clear();
        let is_timed = deadline.is_none_or(|deadline| self.alarm.set(deadline, self.io.now));
        // A task that woke itself would run again before the back end polls, and starve the other sockets.
        // The doorbell goes through the back end, and needs no preemption timer.
        if !is_timed || mail_left || !self.io.unread.is_empty() {
            self.doorbell.ring();
        }
    }

    /// Between a completion and the task that it wakes, glommio enters the kernel three times to reset its timers,
    /// which takes longer than a turn. So the first socket to be ready is served from its waker. A full turn
    /// follows, which has the back end watch the socket again.
    fn turn_early(&mut self, conn: ConnId) {
        if !self.doorbell.is_rung() {
            (self.io.now, self.io.is_early) = (Instant::now(), true);
            self.read(conn);
            self.finish_turn();
            self.io.is_early = false;
            self.adaptive_yield.give_way(self.io.now);
        }
    }

    fn answer_doorbell(&mut self) {
        if self.events.contains(&Ready::Doorbell) {
            let mut context = Context::from_waker(&self.on_chime);
            while let Poll::Ready(Ok(1..)) = Pin::new(&mut self.chime).poll_read(&mut context, &mut [0; 8]) {}
            self.doorbell.reset();
        }
    }

    /// Returns whether more may be waiting.
    fn take_mail(&mut self) -> bool {
        for _ in 0..BATCHES {
            let Ok(batch) = self.batches.try_recv() else { return false };
            self.last_work = "mail";
            batch.into_iter().for_each(|mail| self.shard.on_mail(mail, &mut self.io));
        }
        true
    }

    fn read(&mut self, conn: ConnId) {
        let Some((mut inbox, socket_state)) = self.io.read(conn) else { return };
        let mut handle_frames = || {
            while self.io.speaks_http(conn) {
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
        let strangers_due = self.io.expire_strangers();
        self.io.expire_silent();
        loop {
            for closed in std::mem::take(&mut self.io.closed) {
                self.shard.on_closed(closed.conn, &closed.peer, closed.cause, &mut self.io);
            }
            let shard_due = self.shard.end_turn(&mut self.io);
            self.io.write_all();
            if self.io.closed.is_empty() {
                let (took, last) = (self.io.now.elapsed(), self.last_work);
                self.load.on_turn(took, took > STALL);
                if took > STALL {
                    tracing::warn!(?took, last, shard = thread::current().name(), "a turn held its core");
                }
                return [shard_due, strangers_due, self.io.next_silence_check()].into_iter().flatten().min();
            }
        }
    }
}
