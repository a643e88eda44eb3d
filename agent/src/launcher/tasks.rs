//! All of a launcher's processes: starting them, reading them, and reaping them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use kaon_runtime::Courtesy;
use kaon_schema::{LeaseId, Outcome, Report};
use rustc_hash::FxHashMap;
use rustix::process::{Pid, Resource, Rlimit};
use rustix::time::ClockId;

use super::capture::{Pipes, READ_BYTES};
use super::command::Command;
use super::kernel;
use super::queues::{Queued, Queues};
use super::running::Running;
use super::spawn::{Child, Spawner};
use crate::strays::Strays;

/// Descriptors that are not for running tasks: the launcher's own, and the next task's pipes.
const RESERVED_DESCRIPTORS: u64 = 16;
/// The most spawns in one turn, so that a burst of them delays no report and no kill for long.
const SPAWNS_PER_TURN: usize = 32;
/// From this age on, the output of a detached job's task is sent as it is written, so that it can be followed.
const LIVE_AGE: Duration = Duration::from_millis(250);
const SHORTAGE_PAUSE: Duration = Duration::from_millis(20);

pub(super) struct Tasks<'a> {
    poller: BorrowedFd<'a>,
    spawner: Spawner,
    strays: Strays,
    /// By the id of their pipes.
    running: FxHashMap<u64, Running>,
    children: FxHashMap<Pid, (u64, Child)>,
    deadlines: BTreeSet<(Instant, u64)>,
    /// When each task that is not live yet will be. The later id has the later time.
    to_go_live: BTreeMap<u64, Instant>,
    /// Tasks that were reaped, and wait for the strays to die.
    exited: Vec<u64>,
    strays_due: Option<Instant>,
    /// The tokens of pipes that may hold output.
    backlog: VecDeque<u64>,
    spare_pipes: Option<Pipes>,
    to_close: Vec<OwnedFd>,
    courtesy: Courtesy,
    next_id: u64,
    /// As many as there are descriptors for. The rest wait in their queues.
    most_running: usize,
    buffer: Vec<u8>,
}

impl<'a> Tasks<'a> {
    pub fn new(poller: BorrowedFd<'a>) -> io::Result<Self> {
        let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
        let raised = current != maximum
            && rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok();
        let [rlim_cur, rlim_max] = [current, maximum].map(|limit| limit.unwrap_or(libc::RLIM_INFINITY));
        let descriptors = if raised { rlim_max } else { rlim_cur };
        Ok(Self {
            poller,
            spawner: Spawner::new(raised.then_some(libc::rlimit { rlim_cur, rlim_max })),
            strays: Strays::adopt()?,
            running: FxHashMap::default(),
            children: FxHashMap::default(),
            deadlines: BTreeSet::new(),
            to_go_live: BTreeMap::new(),
            exited: Vec::new(),
            strays_due: None,
            backlog: VecDeque::new(),
            spare_pipes: None,
            to_close: Vec::new(),
            courtesy: Courtesy::default(),
            next_id: 0,
            most_running: (descriptors.saturating_sub(RESERVED_DESCRIPTORS) / 2).max(1) as usize,
            buffer: Vec::with_capacity(READ_BYTES),
        })
    }

    pub fn on_readable(&mut self, token: u64) {
        if let Some(task) = self.running.get_mut(&(token / 2))
            && !std::mem::replace(&mut task.captures[token as usize % 2].is_backlogged, true)
        {
            self.backlog.push_back(token);
        }
    }

    pub fn reap(&mut self, now: Instant) {
        while let Some((pid, exit)) = kernel::reap() {
            let Some((id, child)) = self.children.remove(&pid) else { continue };
            let launch_failure = self.spawner.on_reaped(child);
            self.change(id, |task| task.on_exit(exit, launch_failure, now));
            self.exited.push(id);
            self.to_go_live.remove(&id);
            if self.children.is_empty() {
                // The sweep that follows reaps any other child.
                return;
            }
        }
    }

