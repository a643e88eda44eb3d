//! The control plane's open requests, and their answers.
//!
//! A client has one request open at a time, which bounds what it can cost. A long listing is pulled: each request gets
//! one page, and the client asks for the next. So a listing holds no state in the master, delays no heartbeat, and can
//! be sent again after a restart.

use std::collections::BTreeMap;
use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::{MasterToClient, RelayedRequest};

use crate::audit::AuditEntry;
use crate::auth::User;
use crate::effects::Effects;
use crate::journal::HeldAnswer;

/// When a request is answered, and with what.
#[allow(clippy::large_enum_variant)]
pub(crate) enum Served {
    Now(MasterToClient),
    WhenStored(HeldAnswer),
    /// It is to be relayed.
    ByAgent(RelayedRequest),
    /// The answer will come from elsewhere: the store, the allocator, the blob service or a timer.
    Later,
}

impl Served {
    pub fn now(answer: impl Into<MasterToClient>) -> Self {
        Self::Now(answer.into())
    }

    pub fn when_stored(answer: impl Into<MasterToClient>) -> Self {
        Self::WhenStored(HeldAnswer::Message(Box::new(answer.into())))
    }
}

#[derive(Default)]
pub(crate) struct PendingRequests {
    /// The clients with an open request. One stays here until the end of the turn that answers it.
    open: BTreeMap<ConnId, Arc<User>>,
    /// For the open requests that change something, and for the jobs whose submission takes several requests.
    audit_entries: BTreeMap<ConnId, AuditEntry>,
    answers: Vec<(ConnId, MasterToClient)>,
}

impl PendingRequests {
    /// Returns false if the client already has a request open.
    pub fn admit(&mut self, conn: ConnId, user: &Arc<User>) -> bool {
        self.open.insert(conn, user.clone()).is_none()
    }

    /// Sets what is logged with the answer to the client's open request.
    pub fn audit(&mut self, conn: ConnId, entry: Option<AuditEntry>) {
        match entry {
            Some(entry) => self.audit_entries.insert(conn, entry),
            None => self.audit_entries.remove(&conn),
        };
    }

    pub fn on_client_left(&mut self, conn: ConnId) {
        if let (Some(_), Some(entry)) = (self.open.remove(&conn), self.audit_entries.remove(&conn)) {
            entry.log(None);
        }
    }

    pub fn answer(&mut self, conn: ConnId, answer: impl Into<MasterToClient>) {
        self.answers.push((conn, answer.into()));
    }

    pub fn answer_or_deny(
        &mut self,
        conn: ConnId,
        answer: Result<impl Into<MasterToClient>, impl Into<MasterToClient>>,
    ) {
        self.answers.push((conn, answer.map_or_else(Into::into, Into::into)));
    }

    /// Sends the turn's answers. Each job in them says whether the caller may read and change it.
    pub fn flush(&mut self, effects: &mut Effects) {
        for (conn, mut message) in self.answers.drain(..) {
            let caller = self.open.remove(&conn);
            if !matches!(message, MasterToClient::Staged(_))
                && let Some(entry) = self.audit_entries.remove(&conn)
            {
                entry.log(Some(&message));
            }
            let jobs = match &mut message {
                MasterToClient::JobInfo(info) => std::slice::from_mut(info),
                MasterToClient::JobList(list) => &mut list.jobs,
                _ => &mut [][..],
            };
            for job in jobs {
                job.is_open_to_caller = caller.as_ref().is_some_and(|user| user.may_use(&job.user));
            }
            effects.tell_client(conn, message);
        }
    }
}
