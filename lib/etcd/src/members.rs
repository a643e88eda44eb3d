//! The addresses of etcd's members, and the credentials for them.

use std::path::{Path, PathBuf};

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::etcdserverpb::AuthenticateRequest;

/// How etcd and its client authenticate each other. All of it is optional.
#[derive(Clone, Default)]
pub struct EtcdCredentials {
    /// The authority that signed etcd's certificates, in PEM. With none, the system's are trusted.
    pub authority: Option<PathBuf>,
    /// The client's certificate and its key, in PEM.
    pub identity: Option<(PathBuf, PathBuf)>,
    /// A user's name and password.
    pub login: Option<(String, String)>,
}

/// The members of one etcd cluster.
#[derive(Clone)]
pub struct EtcdMembers {
    pub(crate) endpoints: Vec<(String, Endpoint)>,
    pub(crate) login: Option<AuthenticateRequest>,
    /// What the files of [`EtcdCredentials`] hold.
    pub(crate) authority: Option<String>,
    pub(crate) identity: Option<(String, String)>,
}

impl EtcdMembers {
    /// Reads the files, and connects to nothing yet. The error is a sentence.
    pub fn new(urls: &[String], credentials: &EtcdCredentials) -> Result<Self, String> {
        let EtcdCredentials { authority, identity, login } = credentials;
        let authority = authority.as_deref().map(pem).transpose()?;
        let identity = match identity {
            Some((certificate, key)) => Some((pem(certificate)?, pem(key)?)),
            None => None,
        };
        let mut tls = match &authority {
            Some(text) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(text)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        if let Some((certificate, key)) = &identity {
            tls = tls.identity(Identity::from_pem(certificate, key));
        }
        let endpoint = |url: &String| {
            let endpoint = Endpoint::from_shared(url.clone()).ok().filter(|it| it.uri().port().is_some());
            let endpoint = match endpoint.as_ref().and_then(|it| Some((it.uri().scheme_str()?, it.clone()))) {
                _ if url.contains('@') => return Err("a URL may not hold a user or a password".into()),
                Some(("https", endpoint)) => endpoint
                    .tls_config(tls.clone())
                    .map_err(|error| format!("can't set up TLS for {url}: {}", root_cause(&error)))?,
                Some(("http", _)) if authority.is_some() || identity.is_some() => {
                    return Err(format!("{url} would use no certificate; write it with https://"));
                }
                Some(("http", endpoint)) => endpoint,
                _ => return Err(format!("{url:?} is not http://HOST:PORT or https://HOST:PORT")),
            };
            Ok((url.clone(), endpoint))
        };
        let endpoints = urls.iter().map(endpoint).collect::<Result<Vec<_>, _>>()?;
        if endpoints.is_empty() {
            return Err("no member is named".into());
        }
        let login = login.clone().map(|(name, password)| AuthenticateRequest { name, password });
        Ok(Self { endpoints, login, authority, identity })
    }

    /// Their URLs, with commas between.
    pub fn name(&self) -> String {
        Vec::from_iter(self.endpoints.iter().map(|(url, _)| &**url)).join(",")
    }
}

fn pem(path: &Path) -> Result<String, String> {
    let bytes = std::fs::read(path).map_err(|error| format!("can't read {}: {error}", path.display()))?;
    let text = String::from_utf8_lossy(&bytes);
    let start = text.find("-----BEGIN ").ok_or_else(|| format!("{} is not in PEM", path.display()))?;
    Ok(text[start..].into())
}

/// The outer errors of tonic and hyper say only that the transport failed.
pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
