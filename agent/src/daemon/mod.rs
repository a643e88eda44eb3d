//! Starts and stops an agent: its shards, their launchers, and the threads that do its blocking work.

mod capacity;
mod launcher_supervisor;
mod serve;
mod stale_processes;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use kaon_image::Cache;
use kaon_launcher::cgroups::CgroupTree;
use kaon_launcher::inventory::DeviceList;
use kaon_runtime::cores::{AgentCores, Pinning};
use kaon_runtime::http::{HttpListener, HttpRoutes};
use kaon_runtime::{
    Acceptor, DialError, Mailbox, NewConnection, Sender, ShardSenders, ShardThread, StartError, spawn_pinned,
};
use kaon_schema::Preamble;
use kaon_schema::message::{Isolation, Join};

pub use self::capacity::{usable_cpus, usable_mem_bytes};
use self::launcher_supervisor::LauncherSupervisor;
pub use self::serve::{AgentConfig, AgentDaemon, AgentServeError, IsolationMode, serve};
use crate::extension::{AgentFacts, NewExtension};
use crate::leases::services::logs::LogWriter;
use crate::leases::services::prober;
use crate::mailbox::{AgentEvent, PRIMARY_SHARD, RetirementPolicy};
use crate::provision::{Dial, ImageConfig, ImageFetcher, Provisioner, TaskEnvironmentConfig, send_task_data};
use crate::session::{Dialer, MasterEndpoint};
use crate::shard::{AgentShard, WorkerSenders};
use crate::usage::{UsageCollector, UsagePublisher};
use crate::values::ValueStore;

/// What an agent may use of its host.
pub struct AgentSetup {
    /// Where its tasks' cgroups go.
    pub cgroups: Option<CgroupTree>,
    /// With this, it runs containers.
    pub images: Option<ImageConfig>,
    /// How tasks get their accounts and scratch folders.
    pub task_environments: TaskEnvironmentConfig,
    /// The resources whose items have names.
    pub items: Vec<DeviceList>,
    /// The most memory that values may take. By default, a part of the agent's.
    pub store_bytes: Option<u64>,
    /// Where services' logs go.
    pub logs_dir: PathBuf,
    /// With this, it serves HTTP and measures its tasks.
    pub http: Option<HttpListener>,
    /// Work that another crate adds to it.
    pub extension: Option<NewExtension>,
    /// Where its tasks reach the master. It is asked after each join.
    pub master_endpoint: MasterEndpoint,
}

/// A running agent. The program that it is part of must pass [`kaon_launcher::SUBCOMMAND`] to [`kaon_launcher::run`].
pub struct Agent {
    shards: ShardSenders<AgentEvent>,
    launchers: Arc<LauncherSupervisor>,
    launcher_threads: Vec<JoinHandle<()>>,
    provisioner: Arc<Provisioner>,
}

