//! Mesos's scheduler API, as a [gateway](kaon_master::Gateway) on the master's first shard.
//!
//! A framework's tasks have any size, which slots can't express. So a framework holds *bulk leases*: whatever an agent
//! has free, under claims that the allocator ranks like any other. An offer is the idle part of such a lease.
//!
//! Nothing about a framework is stored, so a task costs no commit. The agent keeps each task, its framework's
//! description and every unacknowledged update, and reports them all to a new master. The two exchange JSON in `Tunnel`
//! messages, which keeps Mesos's types out of kaon's schema.
//!
//! Calls are answered within the shard's turn. Large calls, the monitoring pages and Marathon's API go to a pool of
//! threads, the pages with a snapshot.

mod agents;
mod auth;
mod background;
mod context;
mod framework;
mod frameworks;
mod gateway;
mod metrics;
mod offers;
mod page_streams;
mod reconcile;
mod roles;
mod stream;
mod tasks;
mod teardown;
#[cfg(test)]
mod tests;
mod work;

use std::net::SocketAddr;
use std::sync::Arc;

use kaon_master::{AnonymousName, Gateway, GatewayConfig, GatewayFactory, GatewaySettings, MasterMail};
use kaon_mesos::snapshot::PageHandler;
use kaon_runtime::Sender;
use kaon_schema::message::Endpoint;

use crate::background::BackgroundWork;
use crate::gateway::MesosGateway;

/// The user of the frameworks that show no token. Stored rows have this name.
pub const ANONYMOUS_NAME: AnonymousName =
    AnonymousName { name: "mesos-anonymous", hint: "it comes and goes with --mesos-no-auth" };

/// The configuration for a master that serves Mesos frameworks on `listen`.
///
/// With `anonymous_as`, the port needs no token, and tasks that come without one run as that Unix account. `pages` is
/// given the master's endpoint, and makes the handler of every route but the scheduler API.
pub fn gateway(
    listen: String,
    anonymous_as: Option<String>,
    pages: fn(&Endpoint) -> PageHandler,
) -> GatewayConfig {
    GatewayConfig { listen, anonymous_as, factory: Arc::new(MesosFactory { pages }) }
}

struct MesosFactory {
    pages: fn(&Endpoint) -> PageHandler,
}

impl GatewayFactory for MesosFactory {
    fn flag(&self) -> &'static str {
        "--mesos"
    }

    fn on_listening(&self, address: SocketAddr) {
        tracing::info!(mesos = %address, "listens for Mesos frameworks and Marathon's clients");
    }

    /// Marathon's clients and monitors drop their token at a redirect. Schedulers expect one, and a stream can't be forwarded.
    fn is_forwarded_by_standby(&self, path: &str) -> bool {
        !path.ends_with("/scheduler") && path.trim_end_matches('/') != "/v2/events"
    }

    fn start(
        &self,
        settings: &GatewaySettings,
        epoch: u32,
        started_us: u64,
        mailbox: Sender<MasterMail>,
    ) -> Box<dyn Gateway> {
        let background = BackgroundWork::new((self.pages)(&settings.endpoint), mailbox);
        Box::new(MesosGateway::new(settings, epoch, started_us, background))
    }
}
