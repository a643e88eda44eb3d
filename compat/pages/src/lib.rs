//! What the master's Mesos port serves besides the scheduler API.

mod marathon;
mod monitoring;

use std::sync::Arc;

use kaon_mesos::snapshot::{Pages, Visit};
use kaon_schema::message::Endpoint;

/// Answers as a client of the master at `endpoint`.
pub fn pages(endpoint: &Endpoint) -> Pages {
    let endpoint = endpoint.clone();
    Arc::new(move |visit: &Visit| match visit.request.uri().path() {
        path if path == "/ping" || path.starts_with("/v2/") => marathon::answer(&endpoint, visit),
        _ => monitoring::answer(visit),
    })
}
