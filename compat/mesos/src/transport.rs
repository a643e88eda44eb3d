//! The HTTP that the scheduler API and the executor API share: calls come by POST, and events are streamed as
//! RecordIO.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::Write;

use http::header::{ALLOW, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{Method, Request, Response, StatusCode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::protobuf::{self, Definition};
use crate::tunnel::CALL_BYTES;

const JSON: &str = "application/json";
const PROTOBUF: &str = "application/x-protobuf";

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

    pub fn unsupported(what: impl Display) -> Self {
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

/// The form of a call, or of a stream's events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Encoding {
    #[default]
    Json,
    Protobuf,
}

/// What a request's head says of its body, and asks of the events if it subscribes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Encodings {
    pub call: Encoding,
    pub events: Encoding,
}

/// Checks a call's method and headers. As in Mesos, a client that accepts both encodings gets JSON.
pub fn check_head<B>(request: &Request<B>) -> Result<Encodings, MesosHttpError> {
    if request.method() != Method::POST {
        return Err(MesosHttpError(StatusCode::METHOD_NOT_ALLOWED, "calls come by POST".into()));
    }
    let headers = request.headers();
    let is_among = |name: &str, wanted: &[&str]| {
        let lists = headers.get_all(name).iter().map(|value| value.to_str().unwrap_or_default());
        let mut types = lists.flat_map(|list| list.split(',')).filter_map(|it| it.split(';').next());
        types.any(|it| wanted.iter().any(|wanted| it.trim().eq_ignore_ascii_case(wanted)))
    };
    let refusal =
        |status, name: &str| MesosHttpError(status, format!("send `{name}: {JSON}` or `{name}: {PROTOBUF}`"));
    let call = match headers.get(CONTENT_TYPE) {
        None => return Err(refusal(StatusCode::BAD_REQUEST, "Content-Type")),
        Some(_) if is_among("content-type", &[JSON]) => Encoding::Json,
        Some(_) if is_among("content-type", &[PROTOBUF]) => Encoding::Protobuf,
        Some(_) => return Err(refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, "Content-Type")),
    };
    let accept = if is_among("accept", &["application/recordio"]) { "message-accept" } else { "accept" };
    let events = match headers.get(accept) {
        Some(_) if is_among(accept, &[JSON, "application/*", "*/*", ""]) => Encoding::Json,
        Some(_) if is_among(accept, &[PROTOBUF]) => Encoding::Protobuf,
        Some(_) => return Err(refusal(StatusCode::NOT_ACCEPTABLE, "Accept")),
        None => Encoding::Json,
    };
    Ok(Encodings { call, events })
}

pub(crate) fn parse<T: DeserializeOwned>(
    body: &[u8],
    encoding: Encoding,
    definition: Definition,
) -> Result<T, MesosHttpError> {
    let not_a_call = |why: &dyn Display| MesosHttpError::bad(format!("the body is not a call: {why}"));
    let json = match encoding {
        Encoding::Json => Cow::Borrowed(body),
        Encoding::Protobuf => {
            protobuf::to_json(definition, body, CALL_BYTES).map_err(|why| not_a_call(&why))?.into()
        }
    };
    serde_json::from_slice(&json).map_err(|error| not_a_call(&error))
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
pub fn stream_head(stream_id: Option<&str>, encoding: Encoding) -> Response<()> {
    let mut head =
        Response::builder().header(CONTENT_TYPE, if encoding == Encoding::Json { JSON } else { PROTOBUF });
    if let Some(id) = stream_id {
        head = head.header("Mesos-Stream-Id", id);
    }
    head.body(()).expect("an id is ASCII")
}

/// An event of either API.
pub trait Event: Serialize {
    const DEFINITION: Definition;
}

/// Events in RecordIO, which are sent together at the end of the shard's turn.
#[derive(Serialize, Deserialize)]
pub struct RecordIoBuffer {
    pub bytes: Vec<u8>,
    event: Vec<u8>,
    #[serde(default)]
    encoding: Encoding,
}

impl RecordIoBuffer {
    pub fn new(encoding: Encoding) -> Self {
        Self { bytes: Vec::new(), event: Vec::new(), encoding }
    }

    pub fn push<E: Event>(&mut self, event: &E) {
        serde_json::to_writer(&mut self.event, event).expect("events are plain data");
        match self.encoding {
            // Some clients split the stream at newlines. In JSON one can only be white space.
            Encoding::Json => {
                for byte in &mut self.event {
                    if matches!(*byte, b'\n' | b'\r') {
                        *byte = b' ';
                    }
                }
            }
            Encoding::Protobuf => {
                let mut message = Vec::with_capacity(self.event.len());
                protobuf::from_json(E::DEFINITION, &self.event, &mut message);
                self.event.clear();
                self.event.append(&mut message);
            }
        }
        let _ = writeln!(self.bytes, "{}", self.event.len());
        self.bytes.append(&mut self.event);
        self.event.shrink_to(1 << 16);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_are_in_protobuf_only_for_a_client_that_accepts_no_json() {
        for (headers, events) in [
            (&[][..], Encoding::Json),
            (&[("accept", "application/x-protobuf, */*;q=0.1")], Encoding::Json),
            (&[("accept", "text/html"), ("accept", "Application/X-Protobuf")], Encoding::Protobuf),
            (&[("accept", "application/recordio")], Encoding::Json),
            (&[("accept", "application/recordio"), ("message-accept", PROTOBUF)], Encoding::Protobuf),
        ] {
            let request = Request::post("/").header(CONTENT_TYPE, PROTOBUF);
            let request = headers.iter().fold(request, |it, &(name, value)| it.header(name, value));
            let found = check_head(&request.body(()).unwrap()).unwrap();
            assert_eq!(found, Encodings { call: Encoding::Protobuf, events }, "{headers:?}");
        }
    }
}
