//! An embedded cluster: the real master and agent, in a child process that listens nowhere and stores nothing.
//! Its stdin is the client's connection, and it ends when that does.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use kaon_runtime::{Link, LinkError};

/// The argument that makes `kaon` an embedded cluster. A number of cpus may follow it.
pub const SUBCOMMAND: &str = "internal-cluster";
/// Nobody else can connect, so this is no secret.
pub const TOKEN: &str = "embedded";

/// Dropping it waits for the child, which ends once its link has been dropped and its tasks are gone.
pub(crate) struct Embedded(Child);

impl Embedded {
    pub fn start(program: &Path, cpus: Option<u32>) -> Result<(Link, Self), LinkError> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(program);
        command.arg0("kaon").arg(SUBCOMMAND).args(cpus.map(|cpus| cpus.to_string()));
        // In a group of its own, it is spared the Ctrl-C that is meant for the client.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let embedded = Self(command.spawn()?);
        // The command holds the child's end open, which would hide the child's death.
        drop(command);
        Ok((Link::local(ours, "the embedded cluster").greet(TOKEN)?, embedded))
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
