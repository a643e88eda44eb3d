//! Calls to executors, from any number of threads.
//!
//! A call is staged, and then waits in the `backlog` until the dispatcher has room. The `driver` runs the dispatcher and
//! turns what comes back into events, on whichever thread `turns` picks.

mod backlog;
mod blobs;
mod driver;
mod error;
mod pool;
mod sequence;
mod turns;

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

pub use kaon_dispatch::ByIndex;
pub use kaon_schema::Item;
use kaon_schema::{Chunk, Envelope, limits};

pub use self::blobs::Blob;
use self::blobs::Blobs;
use self::driver::PoolDriver;
pub use self::error::CallError;
pub(crate) use self::error::too_large;
pub use self::pool::{Call, Pool};
pub use self::sequence::{ItemAnswers, ItemContent, Sequence};
use self::sequence::{ItemRun, RunInputs};
use self::turns::{SharedPool, TurnState};
use crate::{Client, Error, Job, Traffic, locked};

/// How long agents have to give back calls that are to be canceled. It covers those behind a slow one in a batch.
const CANCEL_TIME: Duration = Duration::from_millis(40);
/// How long idle executors have to end, and to print their last.
const CLOSE_TIME: Duration = Duration::from_secs(2);

/// Something that happened in a pool, for its [`Listener`].
#[non_exhaustive]
pub enum PoolEvent {
    /// The call of this index has ended.
    Answer(u64, Result<Vec<u8>, CallError>),
    /// These items of a [`Sequence`] have ended.
    Items(ItemAnswers),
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

/// A pool that tells a [`Listener`] of its answers. [`Pool`](crate::Pool) and the Python package are built on it.
/// It lives until it is [closed](Self::close).
#[derive(Clone)]
pub struct Calls {
    shared: Arc<SharedPool>,
    blobs: Blobs,
}

impl Calls {
    /// As [`Client::into_pool`].
    pub fn start(mut client: Client, job: &Job, listener: Arc<dyn Listener>) -> Result<Self, Error> {
        client.send_files(job)?;
        let blobs = Blobs::default();
        let shared = Arc::new(SharedPool::new(PoolDriver::new(client, job, blobs.clone())?, listener));
        let same = shared.clone();
        let thread = std::thread::Builder::new().name("kaon-calls".into());
        thread.spawn(move || same.take_spare_turns()).map_err(Error::Exhausted)?;
        Ok(Self { shared, blobs })
    }

    /// Makes a call, and gives its index. It never waits.
    pub fn submit(&self, input: impl AsRef<[u8]> + Send + 'static) -> Result<u64, CallError> {
        if input.as_ref().len() <= limits::INLINE_BYTES {
            return self.stage_call(Envelope::seal_here(input.as_ref()), None);
        }
        let blob = self.share(input)?;
        self.stage_call(Envelope::seal_apart(blob.number()), Some(blob))
    }

    fn stage_call(&self, envelope: Vec<u8>, large_input: Option<Blob>) -> Result<u64, CallError> {
        let mut state = self.open_state()?;
        let index = state.next_index;
        state.next_index += 1;
        state.staged.calls.push(envelope);
        state.staged.count += 1;
        if let Some(blob) = large_input {
            state.staged.large_inputs.push((index, blob));
        }
        self.shared.on_staged(state);
        Ok(index)
    }

    /// Starts a sequence. Only executors that are built on this crate can take its items.
    pub fn new_sequence(&self) -> Sequence {
        let mut state = locked(&self.shared.state);
        state.next_sequence += 1;
        Sequence::new(state.next_sequence)
    }

