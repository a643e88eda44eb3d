//! The launcher: a small process beside each of an agent's shards, which spawns and reaps tasks. It holds the
//! queues of that shard's leases, so a freed slot is refilled without a word to any other process.
//!
//! A task waits in `queues`, gets its process from the `starter`, becomes its `command` in the `child`, and is
//! among the running `tasks` until its report.

mod capture;
mod cdi;
#[allow(missing_docs)]
pub mod cgroups;
mod child;
mod command;
mod cores;
mod descriptors;
mod devices;
mod features;
mod images;
#[allow(missing_docs)]
pub mod inventory;
mod items;
mod kernel;
mod memory;
#[allow(missing_docs)]
pub mod orphans;
mod pens;
mod ports;
mod quarters;
#[allow(missing_docs)]
mod queues;
mod running;
mod spawn;
mod stage;
mod starter;
mod stdin;
mod task_environments;
mod tasks;
mod warm_container;

use std::collections::VecDeque;
use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{Assign, Checked, ImageRoot, RunCheck, TaskEnvironment, WantImage};
use kaon_schema::{Container, Message};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

use serde::{Deserialize, Serialize};

pub use self::command::{Assignment, Root};
use self::descriptors::Purpose;
pub use self::features::{NoContainers, NoThreads, check_containers, check_threads};
use self::images::Images;
use self::items::Stock;
use self::pens::Pens;
use self::ports::Ports;
use self::quarters::Quarters;
pub use self::queues::{Queued, Queues};
use self::starter::Starter;
use self::task_environments::{Place, TaskEnvironments};
use self::tasks::Tasks;
use crate::cgroups::Tree;
use crate::inventory::Items;

/// The argument that makes this program a launcher.
pub const SUBCOMMAND: &str = "internal-launcher";
/// The variable that holds its [`Setup`], in TOML.
pub const SETUP_VARIABLE: &str = "KAON_LAUNCHER";

/// What a launcher is called, and so each of its children until that execs.
const PROCESS_NAME: &str = "kaon-launcher";

/// What an agent tells its launchers at their start.
#[derive(Clone, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct Setup {
    pub agent: String,
    pub agent_pid: i32,
    /// Tells this start of the agent from every other on the host.
    pub agent_key: String,
    pub items: Vec<Items>,
    pub cgroups: Option<Tree>,
    /// Whether a collector wants to hear of long tasks. If not, no cgroup is touched until a task needs one.
    pub watches: bool,
    /// The roots of the image cache, where containers can run.
    pub roots: Option<OsString>,
    /// The limit on open files that the agent started with.
    pub open_files: Option<u64>,
    /// The memory that the agent offers.
    pub mem_bytes: u64,
}

const LINK: u64 = u64::MAX;
const SIGNALS: u64 = u64::MAX - 1;
const HEARD_SIGNALS: u64 = kernel::signal_set(&[libc::SIGCHLD]);
/// Whoever sends one of the last three to all of kaon's processes wants the agent to stop, which gives tasks their grace.
const IGNORED_SIGNALS: u64 = kernel::signal_set(&[libc::SIGPIPE, libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);

/// Serves the agent on the socket that is stdin. When that closes, kills every descendant and returns.
/// Call it first in `main`.
pub fn run() -> Result<(), LinkError> {
    let setup = std::env::var(SETUP_VARIABLE).ok().and_then(|text| toml::from_str(&text).ok());
    let setup: Setup = setup.ok_or_else(|| io::Error::other("only an agent can start it"))?;
    kernel::reset_signals();
    kernel::block_signals(HEARD_SIGNALS | IGNORED_SIGNALS);
    rustix::thread::set_name(&CString::new(PROCESS_NAME).map_err(io::Error::from)?)
        .map_err(io::Error::from)?;
    // Tasks get no terminal, and a terminal's signals reach none of them.
    rustix::process::setsid().map_err(io::Error::from)?;
    // The first thread is left to collect orphans.
    let thread = std::thread::Builder::new().name(PROCESS_NAME.into()).spawn(move || serve(&setup))?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn serve(setup: &Setup) -> Result<(), LinkError> {
    #[allow(unsafe_code)]
    // SAFETY: neither thread has opened anything yet.
    unsafe { kernel::keep_standard_descriptors() }?;
    let link = Link::local(take_stdin()?, "the agent");
    let poller = epoll::create(CreateFlags::CLOEXEC).map_err(io::Error::from)?;
    let mut launcher = Launcher::new(setup, link, poller.as_fd())?;
    let Err(cause) = launcher.turn_until_stopped();
    launcher.tasks.clear();
    if matches!(cause, LinkError::Closed) { Ok(()) } else { Err(cause) }
}

/// Leaves the empty stdin that tasks inherit.
fn take_stdin() -> io::Result<OwnedFd> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::stdio::dup2_stdin(std::fs::File::open("/dev/null")?)?;
    Ok(socket)
}

struct Launcher<'a> {
    agent: &'a str,
    link: Link,
    /// Whether the poller also says when the link takes more.
    awaits_room: bool,
    poller: BorrowedFd<'a>,
    signals: OwnedFd,
    queues: Queues,
    tasks: Tasks<'a>,
    /// What waits for descriptors: an instance's checks, and the questions of jobs whose answers had to be dropped.
    postponed_checks: VecDeque<RunCheck>,
    postponed_questions: VecDeque<Message>,
}

