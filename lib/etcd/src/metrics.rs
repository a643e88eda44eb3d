//! etcd's page of metrics, which takes no user. Some versions answer `Status` only to root.

use std::sync::Arc;
use std::time::Duration;

use ureq::Agent;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig};

use crate::Members;

const TIMEOUT: Duration = Duration::from_secs(2);
const USED_BYTES: &str = "etcd_mvcc_db_total_size_in_use_in_bytes ";

/// Reads the page of whichever member answers.
pub struct Metrics {
    agent: Agent,
    urls: Vec<String>,
}

impl Metrics {
    /// It connects to nothing yet.
    pub fn new(members: &Members) -> Self {
        let roots = match &members.authority {
            Some(pem) => certificates(pem),
            None => {
                let roots = rustls_native_certs::load_native_certs().certs;
                roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect()
            }
        };
        let identity = members.identity.as_ref().and_then(|(chain, key)| {
            Some(ClientCert::new_with_certs(&certificates(chain), PrivateKey::from_pem(key.as_bytes()).ok()?))
        });
        #[allow(deprecated)]
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider)
            .root_certs(RootCerts::from(roots))
            .client_cert(identity);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .proxy(None)
            .max_redirects(0)
            .timeout_global(Some(TIMEOUT));
        let urls = members.endpoints.iter().map(|(url, _)| format!("{}/metrics", url.trim_end_matches('/')));
        Self { agent: config.build().into(), urls: urls.collect() }
    }

    /// The same figure as [`Status`](crate::Status) has.
    pub fn used_bytes(&mut self) -> Option<u64> {
        for _ in 0..self.urls.len() {
            let page = self.agent.get(&self.urls[0]).call().and_then(|mut it| it.body_mut().read_to_string());
            let page = page.unwrap_or_default();
            if let Some(bytes) =
                page.lines().find_map(|line| line.strip_prefix(USED_BYTES)?.parse::<f64>().ok())
            {
                return Some(bytes as u64);
            }
            self.urls.rotate_left(1);
        }
        None
    }
}

fn certificates(pem: &str) -> Vec<Certificate<'static>> {
    let certificate = |item| if let Ok(PemItem::Certificate(it)) = item { Some(it) } else { None };
    ureq::tls::parse_pem(pem.as_bytes()).filter_map(certificate).collect()
}
