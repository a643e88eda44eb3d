//! The messages about users, who are the bearers of tokens.

use crate::pack::{choice, table};
use crate::{Amount, Quota, Resources};

choice! {
    /// What a token lets its bearer do.
    Role {
        /// See agents, jobs and services listed, and nothing of their content.
        Viewer,
        /// What a viewer may do, and also run their own work and read its output.
        User,
        /// Join agents.
        Agent,
        /// Everything.
        Admin,
    }
}

impl Role {
    /// Its name in flags and JSON.
    pub fn word(self) -> &'static str {
        ["viewer", "user", "agent", "admin"][self as usize]
    }
}

impl std::str::FromStr for Role {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        Self::ALL.iter().copied().find(|role| role.word() == word).ok_or("give viewer, user, agent or admin")
    }
}

table! {
    /// The user that a lease's tasks belong to.
    Account, AccountArgs {
        user: String,
        /// The Unix account that the tasks run as, if the agent runs as root.
        unix_user: String,
        /// Without a `unix_user`, such an agent runs an admin's tasks as root, and refuses other users' tasks.
        is_admin: bool,
        /// The most memory that the user's values may take in an agent's store: their quota of memory, if they have one.
        store_bytes: Option<u64>,
        /// The longest that a task or a call may run, or 0 for no limit. A service has none.
        max_time_us: u64,
    }
}

impl Account {
    /// The timeout of a task or a call whose job asks for this one.
    pub fn limit_timeout(&self, timeout_us: Option<u64>) -> Option<u64> {
        match self.max_time_us {
            0 => timeout_us,
            most => Some(timeout_us.map_or(most, |us| us.min(most))),
        }
    }
}

table! {
    /// A change to the `readers` of [`Joined`](super::Joined).
    Readers, ReadersArgs {
        added: Vec<String>,
        removed: Vec<String>,
    }
}

table! {
    /// A token's name, and what its bearer may do.
    UserInfo, UserInfoArgs {
        name: String,
        role: Role,
        /// The Unix account that the user's tasks run as, if the agent runs as root.
        unix_user: String,
        /// Their share, relative to other users'.
        weight: u32,
        /// The most that the user's leases may hold. `cpus` is in thousandths, and `mem` in bytes.
        quota: Vec<Amount>,
        /// The memory of their tasks that ask for none. With 0, the master's default applies under a quota of memory.
        default_mem_bytes: u64,
        /// The longest that each of their tasks and calls may run. With 0, the master's limit applies.
        max_time_us: u64,
    }
}

impl UserInfo {
    /// With a weight of 1, and neither a quota nor a Unix account.
    pub fn new(name: impl Into<String>, role: Role) -> Self {
        Self { name: name.into(), role, weight: 1, ..Self::default() }
    }

    /// Checks the user's settings, and returns the quota. The error is a hint for the user.
    pub fn check(&self) -> Result<Quota, &'static str> {
        let is_name = |name: &str| crate::is_agent_name(name) && !name.starts_with('-');
        match () {
            () if !is_name(&self.name) => {
                Err("a token's name has 1 to 128 letters, digits, dots, dashes and underscores")
            }
            () if !self.unix_user.is_empty() && !is_name(&self.unix_user.replace(['@', '$'], "_")) => {
                Err("give a Unix account by its name")
            }
            () if !(1..=10_000).contains(&self.weight) => Err("give a whole weight from 1 to 10000"),
            () if self.default_mem_bytes > Resources::MAX_MEM_BYTES => {
                Err("give a default memory of up to 256 TiB")
            }
            () => Quota::new(&self.quota),
        }
    }

    /// The same check for a new token. An existing token may keep settings that its role doesn't use.
    pub fn check_new(&self) -> Result<Quota, &'static str> {
        let may_run = matches!(self.role, Role::User | Role::Admin);
        if !may_run && *self != Self::new(&self.name, self.role) {
            return Err(
                "only a user or an admin runs tasks, and so has a Unix account, a weight, a quota, a default memory or a time limit",
            );
        }
        self.check()
    }
}

table! {
    /// Creates or changes a user. Answered by [`Done`](super::Done), as is [`RevokeUser`].
    PutUser, PutUserArgs {
        user: UserInfo,
        /// The SHA-256, in hex, of the user's new token. Without it, the user keeps the current token.
        fingerprint: String,
        is_new: bool,
    }
}

table! {
    /// Deletes a user, and ends their connections, leases, jobs and services.
    RevokeUser, RevokeUserArgs {
        name: String,
    }
}

table! {
    /// Asks for the users whose names follow `after`. Only an admin is told of others.
    AskUsers, AskUsersArgs {
        after: String,
    }
}

table! {
    /// Some users, by name.
    UserList, UserListArgs {
        users: Vec<UserInfo>,
        last: bool,
    }
}

table! {
    /// Asks whose token the connection has shown. Answered by a `UserList` of that user.
    AskCaller, AskCallerArgs {}
}
