//! An agent as a daemon: its state directory, its access file and its HTTP port.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use kaon_launcher::cgroups::{CgroupTree, NoCgroups};
use kaon_launcher::inventory::DeviceList;
use kaon_runtime::cores::AgentCores;
use kaon_runtime::http::HttpListener;
use kaon_runtime::state::{self, FileError};
use kaon_runtime::tls::{self, TlsIdentity};
use kaon_runtime::{Acceptor, Access, AccessError, DialError, LeaderDiscovery, StartError};
use kaon_schema::Resources;
use kaon_schema::message::{Endpoint, Join};
use serde::{Deserialize, Serialize};

use super::{Agent, AgentSetup, stale_processes};
use crate::extension::NewExtension;
use crate::provision::{ImageConfig, TaskEnvironmentConfig};

/// How to run an agent.
#[allow(missing_docs)]
pub struct AgentConfig {
    pub access: PathBuf,
    pub state_dir: PathBuf,
    pub name: String,
    pub resources: Resources,
    pub labels: Vec<String>,
    /// Where direct clients connect.
    pub listen: String,
    /// The address that they are given, where that isn't `listen`.
    pub advertise: Option<String>,
    pub http: String,
    /// Whether HTTP is plain even on an address other than loopback.
    pub http_insecure: bool,
    pub cores: AgentCores,
    pub isolation: IsolationMode,
    pub keep_images: Duration,
    pub registry_auth: Option<PathBuf>,
    /// Those of `resources` that have names.
    pub items: Vec<DeviceList>,
    pub scratch_dir: Option<PathBuf>,
    pub keep_files: Duration,
    /// The most memory that values may take.
    pub store_bytes: Option<u64>,
    pub extension: Option<NewExtension>,
}

/// How far an agent confines its tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IsolationMode {
    /// As far as it can.
    Auto,
    /// As far as it can, but without cgroups it doesn't start.
    Cgroups,
    /// Not at all.
    None,
}