    /// Adds `count` items to a sequence, from the position `first` on. `items` has an [`Item`] for each, of at most
    /// [`limits::INLINE_BYTES`]. It never waits.
    pub fn submit_items(
        &self,
        sequence: &Sequence,
        first: u64,
        count: u64,
        items: &[u8],
    ) -> Result<(), CallError> {
        if count == 0 {
            return Ok(());
        }
        let mut state = self.open_state()?;
        let next_call = state.next_index;
        match state.staged.runs.last_mut() {
            Some((
                before,
                ItemRun { sequence: last, first: start, count: had, inputs: RunInputs::Packed(bytes, _) },
            )) if (*before, last.number, *start + *had) == (next_call, sequence.number, first) => {
                bytes.extend_from_slice(items);
                *had += count;
            }
            _ => {
                let run = ItemRun {
                    sequence: sequence.clone(),
                    first,
                    count,
                    inputs: RunInputs::Packed(items.to_vec(), 0),
                };
                state.staged.runs.push((next_call, run));
            }
        }
        state.staged.count += count;
        self.shared.on_staged(state);
        Ok(())
    }

    /// Adds an item of any size.
    pub fn submit_large_item(
        &self,
        sequence: &Sequence,
        position: u64,
        input: impl AsRef<[u8]> + Send + 'static,
    ) -> Result<(), CallError> {
        let inputs = RunInputs::Large(Arc::new(self.share(input)?));
        let mut state = self.open_state()?;
        let next_call = state.next_index;
        state
            .staged
            .runs
            .push((next_call, ItemRun { sequence: sequence.clone(), first: position, count: 1, inputs }));
        state.staged.count += 1;
        self.shared.on_staged(state);
        Ok(())
    }

    /// Offers bytes to the executors.
    pub fn share(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Blob, CallError> {
        self.blobs.add(bytes)
    }

    /// Offers bytes under a number that an executor chose, as the reply to something that it asked. Its highest bit
    /// is set, which keeps it apart from the numbers that [`share`](Self::share) gives.
    pub fn share_as(&self, number: u64, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Blob, CallError> {
        self.blobs.add_as(Some(number | 1 << 63), bytes)
    }

    /// Take it before looking for an answer, and then give it to [`wait`](Self::wait).
    pub fn round(&self) -> Round {
        locked(&self.shared.state).round
    }

    /// Returns once there may be events since `seen`, when the time is up, and perhaps on a signal.
    pub fn wait(&self, seen: Round, time: Duration) {
        self.shared.wait(seen, time);
    }

    /// Ends every [`wait`](Self::wait).
    pub fn announce(&self) {
        self.shared.announce();
    }

    /// Says that an answer is wanted by someone who will not [`wait`](Self::wait) for it.
    pub fn hurry(&self) {
        self.shared.hurry();
    }

    /// Cancels those of the calls that have not started, and says which. They get no answer. It waits a moment for
    /// those that are queued at an agent.
    pub fn cancel(&self, calls: &[u64]) -> Vec<u64> {
        self.with_driver(|driver| {
            self.shared.unstage(driver);
            driver.cancel(calls.iter().copied().collect());
            self.shared.send_now(driver);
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

    /// Ends a sequence's items with [`CallError::Canceled`], apart from those in chunks that have started.
    pub fn cancel_sequence(&self, sequence: &Sequence) {
        sequence.cancel();
        self.with_driver(|driver| {
            self.shared.unstage(driver);
            driver.cancel_items();
            self.shared.send_now(driver);
        });
        self.hurry();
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
            self.shared.unstage(driver);
            let is_idle = driver.unfinished() == 0;
            if is_idle {
                driver.give_back_leases();
            }
            is_idle
        });
        if is_idle == Some(true) {
            self.wait_until(CLOSE_TIME, |driver| !driver.holder.has_leases());
        }
        self.shared.close("the pool was closed before the call ended".into());
    }

    #[inline]
    fn open_state(&self) -> Result<MutexGuard<'_, TurnState>, CallError> {
        let state = locked(&self.shared.state);
        match &state.closed {
            Some(why) => Err(CallError::Closed(why.clone())),
            None => Ok(state),
        }
    }

    fn with_driver<T>(&self, action: impl FnOnce(&mut PoolDriver) -> T) -> Option<T> {
        locked(&self.shared.driver).as_mut().map(action)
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
