//! Finding a cluster, and the connection to it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use kaon_runtime::{Access, GREETING_TIMEOUT, LeaderDiscovery, Link, LinkError};
use kaon_schema::Message;
use kaon_schema::message::{AgentInfo, Endpoint, ListAgents, Submit};

use crate::detached::Jobs;
use crate::embedded::{Embedded, Keys};
use crate::images::bundle::Bundle;
use crate::{Error, Job, Line, Pool, Run};

/// How long a first connection waits for masters that stand by to elect a leader.
const ELECTION_TIME: Duration = Duration::from_secs(15);
const ELECTION_PAUSE: Duration = Duration::from_millis(100);
/// How long it waits for a master that has no room for another connection.
const BUSY_TIME: Duration = Duration::from_secs(60);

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
pub(crate) struct Door {
    pub endpoint: Endpoint,
    pub token: String,
    /// Absent where the master is in this process or its child, and so never comes back.
    access: Option<PathBuf>,
    leader_discovery: LeaderDiscovery,
}

impl Door {
    pub fn at(endpoint: Endpoint, token: String) -> Self {
        Self { endpoint, token, access: None, leader_discovery: LeaderDiscovery::default() }
    }

    pub fn of_file(path: PathBuf) -> Result<Self, Error> {
        let access = Access::load(&path)?;
        Ok(Self { access: Some(path), ..Self::at(access.endpoint(), access.token) })
    }

    /// A master that restarts on another port rewrites the file.
    pub fn renewed(&self) -> Self {
        let renewed = self.access.clone().and_then(|path| Self::of_file(path).ok());
        renewed.map_or_else(
            || self.clone(),
            |door| Self { leader_discovery: self.leader_discovery.clone(), ..door },
        )
    }

    pub fn dial(&self, shard: u32) -> Result<Link, Error> {
        self.leader_discovery.dial(&self.endpoint, shard, &self.token).map_err(|cause| match &self.access {
            Some(access) => Error::Unreachable { access: access.clone(), cause: Box::new(cause) },
            None => cause.cause.into(),
        })
    }

    /// The same for a first connection, which waits out an election or a crowd, but not a cluster that is down.
    pub fn enter(&self, shard: u32) -> Result<Link, Error> {
        let start = Instant::now();
        loop {
            match self.dial(shard) {
                Err(Error::Unreachable { cause, .. })
                    if cause.is_election() && start.elapsed() < ELECTION_TIME =>
                {
                    std::thread::sleep(ELECTION_PAUSE)
                }
                Err(error) if is_busy(&error) && self.access.is_some() && start.elapsed() < BUSY_TIME => {
                    std::thread::sleep(busy_pause())
                }
                other => return other,
            }
        }
    }

    /// The content of an access file for another token.
    pub fn access_for(&self, token: String) -> Access {
        let Endpoint { certificate, socket, uid, .. } = self.endpoint.clone();
        let local_uid = (!socket.is_empty() && self.leader_discovery.epoch() == 0).then_some(uid);
        Access { masters: self.leader_discovery.addresses(&self.endpoint), token, local_uid, certificate }
    }

    /// Whether the master may come back after this, and be as it was. An embedded one doesn't.
    pub fn is_worth_redialing(&self, error: &Error) -> bool {
        let is_refusal = match error {
            Error::Unreachable { cause, .. } => cause.is_refusal(),
            other => matches!(
                other,
                Error::Link(LinkError::Refused(_) | LinkError::Frame(_) | LinkError::Unexpected(_))
            ),
        };
        self.access.is_some() && !is_refusal
    }

    /// Whether the cluster is private to this process, and on its host.
    pub fn is_embedded(&self) -> bool {
        self.access.is_none()
    }

    /// Whether its access file asks for TLS even on the master's own host.
    pub fn stays_remote(&self) -> bool {
        self.endpoint.socket.is_empty()
    }

    fn open(self) -> Result<Client, Error> {
        let link = self.enter(u32::from_le_bytes(kaon_runtime::tls::random()))?;
        Ok(Client { link, door: self, bundle: None, _embedded: None, process: std::process::id() })
    }
}

