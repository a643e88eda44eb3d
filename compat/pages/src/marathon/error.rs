//! Errors, in the form that Marathon's clients read.

use hyper::header::{ALLOW, HeaderValue};
use hyper::{Response, StatusCode};
use kaon_client::services::ServiceInfo;
use kaon_client::{Denial, Error};
use kaon_marathon::{BadApp, FieldError};
use serde_json::{Value, json};

pub(super) struct MarathonError {
    status: StatusCode,
    body: Value,
    allowed: Option<&'static str>,
}

impl MarathonError {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, body: json!({"message": message.to_string()}), allowed: None }
    }

    pub fn forbidden(message: impl ToString) -> Self {
        Self::new(StatusCode::FORBIDDEN, message)
    }

    pub fn no_app(id: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format!("no app has the id {id:.200}"))
    }

    pub fn only(methods: &'static str) -> Self {
        let rejection = Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("this path takes only {methods}"));
        Self { allowed: Some(methods), ..rejection }
    }

    pub fn bad_json(error: serde_json::Error) -> Self {
        let faults = BadApp::at(
            "/",
            format!("the body is not the JSON that this path takes: {:.300}", error.to_string()),
        );
        Self { status: StatusCode::BAD_REQUEST, ..faults.into() }
    }

    pub fn locked(info: &ServiceInfo, deployment: &Value) -> Self {
        let note = kaon_client::services::obstacle(info).map(|note| format!(" ({note})")).unwrap_or_default();
        let message =
            format!("app {} is being deployed{note}; wait, or add ?force=true", super::render::id(info));
        let mut rejection = Self::new(StatusCode::CONFLICT, message);
        rejection.body["deployments"] = json!([{"id": deployment["id"]}]);
        rejection
    }

    pub fn into_response(self) -> Response<Vec<u8>> {
        let mut response = super::json_response(self.status, &self.body);
        if let Some(methods) = self.allowed {
            response.headers_mut().insert(ALLOW, HeaderValue::from_static(methods));
        }
        response
    }
}

impl From<BadApp> for MarathonError {
    fn from(bad: BadApp) -> Self {
        let mut rejection = Self::new(StatusCode::UNPROCESSABLE_ENTITY, &bad);
        let detail = |FieldError { path, error }| json!({"path": path, "errors": [error]});
        rejection.body["details"] = bad.0.into_iter().map(detail).collect();
        rejection
    }
}

impl From<Error> for MarathonError {
    fn from(error: Error) -> Self {
        match error {
            Error::Job(_) | Error::Denied { kind: Denial::Invalid, .. } => BadApp::at("/", error).into(),
            _ => Self::new(kaon_web::status_of(&error), error),
        }
    }
}
