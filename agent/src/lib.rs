//! kaon's agent: shards that install leases and relay their tasks, and the launchers that run them.

mod aides;
mod allotments;
mod blobs;
mod capacity;
mod collector;
mod crew;
mod custody;
mod depot;
mod dialer;
mod executors;
mod holdings;
mod home;
mod http;
mod keeper;
mod ledger;
mod mesos;
mod metrics;
mod provisioner;
mod relay;
mod remains;
mod serve;
mod services;
mod shard;
mod shutdown;
mod tenure;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use kaon_image::Cache;
pub use kaon_launcher as launcher;
use kaon_runtime::cores::AgentCores;
use kaon_runtime::http::HttpRoutes;
use kaon_runtime::{Acceptor, DialError, NewConnection, Post, Sender, ShardThread, StartError};
use kaon_schema::message::{Isolation, Join};

pub use crate::aides::{Aides, Equipment};
pub use crate::capacity::{usable_cpus, usable_mem_bytes};
pub use crate::depot::ImageConfig;
use crate::dialer::Dialer;
pub use crate::dialer::{Dial, Request};
use crate::keeper::Keepers;
pub use crate::mesos::fetcher;
use crate::provisioner::Provisioner;
pub use crate::provisioner::TaskEnvironmentConfig;
pub use crate::serve::{Config, IsolationMode, ServeError, Serving, serve};
pub use crate::shard::{AgentShard, HOME, Mail};
pub use crate::tenure::Terms;
pub use kaon_launcher::cgroups::{NoCgroups, Tree};
pub use kaon_launcher::inventory::{Inventory, Items, Offer};

/// A running agent. The program that it is part of must pass [`launcher::SUBCOMMAND`] to [`launcher::run`].
pub struct Agent {
    shards: Post<Mail>,
    keepers: Arc<Keepers>,
    keeper_threads: Vec<JoinHandle<()>>,
    provisioner: Arc<Provisioner>,
}

impl Agent {
    /// Starts the shards and their launchers, and keeps trying to join. Without `cores` there is one shard, and
    /// nothing is pinned. `acceptor` listens at the endpoint in `join`.
    /// If the master refuses the first join, `on_refusal` hears why, and it tries no more.
    pub fn start(
        mut join: Join,
        mut equipment: Equipment,
        cores: Option<&AgentCores>,
        acceptor: Acceptor,
        dial: Dial,
        on_refusal: impl FnOnce(DialError) + Send + 'static,
    ) -> Result<Self, StartError> {
        let cpus: Vec<_> = cores.map_or(vec![None], |cores| cores.shards.iter().copied().map(Some).collect());
        let (mut shards, mailboxes) = Post::new(cpus.len())?;
        let (to_dialer, requests) = Sender::to_thread();
        equipment.images.take_if(|_| launcher::check_containers().is_err());
        join.isolation =
            Some(Isolation { limits: equipment.cgroups.is_some(), containers: equipment.images.is_some() });
        let setup = launcher::Setup {
            mem_bytes: join.resources.mem_bytes,
            agent: join.name.clone(),
            agent_pid: std::process::id() as i32,
            agent_key: kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>()),
            items: equipment.items.clone(),
            cgroups: equipment.cgroups.clone(),
            watches: equipment.http.is_some(),
            roots: equipment.images.as_ref().map(|images| Cache::new(&images.cache_dir).roots_dir().into()),
            open_files: kaon_runtime::raise_descriptor_limit(),
        };
        let keepers = Keepers::new(&setup, cores.map(|cores| cores.tasks.clone()))?;
        let site = HttpRoutes::default();
        let (aides, provisioner) = Aides::new(to_dialer).start(
            equipment,
            &join,
            cores.map(|it| it.collector),
            &dial,
            &site,
            shards.clone(),
        )?;
        let (mut threads, mut keeper_threads) = (Vec::new(), Vec::new());
        for (index, (cpu, mailbox)) in (0..).zip(cpus.into_iter().zip(mailboxes)) {
            keeper_threads.push(keepers.clone().spawn(shards.to(index).clone())?);
            let shard = AgentShard::new(index, &join, shards.clone(), aides.clone());
            threads.push(ShardThread::spawn(format!("agent-{index}"), cpu, mailbox, shard)?);
        }
        threads.iter().try_for_each(ShardThread::started)?;
        let mut post = shards.clone();
        acceptor.spawn(move |preamble, link| {
            post.to(preamble.shard).send_blocking(Mail::Connected(NewConnection::new(link)))
        })?;
        let dialer =
            Dialer { dial, join, shards: shards.clone(), collector: aides.collector, site, watch: None };
        kaon_runtime::spawn_pinned("dialer".into(), None, move || {
            dialer.run(&requests).unwrap_or_else(on_refusal)
        })?;
        Ok(Self { shards, keepers, keeper_threads, provisioner })
    }

    /// Has `on_retired` called, on a shard, once its terms are over and it has nothing left to do.
    pub fn set_terms(&mut self, terms: Terms, on_retired: impl FnOnce() + Send + 'static) {
        self.shards.to(HOME).send_blocking(Mail::Tenure(terms, Box::new(on_retired)));
    }

    /// Ends its terms now: it takes no more tasks, and finishes those that it has.
    pub fn retire(&mut self) {
        self.shards.to(HOME).send_blocking(Mail::Retire);
    }

    /// Ends its tasks gently, hands in their results and leaves the cluster. Returns once every task and launcher is gone.
    pub fn stop(mut self) {
        self.keepers.stopping.store(true, Ordering::Release);
        self.shards.broadcast(|| Mail::Stop);
        self.shards.flush_blocking();
        self.keeper_threads.into_iter().for_each(|thread| _ = thread.join());
        self.provisioner.scratches.close();
    }
}
