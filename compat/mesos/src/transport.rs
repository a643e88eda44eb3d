//! The HTTP that the scheduler API and the executor API share: calls come by POST, and events are streamed as
//! RecordIO.

use std::io::Write;

use http::header::{ACCEPT, ALLOW, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Method, Request, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const JSON: &str = "application/json";

/// The response to a call that is rejected.
#[derive(Debug)]
pub struct MesosHttpError(pub StatusCode, pub String);

impl MesosHttpError {
    pub fn bad(why: impl ToString) -> Self {
        Self(StatusCode::BAD_REQUEST, why.to_string())
    }

    pub fn forbidden(why: impl ToString) -> Self {
        Self(StatusCode::FORBIDDEN, why.to_string())
    }

    pub fn unsupported(what: impl std::fmt::Display) -> Self {
        Self(
            StatusCode::NOT_IMPLEMENTED,
            format!("kaon does not support {what:.200}; docs/reference/mesos-api.md says what works"),
        )
    }

    pub fn into_response(self) -> Response<Vec<u8>> {
        let head = Response::builder().status(self.0).header(CONTENT_TYPE, "text/plain; charset=utf-8");
        let head = match self.0 {
            StatusCode::METHOD_NOT_ALLOWED => head.header(ALLOW, "POST"),
            StatusCode::UNAUTHORIZED => head.header(WWW_AUTHENTICATE, "Basic realm=\"kaon\""),
            _ => head,
        };
        head.body(format!("{:.2000}\n", self.1).into()).expect("its headers are valid")
    }
}

/// Checks a call's method and headers.
pub fn check_head<B>(request: &Request<B>) -> Result<(), MesosHttpError> {
    let header = |name| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let is_among = |types: &str, wanted: &[&str]| {
        let mut types = types.split(',').filter_map(|it| it.split(';').next());
        types.any(|it| wanted.iter().any(|wanted| it.trim().eq_ignore_ascii_case(wanted)))
    };
    let only_json = |name: &str| format!("kaon speaks JSON here, and not protobuf; send `{name}: {JSON}`");
    match (header(CONTENT_TYPE), header(ACCEPT)) {
        _ if request.method() != Method::POST => {
            Err(MesosHttpError(StatusCode::METHOD_NOT_ALLOWED, "calls come by POST".into()))
        }
        (None, _) => Err(MesosHttpError::bad(format!("send `Content-Type: {JSON}`"))),
        (Some(sent), _) if !is_among(sent, &[JSON]) => {
            Err(MesosHttpError(StatusCode::UNSUPPORTED_MEDIA_TYPE, only_json("Content-Type")))
        }
        (_, Some(accepted))
            if !is_among(accepted, &[JSON, "application/*", "*/*", "application/recordio", ""]) =>
        {
            Err(MesosHttpError(StatusCode::NOT_ACCEPTABLE, only_json("Accept")))
        }
        _ => Ok(()),
    }
}

pub(crate) fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, MesosHttpError> {
    serde_json::from_slice(body)
        .map_err(|error| MesosHttpError::bad(format!("the body is not a call: {error}")))
}

/// The part of a call that its type names.
pub(crate) fn body_of<T>(name: &str, body: Option<T>) -> Result<T, MesosHttpError> {
    body.ok_or_else(|| {
        MesosHttpError::bad(format!("a call of the type {name} needs the key `{}`", name.to_lowercase()))
    })
}

pub fn accepted() -> Response<Vec<u8>> {
    Response::builder().status(StatusCode::ACCEPTED).body(Vec::new()).expect("it has no header")
}

/// The head of the response that streams events.
pub fn stream_head(stream_id: Option<&str>) -> Response<()> {
    let mut head = Response::builder().header(CONTENT_TYPE, JSON);
    if let Some(id) = stream_id {
        head = head.header("Mesos-Stream-Id", id);
    }
    head.body(()).expect("an id is ASCII")
}

/// Events in RecordIO, which are sent together at the end of the shard's turn.
#[derive(Default, Serialize, Deserialize)]
pub struct RecordIoBuffer {
    pub bytes: Vec<u8>,
    event: Vec<u8>,
}

impl RecordIoBuffer {
    pub fn push(&mut self, event: &impl Serialize) {
        serde_json::to_writer(&mut self.event, event).expect("events are plain data");
        // Some clients split the stream at newlines. In JSON one can only be white space.
        for byte in &mut self.event {
            if matches!(*byte, b'\n' | b'\r') {
                *byte = b' ';
            }
        }
        let _ = writeln!(self.bytes, "{}", self.event.len());
        self.bytes.append(&mut self.event);
        self.event.shrink_to(1 << 16);
    }
}
