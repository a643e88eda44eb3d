//! The processes of frameworks. Each gets a lease of one slot that only its launcher knows of, and a sandbox.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_mesos::notes::Key;
use kaon_mesos::{Bag, Id, Process, Reason, State};
use kaon_schema::message::{Account, Assign, Kill, Resize, Started, Task, Tasks};
use kaon_schema::{JobId, LeaseId, Message, Outcome, Report, Resources, Template, Word, limits};

use super::fetcher;

/// No master's lease has this bit.
const OWN_LEASE: u64 = 1 << 63;
/// Mesos adds this to a command's limit, for its own executor.
const SPARE_MEM_BYTES: u64 = 32 << 20;
/// The sandboxes of so many seconds share a scratch folder, and are deleted together.
const GENERATION_SECONDS: u64 = 600;
const PATH: &str = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A command task or an executor.
#[derive(Clone)]
pub(super) struct Owner {
    pub framework: Key,
    pub id: Id,
    pub is_executor: bool,
}

pub(super) struct Start {
    pub owner: Owner,
    pub process: Process,
    pub needs: Bag,
    pub account: Account,
    pub grace: Duration,
    /// As `NAME=VALUE`, unless the command sets them itself.
    pub variables: Vec<String>,
}

/// How a process has ended, in the words of a task's status.
#[derive(Clone)]
pub(super) struct Ending {
    pub state: State,
    pub reason: Option<Reason>,
    pub message: String,
    /// As `wait` gives it, or -1.
    pub status: i32,
}

impl Ending {
    pub fn new(state: State, reason: Reason, message: impl ToString) -> Self {
        Self { state, reason: Some(reason), message: message.to_string(), status: -1 }
    }

    /// For a state that needs no words, and is no end.
    pub fn plain(state: State) -> Self {
        Self { state, reason: None, message: String::new(), status: -1 }
    }
}

pub(super) enum Event {
    Started(Owner, Started),
    Ended(Owner, Ending),
}

/// All who share a generation and an account have their sandboxes in one scratch folder.
pub(super) struct Sandbox {
    pub generation: JobId,
    pub account: Account,
    /// Within that.
    pub path: String,
}

struct Entry {
    owner: Owner,
    sandbox: Sandbox,
    /// Its own, while its files are fetched.
    next: Option<Assign>,
    revocable: Resources,
    /// How long it may run, and once it does, until when.
    time_limit: Option<Duration>,
    expiry: Option<Instant>,
    /// Why it is being ended, if it is.
    ending: Option<Ending>,
}

#[derive(Default)]
pub(super) struct Processes {
    all: BTreeMap<LeaseId, Entry>,
    last: u64,
    /// When each is killed that was asked to end, or that has a time limit.
    deadlines: BTreeSet<(Instant, LeaseId)>,
    pub for_launcher: Vec<Message>,
}

/// The lease of a launcher's message, if that is one of these.
pub(super) fn lease_of(message: &Message) -> Option<LeaseId> {
    let lease = match message {
        Message::Started(it) => it.lease,
        Message::Reports(it) => it.lease,
        Message::Returned(it) => it.lease,
        Message::Output(it) => it.lease,
        Message::Freed(it) => it.lease,
        _ => return None,
    };
    is_own(lease).then_some(lease)
}

/// Whether a lease is that of a framework's process.
pub(crate) fn is_own(lease: LeaseId) -> bool {
    lease.0 & OWN_LEASE != 0
}

impl Processes {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn get(&self, lease: LeaseId) -> Option<(&Owner, &Sandbox)> {
        self.all.get(&lease).map(|entry| (&entry.owner, &entry.sandbox))
    }

    pub fn oldest_generation(&self) -> Option<JobId> {
        self.all.values().next().map(|entry| entry.sandbox.generation)
    }

