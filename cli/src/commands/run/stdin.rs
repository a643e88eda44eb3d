//! Whether this process has a stdin to pass on to its task.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{FileType, OFlags};

/// There is none at a terminal, or where there is nothing to read, as under `nohup`.
pub fn for_task() -> io::Result<Option<OwnedFd>> {
    let stdin = io::stdin();
    let found = rustix::fs::fstat(&stdin)?;
    let is_null = FileType::from_raw_mode(found.st_mode) == FileType::CharacterDevice
        && found.st_rdev == rustix::fs::makedev(1, 3);
    if is_null || stdin.is_terminal() || rustix::fs::fcntl_getfl(&stdin)? & OFlags::ACCMODE == OFlags::WRONLY
    {
        return Ok(None);
    }
    stdin.as_fd().try_clone_to_owned().map(Some)
}
