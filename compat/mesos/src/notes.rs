//! What the master's gateway and an agent tell each other: JSON, in `Tunnel` messages. As on the wire around it,
//! fields are only ever added, and a note of an unknown kind is passed over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kaon_schema::message::Tunnel;
use kaon_schema::{MilliCpus, Named, Resources, limits};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::scheduler::FrameworkInfo;
use crate::{Bag, ExecutorInfo, Id, Parsed, Raw, State, TaskInfo};

/// The largest call of a scheduler or an executor: two payloads of 50 MB, in base64.
pub const CALL_BYTES: usize = 144 << 20;

/// A framework's user and id. Each user has ids of their own, so none can take over another's framework.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(pub Arc<str>, pub Id);

/// All that a new master needs in order to know a framework.
#[derive(Debug, Serialize, Deserialize)]
pub struct Framework {
    pub key: Key,
    pub info: Parsed<FrameworkInfo>,
}

/// What never changes of a task or an executor.
#[derive(Debug, Serialize, Deserialize)]
pub struct Facts {
    pub id: Id,
    pub name: String,
    pub needs: Bag,
    /// Of a task that has one.
    pub executor: Option<Id>,
    /// Of an executor: its [`digest`](crate::ExecutorInfo::digest).
    pub digest: u64,
    /// Of an executor: what tells it from earlier ones of its id.
    pub serial: u64,
}

impl Facts {
    pub fn of_task(id: &Id, name: &str, needs: Bag, executor: Option<&ExecutorInfo>) -> Self {
        let executor = executor.map(|it| it.executor_id.clone());
        Self { id: id.clone(), name: format!("{name:.255}"), needs, executor, digest: 0, serial: 0 }
    }

    /// The error is for the framework.
    pub fn of_executor(info: &ExecutorInfo, serial: u64) -> Result<Self, String> {
        let name = info.name.as_deref().unwrap_or_default();
        Ok(Self {
            digest: info.digest(),
            serial,
            ..Self::of_task(&info.executor_id, name, info.needs()?, None)
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub framework: Arc<Framework>,
    /// The framework's claims: the firm one, and the revocable one.
    pub claims: [u64; 2],
    pub task: Parsed<TaskInfo>,
    /// The serial of its executor, if that is to be started, and so has been charged.
    pub starts_executor: Option<u64>,
    /// The id that its image has among the imported ones.
    pub pinned: String,
}

/// A status that its agent holds until the framework has acknowledged it.
#[derive(Serialize, Deserialize)]
pub struct Update {
    pub task: Id,
    pub state: State,
    pub uuid: String,
    pub status: Raw,
}

/// Resources to the byte: thousandths of cpus, bytes, and the rest by name.
#[derive(Serialize, Deserialize)]
pub struct Exact(u64, u64, Vec<(String, u32)>);

impl From<Resources> for Exact {
    fn from(Resources { milli_cpus, mem_bytes, named }: Resources) -> Self {
        Self(milli_cpus.0, mem_bytes, named.iter().map(|(kind, count)| (kind.name().into(), count)).collect())
    }
}

impl From<Exact> for Resources {
    fn from(Exact(cpus, mem_bytes, named): Exact) -> Self {
        let named =
            Named::new(named.into_iter().filter_map(|(name, count)| Some((name.parse().ok()?, count))));
        Self { milli_cpus: MilliCpus(cpus), mem_bytes, named: named.unwrap_or_default() }
    }
}

/// From the gateway.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Launch(Box<Launch>),
    Kill { framework: Key, task: Id, grace: Option<Duration> },
    Acknowledge { framework: Key, task: Id, uuid: String },
    Message { framework: Key, executor: Id, data: Raw },
    Shutdown { framework: Key, executor: Id },
}

impl Order {
    /// About what it takes in a tunnel.
    pub fn bytes(&self) -> usize {
        256 + match self {
            Self::Launch(launch) => launch.framework.info.raw.get().len() + launch.task.raw.get().len(),
            Self::Message { data, .. } => data.get().len(),
            _ => 0,
        }
    }
}

/// From an agent. A connection begins with what the agent has: each framework, then its executors, its tasks and their
/// updates. `Ready` ends that.
#[derive(Serialize, Deserialize)]
pub enum Note {
    Framework(Arc<Framework>),
    Executor(Key, Arc<Facts>),
    Task(Key, Arc<Facts>, State),
    /// With what there is to offer of disk, in MiB.
    Ready {
        disk: u64,
    },
    /// A claim's lease has grown by this.
    Leased {
        claim: u64,
        more: Exact,
    },
    /// The revocable leases have more than is spare.
    Pressed,
    /// With a final one, the task's resources are free.
    Update(Key, Arc<Update>),
    Message {
        framework: Key,
        executor: Id,
        data: Raw,
    },
    /// With a wait status, or -1 if it never ran. Its resources are free.
    ExecutorEnded {
        framework: Key,
        executor: Id,
        serial: u64,
        status: i32,
    },
}

/// The id that frameworks know one start of an agent by. It outlasts masters.
pub fn agent_id(name: &str, incarnation: u64) -> Id {
    Id::new(format!("{name}-S{incarnation}"))
}

/// The messages that carry the first of some notes or orders, and as many more as make a batch.
pub fn pack(queue: &mut VecDeque<impl Serialize>) -> Vec<Tunnel> {
    let mut bytes = vec![b'['];
    while bytes.len() < limits::BATCH_BYTES
        && let Some(note) = queue.pop_front()
    {
        bytes.extend((bytes.len() > 1).then_some(b','));
        serde_json::to_writer(&mut bytes, &note).expect("notes are plain data");
    }
    bytes.push(b']');
    if bytes.len() <= limits::BATCH_BYTES {
        return vec![Tunnel { bytes, last: true }];
    }
    let last = (bytes.len() - 1) / limits::BATCH_BYTES;
    bytes
        .chunks(limits::BATCH_BYTES)
        .enumerate()
        .map(|(at, it)| Tunnel { bytes: it.into(), last: at == last })
        .collect()
}

/// Puts those messages together again.
#[derive(Default)]
pub struct Unpacker(Vec<u8>);

impl Unpacker {
    /// The error says how the peer broke the protocol.
    pub fn take<T: DeserializeOwned>(
        &mut self,
        Tunnel { mut bytes, last }: Tunnel,
    ) -> Result<Vec<T>, String> {
        self.0.append(&mut bytes);
        if self.0.len() > 2 * CALL_BYTES {
            return Err("it sent an oversized note".into());
        }
        if !last {
            return Ok(Vec::new());
        }
        let bytes = std::mem::take(&mut self.0);
        serde_json::from_slice(&bytes).or_else(|_| {
            let each: Vec<Raw> = serde_json::from_slice(&bytes)
                .map_err(|error| format!("it sent a malformed note: {error}"))?;
            Ok(each.iter().filter_map(|note| serde_json::from_str(note.get()).ok()).collect())
        })
    }
}
