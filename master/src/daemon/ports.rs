//! A master's listening sockets, and the router that hands their connections to the master or to the standby.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex, PoisonError};

use kaon_runtime::http::{HttpListener, HttpRoutes};
use kaon_runtime::{Acceptor, Access, Link, NewConnection, StartError, advertised, raise_descriptor_limit};
use kaon_schema::STORE_SHARD;

use super::serve::{MasterConfig, ServeError};
use super::threads::MasterHandle;
use crate::auth::Anonymous;
use crate::daemon::state_dir::Secrets;
use crate::holders::gateway::{GatewayConfig, GatewaySettings};
use crate::mailbox::ShardEvent;

/// The addresses that a master has bound.
pub(crate) struct ListenAddresses {
    pub listen: SocketAddr,
    pub http: SocketAddr,
    pub gateway: Option<GatewaySettings>,
    /// An access file's content with only this master's addresses, and the agents' token.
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

/// The master's sockets. They are bound, and accept nothing yet.
pub(crate) struct MasterPorts {
    acceptor: Acceptor,
    http: HttpListener,
    gateway: Option<HttpListener>,
}

/// Connections go to the standby, if there is one, until there is a master that serves.
#[derive(Clone, Default)]
pub(crate) struct ConnectionRouter {
    master: Arc<Mutex<Option<MasterHandle>>>,
    standby: Option<Arc<Mutex<StandbyHandler>>>,
    /// This clone's copy of `master`, which saves taking the lock.
    known: Option<MasterHandle>,
}

impl MasterPorts {
    pub fn bind(config: &MasterConfig, secrets: &Secrets) -> Result<(Self, ListenAddresses), ServeError> {
        let tls = secrets.tls.server().map_err(|error| {
            let hint = format!("restore {} from a backup", crate::daemon::state_dir::FILE);
            ServeError::Unfit(format!("the cluster's certificate is damaged: {error}"), hint)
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
        let bind_gateway = |GatewayConfig { listen, anonymous_as, factory }: &GatewayConfig| {
            let (bound, listener) = bind_http(factory.flag(), listen)?;
            factory.on_listening(bound);
            let token = kaon_runtime::tls::new_token();
            let settings = GatewaySettings {
                address: advertised(bound, None)[0].parse().unwrap_or(bound),
                endpoint: access.endpoint(),
                factory: factory.clone(),
                anonymous: anonymous_as.clone().map(|unix_user| Anonymous { token, unix_user }),
            };
            Ok::<_, ServeError>((listener, settings))
        };
        let (gateway, settings) = config.gateway.as_ref().map(bind_gateway).transpose()?.unzip();
        Ok((
            Self { acceptor, http, gateway },
            ListenAddresses { listen, http: http_address, gateway: settings, access },
        ))
    }

    /// Accepts for the rest of the process's life.
    pub fn open(self, switch: &ConnectionRouter) -> Result<(), StartError> {
        if let Some(gateway) = self.gateway {
            let mut switch = switch.clone();
            gateway.spawn_links(move |link| switch.connect(STORE_SHARD, link, PortKind::Gateway))?;
        }
        let mut for_http = switch.clone();
        self.http.spawn(move |connection| match for_http.master() {
            Some(master) => master.tell(STORE_SHARD, ShardEvent::Http(connection).into()),
            None => {
                if let Ok(link) = connection.into_link() {
                    for_http.connect_standby(link, PortKind::Http);
                }
            }
        })?;
        let mut switch = switch.clone();
        Ok(self
            .acceptor
            .spawn(move |preamble, link| switch.connect(preamble.shard, link, PortKind::Cluster))?)
    }
}

impl ConnectionRouter {
    /// `standby` takes the connections that come before this master leads.
    pub fn with_fallback(standby: impl Fn(NewConnection, PortKind) + Send + 'static) -> Self {
        Self { standby: Some(Arc::new(Mutex::new(standby))), ..Self::default() }
    }

    /// Sends all later connections to this master.
    pub fn turn_to(&self, master: MasterHandle, config: &MasterConfig) {
        let routes = HttpRoutes::default();
        routes.set_handler(config.handler.clone());
        master.tell(STORE_SHARD, ShardEvent::HttpRoutes(routes).into());
        *self.master.lock().unwrap_or_else(PoisonError::into_inner) = Some(master);
    }

    fn master(&mut self) -> Option<&mut MasterHandle> {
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
