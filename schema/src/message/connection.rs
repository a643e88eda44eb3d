//! The messages that open and close any connection, and say which master leads.

use super::Endpoint;
use crate::pack::table;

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
        /// The token or the secret that was shown doesn't allow it.
        is_unauthorized: bool,
        /// The daemon has too many connections for now, so dial again after a pause.
        is_busy: bool,
    }
}

impl Refused {
    /// For any cause but a token or a secret.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), ..Self::default() }
    }
}

impl std::fmt::Display for Refused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}
