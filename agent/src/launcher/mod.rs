//! The launcher: a small process beside each of an agent's shards, which spawns and reaps tasks. It holds the
//! queues of that shard's leases, so a freed slot is refilled without a word to any other process.

mod capture;
mod command;
mod kernel;
#[allow(missing_docs)]
mod queues;
mod running;
mod spawn;
mod tasks;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::Message;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};

pub use self::command::Assignment;
pub use self::queues::{Queued, Queues};
use self::tasks::Tasks;

/// The argument that makes this program a launcher. The agent's name follows it.
pub const SUBCOMMAND: &str = "internal-launcher";

const LINK: u64 = u64::MAX;
const SIGNALS: u64 = u64::MAX - 1;
const HEARD_SIGNALS: u64 = kernel::signal_set(&[libc::SIGCHLD, libc::SIGTERM, libc::SIGINT, libc::SIGHUP]);

/// Serves the agent on the socket that is stdin. When that closes, kills every descendant and returns.
/// Call it first in `main`.
pub fn run(agent: String) -> Result<(), LinkError> {
    kernel::reset_signals();
    kernel::block_signals(HEARD_SIGNALS | kernel::signal_set(&[libc::SIGPIPE]));
    rustix::thread::set_name(c"kaon-launcher").map_err(io::Error::from)?;
    // Tasks get no terminal, and a terminal's signals reach none of them.
    rustix::process::setsid().map_err(io::Error::from)?;
    // The first thread is left to collect strays.
    let thread = std::thread::Builder::new().name("kaon-launcher".into()).spawn(move || serve(&agent))?;
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn serve(agent: &str) -> Result<(), LinkError> {
    #[allow(unsafe_code)]
    // SAFETY: this thread has opened nothing yet.
    unsafe { kernel::keep_standard_descriptors() }?;
    let link = Link::local(take_stdin()?, "the agent");
    let poller = epoll::create(CreateFlags::CLOEXEC).map_err(io::Error::from)?;
    let mut launcher = Launcher::new(agent, link, poller.as_fd())?;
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
}

impl<'a> Launcher<'a> {
    fn new(agent: &'a str, link: Link, poller: BorrowedFd<'a>) -> io::Result<Self> {
        let signals = kernel::signal_fd(HEARD_SIGNALS)?;
        epoll::add(poller, &link, EventData::new_u64(LINK), EventFlags::IN)?;
        epoll::add(poller, &signals, EventData::new_u64(SIGNALS), EventFlags::IN)?;
        let (queues, tasks) = (Queues::default(), Tasks::new(poller)?);
        Ok(Self { agent, link, awaits_room: false, poller, signals, queues, tasks })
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
                    SIGNALS => self.read_signals(now)?,
                    pipe if flags.contains(EventFlags::IN) => self.tasks.on_readable(pipe),
                    _ => {}
                }
            }
            let tasks_due = self.tasks.step(&mut self.queues, now);
            deadline = tasks_due.into_iter().chain(self.queues.end_turn(now)).min();
            self.queues.outbox.drain(..).for_each(|message| self.link.send(message));
            self.flush()?;
            self.tasks.tidy(now);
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
                Message::Assign(assign) => {
                    self.queues.on_assign(assign.lease, Assignment::new(assign, self.agent))
                }
                Message::Tasks(tasks) => self.queues.on_tasks(tasks, now),
                Message::TakeBack(ask) => self.queues.take_back(ask.lease, ask.count),
                Message::Window(window) => self.queues.on_window(window.lease, window.bytes),
                Message::Kill(kill) => {
                    if kill.index.is_none() {
                        self.queues.give_back(kill.lease, u32::MAX);
                    }
                    let is_doomed =
                        |lease, index| lease == kill.lease && kill.index.is_none_or(|it| it == index);
                    self.tasks.kill(is_doomed, kill.gently, now);
                }
                other => return Err(LinkError::Unexpected(other.name())),
            }
        }
        Ok(())
    }

    fn read_signals(&mut self, now: Instant) -> Result<(), LinkError> {
        const RECORD_BYTES: usize = size_of::<libc::signalfd_siginfo>();
        let mut records = [0; 4 * RECORD_BYTES];
        let count = rustix::io::read(&self.signals, &mut records).unwrap_or(0);
        let is_child = |record: &[u8]| record.starts_with(&libc::SIGCHLD.to_ne_bytes());
        if !records[..count].chunks(RECORD_BYTES).all(is_child) {
            return Err(LinkError::Closed);
        }
        self.tasks.reap(now);
        Ok(())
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
