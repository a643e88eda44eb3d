//! Finding a cluster, and the connection to it.

use std::path::PathBuf;
use std::time::Instant;

use kaon_runtime::{Access, GREETING_TIMEOUT, Link};
use kaon_schema::Message;
use kaon_schema::message::{AgentInfo, Endpoint, ListAgents};

use crate::embedded::{Embedded, Keys};
use crate::{Error, Job, Pool, Run};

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

/// How a client got in.
#[derive(Clone)]
struct Door {
    endpoint: Endpoint,
    token: String,
    /// Absent for an embedded cluster.
    access: Option<PathBuf>,
}

impl Door {
    fn open(self) -> Result<Client, Error> {
        let any_shard = u32::from_le_bytes(kaon_runtime::tls::random());
        match (kaon_runtime::dial(&self.endpoint, any_shard, &self.token), &self.access) {
            (Ok(link), _) => Ok(Client { link, door: self, _embedded: None, process: std::process::id() }),
            (Err(cause), Some(access)) => {
                Err(Error::Unreachable { access: access.clone(), cause: Box::new(cause) })
            }
            (Err(error), None) => Err(error.cause.into()),
        }
    }
}

/// A connection to a cluster. Dropping it cancels its job, and ends an embedded cluster.
pub struct Client {
    pub(crate) link: Link,
    door: Door,
    /// Only the client that started it has it.
    _embedded: Option<Embedded>,
    /// A forked child's copy must not end the connection.
    process: u32,
}

impl Client {
    /// Connects. A configured cluster that doesn't answer is an error, never a reason to run locally.
    pub fn connect(options: &Options) -> Result<Self, Error> {
        if let Some(path) = options.access_file() {
            let access = Access::load(&path)?;
            return Door { endpoint: access.endpoint(), token: access.token, access: Some(path) }.open();
        }
        if std::env::var_os("KAON_NO_LOCAL").is_some_and(|value| !value.is_empty() && value != "0") {
            return Err(if options.local { Error::LocalForbidden } else { Error::NoCluster });
        }
        let program = options.program.clone().unwrap_or_else(|| "kaon".into());
        let endpoint = kaon_runtime::new_local_endpoint();
        let keys = Keys { socket: endpoint.socket.clone(), token: kaon_runtime::tls::new_token() };
        let (link, embedded) = Embedded::start(&program, options.local_cpus, &keys)
            .map_err(|cause| Error::Embedded { program, cause })?;
        Ok(Self {
            link,
            door: Door { endpoint, token: keys.token, access: None },
            _embedded: Some(embedded),
            process: std::process::id(),
        })
    }

    /// A further connection to the same cluster, for a job beside this one's. An embedded cluster still ends with
    /// the client that started it.
    pub fn another(&self) -> Result<Self, Error> {
        self.door.clone().open()
    }

    /// Whether its access file asks for TLS even on the master's own host.
    pub(crate) fn stays_remote(&self) -> bool {
        self.door.endpoint.socket.is_empty()
    }

    /// Whether the cluster is private to this client, so that no other agent will ever join it.
    pub fn is_embedded(&self) -> bool {
        self.door.access.is_none()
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
        Run::start(self, job)
    }

    /// Makes a pool whose executors run the job's command. The job's needs and `max_running` are those of the
    /// executors, and its timeout and retries those of each call.
    pub fn into_pool(self, job: &Job) -> Result<Pool, Error> {
        Pool::start(self, job)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.link.hang_up();
        }
    }
}
