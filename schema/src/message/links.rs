//! A type for each direction of each link, which holds only the messages that may travel there.
//!
//! A shard turns each [`Message`] that it reads into its link's type with `try_from`, and state machines take and give only
//! those types. So a message that is sent on the wrong link, or that a handler leaves out, doesn't compile.

use super::*;

/// A message that its link doesn't carry. It has the message's name, since the content may be secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unexpected {0}")]
pub struct UnexpectedMessage(pub &'static str);

/// Declares enums of some of the messages, with their conversions from each message and from and to [`Message`].
macro_rules! links {
    ($($(#[$doc:meta])* $link:ident { $($name:ident),* $(,)? })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[allow(missing_docs, clippy::large_enum_variant)]
        pub enum $link { $($name($name),)* }

        $(impl From<$name> for $link {
            fn from(body: $name) -> Self {
                Self::$name(body)
            }
        })*

        impl From<$link> for Message {
            fn from(message: $link) -> Self {
                match message { $($link::$name(body) => Self::$name(body),)* }
            }
        }

        impl TryFrom<Message> for $link {
            type Error = UnexpectedMessage;

            fn try_from(message: Message) -> Result<Self, UnexpectedMessage> {
                match message {
                    $(Message::$name(body) => Ok(Self::$name(body)),)*
                    other => Err(UnexpectedMessage(other.name())),
                }
            }
        }
    )*};
}

links! {
    /// What a client hears from the master. What it may send is a [`ClientToMaster`].
    MasterToClient {
        Accepted, JobOutput, Results, StreamCredit, Unfit, Notice, JobEnd, Agents, Checkpoint,
        ClaimOpened, Supply, Granted, AgentLost,
        Staged, Denied, Done, JobInfo, JobList, ResultPage, OutputPage, TaskStates, Explanation,
        ServiceList, ServicePlan, LogPiece, ImageList, BlobPiece, Copies, UserList,
        WorkList, UsageList, ExecState, TaskUsages,
    }

    /// From a lease's holder to its agent. The holder is a master's shard or a direct client.
    HolderToAgent {
        Assign, Tasks, TakeBack, Kill, Window, StreamData, EndRun, Piece, PieceTaken, Present, Heartbeat, WantExecutors,
        OpenSession, Received, FreeValues, Nested, KillCall, Release,
    }

    /// From an agent to a lease's holder.
    AgentToHolder {
        Leased, Output, Reports, Returned, StreamCredit, LeaseEnd, Fetch, Piece, Partial, Rings, ExecutorEnd, Nested,
    }

    /// From a master's shard to an agent, in addition to [`HolderToAgent`].
    MasterToAgent {
        Joined, RevokeUser, Readers, Masters, Heartbeat, Resize, ResizeBulk, Retire, Stored, Delivered, Drain, ReadLog, Tunnel, Exec,
        AskTaskUsage,
    }

    /// From an agent to a master's shard, in addition to [`AgentToHolder`].
    AgentToMaster {
        Heartbeat, Installed, Freed, Vacant, Slack, Retire, SurvivingTasks, Instances, LogPiece, Tunnel, ExecState, TaskUsages,
    }

    /// A client's request that the master relays to an agent.
    RelayedRequest { ReadLog, Exec, AskTaskUsage }

    /// The agent's answer to it.
    RelayedAnswer { LogPiece, ExecState, TaskUsages }

    /// From an agent's shard to its launcher.
    #[derive(serde::Serialize, serde::Deserialize)]
    AgentToLauncher {
        Resize, Assign, Tasks, TakeBack, Kill, Evict, Window, StreamData, RunCheck, ImageRoot, TaskEnvironment, Exec,
    }

    /// From a launcher to its shard.
    LauncherToAgent {
        Output, Reports, Returned, StreamCredit, Freed, Started, Watch, Unwatch, Checked, WantImage, WantTaskEnvironment,
        ExecState,
    }

    /// From an agent's shard to an executor.
    AgentToExecutor { Tasks, Piece, PieceTaken, Rings, Wake, Pause, Resume }

    /// From an executor to its agent's shard.
    ExecutorToAgent { Ready, Retire, Reports, Returned, Fetch, Piece, Partial, Wake, Paused }

    /// From a client or an executor to an agent's store, which answers with [`ValueFiles`].
    #[derive(serde::Serialize, serde::Deserialize)]
    ToStore { ReadValues, CreateValues, SealValues }
}

impl AgentToHolder {
    /// The lease that it is about.
    pub fn lease(&self) -> crate::LeaseId {
        match self {
            Self::Leased(it) => it.lease,
            Self::Output(it) => it.lease,
            Self::Reports(it) => it.lease,
            Self::Returned(it) => it.lease,
            Self::StreamCredit(it) => it.lease,
            Self::LeaseEnd(it) => it.lease,
            Self::Fetch(it) => it.lease,
            Self::Piece(it) => it.lease,
            Self::Partial(it) => it.lease,
            Self::Rings(it) => it.lease,
            Self::ExecutorEnd(it) => it.lease,
            Self::Nested(it) => it.lease,
        }
    }
}
