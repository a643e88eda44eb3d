//! Takes a task from its queue to its process: what it holds, its command and its pipes. What can be made ahead of a
//! task is, which takes that off its path.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::time::Instant;

use kaon_runtime::AdaptiveYield;
use kaon_schema::message::Task;
use rustix::process::{Resource, Rlimit};
use rustix::time::ClockId;

use super::capture::Pipes;
use super::child::{ChildStdin, Confinement, Outputs};
use super::command::Command;
use super::descriptors::{Budget, Held, Purpose};
use super::devices::Devices;
use super::ports::Port;
use super::quarters::Quarters;
use super::queues::Queued;
use super::running::Holdings;
use super::spawn::{Process, Spawner};
use super::warm_container::{self, Role, WarmContainer};

/// An instant, and the same on the clock that other processes can read.
pub(crate) struct Moment(pub Instant, pub u64);

impl Moment {
    pub fn now() -> Self {
        let clock = rustix::time::clock_gettime(ClockId::Monotonic);
        Self(Instant::now(), clock.tv_sec as u64 * 1_000_000_000 + clock.tv_nsec as u64)
    }
}

pub(crate) struct Starter<'a> {
    pub poller: BorrowedFd<'a>,
    pub spawner: Spawner,
    pub descriptors: Budget,
    /// The pipes of tasks that have ended.
    pub to_close: Vec<Held>,
    spare_pipes: Option<Pipes>,
    warm_container: Option<WarmContainer>,
    next_role: Option<Role>,
    adaptive_yield: AdaptiveYield,
    next_id: u64,
}

