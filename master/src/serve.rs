//! A master as a daemon: its state directory, its ports and its access files.

use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::path::PathBuf;
use std::time::Duration;

use kaon_mesos::snapshot::Pages;
use kaon_runtime::cores::MasterCores;
use kaon_runtime::http::{Handler, HttpListener, Site};
use kaon_runtime::state::{self, FileError, FileFault};
use kaon_runtime::{Acceptor, Access, Arrival, StartError, advertised, raise_descriptor_limit};
use kaon_schema::message::Endpoint;

use crate::shard::Letter;
use crate::store::{DirectoryShelf, RedbStore, StoreError};
use crate::stored::{self, Stored};
use crate::{Anonymous, Mail, Master, MesosSettings, Settings};

/// How to run a master.
#[allow(missing_docs)]
pub struct Config {
    pub state_dir: PathBuf,
    pub listen: String,
    /// The address for access files, as `HOST:PORT` or `HOST`, where that isn't `listen`.
    pub advertise: Option<String>,
    pub http: String,
    /// Whether HTTP is plain even on an address other than loopback.
    pub http_insecure: bool,
    /// Answers the HTTP requests that the master has no page for.
    pub handler: Handler,
    pub cores: MasterCores,
    pub agent_timeout: Duration,
    pub keep_jobs: Duration,
    pub keep_output_bytes: u64,
    pub mesos: Option<MesosConfig>,
}

/// How to serve Mesos frameworks.
pub struct MesosConfig {
    /// Where.
    pub listen: String,
    /// With this, no token is needed there, and tasks run as this Unix account.
    pub anonymous_as: Option<String>,
    /// Given where the master's clients connect, makes what answers all routes there but the scheduler API.
    pub pages: fn(&Endpoint) -> Pages,
}

/// Why a master can't start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ServeError {
    #[error("can't use {0}\n  hint: {hint}", hint = cure(&.0.cause))]
    State(#[from] FileError),
    #[error(
        "can't listen on {address}: {cause}\n  hint: {}",
        kaon_runtime::listen_cure(flag, address, cause)
    )]
    Listen { flag: &'static str, address: String, cause: io::Error },
    #[error(
        "can't use the store: {0}\n  hint: restore it from a backup, or start anew in another --state-dir"
    )]
    Store(#[from] StoreError),
    #[error(transparent)]
    Start(#[from] StartError),
}

fn cure(fault: &FileFault) -> &'static str {
    match fault {
        FileFault::Io(error) if error.kind() == io::ErrorKind::StorageFull => {
            "make room on its disk; nothing is lost"
        }
        FileFault::Invalid(_) => "restore it, or delete it to get new credentials, which keeps the jobs",
        FileFault::Newer(_) => "start the kaon that wrote it",
        _ => "give each master a --state-dir of its own that it may write",
    }
}

/// A master that serves. Its state directory is locked for as long as this lives.
pub struct Serving {
    master: Master,
    endpoint: Endpoint,
    _lock: File,
}

impl Serving {
    /// Where its clients connect.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// As [`Master::stop`].
    pub fn stop(self) {
        self.master.stop();
    }
}

