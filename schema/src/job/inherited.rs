//! What a task inherits from its caller, beside variables and a directory.

use crate::pack::table;

table! {
    /// The caller's umask, limits and priorities. An agent applies only what lowers a limit or a priority.
    ProcessAttributes, ProcessAttributesArgs {
        umask: Option<u32>,
        /// The soft and then the hard limit of each resource, in the order of Linux's `RLIMIT_` numbers.
        limits: Vec<u64>,
        nice: i32,
        /// As `ioprio_get` gives it.
        io_priority: i32,
        /// As `sched_getscheduler` gives it.
        scheduling_policy: i32,
        /// Bit N - 1 stands for signal N.
        ignored_signals: u64,
    }
}

impl ProcessAttributes {
    /// How many resources Linux has limits for.
    pub const RESOURCES: usize = 16;
}

table! {
    /// The client gives the job's one task its stdin: by the handover where that works, and otherwise as a stream.
    Stdin, StdinArgs {
        /// The task may run again until it has read more than this. If absent, it may not run again at all.
        replay_bytes: Option<u64>,
        handover: Option<Handover>,
    }
}

table! {
    /// How an agent on the client's own host gets the client's stdin file descriptor.
    Handover, HandoverArgs {
        /// The host's boot id and its network namespace.
        host: String,
        /// The suffix of an abstract datagram socket's name. The socket replies to the secret with the file descriptor.
        socket: String,
        secret: String,
    }
}

impl Handover {
    pub(super) fn is_well_formed(&self) -> bool {
        [&self.host, &self.socket, &self.secret].iter().all(|text| text.len() <= 80)
    }
}
