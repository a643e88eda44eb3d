//! Who may use the cluster. A user is the bearer of a token, of which the master keeps only a hash.
//!
//! Every shard has its own copy of the table, so a connection costs one hash and no message between threads. A right is
//! checked in two places: each request declares the [`Right`] that it needs, and the module that keeps a job or a service
//! checks its owner. The user and their Unix account reach an agent in the lease, so no task costs a check.
//!
//! A task shows a [token of its lease](kaon_runtime::lease_token) instead, which is signed with a key of its user's.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use kaon_runtime::lease_token::{self, LeaseToken};
use kaon_runtime::tls::{fingerprint, new_token};
use kaon_schema::message::{
    Account, Credential, Denial, Denied, PutUser, Readers, Right, Role, UserInfo, UserList,
};
use kaon_schema::{Quota, Resources};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::ids::hash_name;

/// The names of the two tokens that a cluster begins with.
pub(crate) const ADMIN: &str = "admin";
const AGENT: &str = "agent";
/// Why a connection ends when its user changes.
pub const TOKEN_OUTDATED: &str = "its token was revoked, renewed or given another role";
/// Every agent gets the hashes of all tokens in one frame.
const MAX_USERS: usize = 10_000;
const USERS_PER_LIST: usize = 512;

/// The tokens that a cluster begins with. The master keeps these whole, since it writes their access files.
#[derive(Clone, Serialize, Deserialize)]
pub struct Tokens {
    /// May do anything.
    pub admin: String,
    /// May only join agents.
    pub agent: String,
}

impl Tokens {
    /// New, unguessable ones.
    pub fn generate() -> Self {
        Self { admin: new_token(), agent: new_token() }
    }
}

/// What the master sets for all users.
#[derive(Clone, Copy)]
pub struct UserPolicy {
    /// The memory of a task that asks for none, under a quota of memory. With 0, such a task is refused.
    pub default_mem_bytes: u64,
    /// The longest that a task or a call may run, unless its user's token has a limit of its own.
    pub max_time: Option<Duration>,
    /// How long a task may keep a user waiting who is owed its slot, before it is evicted.
    pub preempt_after: Option<Duration>,
    /// The most of sent files and image blobs that is kept for each.
    pub upload_bytes: u64,
    /// It is reserved even on a master that runs no gateway, since stored rows may have it.
    pub anonymous_name: Option<AnonymousName>,
}

impl Default for UserPolicy {
    fn default() -> Self {
        Self {
            default_mem_bytes: 0,
            max_time: None,
            preempt_after: None,
            upload_bytes: 16 << 30,
            anonymous_name: None,
        }
    }
}

/// What a gateway calls its [`Anonymous`] user.
#[derive(Clone, Copy)]
pub struct AnonymousName {
    /// The user's name.
    pub name: &'static str,
    /// What an admin is told who tries to make or revoke that user.
    pub hint: &'static str,
}

/// The user for requests to a gateway's port that show no token.
#[derive(Clone)]
pub struct Anonymous {
    /// It is new at each start, and never leaves the master's process.
    pub token: String,
    /// What their tasks run as.
    pub unix_user: String,
}

/// A hash of the user's name, so a token that is made again under the same name owns the old one's jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UserId(pub u64);

impl UserId {
    /// The id of the user with this name.
    pub fn of(name: &str) -> Self {
        Self(hash_name(name))
    }
}

/// The bearer of one token.
#[derive(Clone, Debug)]
pub struct User {
    pub(crate) id: UserId,
    /// Their name, role and settings.
    pub info: UserInfo,
    /// The parsed form of the quota in `info`.
    pub quota: Quota,
    pub(crate) fingerprint: String,
    /// Signs the tokens of their tasks. It changes with their own token, their role and their Unix account.
    pub(crate) credential_key: String,
    /// The memory of their tasks that ask for none, or 0. It is the token's default, or else the master's if their
    /// quota limits memory.
    default_mem_bytes: u64,
    /// The longest that their tasks may run, or 0. It is the token's limit, or else the master's.
    max_time_us: u64,
}

