//! A container that is built before its task comes. Its mounts take as long as a spawn, and containers come in runs of
//! one kind. So after each, the launcher has a init build the next and wait. None ever runs two tasks.

use std::rc::Rc;
use std::time::{Duration, Instant};

use kaon_schema::Resources;

use super::command::{Assignment, Root};
use super::running::Holdings;
use super::spawn::Process;

/// How long it waits for a task.
pub(crate) const PATIENCE: Duration = Duration::from_secs(2);

/// What a container is built from: a job, and its tasks' needs.
#[derive(Clone)]
pub(crate) struct Role(pub Rc<Assignment>, pub Resources);

impl Role {
    /// There is none with volumes or output files, whose paths must be looked up when their task starts, or with
    /// anything of the caller's.
    pub fn of(assignment: &Rc<Assignment>, needs: Resources) -> Option<Self> {
        let has_no_volumes = assignment.template.container.as_ref()?.volumes.is_empty();
        let is_inherited = assignment.template.stdin.is_some() || assignment.template.attributes.is_some();
        (has_no_volumes && !assignment.has_output_files() && !is_inherited)
            .then(|| Self(assignment.clone(), needs))
    }

    pub fn is_like(&self, Self(other, needs): &Self) -> bool {
        let (Root::Image(ours), Root::Image(theirs)) = (&self.0.root, &other.root) else { return false };
        let limits = |it: &Assignment| (it.template.pids, it.template.revocable);
        let is_for_same_user = (&self.0.user, self.0.account()) == (&other.user, other.account());
        is_for_same_user
            && ours.overlay_options == theirs.overlay_options
            && (self.1, limits(&self.0)) == (*needs, limits(other))
    }
}

pub(crate) struct WarmContainer {
    pub role: Role,
    pub process: Process,
    pub holdings: Holdings,
    /// Absent once it has been killed.
    pub until: Option<Instant>,
}

impl WarmContainer {
    pub fn dismiss(&mut self) {
        self.until = None;
        let _ = rustix::process::kill_process(self.process.pid, rustix::process::Signal::KILL);
    }
}
