//! The spawn floor: what it takes to run commands and capture their output, with no scheduler at all.

#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, WaitOptions};

const STACK_WORDS: usize = 4096;

/// A command, with its program found and its strings made ahead of time.
pub struct Floor {
    file: CString,
    argv: Vec<CString>,
    envp: Vec<CString>,
}

/// One process at a time.
struct Slot {
    file: *const c_char,
    argv: Vec<*const c_char>,
    envp: Vec<*const c_char>,
    write_ends: [RawFd; 2],
    read_ends: Option<[OwnedFd; 2]>,
    pid: Option<Pid>,
    stack: Vec<u128>,
}

impl Floor {
    /// It runs in this process's environment, as kaon's tasks and the peers' do.
    pub fn new(command: &[&str]) -> Result<Self> {
        let file =
            crate::peers::find_program(command[0]).with_context(|| format!("no {} here", command[0]))?;
        let entries = std::env::vars_os().map(|(name, value)| [name, value].join("=".as_ref()).into_vec());
        Ok(Self {
            file: CString::new(file.into_os_string().into_vec())?,
            argv: command.iter().map(|&word| CString::new(word)).collect::<Result<_, _>>()?,
            envp: entries.map(CString::new).collect::<Result<_, _>>()?,
        })
    }

    /// Runs it `count` times from a thread per slot, each with `vfork`. Returns the bytes of output.
    pub fn run_on_threads(&self, count: u64, slots: usize) -> Result<u64> {
        let started = AtomicU64::new(0);
        let work = || -> Result<u64> {
            let (mut slot, mut bytes) = (self.slot(), 0);
            while started.fetch_add(1, Ordering::Relaxed) < count {
                slot.start(libc::CLONE_VFORK)?;
                let ended = rustix::process::waitpid(slot.pid, WaitOptions::empty())?;
                bytes += slot.finish(ended.context("a blocking wait gave nothing")?.1.exit_status())?;
            }
            Ok(bytes)
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..slots).map(|_| scope.spawn(work)).collect();
            let joined = others.into_iter().map(|thread| thread.join().expect("it does not panic"));
            [work()].into_iter().chain(joined).sum()
        })
    }

    /// The same from this thread alone, which never waits for an exec. It needs a thread with no other children.
    pub fn run_on_one_thread(&self, count: u64, slots: usize) -> Result<u64> {
        let mut slots: Vec<Slot> = (0..count.min(slots as u64)).map(|_| self.slot()).collect();
        slots.iter_mut().try_for_each(|slot| slot.start(0))?;
        let (mut left, mut bytes) = (count - slots.len() as u64, 0);
        for _ in 0..count {
            let own = WaitOptions::from_bits_retain(libc::__WNOTHREAD as u32);
            let (pid, status) = rustix::process::wait(own)?.context("a blocking wait gave nothing")?;
            let slot = slots.iter_mut().find(|slot| slot.pid == Some(pid)).context("another child ended")?;
            bytes += slot.finish(status.exit_status())?;
            if left > 0 {
                left -= 1;
                slot.start(0)?;
            }
        }
        Ok(bytes)
    }

    fn slot(&self) -> Slot {
        let array =
            |strings: &[CString]| strings.iter().map(|it| it.as_ptr()).chain([std::ptr::null()]).collect();
        let (file, argv, envp) = (self.file.as_ptr(), array(&self.argv), array(&self.envp));
        Slot {
            file,
            argv,
            envp,
            write_ends: [-1; 2],
            read_ends: None,
            pid: None,
            stack: Vec::with_capacity(STACK_WORDS),
        }
    }
}

impl Slot {
    fn start(&mut self, flags: c_int) -> Result<()> {
        let flags = flags | libc::CLONE_VM | libc::SIGCHLD;
        let pipe = || pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK);
        let (stdout, stderr) = (pipe()?, pipe()?);
        self.write_ends = [stdout.1.as_raw_fd(), stderr.1.as_raw_fd()];
        self.read_ends = Some([stdout.0, stderr.0]);
        let top = self.stack.as_mut_ptr().wrapping_add(STACK_WORDS).cast();
        // SAFETY: the stack is this slot's alone, and the slot is neither moved nor dropped until the child is gone.
        let pid = unsafe { libc::clone(exec, top, flags, std::ptr::from_mut(self).cast()) };
        self.pid = Some(Pid::from_raw(pid.max(0)).with_context(std::io::Error::last_os_error)?);
        Ok(())
    }

    /// The output is small, so it can wait in the pipes until the process has ended.
    fn finish(&mut self, code: Option<i32>) -> Result<u64> {
        self.pid = None;
        ensure!(code == Some(0), "the floor's command failed");
        let pipes = self.read_ends.take().into_iter().flatten();
        Ok(pipes.map(|pipe| rustix::io::read(pipe, &mut [0; 256]).unwrap_or(0) as u64).sum())
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.pid.inspect(|&pid| _ = rustix::process::waitpid(Some(pid), WaitOptions::empty()));
    }
}

extern "C" fn exec(slot: *mut c_void) -> c_int {
    let slot = slot.cast::<Slot>();
    // SAFETY: the parent leaves these fields alone while the child lives. The calls touch `errno` only on failure.
    unsafe {
        libc::dup2((*slot).write_ends[0], 1);
        libc::dup2((*slot).write_ends[1], 2);
        libc::execve((*slot).file, (*slot).argv.as_ptr(), (*slot).envp.as_ptr());
    }
    127
}
