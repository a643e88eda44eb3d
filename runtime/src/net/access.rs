//! The access file: a cluster's addresses, its certificate, and a token.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use kaon_schema::message::Endpoint;
use serde::{Deserialize, Serialize};

use super::dial::DialError;
use super::leader_discovery::LeaderDiscovery;
use super::link::Link;
use super::tls;
use crate::files::state::{self, FileError, FileFault};

/// An access file that can't be used.
#[derive(Debug, thiserror::Error)]
#[error("can't use the access file {0}")]
pub struct AccessError(#[from] pub FileError);

/// The content of an access file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Access {
    /// `HOST:PORT` addresses. The first that answers is used.
    pub masters: Vec<String>,
    /// The secret that says what its bearer may do.
    pub token: String,
    /// The account that the master runs as. With it, a dialer on the master's host uses a Unix socket.
    pub local_uid: Option<u32>,
    /// The cluster's certificate, in PEM.
    pub certificate: String,
}

impl Access {
    /// The file with the admin token, in the master's state directory.
    pub const ADMIN_FILE: &str = "access.toml";
    /// The file that can only join agents.
    pub const AGENT_FILE: &str = "agent.toml";

    /// The file that `KAON_ACCESS` names, else the first of `names` that is in the default state directory.
    pub fn locate(names: &[&str]) -> Option<PathBuf> {
        match std::env::var_os("KAON_ACCESS").filter(|path| !path.is_empty()) {
            Some(path) => Some(path.into()),
            None => {
                let dir = state::default_dir()?;
                names.iter().map(|name| dir.join(name)).find(|path| path.symlink_metadata().is_ok())
            }
        }
    }

    /// Reads and checks a file.
    pub fn load(path: &Path) -> Result<Self, AccessError> {
        let access: Self = state::read(path)?;
        let fault = if access.masters.is_empty() {
            "`masters` lists no address".to_owned()
        } else if let Some(address) = access.masters.iter().find(|address| port_of(address).is_none()) {
            format!("{address:?} in `masters` is not HOST:PORT, or [IPV6]:PORT")
        } else if tls::parse_certificate(&access.certificate).is_err() {
            "`certificate` is not a whole PEM certificate".to_owned()
        } else {
            return Ok(access);
        };
        Err(FileFault::Invalid(fault).at(path).into())
    }

    /// Where its master listens.
    pub fn endpoint(&self) -> Endpoint {
        let port = self.masters.first().and_then(|address| port_of(address));
        let socket = self.local_uid.and(port).and_then(|port| local_socket_name(&self.certificate, port));
        let (addresses, certificate) = (self.masters.clone(), self.certificate.clone());
        Endpoint {
            addresses,
            certificate,
            socket: socket.unwrap_or_default(),
            uid: self.local_uid.unwrap_or(0),
        }
    }

    /// Connects to a shard of its master.
    pub fn dial(&self, shard: u32) -> Result<Link, DialError> {
        LeaderDiscovery::default().dial(&self.endpoint(), shard, &self.token)
    }

    /// Writes a file that only its owner can read.
    pub fn save(&self, path: &Path, comment: &str) -> Result<(), FileError> {
        state::write(path, comment, self)
    }
}

/// The port of a `HOST:PORT` address. An IPv6 host must be in brackets, or its last group would pass for the port.
pub fn port_of(address: &str) -> Option<u16> {
    let is_name = |host: &str| {
        !host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
    };
    let named = || address.rsplit_once(':').filter(|(host, _)| is_name(host))?.1.parse().ok();
    address.parse::<SocketAddr>().ok().map(|address| address.port()).or_else(named)
}

/// The abstract Unix socket of the master that has this certificate and this port.
fn local_socket_name(certificate: &str, port: u16) -> Option<String> {
    let digest =
        aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, &tls::parse_certificate(certificate).ok()?);
    Some(format!("kaon-{}-{port}", tls::hex(&digest.as_ref()[..8])))
}
