//! The messages about users, who are the bearers of tokens.

use crate::pack::{choice, table};
use crate::{Amount, Quota, Resources};

choice! {
    /// What a token lets its bearer do.
    Role {
        /// See agents, jobs and services listed, and nothing of their content.
        Viewer,
        /// That, and run and read their own.
        User,
        /// Join agents.
        Agent,
        /// Everything.
        Admin,
    }
}

impl Role {
    /// Its word in flags and JSON.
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
    /// Whom a lease's tasks run for.
    Account, AccountArgs {
        user: String,
        /// What they run as on an agent that root runs.
        unix_user: String,
        /// With no `unix_user`, an admin's run as root there, and another's not at all.
        is_admin: bool,
    }
}

table! {
    /// Replaces the `readers` of [`Joined`](super::Joined).
    Readers, ReadersArgs {
        readers: Vec<String>,
    }
}

table! {
    /// A token's name, and what its bearer may do.
    UserInfo, UserInfoArgs {
        name: String,
        role: Role,
        /// What their tasks run as on an agent that root runs.
        unix_user: String,
        /// Their share, relative to other users'.
        weight: u32,
        /// The most that their leases may have. `cpus` is in thousandths, and `mem` in bytes.
        quota: Vec<Amount>,
        /// The memory of their tasks that ask for none. With 0, the master's default applies under a quota of memory.
        default_mem_bytes: u64,
    }
}

impl UserInfo {
    /// With a weight of 1, and neither a quota nor a Unix account.
    pub fn new(name: impl Into<String>, role: Role) -> Self {
        Self { name: name.into(), role, weight: 1, ..Self::default() }
    }

    /// Checks it, and gives its quota. The error is the cure.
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

    /// The same for a token that is being made. One that is changed keeps terms that its role has no use for.
    pub fn check_new(&self) -> Result<Quota, &'static str> {
        let may_run = matches!(self.role, Role::User | Role::Admin);
        if !may_run && *self != Self::new(&self.name, self.role) {
            return Err(
                "only a user or an admin runs tasks, and so has a Unix account, a weight, a quota or a default memory",
            );
        }
        self.check()
    }
}

table! {
    /// Makes or changes a user. Answered by [`Done`](super::Done), as is the next.
    PutUser, PutUserArgs {
        user: UserInfo,
        /// The SHA-256, in hex, of their token from now on. With none they keep theirs.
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
