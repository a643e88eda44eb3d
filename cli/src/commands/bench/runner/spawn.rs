//! Starts a command and waits for it, with as little work as possible between the two readings of the clock.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use rustix::fs::Access;
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::time::{ClockId, clock_gettime};

use super::output::OutputTail;
use super::tree::{self, ProcessTree, TreeUsage};
use super::{RunnerError, Tolerance, alarm};

const STACK_BYTES: usize = 64 << 10;

/// What one run took.
pub struct RunUsage {
    pub wall_ns: u64,
    pub tree: TreeUsage,
    pub exit_code: u8,
    /// Whether a process that it started is still running.
    pub left_a_process: bool,
}

/// Where a run's stdout goes. Its stderr goes to the tail, unless both are inherited.
#[derive(Default)]
pub enum Stdout {
    /// The pipe whose end an error shows.
    #[default]
    Tail,
    Null,
    Inherit,
    File(File),
    /// The file takes stdout, and stderr is inherited.
    Diverted(File),
}

/// How often the memory of a run's processes is added up. The kernel itself keeps only the largest one's peak.
#[derive(Clone, Copy)]
pub struct MemorySampling {
    pause: Duration,
    /// A pause is at least this many times as long as the sample before it.
    pause_factor: u32,
    /// A child's peak is at least what it had before its exec. A fork is slower, but has none of the runner's code.
    forks: bool,
}

impl MemorySampling {
    /// It takes at most 0.4% of a run's time, and none of a short run's.
    pub const LIGHT: Self = Self { pause: Duration::from_millis(20), pause_factor: 250, forks: false };
    pub const CLOSE: Self = Self { pause: Duration::from_millis(1), pause_factor: 4, forks: true };
}

/// One run of a program.
#[derive(Default)]
pub struct Invocation {
    /// How an error names it.
    pub what: String,
    /// Such as ` in timed run 3`, to follow how it failed.
    pub when: String,
    pub contender: Option<usize>,
    pub argv: Vec<OsString>,
    /// On top of the runner's own. If a name comes twice, the last value counts.
    pub variables: Vec<(OsString, OsString)>,
    pub directory: Option<PathBuf>,
    pub stdin: Option<File>,
    pub stdout: Stdout,
    pub timeout: Option<Duration>,
    pub tolerance: Tolerance,
    pub sampling: Option<MemorySampling>,
}

impl Invocation {
    pub fn new(what: impl Into<String>, argv: &[impl AsRef<OsStr>]) -> Self {
        Self {
            what: what.into(),
            argv: argv.iter().map(|word| word.as_ref().into()).collect(),
            ..Self::default()
        }
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.variables.push((name.into(), value.into()));
    }

    pub fn failure(&self, how: impl std::fmt::Display, output: &[u8]) -> RunnerError {
        RunnerError::Command {
            what: self.what.clone(),
            how: how.to_string(),
            output: String::from_utf8_lossy(output).into_owned(),
            contender: self.contender,
        }
    }

    /// A path as the program would see it.
    pub fn resolve(&self, path: &Path) -> PathBuf {
        self.directory.as_deref().unwrap_or("".as_ref()).join(path)
    }
}

/// A list as `execve` takes it.
struct CStringArray {
    pointers: Vec<*const c_char>,
    _owned: Vec<CString>,
}

impl CStringArray {
    fn new(strings: impl Iterator<Item = Vec<u8>>) -> io::Result<Self> {
        let owned = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = owned.iter().map(|string| string.as_ptr()).chain([std::ptr::null()]).collect();
        Ok(Self { pointers, _owned: owned })
    }
}

/// What a child needs until it execs.
struct ChildContext {
    path: CString,
    argv: CStringArray,
    environment: CStringArray,
    directory: Option<CString>,
    /// What becomes its stdin, stdout and stderr.
    streams: [RawFd; 3],
    /// Where it writes its `errno` if it can't exec.
    failure: RawFd,
}

pub struct TimedSpawner {
    environment: BTreeMap<OsString, OsString>,
    output: OutputTail,
    null: File,
    /// The ends of the pipe for a child that can't exec.
    failures: (OwnedFd, OwnedFd),
    tree: ProcessTree,
    /// Its elements have a stack's alignment.
    stack: Vec<u128>,
}

