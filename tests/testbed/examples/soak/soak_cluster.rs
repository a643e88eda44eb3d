//! The cluster under test, and what the workloads know of it.

use std::io::{Read, Seek};
use std::path::Path;
use std::process::Command;
use std::sync::{RwLock, RwLockReadGuard};
use std::time::Duration;

use kaon_testbed::images::{Image, Layer};
use kaon_testbed::{Cluster, Process, TestUser};
use serde_json::Value;

/// The agent that is only ever paused, so that a leak in it adds up.
pub const STEADY: &str = "steady";
/// The agent that is killed too.
pub const UNRELIABLE: &str = "frail";
/// Even if the imported image were lost, pulling this name would contact no other host.
pub const IMAGE: &str = "127.0.0.1:1/busybox";
pub const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
const AGENT_FLAGS: [&str; 2] = ["--cpus", "4"];

pub struct SoakCluster {
    pub admin: TestUser,
    pub mesos_address: String,
    restart: RwLock<()>,
}

/// Starts the master and the steady agent.
pub fn start(kaon: &Path) -> (Cluster, SoakCluster) {
    let timeout = AGENT_TIMEOUT.as_secs().to_string();
    let mut cluster = Cluster::start(kaon, &["--agent-timeout", &timeout, "--mesos", "127.0.0.1:0"]);
    cluster.add_agent(STEADY, &AGENT_FLAGS);
    let soak_cluster = SoakCluster {
        admin: cluster.admin(),
        mesos_address: cluster.mesos_address(),
        restart: RwLock::new(()),
    };
    let archive = cluster.state_dir().with_file_name("image.tar");
    Image::new().layer(Layer::busybox().expect("busybox is installed")).write_oci_tar(&archive, "saved");
    Running::start(soak_cluster.kaon(&format!("image import --name {IMAGE} --json")).arg(archive)).succeeds();
    (cluster, soak_cluster)
}

/// Returns the name of its cgroups.
pub fn start_frail(cluster: &mut Cluster) -> String {
    cluster.add_agent(UNRELIABLE, &AGENT_FLAGS);
    crate::footprint::tree_of(&cluster.agents[UNRELIABLE])
}

impl SoakCluster {
    /// Holds off the master's restart, for what is not promised to outlive that.
    pub fn keep_master(&self) -> RwLockReadGuard<'_, ()> {
        self.restart.read().expect("the master has restarted")
    }

    pub fn restart_master(&self, cluster: &mut Cluster) {
        let (_alone, timeout) = (self.restart.write(), AGENT_TIMEOUT.as_secs().to_string());
        cluster.restart_master_with(&["--agent-timeout", &timeout, "--mesos", &self.mesos_address]);
    }

    /// `kaon` with these words, which are split at spaces.
    pub fn kaon(&self, words: &str) -> Command {
        self.admin.kaon(&Vec::from_iter(words.split_whitespace()))
    }

    /// Runs that, on a master that is up at its start, and returns its lines of JSON.
    #[track_caller]
    pub fn ask(&self, words: &str) -> Vec<Value> {
        let _master = self.keep_master();
        Running::start(&mut self.kaon(words)).succeeds()
    }
}

/// A client that prints lines of JSON.
pub struct Running {
    pub process: Process,
    stdout: std::fs::File,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let stdout = tempfile::tempfile().expect("a temporary file can be made");
        let process = Process::spawn(command.stdout(stdout.try_clone().expect("a descriptor is free")));
        Self { process, stdout }
    }

    #[track_caller]
    pub fn succeeds(mut self) -> Vec<Value> {
        let (status, mut text) = (self.process.wait(), String::new());
        self.stdout.rewind().and_then(|()| self.stdout.read_to_string(&mut text)).expect("it is text");
        assert!(status.success(), "a client ended with {status}: {text:.2000}");
        text.lines().map(|line| serde_json::from_str(line).expect("it is JSON")).collect()
    }
}
