//! The process of an embedded cluster: a master and an agent that serve one client. The client's connection is this
//! process's stdin, and the cluster ends when it closes.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use kaon_agent::{
    Agent, AgentHost, AgentPorts, AgentSetup, AgentState, CgroupTree, ImageConfig, Inventory,
    TaskEnvironmentConfig,
};
use kaon_client::embedded::Keys;
use kaon_master::store::{MemorySegmentStore, MemoryStore};
use kaon_master::{Master, MasterHandle, MasterSettings, Tokens, UserPolicy};
use kaon_runtime::cores::CpuList;
use kaon_runtime::{Acceptor, DialError, LeaderDiscovery, Link, LinkError};
use kaon_schema::message::{Endpoint, Join, Refused};
use kaon_schema::{MilliCpus, Resources};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::failure::{Failure, status};

/// The master can't lose an agent in its own process, and suspending a laptop must not make tasks run twice.
const AGENT_TIMEOUT: Duration = Duration::from_secs(86_400);
/// The most output of submitted jobs that is kept, all in memory.
const OUTPUT_BYTES: u64 = 1 << 30;

pub fn serve(cpus: Option<String>) -> Result<u8, Failure> {
    crate::malloc::share_one_arena();
    crate::malloc::keep_freed_memory();
    kaon_runtime::prepare_process();
    let _ = rustix::thread::set_name(c"kaon-cluster");
    let stdin = io::stdin();
    let client = || stdin.as_fd().try_clone_to_owned().map(|socket| Link::local(socket, "the client"));
    // This directory is made only if a service writes a log, or a job sends files.
    let own_dir = TaskEnvironmentConfig::default()
        .scratch_dir
        .join(format!("kaon-cluster-{}", kaon_runtime::tls::hex(&kaon_runtime::tls::random::<12>())));
    match start(cpus.and_then(|cpus| cpus.parse().ok()), &own_dir) {
        Ok((mut master, agent)) => {
            master.accept(0, client().map_err(Failure::cluster)?);
            while poll(&mut [PollFd::new(&stdin, PollFlags::RDHUP)], None) == Err(Errno::INTR) {}
            agent.stop();
            let _ = std::fs::remove_dir_all(own_dir);
            Ok(status::SUCCESS)
        }
        Err(failure) => {
            let mut client = client().map_err(Failure::cluster)?;
            client.send(Refused::new(failure.message()));
            // Exiting before the client has read the refusal would reset the connection.
            while client.receive(None).is_ok() {}
            Ok(status::CLUSTER)
        }
    }
}

fn start(cpus: Option<MilliCpus>, own_dir: &Path) -> Result<(MasterHandle, Agent), Failure> {
    let Keys { socket, token } =
        Keys::inherited().ok_or_else(|| Failure::usage("only a client can start this"))?;
    let tokens = Tokens { admin: token.clone(), agent: String::new() };
    let settings = MasterSettings {
        epoch: 1,
        tokens,
        agent_timeout: AGENT_TIMEOUT,
        keep_jobs: Duration::MAX,
        keep_output_bytes: OUTPUT_BYTES,
        clock: MasterSettings::now(),
        is_embedded: true,
        gateway: None,
    };
    let state_dir = kaon_runtime::state::default_dir();
    let starting =
        start_master(settings, state_dir.clone(), own_dir.join("parcels")).map_err(Failure::cluster)?;
    let master = Arc::new(OnceLock::<Mutex<MasterHandle>>::new());
    let started = master.clone();
    let accept =
        move |shard, link| started.wait().lock().unwrap_or_else(PoisonError::into_inner).accept(shard, link);
    let milli_cpus = match cpus {
        Some(cpus) => cpus,
        None => kaon_agent::usable_cpus(CpuList::allowed().map_err(Failure::cluster)?.0.len()),
    };
    let inventory = Inventory::of_caller().map_err(Failure::usage)?;
    let resources =
        Resources { milli_cpus, mem_bytes: kaon_agent::usable_mem_bytes(), named: inventory.named };
    let (accept_client, endpoint) = (accept.clone(), kaon_runtime::new_local_endpoint());
    let clients = Acceptor::new(None, &socket).map_err(Failure::cluster)?;
    let acceptor = Acceptor::new(None, &endpoint.socket).map_err(Failure::cluster)?;
    let master_endpoint = Endpoint { socket, ..endpoint.clone() };
    let join = Join { name: crate::commands::agent::host_name(), resources, endpoint, ..Join::default() };
    let dial = move |shard| {
        let greeted =
            Link::pair("the master", "the agent").map_err(LinkError::from).and_then(|(ours, theirs)| {
                accept(shard, theirs);
                ours.greet(&token)
            });
        greeted.map_err(|cause| DialError { address: "this process".into(), cause })
    };
    let on_refusal = |error| std::process::exit(Failure::cluster(error).report().into());
    let images = state_dir.map(|dir| ImageConfig {
        cache_dir: dir.join(ImageConfig::DIR),
        keep: ImageConfig::KEEP,
        auth_file: None,
    });
    let task_environments = TaskEnvironmentConfig::default();
    let host = AgentHost {
        cores: None,
        cgroups: CgroupTree::find(false).ok(),
        items: inventory.items,
        images_dir: images.as_ref().map(|images| images.cache_dir.clone()),
        containers: Default::default(),
        scratch_dir: task_environments.scratch_dir.clone(),
        ports: AgentPorts { acceptor, http: None },
        extension: None,
    };
    let setup = AgentSetup {
        images,
        logs_dir: own_dir.join("logs"),
        store_bytes: None,
        task_environments,
        leader_discovery: LeaderDiscovery::default(),
        master_endpoint: Box::new(move || master_endpoint.clone()),
    };
    let agent = Agent::start(
        AgentState::new(join, host).map_err(Failure::cluster)?,
        setup,
        Arc::new(dial),
        on_refusal,
    );
    let handle = starting.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    master.get_or_init(|| Mutex::new(handle.clone()));
    clients.spawn(move |_, link| accept_client(0, link)).map_err(Failure::cluster)?;
    Ok((handle, agent.map_err(Failure::cluster)?))
}

/// Starts it on a thread, so that the agent and its launcher start meanwhile.
fn start_master(
    settings: MasterSettings,
    state_dir: Option<PathBuf>,
    bundles_dir: PathBuf,
) -> io::Result<JoinHandle<Result<MasterHandle, Failure>>> {
    std::thread::Builder::new().spawn(move || {
        let (store, segment_store) = (Box::<MemoryStore>::default(), Box::<MemorySegmentStore>::default());
        let master = Master::start(
            UserPolicy::default(),
            None,
            &settings,
            store,
            segment_store,
            state_dir.as_deref(),
            &bundles_dir,
        );
        Ok(master.map_err(Failure::cluster)?.handle())
    })
}