/// Why an agent can't start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum AgentServeError {
    #[error("{0}\n  hint: copy agent.toml from the master's state directory, and name it with --access")]
    Access(#[from] AccessError),
    #[error(
        "can't use {0}\n  hint: give each agent a --name of its own, and a --state-dir that it may write"
    )]
    State(#[from] FileError),
    #[error(
        "can't listen on {address}: {cause}\n  hint: {}",
        kaon_runtime::listen_hint(flag, address, cause)
    )]
    Listen { flag: &'static str, address: String, cause: io::Error },
    #[error("can't use cgroups: {0}\n  hint: with --isolation auto, it runs without them")]
    Cgroups(#[from] NoCgroups),
    #[error(transparent)]
    Start(#[from] StartError),
}

/// An agent that runs as a daemon. Its name is locked in its state directory for as long as this lives.
pub struct AgentDaemon {
    /// The running agent.
    pub agent: Agent,
    _lock: File,
}

impl AgentDaemon {
    /// As [`Agent::stop`].
    pub fn stop(self) {
        self.agent.stop();
    }
}

/// What an agent keeps between starts.
#[derive(Serialize, Deserialize)]
struct AgentStateFile {
    identity: u64,
    incarnation: u64,
    /// For direct clients, and for HTTP on an address other than loopback.
    tls: TlsIdentity,
}

impl AgentStateFile {
    /// Reads the file or makes it, and durably raises the incarnation.
    fn begin_incarnation(path: &Path) -> Result<Self, FileError> {
        let mut stored = match state::read(path) {
            Err(error) if error.is_missing() => {
                // TOML's integers are signed.
                let identity = u64::from_le_bytes(tls::random()) >> 1;
                Self { identity, incarnation: 0, tls: TlsIdentity::generate() }
            }
            other => other?,
        };
        stored.incarnation = stored.incarnation.saturating_add(1);
        state::write(path, "One agent's identity. Never copy this file to another host.", &stored)?;
        Ok(stored)
    }
}

/// Starts an agent, as [`Agent::start`] does.
pub fn serve(
    config: AgentConfig,
    on_refusal: impl FnOnce(DialError) + Send + 'static,
) -> Result<AgentDaemon, AgentServeError> {
    let AgentConfig {
        access: access_path,
        state_dir,
        name,
        resources,
        labels,
        listen,
        advertise,
        http,
        http_insecure,
        cores,
        isolation,
        keep_images,
        registry_auth,
        items,
        scratch_dir,
        keep_files,
        store_bytes,
        extension,
    } = config;
    let task_environments = TaskEnvironmentConfig {
        scratch_dir: scratch_dir.unwrap_or_else(|| TaskEnvironmentConfig::default().scratch_dir),
        keep: keep_files,
        private: [access_path.clone(), state_dir.clone()].into_iter().chain(registry_auth.clone()).collect(),
    };
    let access = Arc::new(Mutex::new(Access::load(&access_path)?));
    let lock = state::lock(&state_dir, &format!("agent-{name}.lock"))?;
    let path = state_dir.join(format!("agent-{name}.toml"));
    let AgentStateFile { identity, incarnation, tls } = AgentStateFile::begin_incarnation(&path)?;
    stale_processes::kill_stale_and_mark(identity);
    let certificate = tls.certificate.clone();
    let tls = tls.server().map_err(|error| state::FileFault::Invalid(error.to_string()).at(&path))?;
    let cant_accept = |cause| AgentServeError::Listen { flag: "--listen", address: listen.clone(), cause };
    let tcp = TcpListener::bind(&listen).map_err(cant_accept)?;
    let addresses = kaon_runtime::advertised(tcp.local_addr().map_err(cant_accept)?, advertise.as_deref());
    let endpoint = Endpoint { addresses, certificate, ..kaon_runtime::new_local_endpoint() };
    let acceptor = Acceptor::new(Some((tcp, tls.clone())), &endpoint.socket).map_err(cant_accept)?;
    let cant_listen = |cause| AgentServeError::Listen { flag: "--http", address: http.clone(), cause };
    let listener = HttpListener::bind(&http, (!http_insecure).then_some(tls)).map_err(cant_listen)?;
    let http = listener.address().map_err(cant_listen)?.to_string();
    let AgentCores { shards, collector, tasks } = &cores;
    tracing::info!(
        incarnation,
        http,
        "shards are on cpus {shards:?}, the collector on {collector}, and tasks on {tasks}"
    );

    for DeviceList { kind, names, .. } in items.iter().filter(|items| !items.names.is_empty()) {
        tracing::info!("offers {} {kind}: {}", names.len(), names.join(","));
    }

    let leader_discovery = LeaderDiscovery::default();
    let (known, discovered) = (access.clone(), leader_discovery.clone());
    let master_endpoint = Box::new(move || {
        let endpoint = known.lock().unwrap_or_else(PoisonError::into_inner).endpoint();
        Endpoint { addresses: discovered.addresses(&endpoint), ..endpoint }
    });
    let dial = move |shard| {
        // A master that restarts on another port rewrites the file.
        let newer = Access::load(&access_path);
        let mut known = access.lock().unwrap_or_else(PoisonError::into_inner);
        if let Ok(newer) = newer {
            *known = newer;
        }
        let access = known.clone();
        drop(known);
        leader_discovery.dial(&access.endpoint(), shard, &access.token)
    };
    let state_dir = std::path::absolute(&state_dir).unwrap_or(state_dir);
    let images = ImageConfig {
        cache_dir: state_dir.join(ImageConfig::DIR),
        keep: keep_images,
        auth_file: registry_auth,
    };
    let cgroups = find_cgroups(isolation)?;
    let logs_dir = state_dir.join("logs").join(&name);
    let join = Join {
        name,
        identity,
        incarnation,
        resources,
        http,
        endpoint,
        has_past: false,
        can_attach_later: !logs_dir.exists(),
        keeps_runs: true,
        isolation: None,
        labels,
    };
    let images = (isolation != IsolationMode::None).then_some(images);
    let setup = AgentSetup {
        cgroups,
        images,
        task_environments,
        items,
        store_bytes,
        logs_dir,
        http: Some(listener),
        extension,
        master_endpoint,
    };
    let agent = Agent::start(join, setup, Some(&cores), acceptor, Arc::new(dial), on_refusal)?;
    Ok(AgentDaemon { agent, _lock: lock })
}

/// Finds out what can be enforced, and logs it.
fn find_cgroups(isolation: IsolationMode) -> Result<Option<CgroupTree>, NoCgroups> {
    if isolation == IsolationMode::None {
        return Ok(None);
    }
    let cgroups = CgroupTree::find(true).and_then(CgroupTree::tried);
    match &cgroups {
        Ok(tree) => {
            tracing::info!("tasks are limited and measured in {tree}");
            if !tree.weighs() {
                tracing::warn!("can't enforce cpu weights: the cpu controller is not delegated to it");
            }
        }
        Err(_) if isolation == IsolationMode::Cgroups => return cgroups.map(Some),
        Err(error) => tracing::warn!("can't enforce --mem, --pids or cpu weights, or measure tasks: {error}"),
    }
    if let Err(why) = kaon_launcher::check_containers() {
        tracing::warn!("can't run containers: {why}");
    }
    Ok(cgroups.ok())
}
