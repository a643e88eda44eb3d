//! Calls to executors, from any number of threads.
//!
//! Wake-ups are most of a call's cost, so the threads that are awake anyway do the work. A caller sends its own call
//! if a slot is idle, and a thread that waits reads the sockets itself. One thread has that *turn* at a time. A
//! background thread takes it when nobody has waited for a moment.

mod blobs;
mod driver;
mod error;
mod pool;
mod spin_wait;

use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kaon_schema::{Chunk, Envelope, limits};

pub use self::blobs::Blob;
use self::blobs::Blobs;
use self::driver::{PoolDriver, StagedCall};
pub use self::error::CallError;
pub(crate) use self::error::too_large;
pub use self::pool::{Call, Pool};
use self::spin_wait::SpinWait;
use crate::direct::SocketPoller;
use crate::{Client, Error, Job, Traffic, locked};

/// How long after the last wait the background thread takes over.
const TICK: Duration = Duration::from_millis(1);
/// How long agents have to give back calls that are to be canceled. It covers those behind a slow one in a batch.
const CANCEL_TIME: Duration = Duration::from_millis(40);
/// How long idle executors have to end, and to print their last.
const CLOSE_TIME: Duration = Duration::from_secs(2);

/// Something that happened in a pool, for its [`Listener`].
#[non_exhaustive]
pub enum PoolEvent {
    /// The call of this index has ended.
    Answer(u64, Result<Vec<u8>, CallError>),
    /// An executor printed this. The chunk's index is the executor's number in its lease.
    Output(Chunk),
    /// A message for the user.
    Notice(String),
    /// The last event. Calls that have no answer get none, for this reason.
    Closed(Arc<str>),
}

/// Takes a pool's events.
pub trait Listener: Send + Sync {
    /// Empties `events`, and must not use the pool. `is_awaited` says that this thread is in [`Calls::wait`].
    fn on_events(&self, events: &mut Vec<PoolEvent>, is_awaited: bool);

    /// While this holds the pool pauses, so that output can't pile up. [Announce](Calls::announce) its end.
    fn is_behind(&self) -> bool {
        false
    }
}

/// Counts turns, so that a thread can tell whether there were events since it last looked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Round(u64);

/// What threads share outside their turns. Whoever locks both this and the driver locks the driver first.
struct TurnState {
    staged: Vec<StagedCall>,
    next_index: u64,
    has_idle_slot: bool,
    /// Calls that the dispatcher has, beyond its slots.
    surplus: u64,
    /// When the driver next needs a turn.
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

impl TurnState {
    /// A few more behind many that wait for a slot can go with the next answer.
    fn has_urgent_calls(&self) -> bool {
        self.staged.len() as u64 > self.surplus / 4
    }