    /// Ends the tasks that `is_doomed` picks by their lease and index.
    pub fn kill(&mut self, is_doomed: impl Fn(LeaseId, u64) -> bool, gently: bool, now: Instant) {
        let doomed = self.running.iter().filter(|(_, task)| is_doomed(task.lease, task.report.index));
        for id in doomed.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.change(id, |task| task.end(Outcome::Canceled, gently, now));
        }
    }

    /// Does what is due, and says when more will be.
    pub fn step(&mut self, queues: &mut Queues, now: Instant) -> Option<Instant> {
        while let Some(&(_, id)) = self.deadlines.first().filter(|(due, _)| *due <= now) {
            self.change(id, |task| task.on_deadline(now));
        }
        while let Some(id) =
            self.to_go_live.first_entry().filter(|it| *it.get() <= now).map(|it| it.remove_entry().0)
        {
            self.change(id, |task| task.live = true);
            (2 * id..2 * id + 2).for_each(|token| self.on_readable(token));
        }
        self.finish_exited(queues, now);
        let starts_due = self.start_queued(queues, now);
        let more_to_read = self.read_backlog(queues, now);
        let soonest = self.deadlines.first().map(|&(due, _)| due);
        [
            soonest,
            self.to_go_live.values().next().copied(),
            self.strays_due,
            starts_due,
            more_to_read.then_some(now),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Does what can wait until reports have gone. The next task's pipes are made only when none runs: a new
    /// child often waits for this thread's cpu.
    pub fn tidy(&mut self, now: Instant) {
        if self.running.is_empty() && self.spare_pipes.is_none() {
            self.courtesy.give_way(now);
            self.spare_pipes = self.take_pipes().ok();
        }
        self.to_close.clear();
    }

    /// Kills every descendant, and waits for them.
    pub fn clear(mut self) {
        self.kill(|_, _| true, false, Instant::now());
        let patience = Instant::now() + Duration::from_secs(5);
        while !self.children.is_empty() && Instant::now() < patience {
            std::thread::sleep(Duration::from_micros(200));
            self.reap(Instant::now());
        }
        self.strays.clear();
    }

    /// A task is over only once all that it left behind is dead.
    fn finish_exited(&mut self, queues: &mut Queues, now: Instant) {
        if self.exited.is_empty() {
            return;
        }
        self.strays_due = self.strays.sweep(now);
        if self.strays_due.is_none() {
            let exited = self.exited.drain(..).filter_map(|id| self.running.remove(&id));
            self.to_close.extend(exited.flat_map(|task| task.finish(&mut self.buffer, queues, now)));
        }
    }

    /// Says when to go on, if it stopped for anything but the end of a task.
    fn start_queued(&mut self, queues: &mut Queues, now: Instant) -> Option<Instant> {
        for _ in 0..SPAWNS_PER_TURN {
            let has_room = self.running.len() < self.most_running;
            let queued = has_room.then(|| queues.next_to_start())??;
            let message = match queued.assignment.can_expand(&queued.task).then(|| self.start(&queued)) {
                Some(Ok(())) => continue,
                // The host is short of processes, descriptors or memory. The end of a task gives some back.
                Some(Err(_)) if !self.running.is_empty() => {
                    queues.put_back(queued);
                    return Some(now + SHORTAGE_PAUSE);
                }
                Some(Err(error)) => format!("can't make a process: {error}"),
                None => "with its input in it, the command is too long; pass large data in a file".into(),
            };
            let (index, attempt, outcome) = (queued.task.index, queued.task.attempt, Outcome::SpawnFailed);
            queues.finish(
                queued.lease,
                Report { index, attempt, outcome, message, ..Report::default() },
                now,
            );
        }
        Some(now)
    }

    fn start(&mut self, Queued { lease, task, assignment, since }: &Queued) -> io::Result<()> {
        let (pipes, command) = (self.take_pipes()?, Command::new(assignment.clone(), task));
        let (started, clock) = (Instant::now(), rustix::time::clock_gettime(ClockId::Monotonic));
        let child = self.spawner.spawn(command, pipes.write_ends())?;
        let report = Report {
            index: task.index,
            attempt: task.attempt,
            queued_us: started.saturating_duration_since(*since).as_micros() as u64,
            spawned_ns: clock.tv_sec as u64 * 1_000_000_000 + clock.tv_nsec as u64,
            ..Report::default()
        };
        let (id, template) = (pipes.id, &assignment.template);
        let deadline =
            template.timeout_us.and_then(|timeout| started.checked_add(Duration::from_micros(timeout)));
        self.deadlines.extend(deadline.map(|due| (due, id)));
        self.to_go_live.extend(assignment.durable.then(|| (id, started + LIVE_AGE)));
        let (captures, live, pid) = (pipes.captures, template.live, Some(child.pid));
        self.running.insert(
            id,
            Running { lease: *lease, captures, live, started, deadline, suspended: None, pid, report },
        );
        self.children.insert(child.pid, (id, child));
        Ok(())
    }

    fn take_pipes(&mut self) -> io::Result<Pipes> {
        self.spare_pipes.take().map(Ok).unwrap_or_else(|| {
            self.to_close.clear();
            self.next_id += 1;
            Pipes::new(self.next_id, self.poller)
        })
    }

    /// Reads each pipe once, unless its lease is out of window. Returns whether more could be read now.
    fn read_backlog(&mut self, queues: &mut Queues, now: Instant) -> bool {
        let mut more = false;
        for _ in 0..self.backlog.len() {
            let Some(token) = self.backlog.pop_front() else { break };
            let (Some(task), stream) = (self.running.get_mut(&(token / 2)), token as usize % 2) else {
                continue;
            };
            let is_backlogged =
                !queues.may_send_output(task.lease) || task.read(stream, &mut self.buffer, queues);
            task.captures[stream].is_backlogged = is_backlogged;
            self.backlog.extend(is_backlogged.then_some(token));
            more |= is_backlogged && queues.may_send_output(task.lease);
            let is_blocked = is_backlogged && queues.waits_for_store(task.lease);
            if is_blocked || task.suspended.is_some() {
                self.change(token / 2, |task| task.set_blocked(is_blocked, now));
            }
        }
        more
    }

    /// Changes a task, and keeps its place among the deadlines true.
    fn change(&mut self, id: u64, change: impl FnOnce(&mut Running)) {
        let Some(task) = self.running.get_mut(&id) else { return };
        task.deadline.inspect(|&due| _ = self.deadlines.remove(&(due, id)));
        change(task);
        self.deadlines.extend(task.deadline.map(|due| (due, id)));
    }
}
