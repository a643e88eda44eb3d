//! The messages of `kaon.fbs`, as checked types.

mod bulk;
mod detached;
mod direct;
mod images;
mod launcher;
mod services;
mod users;

use std::sync::Arc;

use flatbuffers::{FlatBufferBuilder, WIPOffset};

pub use self::bulk::*;
pub use self::detached::*;
pub use self::direct::*;
pub use self::images::*;
pub use self::launcher::*;
pub use self::services::*;
pub use self::users::*;
use crate::pack::{Table, Unpack, choice, table};
use crate::{
    AgentId, Chunk, ClaimId, FrameError, JobId, LeaseId, Outcome, Policy, Range, Report, Resources, Template,
    generated,
};

table! {
    /// The dialer's first message. It speaks every version from `oldest_version` to `version`.
    Hello, HelloArgs {
        version: u32,
        oldest_version: u32,
        token: String,
    }
}

table! {
    /// Accepts a [`Hello`], and settles the version.
    Welcome, WelcomeArgs {
        version: u32,
        /// From a master that is one of several.
        masters: Option<Masters>,
    }
}

table! {
    /// Who leads. A standby sends it again at each change, and a leader does so to its agents.
    Masters, MastersArgs {
        /// The highest that any leader has had.
        epoch: u32,
        /// Whether the sender leads. A standby takes no request.
        is_leader: bool,
        /// The leader's addresses, or none during an election.
        leader: Vec<String>,
        /// The addresses of each other master.
        standbys: Vec<Endpoint>,
        /// From a leader that can store no new job: why, in words for a person.
        trouble: String,
    }
}

table! {
    /// The last message on a connection: why it is being closed.
    Refused, RefusedArgs {
        message: String,
    }
}

table! {
    /// What an agent can enforce.
    #[derive(Copy)]
    Isolation, IsolationArgs {
        /// Whether it has cgroups.
        limits: bool,
        containers: bool,
    }
}

table! {
    /// An agent asks to enter the cluster. `identity` tells its own earlier life from another agent of its name.
    Join, JoinArgs {
        name: String,
        identity: u64,
        incarnation: u64,
        resources: Resources,
        http: String,
        endpoint: Endpoint,
        /// Whether this start of it has joined before, and so has [`Leftovers`].
        has_past: bool,
        isolation: Option<Isolation>,
        /// As `KEY=VALUE`.
        labels: Vec<String>,
    }
}

table! {
    /// Accepts a [`Join`]. `shard` is the agent's home.
    Joined, JoinedArgs {
        agent: AgentId,
        epoch: u32,
        shard: u32,
        heartbeat_us: u64,
        /// The SHA-256, in hex, of each token that may read the agent's HTTP endpoints.
        readers: Vec<String>,
    }
}

table! {
    /// Opens an agent's connection to a shard other than its home.
    Attach, AttachArgs {
        agent: AgentId,
        /// As in its [`Join`], which no other agent knows.
        identity: u64,
    }
}

table! {
    /// Sent by an agent, and echoed by its home shard.
    Heartbeat, HeartbeatArgs {}
}

choice! {
    /// What a lease is for.
    Class {
        /// Tasks that end. Their slots are shared fairly.
        Batch,
        /// A service's instances, which are served first and never recalled.
        Service,
        /// Tasks in what the others have to spare, which may be evicted.
        Revocable,
    }
}

choice! {
    /// What becomes of the tasks in recalled slots.
    Recall {
        /// They run to their end.
        Finish,
        /// They are killed, and run again.
        Evict,
        /// The same, and a direct holder's connection is closed.
        Revoke,
    }
}

table! {
    /// Grants, grows or recalls a lease held by the master shard `holder`. It grows only once all that was
    /// recalled is [`Freed`].
    Resize, ResizeArgs {
        lease: LeaseId,
        epoch: u32,
        incarnation: u64,
        holder: u32,
        claim: ClaimId,
        slot: Resources,
        slots: u32,
        /// Whether a client of that shard holds it, and not the shard itself.
        direct: bool,
        class: Class,
        /// That of the lease's first order counts.
        account: Option<Account>,
        recall: Recall,
    }
}