impl TimedSpawner {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the default is no handler. Rust ignores this signal, and commands would inherit that.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        alarm::install();
        // A task is one already, but not in a container.
        let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        let mut spawner = Self {
            environment: std::env::vars_os().collect(),
            output: OutputTail::new()?,
            null: File::options().write(true).open("/dev/null")?,
            failures: pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?,
            tree: ProcessTree::default(),
            stack: Vec::new(),
        };
        // It holds the plan, which the commands don't need.
        spawner.withhold("KAON_INPUT");
        Ok(spawner)
    }

    /// Stops passing on one of the runner's own variables.
    pub fn withhold(&mut self, name: &str) {
        self.environment.remove(OsStr::new(name));
    }

    /// The value that a run would have for a variable.
    pub fn variable<'a>(&'a self, run: &'a Invocation, name: &str) -> Option<&'a OsStr> {
        let own = run.variables.iter().rfind(|it| it.0 == name).map(|it| &it.1);
        own.or(self.environment.get(OsStr::new(name))).map(OsString::as_os_str)
    }

    /// Finds a program as a run would.
    pub fn locate(&self, run: &Invocation, name: &OsStr) -> Option<PathBuf> {
        if name.as_bytes().contains(&b'/') {
            return Some(name.into());
        }
        let dirs = self.variable(run, "PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
        let is_program = |path: PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
        std::env::split_paths(dirs).map(|dir| dir.join(name)).find(|path| is_program(run.resolve(path)))
    }

    /// Runs a program to its end. It must succeed, or fail in a way that the run tolerates.
    pub fn run(&mut self, run: &Invocation) -> Result<RunUsage, RunnerError> {
        let ran = self.context(run).and_then(|context| self.spawn_and_wait(run, context));
        let (status, wall_ns, mut tree) = match ran {
            Ok(ran) => ran,
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                self.tree.kill();
                let limit = run.timeout.unwrap_or_default();
                return Err(
                    run.failure(format!("timed out after {limit:?}{}", run.when), &self.output.take())
                );
            }
            Err(error) => return Err(run.failure(format!("can't start: {error}"), &[])),
        };
        let (left_a_process, output) = (self.tree.finish(&mut tree), self.output.take());
        let exit_code = status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(255) as u8;
        if run.tolerance.accepts(exit_code) {
            return Ok(RunUsage { wall_ns, tree, exit_code, left_a_process });
        }
        let how = match status.code() {
            Some(code) => format!("exited with code {code}"),
            None => format!("was ended by {}", status.to_string().replace(':', "")),
        };
        Err(run.failure(how + &run.when, &output))
    }

    fn context(&self, run: &Invocation) -> io::Result<ChildContext> {
        if let Some(directory) = run.directory.as_ref().filter(|it| !it.is_dir()) {
            return Err(io::Error::other(format!("there is no directory {}", directory.display())));
        }
        let name = run.argv.first().map_or("".as_ref(), OsString::as_os_str);
        let path = self.locate(run, name).ok_or_else(|| {
            io::Error::other(format!(
                "{} is not on the PATH; quote each command whole, and for a shell's builtin, add --shell",
                name.display()
            ))
        })?;
        let own = run.variables.iter().map(|(name, value)| (name, value));
        let mut environment = BTreeMap::from_iter(&self.environment);
        environment.extend(own);
        let environment =
            environment.into_iter().map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'='));
        let tail = self.output.write_end.as_raw_fd();
        let (stdout, stderr) = match &run.stdout {
            Stdout::Tail => (tail, tail),
            Stdout::Null => (self.null.as_raw_fd(), tail),
            Stdout::Inherit => (1, 2),
            Stdout::File(file) => (file.as_raw_fd(), tail),
            Stdout::Diverted(file) => (file.as_raw_fd(), 2),
        };
        let c_path = |path: &PathBuf| CString::new(path.as_os_str().as_bytes());
        Ok(ChildContext {
            path: c_path(&path)?,
            argv: CStringArray::new(run.argv.iter().map(|word| word.as_bytes().to_vec()))?,
            environment: CStringArray::new(environment)?,
            directory: run.directory.as_ref().map(c_path).transpose()?,
            streams: [run.stdin.as_ref().map_or(0, File::as_raw_fd), stdout, stderr],
            failure: self.failures.1.as_raw_fd(),
        })
    }

    /// Gives the status, the nanoseconds and the usage. After a timeout, the child is still running.
    fn spawn_and_wait(
        &mut self,
        run: &Invocation,
        mut start: ChildContext,
    ) -> io::Result<(ExitStatus, u64, TreeUsage)> {
        // To run a script with no `#!` line, `execvpe` copies the list of arguments onto the stack.
        let stack_bytes = STACK_BYTES + size_of_val(&start.argv.pointers[..]);
        self.stack.resize(self.stack.len().max(stack_bytes / size_of::<u128>()), 0);
        let stack = self.stack.as_mut_ptr_range().end;
        let sharing = if run.sampling.is_some_and(|it| it.forks) { 0 } else { libc::CLONE_VM };
        let flags = sharing | libc::CLONE_VFORK | libc::SIGCHLD;
        let mut peak = 0;
        if let Some(pause) = run.sampling.map(|it| it.pause).into_iter().chain(run.timeout).min() {
            alarm::ring_after(pause);
        }
        let began = Instant::now();
        // SAFETY: this thread is suspended until the child execs or exits, so the child has the stack and `start` alone.
        let pid = unsafe { libc::clone(exec, stack.cast(), flags, (&raw mut start).cast()) };
        let waited =
            if pid < 0 { Err(io::Error::last_os_error()) } else { self.wait(pid, run, began, &mut peak) };
        let wall_ns = began.elapsed().as_nanos() as u64;
        alarm::cancel();
        let (_, status, mut usage) = waited?;
        let mut errno = [0; size_of::<c_int>()];
        if status != 0 && rustix::io::read(&self.failures.0, &mut errno).is_ok() {
            return Err(io::Error::from_raw_os_error(c_int::from_ne_bytes(errno)));
        }
        usage.max_rss_bytes = usage.max_rss_bytes.max(peak);
        Ok((ExitStatus::from_raw(status), wall_ns, usage))
    }

    /// Whenever the alarm interrupts the wait, it checks the timeout and raises `peak`.
    fn wait(
        &self,
        pid: i32,
        run: &Invocation,
        began: Instant,
        peak: &mut u64,
    ) -> io::Result<(i32, i32, TreeUsage)> {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        loop {
            match tree::wait(pid, 0) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                ended => return ended,
            }
            let mut pause = run.timeout.map_or(Duration::MAX, |limit| limit.saturating_sub(began.elapsed()));
            if pause.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            if let Some(sampling) = run.sampling {
                let before = cpu_time();
                *peak = self.tree.memory(*peak).max(*peak);
                pause =
                    pause.min(sampling.pause.max(cpu_time().saturating_sub(before) * sampling.pause_factor));
            }
            alarm::ring_after(pause.min(Duration::from_secs(3600)));
        }
    }
}

/// The child. It may share its parent's memory, so it must not allocate or take a lock. glibc's `execvpe` does neither,
/// and it hands a script with no `#!` line to `/bin/sh`.
extern "C" fn exec(start: *mut c_void) -> c_int {
    // SAFETY: the parent passed a `ChildContext` and waits, and its lists are null-ended arrays of C strings.
    unsafe {
        let start = &mut *start.cast::<ChildContext>();
        let is_ready = (0..).zip(start.streams).all(|(to, from)| from == to || libc::dup2(from, to) >= 0)
            && start.directory.as_ref().is_none_or(|directory| libc::chdir(directory.as_ptr()) == 0);
        if is_ready {
            libc::execvpe(
                start.path.as_ptr(),
                start.argv.pointers.as_ptr(),
                start.environment.pointers.as_ptr(),
            );
        }
        libc::write(start.failure, libc::__errno_location().cast(), size_of::<c_int>());
        libc::_exit(127)
    }
}
