//! The rows of users.

use kaon_schema::Amount;
use kaon_schema::message::{Role, UserInfo};
use serde::{Deserialize, Serialize};

use super::may_be_absent;
use crate::auth::{ADMIN, User};

/// The name of the user that something belongs to. In format 1 there was only the admin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct OwnerName(pub String);

impl Default for OwnerName {
    fn default() -> Self {
        Self(ADMIN.into())
    }
}

/// A user, with the SHA-256 of their token.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredUser {
    name: String,
    fingerprint: String,
    role: u8,
    unix_user: String,
    weight: u32,
    quota: Vec<(String, u64)>,
    #[serde(deserialize_with = "may_be_absent")]
    default_mem_bytes: u64,
    #[serde(deserialize_with = "may_be_absent")]
    max_time_us: u64,
}

impl StoredUser {
    pub fn new(user: &User) -> Self {
        let UserInfo { name, role, unix_user, weight, quota, default_mem_bytes, max_time_us } =
            user.info.clone();
        let quota = quota.into_iter().map(|it| (it.name, it.count)).collect();
        Self {
            name,
            fingerprint: user.fingerprint.clone(),
            role: role as u8,
            unix_user,
            weight,
            quota,
            default_mem_bytes,
            max_time_us,
        }
    }

    /// `None` if the row is damaged.
    pub fn into_user(self) -> Option<User> {
        let Self { name, fingerprint, role, unix_user, weight, quota, default_mem_bytes, max_time_us } = self;
        let quota = quota.into_iter().map(|(name, count)| Amount { name, count }).collect();
        User::new(
            UserInfo {
                name,
                role: *Role::ALL.get(usize::from(role))?,
                unix_user,
                weight,
                quota,
                default_mem_bytes,
                max_time_us,
            },
            fingerprint,
        )
        .ok()
    }
}
