//! kaon's agent: shards that install leases and relay their tasks, and the launchers that run them.

mod capacity;
mod custody;
mod dialer;
mod executors;
mod home;
mod keeper;
pub mod launcher;
mod ledger;
mod relay;
mod remains;
mod serve;
mod shard;
mod strays;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use kaon_runtime::cores::AgentCores;
use kaon_runtime::{Acceptor, Arrival, DialError, Post, Sender, ShardThread, StartError};
use kaon_schema::message::Join;

pub use crate::capacity::{usable_cpus, usable_mem_bytes};
use crate::dialer::Dialer;
pub use crate::dialer::{Dial, Request};
use crate::keeper::Keepers;
pub use crate::serve::{Config, ServeError, Serving, serve};
pub use crate::shard::{AgentShard, HOME, Mail};

/// A running agent. The program that it is part of must pass [`launcher::SUBCOMMAND`] to [`launcher::run`].
pub struct Agent {
    shards: Post<Mail>,
    keepers: Arc<Keepers>,
    keeper_threads: Vec<JoinHandle<()>>,
}

impl Agent {
    /// Starts the shards and their launchers, and keeps trying to join. Without `cores` there is one shard, and
    /// nothing is pinned. `acceptor` listens at the endpoint in `join`.
    /// If the master refuses the first join, `on_refusal` hears why, and it tries no more.
    pub fn start(
        join: Join,
        cores: Option<&AgentCores>,
        acceptor: Acceptor,
        dial: Dial,
        on_refusal: impl FnOnce(DialError) + Send + 'static,
    ) -> Result<Self, StartError> {
        let cpus: Vec<_> = cores.map_or(vec![None], |cores| cores.shards.iter().copied().map(Some).collect());
        let (mut shards, mailboxes) = Post::new(cpus.len())?;
        let (to_dialer, requests) = Sender::to_thread();
        let keepers = Keepers::new(join.name.clone(), cores.map(|cores| cores.tasks.clone()))?;
        let (mut threads, mut keeper_threads) = (Vec::new(), Vec::new());
        for (index, (cpu, mailbox)) in (0..).zip(cpus.into_iter().zip(mailboxes)) {
            keeper_threads.push(keepers.clone().spawn(shards.to(index).clone())?);
            let shard = AgentShard::new(index, &join, shards.clone(), to_dialer.clone());
            threads.push(ShardThread::spawn(format!("agent-{index}"), cpu, mailbox, shard)?);
        }
        threads.iter().try_for_each(ShardThread::started)?;
        let mut post = shards.clone();
        acceptor.spawn(move |preamble, link| {
            post.to(preamble.shard).send_blocking(Mail::Connected(Arrival::new(link)))
        })?;
        let dialer = Dialer { dial, join, shards: shards.clone() };
        kaon_runtime::spawn_pinned("dialer".into(), None, move || {
            dialer.run(&requests).unwrap_or_else(on_refusal)
        })?;
        Ok(Self { shards, keepers, keeper_threads })
    }

    /// Ends its tasks gently, hands in their results and leaves the cluster. Returns once every task and launcher is gone.
    pub fn stop(mut self) {
        self.keepers.stopping.store(true, Ordering::Release);
        self.shards.broadcast(|| Mail::Stop);
        self.shards.flush_blocking();
        self.keeper_threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
