//! A real etcd, whose members are child processes.

use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

use crate::{Process, wait_until};

const CLIENT_PORT: usize = 23_790;
const PEER_PORT: usize = 23_800;

/// An etcd cluster.
pub struct Etcd {
    /// Each member's process.
    pub members: Vec<Process>,
    /// Each one's address, and the command that execs it.
    hosts: Vec<(String, Vec<String>)>,
    scheme: &'static str,
    flags: Vec<String>,
    dir: TempDir,
}

impl Etcd {
    /// Starts that many members with these further flags, and waits until they serve.
    pub fn start(count: usize, flags: &[&str]) -> Self {
        Self::start_on(vec![(Self::new_host(), Vec::new()); count], flags)
    }

    /// Members must know each other's ports ahead, so each cluster has a loopback address of its own instead.
    pub fn new_host() -> String {
        let [a, b, c] = kaon_runtime::tls::random::<3>().map(|byte| byte % 250 + 1);
        format!("127.{a}.{b}.{c}")
    }

    /// With a member at each address, as the arguments of a command that execs them.
    pub fn start_on(hosts: Vec<(String, Vec<String>)>, flags: &[&str]) -> Self {
        let mut etcd = Self {
            members: Vec::new(),
            hosts,
            scheme: if flags.contains(&"--cert-file") { "https" } else { "http" },
            flags: flags.iter().map(|&flag| flag.into()).collect(),
            dir: TempDir::new().expect("a temporary directory can be made"),
        };
        etcd.members = (0..etcd.hosts.len()).map(|member| etcd.spawn(member)).collect();
        etcd.members.iter().for_each(|member| wait_until("etcd", || member.log().contains("ready to serve")));
        etcd
    }

    /// Kills a member, if it runs, and starts it again.
    pub fn restart(&mut self, member: usize) {
        let _ = (self.members[member].child.kill(), self.members[member].child.wait());
        self.members[member] = self.spawn(member);
    }

    /// For `--etcd`.
    pub fn urls(&self) -> String {
        Vec::from_iter((0..self.hosts.len()).map(|member| self.url(member))).join(",")
    }

    /// Runs `etcdctl`.
    pub fn ctl(&self, words: &[&str]) -> Output {
        let mut command = Command::new("etcdctl");
        command.args(["--endpoints", &self.urls()]).args(words).stdin(Stdio::null());
        command.output().expect("etcdctl is installed")
    }

    fn url(&self, member: usize) -> String {
        format!("{}://{}:{}", self.scheme, self.hosts[member].0, CLIENT_PORT + member)
    }

    fn spawn(&self, member: usize) -> Process {
        let peer = |member: usize| format!("http://{}:{}", self.hosts[member].0, PEER_PORT + member);
        let all = Vec::from_iter((0..self.hosts.len()).map(|member| format!("m{member}={}", peer(member))))
            .join(",");
        let mut command = Command::new("env");
        command.args(&self.hosts[member].1).args([
            "etcd",
            "--name",
            &format!("m{member}"),
            "--initial-cluster",
            &all,
        ]);
        command.args(["--listen-peer-urls", &peer(member), "--initial-advertise-peer-urls", &peer(member)]);
        command.args([
            "--listen-client-urls",
            &self.url(member),
            "--advertise-client-urls",
            &self.url(member),
        ]);
        // Checking a password at the default cost takes a busy host over a second.
        command.args(["--bcrypt-cost", "4"]);
        command.arg("--data-dir").arg(self.dir.path().join(member.to_string())).args(&self.flags);
        Process::spawn(command.stdin(Stdio::null()).stdout(Stdio::null()))
    }
}
