//! Makes every HTTP client that kaon uses. A client blocks, so no shard may call one.

use std::io::{Read, Write};
use std::sync::Arc;

use rustls::{ClientConnection, StreamOwned};
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, TcpConnector, Transport,
    TransportAdapter,
};
use ureq::{Agent, Error};

use crate::net::tls;

/// A client's settings, such as its timeouts.
pub type ClientConfig = ureq::config::ConfigBuilder<ureq::typestate::AgentScope>;

/// Which servers a client trusts. Certificates and keys are in PEM.
#[derive(Clone, Copy)]
pub enum Trust<'a> {
    /// None: the client is for plain HTTP, and reads no certificates.
    PlainHttp,
    /// Only the holder of the cluster's certificate, under any name. The client always uses TLS, and never a proxy.
    Cluster(&'a str),
    /// Those that the system's roots have signed.
    SystemRoots,
    /// Those of a private installation, which may ask for the client's certificate.
    Private {
        /// Who signs the servers' certificates. Without it, the system's roots do.
        authority: Option<&'a str>,
        /// The client's certificate chain and key.
        identity: Option<(&'a str, &'a str)>,
    },
}

/// Makes a client. Unless `configure` says otherwise, it follows no redirect, returns any status as a response, has
/// no timeout, and uses the environment's proxy.
pub fn client(trust: Trust<'_>, configure: impl FnOnce(ClientConfig) -> ClientConfig) -> Agent {
    let config = configure(
        Agent::config_builder()
            .user_agent(concat!("kaon/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0),
    );
    let (roots, identity) = match trust {
        Trust::Cluster(certificate) => {
            let connector = TcpConnector::default().chain(PinnedConnector(certificate.to_owned()));
            return Agent::with_parts(config.proxy(None).build(), connector, DefaultResolver::default());
        }
        Trust::PlainHttp => (Vec::new(), None),
        Trust::SystemRoots => (system_roots(), None),
        Trust::Private { authority, identity } => {
            (authority.map_or_else(system_roots, certificates_in), identity.and_then(client_certificate))
        }
    };
    #[allow(deprecated)]
    let tls = TlsConfig::builder()
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
        .root_certs(RootCerts::from(roots))
        .client_cert(identity);
    config.tls_config(tls.build()).build().into()
}

fn system_roots() -> Vec<Certificate<'static>> {
    let roots = rustls_native_certs::load_native_certs().certs;
    roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect()
}

fn certificates_in(pem: &str) -> Vec<Certificate<'static>> {
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    ureq::tls::parse_pem(pem.as_bytes()).filter_map(certificate).collect()
}

fn client_certificate((chain, key): (&str, &str)) -> Option<ClientCert> {
    Some(ClientCert::new_with_certs(&certificates_in(chain), PrivateKey::from_pem(key.as_bytes()).ok()?))
}

/// Adds TLS with a pinned certificate, for which `ureq` has no setting.
#[derive(Debug)]
struct PinnedConnector(String);

impl<In: Transport> Connector<In> for PinnedConnector {
    type Out = PinnedTransport;

    fn connect(&self, details: &ConnectionDetails, tcp: Option<In>) -> Result<Option<Self::Out>, Error> {
        let Some(tcp) = tcp else { return Ok(None) };
        let socket = TransportAdapter::new(tcp.boxed(), details.current_time.clone());
        Ok(Some(PinnedTransport {
            buffers: LazyBuffers::new(
                details.config.input_buffer_size(),
                details.config.output_buffer_size(),
            ),
            stream: StreamOwned::new(tls::connect(&self.0)?, socket),
        }))
    }
}

struct PinnedTransport {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl std::fmt::Debug for PinnedTransport {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("PinnedTransport")
    }
}

impl Transport for PinnedTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), Error> {
        self.stream.sock.set_timeout(timeout);
        Ok(self.stream.write_all(&self.buffers.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, Error> {
        self.stream.sock.set_timeout(timeout);
        let amount = self.stream.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(amount);
        Ok(amount > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