impl<'a> Launcher<'a> {
    fn new(setup: &'a Setup, link: Link, poller: BorrowedFd<'a>) -> io::Result<Self> {
        let signals = kernel::signal_fd(HEARD_SIGNALS)?;
        epoll::add(poller, &link, EventData::new_u64(LINK), EventFlags::IN)?;
        epoll::add(poller, &signals, EventData::new_u64(SIGNALS), EventFlags::IN)?;
        let mut pens = setup.cgroups.clone().map(|tree| Pens::new(tree, poller)).transpose()?;
        pens.iter_mut().filter(|_| setup.watches).try_for_each(Pens::gather_plain_tasks)?;
        let quarters = Quarters {
            pens,
            images: Images::new(setup.roots.clone().map(Into::into)),
            task_environments: TaskEnvironments::new(),
            stock: Stock::new(setup),
            ports: Ports::new(),
            cores: cores::Cores::detect(setup)?,
        };
        let tasks = Tasks::new(Starter::new(poller, setup.open_files), quarters, setup)?;
        Ok(Self {
            agent: &setup.agent,
            link,
            awaits_room: false,
            poller,
            signals,
            queues: Queues::default(),
            tasks,
            postponed_checks: VecDeque::new(),
            postponed_questions: VecDeque::new(),
        })
    }

    fn turn_until_stopped(&mut self) -> Result<std::convert::Infallible, LinkError> {
        let mut events: Vec<Event> = Vec::with_capacity(256);
        let mut deadline = None;
        loop {
            self.sleep(&mut events, deadline)?;
            let now = Instant::now();
            for Event { data, flags, .. } in events.drain(..) {
                match data.u64() {
                    LINK => self.read_link(now)?,
                    SIGNALS => self.read_signals(now),
                    alarm @ pens::ALARMS.. => {
                        self.tasks.quarters.pens.iter_mut().for_each(|it| it.on_alarm(alarm, now))
                    }
                    pipe @ stdin::TOKENS.. => self.tasks.stdin_pipes.on_writable(pipe, now),
                    pipe if flags.contains(EventFlags::IN) => self.tasks.on_readable(pipe),
                    _ => {}
                }
            }
            let postponed_due = self.resume_postponed(now);
            let tasks_due = self.tasks.step(&mut self.queues, now);
            deadline = tasks_due.into_iter().chain(postponed_due).chain(self.queues.end_turn(now)).min();
            self.queues.outbox.drain(..).for_each(|message| self.link.send(message));
            self.flush()?;
            deadline = deadline.into_iter().chain(self.tasks.tidy(now)).min();
        }
    }

