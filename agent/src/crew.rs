//! How launchers' questions are served: one thread takes them in, and slow ones go to threads that last while needed.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

/// The most jobs that are under way at once.
const MOST_THREADS: usize = 8;

type Job = Box<dyn FnOnce() + Send>;

/// The jobs that wait for a thread, and how many threads there are. Leases bound the jobs: each waits for one answer.
#[derive(Clone, Default)]
pub(crate) struct Crew(Arc<Mutex<(VecDeque<Job>, usize)>>);

impl Crew {
    /// Where no thread can be had, the caller does the job itself.
    pub fn take_up(&self, job: impl FnOnce() + Send + 'static) {
        let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        state.0.push_back(Box::new(job));
        if state.1 < MOST_THREADS {
            state.1 += 1;
            drop(state);
            let crew = self.clone();
            if kaon_runtime::spawn_pinned("fetch".into(), None, move || crew.work()).is_err() {
                self.work();
            }
        }
    }

    fn work(&self) {
        let next = || {
            let mut state = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            state.1 -= usize::from(state.0.is_empty());
            state.0.pop_front()
        };
        std::iter::from_fn(next).for_each(|job| job());
    }
}

/// Takes up questions for the rest of the process's life, and collects often enough for what is kept for `keep`.
pub(crate) fn serve<Q>(
    questions: &Receiver<Vec<Q>>,
    keep: Duration,
    mut take_up: impl FnMut(Q),
    collect: impl Fn(),
) {
    let interval = (keep / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600));
    let mut next_collection = Instant::now() + interval;
    loop {
        match questions.recv_timeout(next_collection.saturating_duration_since(Instant::now())) {
            Ok(batch) => batch.into_iter().for_each(&mut take_up),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
        if next_collection <= Instant::now() {
            collect();
            next_collection = Instant::now() + interval;
        }
    }
}
