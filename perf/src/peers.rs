//! The other schedulers that are installed here.

use std::ffi::OsString;
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const SCRIPT: &str = include_str!("../peers.py");

/// A scheduler that `peers.py` drives.
pub struct Peer {
    pub label: &'static str,
    key: &'static str,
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
        let usable = all.into_iter().filter(|(label, key, module)| {
            let check = format!("import importlib.util as it, sys; sys.exit(not it.find_spec('{module}'))");
            let lack = match Command::new(python).args(["-c", &check]).status() {
                Ok(found) if found.success() && (*key == "pool" || is_isolated()) => return true,
                Ok(found) if found.success() => {
                    "it listens and calls out, so it runs only in perf/run's network namespace"
                }
                _ => "it is not installed",
            };
            notes.push(format!("{label} is left out: {lack}"));
            false
        });
        usable.map(|(label, key, _)| Self { label, key, python: python.clone() }).collect()
    }

    /// Starts it with `[workers, cpus each]`, warms it, and gives the nanoseconds of `repeats` batches.
    pub fn time(&self, size: [usize; 2], batch: u64, repeats: u64, command: &[&str]) -> Result<Vec<u64>> {
        let mut script = tempfile::NamedTempFile::with_suffix(".py")?;
        script.write_all(SCRIPT.as_bytes())?;
        let numbers = [size[0] as u64, size[1] as u64, batch, repeats].map(|number| number.to_string());
        let mut python = Command::new(&self.python);
        let ran = python
            .arg(script.path())
            .arg(self.key)
            .args(numbers)
            .args(command)
            .stdin(Stdio::null())
            .output()?;
        ensure!(ran.status.success(), "{} failed:\n{}", self.label, String::from_utf8_lossy(&ran.stderr));
        let line = ran.stdout.trim_ascii().rsplit(|&byte| byte == b'\n').next().unwrap_or_default();
        let seconds: Vec<f64> =
            serde_json::from_slice(line).with_context(|| format!("{} gave no times", self.label))?;
        Ok(seconds.into_iter().map(|seconds| (seconds * 1e9) as u64).collect())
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
