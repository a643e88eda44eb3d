//! What the tests share, beyond the testbed.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use kaon_testbed::images::{Image, Layer};
use kaon_testbed::skip;
use kaon_testbed::{Cluster, Process, TestUser, wait_until};
use serde_json::Value;
use tempfile::TempDir;

pub const KAON: &str = env!("CARGO_BIN_EXE_kaon");

/// A master, and agents of these many cpus, named `a`, `b` and so on.
pub fn cluster(cpus: &[u32]) -> Cluster {
    let mut cluster = Cluster::start(KAON, &[]);
    for (name, cpus) in ('a'..).zip(cpus) {
        cluster.add_agent(&name.to_string(), &["--cpus", &cpus.to_string()]);
    }
    cluster
}

/// `kaon`, with no cluster configured.
pub fn kaon(args: &[&str]) -> Command {
    let mut command = Command::new(KAON);
    command
        .args(args)
        .env_remove("KAON_ACCESS")
        .env_remove("KAON_NO_LOCAL")
        .env("XDG_STATE_HOME", "/nonexistent");
    command.stdin(Stdio::null());
    command
}

/// `kaon run` on an embedded cluster, with flags that are split at spaces.
pub fn local(flags: &str, command: &[&str]) -> Command {
    with_run(kaon(&[]), flags, command)
}

/// The same on a cluster.
pub fn on(cluster: &Cluster, flags: &str, command: &[&str]) -> Command {
    with_run(cluster.kaon(&[]), flags, command)
}

/// `kaon submit`, as [`on`].
pub fn submit(cluster: &Cluster, flags: &str, command: &[&str]) -> Command {
    let mut kaon = cluster.kaon(&["submit"]);
    kaon.args(flags.split_whitespace()).arg("--").args(command);
    kaon
}

/// Submits a job, which must be accepted, and returns its id.
#[track_caller]
pub fn submitted(cluster: &Cluster, flags: &str, command: &[&str]) -> String {
    submit(cluster, flags, command).finish().exits(0).stdout.trim().into()
}

/// Any other command, split at spaces.
#[track_caller]
pub fn about(cluster: &Cluster, words: &str) -> Ran {
    cluster.kaon(&Vec::from_iter(words.split(' '))).finish()
}

#[track_caller]
pub fn status(cluster: &Cluster, job: &str) -> Value {
    about(cluster, &format!("status {job} --json")).exits(0).json().remove(0)
}

/// A user with these further flags, whose tasks run as `nobody` on an agent of root's.
pub fn user(cluster: &Cluster, name: &str, flags: &str) -> TestUser {
    let flags = ["--role", "user", "--unix-user", "nobody"].into_iter().chain(flags.split_whitespace());
    cluster.add_user(name, &Vec::from_iter(flags))
}

/// Commands with another token than the admin's. Their words are split at spaces, and they start in `/`.
pub trait Bearer {
    /// A command that takes a script for its tasks.
    fn shell(&self, words: &str, script: impl ToString) -> Command;
    fn about(&self, words: &str) -> Ran;

    /// Submits a job, which must be accepted, and returns its id.
    #[track_caller]
    fn submitted(&self, flags: &str, script: impl ToString) -> String {
        self.shell(&format!("submit {flags}"), script).finish().exits(0).stdout.trim().into()
    }
}

impl Bearer for TestUser {
    fn shell(&self, words: &str, script: impl ToString) -> Command {
        let mut kaon = self.kaon(&Vec::from_iter(words.split_whitespace()));
        kaon.args(["--shell", "--", &script.to_string()]).current_dir("/");
        kaon
    }

    fn about(&self, words: &str) -> Ran {
        self.kaon(&Vec::from_iter(words.split(' '))).current_dir("/").finish()
    }
}

fn with_run(mut kaon: Command, flags: &str, command: &[&str]) -> Command {
    kaon.arg("run").args(flags.split_whitespace()).arg("--").args(command);
    kaon
}

pub trait Runnable {
    fn feed(&mut self, stdin: impl AsRef<[u8]>) -> &mut Self;
    fn start(&mut self) -> Started;
    /// Starts it with its stdout in a pipe.
    fn start_piped(&mut self) -> (Process, BufReader<ChildStdout>);

    #[track_caller]
    fn finish(&mut self) -> Ran {
        self.start().finish()
    }
}

impl Runnable for Command {
    fn feed(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes.as_ref()).unwrap();
        file.rewind().unwrap();
        self.stdin(file)
    }

    fn start(&mut self) -> Started {
        let stdout = tempfile::tempfile().unwrap();
        Started { process: Process::spawn(self.stdout(stdout.try_clone().unwrap())), stdout }
    }

    fn start_piped(&mut self) -> (Process, BufReader<ChildStdout>) {
        let mut process = Process::spawn(self.stdout(Stdio::piped()));
        let stdout = BufReader::new(process.child.stdout.take().unwrap());
        (process, stdout)
    }
}

pub fn read_line(reader: &mut impl BufRead) -> String {
    reader.lines().next().unwrap().unwrap()
}

pub struct Started {
    pub process: Process,
    stdout: File,
}

