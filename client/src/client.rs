//! Finding a cluster, and the connection to it.

use std::path::PathBuf;
use std::time::Instant;

use kaon_runtime::{Access, GREETING_TIMEOUT, Link};
use kaon_schema::Message;
use kaon_schema::message::{AgentInfo, ListAgents};

use crate::embedded::Embedded;
use crate::{Error, Job, Run};

/// Which cluster to use. By default, the one that `KAON_ACCESS` names, else the one in the default state
/// directory, else an embedded one.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// The access file.
    pub access: Option<PathBuf>,
    /// Use an embedded cluster, whatever is configured.
    pub local: bool,
    /// The cpus of an embedded cluster. By default, all that this process may use.
    pub local_cpus: Option<u32>,
    /// The `kaon` program, for an embedded cluster. By default, the one on the `PATH`.
    pub program: Option<PathBuf>,
}

impl Options {
    /// The access file that they lead to. With none, the cluster is embedded.
    pub fn access_file(&self) -> Option<PathBuf> {
        (!self.local).then(|| self.access.clone().or_else(|| Access::locate(&[Access::ADMIN_FILE]))).flatten()
    }
}

/// A connection to a cluster. Dropping it cancels its job, and ends an embedded cluster.
pub struct Client {
    link: Link,
    embedded: Option<Embedded>,
}

impl Client {
    /// Connects. A configured cluster that doesn't answer is an error, never a reason to run locally.
    pub fn connect(options: &Options) -> Result<Self, Error> {
        if let Some(access) = options.access_file() {
            let any_shard = u32::from_le_bytes(kaon_runtime::tls::random());
            let dialed = Access::load(&access)?.dial(any_shard);
            let link = dialed.map_err(|cause| Error::Unreachable { access, cause: Box::new(cause) })?;
            return Ok(Self { link, embedded: None });
        }
        if std::env::var_os("KAON_NO_LOCAL").is_some_and(|value| !value.is_empty() && value != "0") {
            return Err(if options.local { Error::LocalForbidden } else { Error::NoCluster });
        }
        let program = options.program.clone().unwrap_or_else(|| "kaon".into());
        let (link, embedded) = Embedded::start(&program, options.local_cpus)
            .map_err(|cause| Error::Embedded { program, cause })?;
        Ok(Self { link, embedded: Some(embedded) })
    }

    /// Whether the cluster is private to this client, so that no other agent will ever join it.
    pub fn is_embedded(&self) -> bool {
        self.embedded.is_some()
    }

    /// The cluster's agents, by name.
    pub fn agents(&mut self) -> Result<Vec<AgentInfo>, Error> {
        self.link.send(ListAgents {});
        let mut agents = Vec::new();
        loop {
            // Anything else is about a run that was dropped.
            if let Message::Agents(slice) = self.link.receive(Some(Instant::now() + GREETING_TIMEOUT))? {
                agents.extend(slice.agents);
                if slice.last {
                    return Ok(agents);
                }
            }
        }
    }

    /// Starts a job that lives as long as the result does.
    pub fn run(&mut self, job: Job) -> Result<Run<'_>, Error> {
        Run::start(&mut self.link, job)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // Closing would not do: a process that this one has forked may hold the socket too.
        let _ = rustix::net::shutdown(&self.link, rustix::net::Shutdown::Both);
    }
}