impl User {
    /// The error says what to change.
    pub(crate) fn new(info: UserInfo, fingerprint: String) -> Result<Self, &'static str> {
        Ok(Self {
            id: UserId::of(&info.name),
            quota: info.check()?,
            default_mem_bytes: info.default_mem_bytes,
            max_time_us: info.max_time_us,
            info,
            fingerprint,
            credential_key: String::new(),
        })
    }

    pub(crate) fn is_admin(&self) -> bool {
        self.info.role == Role::Admin
    }

    /// Whether they may read and change what belongs to `owner`.
    pub(crate) fn may_use(&self, owner: &str) -> bool {
        self.is_admin() || (self.info.role == Role::User && self.info.name == owner)
    }

    /// Refuses access to something of `owner`'s, unless this user is the owner or an admin.
    pub(crate) fn check_use(&self, owner: &str, what: impl std::fmt::Display) -> Result<(), Denied> {
        let refusal = || format!("{what} is {owner}'s; only they or an admin may read or change it");
        if self.may_use(owner) { Ok(()) } else { Err(Denied::new(Denial::Forbidden, refusal())) }
    }

    /// What a task of theirs gets that asks for `needs`.
    pub(crate) fn with_default_mem(&self, needs: Resources) -> Resources {
        if needs.mem_bytes == 0 { Resources { mem_bytes: self.default_mem_bytes, ..needs } } else { needs }
    }

    /// Whether a task with these resources has no memory limit, although the user's quota limits memory.
    pub fn escapes_quota(&self, slot: Resources) -> bool {
        slot.mem_bytes == 0 && self.quota.limits_mem()
    }

    /// Refuses a task that could never fit in the user's quota, or that would escape it.
    pub(crate) fn check_quota(&self, needs: Resources) -> Result<(), Denied> {
        let (Self { info: UserInfo { name, .. }, quota, .. }, needs) = (self, self.with_default_mem(needs));
        if self.escapes_quota(needs) {
            let refusal = format!(
                "{name}'s quota is {quota}, so each task must say how much memory it needs\n  \
                 hint: give --mem, or have an admin run `kaon token update {name} --default-mem SIZE`"
            );
            return Err(Denied::new(Denial::Forbidden, refusal));
        }
        let refusal = || {
            format!(
                "each task asks for {needs}, and {name}'s quota is {quota}\n  hint: ask for less, or have an admin raise it"
            )
        };
        if quota.slots_left(Resources::NONE, needs) > 0 {
            Ok(())
        } else {
            Err(Denied::new(Denial::Forbidden, refusal()))
        }
    }

    /// Refuses a timeout that the user's limit would cut short.
    pub(crate) fn check_timeout(&self, timeout_us: Option<u64>) -> Result<(), Denied> {
        let Some(asked) = timeout_us.filter(|&us| self.max_time_us > 0 && us > self.max_time_us) else {
            return Ok(());
        };
        let [asked, most] =
            [asked, self.max_time_us].map(|us| humantime::format_duration(Duration::from_micros(us)));
        let name = &self.info.name;
        let refusal = format!(
            "the timeout is {asked}, and {name}'s tasks may run for at most {most}\n  \
             hint: ask for less, or have an admin run `kaon token update {name} --max-time TIME`"
        );
        Err(Denied::new(Denial::Forbidden, refusal))
    }

    pub(crate) fn account(&self) -> Account {
        Account {
            user: self.info.name.clone(),
            unix_user: self.info.unix_user.clone(),
            is_admin: self.is_admin(),
            store_bytes: self.info.quota.iter().find(|limit| limit.name == "mem").map(|limit| limit.count),
            max_time_us: self.max_time_us,
        }
    }
}

/// A snapshot of all users. The first shard makes changes, and every thread has the last stored snapshot.
#[derive(Clone, Default)]
pub struct UserTable {
    by_name: BTreeMap<String, Arc<User>>,
    by_id: FxHashMap<UserId, Arc<User>>,
    by_fingerprint: BTreeMap<String, Arc<User>>,
    /// These two are the master's, or 0.
    default_mem_bytes: u64,
    max_time_us: u64,
    /// What the users' credential keys are derived from. Agents know the fingerprints, and don't know this.
    secret: String,
    anonymous_name: Option<AnonymousName>,
}

