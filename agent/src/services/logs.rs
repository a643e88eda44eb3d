//! The thread that keeps what instances write. A log is a few files, `v1/SERVICE/INDEX.STREAM/OFFSET`, each named for
//! the place of its first byte in all that the index has written here.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_runtime::Sender;
use kaon_schema::message::{LogPiece, ReadLog, Window};
use kaon_schema::{JobId, LeaseId, Stream, limits};

use crate::shard::Mail;

const FILE_BYTES: u64 = 4 << 20;
const FILES: usize = 4;
const MOST_OPEN: usize = 256;
/// How long a log is kept after its index has left.
const KEPT: Duration = Duration::from_secs(7 * 86_400);
/// How often the thread is told which indexes are here.
pub(crate) const SWEEP_INTERVAL: Duration = Duration::from_secs(3600);

/// One stream of one index.
#[derive(Clone, Copy, Debug)]
pub struct Log {
    pub(crate) service: JobId,
    pub(crate) index: u64,
    pub(crate) stream: Stream,
}

/// What the supervisor wants of the logs.
#[derive(Debug)]
#[allow(missing_docs)]
pub enum Chore {
    /// The lease gets its credit once the bytes are written, which bounds what waits here.
    Append {
        log: Log,
        bytes: Vec<u8>,
        lease: LeaseId,
        credit: u64,
    },
    Read(ReadLog),
    /// Deletes the old logs of all indexes but these.
    Sweep(Vec<(JobId, u64)>),
}

/// A log's newest file, and the offsets of its start and its end.
struct Tail {
    file: File,
    start: u64,
    end: u64,
}

pub(crate) struct Logs {
    dir: PathBuf,
    open: BTreeMap<PathBuf, Tail>,
    last_complaint: Option<Instant>,
}

impl Logs {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.join("v1"), open: BTreeMap::new(), last_complaint: None }
    }

    /// Serves for the rest of the process's life.
    pub fn run(mut self, chores: &Receiver<Vec<Chore>>, mut home: Sender<Mail>) {
        loop {
            let batch = match chores.recv_timeout(2 * SWEEP_INTERVAL) {
                Ok(batch) => batch,
                // A supervisor with no instance says nothing.
                Err(RecvTimeoutError::Timeout) => vec![Chore::Sweep(Vec::new())],
                Err(RecvTimeoutError::Disconnected) => return,
            };
            batch.into_iter().filter_map(|chore| self.carry_out(chore)).for_each(|answer| home.push(answer));
            home.flush_blocking();
        }
    }

    fn carry_out(&mut self, chore: Chore) -> Option<Mail> {
        match chore {
            Chore::Append { log, bytes, lease, credit } => {
                // A full disk costs a service its log, and must not stop it.
                if let Err(error) = self.append(log, &bytes)
                    && self.last_complaint.is_none_or(|last| last.elapsed() > Duration::from_secs(60))
                {
                    self.last_complaint = Some(Instant::now());
                    tracing::error!(%error, "services' output is lost until {} can be written", self.dir.display());
                }
                Some(Mail::ForLauncher(Window { lease, bytes: credit }.into()))
            }
            Chore::Read(ReadLog { service, index, stream, offset, ticket, .. }) => {
                let piece = match read(&self.path(Log { service, index, stream }), offset) {
                    Ok((offset, bytes)) => LogPiece { offset, bytes, ticket, error: String::new() },
                    Err(error) => LogPiece {
                        error: format!("can't read its log: {error}"),
                        ticket,
                        ..LogPiece::default()
                    },
                };
                Some(Mail::ForStore(piece.into()))
            }
            Chore::Sweep(present) => {
                self.sweep(&present, KEPT);
                None
            }
        }
    }

    fn append(&mut self, log: Log, bytes: &[u8]) -> io::Result<()> {
        let dir = self.path(log);
        let mut tail = match self.open.remove(&dir) {
            Some(tail) => tail,
            None => {
                DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
                open_tail(&dir, starts(&dir)?.pop().unwrap_or(0))?
            }
        };
        if tail.end - tail.start >= FILE_BYTES {
            tail = open_tail(&dir, tail.end)?;
            starts(&dir)?
                .iter()
                .rev()
                .skip(FILES)
                .try_for_each(|start| fs::remove_file(dir.join(start.to_string())))?;
        }
        tail.file.write_all(bytes)?;
        tail.end += bytes.len() as u64;
        if self.open.len() >= most_open() {
            self.open.pop_first();
        }
        self.open.insert(dir, tail);
        Ok(())
    }

    /// A log's directory is touched for as long as its index is present.
    fn sweep(&mut self, present: &[(JobId, u64)], kept: Duration) {
        self.open.clear();
        for &(service, index) in present {
            for stream in [Stream::Stdout, Stream::Stderr] {
                let _ = File::open(self.path(Log { service, index, stream }))
                    .and_then(|dir| dir.set_modified(std::time::SystemTime::now()));
            }
        }
        let children = |dir: &Path| {
            Vec::from_iter(fs::read_dir(dir).into_iter().flatten().flatten().map(|it| it.path()))
        };
        let is_old = |log: &PathBuf| {
            fs::metadata(log)
                .and_then(|it| it.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > kept))
        };
        for service in children(&self.dir) {
            children(&service).into_iter().filter(is_old).for_each(|log| _ = fs::remove_dir_all(log));
            let _ = fs::remove_dir(service);
        }
    }

    fn path(&self, Log { service, index, stream }: Log) -> PathBuf {
        let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
        self.dir.join(format!("{}/{index}.{stream}", service.0))
    }
}

