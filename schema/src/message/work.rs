//! The messages about all that holds resources or waits for them, whatever its kind.

use crate::pack::{choice, table};
use crate::{Durations, JobId, MilliCpus};

choice! {
    /// What sort of thing holds resources.
    WorkKind {
        /// A detached job, or a graph.
        Job,
        /// An attached job.
        Run,
        /// A client's executors and actors.
        Pool,
        /// A service.
        Service,
        /// A client of another scheduler's API.
        Framework,
    }
}

impl WorkKind {
    /// Its name in flags and JSON.
    pub fn word(self) -> &'static str {
        ["job", "run", "pool", "service", "framework"][self as usize]
    }
}

impl std::str::FromStr for WorkKind {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .iter()
            .copied()
            .find(|it| it.word() == word)
            .ok_or("give job, run, pool, service or framework")
    }
}

table! {
    /// Asks for the work whose ids are above `after`, or for that of one id. Answered by `WorkList`.
    AskWork, AskWorkArgs {
        id: JobId,
        after: JobId,
        /// The most rows in the answer. With 0, as many as fit.
        limit: u32,
        /// Each of the rest narrows the list, unless it is empty or 0.
        user: String,
        /// Bit N stands for the `WorkKind` of number N.
        kinds: u32,
        /// Only the work that holds something on this agent, and only what it holds there.
        agent: String,
    }
}

table! {
    /// Something that holds resources, or waits for them.
    WorkInfo, WorkInfoArgs {
        id: JobId,
        kind: WorkKind,
        user: String,
        name: String,
        /// The beginning of the command, for display.
        command: String,
        /// What its leases hold.
        milli_cpus: MilliCpus,
        mem_bytes: u64,
        /// How many of its tasks, calls or instances run, and how many wait.
        running: u64,
        waiting: u64,
        /// When it began, or when this master first heard of it, in Unix time.
        since_us: u64,
        /// Whether the caller may change it.
        is_open_to_caller: bool,
        /// Whether it has been canceled, and is ending.
        is_canceled: bool,
        /// Of a pool: how many calls have ended, and the median of their latency.
        calls_ended: u64,
        median_latency_us: u64,
        /// Of a pool that was asked for by its id.
        calls: Option<CallStats>,
    }
}

table! {
    /// Some work, by id.
    WorkList, WorkListArgs {
        work: Vec<WorkInfo>,
        /// The `after` of the next request, or 0 if there is no more.
        next: JobId,
    }
}

table! {
    /// Cancels jobs, runs, pools and frameworks. Answered by a `WorkList` of those that it found.
    CancelWork, CancelWorkArgs {
        ids: Vec<u64>,
        /// Work that began later is left alone, since a later master may give the id of a run to other work.
        started_by_us: u64,
    }
}

table! {
    /// The times of a pool's calls.
    CallStats, CallStatsArgs {
        /// How long each ran. The items of a chunk share its time equally.
        run: Durations,
        /// From when each was ready to be sent until its answer came. A chunk counts once.
        latency: Durations,
    }
}

table! {
    /// A direct client says how its work stands, a few times a second while that changes. It gets no answer.
    Progress, ProgressArgs {
        running: u64,
        waiting: u64,
        /// What its actors hold in an earlier master's leases.
        former_milli_cpus: MilliCpus,
        /// The calls that have ended since its last `Progress`.
        calls: CallStats,
    }
}

impl WorkInfo {
    /// Why a service can't be canceled, and what to do instead.
    pub fn service_refusal(&self) -> String {
        let Self { id: JobId(id), name, .. } = self;
        format!("{id} is the service {name}, which is not canceled\n  hint: use `kaon service stop {name}`")
    }
}

impl CallStats {
    /// Adds the calls of another.
    pub fn merge(&mut self, other: &Self) {
        self.run.merge(&other.run);
        self.latency.merge(&other.latency);
    }
}