impl Agent {
    /// Starts the shards and their launchers, and keeps trying to join. Without `cores` there is one shard, and
    /// nothing is pinned. `acceptor` listens at the endpoint in `join`.
    /// If the master refuses the first join, `on_refusal` hears why, and the agent tries no more.
    pub fn start(
        mut join: Join,
        mut setup: AgentSetup,
        cores: Option<&AgentCores>,
        acceptor: Acceptor,
        dial: Dial,
        on_refusal: impl FnOnce(DialError) + Send + 'static,
    ) -> Result<Self, StartError> {
        let cpus: Vec<_> = cores.map_or(vec![Pinning::Unpinned], |cores| {
            cores.shards.iter().map(|&cpu| cores.pinning(cpu)).collect()
        });
        let (mut shards, mailboxes) = ShardSenders::new(cpus.len())?;
        setup.images.take_if(|_| kaon_launcher::check_containers().is_err());
        join.isolation =
            Some(Isolation { limits: setup.cgroups.is_some(), containers: setup.images.is_some() });
        let launchers =
            LauncherSupervisor::new(&launcher_setup(&join, &setup, cores), cores.map(|it| it.tasks.clone()))?;

        let routes = HttpRoutes::default();
        let free_disk = rustix::fs::statvfs(&setup.task_environments.scratch_dir);
        let disk_mib = free_disk.map_or(0, |it| (it.f_bavail * it.f_frsize) >> 20);
        let facts = AgentFacts { join: &join, disk_mib, primary_shard: shards.to(PRIMARY_SHARD) };
        let mut extension = setup.extension.map(|new| new(&facts));
        let publisher = extension.as_ref().map(|it| it.usage_publisher(&facts, routes.clone()));

        let (to_dialer, dial_requests) = Sender::to_thread();
        let mut workers = WorkerStarter { senders: WorkerSenders::new(to_dialer), shards: shards.clone() };
        workers.start_for_services(setup.logs_dir)?;
        if let Some(listener) = setup.http {
            workers.start_http(listener, routes.clone())?;
            workers.start_collector(setup.cgroups, publisher, cores.map(|it| it.collector))?;
        }
        let provisioner = Arc::new(Provisioner::new(setup.task_environments, dial.clone()));
        workers.start_provisioner(provisioner.clone())?;
        workers.start_task_data_sender(dial.clone())?;
        let store =
            Arc::new(ValueStore::new(setup.store_bytes, join.resources.mem_bytes, provisioner.clone()));
        workers.start_store(store.clone())?;
        if let Some(config) = setup.images {
            workers.start_image_fetcher(ImageFetcher::new(config, dial.clone()))?;
        }

        let mut shard_threads = Vec::new();
        let mut launcher_threads = Vec::new();
        for (index, (cpu, mailbox)) in (0..).zip(cpus.into_iter().zip(mailboxes)) {
            launcher_threads.push(launchers.clone().spawn(shards.to(index).clone())?);
            let mut shard = AgentShard::new(index, &join, shards.clone(), workers.senders.clone());
            if let Some(extension) = extension.take_if(|_| index == PRIMARY_SHARD) {
                shard.set_extension(extension);
            }
            shard_threads.push(ShardThread::spawn(format!("agent-{index}"), cpu, mailbox, shard)?);
        }
        shard_threads.iter().try_for_each(ShardThread::started)?;
        let mut post = shards.clone();
        acceptor.spawn(move |preamble, link| match preamble.shard {
            Preamble::VALUE_STORE => store.accept(link),
            shard => post.to(shard).send_blocking(AgentEvent::Connected(NewConnection::new(link))),
        })?;
        let collector = workers.senders.collector;
        let dialer = Dialer {
            dial,
            master_endpoint: setup.master_endpoint,
            join,
            shards: shards.clone(),
            collector,
            routes,
            readers: Default::default(),
            watch: None,
        };
        spawn_pinned("dialer".into(), None, move || dialer.run(&dial_requests).unwrap_or_else(on_refusal))?;
        Ok(Self { shards, launchers, launcher_threads, provisioner })
    }

    /// Has `on_retired` called, on a shard, once the agent has retired and has nothing left to do.
    pub fn set_retirement_policy(
        &mut self,
        policy: RetirementPolicy,
        on_retired: impl FnOnce() + Send + 'static,
    ) {
        self.shards
            .to(PRIMARY_SHARD)
            .send_blocking(AgentEvent::SetRetirementPolicy(policy, Box::new(on_retired)));
    }

    /// Retires now: it takes no more tasks, and finishes those that it has.
    pub fn retire(&mut self) {
        self.shards.to(PRIMARY_SHARD).send_blocking(AgentEvent::Retire);
    }

    /// Asks its tasks to exit, sends their results and leaves the cluster. Returns once every task and launcher is gone.
    pub fn stop(mut self) {
        self.launchers.stopping.store(true, Ordering::Release);
        self.shards.broadcast(|| AgentEvent::Stop);
        self.shards.flush_blocking();
        for thread in self.launcher_threads {
            let _ = thread.join();
        }
        self.provisioner.scratch_folders.close();
    }
}

