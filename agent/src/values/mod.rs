//! An agent's store of values: large arguments and results, which stay here until their client frees them.
//!
//! Each value is a file, in memory while there is room and else on disk. The store only hands out descriptors. Executors
//! and clients write and map the files themselves, and an executor fetches from other agents' stores for this one.
//!
//! No shard waits for any of this. Each connection to the store has a thread, and one more does what the shards ask.
//!
//! | Module | Job |
//! |---|---|
//! | `ledger` | Which session has which values, how much memory each user takes, and which file is used again |
//! | `files` | The files, and the locks that show which of them are mapped |
//! | `connection` | One client's or executor's requests |

mod connection;
mod files;
mod ledger;

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_runtime::metrics::{IntGaugeVec, gauges};
use kaon_runtime::{BlockingPool, Link};
use kaon_schema::message::Account;

use self::files::StoreFile;
use self::ledger::{Lookup, Room, StoreLedger};
use crate::provision::Provisioner;

/// The part of an agent's memory that its store may take, unless it is told otherwise.
const DEFAULT_SHARE_PERCENT: u64 = 30;
const MOST_CONNECTIONS: usize = 4096;
/// The most of those that have not shown a secret yet.
const MOST_GREETING: usize = 512;
/// How long a connection may be ahead of its session, which comes by way of a shard.
const SESSION_TIMEOUT: Duration = Duration::from_secs(1);
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How long a new value waits for room on a full disk, and how often it looks.
const FULL_DISK_TIMEOUT: Duration = Duration::from_secs(30);
const FULL_DISK_PAUSE: Duration = Duration::from_millis(50);

static BYTES: LazyLock<IntGaugeVec> =
    LazyLock::new(|| gauges("kaon_agent_store_bytes", "What the store of values takes.", &["place"]));

/// What a shard asks of the store. Each has a session's secret.
pub(crate) enum StoreRequest {
    Open(String, Account),
    Close(String),
    Free(String, Vec<u64>),
}

type LockedLedger<'a> = MutexGuard<'a, StoreLedger<Arc<StoreFile>>>;

pub(crate) struct ValueStore {
    ledger: Mutex<StoreLedger<Arc<StoreFile>>>,
    changed: Condvar,
    provisioner: Arc<Provisioner>,
    threads: BlockingPool,
    greeting: AtomicUsize,
}

/// A file for a new value.
enum NewFile {
    NoSession,
    Yours(Arc<StoreFile>),
    /// The value is there already.
    Exists,
}

impl ValueStore {
    /// Without `capacity_bytes`, it takes a part of `agent_mem_bytes`.
    pub fn new(capacity_bytes: Option<u64>, agent_mem_bytes: u64, provisioner: Arc<Provisioner>) -> Self {
        let capacity = capacity_bytes.unwrap_or(agent_mem_bytes / 100 * DEFAULT_SHARE_PERCENT);
        // Each file in memory takes a descriptor. One on disk takes none.
        let descriptors = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        Self {
            ledger: Mutex::new(StoreLedger::new(capacity, descriptors.unwrap_or(u64::MAX) / 4)),
            changed: Condvar::new(),
            provisioner,
            threads: BlockingPool::new("values", MOST_CONNECTIONS, MOST_GREETING),
            greeting: AtomicUsize::new(0),
        }
    }

    /// Serves a connection on a thread of its own. One that there is no room for is dropped.
    pub fn accept(self: &Arc<Self>, link: Link) {
        if self.greeting.fetch_add(1, Ordering::Relaxed) < MOST_GREETING {
            let store = self.clone();
            if self.threads.spawn(move || connection::serve(&store, link)).is_ok() {
                return;
            }
        }
        self.greeting.fetch_sub(1, Ordering::Relaxed);
    }

