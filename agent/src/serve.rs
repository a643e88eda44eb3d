//! An agent as a daemon: its state directory, its access file and its HTTP port.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use kaon_runtime::cores::AgentCores;
use kaon_runtime::http::HttpListener;
use kaon_runtime::state::{self, FileError};
use kaon_runtime::tls::{self, Identity};
use kaon_runtime::{Acceptor, Access, AccessError, DialError, LeaderDiscovery, StartError};
use kaon_schema::Resources;
use kaon_schema::message::{Endpoint, Join};
use serde::{Deserialize, Serialize};

use crate::{Agent, Equipment, ImageConfig, Items, NoCgroups, TaskEnvironmentConfig, Tree};

/// How to run an agent.
#[allow(missing_docs)]
pub struct Config {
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
    pub items: Vec<Items>,
    pub scratch_dir: Option<PathBuf>,
    pub keep_files: Duration,
}

/// How far an agent confines its tasks.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IsolationMode {
    /// As far as it can.
    Auto,
    /// The same, but without cgroups it doesn't start.
    Cgroups,
    /// Not at all.
    None,
}

/// Why an agent can't start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ServeError {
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

/// An agent that serves. Its name is locked in its state directory for as long as this lives.
pub struct Serving {
    /// What runs.
    pub agent: Agent,
    _lock: File,
}

impl Serving {
    /// As [`Agent::stop`].
    pub fn stop(self) {
        self.agent.stop();
    }
}

/// What an agent keeps between starts.
#[derive(Serialize, Deserialize)]
struct Stored {
    identity: u64,
    incarnation: u64,
    /// For direct clients, and for HTTP on an address other than loopback.
    tls: Identity,
}

impl Stored {
    /// Reads the file or makes it, and durably raises the incarnation.
    fn begin_incarnation(path: &Path) -> Result<Self, FileError> {
        let mut stored = match state::read(path) {
            Err(error) if error.is_missing() => {
                // TOML's integers are signed.
                let identity = u64::from_le_bytes(tls::random()) >> 1;
                Self { identity, incarnation: 0, tls: Identity::generate() }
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
    config: Config,
    on_refusal: impl FnOnce(DialError) + Send + 'static,
) -> Result<Serving, ServeError> {
    let Config {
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
    } = config;
    let task_environments = TaskEnvironmentConfig {
        scratch_dir: scratch_dir.unwrap_or_else(|| TaskEnvironmentConfig::default().scratch_dir),
        keep: keep_files,
        private: [access_path.clone(), state_dir.clone()].into_iter().chain(registry_auth.clone()).collect(),
    };
    let access = Mutex::new(Access::load(&access_path)?);
    let lock = state::lock(&state_dir, &format!("agent-{name}.lock"))?;
    let path = state_dir.join(format!("agent-{name}.toml"));
    let Stored { identity, incarnation, tls } = Stored::begin_incarnation(&path)?;
    crate::remains::clear_and_mark(identity);
    let certificate = tls.certificate.clone();
    let tls = tls.server().map_err(|error| state::FileFault::Invalid(error.to_string()).at(&path))?;
    let cant_accept = |cause| ServeError::Listen { flag: "--listen", address: listen.clone(), cause };
    let tcp = TcpListener::bind(&listen).map_err(cant_accept)?;
    let addresses = kaon_runtime::advertised(tcp.local_addr().map_err(cant_accept)?, advertise.as_deref());
    let endpoint = Endpoint { addresses, certificate, ..kaon_runtime::new_local_endpoint() };
    let acceptor = Acceptor::new(Some((tcp, tls.clone())), &endpoint.socket).map_err(cant_accept)?;
    let cant_listen = |cause| ServeError::Listen { flag: "--http", address: http.clone(), cause };
    let listener = HttpListener::bind(&http, (!http_insecure).then_some(tls)).map_err(cant_listen)?;
    let http = listener.address().map_err(cant_listen)?.to_string();
    let AgentCores { shards, collector, tasks } = &cores;
    tracing::info!(
        incarnation,
        http,
        "shards are on cpus {shards:?}, the collector on {collector}, and tasks on {tasks}"
    );

    for Items { kind, names, .. } in items.iter().filter(|items| !items.names.is_empty()) {
        tracing::info!("offers {} {kind}: {}", names.len(), names.join(","));
    }

    let leader_discovery = LeaderDiscovery::default();
    let dial = move |shard| {
        // A master that restarts on another port rewrites the file.
        let (newer, mut known) =
            (Access::load(&access_path), access.lock().unwrap_or_else(PoisonError::into_inner));
        newer.into_iter().for_each(|newer| *known = newer);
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
    let equipment = equip(isolation, images, state_dir.join("logs").join(&name))?;
    let join = Join {
        name,
        identity,
        incarnation,
        resources,
        http,
        endpoint,
        has_past: false,
        isolation: None,
        labels,
    };
    let equipment = Equipment { http: Some(listener), items, task_environments, ..equipment };
    let agent = Agent::start(join, equipment, Some(&cores), acceptor, Arc::new(dial), on_refusal)?;
    Ok(Serving { agent, _lock: lock })
}

/// Finds out what can be enforced, and says so.
fn equip(isolation: IsolationMode, images: ImageConfig, logs_dir: PathBuf) -> Result<Equipment, NoCgroups> {
    let mut equipment = Equipment {
        cgroups: None,
        images: None,
        logs_dir,
        http: None,
        items: Vec::new(),
        task_environments: TaskEnvironmentConfig::default(),
    };
    if isolation == IsolationMode::None {
        return Ok(equipment);
    }
    match Tree::find(true).and_then(Tree::tried) {
        Ok(tree) => tracing::info!("tasks are limited and measured in {}", equipment.cgroups.insert(tree)),
        Err(error) if isolation == IsolationMode::Cgroups => return Err(error),
        Err(error) => tracing::warn!("can't enforce --mem, --pids or cpu weights, or measure tasks: {error}"),
    }
    if equipment.cgroups.as_ref().is_some_and(|tree| !tree.weighs()) {
        tracing::warn!("can't enforce cpu weights: the cpu controller is not delegated to it");
    }
    if let Err(why) = kaon_launcher::check_containers() {
        tracing::warn!("can't run containers: {why}");
    }
    Ok(Equipment { images: Some(images), ..equipment })
}
