//! Flame graphs, from `perf`.

use std::ffi::OsString;
use std::io::{self, BufReader};
use std::process::{Command, Stdio};

use inferno::collapse::Collapse;
use inferno::collapse::perf::Folder;
use tempfile::TempDir;

/// A temporary directory for the data of one `perf record`.
pub struct Profile(TempDir);

impl Profile {
    /// Fails if this host has no `perf`.
    pub fn new() -> io::Result<Self> {
        match Command::new("perf").arg("version").output() {
            Ok(ran) if ran.status.success() => TempDir::new().map(Self),
            _ => Err(io::Error::other("`perf` doesn't run on this host; install it (Debian's linux-perf)")),
        }
    }

    /// The words that go before a command, to sample it and its descendants this many times a second.
    pub fn recorder(&self, hertz: u32) -> Vec<OsString> {
        // Linux may refuse the whole recording to a user other than root who asks for kernel stacks.
        let stacks = if rustix::process::geteuid().is_root() { "-g" } else { "-g --user-callchains" };
        let words = format!("perf record {stacks} --no-buildid --no-buildid-cache --freq {hertz} --output");
        words.split(' ').map(OsString::from).chain([self.data(), "--".into()]).collect()
    }

    /// What was recorded: a line for each stack, from the thread's name down, with its weight.
    pub fn stacks(&self) -> io::Result<String> {
        let mut script = Command::new("perf");
        script.args(["script", "--input"]).arg(self.data()).stdin(Stdio::null()).stderr(Stdio::null());
        let mut script = script.stdout(Stdio::piped()).spawn()?;
        let (samples, mut stacks) = (script.stdout.take().expect("it is piped"), Vec::new());
        let folded = Folder::default().collapse(BufReader::new(samples), &mut stacks);
        let status = script.wait()?;
        folded?;
        if !status.success() {
            return Err(io::Error::other(format!("`perf script` can't read the profile ({status})")));
        }
        Ok(String::from_utf8_lossy(&stacks).into_owned())
    }

    fn data(&self) -> OsString {
        self.0.path().join("perf.data").into()
    }
}

/// Stacks with two weights each. [`draw`] gives them the second profile's widths, and colours them by the difference.
pub fn difference(before: &str, after: &str) -> io::Result<String> {
    // A stack starts with its thread's name, which differs between two programs that are otherwise alike.
    let unnamed = |stacks: &str| {
        let lines = stacks.lines().map(|line| line.split_once(';').map_or(line, |(_, frames)| frames));
        Vec::from_iter(lines).join("\n")
    };
    let (before, after, mut both) = (unnamed(before), unnamed(after), Vec::new());
    inferno::differential::from_readers(Default::default(), before.as_bytes(), after.as_bytes(), &mut both)?;
    Ok(String::from_utf8_lossy(&both).into_owned())
}

/// Draws folded stacks as SVG.
pub fn draw(title: &str, stacks: &str) -> io::Result<Vec<u8>> {
    if stacks.trim().is_empty() {
        return Err(io::Error::other("`perf` took no sample; profile something that uses more cpu time"));
    }
    let (mut options, mut svg) = (inferno::flamegraph::Options::default(), Vec::new());
    options.title = title.into();
    options.count_name = "events".into();
    options.hash = true;
    inferno::flamegraph::from_lines(&mut options, stacks.lines(), &mut svg).map_err(io::Error::other)?;
    Ok(svg)
}