impl UserTable {
    pub(crate) fn new(tokens: &Tokens, stored: Vec<User>) -> Self {
        let mut users = Self { secret: tokens.admin.clone(), ..Self::default() };
        for user in stored {
            users.insert(user);
        }
        for (name, role, token) in [(ADMIN, Role::Admin, &tokens.admin), (AGENT, Role::Agent, &tokens.agent)]
        {
            let info = users.named(name).map_or_else(|| UserInfo::new(name, role), |it| it.info.clone());
            if let Some(user) = User::new(info, fingerprint(token)).ok().filter(|_| !token.is_empty()) {
                users.insert(user);
            }
        }
        users
    }

    /// Adds or removes the anonymous user. It keeps the weight and the quota that an admin has given it.
    pub(crate) fn with_anonymous(
        mut self,
        name: Option<AnonymousName>,
        anonymous: Option<&Anonymous>,
    ) -> Self {
        self.anonymous_name = name;
        let Some(AnonymousName { name, .. }) = name else { return self };
        let stored = self.named(name).map(|it| it.info.clone());
        self.remove(name);
        if let Some(Anonymous { token, unix_user }) = anonymous.cloned() {
            let info = UserInfo { unix_user, ..stored.unwrap_or_else(|| UserInfo::new(name, Role::User)) };
            if let Ok(user) = User::new(info, fingerprint(&token)) {
                self.insert(user);
            }
        }
        self
    }

    /// Gives the master's default memory and time limit to the users who have none of their own.
    pub(crate) fn with_policy(self, policy: &UserPolicy) -> Self {
        let mut users = Self {
            default_mem_bytes: policy.default_mem_bytes,
            max_time_us: policy.max_time.map_or(0, |time| time.as_micros().try_into().unwrap_or(u64::MAX)),
            secret: self.secret,
            anonymous_name: self.anonymous_name,
            ..Self::default()
        };
        for user in self.by_name.into_values() {
            users.insert(User::clone(&user));
        }
        users
    }

    /// Only a hash is looked up, so the time that it takes says nothing of any token.
    pub fn bearer_of(&self, token: &str) -> Option<&Arc<User>> {
        self.by_fingerprint.get(&fingerprint(token))
    }

    /// The user and the credential of a task's token, if its signature is right. Its lease may have ended.
    pub(crate) fn task_of(&self, token: &str) -> Option<(&Arc<User>, Credential)> {
        let token = LeaseToken::parse(token)?;
        let user = self.named(&token.credential.user)?;
        token.is_signed_with(&user.credential_key).then_some((user, token.credential))
    }

    /// The user with this name.
    pub fn named(&self, name: &str) -> Option<&Arc<User>> {
        self.by_name.get(name)
    }

    pub(crate) fn get(&self, id: UserId) -> Option<&Arc<User>> {
        self.by_id.get(&id)
    }

    /// The user with this id, if their role lets them run tasks.
    pub fn runner(&self, id: UserId) -> Option<&User> {
        self.get(id).map(Arc::as_ref).filter(|it| Right::Run.is_given_to(it.info.role))
    }

    /// Refuses to start anything for an `owner` who may no longer run tasks.
    pub(crate) fn check_runner(&self, owner: &str, what: impl std::fmt::Display) -> Result<&User, Denied> {
        let refusal = || format!("{what} is {owner}'s, whose token was revoked or runs no tasks");
        self.runner(UserId::of(owner)).ok_or_else(|| Denied::new(Denial::Conflict, refusal()))
    }

    /// The current record of a user who showed their token earlier, unless that token or their role has changed.
    pub fn still_valid(&self, user: &User) -> Option<&Arc<User>> {
        self.get(user.id).filter(|it| (&it.fingerprint, it.info.role) == (&user.fingerprint, user.info.role))
    }

