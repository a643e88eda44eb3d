//! Marathon's REST API.

use hyper::{Response, StatusCode};
use kaon_mesos::snapshot::Visit;
use kaon_mesos::transport::Refusal;
use kaon_schema::message::Endpoint;

pub fn answer(_endpoint: &Endpoint, _visit: &Visit) -> Response<Vec<u8>> {
    Refusal(StatusCode::NOT_FOUND, "there is no such page".into()).into_response()
}
