//! Calls to executors, from any number of threads.
//!
//! Wake-ups are most of a call's cost, so the threads that are awake anyway do the work. A caller sends its own call
//! if a slot is idle, and a thread that waits reads the sockets itself. One thread has that *turn* at a time. A
//! background thread takes it when nobody has waited for a moment.

mod blobs;
mod engine;
mod error;
mod pool;
mod vigil;

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kaon_schema::{Chunk, Envelope, limits};

pub use self::blobs::Blob;
use self::blobs::Blobs;
use self::engine::{Engine, Staged};
pub use self::error::CallError;
pub(crate) use self::error::too_large;
pub use self::pool::{Call, Pool};
use self::vigil::Vigil;
use crate::direct::SocketPoller;
use crate::{Client, Error, Job, Traffic, locked};

/// How long after the last wait the background thread takes over.
const TICK: Duration = Duration::from_millis(1);
/// How long agents have to give back calls that are to be canceled. It covers those behind a slow one in a batch.
const CANCEL_TIME: Duration = Duration::from_millis(40);
/// How long idle executors have to end, and to print their last.
const CLOSE_TIME: Duration = Duration::from_secs(2);

/// What a [`Listener`] hears.
#[non_exhaustive]
pub enum News {
    /// The call of this index has ended.
    Answer(u64, Result<Vec<u8>, CallError>),
    /// An executor printed this. The chunk's index is the executor's number in its lease.
    Output(Chunk),
    /// Something that the user should hear.
    Notice(String),
    /// The last news. Calls that have no answer get none, for this reason.
    Closed(Arc<str>),
}

/// Takes a pool's news.
pub trait Listener: Send + Sync {
    /// Empties `news`, and must not use the pool. `is_awaited` says that this thread is in [`Calls::wait`].
    fn on_news(&self, news: &mut Vec<News>, is_awaited: bool);

    /// While this holds the pool pauses, so that output can't pile up. [Announce](Calls::announce) its end.
    fn is_behind(&self) -> bool {
        false
    }
}

/// Counts turns, so that a thread can tell whether there has been news since it last looked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round(u64);

/// What threads share outside their turns. Whoever locks both this and the engine locks the engine first.
struct Desk {
    staged: Vec<Staged>,
    next_index: u64,
    has_idle_slot: bool,
    /// Calls that the dispatcher has, beyond its slots.
    surplus: u64,
    /// When the engine next needs a turn.
    due: Instant,
    round: Round,
    is_turn_taken: bool,
    /// Whether the thread that has the turn must be woken to notice anything new.
    is_asleep: bool,
    /// Threads that wait for the turn to end.
    followers: u32,
    was_awaited: bool,
    closed: Option<Arc<str>>,
}

impl Desk {
    /// A few more behind many that wait for a slot can go with the next answer.
    fn has_urgent_calls(&self) -> bool {
        self.staged.len() as u64 > self.surplus / 4
    }

    fn look_at(&mut self, engine: &Engine) {
        let dispatcher = &engine.holder.dispatcher;
        (self.has_idle_slot, self.surplus) =
            (dispatcher.has_idle_slot(), engine.unfinished.saturating_sub(dispatcher.slots()));
    }
}

struct Shared {
    /// Absent once the pool is over.
    engine: Mutex<Option<Engine>>,
    desk: Mutex<Desk>,
    turn_ended: Condvar,
    background: Condvar,
    poller: SocketPoller,
    /// For whoever has the turn.
    vigil: Mutex<Vigil>,
    blobs: Blobs,
    listener: Arc<dyn Listener>,
}

/// A pool that tells a [`Listener`] of its answers. [`Pool`](crate::Pool) and the Python package are built on it.
/// It lives until it is [closed](Self::close).
#[derive(Clone)]
pub struct Calls(Arc<Shared>);

impl Calls {
    /// As [`Client::into_pool`].
    pub fn start(client: Client, job: &Job, listener: Arc<dyn Listener>) -> Result<Self, Error> {
        let blobs = Blobs::default();
        let engine = Engine::new(client, job, blobs.clone())?;
        let desk = Desk {
            staged: Vec::new(),
            next_index: 0,
            has_idle_slot: false,
            surplus: 0,
            due: Instant::now(),
            round: Round::default(),
            is_turn_taken: false,
            is_asleep: false,
            followers: 0,
            was_awaited: false,
            closed: None,
        };
        let (poller, engine, desk) = (engine.holder.poller(), Mutex::new(Some(engine)), Mutex::new(desk));
        let (turn_ended, background, vigil) = Default::default();
        let shared =
            Arc::new(Shared { engine, desk, turn_ended, background, poller, vigil, blobs, listener });
        let same = shared.clone();
        let thread = std::thread::Builder::new().name("kaon-calls".into());
        thread.spawn(move || same.take_spare_turns()).map_err(Error::Exhausted)?;
        Ok(Self(shared))
    }

