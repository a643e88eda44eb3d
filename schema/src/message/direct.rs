//! The messages of direct scheduling and of executors.

use super::{AgentInfo, Reason};
use crate::pack::table;
use crate::{AgentId, ClaimId, JobId, LeaseId, Policy, Report, Resources, Template};

table! {
    /// Where a daemon listens: with TLS and this certificate, or on an abstract Unix socket that `uid` owns.
    Endpoint, EndpointArgs {
        addresses: Vec<String>,
        certificate: String,
        socket: String,
        uid: u32,
    }
}

table! {
    /// A direct lease is ready for whoever shows this secret to this shard of the agent.
    Installed, InstalledArgs {
        lease: LeaseId,
        shard: u32,
        secret: String,
    }
}

table! {
    /// Asks for a claim to slots of one size, which lives as long as the connection.
    OpenClaim, OpenClaimArgs {
        slot: Resources,
        revocable: bool,
        on: Vec<crate::Constraint>,
        priority: i32,
        preemptible: bool,
        /// Whether the claim is for one slot, which is not recalled to make room for others.
        is_actor: bool,
        /// Claims with the same number get their leases on the same shard of each agent. With 0, those of one connection do.
        affinity: u32,
        /// Whether its tasks are calls.
        is_pool: bool,
        /// Whether its tasks may be unable to run again, and so are never evicted for running long.
        at_most_once: bool,
        /// Whether each task needs whole cores to itself.
        exclusive: bool,
        /// The timeout of its tasks, which is refused if it is above the user's limit.
        timeout_us: Option<u64>,
        /// What listings show of the client. Only those of its first claim count.
        name: String,
        command: String,
    }
}

impl OpenClaim {
    /// The claim that such a job's tasks run under.
    pub fn of(template: &Template, policy: &Policy) -> Self {
        let (revocable, preemptible) = (template.revocable, template.preemptible);
        Self {
            slot: policy.needs,
            revocable,
            on: template.on.clone(),
            priority: policy.priority,
            preemptible,
            is_pool: template.executor,
            // What a task has read of its stdin may be gone.
            at_most_once: policy.at_most_once || template.stdin.is_some(),
            exclusive: template.exclusive,
            ..Self::default()
        }
    }
}

table! {
    /// Answers [`OpenClaim`]. A client that falls silent loses its leases until it speaks again.
    ClaimOpened, ClaimOpenedArgs {
        claim: ClaimId,
        heartbeat_us: u64,
        job: JobId,
        /// Whether the master takes a `Progress`.
        takes_progress: bool,
    }
}

table! {
    /// The claim could use this many slots in all, and wants no new ones on these agents.
    Demand, DemandArgs {
        claim: ClaimId,
        slots: u32,
        avoid: Vec<u64>,
    }
}

table! {
    /// Gives back all but `keep` slots of a lease.
    Release, ReleaseArgs {
        claim: ClaimId,
        lease: LeaseId,
        keep: u32,
    }
}

table! {
    /// Gives back every lease of a claim, for good.
    CloseClaim, CloseClaimArgs {
        claim: ClaimId,
    }
}

table! {
    /// How many agents are large enough for a slot, and whether another claim waits for resources.
    Supply, SupplyArgs {
        claim: ClaimId,
        fitting: u32,
        nearest: Option<AgentInfo>,
        contended: bool,
        reason: Option<Reason>,
    }
}

table! {
    /// A new lease, and how to reach its agent.
    Granted, GrantedArgs {
        claim: ClaimId,
        agent: AgentId,
        name: String,
        endpoint: Endpoint,
        installed: Installed,
    }
}

table! {
    /// An agent is gone, with its leases.
    AgentLost, AgentLostArgs {
        agent: AgentId,
        name: String,
        /// The agent was leaving, and has hung up by itself. Its last reports may still be on their way to the client.
        has_left: bool,
    }
}

table! {
    /// Presents the secret of one more lease, on a connection that was opened with another lease's secret.
    Present, PresentArgs {
        secret: String,
    }
}

table! {
    /// Nothing runs in a lease any more, and a task without a report never began.
    LeaseEnd, LeaseEndArgs {
        lease: LeaseId,
        claim: ClaimId,
    }
}

table! {
    /// An executor takes calls from now on.
    Ready, ReadyArgs {
        takes_rings: bool,
    }
}

table! {
    /// Hands an executor's rings to that executor, or to the lease's client. Their memory comes with it as a descriptor.
    Rings, RingsArgs {
        lease: LeaseId,
        executor: u64,
        /// The client writes the calls. A second descriptor is the socket on which it and the executor wake each other.
        client_has_rings: bool,
        /// Calls have a timeout, so the executor must say when each item of a call begins.
        is_timed: bool,
        /// To an executor: what lets it into its client's part of the agents' stores, if the client has opened one.
        store_secret: String,
    }
}

table! {
    /// An agent or an executor tells the other, which sleeps, to look at their rings.
    Wake, WakeArgs {}
}

table! {
    /// Asks an executor with rings to start no more calls, and to send [`Paused`] once it runs none.
    Pause, PauseArgs {}
}

table! {
    /// An executor with rings runs no call, and starts none until [`Resume`].
    Paused, PausedArgs {}
}

table! {
    /// Lets an executor go on after [`Paused`].
    Resume, ResumeArgs {}
}

table! {
    /// A client that has a lease's rings could use this many executors in all. It asks again after each [`ExecutorEnd`].
    WantExecutors, WantExecutorsArgs {
        lease: LeaseId,
        count: u32,
    }
}

table! {
    /// Tells a client that has a lease's rings that an executor has ended, or could not start.
    ExecutorEnd, ExecutorEndArgs {
        lease: LeaseId,
        /// Its index is the executor's number. The rest is for the call that is to blame, if there is one.
        report: Report,
    }
}

table! {
    /// A call that has several items is overdue. The executor finishes only one more item.
    Partial, PartialArgs {
        lease: LeaseId,
        index: u64,
        /// The answers so far.
        value: Vec<u8>,
    }
}

table! {
    /// An executor asks for the [`Piece`] of one of its client's blobs that starts at `offset`.
    Fetch, FetchArgs {
        lease: LeaseId,
        executor: u64,
        blob: u64,
        offset: u64,
    }
}

table! {
    /// To an executor, part of a blob, with no `total` if there is none. From one, part of the value of call `index`.
    Piece, PieceArgs {
        lease: LeaseId,
        executor: u64,
        index: u64,
        offset: u64,
        total: Option<u64>,
        bytes: Vec<u8>,
    }
}

table! {
    /// The client has taken one [`Piece`] from this executor.
    PieceTaken, PieceTakenArgs {
        lease: LeaseId,
        executor: u64,
    }
}

table! {
    /// Ends a call as canceled. If it runs, its executor is killed. It is ignored for an executor without rings.
    KillCall, KillCallArgs {
        lease: LeaseId,
        index: u64,
    }
}
