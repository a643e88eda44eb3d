//! Marathon's REST API and Mesos's monitoring pages, which the master's `--mesos` port serves beside the scheduler
//! API.
//!
//! They run on threads that may block. Marathon's routes are ordinary clients of the master, and the monitoring pages
//! read a snapshot of the Mesos gateway.

mod marathon;
mod monitoring;

use std::sync::Arc;

use kaon_mesos::snapshot::{PageHandler, PageRequest};
use kaon_schema::message::Endpoint;

/// The handler of these pages, which is a client of the master at `endpoint`.
pub fn pages(endpoint: &Endpoint) -> PageHandler {
    let endpoint = endpoint.clone();
    Arc::new(move |page_request: &PageRequest| match page_request.request.uri().path() {
        path if path == "/ping" || path.starts_with("/v2/") => marathon::answer(&endpoint, page_request),
        _ => monitoring::answer(page_request),
    })
}
