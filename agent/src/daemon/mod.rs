//! Starts, reloads and stops an agent: its shards, their launchers, and the threads that do its blocking work.

mod capacity;
mod launcher_supervisor;
mod reload;
mod saved_state;
mod serve;
mod stale_processes;
mod state;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Instant;

use kaon_runtime::cores::{AgentCores, Pinning};
use kaon_runtime::http::HttpListener;
use kaon_runtime::{
    Acceptor, DialError, LeaderDiscovery, Mailbox, NewConnection, PausableThread, PausedShard, Sender,
    ShardSenders, ShardThread, StartError, spawn_pinned,
};
use kaon_schema::Preamble;
use kaon_schema::message::Join;

pub use self::capacity::{usable_cpus, usable_mem_bytes};
use self::launcher_supervisor::LauncherSupervisor;
pub use self::reload::ReloadFailure;
pub use self::saved_state::SavedState;
pub use self::serve::{
    AgentConfig, AgentDaemon, AgentHostConfig, AgentServeError, IsolationMode, UnstartedAgent,
};
pub use self::state::{AgentHost, AgentPorts, AgentState};
use crate::extension::AgentFacts;
use crate::leases::services::logs::LogWriter;
use crate::leases::services::prober;
use crate::mailbox::{AgentEvent, PRIMARY_SHARD, RetirementPolicy};
use crate::provision::{Dial, ImageConfig, ImageFetcher, Provisioner, TaskEnvironmentConfig, send_task_data};
use crate::session::{Dialer, MasterEndpoint};
use crate::shard::{AgentShard, WorkerSenders};
use crate::usage::{SavedUsage, UsageCollector};
use crate::values::ValueStore;

/// The settings of an agent that a reload may change, and what it is told anew after one.
pub struct AgentSetup {
    /// With this, it runs containers.
    pub images: Option<ImageConfig>,
    /// How tasks get their accounts and scratch folders.
    pub task_environments: TaskEnvironmentConfig,
    /// The most memory that values may take. By default, a part of the agent's.
    pub store_bytes: Option<u64>,
    /// Where services' logs go.
    pub logs_dir: PathBuf,
    /// Where its tasks reach the master. It is asked after each join.
    pub master_endpoint: MasterEndpoint,
    /// What its [`Dial`] has learnt of the masters.
    pub leader_discovery: LeaderDiscovery,
}

/// A running agent. The program that it is part of must pass [`kaon_launcher::SUBCOMMAND`] to [`kaon_launcher::run`].
pub struct Agent {
    join: Join,
    cores: Option<AgentCores>,
    disk_mib: u64,
    shards: ShardSenders<AgentEvent>,
    /// Where each shard comes back when it pauses.
    paused_shards: Vec<mpsc::Receiver<PausedShard<AgentShard>>>,
    /// Absent while it is paused.
    port_threads: Option<PortThreads>,
    workers: WorkerSenders,
    launchers: Arc<LauncherSupervisor>,
    launcher_threads: Vec<JoinHandle<()>>,
    provisioner: Arc<Provisioner>,
    store: Arc<ValueStore>,
    /// As [`Dialer::joining`].
    joining: Arc<Mutex<()>>,
}

struct PortThreads {
    acceptor: PausableThread<Acceptor>,
    http: Option<PausableThread<HttpListener>>,
}

impl PortThreads {
    fn pause(self) -> AgentPorts {
        AgentPorts { acceptor: self.acceptor.pause(), http: self.http.map(PausableThread::pause) }
    }
}

