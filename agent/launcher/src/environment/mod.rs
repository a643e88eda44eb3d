//! What a job's tasks start with: an image, an account and a scratch folder. The agent prepares each when asked, and
//! the launcher keeps the answer for a moment, for the next lease.

pub(crate) mod conventions;
pub(crate) mod images;
pub(crate) mod mount_template;
pub(crate) mod workdirs;

/// The ids that a process runs with.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct ProcessIdentity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}