impl<'a> Starter<'a> {
    /// `open_files` is the limit that tasks get, where that isn't this process's own.
    pub fn new(poller: BorrowedFd<'a>, open_files: Option<u64>) -> Self {
        let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
        let [rlim_cur, rlim_max] =
            [open_files.or(current), maximum].map(|limit| limit.unwrap_or(libc::RLIM_INFINITY));
        let raised = rlim_cur != rlim_max
            && rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).is_ok();
        let descriptors = if raised { rlim_max } else { rlim_cur };
        Self {
            poller,
            spawner: Spawner::new(raised.then_some(libc::rlimit { rlim_cur, rlim_max })),
            descriptors: Budget(descriptors as usize),
            to_close: Vec::new(),
            spare_pipes: None,
            warm_container: None,
            next_role: None,
            adaptive_yield: AdaptiveYield::default(),
            next_id: 0,
        }
    }

    pub fn has_descriptors(&mut self, purpose: Purpose) -> bool {
        if self.descriptors.has_room(purpose, self.spawner.lent_count()) {
            return true;
        }
        self.close_unused();
        self.descriptors.has_room(purpose, self.spawner.lent_count())
    }

    pub fn start(
        &mut self,
        queued: &Queued,
        outputs: Option<Rc<Outputs>>,
        stdin: Option<ChildStdin>,
        quarters: &mut Quarters,
        now: Instant,
    ) -> io::Result<(Process, Holdings, Moment)> {
        let Queued { task, assignment, slot, .. } = queued;
        let port = |n| match assignment.template.service.as_ref().and_then(|it| it.required_port(n)) {
            Some(number) => Ok(Port::fixed(number)),
            None => quarters.ports.take(),
        };
        let ports = (0..assignment.template.ports).map(port).collect::<io::Result<Vec<_>>>()?;
        let wanted_cores = assignment.template.exclusive.then(|| slot.milli_cpus.0.div_ceil(1000) as usize);
        let shares = quarters.stock.take(&slot.named)?;
        let devices = match &assignment.template.container {
            Some(container) => Devices::find(&shares, &container.volumes).map_err(io::Error::other)?,
            None => None,
        };
        let own = Holdings {
            cgroup: None,
            ports,
            variables: quarters.stock.variables(&shares, devices.as_ref()),
            _shares: shares,
            whole_cpus: slot.milli_cpus.0 / 1000,
            cores: wanted_cores.map(|count| quarters.cores.take(count)).transpose()?,
        };
        let mut command = Command::new(assignment.clone(), task, &own);
        (command.outputs, command.stdin) = (outputs, stdin);
        let (role, started) = (Role::of(assignment, *slot).filter(|_| devices.is_none()), Moment::now());
        let is_ready = |it: &mut WarmContainer| {
            it.until.is_some() && role.as_ref().is_some_and(|role| role.is_like(&it.role))
        };
        let (process, holdings) = match self.warm_container.take_if(is_ready) {
            Some(WarmContainer { process, holdings, .. }) => {
                self.spawner.cue(process.pid, command);
                (process, holdings)
            }
            None => {
                let place = quarters.for_task(assignment, *slot, devices.as_ref())?;
                self.spawn_in_quarters(command, place, quarters, now)?
            }
        };
        own.cores.iter().for_each(|cores| cores.pin(process.pid));
        self.next_role = role.or(self.next_role.take());
        Ok((process, Holdings { cgroup: holdings.cgroup, ..own }, started))
    }

    /// Any child may be the warm container.
    pub fn on_reaped(&mut self, id: u64, quarters: &mut Quarters, now: Instant) {
        if let Some(warm_container) = self.warm_container.take_if(|it| it.process.id == id) {
            quarters.put_back(warm_container.holdings, true, now);
        }
    }

    /// Gets ready for the next task, and says when it next has to. That task's pipes are made only when none runs: a new
    /// child often waits for this thread's cpu.
    pub fn prepare(&mut self, is_idle: bool, quarters: &mut Quarters, now: Instant) -> Option<Instant> {
        if is_idle && self.spare_pipes.is_none() {
            self.adaptive_yield.give_way(now);
            self.spare_pipes = self.take_pipes().ok();
        }
        let warm_container_due = self.keep_warm_container(quarters, now);
        self.close_unused();
        warm_container_due
    }

    pub fn dismiss_warm_container(&mut self) {
        self.warm_container.iter_mut().for_each(WarmContainer::dismiss);
    }

    /// Starts an warm container for the last container, or dismisses one that has waited in vain. Says when that is next due.
    fn keep_warm_container(&mut self, quarters: &mut Quarters, now: Instant) -> Option<Instant> {
        if let Some(role @ Role(assignment, needs)) =
            &self.next_role.take().filter(|_| self.warm_container.is_none())
            && self.has_descriptors(Purpose::Task(3))
        {
            let unused = Command::new(assignment.clone(), &Task::default(), &Holdings::default());
            let spawned = quarters.for_task(assignment, *needs, None).and_then(|(holdings, confinement)| {
                self.spawn_in_quarters(
                    unused,
                    (holdings, confinement.map(Confinement::waiting)),
                    quarters,
                    now,
                )
            });
            let until = Some(now + warm_container::PATIENCE);
            self.warm_container = spawned.ok().map(|(process, holdings)| WarmContainer {
                role: role.clone(),
                process,
                holdings,
                until,
            });
        }
        let warm_container = self.warm_container.as_mut()?;
        if warm_container.until? <= now {
            warm_container.dismiss();
        }
        warm_container.until
    }

    fn spawn_in_quarters(
        &mut self,
        command: Command,
        (holdings, confinement): (Holdings, Option<Confinement>),
        quarters: &mut Quarters,
        now: Instant,
    ) -> io::Result<(Process, Holdings)> {
        match self.spawn(command, confinement, None) {
            Ok(process) => Ok((process, holdings)),
            Err(error) => {
                quarters.put_back(holdings, true, now);
                Err(error)
            }
        }
    }

    pub fn spawn(
        &mut self,
        command: Command,
        confinement: Option<Confinement>,
        door: Option<OwnedFd>,
    ) -> io::Result<Process> {
        let Pipes { id, captures, write_ends } = self.take_pipes()?;
        let pid =
            self.spawner.spawn(id, command, confinement, write_ends.into_iter().chain(door).collect())?;
        Ok(Process { id, pid, captures })
    }

    fn take_pipes(&mut self) -> io::Result<Pipes> {
        self.spare_pipes.take().map(Ok).unwrap_or_else(|| {
            self.close_unused();
            self.next_id += 1;
            Pipes::new(self.next_id, self.poller)
        })
    }

    fn close_unused(&mut self) {
        self.to_close.clear();
        self.spawner.take_back_descriptors();
    }
}