/// Starts a master, and writes its access files once it serves.
pub fn serve(config: &Config) -> Result<Serving, ServeError> {
    let dir = &config.state_dir;
    let lock = state::lock(dir, "master.lock")?;
    // A store that has gone from a cluster that had one must not pass for an empty one.
    let mut store = RedbStore::open(&dir.join("jobs.redb"), !dir.join(stored::FILE).exists())?;
    let stored = Stored::begin_epoch(dir, crate::store::last_epoch(&mut store)?)?;
    let tls = stored
        .tls
        .server()
        .map_err(|error| FileFault::Invalid(error.to_string()).at(&dir.join(stored::FILE)))?;
    raise_descriptor_limit();

    let cant_listen = |cause| ServeError::Listen { flag: "--listen", address: config.listen.clone(), cause };
    let cant_serve_http = |cause| ServeError::Listen { flag: "--http", address: config.http.clone(), cause };
    let tcp = TcpListener::bind(&config.listen).map_err(cant_listen)?;
    let bound = tcp.local_addr().map_err(cant_listen)?;
    let masters = advertised(bound, config.advertise.as_deref());
    let local_uid = Some(rustix::process::geteuid().as_raw());
    let agent = Access {
        masters,
        token: stored.tokens.agent.clone(),
        local_uid,
        certificate: stored.tls.certificate,
    };
    let acceptor = Acceptor::new(Some((tcp, tls.clone())), &agent.endpoint().socket).map_err(cant_listen)?;
    let http_tls = (!config.http_insecure).then_some(tls);
    let http = HttpListener::bind(&config.http, http_tls.clone()).map_err(cant_serve_http)?;
    let http_address = http.address().map_err(cant_serve_http)?;

    let bind_mesos = |MesosConfig { listen, anonymous_as, pages }: &MesosConfig| {
        let cant_listen = |cause| ServeError::Listen { flag: "--mesos", address: listen.clone(), cause };
        let listener = HttpListener::bind(listen, http_tls).map_err(cant_listen)?;
        let anonymous = anonymous_as
            .clone()
            .map(|unix_user| Anonymous { token: kaon_runtime::tls::new_token(), unix_user });
        let settings = MesosSettings {
            address: listener.address().map_err(cant_listen)?,
            pages: pages(&agent.endpoint()),
            anonymous,
        };
        Ok::<_, ServeError>((listener, settings))
    };
    let (mesos_listener, mesos) = config.mesos.as_ref().map(bind_mesos).transpose()?.unzip();

    let Config { agent_timeout, keep_jobs, keep_output_bytes, .. } = *config;
    let settings = Settings {
        epoch: stored.epoch,
        tokens: stored.tokens.clone(),
        agent_timeout,
        keep_jobs,
        keep_output_bytes,
        clock: Settings::now(),
        mesos,
    };
    let master = Master::start(
        Some(&config.cores),
        &settings,
        Box::new(store),
        Box::new(DirectoryShelf(dir.join("output"))),
        Some(dir),
        &dir.join("parcels"),
    )?;
    let mut entrance = master.entrance();
    let mut first_shard = entrance.0.to(0).clone();
    if let Some((listener, MesosSettings { address, .. })) = mesos_listener.zip(settings.mesos) {
        tracing::info!(mesos = %address, "serves Mesos frameworks and Marathon's API");
        let mut first_shard = first_shard.clone();
        let deliver = move |link| first_shard.send_blocking(Mail::connected(Arrival::new(link)));
        listener.spawn_links(deliver).map_err(StartError::Thread)?;
    }
    let site = Site::default();
    first_shard.send_blocking(Letter::Site(site.clone()).into());
    site.set_handler(config.handler.clone());
    http.spawn(move |connection| first_shard.send_blocking(Letter::Http(connection).into()))
        .map_err(StartError::Thread)?;
    acceptor
        .spawn(move |preamble, link| entrance.accept(preamble.shard, link))
        .map_err(StartError::Thread)?;

    agent.save(&dir.join(Access::AGENT_FILE), "Joins agents to a kaon cluster. Copy it to their hosts.")?;
    let admin = Access { token: stored.tokens.admin, ..agent };
    admin.save(&dir.join(Access::ADMIN_FILE), "Runs anything on a kaon cluster. Keep it secret.")?;
    let MasterCores { shards, allocator } = &config.cores;
    tracing::info!(epoch = stored.epoch, listen = %bound, http = %http_address, "master is serving");
    tracing::info!("shards are on cpus {shards:?}, and the allocator is on cpu {allocator}");
    tracing::info!("{} and {} are in {}", Access::ADMIN_FILE, Access::AGENT_FILE, dir.display());
    Ok(Serving { master, endpoint: admin.endpoint(), _lock: lock })
}