    fn update_from(&mut self, driver: &PoolDriver) {
        let dispatcher = &driver.holder.dispatcher;
        self.has_idle_slot = dispatcher.has_idle_slot();
        self.surplus = driver.unfinished.saturating_sub(dispatcher.slots());
    }
}

struct SharedPool {
    /// Absent once the pool is over.
    driver: Mutex<Option<PoolDriver>>,
    state: Mutex<TurnState>,
    turn_ended: Condvar,
    background: Condvar,
    poller: SocketPoller,
    /// For whoever has the turn.
    spin_wait: Mutex<SpinWait>,
    blobs: Blobs,
    listener: Arc<dyn Listener>,
}

/// A pool that tells a [`Listener`] of its answers. [`Pool`](crate::Pool) and the Python package are built on it.
/// It lives until it is [closed](Self::close).
#[derive(Clone)]
pub struct Calls(Arc<SharedPool>);

impl Calls {
    /// As [`Client::into_pool`].
    pub fn start(mut client: Client, job: &Job, listener: Arc<dyn Listener>) -> Result<Self, Error> {
        client.send_files(job)?;
        let blobs = Blobs::default();
        let driver = PoolDriver::new(client, job, blobs.clone())?;
        let state = TurnState {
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
        let (poller, driver, state) = (driver.holder.poller(), Mutex::new(Some(driver)), Mutex::new(state));

        let shared = Arc::new(SharedPool {
            driver,
            state,
            turn_ended: Condvar::new(),
            background: Condvar::new(),
            poller,
            spin_wait: Mutex::default(),
            blobs,
            listener,
        });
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
        let mut state = locked(&self.0.state);
        if let Some(why) = &state.closed {
            return Err(CallError::Closed(why.clone()));
        }
        let index = state.next_index;
        state.next_index += 1;
        state.staged.push(staged);
        if std::mem::take(&mut state.has_idle_slot)
            && let Ok(mut driver) = self.0.driver.try_lock()
        {
            drop(state);
            if let Some(driver) = driver.as_mut() {
                self.0.send_now(driver);
            }
        } else if state.has_urgent_calls() {
            self.0.wake_turn_taker(state);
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
        locked(&self.0.state).round
    }

    /// Returns once there may be events since `seen`, when the time is up, and perhaps on a signal.
    pub fn wait(&self, seen: Round, time: Duration) {
        let mut state = locked(&self.0.state);
        state.was_awaited = true;
        if state.round != seen {
            return;
        }
        if state.is_turn_taken || state.closed.is_some() {
            drop(self.0.follow(state, time));
        } else {
            self.0.take_turn(state, time, true);
        }
    }

    /// Ends every [`wait`](Self::wait).
    pub fn announce(&self) {
        let mut state = locked(&self.0.state);
        self.0.end_round(&mut state);
        self.0.wake_turn_taker(state);
    }

    /// Says that an answer is wanted by someone who will not [`wait`](Self::wait) for it.
    pub fn hurry(&self) {
        let mut state = locked(&self.0.state);
        if std::mem::take(&mut state.was_awaited) && !state.is_turn_taken {
            self.0.background.notify_one();
        }
    }

    /// Cancels those of the calls that have not started, and says which. They get no answer. It waits a moment for
    /// those that are queued at an agent.
    pub fn cancel(&self, calls: &[u64]) -> Vec<u64> {
        self.with_driver(|driver| {
            self.0.unstage(driver, Instant::now());
            driver.cancel(calls.iter().copied().collect());
            self.0.send_now(driver);
        });
        self.wait_until(CANCEL_TIME, |driver| !calls.iter().any(|index| driver.wanted_back.contains(index)));
        let give_up = |driver: &mut PoolDriver| {
            for index in calls {
                driver.wanted_back.remove(index);
            }
            calls.iter().copied().filter(|index| driver.withdrawn.remove(index)).collect()
        };
        self.with_driver(give_up).unwrap_or_default()
    }

    /// Whether a call has an executor, as far as that can be told without asking.
    pub fn is_running(&self, index: u64) -> bool {
        self.with_driver(|driver| driver.holder.dispatcher.is_running(index)).unwrap_or(false)
    }

    /// The messages so far. They are forgotten once it is closed.
    pub fn traffic(&self) -> Traffic {
        self.with_driver(|driver| driver.holder.traffic).unwrap_or_default()
    }

    /// Ends the pool. Executors are killed if any call is unfinished, and otherwise have a moment to end.
    pub fn close(&self) {
        let is_idle = self.with_driver(|driver| {
            self.0.unstage(driver, Instant::now());
            let is_idle = driver.unfinished == 0;
            if is_idle {
                driver.give_back_leases();
            }
            is_idle
        });
        if is_idle == Some(true) {
            self.wait_until(CLOSE_TIME, |driver| !driver.holder.has_leases());
        }
        let why: Arc<str> = "the pool was closed before the call ended".into();
        let mut state = locked(&self.0.state);
        state.closed.get_or_insert(why.clone());
        // The waker is the driver's, so that must outlast the turn.
        while state.is_turn_taken {
            self.0.poller.wake();
            state = self.0.follow(state, CLOSE_TIME);
        }
        drop(state);
        self.0.end(&mut locked(&self.0.driver), why);
    }

    fn with_driver<T>(&self, action: impl FnOnce(&mut PoolDriver) -> T) -> Option<T> {
        locked(&self.0.driver).as_mut().map(action)
    }

    fn wait_until(&self, time: Duration, holds: impl Fn(&mut PoolDriver) -> bool) {
        let deadline = Instant::now() + time;
        while let (seen, Some(false)) = (self.round(), self.with_driver(&holds))
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            self.wait(seen, left);
        }
    }
}

impl SharedPool {
    fn take_spare_turns(&self) {
        let mut last_round = None;
        loop {
            let mut state = locked(&self.state);
            if state.closed.is_some() {
                return;
            }
            if state.is_turn_taken && last_round.replace(state.round) == Some(state.round) {
                // A long wait needs no ticking.
                drop(self.follow(state, Duration::MAX));
            } else if std::mem::take(&mut state.was_awaited) || state.is_turn_taken {
                drop(self.background.wait_timeout(state, TICK));
            } else {
                self.take_turn(state, Duration::MAX, false);
            }
        }
    }

