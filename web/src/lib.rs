//! The dashboard and `/api/v1/`. It is an ordinary client of the master: its threads make each request with that
//! request's own token, so no shard does its work and the master's checks apply.

mod api;
mod files;
mod query;
mod reply;
mod summary;
mod timeline;

use std::io;
use std::sync::Arc;

use kaon_runtime::http::Visits;
use kaon_schema::message::Endpoint;

use crate::api::Api;
pub use crate::query::{decode, parameter};
pub use crate::reply::{status_of, with_type};
use crate::summary::SummaryCache;

const THREADS: usize = 4;

/// Starts the threads that answer `visits`, as clients of the master at `endpoint`.
pub fn start(visits: &Visits, endpoint: &Endpoint) -> io::Result<()> {
    let summaries = Arc::new(SummaryCache::default());
    for number in 0..THREADS {
        let (visits, mut api) = (visits.clone(), Api::new(endpoint.clone(), summaries.clone()));
        kaon_runtime::spawn_pinned(format!("web-{number}"), None, move || {
            visits.serve(|request| {
                let answer = match request.uri().path().strip_prefix("/api/v1/") {
                    Some(route) => api.answer(route, request).map(|value| reply::json(&value)),
                    None => files::answer(request),
                };
                answer.unwrap_or_else(reply::ApiError::into_response)
            })
        })?;
    }
    Ok(())
}
