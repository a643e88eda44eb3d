//! Which roles may send which messages. Whose job or service a request names is checked where that is kept.

use kaon_schema::Message;
use kaon_schema::message::Role;

/// What a message takes.
#[derive(Clone, Copy)]
pub(crate) enum Right {
    Any,
    Look,
    Work,
    Join,
    Administer,
}

impl Right {
    pub fn is_given_to(self, role: Role) -> bool {
        match self {
            Self::Any => true,
            Self::Look => role != Role::Agent,
            Self::Work => matches!(role, Role::User | Role::Admin),
            Self::Join => matches!(role, Role::Agent | Role::Admin),
            Self::Administer => role == Role::Admin,
        }
    }

    /// For one who lacks it.
    pub fn refusal(self, role: Role) -> &'static str {
        match (role, self) {
            (Role::Agent, _) => "this token can only join agents; use the master's access.toml",
            (_, Self::Join) => "this token can't join agents; use the master's agent.toml",
            (Role::Viewer, _) => "this token is a viewer's, and can only list things",
            _ => "only an admin's token may do that",
        }
    }
}

/// There is none for a message that no client sends.
pub(crate) fn least_right(message: &Message) -> Option<Right> {
    use Message::*;
    Some(match message {
        AskImages(_) => Right::Any,
        ListAgents(_) | AskJob(_) | ListJobs(_) | Reconcile(_) | Explain(_) | AskServices(_)
        | AskUsers(_) => Right::Look,
        Submit(_) | Inputs(_) | Credit(_) | Cancel(_) | Control(_) | ReadResults(_) | ReadOutput(_) => {
            Right::Work
        }
        OpenClaim(_) | Demand(_) | Release(_) | CloseClaim(_) | Heartbeat(_) | StreamData(_) => Right::Work,
        ApplyService(_) | ControlService(_) | ReadLog(_) | PutBlob(_) => Right::Work,
        // A blob may be the files that another user has sent.
        Join(_) | Attach(_) | ReadBlob(_) => Right::Join,
        // Whoever names an image chooses what other users run.
        AddImage(_) | RemoveImage(_) | Drain(_) | PutUser(_) | RevokeUser(_) => Right::Administer,
        _ => return None,
    })
}