    /// The hashes of the tokens that may read an agent's HTTP endpoints.
    pub(crate) fn readers(&self) -> Vec<String> {
        self.by_fingerprint.keys().filter(|it| self.is_reader(it)).cloned().collect()
    }

    /// What an agent that knows the readers of `earlier` has to be told.
    pub(crate) fn readers_since(&self, earlier: &Self) -> Readers {
        let only_in = |one: &Self, other: &Self| {
            one.by_fingerprint
                .keys()
                .filter(|it| one.is_reader(it) && !other.is_reader(it))
                .cloned()
                .collect()
        };
        Readers { added: only_in(self, earlier), removed: only_in(earlier, self) }
    }

    fn is_reader(&self, fingerprint: &str) -> bool {
        self.by_fingerprint.get(fingerprint).is_some_and(|it| it.info.role != Role::Agent)
    }

    pub(crate) fn list(&self, caller: &User, after: &str) -> UserList {
        let later =
            self.by_name.range::<str, _>((Bound::Excluded(after), Bound::Unbounded)).map(|(_, it)| it);
        let shown = later.filter(|it| caller.is_admin() || it.id == caller.id).take(USERS_PER_LIST);
        let users = Vec::from_iter(shown.map(|it| it.info.clone()));
        UserList { last: users.len() < USERS_PER_LIST, users }
    }

    pub(crate) fn put(
        &mut self,
        PutUser { user: info, fingerprint, is_new }: PutUser,
    ) -> Result<&Arc<User>, Denied> {
        let (name, old) = (info.name.clone(), self.named(&info.name));
        let conflict = |message: String| Err(Denied::new(Denial::Conflict, message));
        let fingerprint = match old {
            None if !is_new => return Err(no_user(&name)),
            None if self.built_in_hint(&name).is_some() => return Err(self.built_in(&name)),
            None if self.by_name.len() >= MAX_USERS => {
                return conflict(format!("there are {MAX_USERS} tokens; revoke some"));
            }
            // A repeat with the same fingerprint means that only the answer was lost.
            Some(old) if is_new && old.fingerprint != fingerprint => {
                return conflict(format!(
                    "a token is named {name} already; update it, or choose another name"
                ));
            }
            Some(old)
                if self.built_in_hint(&name).is_some()
                    && (info.role != old.info.role || !fingerprint.is_empty()) =>
            {
                return Err(self.built_in(&name));
            }
            Some(old) if fingerprint.is_empty() => old.fingerprint.clone(),
            _ => fingerprint,
        };
        let is_anothers = self.by_fingerprint.get(&fingerprint).is_some_and(|it| it.info.name != name);
        if fingerprint.len() != 64 || !fingerprint.bytes().all(|byte| byte.is_ascii_hexdigit()) || is_anothers
        {
            return Err(Denied::new(Denial::Invalid, "give the SHA-256, in hex, of a new token"));
        }
        if is_new {
            info.check_new().map_err(|hint| Denied::new(Denial::Invalid, hint))?;
        }
        self.insert(User::new(info, fingerprint).map_err(|hint| Denied::new(Denial::Invalid, hint))?);
        Ok(&self.by_name[&name])
    }

    pub(crate) fn revoke(&mut self, name: &str) -> Result<(), Denied> {
        if self.built_in_hint(name).is_some() {
            return Err(self.built_in(name));
        }
        self.remove(name).ok_or_else(|| no_user(name))
    }

    fn insert(&mut self, mut user: User) {
        if user.info.default_mem_bytes == 0 && user.quota.limits_mem() {
            user.default_mem_bytes = self.default_mem_bytes;
        }
        if user.info.max_time_us == 0 {
            user.max_time_us = self.max_time_us;
        }
        let identity = format!("{} {} {}", user.fingerprint, user.info.role.word(), user.info.unix_user);
        user.credential_key = lease_token::derive_key(&self.secret, &identity);
        self.remove(&user.info.name);
        let user = Arc::new(user);
        self.by_id.insert(user.id, user.clone());
        self.by_fingerprint.insert(user.fingerprint.clone(), user.clone());
        self.by_name.insert(user.info.name.clone(), user);
    }