fn open_tail(dir: &Path, start: u64) -> io::Result<Tail> {
    let file = File::options().create(true).append(true).open(dir.join(start.to_string()))?;
    Ok(Tail { start, end: start.saturating_add(file.metadata()?.len()), file })
}

/// Of a log's files, in order.
fn starts(dir: &Path) -> io::Result<Vec<u64>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let mut starts = Vec::from_iter(entries.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok()));
    starts.sort_unstable();
    Ok(starts)
}

/// Some bytes from `offset`, or from the next that is kept, and where they begin.
fn read(dir: &Path, offset: u64) -> io::Result<(u64, Vec<u8>)> {
    let starts = starts(dir)?;
    for &start in &starts[starts.partition_point(|&start| start <= offset).saturating_sub(1)..] {
        let (file, skipped) = (File::open(dir.join(start.to_string()))?, offset.saturating_sub(start));
        let left = file.metadata()?.len().saturating_sub(skipped);
        if left > 0 {
            let mut bytes = vec![0; left.min(limits::BATCH_BYTES as u64) as usize];
            file.read_exact_at(&mut bytes, skipped)?;
            return Ok((offset.max(start), bytes));
        }
    }
    Ok((offset, Vec::new()))
}

/// Most of the agent's descriptors are left for its other work.
fn most_open() -> usize {
    static MOST: LazyLock<usize> = LazyLock::new(|| {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        limit.map_or(MOST_OPEN, |limit| (limit as usize / 8).clamp(1, MOST_OPEN))
    });
    *MOST
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log(index: u64) -> Log {
        Log { service: JobId(1), index, stream: Stream::Stdout }
    }

    #[test]
    fn a_log_keeps_its_newest_files_and_its_offsets_over_a_restart() {
        let dir = tempfile::tempdir().unwrap();
        for byte in 0..6 {
            Logs::new(dir.path()).append(log(0), &vec![byte; FILE_BYTES as usize]).unwrap();
        }
        let path = Logs::new(dir.path()).path(log(0));
        let first =
            |offset| read(&path, offset).map(|(offset, bytes)| (offset, bytes.first().copied())).unwrap();
        assert_eq!(first(0), (2 * FILE_BYTES, Some(2)));
        assert_eq!(first(5 * FILE_BYTES + 1), (5 * FILE_BYTES + 1, Some(5)));
        assert_eq!(first(u64::MAX), (u64::MAX, None));
    }

    #[test]
    fn only_the_logs_of_indexes_that_left_long_ago_are_deleted() {
        let dir = tempfile::tempdir().unwrap();
        let mut logs = Logs::new(dir.path());
        (0..3).for_each(|index| logs.append(log(index), b"x").unwrap());
        for index in 0..2 {
            File::open(logs.path(log(index))).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        logs.sweep(&[(JobId(1), 0)], KEPT);
        assert_eq!([0, 1, 2].map(|index| logs.path(log(index)).exists()), [true, false, true]);
    }
}