    /// `time` is in seconds since 1970.
    pub fn start(
        &mut self,
        Start { owner, process, needs, account, grace, mut variables }: Start,
        time: f64,
    ) -> LeaseId {
        self.last += 1;
        let (lease, job) = (LeaseId(OWN_LEASE | self.last), JobId(time as u64 / GENERATION_SECONDS));
        let Process { mut template, uris, time_limit, is_docker, .. } = process;
        variables.extend(template.container.is_none().then(|| PATH.into()));
        variables
            .extend(is_docker.then(|| format!("MESOS_CONTAINER_NAME=mesos-{}-{}", time as u64, self.last)));
        variables.retain(|entry| {
            let name = entry.split_inclusive('=').next().unwrap_or_default();
            !template.env.iter().any(|own| own.text.starts_with(name.as_bytes()))
        });
        // They aren't inherited, since an image replaces what is.
        template.env.extend(variables.into_iter().map(Word::literal));
        let path = format!("{}/{:.48}.{}", owner.framework.1, owner.id.value, self.last);
        let sandbox = Sandbox { generation: job, account: account.clone(), path };
        let template = Template {
            sandbox: sandbox.path.clone().into(),
            stdout_path: Some(Word::literal("stdout")),
            stderr_path: Some(Word::literal("stderr")),
            revocable: needs.revocable.milli_cpus.0 > 0,
            grace_us: Some(
                (grace.as_micros() as u64)
                    .clamp(*limits::SERVICE_TIMES_US.start(), *limits::SERVICE_TIMES_US.end()),
            ),
            ..template
        };
        let mut slot = needs.firm + needs.revocable;
        // An executor's share changes with its tasks, and a limit can't.
        slot.mem_bytes =
            if owner.is_executor || slot.mem_bytes == 0 { 0 } else { slot.mem_bytes + SPARE_MEM_BYTES };
        slot.milli_cpus.0 = slot.milli_cpus.0.max(1);
        self.for_launcher.push(
            Resize {
                lease,
                slot,
                slots: 1,
                class: template.class(),
                account: Some(account),
                ..Resize::default()
            }
            .into(),
        );
        let fetch = (!uris.is_empty()).then(|| fetcher::template(&uris, &template));
        let assign = |template| Assign { lease, job, template: Arc::new(template), durable: false };
        let (first, next) = match fetch {
            Some(fetch) => (assign(fetch), Some(assign(template))),
            None => (assign(template), None),
        };
        self.run(first);
        let revocable = needs.revocable;
        self.all
            .insert(lease, Entry { owner, sandbox, next, revocable, time_limit, expiry: None, ending: None });
        lease
    }

    /// An executor's tasks may be revocable when it isn't.
    pub fn change_revocable(&mut self, lease: LeaseId, change: impl FnOnce(Resources) -> Resources) {
        self.all.entry(lease).and_modify(|entry| entry.revocable = change(entry.revocable));
    }

    /// Signals it if `is_asked`, and kills it at the latest at `deadline`. The first ending that is given stands.
    pub fn end(&mut self, lease: LeaseId, ending: Option<Ending>, is_asked: bool, deadline: Option<Instant>) {
        let Some(entry) = self.all.get_mut(&lease) else { return };
        // One that is being killed on request is out of time no more.
        if let Some(due) = entry.expiry.take() {
            self.deadlines.remove(&(due, lease));
        }
        // Its fetcher may have ended already, so that nothing is there to be signalled.
        entry.ending = entry.ending.take().or(ending).or_else(|| entry.next.as_ref().map(|_| killed_early()));
        self.for_launcher.extend(is_asked.then(|| Kill { lease, gently: true, index: None }.into()));
        self.deadlines.extend(deadline.map(|due| (due, lease)));
    }

    pub fn end_all(&mut self) {
        self.for_launcher
            .extend(self.all.keys().map(|&lease| Kill { lease, gently: true, index: None }.into()));
    }

    /// Kills the newest, until the rest have no more revocable resources than are spare.
    pub fn evict(&mut self, mut spare: Resources, now: Instant) {
        let mut doomed = Vec::new();
        for (&lease, entry) in self.all.iter().filter(|(_, entry)| entry.ending.is_none()) {
            if spare.covers(entry.revocable) { spare -= entry.revocable } else { doomed.push(lease) }
        }
        let ending =
            Ending::new(State::Gone, Reason::ContainerPreempted, "its revocable resources were wanted back");
        doomed.into_iter().for_each(|lease| self.end(lease, Some(ending.clone()), false, Some(now)));
    }

