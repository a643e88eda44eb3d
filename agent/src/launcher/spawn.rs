//! Makes a task's process. The child shares the launcher's memory until it execs, as after `vfork`, but the
//! launcher doesn't wait for that: a slow disk or a dead mount then holds up that task and no other.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering};

use kaon_schema::Outcome;
use rustix::process::Pid;

use super::command::Command;
use super::kernel::{SIGSET_BYTES, syscall};

/// The child calls nothing but the kernel, and no signal handler is installed that could run on its stack.
const STACK_BYTES: usize = 16 << 10;

#[repr(align(16))]
struct Stack(#[allow(dead_code)] [u8; STACK_BYTES]);

/// The step at which a child gave up.
#[derive(Clone, Copy)]
enum Step {
    SetUp = 1,
    Directory,
    Find,
    Interpreter,
    Execute,
}

/// What a child reads, and where it leaves word of a failure.
struct Plan {
    command: Command,
    cwd: Option<*const u8>,
    outputs: [RawFd; 2],
    open_files: Option<libc::rlimit>,
    /// Which of the command's files is tried first, and then which was tried last.
    file: AtomicUsize,
    failed_step: AtomicI32,
    errno: AtomicI32,
}

/// A process that has not been reaped. Dropping it leaks its memory, which the process may still be using.
pub(super) struct Child {
    pub pid: Pid,
    plan: NonNull<Plan>,
    stack: NonNull<MaybeUninit<Stack>>,
}

/// Starts children, and reuses their stacks.
pub(super) struct Spawner {
    /// The limit that tasks get, where the launcher has raised its own.
    open_files: Option<libc::rlimit>,
    #[allow(clippy::vec_box)]
    stacks: Vec<Box<MaybeUninit<Stack>>>,
}

impl Spawner {
    pub fn new(open_files: Option<libc::rlimit>) -> Self {
        Self { open_files, stacks: Vec::new() }
    }

    /// The kernel kills the child when the calling *thread* ends.
    pub fn spawn(&mut self, command: Command, outputs: [BorrowedFd<'_>; 2]) -> io::Result<Child> {
        let plan = NonNull::from(Box::leak(Box::new(Plan {
            cwd: (!command.cwd().is_empty()).then(|| command.cwd().as_ptr().cast()),
            file: AtomicUsize::new(command.likeliest_file()),
            command,
            outputs: outputs.map(|fd| fd.as_raw_fd()),
            open_files: self.open_files,
            failed_step: AtomicI32::new(0),
            errno: AtomicI32::new(0),
        })));
        let stack = NonNull::from(Box::leak(self.stacks.pop().unwrap_or_else(Box::new_uninit)));
        let (top, flags) = (stack.as_ptr().wrapping_add(1).cast(), libc::CLONE_VM | libc::SIGCHLD);
        // SAFETY: the stack and the plan stay allocated and unchanged until the child is reaped. The child
        // touches no other memory, not even `errno`.
        let pid = unsafe { libc::clone(become_task, top, flags, plan.as_ptr().cast()) };
        match Pid::from_raw(pid.max(0)) {
            Some(pid) => Ok(Child { pid, plan, stack }),
            None => {
                let error = io::Error::last_os_error();
                self.reclaim(plan, stack);
                Err(error)
            }
        }
    }

    /// Takes back a child that was reaped. Returns why it never became the task, if it didn't.
    pub fn on_reaped(&mut self, child: Child) -> Option<(Outcome, String)> {
        let plan = self.reclaim(child.plan, child.stack);
        plan.command.remember_file(plan.file.load(Ordering::Acquire));
        let steps = [Step::SetUp, Step::Directory, Step::Find, Step::Interpreter, Step::Execute];
        let step = steps.into_iter().find(|&step| step as i32 == plan.failed_step.load(Ordering::Acquire))?;
        Some(explain(step, plan.errno.load(Ordering::Acquire), &plan.command))
    }

    fn reclaim(&mut self, plan: NonNull<Plan>, stack: NonNull<MaybeUninit<Stack>>) -> Box<Plan> {
        // SAFETY: both were leaked from boxes in `spawn`, and their child is gone or never was.
        let (plan, stack) = unsafe { (Box::from_raw(plan.as_ptr()), Box::from_raw(stack.as_ptr())) };
        self.stacks.push(stack);
        plan
    }
}

extern "C" fn become_task(plan: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes a plan that outlives this process's use of it.
    let plan = unsafe { &*plan.cast::<Plan>() };
    let Err((step, negated_errno)) = plan.carry_out();
    plan.errno.store(-negated_errno as i32, Ordering::Release);
    plan.failed_step.store(step as i32, Ordering::Release);
    127
}

impl Plan {
    /// Runs in the child. It must not allocate, panic or use thread-local storage, all of which are shared.
    fn carry_out(&self) -> Result<std::convert::Infallible, (Step, isize)> {
        // SAFETY: every pointer that is passed below is into the plan or to a local, and has the call's type.
        let call = |number, args| unsafe { syscall(number, args) };
        let must = |step, number, args| match call(number, args) {
            error @ ..0 => Err((step, error)),
            _ => Ok(()),
        };
        must(Step::SetUp, libc::SYS_setpgid, [0; 4])?;
        must(Step::SetUp, libc::SYS_prctl, [libc::PR_SET_PDEATHSIG as usize, libc::SIGKILL as usize, 0, 0])?;
        // The task's orphans stay with it while it lives. So any that reach the launcher may be killed.
        must(Step::SetUp, libc::SYS_prctl, [libc::PR_SET_CHILD_SUBREAPER as usize, 1, 0, 0])?;
        must(Step::SetUp, libc::SYS_dup3, [self.outputs[0] as usize, 1, 0, 0])?;
        must(Step::SetUp, libc::SYS_dup3, [self.outputs[1] as usize, 2, 0, 0])?;
        if let Some(limit) = &self.open_files {
            let args = [0, libc::RLIMIT_NOFILE as usize, std::ptr::from_ref(limit) as usize, 0];
            must(Step::SetUp, libc::SYS_prlimit64, args)?;
        }
        let no_signals = 0u64;
        let args = [libc::SIG_SETMASK as usize, &raw const no_signals as usize, 0, SIGSET_BYTES];
        must(Step::SetUp, libc::SYS_rt_sigprocmask, args)?;
        if let Some(cwd) = self.cwd {
            must(Step::Directory, libc::SYS_chdir, [cwd as usize, 0, 0, 0])?;
        }

        let Command { argv, envp, files, .. } = &self.command;
        let execute = |file: *const u8| {
            call(libc::SYS_execve, [file as usize, argv.as_ptr() as usize, envp.as_ptr() as usize, 0])
        };
        let likeliest = files.iter().enumerate().nth(self.file.load(Ordering::Relaxed));
        for (at, &file) in likeliest.into_iter().chain(files.iter().enumerate()) {
            self.file.store(at, Ordering::Release);
            let error = execute(file);
            if !matches!(-error as i32, libc::ENOENT | libc::ENOTDIR | libc::EACCES) {
                return Err((Step::Execute, error));
            }
        }
        self.file.store(0, Ordering::Release);
        // A file that exists was refused for its mode, or because the kernel found no interpreter for it.
        let exists =
            |file: *const u8| call(libc::SYS_faccessat, [libc::AT_FDCWD as usize, file as usize, 0, 0]) == 0;
        let error = execute(*files.iter().find(|&&file| exists(file)).ok_or((Step::Find, 0))?);
        Err((if -error as i32 == libc::ENOENT { Step::Interpreter } else { Step::Execute }, error))
    }
}

fn explain(step: Step, errno: i32, command: &Command) -> (Outcome, String) {
    let (program, cause) = (clipped(command.program()), io::Error::from_raw_os_error(errno));
    let cant_execute = |why: &str| (Outcome::NotExecutable, format!("can't execute {program}: {why}"));
    match (step, errno) {
        (Step::Directory, _) => {
            let cwd = clipped(command.cwd());
            (
                Outcome::BadDirectory,
                format!("can't enter the working directory {cwd}: {cause}; choose one with --cwd"),
            )
        }
        (Step::Find, _) if program.contains(' ') => {
            (Outcome::CommandNotFound, format!("command not found: {program}; a script needs --shell"))
        }
        (Step::Find, _) => (Outcome::CommandNotFound, format!("command not found: {program}")),
        (Step::Interpreter, _) => {
            cant_execute("its interpreter is missing; check its #! line and its line endings")
        }
        (Step::Execute, libc::EACCES) => {
            cant_execute("permission denied; it must be a file with execute permission")
        }
        (Step::Execute, libc::ENOEXEC) => {
            cant_execute("it is no program for this host; a script needs a #! line")
        }
        (Step::SetUp, _) | (_, libc::ENOMEM | libc::EAGAIN | libc::ENFILE | libc::EMFILE) => {
            (Outcome::SpawnFailed, format!("can't start {program}: {cause}"))
        }
        (_, libc::E2BIG) => {
            (Outcome::SpawnFailed, format!("can't start {program}: {cause}; pass large data in a file"))
        }
        (Step::Execute, _) => cant_execute(&cause.to_string()),
    }
}

/// A path for a message. One that is cut is too long to be a path.
fn clipped(path: &CStr) -> String {
    let bytes = path.to_bytes();
    match bytes.get(..200).filter(|_| bytes.len() >= libc::PATH_MAX as usize) {
        Some(start) => format!("{}…", String::from_utf8_lossy(start)),
        None => path.to_string_lossy().into_owned(),
    }
}
