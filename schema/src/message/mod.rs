//! The messages of `kaon.fbs`, as checked types.

mod agents;
mod bulk;
mod connection;
mod credential;
mod detached;
mod direct;
mod images;
mod jobs;
mod launcher;
mod leases;
#[macro_use]
mod links;
mod requests;
mod resumption;
mod running;
mod services;
mod streams;
mod usage;
mod users;
mod values;
mod work;

use flatbuffers::{FlatBufferBuilder, WIPOffset};

pub use self::agents::*;
pub use self::bulk::*;
pub use self::connection::*;
pub use self::credential::*;
pub use self::detached::*;
pub use self::direct::*;
pub use self::images::*;
pub use self::jobs::*;
pub use self::launcher::*;
pub use self::leases::*;
pub use self::links::*;
pub use self::requests::*;
pub use self::resumption::*;
pub use self::running::*;
pub use self::services::*;
pub use self::streams::*;
pub use self::usage::*;
pub use self::users::*;
pub use self::values::*;
pub use self::work::*;
use crate::pack::{Table, Unpack};
use crate::{FrameError, generated};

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
    SurvivingTasks: body_as_surviving_tasks,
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
    WantTaskEnvironment: body_as_want_task_environment,
    TaskEnvironment: body_as_task_environment,
    ResizeBulk: body_as_resize_bulk,
    Tunnel: body_as_tunnel,
    Started: body_as_started,
    EndRun: body_as_end_run,
    Masters: body_as_masters,
    StreamCredit: body_as_stream_credit,
    StreamData: body_as_stream_data,
    ReadReturned: body_as_read_returned,
    Rings: body_as_rings,
    Wake: body_as_wake,
    Pause: body_as_pause,
    WantExecutors: body_as_want_executors,
    ExecutorEnd: body_as_executor_end,
    Partial: body_as_partial,
    Paused: body_as_paused,
    Resume: body_as_resume,
    Credential: body_as_credential,
    Lend: body_as_lend,
    OpenSession: body_as_open_session,
    Received: body_as_received,
    FreeValues: body_as_free_values,
    ReadValues: body_as_read_values,
    CreateValues: body_as_create_values,
    SealValues: body_as_seal_values,
    ValueFiles: body_as_value_files,
    Nested: body_as_nested,
    KillCall: body_as_kill_call,
    Checkpoint: body_as_checkpoint,
    Delivered: body_as_delivered,
    Copies: body_as_copies,
    AskWork: body_as_ask_work,
    WorkList: body_as_work_list,
    CancelWork: body_as_cancel_work,
    Progress: body_as_progress,
    AskUsage: body_as_ask_usage,
    UsageList: body_as_usage_list,
    AskCaller: body_as_ask_caller,
    RemoveAgent: body_as_remove_agent,
    Exec: body_as_exec,
    ExecState: body_as_exec_state,
    AskTaskUsage: body_as_ask_task_usage,
    TaskUsages: body_as_task_usages,
    PlanService: body_as_plan_service,
    ServicePlan: body_as_service_plan,
}
