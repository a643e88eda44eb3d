//! A master's listening sockets, and who gets their connections.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};

use kaon_runtime::http::{HttpListener, HttpRoutes};
use kaon_runtime::{Acceptor, Access, Link, NewConnection, StartError, advertised, raise_descriptor_limit};
use kaon_schema::STORE_SHARD;

use crate::daemon::state_dir::Secrets;
use crate::shard::Letter;
use crate::{Anonymous, Config, Entrance, MesosConfig, MesosSettings, ServeError};

/// Where a master is found.
pub(crate) struct Whereabouts {
    pub listen: SocketAddr,
    pub http: SocketAddr,
    pub mesos: Option<MesosSettings>,
    /// For its own addresses alone, with the agents' token.
    pub access: Access,
}

/// Which of a master's ports a connection came to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PortKind {
    /// For agents and clients.
    Cluster,
    Http,
    Gateway,
}

type StandbyHandler = dyn Fn(NewConnection, PortKind) + Send;

/// They are bound, and accept nothing yet.
pub(crate) struct Ports {
    acceptor: Acceptor,
    http: HttpListener,
    mesos: Option<HttpListener>,
}

/// Connections go to the standby, if there is one, until there is a master that serves.
#[derive(Clone, Default)]
pub(crate) struct Switch {
    master: Arc<Mutex<Option<Entrance>>>,
    standby: Option<Arc<Mutex<StandbyHandler>>>,
    /// The same, once this clone has seen it.
    known: Option<Entrance>,
}

impl Ports {
    pub fn bind(config: &Config, secrets: &Secrets) -> Result<(Self, Whereabouts), ServeError> {
        let tls = secrets.tls.server().map_err(|error| {
            let cure = format!("restore {} from a backup", crate::daemon::state_dir::FILE);
            ServeError::Unfit(format!("the cluster's certificate is damaged: {error}"), cure)
        })?;
        raise_descriptor_limit();
        let cant_listen = |flag, address: &str| {
            let address = address.to_owned();
            move |cause| ServeError::Listen { flag, address, cause }
        };
        let bind_http = |flag, address: &str| {
            let listener = HttpListener::bind(address, (!config.http_insecure).then(|| tls.clone()));
            listener.and_then(|it| Ok((it.address()?, it))).map_err(cant_listen(flag, address))
        };
        let bind = || -> io::Result<_> {
            let tcp = TcpListener::bind(&config.listen)?;
            let listen = tcp.local_addr()?;
            let access = Access {
                masters: advertised(listen, config.advertise.as_deref()),
                token: secrets.tokens.agent.clone(),
                local_uid: Some(rustix::process::geteuid().as_raw()),
                certificate: secrets.tls.certificate.clone(),
            };
            Ok((Acceptor::new(Some((tcp, tls.clone())), &access.endpoint().socket)?, listen, access))
        };
        let (acceptor, listen, access) = bind().map_err(cant_listen("--listen", &config.listen))?;
        let (http_address, http) = bind_http("--http", &config.http)?;
        let bind_mesos = |MesosConfig { listen, anonymous_as, pages }: &MesosConfig| {
            let (bound, listener) = bind_http("--mesos", listen)?;
            tracing::info!(mesos = %bound, "listens for Mesos frameworks and Marathon's clients");
            let token = kaon_runtime::tls::new_token();
            let settings = MesosSettings {
                address: advertised(bound, None)[0].parse().unwrap_or(bound),
                pages: pages(&access.endpoint()),
                anonymous: anonymous_as.clone().map(|unix_user| Anonymous { token, unix_user }),
            };
            Ok::<_, ServeError>((listener, settings))
        };
        let (mesos, settings) = config.mesos.as_ref().map(bind_mesos).transpose()?.unzip();
        Ok((
            Self { acceptor, http, mesos },
            Whereabouts { listen, http: http_address, mesos: settings, access },
        ))
    }

    /// Accepts for the rest of the process's life.
    pub fn open(self, switch: &Switch) -> Result<(), StartError> {
        if let Some(mesos) = self.mesos {
            let mut switch = switch.clone();
            mesos.spawn_links(move |link| switch.connect(STORE_SHARD, link, PortKind::Gateway))?;
        }
        let mut for_http = switch.clone();
        self.http.spawn(move |connection| match for_http.master() {
            Some(master) => master.tell(STORE_SHARD, Letter::Http(connection).into()),
            None => connection
                .into_link()
                .into_iter()
                .for_each(|link| for_http.connect_standby(link, PortKind::Http)),
        })?;
        let mut switch = switch.clone();
        Ok(self
            .acceptor
            .spawn(move |preamble, link| switch.connect(preamble.shard, link, PortKind::Cluster))?)
    }
}

impl Switch {
    /// `standby` takes the connections that come before this master leads.
    pub fn with_fallback(standby: impl Fn(NewConnection, PortKind) + Send + 'static) -> Self {
        Self { standby: Some(Arc::new(Mutex::new(standby))), ..Self::default() }
    }

    /// From now on, and for good.
    pub fn turn_to(&self, master: Entrance, config: &Config) {
        let site = HttpRoutes::default();
        site.set_handler(config.handler.clone());
        master.tell(STORE_SHARD, Letter::HttpRoutes(site).into());
        *self.master.lock().unwrap_or_else(PoisonError::into_inner) = Some(master);
    }

    fn master(&mut self) -> Option<&mut Entrance> {
        if self.known.is_none() {
            self.known = self.master.lock().unwrap_or_else(PoisonError::into_inner).clone();
        }
        self.known.as_mut()
    }

    fn connect(&mut self, shard: u32, link: Link, port: PortKind) {
        match self.master() {
            Some(master) => master.accept(shard, link),
            None => self.connect_standby(link, port),
        }
    }

    fn connect_standby(&self, link: Link, port: PortKind) {
        if let Some(standby) = &self.standby {
            standby.lock().unwrap_or_else(PoisonError::into_inner)(NewConnection::new(link), port);
        }
    }
}
