//! The pages that monitoring tools read.

use hyper::header::CONTENT_TYPE;
use hyper::{Response, StatusCode};
use kaon_mesos::snapshot::Visit;
use kaon_mesos::transport::Refusal;
use serde_json::json;

pub fn answer(visit: &Visit) -> Response<Vec<u8>> {
    match visit.request.uri().path() {
        "/version" => {
            let body = json!({"version": kaon_mesos::VERSION}).to_string().into();
            Response::builder()
                .header(CONTENT_TYPE, "application/json")
                .body(body)
                .expect("its header is valid")
        }
        _ => Refusal(StatusCode::NOT_FOUND, "there is no such page".into()).into_response(),
    }
}