    /// Makes a call, and gives its index. It never waits.
    pub fn submit(&self, input: impl AsRef<[u8]> + Send + 'static) -> Result<u64, CallError> {
        let staged = if input.as_ref().len() <= limits::INLINE_BYTES {
            (Envelope::seal_here(input.as_ref()), None)
        } else {
            let blob = self.share(input)?;
            (Envelope::seal_apart(blob.number()), Some(blob))
        };
        let mut desk = locked(&self.0.desk);
        if let Some(why) = &desk.closed {
            return Err(CallError::Closed(why.clone()));
        }
        let index = desk.next_index;
        desk.next_index += 1;
        desk.staged.push(staged);
        if std::mem::take(&mut desk.has_idle_slot)
            && let Ok(mut engine) = self.0.engine.try_lock()
        {
            drop(desk);
            engine.iter_mut().for_each(|engine| self.0.send_now(engine));
        } else if desk.has_urgent_calls() {
            self.0.rouse(desk);
        }
        Ok(index)
    }

    /// Offers bytes to the executors.
    pub fn share(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Blob, CallError> {
        self.0.blobs.add(bytes)
    }

    /// Offers bytes under a number that an executor chose, as the reply to something that it asked. Its highest bit
    /// is set, which keeps it apart from the numbers that [`share`](Self::share) gives.
    pub fn share_as(&self, number: u64, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Blob, CallError> {
        self.0.blobs.add_as(Some(number | 1 << 63), bytes)
    }

    /// Take it before looking for an answer, and then give it to [`wait`](Self::wait).
    pub fn round(&self) -> Round {
        locked(&self.0.desk).round
    }

    /// Returns once there may be news since `seen`, when the time is up, and perhaps on a signal.
    pub fn wait(&self, seen: Round, time: Duration) {
        let mut desk = locked(&self.0.desk);
        desk.was_awaited = true;
        if desk.round != seen {
            return;
        }
        if desk.is_turn_taken || desk.closed.is_some() {
            drop(self.0.follow(desk, time));
        } else {
            self.0.take_turn(desk, time, true);
        }
    }

    /// Ends every [`wait`](Self::wait).
    pub fn announce(&self) {
        let mut desk = locked(&self.0.desk);
        self.0.end_round(&mut desk);
        self.0.rouse(desk);
    }

    /// Says that an answer is wanted by someone who will not [`wait`](Self::wait) for it.
    pub fn hurry(&self) {
        let mut desk = locked(&self.0.desk);
        if std::mem::take(&mut desk.was_awaited) && !desk.is_turn_taken {
            self.0.background.notify_one();
        }
    }

    /// Cancels those of the calls that have not started, and says which. They get no answer. It waits a moment for
    /// those that are queued at an agent.
    pub fn cancel(&self, calls: &[u64]) -> Vec<u64> {
        self.with_engine(|engine| {
            self.0.unstage(engine, Instant::now());
            engine.cancel(calls.iter().copied().collect());
            self.0.send_now(engine);
        });
        self.wait_until(CANCEL_TIME, |engine| !calls.iter().any(|index| engine.wanted_back.contains(index)));
        let give_up = |engine: &mut Engine| {
            calls.iter().for_each(|index| _ = engine.wanted_back.remove(index));
            calls.iter().copied().filter(|index| engine.withdrawn.remove(index)).collect()
        };
        self.with_engine(give_up).unwrap_or_default()
    }

    /// Whether a call has an executor, as far as that can be told without asking.
    pub fn is_running(&self, index: u64) -> bool {
        self.with_engine(|engine| engine.holder.dispatcher.is_running(index)).unwrap_or(false)
    }

    /// The messages so far. They are forgotten once it is closed.
    pub fn traffic(&self) -> Traffic {
        self.with_engine(|engine| engine.holder.traffic).unwrap_or_default()
    }

    /// Ends the pool. Executors are killed if any call is unfinished, and otherwise have a moment to end.
    pub fn close(&self) {
        let is_idle = self.with_engine(|engine| {
            self.0.unstage(engine, Instant::now());
            (engine.unfinished == 0).then(|| engine.give_back_leases()).is_some()
        });
        if is_idle == Some(true) {
            self.wait_until(CLOSE_TIME, |engine| !engine.holder.has_leases());
        }
        let why: Arc<str> = "the pool was closed before the call ended".into();
        let mut desk = locked(&self.0.desk);
        desk.closed.get_or_insert(why.clone());
        // The waker is the engine's, so that must outlast the turn.
        while desk.is_turn_taken {
            self.0.poller.wake();
            desk = self.0.follow(desk, CLOSE_TIME);
        }
        drop(desk);
        self.0.end(&mut locked(&self.0.engine), why);
    }

    fn with_engine<T>(&self, action: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        locked(&self.0.engine).as_mut().map(action)
    }

    fn wait_until(&self, time: Duration, holds: impl Fn(&mut Engine) -> bool) {
        let deadline = Instant::now() + time;
        while let (seen, Some(false)) = (self.round(), self.with_engine(&holds))
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            self.wait(seen, left);
        }
    }
}

impl Shared {
    fn take_spare_turns(&self) {
        let mut last_round = None;
        loop {
            let mut desk = locked(&self.desk);
            if desk.closed.is_some() {
                return;
            }
            if desk.is_turn_taken && last_round.replace(desk.round) == Some(desk.round) {
                // A long wait needs no ticking.
                drop(self.follow(desk, Duration::MAX));
            } else if std::mem::take(&mut desk.was_awaited) || desk.is_turn_taken {
                drop(self.background.wait_timeout(desk, TICK));
            } else {
                self.take_turn(desk, Duration::MAX, false);
            }
        }
    }