/// A connection to a cluster. Dropping it cancels its job, and ends an embedded cluster.
pub struct Client {
    pub(crate) link: Link,
    pub(crate) door: Door,
    /// The files of its job, and the line that keeps them at the master.
    bundle: Option<(Bundle, Line)>,
    /// Only the client that started it has it.
    _embedded: Option<Embedded>,
    /// A forked child's copy must not end the connection.
    process: u32,
}

impl Client {
    /// Connects. A configured cluster that doesn't answer is an error, never a reason to run locally.
    pub fn connect(options: &Options) -> Result<Self, Error> {
        if let Some(path) = options.access_file() {
            return Door::of_file(path)?.open();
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
            door: Door::at(endpoint, keys.token),
            bundle: None,
            _embedded: Some(embedded),
            process: std::process::id(),
        })
    }

    /// A further connection to the same cluster, for a job beside this one's. An embedded cluster still ends with
    /// the client that started it.
    pub fn another(&self) -> Result<Self, Error> {
        self.door.clone().open()
    }

    /// The cluster's detached jobs, on a connection of their own. An embedded cluster keeps them in memory.
    pub fn jobs(&self) -> Result<Jobs, Error> {
        self.line().map(Jobs::from)
    }

    /// A further connection, to make `Jobs`, `Services` or `Images` from.
    pub fn line(&self) -> Result<Line, Error> {
        Line::open(self.door.clone())
    }

    /// Whether the cluster is private to this client, so that no other agent will ever join it.
    pub fn is_embedded(&self) -> bool {
        self.door.is_embedded()
    }

    /// The cluster's agents, by name.
    pub fn agents(&mut self) -> Result<Vec<AgentInfo>, Error> {
        list_agents(&mut self.link)
    }

    /// Starts a job that lives as long as the result does.
    pub fn run(&mut self, mut job: Job) -> Result<Run<'_>, Error> {
        job.check_outputs()?;
        self.send_files(&job)?;
        Run::start(self, job)
    }

    /// Makes a pool whose executors run the job's command. The job's needs and `max_running` are those of the
    /// executors, and its timeout and retries those of each call.
    pub fn into_pool(mut self, job: &Job) -> Result<Pool, Error> {
        self.send_files(job)?;
        Pool::start(self, job)
    }

    /// Its job, with the files that were sent for it.
    pub(crate) fn with_files(&self, mut submit: Submit) -> Submit {
        self.bundle.iter().for_each(|(bundle, _)| bundle.enclose_in(&mut submit.template));
        submit
    }

    fn send_files(&mut self, job: &Job) -> Result<(), Error> {
        self.bundle = None;
        if !job.send.is_empty() {
            job.check()?;
            let mut line = self.line()?;
            self.bundle = Bundle::send(&job.send, &mut line)?.map(|bundle| (bundle, line));
        }
        Ok(())
    }
}

/// Whether the master has no room for a connection now.
pub(crate) fn is_busy(error: &Error) -> bool {
    match error {
        Error::Unreachable { cause, .. } => matches!(cause.cause, LinkError::Busy),
        other => matches!(other, Error::Link(LinkError::Busy)),
    }
}

/// How long to stay away then. Those that were turned away together don't come back together.
pub(crate) fn busy_pause() -> Duration {
    let [jitter] = kaon_runtime::tls::random();
    Duration::from_millis(250 + 4 * u64::from(jitter))
}

pub(crate) fn list_agents(link: &mut Link) -> Result<Vec<AgentInfo>, Error> {
    link.send(ListAgents {});
    let mut agents = Vec::new();
    loop {
        // Anything else is about a run that was dropped.
        if let Message::Agents(slice) = link.receive(Some(Instant::now() + GREETING_TIMEOUT))? {
            agents.extend(slice.agents);
            if slice.last {
                return Ok(agents);
            }
        }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            self.link.hang_up();
        }
    }
}
