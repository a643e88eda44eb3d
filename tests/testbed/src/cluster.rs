//! A master and its agents, as processes on loopback.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use kaon_client::{AgentState, Client};
use kaon_runtime::Access;
use tempfile::TempDir;

use crate::{Process, Scraper, TestUser, wait_until};

const RELOAD_PAUSE: Duration = Duration::from_millis(30);

/// A cluster. All of its connections use TLS, as between hosts, unless it is told to [stay local](Self::stay_local).
pub struct Cluster {
    /// By name.
    pub agents: BTreeMap<String, Process>,
    /// The master's process.
    pub master: Process,
    /// The other masters, where the first was given `--etcd`. Any of them may lead by now.
    pub standbys: Vec<Process>,
    program: PathBuf,
    /// What the master listens on.
    address: String,
    /// `NAME=VALUE` words for the daemons.
    env: Vec<String>,
    /// Where the access files in use are.
    access_dir: PathBuf,
    dir: TempDir,
}

impl Cluster {
    /// Starts a master with these further flags, from the `kaon` binary `program`.
    pub fn start(program: impl Into<PathBuf>, flags: &[&str]) -> Self {
        Self::start_in(program, &std::env::temp_dir(), flags)
    }

    /// The same, with its files under `parent`.
    pub fn start_in(program: impl Into<PathBuf>, parent: &Path, flags: &[&str]) -> Self {
        Self::new(program.into(), parent, Vec::new(), flags)
    }

    /// One whose daemons have these `NAME=VALUE` variables.
    pub fn start_with_env(program: impl Into<PathBuf>, env: &[&str]) -> Self {
        Self::new(program.into(), &std::env::temp_dir(), env.iter().map(|&it| it.into()).collect(), &[])
    }

    fn new(program: PathBuf, parent: &Path, env: Vec<String>, flags: &[&str]) -> Self {
        let dir = TempDir::new_in(parent).expect("a temporary directory can be made");
        let master = start_master(&program, &env, &dir.path().join("state"), "127.0.0.1:0", flags);
        let access = Access::load(&dir.path().join(Access::ADMIN_FILE)).expect("the master has written it");
        Self {
            address: access.masters[0].clone(),
            agents: BTreeMap::new(),
            master,
            standbys: Vec::new(),
            program,
            env,
            access_dir: dir.path().to_owned(),
            dir,
        }
    }

    /// Uses the master's own access files from now on, which lead to its Unix socket.
    pub fn stay_local(&mut self) {
        self.access_dir = self.state_dir();
    }

    /// Kills the master, and starts another on its directory and address.
    pub fn restart_master(&mut self) {
        self.restart_master_with(&[]);
    }

    /// The same, with these flags.
    pub fn restart_master_with(&mut self, flags: &[&str]) {
        let address = self.address.clone();
        let _ = (self.master.child.kill(), self.master.child.wait());
        self.master = start_master(&self.program, &self.env, &self.state_dir(), &address, flags);
    }

    /// Starts another master with these flags. The access files then list it too.
    pub fn add_standby(&mut self, flags: &[&str]) {
        let state_dir = self.dir.path().join(format!("standby-{}", self.standbys.len()));
        self.standbys.push(start_master(&self.program, &self.env, &state_dir, "127.0.0.1:0", flags));
    }

    /// The address that its master got for `--mesos`.
    pub fn mesos_address(&self) -> String {
        self.master.logged("mesos")
    }

    /// The state directory of the master and of the agents.
    pub fn state_dir(&self) -> PathBuf {
        self.dir.path().join("state")
    }

    /// The admin's access file.
    pub fn access(&self) -> PathBuf {
        self.access_dir.join(Access::ADMIN_FILE)
    }

    /// The agents' access file.
    pub fn agent_access(&self) -> PathBuf {
        self.access_dir.join(Access::AGENT_FILE)
    }

    /// The content of the admin's access file.
    pub fn load_access(&self) -> Access {
        self.admin().load_access()
    }

    /// `kaon` with these arguments, for this cluster.
    pub fn kaon(&self, args: &[&str]) -> Command {
        self.admin().kaon(args)
    }

    /// The user whose token is in the cluster's own `access.toml`.
    pub fn admin(&self) -> TestUser {
        TestUser { access: self.access(), program: self.program.clone() }
    }

    /// A client from the Rust library.
    pub fn client(&self) -> Client {
        self.admin().client()
    }

