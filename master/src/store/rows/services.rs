//! The rows of a service.

use serde::{Deserialize, Serialize};

use super::{OwnerName, may_be_absent};

/// One of a service's rows.
#[derive(Serialize, Deserialize)]
pub(crate) enum ServiceRow {
    #[serde(rename = "Course")]
    Desired(DesiredService),
    /// An `ApplyService` frame of the protocol.
    Version(Vec<u8>),
}

/// What a service is meant to be. With this row, it exists.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DesiredService {
    pub instances: u32,
    pub is_stopped: bool,
    /// The newest version, and the last that ran well. Only these two are stored.
    pub target: u32,
    pub stable: Option<u32>,
    /// Why the update from the one to the other was given up.
    pub halt: Option<String>,
    #[serde(deserialize_with = "may_be_absent")]
    pub owner: OwnerName,
}
