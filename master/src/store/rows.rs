//! The stored format. A key is a [`Kind`] and big-endian numbers. A value is a row in postcard's encoding, and then
//! the CRC-32 of the key and that. Postcard has no optional fields: any change here is a new [`FORMAT`], and
//! a field can be added only at the end of a row, as one that [`may_be_absent`].

use kaon_schema::message::{Role, UserInfo};
use kaon_schema::{Amount, Constraint, JobId, MilliCpus, Named, Outcome, Policy, Report, Resources};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};

use super::{Change, Store, StoreError, Write};
use crate::users::{ADMIN, User};

/// The version of what this build writes. It reads the earlier ones as they are.
pub(crate) const FORMAT: u32 = 3;

/// A key's first byte. Each says what follows it in the key, and what the row is.
#[derive(Clone, Copy, Debug)]
#[repr(u8)]
pub(crate) enum Kind {
    /// Nothing: the format's version.
    Format = b'V',
    /// Nothing: an id that no job which was forgotten is above.
    LastJob = b'N',
    /// Nothing: the epoch of the last start. Ids and the numbers of results are counted under it.
    Epoch = b'E',
    /// An agent's id: its [`Stay`].
    Stay = b'A',
    /// A job, as in all that follow, and the number of a [`Part`]: that part.
    Job = b'J',
    /// And the index after the last: some of its inputs.
    Inputs = b'I',
    /// And a page's number: [`Run`]s.
    Marks = b'M',
    /// And the number of the last: some [`Results`].
    Results = b'R',
    /// And an index, an attempt, a stream and an offset: an [`Extent`].
    Chunk = b'C',
    /// And a segment that has output of it: nothing.
    Segment = b'S',
    /// A service and 0, or one of its versions: that [`ServicePart`].
    Service = b'K',
    /// The [number of](number_of) a drained agent's name: that name.
    Drained = b'D',
    /// The number of a user's name: their [`Bearer`].
    User = b'U',
    /// A segment and an offset: the bytes that end there. Only a [`RowSegmentStore`](super::RowSegmentStore) has this kind and the next.
    Piece = b'p',
    /// A segment: its size.
    Size = b's',
}

impl Kind {
    pub const OF_JOBS: [Self; 6] =
        [Self::Job, Self::Inputs, Self::Marks, Self::Results, Self::Chunk, Self::Segment];

    pub fn key(self, numbers: &[u64]) -> Vec<u8> {
        [self as u8].into_iter().chain(numbers.iter().flat_map(|number| number.to_be_bytes())).collect()
    }

    /// Above every key that starts with these numbers.
    pub fn end(self, numbers: &[u64]) -> Vec<u8> {
        [&self.key(numbers)[..], &[u8::MAX; 41]].concat()
    }

    pub fn put(self, numbers: &[u64], row: &impl Serialize) -> Change {
        let key = self.key(numbers);
        let mut value = postcard::to_stdvec(row).expect("rows are plain data");
        value.extend(checksum(&key, &value));
        Change::Put(key, value)
    }

    /// Deletes every row whose key starts with these numbers.
    pub fn delete(self, numbers: &[u64]) -> Change {
        Change::Delete(self.key(numbers), self.end(numbers))
    }

    /// Visits the rows whose keys start with `prefix`, from the one in which `from` follows that, until `visit` says
    /// to stop. It gets the first `N` numbers of each key.
    pub fn scan<T: DeserializeOwned, const N: usize>(
        self,
        store: &mut dyn Store,
        prefix: &[u64],
        from: &[u64],
        mut visit: impl FnMut([u64; N], T) -> bool,
    ) -> Result<(), StoreError> {
        let name = store.name();
        store.scan(&self.key(&[prefix, from].concat()), &self.end(prefix), &mut |key, value| {
            let numbers = key
                .get(1..)
                .and_then(|numbers| numbers.as_chunks().0.first_chunk())
                .map(|it| it.map(u64::from_be_bytes));
            let body = value.split_last_chunk().filter(|(body, sum)| **sum == checksum(key, body));
            match numbers.zip(body.and_then(|(body, _)| postcard::from_bytes(body).ok())) {
                Some((numbers, row)) => Ok(visit(numbers, row)),
                None => Err(StoreError::new(format!("{name} is damaged, in a row of the kind {self:?}"))),
            }
        })
    }

    /// Visits the first number in the key of every row.
    pub fn scan_keys(self, store: &mut dyn Store, mut visit: impl FnMut(u64)) -> Result<(), StoreError> {
        store.scan_keys(&self.key(&[]), &self.end(&[]), &mut |key, _| {
            key[1..].first_chunk().into_iter().for_each(|&number| visit(u64::from_be_bytes(number)));
            Ok(true)
        })
    }
}

/// What stands for a name in a key: the start of its SHA-256.
pub(crate) fn number_of(name: &str) -> u64 {
    u64::from_str_radix(&kaon_runtime::tls::fingerprint(name)[..16], 16).expect("a fingerprint is hex")
}