    fn remove(&mut self, name: &str) -> Option<()> {
        let user = self.by_name.remove(name)?;
        self.by_id.remove(&user.id);
        self.by_fingerprint.remove(&user.fingerprint).map(drop)
    }

    /// `None` unless the name is one of the master's own.
    fn built_in_hint(&self, name: &str) -> Option<&'static str> {
        match name {
            ADMIN | AGENT => Some("to replace it, stop the master and delete master.toml"),
            _ => self.anonymous_name.filter(|it| it.name == name).map(|it| it.hint),
        }
    }

    fn built_in(&self, name: &str) -> Denied {
        let hint = self.built_in_hint(name).unwrap_or_default();
        let message =
            format!("the token {name} is the master's own, and keeps its role and its secret; {hint}");
        Denied::new(Denial::Conflict, message)
    }
}

fn no_user(name: &str) -> Denied {
    Denied::new(Denial::NotFound, format!("no token is named {name:.200}; `kaon token list` lists them"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tasks_token_is_its_own_users_until_their_account_changes() {
        let mut users = UserTable::new(&Tokens::generate(), Vec::new()).with_policy(&UserPolicy::default());
        let put = |users: &mut UserTable, unix_user: &str| {
            let user = UserInfo { unix_user: unix_user.into(), ..UserInfo::new("ada", Role::User) };
            users.put(PutUser { user, fingerprint: fingerprint("ada"), is_new: true }).unwrap().clone()
        };
        let key = put(&mut users, "ada").credential_key.clone();
        let token = |user: &str| {
            lease_token::sign(Credential { user: user.into(), ..Credential::default() }, &key).unwrap()
        };
        assert!(users.task_of(&token("ada")).is_some() && users.task_of(&token(ADMIN)).is_none());
        assert!(users.bearer_of(&token("ada")).is_none() && users.bearer_of(&key).is_none());
        put(&mut users, "other");
        assert!(users.task_of(&token("ada")).is_none());
    }

    #[test]
    fn a_tokens_time_limit_overrides_the_masters() {
        let policy = UserPolicy { max_time: Some(Duration::from_secs(60)), ..UserPolicy::default() };
        let mut users = UserTable::new(&Tokens::generate(), Vec::new()).with_policy(&policy);
        for (own, most) in [(0, 60_000_000), (5, 5), (90_000_000, 90_000_000), (0, 60_000_000)] {
            let user = UserInfo { max_time_us: own, ..UserInfo::new("ada", Role::User) };
            let ada = users.put(PutUser { user, fingerprint: fingerprint("ada"), is_new: true }).unwrap();
            assert_eq!(
                [None, Some(1), Some(u64::MAX)].map(|it| ada.account().limit_timeout(it)),
                [most, 1, most].map(Some)
            );
            assert_eq!(
                [None, Some(most), Some(most + 1)].map(|it| ada.check_timeout(it).is_ok()),
                [true, true, false]
            );
        }
    }

    #[test]
    fn agents_are_told_only_of_the_tokens_that_changed() {
        let mut users = UserTable::new(&Tokens::generate(), Vec::new());
        let mut put = |name: &str, role, token: &str, is_new| {
            let earlier = users.clone();
            users
                .put(PutUser { user: UserInfo::new(name, role), fingerprint: fingerprint(token), is_new })
                .unwrap();
            let Readers { added, removed } = users.readers_since(&earlier);
            (added, removed)
        };
        let only = |token| vec![fingerprint(token)];
        assert_eq!(put("ada", Role::User, "first", true), (only("first"), vec![]));
        assert_eq!(put("ada", Role::User, "renewed", false), (only("renewed"), only("first")));
        assert_eq!(put("ada", Role::Viewer, "renewed", false), (vec![], vec![]));
        assert_eq!(put("ada", Role::Agent, "renewed", false), (vec![], only("renewed")));
        assert_eq!(put("rack", Role::Agent, "other", true), (vec![], vec![]));
    }
}
