//! Threads for work that blocks, so that no shard has to. They start when there is work, and end when there is none.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use super::cores::CpuList;
use super::threads::spawn_pinned;

/// How long a thread waits for more work before it ends.
const IDLE_TIME: Duration = Duration::from_secs(2);

type WorkItem = Box<dyn FnOnce() + Send>;

/// A bounded queue of work, and a bounded number of threads that do it in order. Clones share both.
#[derive(Clone)]
pub struct BlockingPool(Arc<PoolState>);

/// The queue is at its bound, or no thread could be started.
#[derive(Debug, thiserror::Error)]
#[error("too many requests are waiting; try again in a second")]
pub struct PoolFull;

struct PoolState {
    name: &'static str,
    /// A thread would otherwise inherit the one cpu of the shard that started it.
    cpus: Option<CpuList>,
    max_threads: usize,
    max_queued: usize,
    queue: Mutex<WorkQueue>,
    has_work: Condvar,
}

#[derive(Default)]
struct WorkQueue {
    items: VecDeque<WorkItem>,
    threads: usize,
    idle_threads: usize,
}

impl BlockingPool {
    /// Its threads get this name, and run on the cpus that the caller may use now.
    pub fn new(name: &'static str, max_threads: usize, max_queued: usize) -> Self {
        Self(Arc::new(PoolState {
            name,
            cpus: CpuList::allowed().ok(),
            max_threads,
            max_queued,
            queue: Mutex::default(),
            has_work: Condvar::new(),
        }))
    }

    /// Queues the work. It never waits for other work.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) -> Result<(), PoolFull> {
        let mut queue = self.0.lock();
        if queue.items.len() >= self.0.max_queued {
            return Err(PoolFull);
        }
        if queue.idle_threads <= queue.items.len() && queue.threads < self.0.max_threads {
            let state = self.0.clone();
            match spawn_pinned(self.0.name.into(), None, move || state.work()) {
                Ok(_) => queue.threads += 1,
                Err(_) if queue.threads == 0 => return Err(PoolFull),
                Err(_) => {}
            }
        }
        queue.items.push_back(Box::new(work));
        self.0.has_work.notify_one();
        Ok(())
    }
}

impl PoolState {
    fn lock(&self) -> MutexGuard<'_, WorkQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        if let Some(cpus) = &self.cpus {
            // Where this fails, the work is still done.
            let _ = cpus.confine();
        }
        while let Some(item) = self.next_item() {
            item();
        }
    }

    fn next_item(&self) -> Option<WorkItem> {
        let mut queue = self.lock();
        queue.idle_threads += 1;
        let waited = self.has_work.wait_timeout_while(queue, IDLE_TIME, |queue| queue.items.is_empty());
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.idle_threads -= 1;
        let item = queue.items.pop_front();
        if item.is_none() {
            queue.threads -= 1;
        }
        item
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};

    use super::*;

    #[test]
    fn work_from_a_pinned_thread_is_not_confined_to_its_cpu() {
        let pool = BlockingPool::new("test", 1, 1);
        let allowed = CpuList::allowed().unwrap();
        let (report, reported) = mpsc::channel();
        let queue = move || pool.spawn(move || report.send(CpuList::allowed().unwrap()).unwrap()).unwrap();
        spawn_pinned("shard".into(), Some(allowed.0[0]), queue).unwrap();
        assert_eq!(reported.recv().unwrap(), allowed);
    }

    #[test]
    fn a_full_queue_refuses_at_once_and_what_is_in_it_is_still_done() {
        let (pool, (done, finished)) = (BlockingPool::new("test", 2, 3), mpsc::channel());
        let (started, released) = (Arc::new(Barrier::new(3)), Arc::new(Barrier::new(3)));
        for _ in 0..2 {
            let (started, released) = (started.clone(), released.clone());
            pool.spawn(move || _ = (started.wait(), released.wait())).unwrap();
        }
        started.wait();
        let queue = |number: u32| {
            let done = done.clone();
            pool.spawn(move || done.send(number).unwrap()).is_ok()
        };
        assert_eq!([1, 2, 3, 4].map(queue), [true, true, true, false]);
        released.wait();
        assert_eq!(finished.iter().take(3).sum::<u32>(), 6);
    }
}