    /// Does what the shards ask, and gives back the memory of files that have gone unused.
    pub fn run(&self, requests: &Receiver<Vec<StoreRequest>>) {
        let mut next_sweep = Instant::now();
        loop {
            let time = if self.lock().needs_sweeps() { SWEEP_INTERVAL } else { Duration::MAX };
            let batch = match requests.recv_timeout(time) {
                Err(RecvTimeoutError::Disconnected) => return,
                received => received.unwrap_or_default(),
            };
            let (mut ledger, now) = (self.lock(), Instant::now());
            for request in batch {
                match request {
                    StoreRequest::Open(secret, account) => ledger.open(secret, &account),
                    StoreRequest::Free(secret, keys) => ledger.free(&secret, &keys, now),
                    StoreRequest::Close(secret) => {
                        ledger.close(&secret, now);
                        next_sweep = now;
                    }
                }
            }
            if now >= next_sweep {
                next_sweep = now + SWEEP_INTERVAL / 2;
                ledger.sweep(now);
            }
            self.unlock(ledger);
        }
    }

    fn lock(&self) -> LockedLedger<'_> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Freeing a large file takes milliseconds, so that comes after the lock.
    fn unlock(&self, mut ledger: LockedLedger<'_>) {
        BYTES.with_label_values(&["memory"]).set(ledger.memory_bytes() as i64);
        BYTES.with_label_values(&["disk"]).set(ledger.disk_bytes() as i64);
        let released = std::mem::take(&mut ledger.released);
        drop(ledger);
        drop(released);
        self.changed.notify_all();
    }

    /// Returns whether there is a session with this secret.
    fn wait_for_session(&self, secret: &str) -> bool {
        let waited = self.changed.wait_timeout_while(self.lock(), SESSION_TIMEOUT, |it| !it.is_open(secret));
        waited.unwrap_or_else(PoisonError::into_inner).0.is_open(secret)
    }

    /// Waits while someone writes the value.
    fn settled(&self, secret: &str, key: u64) -> LockedLedger<'_> {
        let is_written = |ledger: &mut StoreLedger<_>| matches!(ledger.look_up(secret, key), Lookup::Writing);
        self.changed.wait_while(self.lock(), is_written).unwrap_or_else(PoisonError::into_inner)
    }

    fn find(&self, secret: &str, key: u64) -> Option<(Arc<StoreFile>, u64)> {
        match self.settled(secret, key).look_up(secret, key) {
            Lookup::Sealed(file, size) => Some((file.clone(), size)),
            Lookup::Writing | Lookup::Absent => None,
        }
    }

    /// Unless the value exists or the session has ended, it is the caller's to [seal](Self::seal), even after an error.
    fn create(&self, secret: &str, key: u64, size: u64) -> io::Result<NewFile> {
        let mut ledger = self.settled(secret, key);
        let room = ledger.create(secret, key, size);
        self.unlock(ledger);
        let file = match room {
            Room::Exists => return Ok(NewFile::Exists),
            Room::NoSession => return Ok(NewFile::NoSession),
            Room::Spare(file) => return Ok(NewFile::Yours(file)),
            Room::Memory(capacity) => StoreFile::in_memory(capacity)?,
            Room::Disk => self.make_disk_file(secret, size)?,
        };
        let file = Arc::new(file);
        self.lock().on_file_made(secret, key, file.clone());
        Ok(NewFile::Yours(file))
    }

    fn make_disk_file(&self, secret: &str, size: u64) -> io::Result<StoreFile> {
        let deadline = Instant::now() + FULL_DISK_TIMEOUT;
        loop {
            let dir = self.provisioner.scratch_folders.spill_dir()?;
            match StoreFile::on_disk(&dir, size) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {}
                made => return made,
            }
            if Instant::now() >= deadline || !self.lock().is_open(secret) {
                return Err(io::Error::other(format!(
                    "the store is full, and so is the disk of {}; keep fewer futures, or give the agent a larger \
                     --store-size or another --scratch-dir",
                    dir.display()
                )));
            }
            std::thread::sleep(FULL_DISK_PAUSE);
        }
    }

    fn seal(&self, secret: &str, keys: &[u64], is_abandoned: bool) {
        let (mut ledger, now) = (self.lock(), Instant::now());
        for &key in keys {
            ledger.seal(secret, key, is_abandoned, now);
        }
        self.unlock(ledger);
    }
}
