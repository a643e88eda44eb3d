//! The binary that an agent is to execute when it reloads. It is first tried in a child process, so that one which
//! can't take over costs nothing.
//!
//! Every version must keep to this exchange, on the child's stdin and stdout:
//!
//! 1. The agent runs `kaon internal-reload-trial` with its own flags.
//! 2. The child reads the config file, and writes a line: `kaon-ready`, and as JSON the words of the flags and the file.
//! 3. The agent pauses, sends its state, and shuts its side down.
//! 4. The child reads the state, and writes the line `kaon-ok`.
//!
//! The child's first line on stderr is `kaon-trial`. If it can't go on, it says why after that, and exits.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::{RwLock, mpsc};
use std::time::{Duration, Instant};

use kaon_agent::SavedState;
use rustix::fs::MemfdFlags;
use rustix::process::{Pid, Signal};

pub const SUBCOMMAND: &str = "internal-reload-trial";
const BEGUN: &str = "kaon-trial";
const READY: &str = "kaon-ready ";
const OK: &str = "kaon-ok";
/// How long the child may take to start. The agent serves meanwhile.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// The new binary needs as many threads as the old one, and a few more for its launchers.
const SPARE_THREADS: usize = 16;
const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_REASON_BYTES: u64 = 1000;

/// The path that this process was started by. Links in it are kept, so that an upgrade may point one elsewhere.
pub fn own_path() -> io::Result<PathBuf> {
    let name = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    if name.as_os_str().is_empty() || name.starts_with("/proc") || name.starts_with("/dev/fd") {
        return std::env::current_exe();
    }
    std::path::absolute(name)
}

/// A binary whose trial is under way.
pub struct Successor<'a> {
    path: &'a Path,
    /// Tells whether the file has been changed since.
    stamp: [i64; 4],
    child: Child,
    _parent: mpsc::Sender<()>,
    socket: BufReader<UnixStream>,
    stderr: File,
}

impl<'a> Successor<'a> {
    /// Starts the trial. Returns it with the words that the binary makes of the flags and the config file.
    pub fn start(path: &'a Path) -> io::Result<(Self, Vec<OsString>)> {
        let cant_run = |error| io::Error::other(format!("can't run {}: {error}", path.display()));
        let stamp = stamp_of(path).map_err(cant_run)?;
        let (ours, theirs) = UnixStream::pair()?;
        let stderr = File::from(rustix::fs::memfd_create("kaon-trial", MemfdFlags::CLOEXEC)?);
        let mut command = Command::new(path);
        command
            .arg(SUBCOMMAND)
            .args(std::env::args_os().skip(2))
            .stdin(OwnedFd::from(theirs.try_clone()?))
            .stdout(OwnedFd::from(theirs))
            .stderr(stderr.try_clone()?)
            .process_group(0);
        let (child, _parent) = spawn_from_thread(command).map_err(cant_run)?;
        let mut successor = Self { path, stamp, child, _parent, socket: BufReader::new(ours), stderr };
        let words = successor.expect(READY, Instant::now() + START_TIMEOUT)?;
        Ok((successor, serde_json::from_str(&words)?))
    }

    /// Has the trial read the state by the deadline, and then executes the binary with it. It returns only if either fails.
    pub fn take_over(mut self, state: &SavedState, deadline: Instant) -> io::Error {
        // If the child has stopped reading, its answer says why.
        let _ = self.send(state.bytes(), deadline);
        if let Err(error) = self.expect(OK, deadline) {
            return error;
        }
        let (path, stamp) = (self.path, self.stamp);
        drop(self);
        if stamp_of(path).ok() != Some(stamp) {
            return io::Error::other(format!("{} was changed during the reload; try again", path.display()));
        }
        let mut words = std::env::args_os();
        let error = state.exec(Command::new(path).arg0(words.next().unwrap_or_default()).args(words));
        io::Error::other(format!("can't execute {}: {error}", path.display()))
    }