table! {
    /// That many recalled slots have no task in them any more.
    Freed, FreedArgs {
        lease: LeaseId,
        slots: u32,
    }
}

table! {
    /// The agent tells a holder the size of a lease that it has installed.
    Leased, LeasedArgs {
        lease: LeaseId,
        claim: ClaimId,
        slots: u32,
    }
}

table! {
    /// Names the job that the lease's next tasks belong to, and resets its output window.
    Assign, AssignArgs {
        lease: LeaseId,
        job: JobId,
        template: Arc<Template>,
        /// Whether its tasks outlast the connection, and what they send is held until it is [`Stored`].
        durable: bool,
    }
}

table! {
    /// One attempt to run.
    Task, TaskArgs {
        index: u64,
        attempt: u32,
        input: Vec<u8>,
    }
}

table! {
    /// Tasks to start as the lease's slots come free, in order.
    Tasks, TasksArgs {
        lease: LeaseId,
        claim: ClaimId,
        tasks: Vec<Task>,
    }
}

table! {
    /// Asks for up to `count` queued tasks back. Answered by [`Returned`] while the lease has a slot.
    TakeBack, TakeBackArgs {
        lease: LeaseId,
        count: u32,
    }
}

table! {
    /// These tasks never started, and never will here.
    Returned, ReturnedArgs {
        lease: LeaseId,
        claim: ClaimId,
        indexes: Vec<u64>,
    }
}

table! {
    /// Ends the lease's running tasks, `gently` with a SIGTERM first, and returns its queued ones.
    Kill, KillArgs {
        lease: LeaseId,
        gently: bool,
        /// The one running task to end, where the rest go on.
        index: Option<u64>,
    }
}

table! {
    /// Lets the lease send this many more bytes of output.
    Window, WindowArgs {
        lease: LeaseId,
        bytes: u64,
    }
}

table! {
    /// Output from a lease.
    Output, OutputArgs {
        lease: LeaseId,
        claim: ClaimId,
        chunk: Chunk,
        durable: bool,
    }
}

table! {
    /// Attempts that ended in a lease.
    Reports, ReportsArgs {
        lease: LeaseId,
        claim: ClaimId,
        reports: Vec<Report>,
        durable: bool,
    }
}

table! {
    /// Starts a job. If `streamed`, its tasks follow in [`Inputs`].
    /// No more than `horizon` tasks are issued until a [`Credit`] moves it.
    Submit, SubmitArgs {
        template: Arc<Template>,
        policy: Policy,
        ranges: Vec<Range>,
        streamed: bool,
        horizon: Option<u64>,
        detach: Option<Detach>,
    }
}

table! {
    /// Answers the oldest unanswered [`Submit`].
    Accepted, AcceptedArgs {
        job: JobId,
    }
}

table! {
    /// One task's input.
    Input, InputArgs {
        bytes: Vec<u8>,
    }
}

table! {
    /// More tasks for a streamed job.
    Inputs, InputsArgs {
        job: JobId,
        inputs: Vec<Input>,
        last: bool,
    }
}

table! {
    /// The client has consumed this many more bytes of output and results.
    Credit, CreditArgs {
        job: JobId,
        bytes: u64,
        horizon: Option<u64>,
    }
}

table! {
    /// Ends a job early.
    Cancel, CancelArgs {
        job: JobId,
    }
}

table! {
    /// Output of a job's running task.
    JobOutput, JobOutputArgs {
        job: JobId,
        chunk: Chunk,
    }
}

table! {
    /// Final results. Every task that was issued gets exactly one.
    Results, ResultsArgs {
        job: JobId,
        agent: String,
        reports: Vec<Report>,
    }
}

table! {
    /// No agent can fit the job's tasks, so it waits. `nearest` is absent if the cluster has no agent.
    Unfit, UnfitArgs {
        job: JobId,
        nearest: Option<AgentInfo>,
    }
}

table! {
    /// Something about a job that its user should hear.
    Notice, NoticeArgs {
        job: JobId,
        message: String,
    }
}