fn launcher_setup(join: &Join, setup: &AgentSetup, cores: Option<&AgentCores>) -> kaon_launcher::Setup {
    let dedicated = cores.filter(|cores| cores.shards.iter().all(|&cpu| cores.pinning(cpu).owns_core()));
    kaon_launcher::Setup {
        dedicated_cpus: dedicated.map_or(0, |cores| cores.tasks.0.len() / cores.shards.len()),
        mem_bytes: join.resources.mem_bytes,
        agent: join.name.clone(),
        agent_pid: std::process::id() as i32,
        agent_key: kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>()),
        items: setup.items.clone(),
        cgroups: setup.cgroups.clone(),
        watches: setup.http.is_some(),
        roots: setup.images.as_ref().map(|images| Cache::new(&images.cache_dir).roots_dir().into()),
        open_files: kaon_runtime::raise_descriptor_limit(),
    }
}

/// Starts the worker threads, and gathers the channels to them.
struct WorkerStarter {
    senders: WorkerSenders,
    shards: ShardSenders<AgentEvent>,
}

impl WorkerStarter {
    fn primary_shard(&mut self) -> Sender<AgentEvent> {
        self.shards.to(PRIMARY_SHARD).clone()
    }

    fn start_for_services(&mut self, logs_dir: PathBuf) -> io::Result<()> {
        let (sender, requests) = Sender::to_thread();
        self.senders.logs = sender;
        let shard = self.primary_shard();
        spawn_pinned("logs".into(), None, move || LogWriter::new(&logs_dir).run(&requests, shard))?;

        let (sender, probes) = Mailbox::new()?;
        self.senders.prober = sender;
        let shard = self.primary_shard();
        spawn_pinned("prober".into(), None, move || prober::run(&probes, shard)).map(drop)
    }

    fn start_http(&mut self, listener: HttpListener, routes: HttpRoutes) -> io::Result<()> {
        self.senders.http = routes;
        let mut shard = self.primary_shard();
        listener.spawn(move |connection| shard.send_blocking(AgentEvent::Http(connection)))
    }

    fn start_collector(
        &mut self,
        cgroups: Option<CgroupTree>,
        publisher: Option<Box<dyn UsagePublisher>>,
        cpu: Option<usize>,
    ) -> io::Result<()> {
        let (sender, events) = Sender::to_thread();
        self.senders.collector = sender;
        let shard = self.primary_shard();
        spawn_pinned("collector".into(), cpu, move || {
            UsageCollector::new(cgroups, publisher).run(&events, shard)
        })
        .map(drop)
    }

    fn start_provisioner(&mut self, provisioner: Arc<Provisioner>) -> io::Result<()> {
        let (sender, requests) = Sender::to_thread();
        self.senders.provisioner = sender;
        let shards = self.shards.clone();
        spawn_pinned("provisioner".into(), None, move || provisioner.run(&requests, shards)).map(drop)
    }

    fn start_task_data_sender(&mut self, dial: Dial) -> io::Result<()> {
        let (sender, requests) = Sender::to_thread();
        self.senders.task_data = sender;
        let shards = self.shards.clone();
        spawn_pinned("task-data".into(), None, move || send_task_data(dial, &requests, &shards)).map(drop)
    }

    fn start_store(&mut self, store: Arc<ValueStore>) -> io::Result<()> {
        let (sender, requests) = Sender::to_thread();
        self.senders.store = sender;
        spawn_pinned("values".into(), None, move || store.run(&requests)).map(drop)
    }

    fn start_image_fetcher(&mut self, fetcher: ImageFetcher) -> io::Result<()> {
        let (sender, requests) = Sender::to_thread();
        self.senders.images = sender;
        let shards = self.shards.clone();
        spawn_pinned("fetch-images".into(), None, move || Arc::new(fetcher).run(&requests, shards)).map(drop)
    }
}
