//! Runs the first shard's reads and commits, one after another.

use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::OutputPage;
use kaon_schema::{Chunk, JobId, Report, Template};

use super::output::OutputLog;
use super::reads::{self, ResultsRead, StoreRead};
use super::rows::{ResultBatch, RowKind, StoredResult};
use super::{LoadedState, SegmentStore, Store, StoreChange, StoreError, load};

/// One part of a commit, as the shard sees it.
pub(crate) enum StoreWrite {
    /// With the job that it belongs to, if any.
    Row(Option<JobId>, StoreChange),
    /// The last of them has this number.
    Results {
        job: JobId,
        number: u64,
        agent: String,
        reports: Vec<Report>,
    },
    Chunk(JobId, Chunk),
    Forget(JobId),
}

impl StoreWrite {
    pub fn job(&self) -> Option<JobId> {
        match *self {
            Self::Row(job, _) => job,
            Self::Results { job, .. } | Self::Chunk(job, _) | Self::Forget(job) => Some(job),
        }
    }
}

/// A request from the first shard to the store worker.
pub struct StoreRequest(pub(crate) StoreOp);

pub(crate) enum StoreOp {
    Commit(Vec<StoreWrite>),
    Read(StoreRead),
    /// Nothing more comes.
    Close,
}

pub(crate) enum StoreReply {
    Committed,
    /// The writes come back, to be tried again.
    Failed(Vec<StoreWrite>, StoreError),
    Template(JobId, Result<Arc<Template>, StoreError>),
    /// From the index that is given.
    Inputs(JobId, Result<(u64, Vec<Vec<u8>>), StoreError>),
    Results(ConnId, Result<Box<ResultsRead>, StoreError>),
    Output(ConnId, Result<OutputPage, StoreError>),
}

/// The worker's answer to a [`StoreRequest`], which converts into mail for the first shard.
pub struct StoreAnswer(pub(crate) StoreReply);

/// Owns the store and the segment store. Dropping it closes them.
pub struct StoreWorker {
    store: Box<dyn Store>,
    output: OutputLog,
}

impl StoreWorker {
    pub(crate) fn open(
        mut store: Box<dyn Store>,
        segment_store: Box<dyn SegmentStore>,
        epoch: u32,
        keep_output_bytes: u64,
    ) -> Result<(Self, LoadedState), StoreError> {
        let opened = load::load(&mut *store, epoch).and_then(|loaded| {
            Ok((OutputLog::open(segment_store, keep_output_bytes, &loaded.segment_uses)?, loaded))
        });
        // A master that was overtaken meanwhile must not take its successor's work for damage.
        store.confirm()?;
        opened.map(|(output, loaded)| (Self { store, output }, loaded))
    }

    /// Runs one request. Returns `None` after the last one, or once another master has taken over the store.
    pub fn carry_out(&mut self, order: StoreRequest) -> Option<StoreAnswer> {
        let reply = match order.0 {
            StoreOp::Close => return None,
            StoreOp::Read(read) => reads::answer(read, &mut *self.store, &mut self.output),
            StoreOp::Commit(writes) => match self.commit(&writes) {
                Ok(()) => StoreReply::Committed,
                Err(_) if self.store.is_taken_over() => return None,
                Err(error) => {
                    self.output.on_failed();
                    StoreReply::Failed(writes, error)
                }
            },
        };
        Some(StoreAnswer(reply))
    }

    /// Compacts the store if that is due. Call it when no request is waiting.
    pub fn tidy(&mut self) {
        self.store.compact().unwrap_or_else(|error| tracing::warn!("can't compact {error}"));
    }

    /// For the blob service, which keeps rows of its own.
    pub(crate) fn store(&mut self) -> &mut dyn Store {
        &mut *self.store
    }

    fn commit(&mut self, writes: &[StoreWrite]) -> Result<(), StoreError> {
        let (mut changes, mut forgotten) = (Vec::new(), Vec::new());
        for write in writes {
            match write {
                StoreWrite::Row(_, change) => changes.push(change.clone()),
                StoreWrite::Results { job, number, agent, reports } => {
                    let outputs: Vec<&[u8]> =
                        reports.iter().flat_map(|it| [&it.stdout[..], &it.stderr]).collect();
                    let batch = ResultBatch {
                        agent: agent.clone(),
                        results: reports.iter().map(StoredResult::new).collect(),
                        output: self.output.add(*job, &outputs.concat()),
                    };
                    changes.push(RowKind::Results.put(&[job.0, *number], &batch));
                }
                StoreWrite::Chunk(job, Chunk { index, attempt, stream, bytes, offset, is_of_files }) => {
                    let stream = if *is_of_files { super::reads::FILES_STREAM } else { *stream as u64 };
                    let key = [job.0, *index, (*attempt).into(), stream, *offset];
                    if let Some(extent) = self.output.add(*job, bytes) {
                        changes.push(RowKind::Chunk.put(&key, &extent));
                    }
                }
                StoreWrite::Forget(job) => forgotten.push(*job),
            }
        }
        for job in &self.output.new_jobs {
            changes.push(RowKind::Segment.put(&[job.0, self.output.open_segment()], &()));
        }
        changes.extend(forgotten.iter().flat_map(|job| RowKind::OF_JOBS.map(|kind| kind.delete(&[job.0]))));
        self.output.write()?;
        self.store.commit(&changes)?;
        self.output.on_committed(&forgotten);
        Ok(())
    }
}
