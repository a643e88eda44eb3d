//! Reads etcd's page of metrics, which needs no login. Some versions of etcd answer a status call only to root.

use std::time::Duration;

use kaon_runtime::http::{self, Trust};
use ureq::Agent;

use crate::EtcdMembers;

const TIMEOUT: Duration = Duration::from_secs(2);
const USED_BYTES: &str = "etcd_mvcc_db_total_size_in_use_in_bytes ";

/// Reads the page of whichever member answers.
pub struct MetricsReader {
    agent: Agent,
    urls: Vec<String>,
}

impl MetricsReader {
    /// It connects to nothing yet.
    pub fn new(members: &EtcdMembers) -> Self {
        let trust = Trust::Private {
            authority: members.authority.as_deref(),
            identity: members.identity.as_ref().map(|(chain, key)| (chain.as_str(), key.as_str())),
        };
        let agent = http::client(trust, |config| {
            config.proxy(None).http_status_as_error(true).timeout_global(Some(TIMEOUT))
        });
        let urls = members.endpoints.iter().map(|(url, _)| format!("{}/metrics", url.trim_end_matches('/')));
        Self { agent, urls: urls.collect() }
    }

    /// The same figure as [`EtcdClient::used_bytes`](crate::EtcdClient::used_bytes) gives.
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