/// A row of an earlier format ends before such a field. Its checksum shows that it was not cut short.
fn may_be_absent<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(rest: D) -> Result<T, D::Error> {
    Ok(T::deserialize(rest).unwrap_or_default())
}

/// The name of the user that something belongs to. In format 1 there was only the admin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Owner(pub String);

impl Default for Owner {
    fn default() -> Self {
        Self(ADMIN.into())
    }
}

/// A user, with the SHA-256 of their token.
#[derive(Serialize, Deserialize)]
pub(crate) struct Bearer {
    name: String,
    fingerprint: String,
    role: u8,
    unix_user: String,
    weight: u32,
    quota: Vec<(String, u64)>,
    #[serde(deserialize_with = "may_be_absent")]
    default_mem_bytes: u64,
}

impl Bearer {
    pub fn new(user: &User) -> Self {
        let UserInfo { name, role, unix_user, weight, quota, default_mem_bytes } = user.info.clone();
        let quota = quota.into_iter().map(|it| (it.name, it.count)).collect();
        Self {
            name,
            fingerprint: user.fingerprint.clone(),
            role: role as u8,
            unix_user,
            weight,
            quota,
            default_mem_bytes,
        }
    }

    /// `None` if it makes no sense.
    pub fn into_user(self) -> Option<User> {
        let Self { name, fingerprint, role, unix_user, weight, quota, default_mem_bytes } = self;
        let quota = quota.into_iter().map(|(name, count)| Amount { name, count }).collect();
        User::new(
            UserInfo {
                name,
                role: *Role::ALL.get(usize::from(role))?,
                unix_user,
                weight,
                quota,
                default_mem_bytes,
            },
            fingerprint,
        )
        .ok()
    }
}

/// What ends a value.
pub fn checksum(key: &[u8], body: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

/// What a submission writes. The parts are neighbours, so that its commit touches few pages.
#[derive(Serialize, Deserialize)]
pub(crate) enum Part {
    Description(Description),
    Standing(Standing),
    /// An `Assign` frame of the protocol.
    Template(Vec<u8>),
}

impl Part {
    pub const TEMPLATE: u64 = 2;

    pub fn put(&self, job: JobId) -> Write {
        let number = match self {
            Self::Description(_) => 0,
            Self::Standing(_) => 1,
            Self::Template(_) => Self::TEMPLATE,
        };
        Write::Row(Some(job), Kind::Job.put(&[job.0, number], self))
    }
}

/// One of a service's rows.
#[derive(Serialize, Deserialize)]
pub(crate) enum ServicePart {
    Course(Course),
    /// An `ApplyService` frame of the protocol.
    Version(Vec<u8>),
}

/// What a service is meant to be. With this row, it exists.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Course {
    pub instances: u32,
    pub is_stopped: bool,
    /// The newest version, and the last that ran well. Only these two are stored.
    pub target: u32,
    pub stable: Option<u32>,
    /// Why the update from the one to the other was given up.
    pub halt: Option<String>,
    #[serde(deserialize_with = "may_be_absent")]
    pub owner: Owner,
}

/// An agent that tasks may have been sent to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Stay {
    pub name: String,
    pub identity: u64,
    pub incarnation: u64,
}

/// What never changes of a job. With this row, the job exists.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Description {
    pub name: String,
    pub key: String,
    pub command: String,
    /// The first index, the step and the count of each.
    pub ranges: Vec<[u64; 3]>,
    pub has_inputs: bool,
    pub submitted_us: u64,
    #[serde(deserialize_with = "may_be_absent")]
    pub owner: Owner,
    #[serde(deserialize_with = "may_be_absent")]
    pub has_named_inputs: bool,
    /// The digest of the files that it was sent with, if any.
    #[serde(deserialize_with = "may_be_absent")]
    pub bundle: String,
    #[serde(deserialize_with = "may_be_absent")]
    pub after: Vec<After>,
    /// Of a step: the job that stands for its graph, and has no tasks of its own. That has the lower id.
    #[serde(deserialize_with = "may_be_absent")]
    pub graph: Option<u64>,
}

/// A job that must succeed first: all of it, or for each task the one at the same position.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct After {
    pub job: u64,
    pub by_index: bool,
}

/// What a cancel, a retry or its end changes of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub milli_cpus: u64,
    pub mem_bytes: u64,
    pub retries: u32,
    pub max_failures: Option<u64>,
    pub max_running: Option<u32>,
    pub at_most_once: bool,
    pub timeout_us: Option<u64>,
    pub round: u32,
    /// When that round began, from the job's submission.
    pub round_us: u64,
    pub is_canceled: bool,
    pub end: Option<End>,
    #[serde(deserialize_with = "may_be_absent")]
    pub priority: i32,
    #[serde(deserialize_with = "may_be_absent")]
    named: Vec<(String, u32)>,
    /// Each label, and whether it is negated. If there are any, they replace the template's.
    #[serde(deserialize_with = "may_be_absent")]
    on: Vec<(String, bool)>,
    /// Its client's record of the files that were last sent for it.
    #[serde(deserialize_with = "may_be_absent")]
    pub manifest: Vec<u8>,
    /// The digest and the size of the files that a retry sent. They replace the template's.
    #[serde(deserialize_with = "may_be_absent")]
    pub bundle: Option<(String, u64)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct End {
    pub at_us: u64,
    /// The outcome of the tasks that have no result of their own, and why.
    pub rest: u8,
    pub message: String,
}

