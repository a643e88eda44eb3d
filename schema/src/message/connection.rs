//! The messages that open and close any connection, and say which master leads.

use super::Endpoint;
use crate::pack::table;

table! {
    /// The dialer's first message. It speaks every version from `oldest_version` to `version`.
    Hello, HelloArgs {
        version: u32,
        oldest_version: u32,
        token: String,
        /// The peer takes a Masters from the leader at any time.
        follows_masters: bool,
    }
}

table! {
    /// Accepts a [`Hello`], and settles the version.
    Welcome, WelcomeArgs {
        version: u32,
        /// Set only by a master in a cluster that has several masters.
        masters: Option<Masters>,
        /// From a master that can resume attached jobs: its epoch.
        epoch: u32,
    }
}

table! {
    /// Says which master is the leader. At each change, a standby resends it to its peers, and a leader to its
    /// agents.
    Masters, MastersArgs {
        /// The highest epoch that any leader has had.
        epoch: u32,
        /// Whether the sender leads. A standby takes no request.
        is_leader: bool,
        /// The leader's addresses, or none during an election.
        leader: Vec<String>,
        /// The addresses of each other master.
        standbys: Vec<Endpoint>,
        /// If the leader can't store new jobs, a human-readable reason.
        trouble: String,
    }
}

table! {
    /// The last message on a connection: why it is being closed.
    Refused, RefusedArgs {
        message: String,
        /// The peer's token or secret doesn't allow the connection.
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
