//! Serves the requests that list, make and revoke users.
//!
//! A change is stored first. The allocator then passes a copy of the [table](crate::auth) to every shard, and each shard
//! closes the connections that the new table no longer allows.

use std::sync::Arc;

use kaon_schema::message::{Denied, UserList, UserRequest};

use crate::allocator::AllocatorMail;
use crate::auth::{User, UserId, UserTable};
use crate::effects::Effect;
use crate::journal::{HeldAnswer, Journal};
use crate::pending::Served;
use crate::store::rows::{RowKind, StoredUser};

pub(crate) struct UserRegistry {
    /// The users with all changes so far, including those that are not stored yet.
    pub current: Arc<UserTable>,
}

impl UserRegistry {
    /// Also returns the name of the changed user if they may no longer run tasks. Their work must then be stopped.
    pub fn serve(
        &mut self,
        caller: &User,
        request: UserRequest,
        journal: &mut Journal,
    ) -> Result<(Served, Option<String>), Denied> {
        let mut users;
        let name = match request {
            UserRequest::AskUsers(ask) => {
                return Ok((Served::now(self.current.list(caller, &ask.after)), None));
            }
            UserRequest::AskCaller(_) => {
                // With the limit that applies, which may be the master's.
                let mut user = caller.info.clone();
                user.max_time_us = caller.account().max_time_us;
                return Ok((Served::now(UserList { users: vec![user], last: true }), None));
            }
            UserRequest::RevokeUser(revoke) => {
                journal.check_writable()?;
                users = UserTable::clone(&self.current);
                users.revoke(&revoke.name)?;
                journal.write_row(RowKind::User.delete(&[UserId::of(&revoke.name).0]));
                revoke.name
            }
            UserRequest::PutUser(put) => {
                journal.check_writable()?;
                users = UserTable::clone(&self.current);
                let user = users.put(put)?;
                journal.write_row(RowKind::User.put(&[user.id.0], &StoredUser::new(user)));
                user.info.name.clone()
            }
        };
        let barred = users.runner(UserId::of(&name)).is_none().then_some(name);
        self.current = Arc::new(users);
        journal.hold(Effect::Allocator(AllocatorMail::Users(self.current.clone())));
        Ok((Served::WhenStored(HeldAnswer::DoneOnAllShards), barred))
    }
}
