//! What becomes of this process's stdin. Only the single task of a `kaon run` gets it.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use kaon_client::{Job, Tasks};
use rustix::fs::{FileType, OFlags};

use crate::output::sink;

/// For a job whose tasks get no stdin: warns if a file was redirected to it. A file that is partly read belongs to a
/// shell's loop. A job that has inputs may be reading those from it.
pub fn warn_if_dropped(job: &Job) {
    let stdin = io::stdin();
    let has_data = rustix::fs::fstat(&stdin)
        .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_size > 0);
    let has_tasks_without_inputs = matches!(job.tasks, Tasks::Ranges(_)) && job.tasks.total() != Some(0);
    if has_data && rustix::fs::tell(&stdin) == Ok(0) && has_tasks_without_inputs {
        sink::warn(
            "the file on stdin is not read: only the single task of a `kaon run` gets stdin\n  hint: for a task on each line, add --lines -; to give tasks the file, use --send",
        );
    }
}

/// Returns `None` for a terminal, for /dev/null, and for a descriptor that is write-only, as under `nohup`.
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