    fn take_turn(&self, mut desk: MutexGuard<'_, Desk>, time: Duration, is_awaited: bool) {
        let time = if !desk.has_urgent_calls() {
            time.min(desk.due.saturating_duration_since(Instant::now()))
        } else {
            Duration::ZERO
        };
        // Behind a queue, an answer that comes a little later delays nothing.
        let is_urgent = is_awaited && desk.surplus == 0;
        (desk.is_turn_taken, desk.is_asleep) = (true, !time.is_zero());
        drop(desk);
        let ready =
            if is_urgent { locked(&self.vigil).wait(&self.poller, time) } else { self.poller.wait(time) };

        let mut slot = locked(&self.engine);
        let outcome = slot.as_mut().map(|engine| {
            let now = Instant::now();
            locked(&self.desk).is_asleep = false;
            self.unstage(engine, now);
            let due = engine.turn(&ready, self.listener.is_behind(), now)?;
            if !engine.news.is_empty() {
                self.listener.on_news(&mut engine.news, is_awaited);
            }
            Ok::<_, String>(due)
        });
        if let Some(Err(why)) = &outcome {
            self.end(&mut slot, why.as_str().into());
        }
        let mut desk = locked(&self.desk);
        if let (Some(engine), Some(Ok(due))) = (&*slot, outcome) {
            desk.due = due;
            desk.look_at(engine);
        }
        drop(slot);
        desk.is_turn_taken = false;
        self.end_round(&mut desk);
    }

    /// Sends without reading. Whatever else comes of it is left for the next turn.
    fn send_now(&self, engine: &mut Engine) {
        let now = Instant::now();
        self.unstage(engine, now);
        let due = engine.send(now);
        let mut desk = locked(&self.desk);
        desk.look_at(engine);
        if due < desk.due {
            desk.due = due;
            self.rouse(desk);
        }
    }

    fn unstage(&self, engine: &mut Engine, now: Instant) {
        std::mem::swap(&mut locked(&self.desk).staged, &mut engine.staged);
        engine.add_staged(now);
    }

    fn rouse(&self, mut desk: MutexGuard<'_, Desk>) {
        if std::mem::take(&mut desk.is_asleep) {
            drop(desk);
            self.poller.wake();
        }
    }

    fn follow<'a>(&self, mut desk: MutexGuard<'a, Desk>, time: Duration) -> MutexGuard<'a, Desk> {
        desk.followers += 1;
        let (mut desk, _) =
            self.turn_ended.wait_timeout(desk, time).unwrap_or_else(|poisoned| poisoned.into_inner());
        desk.followers -= 1;
        desk
    }

    fn end_round(&self, desk: &mut Desk) {
        desk.round.0 += 1;
        if desk.followers > 0 {
            self.turn_ended.notify_all();
        }
    }

    fn end(&self, slot: &mut Option<Engine>, why: Arc<str>) {
        let Some(mut engine) = slot.take() else { return };
        locked(&self.desk).closed = Some(why.clone());
        engine.news.push(News::Closed(why));
        self.listener.on_news(&mut engine.news, false);
        self.end_round(&mut locked(&self.desk));
    }
}