impl Standing {
    pub fn new(policy: &Policy, timeout_us: Option<u64>) -> Self {
        let Policy { needs, retries, max_failures, max_running, at_most_once, priority } = *policy;
        let (milli_cpus, mem_bytes) = (needs.milli_cpus.0, needs.mem_bytes);
        Self {
            milli_cpus,
            mem_bytes,
            retries,
            max_failures,
            max_running,
            at_most_once,
            timeout_us,
            round: 0,
            round_us: 0,
            is_canceled: false,
            end: None,
            priority,
            named: needs.named.iter().map(|(kind, count)| (kind.name().into(), count)).collect(),
            on: Vec::new(),
            manifest: Vec::new(),
            bundle: None,
        }
    }

    pub fn policy(&self) -> Policy {
        let Self {
            milli_cpus, mem_bytes, retries, max_failures, max_running, at_most_once, priority, ..
        } = *self;
        let named = self.named.iter().filter_map(|(name, count)| Some((name.parse().ok()?, *count)));
        let needs = Resources {
            milli_cpus: MilliCpus(milli_cpus),
            mem_bytes,
            named: Named::new(named).unwrap_or_default(),
        };
        Policy { needs, retries, max_failures, max_running, at_most_once, priority }
    }

    /// The conditions that a retry gave it, if one did.
    pub fn on(&self) -> Option<Vec<Constraint>> {
        let constraint =
            |(label, negated): &(String, bool)| Constraint { label: label.clone(), negated: *negated };
        (!self.on.is_empty()).then(|| self.on.iter().map(constraint).collect())
    }

    /// With none, it keeps its own.
    pub fn set_on(&mut self, on: &[Constraint]) {
        if !on.is_empty() {
            self.on = on.iter().map(|it| (it.label.clone(), it.negated)).collect();
        }
    }
}

pub(crate) fn outcome(number: u8) -> Outcome {
    Outcome::ALL.get(usize::from(number)).copied().unwrap_or(Outcome::Lost)
}

/// Neighbours among a job's tasks that stand alike. `skipped` tasks that have never been sent lie before them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub skipped: u16,
    pub count: u16,
    pub state: u8,
    pub attempt: u32,
    pub retries_used: u32,
    pub crashes: u32,
    pub agent: u64,
}

/// A place in a segment.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub segment: u64,
    pub offset: u64,
    pub bytes: u32,
    pub checksum: u32,
}

/// Results from one agent, and the output that came in their reports, one after another.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Results {
    pub agent: String,
    pub results: Vec<Ending>,
    pub output: Option<Extent>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub index: u64,
    attempt: u32,
    outcome: u8,
    exit_code: Option<u8>,
    signal: Option<u8>,
    message: String,
    /// `queued_us`, `spawned_ns`, `run_us`, `cpu_us` and `max_rss_bytes`.
    measures: [u64; 5],
    /// `submitted_us`, `leased_us`, `sent_us`, `received_us`, `spawned_us` and `reported_us`.
    stages: [u64; 6],
    /// Of stdout and stderr: what went in chunks, and what in the report.
    offsets: [u64; 2],
    pub output_bytes: [u32; 2],
}

impl Ending {
    pub fn new(report: &Report) -> Self {
        let Report { index, attempt, exit_code, signal, .. } = *report;
        Self {
            index,
            attempt,
            outcome: report.outcome as u8,
            exit_code,
            signal,
            message: report.message.clone(),
            measures: [
                report.queued_us,
                report.spawned_ns,
                report.run_us,
                report.cpu_us,
                report.max_rss_bytes,
            ],
            stages: [
                report.submitted_us,
                report.leased_us,
                report.sent_us,
                report.received_us,
                report.spawned_us,
                report.reported_us,
            ],
            offsets: [report.stdout_offset, report.stderr_offset],
            output_bytes: [report.stdout.len() as u32, report.stderr.len() as u32],
        }
    }

    /// Without its output.
    pub fn into_report(self) -> Report {
        let Self {
            index, attempt, exit_code, signal, message, offsets: [stdout_offset, stderr_offset], ..
        } = self;
        let [queued_us, spawned_ns, run_us, cpu_us, max_rss_bytes] = self.measures;
        let [submitted_us, leased_us, sent_us, received_us, spawned_us, reported_us] = self.stages;
        let outcome = outcome(self.outcome);
        Report {
            index,
            attempt,
            outcome,
            exit_code,
            signal,
            message,
            queued_us,
            spawned_ns,
            run_us,
            cpu_us,
            max_rss_bytes,
            stdout_offset,
            stderr_offset,
            submitted_us,
            leased_us,
            sent_us,
            received_us,
            spawned_us,
            reported_us,
            ..Report::default()
        }
    }
}
