//! Decides how far a task is confined, gives it its cgroup and its container, and takes them back.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use kaon_schema::message::Class;
use kaon_schema::{Resources, limits};
use rustix::process::{Pid, PidfdFlags};

use super::child::{Confinement, Container, Door, Uses};
use super::command::{Assignment, Root};
use super::cores::Cores;
use super::devices::Devices;
use super::images::Images;
use super::items::Stock;
use super::memory::host_oom_kills;
use super::pens::Pens;
use super::ports::Ports;
use super::running::{Holdings, Running};
use super::stage::Stage;
use super::task_environments::TaskEnvironments;
use crate::cgroups::Limits;

pub(crate) struct Quarters {
    /// Absent where the agent has no cgroups.
    pub pens: Option<Pens>,
    pub images: Images,
    pub task_environments: TaskEnvironments,
    pub stock: Stock,
    pub ports: Ports,
    pub cores: Cores,
}

impl Quarters {
    /// A plain task gets no confinement, and so costs nothing but its spawn.
    pub fn for_task(
        &mut self,
        assignment: &Assignment,
        needs: Resources,
        devices: Option<&Devices>,
    ) -> io::Result<(Holdings, Option<Confinement>)> {
        let template = &assignment.template;
        let has_limits = needs.mem_bytes > 0 || template.pids.is_some();
        if !has_limits && template.container.is_none() && template.class() == Class::Batch {
            return Ok((Holdings::default(), None));
        }
        self.images
            .stage
            .iter_mut()
            .filter(|_| template.container.is_some())
            .try_for_each(Stage::renew_resolver)?;
        let limits = Limits {
            needs,
            pids: template.pids.or(Some(limits::DEFAULT_PIDS)),
            is_idle: template.revocable,
            is_service: template.service.is_some(),
        };
        let holdings = Holdings {
            cgroup: self.pens.as_mut().map(|pens| pens.take(limits, &assignment.user)).transpose()?,
            ..Holdings::default()
        };
        let confinement = self.confinement(assignment, &holdings, None, devices);
        Ok((holdings, Some(confinement)))
    }

    /// For a process beside a task that has started under this init. The descriptor, which leads into its
    /// container, must be lent to it.
    pub fn for_check(&self, task: &Running, init: Pid) -> io::Result<(Confinement, Option<OwnedFd>)> {
        let container = task.assignment.template.container.as_ref();
        let pidfd = container.map(|_| rustix::process::pidfd_open(init, PidfdFlags::empty())).transpose()?;
        let door = pidfd.as_ref().map(|pidfd| Door::Beside(pidfd.as_raw_fd()));
        let mut confinement = self.confinement(&task.assignment, &task.holdings, door, None);
        confinement.is_check = true;
        Ok((confinement, pidfd))
    }

    /// Gives a plain task that has turned out long a cgroup for its weight and its statistics. Returns whether it did,
    /// in which case the task has yet to be moved there.
    pub fn house_late(&mut self, task: &mut Running) -> bool {
        let Some(pens) = self.pens.as_mut().filter(|_| task.holdings.cgroup.is_none()) else {
            return false;
        };
        let limits = Limits { needs: task.needs, pids: None, is_idle: false, is_service: false };
        task.holdings.cgroup = pens.take(limits, &task.assignment.user).ok();
        task.holdings.cgroup.is_some()
    }

    /// Whether the kernel has killed one of its processes for memory.
    pub fn has_run_out_of_memory(&self, task: &Running) -> bool {
        let pen = self.pens.as_ref().zip(task.holdings.cgroup.as_ref());
        let is_in_pen = || pen.is_some_and(|(pens, pen)| pens.has_run_out_of_memory(pen));
        match task.earlier_oom_kills {
            Some(earlier) => is_in_pen() || (task.was_killed_by_another() && host_oom_kills() > earlier),
            None => task.needs.mem_bytes > 0 && is_in_pen(),
        }
    }

    /// Kills all that is in a task's cgroup, if it has one.
    pub fn kill_cgroup(&self, task: &mut Running) {
        if let Some((pens, pen)) = self.pens.as_ref().zip(task.holdings.cgroup.as_mut()) {
            pens.kill(pen);
        }
    }

    pub fn put_back(&mut self, holdings: Holdings, is_reusable: bool, now: Instant) {
        if let Some((pens, pen)) = self.pens.as_mut().zip(holdings.cgroup) {
            pens.put_back(pen, is_reusable, now);
        }
    }

    /// Lets go of what has been unused for a while, and says when it next has to.
    pub fn tidy(&mut self, now: Instant) -> Option<Instant> {
        let pens_due = self.pens.as_mut().and_then(|pens| pens.tidy(now));
        [pens_due, self.images.expire(now), self.task_environments.expire(now)].into_iter().flatten().min()
    }

    fn confinement(
        &self,
        assignment: &Assignment,
        holdings: &Holdings,
        door: Option<Door>,
        devices: Option<&Devices>,
    ) -> Confinement {
        let container = match (&assignment.root, &assignment.template.container) {
            (Root::Image(image), Some(container)) => {
                let stage = self.images.stage.as_ref().expect("there is an image only once there is a stage");
                let door = door.unwrap_or(Door::Stage(stage.descriptor()));
                let pen = self.pens.as_ref().zip(holdings.cgroup.as_ref());
                let cgroups = pen.map(|(pens, pen)| pens.mounts(pen)).unwrap_or_default();
                let uses = Uses { volumes: &container.volumes, devices, cgroups: &cgroups };
                Some(Container::new(door, image.clone(), uses, stage.capabilities))
            }
            _ => None,
        };
        Confinement::new(
            holdings.cgroup.as_ref().map(|pen| pen.cgroup.clone()),
            container,
            assignment.template.revocable,
        )
    }
}
