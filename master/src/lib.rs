//! kaon's master: shards that hold jobs and agents' connections, and the allocator that leases agents to them.

mod allocator;
mod direct;
mod ids;
mod jobs;
mod membership;
mod roster;
mod serve;
mod shard;
mod stored;
mod tokens;

use std::time::Duration;

use kaon_runtime::cores::MasterCores;
use kaon_runtime::{Link, Post, Sender, ShardThread, StartError};

pub use crate::serve::{Config, ServeError, Serving, serve};
use crate::shard::{Mail, MasterShard};
pub use crate::tokens::Tokens;

/// A running master, which listens nowhere by itself. Its threads last as long as the process.
#[derive(Clone)]
pub struct Master {
    shards: Post<Mail>,
}

impl Master {
    /// Starts the shards and the allocator. Without `cores` there is one shard, and nothing is pinned.
    pub fn start(
        cores: Option<&MasterCores>,
        epoch: u32,
        tokens: &Tokens,
        agent_timeout: Duration,
    ) -> Result<Self, StartError> {
        let cpus: Vec<_> = cores.map_or(vec![None], |cores| cores.shards.iter().copied().map(Some).collect());
        let (shards, mailboxes) = Post::new(cpus.len())?;
        let (to_allocator, allocator_mailbox) = Sender::to_thread();
        let mut threads = Vec::new();
        for (index, (cpu, mailbox)) in (0..).zip(cpus.into_iter().zip(mailboxes)) {
            let shard = MasterShard::new(
                index,
                shards.shards(),
                epoch,
                tokens.clone(),
                agent_timeout,
                to_allocator.clone(),
            );
            threads.push(ShardThread::spawn(format!("master-{index}"), cpu, mailbox, shard)?);
        }
        let post = shards.clone();
        let allocate = move || allocator::run(epoch, &allocator_mailbox, post);
        kaon_runtime::spawn_pinned("allocator".into(), cores.map(|cores| cores.allocator), allocate)?;
        threads.iter().try_for_each(ShardThread::started)?;
        Ok(Self { shards })
    }

    /// Hands a connection to a shard, counted modulo their number. The peer must still show a token.
    pub fn accept(&mut self, shard: u32, link: Link) {
        self.shards.to(shard).send_blocking(Mail::Connected(Box::new(link)));
    }
}