    fn sleep(&self, events: &mut Vec<Event>, deadline: Option<Instant>) -> io::Result<()> {
        // Longer timeouts need a newer kernel.
        const LONGEST: Duration = Duration::from_secs(3600);
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).min(LONGEST));
        let timeout = left.and_then(|left| Timespec::try_from(left).ok());
        match epoll::wait(self.poller, rustix::buffer::spare_capacity(events), timeout.as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    fn read_link(&mut self, now: Instant) -> Result<(), LinkError> {
        self.link.fill()?;
        while let Some(message) = self.link.pop()? {
            match message {
                Message::Resize(resize) => self.queues.on_resize(&resize),
                Message::Assign(assign) => self.on_assign(assign),
                Message::ImageRoot(answer) => self.on_image(answer, now),
                Message::TaskEnvironment(answer) => self.on_task_environment(answer, now),
                Message::Evict(evict) => {
                    self.tasks.evict(evict.lease, self.queues.overhang(evict.lease), now)
                }
                Message::RunCheck(check) => self.on_check(check),
                Message::Tasks(tasks) => self.queues.on_tasks(tasks, now),
                Message::StreamData(data) => self.tasks.on_stream_data(&data, now),
                Message::TakeBack(ask) => self.queues.take_back(ask.lease, ask.count),
                Message::Window(window) => self.queues.on_window(window.lease, window.bytes),
                Message::Kill(kill) => {
                    self.queues.on_kill(&kill);
                    let is_doomed =
                        |lease, index| lease == kill.lease && kill.index.is_none_or(|it| it == index);
                    self.tasks.kill(is_doomed, kill.gently, now);
                }
                other => return Err(LinkError::Unexpected(other.name())),
            }
        }
        Ok(())
    }

    /// Says when it next has to.
    fn resume_postponed(&mut self, now: Instant) -> Option<Instant> {
        while !self.postponed_checks.is_empty()
            && self.tasks.has_descriptors(Purpose::Check)
            && let Some(check) = self.postponed_checks.pop_front()
        {
            self.on_check(check);
        }
        // One at a time, since its answer may take the last descriptor.
        if !self.postponed_questions.is_empty()
            && self.tasks.has_descriptors(Purpose::Lock)
            && let Some(question) = self.postponed_questions.pop_front()
        {
            self.link.send(question);
        }
        let is_done = self.postponed_checks.is_empty() && self.postponed_questions.is_empty();
        (!is_done).then(|| now + tasks::SHORTAGE_PAUSE)
    }

    fn on_check(&mut self, check: RunCheck) {
        if !self.tasks.has_descriptors(Purpose::Check) {
            self.postponed_checks.push_back(check);
        } else if let Err(error) = self.tasks.run_check(&check) {
            self.link.send(Checked { check, failure: format!("can't be started: {error}") });
        }
    }

    fn on_assign(&mut self, assign: Assign) {
        let Some(account) = self.queues.account(assign.lease) else { return };
        let (place, question) = self.tasks.quarters.task_environments.place_for(&assign, account);
        question.into_iter().for_each(|question| self.link.send(question));
        let (root, question) = match &assign.template.container {
            Some(container) => self.tasks.quarters.images.root_for(assign.lease, container),
            None => (Root::Host, None),
        };
        question.into_iter().for_each(|question| self.link.send(question));
        let user = account.user.as_str().into();
        self.queues.on_assign(assign.lease, Assignment::for_user(assign, root, place, user, self.agent));
    }

    fn on_image(&mut self, answer: ImageRoot, now: Instant) {
        if answer.error.is_empty() && !self.tasks.has_descriptors(Purpose::Lock) {
            return self
                .postponed_questions
                .push_back(WantImage { name: answer.name, pinned: answer.pinned }.into());
        }
        let wanted = (answer.name.clone(), answer.pinned.clone());
        let is_it = |container: &Container| (&container.image, &container.pinned) == (&wanted.0, &wanted.1);
        let (root, leases) = self.tasks.quarters.images.on_answer(answer, now);
        let renew = |job: &Assignment| {
            let waits =
                matches!(job.root, Root::Awaited) && job.template.container.as_ref().is_some_and(is_it);
            waits.then(|| job.with(root.clone(), job.place.clone()))
        };
        leases.into_iter().for_each(|lease| self.queues.renew(lease, renew));
    }

    fn on_task_environment(&mut self, answer: TaskEnvironment, now: Instant) {
        if !answer.lock.is_empty() && !self.tasks.has_descriptors(Purpose::Lock) {
            return self.postponed_questions.push_back(answer.want.into());
        }
        let wanted = answer.want.clone();
        let (place, leases) = self.tasks.quarters.task_environments.on_answer(answer, now);
        let renew = |job: &Assignment| {
            let waits = matches!(&job.place, Place::Awaited(want) if **want == wanted);
            waits.then(|| job.with(job.root.clone(), place.clone()))
        };
        leases.into_iter().for_each(|lease| self.queues.renew(lease, renew));
    }

    fn read_signals(&mut self, now: Instant) {
        let _ = rustix::io::read(&self.signals, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        self.tasks.reap(now);
    }

    fn flush(&mut self) -> io::Result<()> {
        let is_full = self.link.flush();
        if std::mem::replace(&mut self.awaits_room, is_full) != is_full {
            let wanted = if is_full { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(self.poller, &self.link, EventData::new_u64(LINK), wanted)?;
        }
        Ok(())
    }
}
