//! Starts a command and waits for it, with as little work as possible between the two readings of the clock.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Instant;

use rustix::fs::Access;
use rustix::process::WaitOptions;

use super::RunnerError;
use super::output::OutputTail;

const STACK_BYTES: usize = 64 << 10;

/// What one run took.
pub struct RunUsage {
    pub wall_ns: u64,
    pub user_ns: u64,
    pub system_ns: u64,
    pub max_rss_bytes: u64,
    /// Whether a process that it started is still running.
    pub left_a_process: bool,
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

/// A command whose program has been looked up.
pub struct Program {
    /// How an error names it.
    what: String,
    path: CString,
    argv: CStringArray,
}

impl Program {
    pub fn new(what: String, argv: &[impl AsRef<OsStr>]) -> Result<Self, RunnerError> {
        let name = argv.first().ok_or(RunnerError::Plan)?.as_ref();
        let Some(path) = locate(name) else {
            let how = format!(
                "can't start: {} is not on the PATH; quote each command whole, and for a shell's builtin, add --shell",
                name.display()
            );
            return Err(RunnerError::Command { what, how, output: String::new() });
        };
        let path = CString::new(path.as_os_str().as_bytes()).map_err(|_| RunnerError::Plan)?;
        let argv = CStringArray::new(argv.iter().map(|word| word.as_ref().as_bytes().to_vec()));
        Ok(Self { what, path, argv: argv.map_err(|_| RunnerError::Plan)? })
    }
}

fn locate(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let dirs = std::env::var_os("PATH").unwrap_or_else(|| "/usr/local/bin:/usr/bin:/bin".into());
    let is_program = |path: &PathBuf| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok();
    std::env::split_paths(&dirs).map(|dir| dir.join(name)).find(is_program)
}

pub struct TimedSpawner {
    environment: CStringArray,
    output: OutputTail,
    null: File,
    /// What earlier runs left running, such as a server from `--setup`.
    orphans: BTreeSet<u32>,
    /// Its elements have a stack's alignment.
    stack: Vec<u128>,
}

/// What a child shares with its parent until it execs.
struct ChildContext<'a> {
    program: &'a Program,
    environment: &'a CStringArray,
    stdout: RawFd,
    stderr: RawFd,
    errno: Option<i32>,
}

impl TimedSpawner {
    pub fn new(variables: &[(String, String)]) -> io::Result<Self> {
        // SAFETY: the default is no handler. Rust ignores this signal, and commands would inherit that.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        // KAON_INPUT holds the plan, which the commands don't need.
        let inherited = std::env::vars_os().filter(|(name, _)| name != "KAON_INPUT");
        let all = inherited.chain(variables.iter().map(|(name, value)| (name.into(), value.into())));
        let environment =
            CStringArray::new(all.map(|(name, value)| [name.as_bytes(), value.as_bytes()].join(&b'=')))?;
        Ok(Self {
            environment,
            output: OutputTail::new()?,
            null: File::options().write(true).open("/dev/null")?,
            orphans: BTreeSet::new(),
            stack: Vec::new(),
        })
    }

    /// Runs a command that must succeed.
    pub fn run(&mut self, program: &Program) -> Result<(), RunnerError> {
        self.run_to(self.output.write_end.as_raw_fd(), program).map(drop)
    }

    /// Like `run`, but returns the usage and discards stdout, since reading it would take time on the command's own
    /// cores.
    pub fn measure(&mut self, program: &Program) -> Result<RunUsage, RunnerError> {
        self.run_to(self.null.as_raw_fd(), program)
    }

    fn run_to(&mut self, stdout: RawFd, program: &Program) -> Result<RunUsage, RunnerError> {
        let ran = self.spawn_and_wait(stdout, program);
        let output = self.output.take();
        let earlier = std::mem::replace(&mut self.orphans, live_orphans());
        let left_a_process = !self.orphans.is_subset(&earlier);
        let how = match ran {
            Ok((status, usage)) => match (status.code(), status.signal()) {
                (Some(0), _) => return Ok(RunUsage { left_a_process, ..usage }),
                (Some(code), _) => format!("exited with code {code}"),
                _ => format!("was ended by {}", status.to_string().replace(':', "")),
            },
            Err(error) => format!("can't start: {error}"),
        };
        let output = String::from_utf8_lossy(&output).into_owned();
        Err(RunnerError::Command { what: program.what.clone(), how, output })
    }

    fn spawn_and_wait(&mut self, stdout: RawFd, program: &Program) -> io::Result<(ExitStatus, RunUsage)> {
        let stderr = self.output.write_end.as_raw_fd();
        let mut start = ChildContext { program, environment: &self.environment, stdout, stderr, errno: None };
        // To run a script with no `#!` line, `execvpe` copies the list of arguments onto the stack.
        let stack_bytes = STACK_BYTES + size_of_val(&program.argv.pointers[..]);
        self.stack.resize(self.stack.len().max(stack_bytes / size_of::<u128>()), 0);
        let stack = self.stack.as_mut_ptr_range().end;
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: it is made of integers.
        let (mut status, mut used) = (0, unsafe { std::mem::zeroed::<libc::rusage>() });
        let began = Instant::now();
        // SAFETY: this thread is suspended until the child execs or exits, so the child has the stack and `start` alone.
        let pid = unsafe { libc::clone(exec, stack.cast(), flags, (&raw mut start).cast()) };
        // SAFETY: both pointers are to live locals. No handler is installed that could interrupt the wait.
        if pid < 0 || unsafe { libc::wait4(pid, &mut status, 0, &mut used) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let wall_ns = began.elapsed().as_nanos() as u64;
        if let Some(errno) = start.errno {
            return Err(io::Error::from_raw_os_error(errno));
        }
        let [user_ns, system_ns] =
            [used.ru_utime, used.ru_stime].map(|time| (time.tv_sec * 1_000_000 + time.tv_usec) as u64 * 1000);
        let usage = RunUsage {
            wall_ns,
            user_ns,
            system_ns,
            max_rss_bytes: used.ru_maxrss as u64 * 1024,
            left_a_process: false,
        };
        Ok((ExitStatus::from_raw(status), usage))
    }
}

/// A task inherits its descendants' orphans. Those that have ended are reaped, or they would pile up.
fn live_orphans() -> BTreeSet<u32> {
    loop {
        match rustix::process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            Ok(None) => break,
            Err(_) => return BTreeSet::new(),
        }
    }
    // The kernel gives orphans to the first thread.
    let listed = std::fs::read_to_string(format!("/proc/self/task/{}/children", std::process::id()));
    listed.unwrap_or_default().split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// The child. It shares its parent's memory, so it must not allocate or take a lock. glibc's `execvpe` does neither,
/// and it hands a script with no `#!` line to `/bin/sh`.
extern "C" fn exec(start: *mut c_void) -> c_int {
    // SAFETY: the parent passed a `ChildContext` and waits, and its lists are null-ended arrays of C strings.
    unsafe {
        let start = &mut *start.cast::<ChildContext<'_>>();
        if libc::dup2(start.stdout, 1) >= 0 && libc::dup2(start.stderr, 2) >= 0 {
            let Program { path, argv, .. } = start.program;
            libc::execvpe(path.as_ptr(), argv.pointers.as_ptr(), start.environment.pointers.as_ptr());
        }
        start.errno = Some(*libc::__errno_location());
        libc::_exit(127)
    }
}