    fn send(&self, mut bytes: &[u8], deadline: Instant) -> io::Result<()> {
        let mut socket = self.socket.get_ref();
        while !bytes.is_empty() && Instant::now() < deadline {
            socket.set_write_timeout(Some(time_until(deadline)))?;
            bytes = &bytes[socket.write(&bytes[..bytes.len().min(64 << 10)])?..];
        }
        if bytes.is_empty() { socket.shutdown(Shutdown::Write) } else { Ok(()) }
    }

    /// Returns the rest of the child's next line.
    fn expect(&mut self, start: &str, deadline: Instant) -> io::Result<String> {
        let mut line = String::new();
        self.socket.get_ref().set_read_timeout(Some(time_until(deadline)))?;
        let read = self.socket.by_ref().take(MAX_LINE_BYTES).read_line(&mut line);
        if let Some(rest) = line.strip_prefix(start) {
            return Ok(rest.into());
        }
        self.end_child();
        let mut said = Vec::new();
        self.stderr.rewind().and_then(|()| (&self.stderr).take(MAX_REASON_BYTES).read_to_end(&mut said))?;
        let said = String::from_utf8_lossy(&said);
        let reason = said.strip_prefix(BEGUN).map(|it| it.trim().trim_start_matches("error: "));
        let status = self.child.try_wait().ok().flatten().map(|it| format!(" ({it})")).unwrap_or_default();
        let why = match reason {
            _ if read.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) => {
                "it gave no answer in time; try again".into()
            }
            None => format!("it is not kaon, or is damaged, or is a release from before reloads{status}"),
            Some("") => format!("it ended without a reason{status}"),
            Some(reason) => Vec::from_iter(reason.lines().map(str::trim)).join("; "),
        };
        Err(io::Error::other(format!("{} can't take over: {why}", self.path.display())))
    }

    fn end_child(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            let _ = rustix::process::kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = (self.child.kill(), self.child.wait());
        }
    }
}

impl Drop for Successor<'_> {
    fn drop(&mut self) {
        self.end_child();
    }
}

/// The agent kills the children of its first thread, where a dead launcher's orphans land. So this child is another
/// thread's, which lasts until the sender is dropped.
fn spawn_from_thread(mut command: Command) -> io::Result<(Child, mpsc::Sender<()>)> {
    let ((child_sender, child), (keeper, released)) = (mpsc::channel(), mpsc::channel());
    kaon_runtime::spawn_pinned("trial".into(), None, move || {
        let _ = child_sender.send(command.spawn());
        drop(command);
        let _ = released.recv();
    })?;
    Ok((child.recv().map_err(io::Error::other)??, keeper))
}

/// A socket's timeout can't be 0.
fn time_until(deadline: Instant) -> Duration {
    deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1))
}

/// Fails where tasks have used up a limit on processes, which would end the agent after its exec.
fn check_room_for_threads() -> io::Result<()> {
    let gate = RwLock::new(());
    std::thread::scope(|scope| {
        let _closed = gate.write();
        (0..SPARE_THREADS)
            .try_for_each(|_| std::thread::Builder::new().spawn_scoped(scope, || drop(gate.read())).map(drop))
    })
    .map_err(|error| io::Error::other(format!("it can't start enough threads: {error}; try again")))
}

fn stamp_of(path: &Path) -> io::Result<[i64; 4]> {
    path.metadata().map(|found| [found.dev() as i64, found.ino() as i64, found.mtime(), found.mtime_nsec()])
}

/// The child's first step. It marks what follows on stderr as its reason.
pub fn begin_trial() {
    eprintln!("{BEGUN}");
}

/// The child's side. `words` are its flags and its config file, and `read` tries the state.
pub fn serve_trial(words: &[OsString], read: impl FnOnce(&[u8]) -> io::Result<()>) -> io::Result<()> {
    check_room_for_threads()?;
    writeln!(io::stdout(), "{READY}{}", serde_json::to_string(words)?)?;
    let mut state = Vec::new();
    io::stdin().read_to_end(&mut state)?;
    read(&state).map_err(|error| io::Error::other(format!("it can't read the agent's state: {error}")))?;
    writeln!(io::stdout(), "{OK}")
}