table! {
    /// A job's last message. The tasks after the first `issued` share the outcome `rest`.
    JobEnd, JobEndArgs {
        job: JobId,
        issued: u64,
        rest: Outcome,
        message: String,
    }
}

table! {
    /// Asks for [`Agents`].
    ListAgents, ListAgentsArgs {}
}

choice! {
    /// Whether an agent is in the cluster.
    AgentState {
        /// It is connected, and answers.
        Up,
        /// It hung up, or fell silent.
        Lost,
        /// It is connected, and gets no more work.
        Draining,
    }
}

table! {
    /// One agent, as the master knows it.
    AgentInfo, AgentInfoArgs {
        name: String,
        state: AgentState,
        resources: Resources,
        http: String,
        isolation: Option<Isolation>,
        labels: Vec<String>,
        /// What its leases have now, but the revocable ones.
        leased: Resources,
        /// How many leases it has, of any class.
        leases: u32,
    }
}

impl AgentInfo {
    /// Whether anything runs there, or may.
    pub fn is_busy(&self) -> bool {
        self.leases > 0 || self.leased != Resources::default()
    }

    /// Why no `thing` with these needs can run, if this is the agent that comes nearest.
    pub fn why_unfit(&self, thing: &str, needs: Resources) -> String {
        let Self { name, resources, .. } = self;
        if self.state == AgentState::Draining && resources.covers(needs) {
            format!("every agent that is large enough is draining, such as {name}")
        } else {
            format!("each {thing} asks for {needs}, and the largest agent, {name}, has {resources}")
        }
    }

    /// The same for one that is too small, knowing all the agents that are `allowed` by the conditions.
    pub fn why_too_small(&self, thing: &str, needs: Resources, allowed: &[&Self], is_choosy: bool) -> String {
        let Self { name, resources, .. } = self;
        let which = if is_choosy { " that --on allows" } else { "" };
        let offered = allowed.iter().flat_map(|it| it.resources.named.iter()).map(|(kind, _)| kind);
        let offered = std::collections::BTreeSet::from_iter(offered);
        let lack = match needs.named.iter().find(|(kind, _)| !offered.contains(kind)) {
            None => format!("the largest agent{which}, {name}, has {resources}"),
            Some((kind, _)) if offered.is_empty() => format!("no agent{which} offers {}", kind.name()),
            Some((kind, _)) => {
                let others = Vec::from_iter(offered.iter().map(|it| it.name())).join(", ");
                format!("no agent{which} offers {}, only {others:.200}", kind.name())
            }
        };
        format!("each {thing} asks for {needs}, and {lack}")
    }
}

table! {
    /// The agent wants no more work, and will leave when it has none. The master echoes it, and orders no more slots.
    Retire, RetireArgs {
        /// To shard 0: it has none. That echoes it once the store has no task there any more.
        is_last: bool,
    }
}

table! {
    /// The agent of this name gets no more work, until that is lifted. Answered by [`Done`].
    Drain, DrainArgs {
        agent: String,
        lifts: bool,
    }
}

table! {
    /// A change is stored.
    Done, DoneArgs {}
}

table! {
    /// A slice of the roster.
    Agents, AgentsArgs {
        agents: Vec<AgentInfo>,
        last: bool,
    }
}

macro_rules! messages {
    ($($name:ident: $accessor:ident,)*) => {
        /// The content of one frame.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs)]
        pub enum Message { $($name($name),)* }

        $(impl From<$name> for Message {
            fn from(body: $name) -> Self {
                Self::$name(body)
            }
        })*

        impl Message {
            /// Its name, for errors. Its content may be secret.
            pub fn name(&self) -> &'static str {
                match self { $(Self::$name(_) => stringify!($name),)* }
            }

            pub(crate) fn build<'b>(&self, builder: &mut FlatBufferBuilder<'b>) -> WIPOffset<generated::Frame<'b>> {
                let (body_type, body) = match self {
                    $(Self::$name(body) => (generated::Body::$name, body.build(builder).as_union_value()),)*
                };
                generated::Frame::create(builder, &generated::FrameArgs { body_type, body: Some(body) })
            }

            pub(crate) fn read(frame: generated::Frame<'_>) -> Result<Self, FrameError> {
                match frame.body_type() {
                    $(generated::Body::$name => Unpack::unpack(frame.$accessor()).map(Self::$name),)*
                    other => Err(FrameError::Unknown("message", other.0)),
                }
            }
        }
    };
}