    pub fn on_launcher_message(&mut self, lease: LeaseId, message: Message, now: Instant) -> Option<Event> {
        let entry = self.all.get_mut(&lease)?;
        let ending = match (message, entry.next.is_some()) {
            (Message::Started(started), false) => {
                entry.expiry = entry.time_limit.and_then(|time| now.checked_add(time));
                self.deadlines.extend(entry.expiry.map(|due| (due, lease)));
                return Some(Event::Started(entry.owner.clone(), started));
            }
            (Message::Returned(it), _) if !it.indexes.is_empty() => killed_early(),
            (Message::Reports(it), false) => ending_of(it.reports.first()?),
            (Message::Reports(it), true) => match it.reports.first()? {
                report if report.outcome == Outcome::Canceled || entry.ending.is_some() => killed_early(),
                report if report.succeeded() => {
                    let next = entry.next.take()?;
                    self.run(next);
                    return None;
                }
                report => Ending::new(State::Failed, Reason::ContainerLaunchFailed, fetcher::failure(report)),
            },
            _ => return None,
        };
        self.for_launcher.push(Resize { lease, ..Resize::default() }.into());
        let entry = self.all.remove(&lease)?;
        if let Some(due) = entry.expiry {
            self.deadlines.remove(&(due, lease));
        }
        let own = entry
            .ending
            .filter(|_| ending.state != State::Finished)
            .map(|own| Ending { status: ending.status, ..own });
        Some(Event::Ended(entry.owner, own.unwrap_or(ending)))
    }

    pub fn on_launcher_lost(&mut self) -> Vec<Event> {
        let ending = Ending::new(State::Gone, Reason::ExecutorTerminated, "its agent's launcher ended");
        self.for_launcher.clear();
        std::mem::take(&mut self.all)
            .into_values()
            .map(|entry| Event::Ended(entry.owner, ending.clone()))
            .collect()
    }

    /// Says when it next has to.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        while let Some(&(due, lease)) = self.deadlines.first() {
            let is_there = self.all.contains_key(&lease);
            if is_there && now < due {
                return Some(due);
            }
            self.deadlines.pop_first();
            if let Some(entry) = self.all.get_mut(&lease).filter(|entry| entry.expiry == Some(due)) {
                let message = "it ran for longer than its `max_completion_time`";
                entry.ending = Some(Ending::new(State::Failed, Reason::MaxCompletionTimeReached, message));
            }
            self.for_launcher.extend(is_there.then(|| Kill { lease, gently: false, index: None }.into()));
        }
        None
    }

    fn run(&mut self, assign: Assign) {
        let tasks = Tasks {
            lease: assign.lease,
            tasks: vec![Task { attempt: 1, ..Task::default() }],
            ..Tasks::default()
        };
        self.for_launcher.extend([assign.into(), tasks.into()]);
    }
}

pub(super) fn killed_early() -> Ending {
    Ending::new(State::Killed, Reason::TaskKilledDuringLaunch, "it was killed before it began")
}

fn ending_of(report: &Report) -> Ending {
    let (state, reason, message) = match (report.outcome, report.exit_code) {
        (Outcome::Exited, Some(code)) => (
            if code == 0 { State::Finished } else { State::Failed },
            None,
            format!("Command exited with status {code}"),
        ),
        (Outcome::Canceled, _) => (State::Killed, None, "Command was killed".into()),
        (Outcome::OutOfMemory, _) => {
            let message = "Memory limit exceeded: it used more than its mem resource".into();
            (State::Failed, Some(Reason::ContainerLimitationMemory), message)
        }
        (outcome, _) => (
            State::Failed,
            outcome.is_launch_failure().then_some(Reason::ContainerLaunchFailed),
            report.sentence(),
        ),
    };
    let status =
        report.signal.map(i32::from).or(report.exit_code.map(|code| i32::from(code) << 8)).unwrap_or(-1);
    Ending { state, reason, message, status }
}