    /// Makes a token with these flags of `kaon token create`.
    pub fn add_user(&self, name: &str, flags: &[&str]) -> TestUser {
        let made = self.kaon(&["token", "create", name]).args(flags).output().expect("the program starts");
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
        let access = self.dir.path().join(format!("user-{name}.toml"));
        fs::write(&access, made.stdout).expect("the directory is this process's own");
        TestUser { access, program: self.program.clone() }
    }

    /// Starts an agent with these further flags, and waits until it has joined.
    pub fn add_agent(&mut self, name: &str, flags: &[&str]) {
        self.add_wrapped_agent(&[], name, flags);
    }

    /// The same, as the arguments of a command that execs them, such as `taskset 1`.
    pub fn add_wrapped_agent(&mut self, wrapper: &[&str], name: &str, flags: &[&str]) {
        self.start_agent(wrapper, name, flags);
        self.wait_for_agent(name, AgentState::Up);
    }

    /// The same, but it waits only until the agent itself says that it has joined.
    pub fn start_agent(&mut self, wrapper: &[&str], name: &str, flags: &[&str]) {
        self.agents.remove(name);
        let mut command = Command::new("env");
        command
            .args(&self.env)
            .args(wrapper)
            .arg(&self.program)
            .args(["agent", "--name", name, "--listen", "127.0.0.1:0"])
            .args(flags);
        command.arg("--access").arg(self.agent_access()).arg("--state-dir").arg(self.state_dir());
        let agent = Process::spawn(command.stdin(Stdio::null()));
        agent.wait_for_log(" joined ");
        self.agents.insert(name.to_owned(), agent);
    }

    /// Does `work` while the agents reload, one after another, again and again.
    pub fn while_reloading<T>(&self, work: impl FnOnce() -> T) -> T {
        let (is_working, work_ended) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for agent in self.agents.values().cycle() {
                    agent.reload().expect("the agent reloads");
                    if work_ended.recv_timeout(RELOAD_PAUSE) == Err(RecvTimeoutError::Disconnected) {
                        return;
                    }
                }
            });
            let _is_working = is_working;
            work()
        })
    }

    /// Joins agents that report success without spawning anything. They end with this start of the master.
    pub fn add_light_agents(&self, count: usize, cpus_each: u32) {
        crate::Fleet::join(self.load_access(), count, cpus_each).leave_to_master();
    }

    /// The nanoseconds that the master takes over each heartbeat of one more agent, until `is_over`.
    pub fn time_heartbeats(&self, interval: Duration, is_over: &AtomicBool) -> Vec<u64> {
        crate::light_agent::time_heartbeats(&self.load_access(), interval, is_over)
    }

    /// The address of an agent's HTTP port.
    pub fn http_of(&self, name: &str) -> String {
        let agents = self.client().agents().expect("the master answers");
        agents.into_iter().find(|agent| agent.name == name).expect("the agent has joined").http
    }

    /// The address of the master's HTTP port.
    pub fn http(&self) -> String {
        self.master.logged("http")
    }

    /// A connection to an agent's HTTP port, with the admin's token.
    pub fn scraper(&self, name: &str) -> Scraper {
        Scraper::new(&self.http_of(name), &self.load_access().token)
    }

    /// Waits until the master lists an agent in this state.
    #[track_caller]
    pub fn wait_for_agent(&self, name: &str, state: AgentState) {
        let mut client = self.client();
        wait_until(&format!("{name} to be {state:?}"), || {
            client
                .agents()
                .expect("the master answers")
                .iter()
                .any(|agent| agent.name == name && agent.state == state)
        });
    }
}

fn start_master(program: &Path, env: &[String], state_dir: &Path, address: &str, flags: &[&str]) -> Process {
    let mut command = Command::new("env");
    command.args(env).arg(program).args(["master", "--listen", address, "--http", "127.0.0.1:0"]).args(flags);
    let master = Process::spawn(command.arg("--state-dir").arg(state_dir).stdin(Stdio::null()));
    wait_until("a master to start", || {
        ["is serving", "stands by"].iter().any(|it| master.log().contains(it))
    });
    for name in [Access::ADMIN_FILE, Access::AGENT_FILE] {
        let text = fs::read_to_string(state_dir.join(name)).expect("a master that serves has written it");
        let remote: String =
            text.split_inclusive('\n').filter(|line| !line.starts_with("local_uid")).collect();
        fs::write(state_dir.with_file_name(name), remote).expect("the directory is this process's own");
    }
    master
}
