//! What the master's Mesos port serves besides the scheduler API.

use std::sync::Arc;

use hyper::header::CONTENT_TYPE;
use hyper::{Response, StatusCode};
use kaon_mesos::snapshot::{Pages, Visit};
use kaon_mesos::transport::Refusal;
use kaon_schema::message::Endpoint;
use serde_json::json;

/// Answers as a client of the master at `endpoint`.
pub fn pages(_endpoint: &Endpoint) -> Pages {
    Arc::new(|visit: &Visit| match visit.request.uri().path() {
        "/version" => {
            let body = json!({"version": kaon_mesos::VERSION}).to_string().into();
            Response::builder()
                .header(CONTENT_TYPE, "application/json")
                .body(body)
                .expect("its header is valid")
        }
        _ => Refusal(StatusCode::NOT_FOUND, "there is no such page".into()).into_response(),
    })
}
