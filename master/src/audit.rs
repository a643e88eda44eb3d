//! Logs who asked for each change to what is stored, or to another's work, and how that ended.
//!
//! An entry is made when its request arrives, and is logged with the answer, which has the id of a new job.

use kaon_schema::message::{
    BlobRequest, DrainRequest, JobRequest, MasterToClient, PutUser, ServiceRequest, ServiceVerb, TaskRequest,
    UserInfo, UserRequest, Verb, WorkRequest,
};
use kaon_schema::{Quota, Template, Word, limits};

use crate::control_plane::ControlRequest;

/// The most of a subject, of details or of a refusal that is logged.
const LOGGED_CHARS: usize = 400;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct AuditEntry {
    user: String,
    /// The command that does this, such as `token create`.
    action: String,
    /// An id or a name.
    subject: String,
    details: String,
}

impl AuditEntry {
    /// `None` for a request that changes nothing, or that only continues another.
    pub fn of(user: &str, request: &ControlRequest) -> Option<Self> {
        let entry = |action: &str, subject: &dyn std::fmt::Display, details: String| {
            let (subject, details) = (shortened(subject.to_string()), shortened(details));
            Some(Self { user: user.into(), action: action.into(), subject, details })
        };
        let none = String::new();
        match request {
            ControlRequest::Submit(submit) => match &submit.detach {
                Some(detach) if !detach.step.is_empty() => entry("submit", &detach.name, "a graph".into()),
                detach => {
                    let command = if submit.command.is_empty() {
                        submit.template.shown()
                    } else {
                        submit.command.clone()
                    };
                    entry("submit", &detach.as_ref()?.name, command)
                }
            },
            ControlRequest::Job(JobRequest::Control(control)) => match control.verb {
                Verb::Cancel => entry("cancel", &control.job.0, none),
                Verb::CancelTasks => entry(
                    "cancel",
                    &control.job.0,
                    format!("{} of its tasks: {}", control.indexes.len(), listed(&control.indexes)),
                ),
                Verb::Retry => entry("retry", &control.job.0, none),
                Verb::Forget => entry("forget", &control.job.0, none),
                Verb::ListSent => None,
            },
            ControlRequest::Work(WorkRequest::CancelWork(cancel)) => {
                entry("cancel", &listed(&cancel.ids), none)
            }
            ControlRequest::Service(ServiceRequest::ApplyService(apply)) => {
                entry("service apply", &apply.template.service.as_ref()?.name, apply.template.shown())
            }
            ControlRequest::Service(ServiceRequest::ControlService(control)) => {
                let action = format!("service {:?}", control.verb).to_lowercase();
                let details = match control.verb {
                    ServiceVerb::Scale => format!("instances={}", control.instances),
                    ServiceVerb::Rollback => format!("from version {}", control.version),
                    _ => String::new(),
                };
                entry(&action, &control.name, details)
            }
            ControlRequest::Task(TaskRequest::Exec(exec)) => {
                let argv =
                    exec.start.as_ref()?.words().take(limits::SHOWN_CHARS).map(Word::literal).collect();
                let command = Template { argv, ..Template::default() }.shown();
                entry("exec", &exec.job.0, format!("index {}: {command}", exec.index))
            }
            ControlRequest::User(UserRequest::PutUser(PutUser { user, fingerprint, is_new })) => {
                let action = match (is_new, fingerprint.is_empty()) {
                    (true, _) => "token create",
                    (false, true) => "token update",
                    (false, false) => "token renew",
                };
                entry(action, &user.name, terms(user))
            }
            ControlRequest::User(UserRequest::RevokeUser(revoke)) => {
                entry("token revoke", &revoke.name, none)
            }
            ControlRequest::Drain(DrainRequest::Drain(drain)) => {
                entry(if drain.lifts { "undrain" } else { "drain" }, &drain.agent, none)
            }
            ControlRequest::Drain(DrainRequest::RemoveAgent(remove)) => {
                entry("agents remove", &remove.name, none)
            }
            ControlRequest::Blob(BlobRequest::AddImage(add)) => entry("image import", &add.image.name, none),
            ControlRequest::Blob(BlobRequest::RemoveImage(remove)) => {
                entry("image remove", &remove.name, none)
            }
            _ => None,
        }
    }

    /// For a request that names a service by its id, as it would a job.
    pub fn about_service(self, name: &str) -> Self {
        Self { action: format!("service {}", self.action), subject: name.into(), ..self }
    }

    /// With no answer, the client has left, and the change may yet have been made.
    pub fn log(mut self, answer: Option<&MasterToClient>) {
        let outcome = match answer {
            None => "unanswered".into(),
            Some(MasterToClient::Denied(denied)) => {
                let word = if denied.is_unsettled { "unsettled" } else { "refused" };
                format!("{word}: {:.LOGGED_CHARS$}", denied.message.lines().next().unwrap_or_default())
            }
            Some(MasterToClient::Accepted(accepted)) => {
                let name = std::mem::replace(&mut self.subject, accepted.job.0.to_string());
                if !name.is_empty() {
                    self.details = format!("{name}: {}", self.details);
                }
                "done".into()
            }
            Some(MasterToClient::ExecState(state)) if !state.error.is_empty() => {
                format!("refused: {:.LOGGED_CHARS$}", state.error)
            }
            Some(MasterToClient::WorkList(list)) if list.work.is_empty() => "unmatched".into(),
            Some(MasterToClient::WorkList(list)) => {
                // Every id that was canceled, however many.
                self.subject = listed(&Vec::from_iter(list.work.iter().map(|info| info.id.0)));
                "done".into()
            }
            Some(_) => "done".into(),
        };
        // Only fields are escaped, so the message has none of the client's text.
        let Self { user, action, subject, details } = self;
        let details = Some(details).filter(|text| !text.is_empty());
        tracing::info!(user, action, subject, details, outcome, "audit");
    }
}

fn listed(numbers: &[u64]) -> String {
    Vec::from_iter(numbers.iter().take(limits::WORK_AT_ONCE).map(u64::to_string)).join(",")
}

fn shortened(text: String) -> String {
    if text.chars().nth(LOGGED_CHARS).is_some() { format!("{text:.LOGGED_CHARS$}…") } else { text }
}

fn terms(user: &UserInfo) -> String {
    let UserInfo { role, unix_user, weight, quota, default_mem_bytes, max_time_us, .. } = user;
    let quota = Quota::new(quota).unwrap_or_default();
    format!(
        "role={} unix_user={unix_user} weight={weight} quota={quota} default_mem_bytes={default_mem_bytes} max_time_us={max_time_us}",
        role.word()
    )
}
