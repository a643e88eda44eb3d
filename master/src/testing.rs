//! What the unit tests share: a shard with one agent and a few users, and no connections.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_runtime::tls::fingerprint;
use kaon_schema::message::{HolderToAgent, Join, MasterToClient, Role, Submit, UserInfo};
use kaon_schema::{AgentId, ClaimId, MilliCpus, Policy, Range, Report, Resources, Template, Word};

use crate::allocator::AllocatorMail;
use crate::auth::{Tokens, User, UserTable};
use crate::effects::Effect;
use crate::holders::ShardState;
use crate::mailbox::member::JoinedAgent;

pub const CLIENT: ConnId = ConnId(1);
pub const OTHER_CLIENT: ConnId = ConnId(2);
pub const AGENT: AgentId = AgentId(1);
pub const CPU: Resources = Resources::new(MilliCpus(1000), 0);
pub const HEARTBEAT: Duration = Duration::from_secs(1);

/// A shard of this epoch, with the users `admin`, `ann` and `bob`, and no agent.
pub fn shard_state(epoch: u32, last_job: u64) -> ShardState {
    let users =
        ["ann", "bob"].map(|name| User::new(UserInfo::new(name, Role::User), fingerprint(name)).unwrap());
    let tokens = Tokens { admin: "admin".into(), agent: "agent".into() };
    ShardState::new(
        0,
        1,
        epoch,
        last_job,
        (Instant::now(), 1_000_000),
        Arc::new(UserTable::new(&tokens, users.into())),
    )
}

pub fn user(shard: &ShardState, name: &str) -> Arc<User> {
    shard.users.named(name).unwrap().clone()
}

/// A session of the agent `node`, which has 4 cpus.
pub fn agent(id: AgentId, incarnation: u64) -> Arc<JoinedAgent> {
    let join = Join {
        name: "node".into(),
        identity: 7,
        incarnation,
        resources: CPU * 4,
        has_past: true,
        ..Join::default()
    };
    Arc::new(JoinedAgent::new(id, join))
}

/// A job of tasks of one cpu each.
pub fn submit(tasks: u64) -> Submit {
    let template = Arc::new(Template { argv: vec![Word::literal("true")], ..Template::default() });
    let policy = Policy { needs: CPU, ..Policy::default() };
    Submit { template, policy, ranges: vec![Range::upto(tasks)], ..Submit::default() }
}

pub fn exit(index: u64, code: u8) -> Report {
    Report { index, attempt: 1, exit_code: Some(code), run_us: 1000, ..Report::default() }
}

/// The effects that a shard has gathered, by their destination.
#[derive(Default)]
pub struct SentMessages {
    pub to_clients: Vec<MasterToClient>,
    pub to_leases: Vec<HolderToAgent>,
    pub to_allocator: Vec<AllocatorMail>,
}

impl SentMessages {
    pub fn take(shard: &mut ShardState) -> Self {
        let mut sent = Self::default();
        for effect in shard.effects.0.drain(..) {
            match effect {
                Effect::Client(_, message) => sent.to_clients.push(message),
                Effect::Lease(_, message) => sent.to_leases.push(message),
                Effect::Allocator(mail) => sent.to_allocator.push(mail),
                Effect::Agent(..) | Effect::Stored(..) => {}
            }
        }
        sent
    }

    pub fn opened_claim(&self) -> Option<ClaimId> {
        self.to_allocator.iter().find_map(|mail| {
            if let AllocatorMail::ClaimOpened(claim, _) = mail { Some(*claim) } else { None }
        })
    }

    /// The index and the attempt of each task that was sent to an agent.
    pub fn tasks(&self) -> Vec<(u64, u32)> {
        let mut tasks = Vec::new();
        for message in &self.to_leases {
            if let HolderToAgent::Tasks(batch) = message {
                tasks.extend(batch.tasks.iter().map(|task| (task.index, task.attempt)));
            }
        }
        tasks
    }

    pub fn has_kill(&self) -> bool {
        self.to_leases.iter().any(|message| matches!(message, HolderToAgent::Kill(_)))
    }
}
