//! A task from its spawn to its report: its output, its timeout, and how it is ended.

use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use kaon_schema::{Chunk, LeaseId, Outcome, Report, Stream};
use rustix::process::{self, Pid, Signal};

use super::capture::Capture;
use super::kernel::Exit;
use super::queues::Queues;

/// How long a task has from SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(1);
/// The most reads of one pipe after its task's end. Only a writer outside the launcher's reach needs more.
const LAST_READS: usize = 1024;

pub(super) struct Running {
    pub lease: LeaseId,
    pub captures: [Capture; 2],
    pub live: bool,
    pub started: Instant,
    /// When it times out, or its grace ends.
    pub deadline: Option<Instant>,
    /// What was left of its time when its output began to wait for a master.
    pub suspended: Option<Duration>,
    /// Absent once it has been reaped.
    pub pid: Option<Pid>,
    /// What is known so far. An outcome other than `Exited` says why the launcher is ending it.
    pub report: Report,
}

impl Running {
    /// Reads one of its pipes once, and returns whether that may hold more.
    pub fn read(&mut self, stream: usize, buffer: &mut Vec<u8>, queues: &mut Queues) -> bool {
        let more = self.captures[stream].read(buffer);
        if let Some((bytes, offset)) = self.captures[stream].take_chunk(self.live) {
            let (Report { index, attempt, .. }, stream) =
                (&self.report, [Stream::Stdout, Stream::Stderr][stream]);
            queues.send_output(self.lease, Chunk { index: *index, attempt: *attempt, stream, bytes, offset });
        }
        more
    }

    /// Asks it to end if `gently`, and kills it otherwise. The first reason stands.
    pub fn end(&mut self, reason: Outcome, gently: bool, now: Instant) {
        let Some(pid) = self.pid else { return };
        let was_asked = self.report.outcome != Outcome::Exited;
        if !was_asked {
            self.report.outcome = reason;
        }
        if !gently {
            // It may have left its group. What else has, is a stray as soon as the task is gone.
            let _ =
                (process::kill_process_group(pid, Signal::KILL), process::kill_process(pid, Signal::KILL));
            self.deadline = None;
        } else if !was_asked {
            let _ = process::kill_process_group(pid, Signal::TERM)
                .or_else(|_| process::kill_process(pid, Signal::TERM));
            self.deadline = Some(now + GRACE);
        }
    }

    /// Its timeout doesn't run while it may be blocked through no fault of its own.
    pub fn set_blocked(&mut self, is_blocked: bool, now: Instant) {
        if self.report.outcome != Outcome::Exited || self.pid.is_none() {
            return;
        }
        match is_blocked {
            true => {
                self.suspended =
                    self.suspended.or(self.deadline.take().map(|due| due.saturating_duration_since(now)))
            }
            false => {
                self.deadline = self.deadline.or(self.suspended.take().and_then(|left| now.checked_add(left)))
            }
        }
    }

    pub fn on_deadline(&mut self, now: Instant) {
        self.end(Outcome::TimedOut, self.report.outcome == Outcome::Exited, now);
    }

    pub fn on_exit(&mut self, exit: Exit, launch_failure: Option<(Outcome, String)>, now: Instant) {
        (self.pid, self.deadline) = (None, None);
        let report = &mut self.report;
        report.run_us = now.saturating_duration_since(self.started).as_micros() as u64;
        if let Some(failure) = launch_failure {
            (report.outcome, report.message) = failure;
            return;
        }
        (report.cpu_us, report.max_rss_bytes) = (exit.cpu_us, exit.max_rss_bytes);
        report.exit_code = exit.status.code().map(|code| code as u8);
        report.signal = exit.status.signal().map(|signal| signal as u8);
        if report.outcome == Outcome::Exited && report.signal.is_some() {
            report.outcome = Outcome::Signaled;
        }
    }

    /// Reports it, with what it left in its pipes, and frees its slot. Returns the pipes.
    pub fn finish(mut self, buffer: &mut Vec<u8>, queues: &mut Queues, now: Instant) -> [OwnedFd; 2] {
        for stream in 0..2 {
            (0..LAST_READS).all(|_| self.read(stream, buffer, queues));
        }
        let [(stdout, stdout_offset, first), (stderr, stderr_offset, second)] =
            self.captures.map(Capture::into_rest);
        queues.finish(
            self.lease,
            Report { stdout, stderr, stdout_offset, stderr_offset, ..self.report },
            now,
        );
        [first, second]
    }
}