    fn take_turn(&self, mut state: MutexGuard<'_, TurnState>, time: Duration, is_awaited: bool) {
        let time = if !state.has_urgent_calls() {
            time.min(state.due.saturating_duration_since(Instant::now()))
        } else {
            Duration::ZERO
        };
        // Behind a queue, an answer that comes a little later delays nothing.
        let is_urgent = is_awaited && state.surplus == 0;
        state.is_turn_taken = true;
        state.is_asleep = !time.is_zero();
        drop(state);
        let ready =
            if is_urgent { locked(&self.spin_wait).wait(&self.poller, time) } else { self.poller.wait(time) };

        let mut slot = locked(&self.driver);
        let outcome = slot.as_mut().map(|driver| {
            let now = Instant::now();
            locked(&self.state).is_asleep = false;
            self.unstage(driver, now);
            let due = driver.turn(&ready, self.listener.is_behind(), now)?;
            if !driver.events.is_empty() {
                self.listener.on_events(&mut driver.events, is_awaited);
            }
            Ok::<_, String>(due)
        });
        if let Some(Err(why)) = &outcome {
            self.end(&mut slot, why.as_str().into());
        }
        let mut state = locked(&self.state);
        if let (Some(driver), Some(Ok(due))) = (&*slot, outcome) {
            state.due = due;
            state.update_from(driver);
        }
        drop(slot);
        state.is_turn_taken = false;
        self.end_round(&mut state);
    }

    /// Sends without reading. Whatever else comes of it is left for the next turn.
    fn send_now(&self, driver: &mut PoolDriver) {
        let now = Instant::now();
        self.unstage(driver, now);
        let due = driver.send(now);
        let mut state = locked(&self.state);
        state.update_from(driver);
        if due < state.due {
            state.due = due;
            self.wake_turn_taker(state);
        }
    }

    fn unstage(&self, driver: &mut PoolDriver, now: Instant) {
        std::mem::swap(&mut locked(&self.state).staged, &mut driver.staged);
        driver.add_staged(now);
    }

    fn wake_turn_taker(&self, mut state: MutexGuard<'_, TurnState>) {
        if std::mem::take(&mut state.is_asleep) {
            drop(state);
            self.poller.wake();
        }
    }

    fn follow<'a>(&self, mut state: MutexGuard<'a, TurnState>, time: Duration) -> MutexGuard<'a, TurnState> {
        state.followers += 1;
        let (mut state, _) =
            self.turn_ended.wait_timeout(state, time).unwrap_or_else(|poisoned| poisoned.into_inner());
        state.followers -= 1;
        state
    }

    fn end_round(&self, state: &mut TurnState) {
        state.round.0 += 1;
        if state.followers > 0 {
            self.turn_ended.notify_all();
        }
    }

    fn end(&self, slot: &mut Option<PoolDriver>, why: Arc<str>) {
        let Some(mut driver) = slot.take() else { return };
        locked(&self.state).closed = Some(why.clone());
        driver.events.push(PoolEvent::Closed(why));
        self.listener.on_events(&mut driver.events, false);
        self.end_round(&mut locked(&self.state));
    }
}
