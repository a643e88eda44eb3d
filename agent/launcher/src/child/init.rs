//! A confined task's parent, which is also its container's first process. It passes SIGTERM on, reaps orphans, and
//! leaves the task's status in the plan. Since it never execs, it costs a stack and no memory of its own.
//!
//! It is why a task can enter a cgroup safely. When the kernel kills for memory, it kills all that shares its victim's,
//! which would be the launcher; but it never picks a child whose parent waits in `vfork`. The init does that waiting,
//! outside the cgroup, so that the launcher needn't.

use std::cell::{Cell, UnsafeCell};
use std::ffi::CString;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::failure::{Failure, Step};
use super::{
    Container, HERE, Identity, Plan, address, block_signals, call, close_from, must, stand_alone, text,
};
use crate::cgroups::Version;
use crate::kernel::{self, SIGSET_BYTES, Stack};

/// The way into a cgroup, as [`Tree::entrances`](crate::cgroups::Tree::entrances) gives it.
#[derive(Clone)]
pub(crate) struct Cgroup {
    pub version: Version,
    pub entrances: Arc<[CString]>,
    /// Its limit, or 0.
    pub mem_bytes: u64,
}

pub(crate) struct Confinement {
    pub cgroup: Option<Cgroup>,
    pub container: Option<Container>,
    is_idle: bool,
    /// A check gets no grace, and nothing else ends what it leaves in a container.
    pub is_check: bool,
    /// Whether its command comes later, with a cue.
    pub(super) is_built_ahead: bool,
    /// The files that the task has to write to, to enter its cgroup.
    entrances: [Cell<Option<usize>>; 4],
    stack: Box<UnsafeCell<MaybeUninit<Stack>>>,
    /// A futex, which is 1 while the init is to start no task.
    pub(super) waits: AtomicU32,
    /// Whether the container is complete, and the task has been started in it.
    pub has_started: AtomicBool,
    /// The task's, as `wait` gives it.
    pub status: Cell<Option<i32>>,
}

impl Confinement {
    pub fn new(cgroup: Option<Cgroup>, container: Option<Container>, is_idle: bool) -> Self {
        // SAFETY: what it holds may be uninitialized.
        let stack = unsafe { Box::new_uninit().assume_init() };
        let (entrances, waits, has_started, status) = Default::default();
        Self {
            cgroup,
            container,
            is_idle,
            is_check: false,
            is_built_ahead: false,
            entrances,
            stack,
            waits,
            has_started,
            status,
        }
    }

    /// The same, for a init that builds its container and then waits for its [cue](Plan::cue).
    pub fn waiting(self) -> Self {
        Self { waits: AtomicU32::new(1), is_built_ahead: true, ..self }
    }

    /// Starts the task, and returns once it has ended.
    pub(super) fn mind(&self, plan: &Plan) -> Result<(), Failure> {
        block_signals(u64::MAX)?;
        let directory = self.open_cgroup()?;
        self.container.as_ref().map_or(Ok(()), |it| it.enter(plan.account.as_deref()))?;
        while self.waits.load(Ordering::Acquire) == 1 {
            let wait = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as usize;
            call(libc::SYS_futex, [self.waits.as_ptr() as usize, wait, 1]);
        }
        // SAFETY: the plan and the stack outlast this process, which waits until the task has left them.
        let start = |cgroup| unsafe {
            kernel::clone(libc::CLONE_VFORK, cgroup, self.stack.get().cast(), begin_task, plan)
        };
        let mut task = start(directory);
        // Seccomp filters often hide `clone3`, and before Linux 5.7 it has no room for a cgroup.
        let is_lacking = matches!(-task as i32, libc::ENOSYS | libc::EPERM | libc::E2BIG);
        if let Some(directory) = directory.filter(|_| is_lacking) {
            let flags = (libc::O_WRONLY | libc::O_CLOEXEC) as usize;
            self.entrances[0].set(Some(must(
                Step::Cgroup,
                libc::SYS_openat,
                [directory, text(c"cgroup.procs"), flags],
            )?));
            task = start(None);
        }
        if task < 0 {
            return Err((Step::SetUp, task));
        }
        self.has_started.store(true, Ordering::Release);
        let _ = close_from(0);
        self.wait_for(task);
        if self.is_check {
            call(libc::SYS_kill, [-task as usize, libc::SIGKILL as usize]);
        }
        Ok(())
    }

    /// Passes SIGTERM on. After that it waits for the task's whole group, which gets the grace even if its shell doesn't
    /// take it.
    fn wait_for(&self, task: isize) {
        let stop = match &self.container {
            _ if self.is_check => libc::SIGKILL,
            Some(container) => container.stop_signal(),
            None => libc::SIGTERM,
        } as usize;
        let (heard, mut is_stopping) = (kernel::signal_set(&[libc::SIGCHLD, libc::SIGTERM]), false);
        let has_group = || !self.is_check && call(libc::SYS_kill, [-task as usize, 0]) == 0;
        while self.status.get().is_none() || (is_stopping && has_group()) {
            let signal = call(libc::SYS_rt_sigtimedwait, [address(&heard), 0, 0, SIGSET_BYTES]);
            if signal == libc::SIGTERM as isize {
                is_stopping = true;
                if call(libc::SYS_kill, [-task as usize, stop]) < 0 && self.status.get().is_none() {
                    call(libc::SYS_kill, [task as usize, stop]);
                }
            }
            let mut status = 0i32;
            while (is_stopping || self.status.get().is_none())
                && let ended @ 1.. =
                    call(libc::SYS_wait4, [usize::MAX, &raw mut status as usize, libc::WNOHANG as usize])
            {
                if ended == task {
                    self.status.set(Some(status));
                }
            }
        }
    }

    /// Returns its directory, in version 2.
    fn open_cgroup(&self) -> Result<Option<usize>, Failure> {
        let Some(Cgroup { version, entrances, .. }) = &self.cgroup else { return Ok(None) };
        for (path, opened) in entrances.iter().zip(&self.entrances) {
            let open = |flags: i32| {
                must(Step::Cgroup, libc::SYS_openat, [HERE, text(path), (flags | libc::O_CLOEXEC) as usize])
            };
            match version {
                Version::One => opened.set(Some(open(libc::O_WRONLY)?)),
                Version::Two => return open(libc::O_PATH).map(Some),
            }
        }
        Ok(None)
    }

    /// In the task's own process.
    fn close_in(&self, account: Option<&Identity>) -> Result<(), Failure> {
        for file in self.entrances.iter().filter_map(Cell::get) {
            must(Step::Cgroup, libc::SYS_write, [file, text(c"0"), 1])?;
        }
        if self.container.is_some() && self.cgroup.is_some() {
            // Its own cgroup becomes the root, as the mounts in its /sys have it.
            must(Step::Cgroup, libc::SYS_unshare, [libc::CLONE_NEWCGROUP as usize])?;
        }
        // A directory or a program named through /proc/self/fd must not lead out.
        close_from(3)?;
        match &self.container {
            Some(container) => container.drop_privileges(account)?,
            None => account.map_or(Ok(()), |account| account.assume(0))?,
        }
        stand_alone()?;
        if self.is_idle {
            must(Step::SetUp, libc::SYS_sched_setscheduler, [0, libc::SCHED_IDLE as usize, address(&0i32)])?;
        }
        Ok(())
    }
}

extern "C" fn begin_task(plan: &Plan) -> i32 {
    let closed_in = plan.confinement.as_ref().map_or(Ok(()), |it| it.close_in(plan.account.as_deref()));
    let Err(failure) = closed_in.and_then(|()| plan.execute());
    plan.give_up(failure)
}
