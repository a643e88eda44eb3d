//! Gives a child its caller's umask, limits, priorities and ignored signals. No limit or priority is ever raised.

use std::sync::OnceLock;

use kaon_runtime::attributes::{self, IOPRIO_WHO_PROCESS};
use kaon_schema::ProcessAttributes;

use super::failure::{ChildFailure, ChildStep};
use super::{address, call, must};
use crate::sys::syscalls::SIGSET_BYTES;

/// What a job's tasks have that the launcher has not. It is usually nothing, and then costs no system call.
#[derive(Default)]
pub(crate) struct AttributeChanges {
    umask: Option<u32>,
    /// A resource, and the most that its soft and its hard limit may be.
    limits: Vec<(usize, [u64; 2])>,
    nice: Option<i32>,
    io_priority: Option<i32>,
    scheduling_policy: Option<i32>,
    ignored_signals: u64,
}

impl AttributeChanges {
    pub fn new(caller: Option<&ProcessAttributes>) -> Self {
        static OWN: OnceLock<ProcessAttributes> = OnceLock::new();
        caller
            .map_or_else(Self::default, |caller| Self::between(OWN.get_or_init(attributes::current), caller))
    }

    fn between(own: &ProcessAttributes, caller: &ProcessAttributes) -> Self {
        let mut limits = Vec::new();
        let pairs = caller.limits.as_chunks::<2>().0.iter().zip(own.limits.as_chunks::<2>().0);
        for (resource, (wanted, had)) in pairs.enumerate() {
            // Linux ignores the limit on locks, and an agent marks its tasks with it.
            if resource != libc::RLIMIT_LOCKS as usize && (wanted[0] < had[0] || wanted[1] < had[1]) {
                limits.push((resource, *wanted));
            }
        }
        let is_background = matches!(caller.scheduling_policy, libc::SCHED_BATCH | libc::SCHED_IDLE);
        Self {
            umask: caller.umask.filter(|_| caller.umask != own.umask),
            limits,
            nice: (caller.nice > own.nice).then_some(caller.nice),
            io_priority: (io_rank(caller.io_priority) > io_rank(own.io_priority))
                .then_some(caller.io_priority),
            scheduling_policy: (is_background && own.scheduling_policy == libc::SCHED_OTHER)
                .then_some(caller.scheduling_policy),
            ignored_signals: caller.ignored_signals,
        }
    }

    /// It also applies to the task's output files, so it is set ahead of the rest.
    pub(super) fn set_umask(&self) {
        if let Some(umask) = self.umask {
            call(libc::SYS_umask, [umask as usize]);
        }
    }

    /// In the task's own process, just before its `execve`.
    pub(super) fn apply(&self) -> Result<(), ChildFailure> {
        for &(resource, [max_soft, max_hard]) in &self.limits {
            let mut limit = [0u64; 2];
            must(ChildStep::SetUp, libc::SYS_prlimit64, [0, resource, 0, limit.as_mut_ptr() as usize])?;
            let hard = limit[1].min(max_hard);
            must(
                ChildStep::SetUp,
                libc::SYS_prlimit64,
                [0, resource, address(&[limit[0].min(max_soft).min(hard), hard])],
            )?;
        }
        // A filter of system calls may forbid these three, and the task's result is the same without them.
        if let Some(nice) = self.nice {
            call(libc::SYS_setpriority, [libc::PRIO_PROCESS as usize, 0, nice as usize]);
        }
        if let Some(priority) = self.io_priority {
            call(libc::SYS_ioprio_set, [IOPRIO_WHO_PROCESS as usize, 0, priority as usize]);
        }
        // A revocable task is idle already, and must stay so.
        if let Some(policy) = self.scheduling_policy
            && call(libc::SYS_sched_getscheduler, []) == libc::SCHED_OTHER as isize
        {
            call(libc::SYS_sched_setscheduler, [0, policy as usize, address(&0i32)]);
        }
        let (mut signals, ignore) = (self.ignored_signals, [libc::SIG_IGN, 0, 0, 0]);
        while signals != 0 {
            let signal = signals.trailing_zeros() as usize + 1;
            call(libc::SYS_rt_sigaction, [signal, address(&ignore), 0, SIGSET_BYTES]);
            signals &= signals - 1;
        }
        Ok(())
    }
}

/// The higher it is, the later a process gets the disk. With no class, it is in the middle of best effort.
fn io_rank(priority: i32) -> (i32, i32) {
    const BEST_EFFORT: i32 = 2;
    match priority >> 13 {
        0 => (BEST_EFFORT, 4),
        class => (class, priority & 7),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_lower_than_the_launchers_own_is_changed() {
        let own = ProcessAttributes { limits: vec![5, 9, 5, 9], nice: 3, ..ProcessAttributes::default() };
        let realtime = ProcessAttributes {
            limits: vec![6, 9, 5, 99],
            nice: -5,
            io_priority: 1 << 13,
            scheduling_policy: libc::SCHED_FIFO,
            ..own.clone()
        };
        let changes = AttributeChanges::between(&own, &realtime);
        assert_eq!((changes.limits, changes.nice, changes.io_priority), (Vec::new(), None, None));
        assert_eq!(changes.scheduling_policy, None);

        let idle =
            ProcessAttributes { limits: vec![5, 9, 4, 99], nice: 4, io_priority: 3 << 13, ..own.clone() };
        let changes = AttributeChanges::between(&own, &idle);
        assert_eq!(
            (changes.limits, changes.nice, changes.io_priority),
            (vec![(1, [4, 99])], Some(4), Some(3 << 13))
        );
    }
}