impl Started {
    pub fn printed_bytes(&self) -> u64 {
        self.stdout.metadata().unwrap().len()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let (code, mut bytes) = (self.process.wait().code(), Vec::new());
        self.stdout.rewind().unwrap();
        self.stdout.read_to_end(&mut bytes).unwrap();
        Ran { code, stdout: String::from_utf8_lossy(&bytes).into_owned(), bytes, stderr: self.process.log() }
    }
}

pub struct Ran {
    pub code: Option<i32>,
    pub bytes: Vec<u8>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout: {:.2000}\nstderr: {:.2000}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{text:?} is not in: {}", self.stderr);
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// One field of each line, by index.
    pub fn column(&self, field: &str) -> Vec<Value> {
        let mut results = self.json();
        results.sort_by_key(|result| result["index"].as_u64());
        results.iter().map(|result| result[field].clone()).collect()
    }

    /// The numbers that it printed, in rising order.
    pub fn numbers(&self) -> Vec<u64> {
        let mut numbers: Vec<u64> = self.stdout.lines().map(|line| line.parse().unwrap()).collect();
        numbers.sort_unstable();
        numbers
    }
}

/// A directory in which tasks and their test leave each other files.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    /// A directory that the tasks of any [`user`] can write in.
    pub fn shared() -> Self {
        let scratch = Self::new();
        fs::set_permissions(scratch.0.path(), fs::Permissions::from_mode(0o777)).unwrap();
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn file(&self, name: &str) -> String {
        self.path(name).display().to_string()
    }

    /// Shell code that waits until a file exists.
    pub fn gate(&self, name: &str) -> String {
        format!("until [ -e {} ]; do sleep 0.01; done", self.file(name))
    }

    /// Writes a file, and makes its folders.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    /// Runs a command in it.
    #[track_caller]
    pub fn run(&self, mut command: Command) -> Ran {
        command.current_dir(self.path("")).finish()
    }

    pub fn create(&self, name: &str) {
        File::create(self.path(name)).unwrap();
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str) {
        wait_until(name, || self.path(name).exists());
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        fs::read_to_string(self.path(name)).unwrap_or_default().lines().map(String::from).collect()
    }
}

/// A `sleep` of ten minutes that can be told from every other.
pub struct Sleep(String);

impl Sleep {
    pub fn new() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(format!("600.{:07}{:04}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed)))
    }

    pub fn running(&self) -> usize {
        let wanted = format!("sleep\0{}\0", self.0).into_bytes();
        let processes = fs::read_dir("/proc").unwrap().flatten();
        processes
            .filter(|process| fs::read(process.path().join("cmdline")).is_ok_and(|line| line == wanted))
            .count()
    }

    #[track_caller]
    pub fn wait_for(&self, count: usize) {
        wait_until(&format!("{count} of {self}"), || self.running() == count);
    }
}

impl std::fmt::Display for Sleep {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "sleep {}", self.0)
    }
}

/// Whether a test that needs root has to be skipped. It says so, and in CI it fails instead.
pub fn lacks_root() -> bool {
    let lacks = !rustix::process::geteuid().is_root();
    if lacks {
        skip("root");
    }
    lacks
}

/// The same for a test that needs a program.
pub fn lacks_program(name: &str) -> bool {
    let lacks = !std::env::split_paths(&std::env::var_os("PATH").unwrap()).any(|dir| dir.join(name).exists());
    if lacks {
        skip(name);
    }
    lacks
}

/// Runs shell code that must succeed.
#[track_caller]
pub fn sh(script: &str) -> Ran {
    Command::new("sh").args(["-ec", script]).finish().exits(0)
}

/// Even if the imported image were lost, pulling this name would contact no other host.
pub const APP: &str = "127.0.0.1:1/app";

#[track_caller]
pub fn import(cluster: &Cluster, image: &Image, name: &str) -> Ran {
    let scratch = Scratch::new();
    image.write_oci_tar(&scratch.path("image.tar"), "saved");
    about(cluster, &format!("image import {} --name {name} --json", scratch.file("image.tar"))).exits(0)
}

/// A cluster whose agent has these flags and an image of busybox and `more`, named [`APP`].
pub fn with_busybox(flags: &str, more: impl FnOnce(Image) -> Image) -> Option<Cluster> {
    let base = Layer::busybox().filter(|_| !lacks_root())?;
    let mut cluster = cluster(&[]);
    cluster.add_agent("a", &Vec::from_iter(flags.split_whitespace()));
    import(&cluster, &more(Image::new().layer(base)), APP);
    Some(cluster)
}

/// Runs a script in a container of the image [`APP`].
pub fn in_container(cluster: &Cluster, flags: &str, script: &str) -> Ran {
    on(cluster, &format!("--image {APP} --shell {flags}"), &[script]).finish()
}

/// `kaon service start web` in a container of the image [`APP`], with a command check and flags that are split at spaces.
pub fn start_in_container(cluster: &Cluster, check: &str, flags: &str) -> Command {
    let mut start = cluster.kaon(&["service", "start", "web", "--image", APP, "--health-command", check]);
    start.args(flags.split(' '));
    start
}

/// Random bytes, which don't compress. They are the same in each run.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