impl Agent {
    /// Starts the shards and their launchers, and keeps trying to join, unless it is in the cluster already.
    /// If the master refuses the first join, `on_refusal` hears why, and the agent tries no more.
    pub fn start(
        state: AgentState,
        setup: AgentSetup,
        dial: Dial,
        on_refusal: impl FnOnce(DialError) + Send + 'static,
    ) -> Result<Self, StartError> {
        let AgentState {
            join,
            cores,
            disk_mib,
            ports,
            shards: saved_shards,
            launchers,
            store,
            scratch,
            usage,
            ..
        } = state;
        let (mut shards, mailboxes) = ShardSenders::new(saved_shards.len())?;
        // Launchers come first, since they take longest to start.
        let (cgroups, runs_containers) = (launchers.setup.cgroups.clone(), launchers.setup.roots.is_some());
        let launchers = LauncherSupervisor::new(launchers, cores.as_ref().map(|it| it.tasks.clone()))?;
        let mut launcher_threads = launchers.adopt_inherited()?;
        for index in 0..shards.shards() {
            launcher_threads.push(launchers.clone().spawn(shards.to(index).clone())?);
        }
        let mut paused =
            Vec::from_iter(saved_shards.into_iter().zip(mailboxes).map(|(it, mailbox)| it.with(mailbox)));
        let PausedShard { shard: primary, network, .. } = &paused[PRIMARY_SHARD as usize];

        let (to_dialer, dial_requests) = Sender::to_thread();
        let mut workers = WorkerStarter { senders: WorkerSenders::new(to_dialer), shards: shards.clone() };
        workers.start_for_services(setup.logs_dir)?;
        if ports.http.is_some() {
            let facts = AgentFacts { join: &join, disk_mib, primary_shard: shards.to(PRIMARY_SHARD) };
            let publisher =
                primary.extension().map(|it| it.usage_publisher(&facts, workers.senders.http.clone()));
            let collector = UsageCollector::new(cgroups, publisher);
            workers.start_collector(collector, usage, cores.as_ref().map(|it| it.collector))?;
        }
        let provisioner = Arc::new(Provisioner::new(setup.task_environments, dial.clone(), scratch));
        workers.start_provisioner(provisioner.clone())?;
        workers.start_task_data_sender(dial.clone())?;
        let store = Arc::new(ValueStore::new(
            store,
            setup.store_bytes,
            join.resources.mem_bytes,
            provisioner.clone(),
        )?);
        workers.start_store(store.clone())?;
        if let Some(config) = setup.images.filter(|_| runs_containers) {
            workers.start_image_fetcher(ImageFetcher::new(config, dial.clone()))?;
        }

        let mut dialer = Dialer {
            dial,
            master_endpoint: setup.master_endpoint,
            join: primary.next_join(join.clone()),
            shards: shards.clone(),
            collector: workers.senders.collector.clone(),
            watch: None,
            joining: Arc::default(),
        };
        let joined = primary.joined().map(|(_, joined)| joined.clone());
        if let Some((conn, joined)) = primary.joined()
            && let Some((socket, peer)) = network.socket(conn)
        {
            dialer.resume_session(joined, socket, peer, &setup.leader_discovery)?;
        }
        for PausedShard { shard, .. } in &mut paused {
            shard.connect(shards.clone(), workers.senders.clone(), Instant::now());
        }

        let mut agent = Self {
            join,
            cores,
            disk_mib,
            shards,
            paused_shards: Vec::new(),
            port_threads: None,
            workers: workers.senders,
            launchers,
            launcher_threads,
            provisioner,
            store,
            joining: dialer.joining.clone(),
        };
        agent.resume_shards(paused)?;
        agent.store.resume();
        agent.resume_ports(ports)?;
        spawn_pinned("dialer".into(), None, move || {
            dialer.run(joined, &dial_requests).unwrap_or_else(on_refusal)
        })?;
        Ok(agent)
    }

    fn resume_shards(&mut self, shards: Vec<PausedShard<AgentShard>>) -> Result<(), StartError> {
        let mut threads = Vec::new();
        for (index, mut paused) in shards.into_iter().enumerate() {
            let cpu =
                self.cores.as_ref().map_or(Pinning::Unpinned, |cores| cores.pinning(cores.shards[index]));
            let (sender, receiver) = mpsc::channel();
            self.paused_shards.push(receiver);
            paused.shard.resume()?;
            threads.push(ShardThread::resume(format!("agent-{index}"), cpu, paused, move |it| {
                _ = sender.send(it)
            })?);
        }
        threads.iter().try_for_each(ShardThread::started)
    }

    fn resume_ports(&mut self, AgentPorts { acceptor, http }: AgentPorts) -> io::Result<()> {
        let (mut shards, store) = (self.shards.clone(), self.store.clone());
        let mut primary = shards.to(PRIMARY_SHARD).clone();
        let acceptor = acceptor.spawn_pausable(move |preamble, link| match preamble.shard {
            Preamble::VALUE_STORE => store.accept(link),
            shard => shards.to(shard).send_blocking(AgentEvent::Connected(NewConnection::new(link))),
        })?;
        let serve = move |connection| primary.send_blocking(AgentEvent::Http(connection));
        let http = http.map(|listener| listener.spawn_pausable(serve)).transpose()?;
        self.port_threads = Some(PortThreads { acceptor, http });
        Ok(())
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

    fn start_collector(
        &mut self,
        collector: UsageCollector,
        saved: SavedUsage,
        cpu: Option<usize>,
    ) -> io::Result<()> {
        let (sender, events) = Sender::to_thread();
        (self.senders.collector, self.senders.has_collector) = (sender, true);
        let shard = self.primary_shard();
        spawn_pinned("collector".into(), cpu, move || collector.run(saved, &events, shard)).map(drop)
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
