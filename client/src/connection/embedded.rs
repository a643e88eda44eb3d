//! An embedded cluster: the real master and agent, in a child process that stores nothing and opens no port.
//! Its stdin is the first client's connection, and it ends when that does.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use kaon_runtime::{Link, LinkError};

/// The argument that makes `kaon` an embedded cluster. A number of cpus may follow it.
pub const SUBCOMMAND: &str = "internal-cluster";
/// Unlike its arguments, a process's variables are hidden from other accounts.
const KEYS_VARIABLE: &str = "KAON_EMBEDDED";

/// How further clients reach an embedded master.
#[allow(missing_docs)]
pub struct Keys {
    pub socket: String,
    pub token: String,
}

impl Keys {
    /// Those that this process was started with.
    pub fn inherited() -> Option<Self> {
        let keys = std::env::var(KEYS_VARIABLE).ok()?;
        keys.split_once(' ').map(|(socket, token)| Self { socket: socket.into(), token: token.into() })
    }
}

/// Dropping it waits for the child, which ends once its link has been dropped and its tasks are gone.
pub(crate) struct EmbeddedCluster(Child);

impl EmbeddedCluster {
    pub fn start(
        program: &Path,
        cpus: Option<u32>,
        Keys { socket, token }: &Keys,
    ) -> Result<(Link, Self), LinkError> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new(program);
        command.arg0("kaon").arg(SUBCOMMAND).args(cpus.map(|cpus| cpus.to_string()));
        command.env(KEYS_VARIABLE, format!("{socket} {token}"));
        // In a group of its own, it is spared the Ctrl-C that is meant for the client.
        command.process_group(0).stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        let embedded = Self(command.spawn()?);
        // The command holds the child's end open, which would hide the child's death.
        drop(command);
        Ok((Link::local(ours, "the embedded cluster").greet(token)?, embedded))
    }
}

impl Drop for EmbeddedCluster {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
