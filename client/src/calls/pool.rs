//! A pool of executors, and calls to them as futures.

use std::collections::hash_map::Entry;
use std::ops::Deref;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use kaon_schema::Stream;

use crate::calls::{ByIndex, Calls, Listener, PoolEvent, Submitter};
use crate::{Blob, CallError, Client, Error, Job, Traffic, locked};

type CallAnswer = Result<Vec<u8>, CallError>;

impl Client {
    /// Makes a pool whose executors run the job's command. The job's needs and `max_running` are those of the
    /// executors, and its timeout and retries those of each call.
    pub fn into_pool(self, job: &Job) -> Result<Pool, Error> {
        Pool::start(self, job)
    }
}

/// What is known of a call. One that is pending, and has never been polled, has no entry.
enum CallProgress {
    Polled(Waker),
    Answered(CallAnswer),
    Dropped,
}

#[derive(Default)]
struct CallTable {
    by_index: ByIndex<CallProgress>,
    closed: Option<Arc<str>>,
}

#[derive(Default)]
struct AnswerListener(Mutex<CallTable>);

impl Listener for AnswerListener {
    fn on_events(&self, events: &mut Vec<PoolEvent>, _: bool) {
        for event in &*events {
            match event {
                PoolEvent::Output(chunk) => print(chunk.stream, &chunk.bytes),
                PoolEvent::Notice(words) => print(Stream::Stderr, format!("kaon: {words}\n").as_bytes()),
                _ => {}
            }
        }
        let (mut table, mut wakers) = (locked(&self.0), Vec::new());
        for event in events.drain(..) {
            match event {
                PoolEvent::Answer(index, answer) => {
                    match table.by_index.insert(index, CallProgress::Answered(answer)) {
                        Some(CallProgress::Polled(waker)) => wakers.push(waker),
                        Some(_) => _ = table.by_index.remove(&index),
                        None => {}
                    }
                }
                PoolEvent::Closed(why) => {
                    table.closed = Some(why);
                    let polled =
                        table.by_index.extract_if(|_, place| matches!(place, CallProgress::Polled(_)));
                    wakers.extend(polled.filter_map(|(_, place)| {
                        if let CallProgress::Polled(waker) = place { Some(waker) } else { None }
                    }));
                }
                _ => {}
            }
        }
        drop(table);
        for waker in wakers {
            waker.wake();
        }
    }
}

/// Takes none of the standard library's locks, which a thread that waits for an answer may hold.
fn print(stream: Stream, mut bytes: &[u8]) {
    let fd = if stream == Stream::Stdout { rustix::stdio::stdout() } else { rustix::stdio::stderr() };
    // There is nobody to tell if this process's own output fails.
    while let Ok(count @ 1..) = rustix::io::retry_on_intr(|| rustix::io::write(fd, bytes)) {
        bytes = &bytes[count..];
    }
}

struct PoolHandle {
    calls: Calls,
    submitter: Submitter,
    answers: Arc<AnswerListener>,
}

/// Executors on a cluster, which this process calls directly. They start as calls need them, and stay warm.
/// What they print goes to this process's stdout and stderr.
///
/// It dereferences to a [`Submitter`], which has values, calls that depend on them, and actors.
///
/// Any thread may use it. Dropping it ends the executors, and the calls that have no answer yet.
pub struct Pool(Arc<PoolHandle>);

impl Pool {
    pub(crate) fn start(client: Client, job: &Job) -> Result<Self, Error> {
        let answers = Arc::<AnswerListener>::default();
        let calls = Calls::start(client, job, answers.clone())?;
        Ok(Self(Arc::new(PoolHandle { submitter: calls.submitter(), calls, answers })))
    }

    /// Starts a call, without waiting.
    pub fn call(&self, input: impl AsRef<[u8]> + Send + 'static) -> Call {
        let state = self.0.calls.submit(input).map_or_else(CallState::Failed, CallState::Pending);
        Call { pool: self.0.clone(), state }
    }

    /// Offers bytes that many calls need. An executor can fetch them once, and keep them.
    pub fn share(&self, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Blob, CallError> {
        self.0.calls.share(bytes)
    }

    /// The messages that it has exchanged.
    pub fn traffic(&self) -> Traffic {
        self.0.calls.traffic()
    }
}

impl Deref for Pool {
    type Target = Submitter;

    fn deref(&self) -> &Submitter {
        &self.0.submitter
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.calls.close();
    }
}

enum CallState {
    Pending(u64),
    Failed(CallError),
    Taken,
}

/// A call's answer, to come. [Wait](Self::wait) for it on a thread, or await it on any runtime. The call runs even
/// if this is dropped.
pub struct Call {
    pool: Arc<PoolHandle>,
    state: CallState,
}

impl Call {
    /// Blocks until the call has ended.
    pub fn wait(mut self) -> Result<Vec<u8>, CallError> {
        self.wait_until(None).expect("a wait with no deadline ends with an answer")
    }

    /// Blocks until the call has ended, or gives it back when the time is up.
    pub fn wait_timeout(mut self, time: Duration) -> Result<Result<Vec<u8>, CallError>, Self> {
        self.wait_until(Instant::now().checked_add(time)).ok_or(self)
    }

    /// Cancels it if it has not started, and returns whether it did. That can take an exchange with its agent.
    pub fn cancel(&mut self) -> bool {
        if let CallState::Pending(index) = self.state
            && !self.pool.calls.cancel(&[index], false).is_empty()
        {
            locked(&self.pool.answers.0).by_index.remove(&index);
            self.state = CallState::Failed(CallError::Canceled);
        }
        matches!(self.state, CallState::Failed(CallError::Canceled))
    }

    fn wait_until(&mut self, deadline: Option<Instant>) -> Option<CallAnswer> {
        let mut seen = None;
        loop {
            if let Some(answer) = self.take(None) {
                return Some(answer);
            }
            if let Some(seen) = seen {
                let left = deadline
                    .map_or(Some(Duration::MAX), |deadline| deadline.checked_duration_since(Instant::now()));
                self.pool.calls.wait(seen, left?);
            }
            seen = Some(self.pool.calls.round());
        }
    }

    fn take(&mut self, waker: Option<&Waker>) -> Option<CallAnswer> {
        let index = match std::mem::replace(&mut self.state, CallState::Taken) {
            CallState::Pending(index) => index,
            CallState::Failed(error) => return Some(Err(error)),
            CallState::Taken => panic!("a call was polled after it had ended"),
        };
        let mut table = locked(&self.pool.answers.0);
        match (table.by_index.remove(&index), &table.closed) {
            (Some(CallProgress::Answered(answer)), _) => Some(answer),
            (_, Some(why)) => Some(Err(CallError::Closed(why.clone()))),
            (_, None) => {
                table.by_index.extend(waker.map(|waker| (index, CallProgress::Polled(waker.clone()))));
                self.state = CallState::Pending(index);
                None
            }
        }
    }
}

impl Future for Call {
    type Output = Result<Vec<u8>, CallError>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.take(Some(context.waker())).map(Poll::Ready).unwrap_or_else(|| {
            self.pool.calls.hurry();
            Poll::Pending
        })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        if let CallState::Pending(index) = self.state {
            match locked(&self.pool.answers.0).by_index.entry(index) {
                Entry::Occupied(place) if matches!(place.get(), CallProgress::Answered(_)) => {
                    _ = place.remove()
                }
                entry => _ = entry.insert_entry(CallProgress::Dropped),
            }
        }
    }
}

impl std::fmt::Debug for Call {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Call").finish_non_exhaustive()
    }
}