messages! {
    Hello: body_as_hello,
    Welcome: body_as_welcome,
    Refused: body_as_refused,
    Join: body_as_join,
    Joined: body_as_joined,
    Attach: body_as_attach,
    Heartbeat: body_as_heartbeat,
    Resize: body_as_resize,
    Freed: body_as_freed,
    Leased: body_as_leased,
    Assign: body_as_assign,
    Tasks: body_as_tasks,
    TakeBack: body_as_take_back,
    Returned: body_as_returned,
    Kill: body_as_kill,
    Window: body_as_window,
    Output: body_as_output,
    Reports: body_as_reports,
    Submit: body_as_submit,
    Accepted: body_as_accepted,
    Inputs: body_as_inputs,
    Credit: body_as_credit,
    Cancel: body_as_cancel,
    JobOutput: body_as_job_output,
    Results: body_as_results,
    Unfit: body_as_unfit,
    Notice: body_as_notice,
    JobEnd: body_as_job_end,
    ListAgents: body_as_list_agents,
    Agents: body_as_agents,
    Installed: body_as_installed,
    OpenClaim: body_as_open_claim,
    ClaimOpened: body_as_claim_opened,
    Demand: body_as_demand,
    Release: body_as_release,
    CloseClaim: body_as_close_claim,
    Supply: body_as_supply,
    Granted: body_as_granted,
    AgentLost: body_as_agent_lost,
    Present: body_as_present,
    LeaseEnd: body_as_lease_end,
    Fetch: body_as_fetch,
    Piece: body_as_piece,
    PieceTaken: body_as_piece_taken,
    Ready: body_as_ready,
    Vacant: body_as_vacant,
    Stored: body_as_stored,
    Leftovers: body_as_leftovers,
    Staged: body_as_staged,
    Denied: body_as_denied,
    AskJob: body_as_ask_job,
    JobInfo: body_as_job_info,
    ListJobs: body_as_list_jobs,
    JobList: body_as_job_list,
    Control: body_as_control,
    ReadResults: body_as_read_results,
    ResultPage: body_as_result_page,
    ReadOutput: body_as_read_output,
    OutputPage: body_as_output_page,
    Reconcile: body_as_reconcile,
    TaskStates: body_as_task_states,
    ApplyService: body_as_apply_service,
    ControlService: body_as_control_service,
    AskServices: body_as_ask_services,
    Instances: body_as_instances,
    ServiceList: body_as_service_list,
    ReadLog: body_as_read_log,
    LogPiece: body_as_log_piece,
    Slack: body_as_slack,
    AskImages: body_as_ask_images,
    ImageList: body_as_image_list,
    PutBlob: body_as_put_blob,
    ReadBlob: body_as_read_blob,
    BlobPiece: body_as_blob_piece,
    AddImage: body_as_add_image,
    RemoveImage: body_as_remove_image,
    WantImage: body_as_want_image,
    ImageRoot: body_as_image_root,
    Watch: body_as_watch,
    Unwatch: body_as_unwatch,
    Evict: body_as_evict,
    RunCheck: body_as_run_check,
    Checked: body_as_checked,
    Retire: body_as_retire,
    Drain: body_as_drain,
    Done: body_as_done,
    Readers: body_as_readers,
    Explain: body_as_explain,
    Explanation: body_as_explanation,
    PutUser: body_as_put_user,
    RevokeUser: body_as_revoke_user,
    AskUsers: body_as_ask_users,
    UserList: body_as_user_list,
    WantWorkplace: body_as_want_workplace,
    Workplace: body_as_workplace,
    Allot: body_as_allot,
    Tunnel: body_as_tunnel,
    Started: body_as_started,
    EndRun: body_as_end_run,
    Masters: body_as_masters,
}
