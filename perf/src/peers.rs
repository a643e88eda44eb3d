//! The other schedulers that are installed here.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

const COMMANDS_SCRIPT: &str = include_str!("../peers.py");
const CALLS_SCRIPT: &str = include_str!("../calls.py");
const SCRIPTS_SCRIPT: &str = include_str!("../scripts.py");
const VALUES_SCRIPT: &str = include_str!("../values.py");

/// A scheduler that the Python scripts drive.
pub struct Peer {
    pub label: &'static str,
    pub key: &'static str,
    python: OsString,
}

impl Peer {
    /// Those that `python` can import, and a note on each that is left out.
    pub fn installed(python: &OsString, notes: &mut Vec<String>) -> Vec<Self> {
        let hyperqueue = match find_program("hq") {
            Some(_) => ("HyperQueue (hq)", "hq", "json"),
            None => ("HyperQueue (PyPI's wheel, not hq)", "hyperqueue", "hyperqueue"),
        };
        let all = [
            ("ProcessPoolExecutor", "pool", "json"),
            hyperqueue,
            ("Ray", "ray", "ray"),
            ("Dask", "dask", "distributed"),
        ];
        all.into_iter().filter_map(|peer| Self::find(peer, python, notes)).collect()
    }

    /// The same for those that only take calls.
    pub fn installed_for_calls(python: &OsString, notes: &mut Vec<String>) -> Vec<Self> {
        let all = [
            ("kaon's actor", "kaon-actor", "kaon"),
            ("multiprocessing.Pool", "multiprocessing", "json"),
            ("Charm4py", "charm", "charm4py"),
            ("Ray's actor", "ray-actor", "ray"),
            ("Ray's compiled graph", "ray-graph", "ray"),
        ];
        all.into_iter().filter_map(|peer| Self::find(peer, python, notes)).collect()
    }

    /// kaon's own package.
    pub fn kaon(python: &OsString, notes: &mut Vec<String>) -> Option<Self> {
        Self::find(("kaon.Executor", "kaon", "kaon"), python, notes)
    }

    /// Takes its label, its key in the scripts, and the module that it needs.
    pub fn find(
        (label, key, module): (&'static str, &'static str, &str),
        python: &OsString,
        notes: &mut Vec<String>,
    ) -> Option<Self> {
        let check = format!("import importlib.util as it, sys; sys.exit(not it.find_spec('{module}'))");
        let lack = match Command::new(python).args(["-c", &check]).status() {
            Ok(found)
                if found.success()
                    && (matches!(key, "pool" | "multiprocessing" | "loky" | "kaon" | "kaon-actor")
                        || is_isolated()) =>
            {
                return Some(Self { label, key, python: python.clone() });
            }
            Ok(found) if found.success() => {
                "it listens and calls out, so it runs only in perf/run's network namespace"
            }
            _ => "it is not installed",
        };
        notes.push(format!("{label} is left out: {lack}"));
        None
    }

    pub fn takes_calls(&self) -> bool {
        !matches!(self.key, "hq" | "hyperqueue")
    }

    /// Starts it with `[workers, cpus each]`, warms it, and gives the nanoseconds of `repeats` batches.
    pub fn time(&self, size: [usize; 2], batch: u64, repeats: u64, command: &[&str]) -> Result<Vec<u64>> {
        let numbers = [size[0] as u64, size[1] as u64, batch, repeats].map(|number| number.to_string());
        let args = numbers.iter().map(String::as_str).chain(command.iter().copied());
        let seconds: Vec<f64> = self.run(COMMANDS_SCRIPT, args)?;
        Ok(seconds.into_iter().map(|seconds| (seconds * 1e9) as u64).collect())
    }

    /// Starts it, and gives the figures of each measurement in `calls.py`.
    pub fn time_calls(&self, workers: usize) -> Result<BTreeMap<String, Vec<u64>>> {
        self.run(CALLS_SCRIPT, [workers.to_string().as_str()])
    }

    /// Starts it, and gives the figures of each measurement in `scripts.py`.
    pub fn time_scripts(&self, workers: usize) -> Result<BTreeMap<String, Vec<u64>>> {
        self.run(SCRIPTS_SCRIPT, [workers.to_string().as_str()])
    }

    /// Starts it, and gives the figures of one suite of `values.py`.
    pub fn time_values(&self, workers: usize, suite: &str) -> Result<BTreeMap<String, Vec<u64>>> {
        self.run(VALUES_SCRIPT, [workers.to_string().as_str(), suite])
    }

    fn run<'a, T: DeserializeOwned>(
        &self,
        source: &str,
        args: impl IntoIterator<Item = &'a str>,
    ) -> Result<T> {
        // Ray leaves a token in its home.
        let home = tempfile::tempdir()?;
        // Without this file, Ray asks the metadata addresses of three clouds where it runs.
        fs::write(home.path().join("ray_bootstrap_config.yaml"), "{}")?;
        let script = home.path().join("script.py");
        fs::write(&script, source)?;
        let mut python = Command::new(&self.python);
        python.arg(script).arg(self.key).args(args).env("HOME", home.path()).stdin(Stdio::null());
        let ran = python.output()?;
        ensure!(ran.status.success(), "{} failed:\n{}", self.label, String::from_utf8_lossy(&ran.stderr));
        let line = ran
            .stdout
            .trim_ascii()
            .rsplit(|&byte| byte == b'\n')
            .find(|line| line.starts_with(b"{\"") || line.ends_with(b"]"))
            .unwrap_or_default();
        serde_json::from_slice(line).with_context(|| format!("{} gave no times", self.label))
    }
}

/// A command that runs `command` once for each number in its stdin, without that number.
pub fn xargs(slots: usize, command: &[&str]) -> Command {
    let mut xargs = Command::new("xargs");
    xargs.args(["-P", &slots.to_string(), "-I", "{}"]).args(command);
    xargs
}

/// The same with GNU parallel, if that is installed.
pub fn parallel(slots: usize, command: &[&str]) -> Option<Command> {
    let version = Command::new("parallel").arg("--version").stdin(Stdio::null()).output().ok()?;
    let mut parallel = Command::new("parallel");
    parallel.args(["-j", &slots.to_string(), "-N0"]).args(command);
    version.stdout.starts_with(b"GNU parallel").then_some(parallel)
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(name)).find(|file| file.is_file())
}

/// Whether this network namespace has no route out.
fn is_isolated() -> bool {
    fs::read_to_string("/proc/net/route").is_ok_and(|routes| routes.lines().count() <= 1)
}
