//! A master as a daemon: its state directory and its access files.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use kaon_runtime::cores::MasterCores;
use kaon_runtime::http::HttpHandler;
use kaon_runtime::state::{self, FileError, FileFault};
use kaon_runtime::{Access, StartError};
use kaon_schema::message::Endpoint;

use super::parts::MasterSettings;
use super::threads::Master;
use crate::auth::{Tokens, UserPolicy};
use crate::daemon::ports::{ConnectionRouter, ListenAddresses, MasterPorts};
use crate::daemon::state_dir::{self, MasterFile, MemberFile};
use crate::holders::gateway::GatewayConfig;
use crate::store::{DirectorySegmentStore, RedbStore, SegmentStore, Store, StoreError};

/// How to run a master.
#[allow(missing_docs)]
pub struct MasterConfig {
    pub state_dir: PathBuf,
    /// Where imported images and the files sent with jobs are kept.
    pub library_dir: PathBuf,
    pub listen: String,
    /// The address for access files, as `HOST:PORT` or `HOST`, where that isn't `listen`.
    pub advertise: Option<String>,
    pub http: String,
    /// Whether HTTP is plain even on an address other than loopback.
    pub http_insecure: bool,
    /// Answers the HTTP requests that the master has no page for.
    pub handler: HttpHandler,
    pub cores: MasterCores,
    pub agent_timeout: Duration,
    pub keep_jobs: Duration,
    pub keep_output_bytes: u64,
    pub policy: UserPolicy,
    pub gateway: Option<GatewayConfig>,
}

/// Why a master can't start.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum ServeError {
    #[error("can't use {0}\n  hint: {hint}", hint = hint(&.0.cause))]
    State(#[from] FileError),
    #[error(
        "can't listen on {address}: {cause}\n  hint: {}",
        kaon_runtime::listen_hint(flag, address, cause)
    )]
    Listen { flag: &'static str, address: String, cause: io::Error },
    #[error(
        "can't use the store: {0}\n  hint: restore it from a backup, or start anew in another --state-dir"
    )]
    Store(#[from] StoreError),
    /// The flags or the files contradict each other. The second string is the hint.
    #[error("{0}\n  hint: {1}")]
    Unfit(String, String),
    /// A problem with etcd, and the hint.
    #[error("{0}\n  hint: {1}")]
    Etcd(String, &'static str),
    #[error(transparent)]
    Start(#[from] StartError),
}

fn hint(fault: &FileFault) -> &'static str {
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

/// Starts a single master, and writes its access files once it serves.
pub fn serve(config: &MasterConfig) -> Result<Serving, ServeError> {
    let dir = &config.state_dir;
    let lock = state::lock(dir, state_dir::LOCK_FILE)?;
    if MemberFile::read(dir)?.is_some() {
        return Err(ServeError::Unfit(
            format!("{} is that of a master whose cluster is in etcd", dir.display()),
            "give --etcd; to go back to a single master, start it on the directory that `kaon etcd backup` makes".into(),
        ));
    }
    // If the cluster has run before, a missing store is an error, and not an empty store.
    let mut store = RedbStore::open(&dir.join(state_dir::STORE_FILE), !dir.join(state_dir::FILE).exists())?;
    let MasterFile { epoch, secrets } = MasterFile::begin_epoch(dir, crate::store::last_epoch(&mut store)?)?;
    let (ports, addresses) = MasterPorts::bind(config, &secrets)?;
    let segment_store = DirectorySegmentStore(dir.join(state_dir::OUTPUT_DIR));
    let master = config.start(config.settings(epoch, &secrets.tokens, &addresses), store, segment_store)?;
    let switch = ConnectionRouter::default();
    switch.turn_to(master.handle(), config);
    ports.open(&switch)?;
    write_access_files(dir, &addresses.access, &secrets.tokens)?;
    config.announce(epoch, &addresses);
    Ok(Serving { master, endpoint: addresses.access.endpoint(), _lock: lock })
}

impl MasterConfig {
    pub(crate) fn settings(
        &self,
        epoch: u32,
        tokens: &Tokens,
        addresses: &ListenAddresses,
    ) -> MasterSettings {
        let Self { agent_timeout, keep_jobs, keep_output_bytes, .. } = *self;
        let (tokens, clock, gateway) = (tokens.clone(), MasterSettings::now(), addresses.gateway.clone());
        MasterSettings {
            epoch,
            tokens,
            agent_timeout,
            keep_jobs,
            keep_output_bytes,
            clock,
            is_embedded: false,
            gateway,
        }
    }

    pub(crate) fn start(
        &self,
        settings: MasterSettings,
        store: impl Store + 'static,
        segment_store: impl SegmentStore + 'static,
    ) -> Result<Master, ServeError> {
        let (store, segment_store, dir) = (Box::new(store), Box::new(segment_store), &self.library_dir);
        Master::start(
            self.policy,
            Some(&self.cores),
            &settings,
            store,
            segment_store,
            Some(dir),
            &dir.join(crate::blobs::service::BUNDLES_DIR),
        )
    }

    pub(crate) fn announce(&self, epoch: u32, ListenAddresses { listen, http, .. }: &ListenAddresses) {
        let MasterCores { shards, allocator, .. } = &self.cores;
        tracing::info!(epoch, %listen, %http, "master is serving");
        tracing::info!("shards are on cpus {shards:?}, and the allocator is on cpu {allocator}");
        tracing::info!(
            "{} and {} are in {}",
            Access::ADMIN_FILE,
            Access::AGENT_FILE,
            self.state_dir.display()
        );
    }
}

pub(crate) fn write_access_files(dir: &Path, agent: &Access, tokens: &Tokens) -> Result<(), FileError> {
    agent.save(&dir.join(Access::AGENT_FILE), "Joins agents to a kaon cluster. Copy it to their hosts.")?;
    let admin = Access { token: tokens.admin.clone(), ..agent.clone() };
    admin.save(&dir.join(Access::ADMIN_FILE), "Runs anything on a kaon cluster. Keep it secret.")
}
