//! Carries out the first shard's orders to write and to read, one after another.

use std::collections::BTreeSet;
use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::OutputPage;
use kaon_schema::{Chunk, JobId, Message, Report, Template};

use super::output::Output;
use super::reads::{self, Read, ResultsRead};
use super::rows::{Ending, Kind, Part, Results, ServicePart};
use super::{Change, Loaded, SegmentStore, Store, StoreError, load};
use crate::shard::{Letter, Mail};

/// One part of a commit, as the shard sees it.
pub(crate) enum Write {
    /// With the job that it belongs to, if any.
    Row(Option<JobId>, Change),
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

impl Write {
    pub fn job(&self) -> Option<JobId> {
        match *self {
            Self::Row(job, _) => job,
            Self::Results { job, .. } | Self::Chunk(job, _) | Self::Forget(job) => Some(job),
        }
    }
}

/// What the first shard wants of the store.
pub struct Order(pub(crate) Work);

pub(crate) enum Work {
    Commit(Vec<Write>),
    Read(Read),
    /// Nothing more comes.
    Close,
}

pub(crate) enum Reply {
    Committed,
    /// The writes come back, to be tried again.
    Failed(Vec<Write>, StoreError),
    Template(JobId, Result<Arc<Template>, StoreError>),
    /// From the index that is given.
    Inputs(JobId, Result<(u64, Vec<Vec<u8>>), StoreError>),
    Results(ConnId, Result<Box<ResultsRead>, StoreError>),
    Output(ConnId, Result<OutputPage, StoreError>),
}

/// Has the store and the segment store. Dropping it closes them.
pub struct StoreWorker {
    store: Box<dyn Store>,
    output: Output,
}

impl StoreWorker {
    pub(crate) fn open(
        mut store: Box<dyn Store>,
        segment_store: Box<dyn SegmentStore>,
        epoch: u32,
        keep_output_bytes: u64,
    ) -> Result<(Self, Loaded), StoreError> {
        let opened = load::load(&mut *store, epoch).and_then(|loaded| {
            Ok((Output::open(segment_store, keep_output_bytes, &loaded.segment_uses)?, loaded))
        });
        // A master that was overtaken meanwhile must not take its successor's work for damage.
        store.confirm()?;
        opened.map(|(output, loaded)| (Self { store, output }, loaded))
    }

    /// Returns the answer for the first shard, or none after the last order, or once the store is another's.
    pub fn carry_out(&mut self, order: Order) -> Option<Mail> {
        let reply = match order.0 {
            Work::Close => return None,
            Work::Read(read) => reads::answer(read, &mut *self.store, &mut self.output),
            Work::Commit(writes) => match self.commit(&writes) {
                Ok(()) => Reply::Committed,
                Err(_) if self.store.is_taken() => return None,
                Err(error) => {
                    self.output.on_failed();
                    Reply::Failed(writes, error)
                }
            },
        };
        Some(Letter::Store(reply).into())
    }

    /// For when no order waits.
    pub fn tidy(&mut self) {
        self.store.compact().unwrap_or_else(|error| tracing::warn!("can't compact {error}"));
    }

    /// The owner of each stored job or service that has a bundle, and that bundle's digest.
    pub(crate) fn bundles(&mut self) -> Result<BTreeSet<(String, String)>, StoreError> {
        // A job's description comes ahead of its standing, which has the files of a retry.
        let (mut bundles, mut owner, mut first) = (BTreeSet::new(), String::new(), String::new());
        Kind::Job.scan(&mut *self.store, &[], &[], |[_], part| {
            match part {
                Part::Description(description) => (owner, first) = (description.owner.0, description.bundle),
                Part::Standing(standing) => {
                    let digest = standing.bundle.map_or(std::mem::take(&mut first), |(digest, _)| digest);
                    bundles.extend((!digest.is_empty()).then(|| (owner.clone(), digest)));
                }
                Part::Template(_) => {}
            }
            true
        })?;
        // A service's course comes ahead of its versions.
        Kind::Service.scan(&mut *self.store, &[], &[], |[_, _], part| {
            match part {
                ServicePart::Course(course) => owner = course.owner.0,
                ServicePart::Version(frame) => {
                    if let Ok(Message::ApplyService(version)) = kaon_schema::decode(&frame) {
                        bundles.extend(
                            version.template.bundle.iter().map(|it| (owner.clone(), it.digest.clone())),
                        );
                    }
                }
            }
            true
        })?;
        Ok(bundles)
    }

    fn commit(&mut self, writes: &[Write]) -> Result<(), StoreError> {
        let (mut changes, mut forgotten) = (Vec::new(), Vec::new());
        for write in writes {
            match write {
                Write::Row(_, change) => changes.push(change.clone()),
                Write::Results { job, number, agent, reports } => {
                    let outputs: Vec<&[u8]> =
                        reports.iter().flat_map(|it| [&it.stdout[..], &it.stderr]).collect();
                    let (results, output) =
                        (reports.iter().map(Ending::new).collect(), self.output.add(*job, &outputs.concat()));
                    changes.push(
                        Kind::Results
                            .put(&[job.0, *number], &Results { agent: agent.clone(), results, output }),
                    );
                }
                Write::Chunk(job, Chunk { index, attempt, stream, bytes, offset }) => {
                    let key = [job.0, *index, (*attempt).into(), *stream as u64, *offset];
                    changes.extend(self.output.add(*job, bytes).map(|extent| Kind::Chunk.put(&key, &extent)));
                }
                Write::Forget(job) => forgotten.push(*job),
            }
        }
        changes.extend(
            self.output
                .newcomers
                .iter()
                .map(|job| Kind::Segment.put(&[job.0, self.output.open_segment()], &())),
        );
        changes.extend(forgotten.iter().flat_map(|job| Kind::OF_JOBS.map(|kind| kind.delete(&[job.0]))));
        self.output.write()?;
        self.store.commit(&changes)?;
        self.output.on_committed(&forgotten);
        Ok(())
    }
}
