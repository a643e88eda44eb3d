//! `--warm`: makes a Python interpreter the fork server of a job's tasks. Its program is `fork_server.py`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use kaon_schema::{ForkServer, Word};

use super::{BadJob, TaskSpec};

const PROGRAM: &str = include_str!("fork_server.py");
/// The program travels in a variable, so that `ps` shows a short command.
const VARIABLE: &str = "KAON_FORK_SERVER";
const BOOT: &str = "import os; SOURCE = os.environ.pop('KAON_FORK_SERVER'); exec(SOURCE)";

pub(super) fn fork_server(spec: &TaskSpec, argv: &[Word]) -> Result<ForkServer, BadJob> {
    let at = script_position(spec).ok_or(BadJob::Conflict(
        "--warm is for `python SCRIPT` and `python -m MODULE`, with no shell\n  hint: write the command so, or drop --warm",
    ))?;
    let last_fixed = at + usize::from(spec.command[at] == "-m");
    if argv[..=last_fixed].iter().any(|word| !word.holes.is_empty()) {
        return Err(BadJob::Conflict(
            "with --warm, all tasks run one script, so only its arguments may have placeholders",
        ));
    }
    if spec.image.is_some()
        && (!spec.returns.is_empty() || spec.send.iter().any(|it| it.as_os_str().as_bytes().contains(&b'{')))
    {
        return Err(BadJob::Conflict(
            "a warm interpreter stays in one container, which can't have each task's own folder\n  hint: drop --warm",
        ));
    }
    Ok(ForkServer {
        arguments: vec!["-c".into(), BOOT.into()],
        words_after: (argv.len() - at) as u32,
        variable: format!("{VARIABLE}={PROGRAM}"),
    })
}

/// For `python [OPTIONS] SCRIPT` and `python [OPTIONS] -m MODULE`: the place of the script, or of `-m`.
fn script_position(spec: &TaskSpec) -> Option<usize> {
    let version = Path::new(spec.command.first().filter(|_| !spec.shell)?)
        .file_name()?
        .to_str()?
        .strip_prefix("python")?;
    if version.starts_with('2')
        || !version.trim_end_matches('t').chars().all(|it| it.is_ascii_digit() || it == '.')
    {
        return None;
    }
    let mut at = 1;
    loop {
        match spec.command.get(at)?.as_bytes() {
            b"-m" => return spec.command.get(at + 1).map(|_| at),
            b"-W" | b"-X" => at += 2,
            [b'-', b'W' | b'X', ..] => at += 1,
            [b'-', letters @ ..]
                if !letters.is_empty() && letters.iter().all(|it| b"bBEIOPqsSu".contains(it)) =>
            {
                at += 1
            }
            [b'-', ..] => return None,
            _ => return Some(at),
        }
    }
}

impl TaskSpec {
    /// For a command that could be [warm](Self::warm) and isn't: how long its interpreter takes on this host to start, and
    /// to import the libraries that its script starts with. None of the user's own code runs. It waits no longer than `most`.
    pub fn time_python_start(&self, most: Duration) -> Option<Duration> {
        let at =
            script_position(self).filter(|_| !self.warm && self.image.is_none() && self.cwd.is_none())?;
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..at]).args(["-c", BOOT]).args(&self.command[at..]);
        command.env(VARIABLE, PROGRAM).env("KAON_DIRECTORY_VARIES", "1").env("KAON_ONLY_IMPORTS", "1");
        let started = Instant::now();
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok()?;
        while started.elapsed() < most {
            if let Some(status) = child.try_wait().ok()? {
                return status.success().then(|| started.elapsed());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).ok().map(|_| most)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_is_found_after_the_interpreters_options() {
        for (command, wanted) in [
            ("python a.py -m", Some(1)),
            ("/v/bin/python3.12 -uO -W error -Xutf8 -m a", Some(5)),
            ("python -c pass", None),
            ("python -i a.py", None),
            ("python -", None),
            ("python -m", None),
            ("python2 a.py", None),
            ("./a.py", None),
        ] {
            assert_eq!(script_position(&TaskSpec::new(command.split(' '))), wanted, "{command}");
        }
    }
}
