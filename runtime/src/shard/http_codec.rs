//! HTTP/1.1 within a shard's turns, for Mesos's API. A request is handled like a message, in the turn that reads it.
//! No I/O.
//!
//! This is the one HTTP server that is written by hand. hyper on another thread would add two wake-ups to each
//! call, which the `mesos-http` benchmark times. Nor does hyper fit within a turn: its connection is a
//! future that owns the socket and calls a service, while a request here needs the shard's state, and the shard owns
//! the socket, lends its buffers and orders its writes.

use std::io::Write;

use httparse::Status;
use hyper::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HeaderName, TRANSFER_ENCODING};
use hyper::{Method, Request, Response, StatusCode, Version};
use kaon_schema::Inbox;
use serde::{Deserialize, Serialize};

pub(super) const HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 64;
/// The largest body of a peer that is not known.
const ANONYMOUS_BODY_BYTES: usize = 64 << 10;

/// Why a request can't be read. The connection then ends.
pub(super) type BadRequest = (StatusCode, String);

#[derive(Default, Serialize, Deserialize)]
enum ParseState {
    #[default]
    Head,
    /// With how many bytes are left of the body or of its chunk.
    Body(#[serde(with = "saved_request")] Box<Request<Vec<u8>>>, Framing, usize),
    /// The next request waits until this one is answered.
    Answering,
    Closing,
}

/// What follows the bytes that are left.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Framing {
    /// Nothing: the body ends there.
    Whole,
    /// The line with a chunk's size.
    ChunkSize,
    /// The line break after a chunk.
    ChunkEnd,
    Trailers,
}

/// One connection's requests.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct HttpCodec {
    state: ParseState,
    max_body_bytes: usize,
    is_last: bool,
    wants_only_head: bool,
}

impl HttpCodec {
    /// `admit` is given each head, and says how large a body may be if its peer is known. `out` gets an interim answer.
    pub(super) fn next(
        &mut self,
        inbox: &mut Inbox,
        out: &mut Vec<u8>,
        admit: impl FnOnce(&Request<Vec<u8>>) -> Option<usize>,
    ) -> Result<Option<Request<Vec<u8>>>, BadRequest> {
        let read = self.read(inbox, out, admit);
        self.is_last |= read.is_err();
        read
    }

    /// Whether the connection is to end once all is written.
    pub(super) fn is_closing(&self) -> bool {
        matches!(self.state, ParseState::Closing)
    }

    pub(super) fn respond(&mut self, response: &Response<Vec<u8>>, out: &mut Vec<u8>) {
        write_head(response, out);
        let connection = if self.is_last { "Connection: close\r\n" } else { "" };
        let _ = write!(out, "Content-Length: {}\r\n{connection}\r\n", response.body().len());
        out.extend_from_slice(if self.wants_only_head { &[] } else { response.body() });
        self.state = if self.is_last { ParseState::Closing } else { ParseState::Head };
    }

    pub(super) fn begin_stream(response: &Response<()>, out: &mut Vec<u8>) {
        write_head(response, out);
        out.extend_from_slice(b"Transfer-Encoding: chunked\r\n\r\n");
    }

    /// An empty chunk ends the stream, and its connection.
    pub(super) fn send_chunk(&mut self, bytes: &[u8], out: &mut Vec<u8>) {
        let _ = write!(out, "{:x}\r\n", bytes.len());
        out.extend_from_slice(bytes);
        out.extend_from_slice(b"\r\n");
        if bytes.is_empty() {
            self.state = ParseState::Closing;
        }
    }

    fn read(
        &mut self,
        inbox: &mut Inbox,
        out: &mut Vec<u8>,
        admit: impl FnOnce(&Request<Vec<u8>>) -> Option<usize>,
    ) -> Result<Option<Request<Vec<u8>>>, BadRequest> {
        match self.state {
            ParseState::Head => self.read_head(inbox, out, admit)?,
            ParseState::Closing => inbox.consume(inbox.waiting().len()),
            _ => {}
        }
        let ParseState::Body(request, framing, left) = &mut self.state else { return Ok(None) };
        loop {
            let taken = inbox.waiting().len().min(*left);
            request.body_mut().extend_from_slice(&inbox.waiting()[..taken]);
            inbox.consume(taken);
            *left -= taken;
            if *left > 0 {
                return Ok(None);
            }
            if *framing == Framing::Whole {
                break;
            }
            let Some(end) = inbox.waiting().iter().take(HEAD_BYTES).position(|&byte| byte == b'\n') else {
                return if inbox.waiting().len() < HEAD_BYTES {
                    Ok(None)
                } else {
                    Err(bad("a chunk's line is too long"))
                };
            };
            let line = &inbox.waiting()[..=end];
            (*framing, *left) = match (*framing, httparse::parse_chunk_size(line)) {
                (Framing::Trailers, _) => {
                    (if line == b"\r\n" { Framing::Whole } else { Framing::Trailers }, 0)
                }
                (Framing::ChunkEnd, _) if line == b"\r\n" => (Framing::ChunkSize, 0),
                (Framing::ChunkSize, Ok(Status::Complete((_, 0)))) => (Framing::Trailers, 0),
                (Framing::ChunkSize, Ok(Status::Complete((_, size)))) => {
                    check_size(size.saturating_add(request.body().len() as u64), self.max_body_bytes)?;
                    (Framing::ChunkEnd, size as usize)
                }
                _ => return Err(bad("a chunk is malformed")),
            };
            inbox.consume(end + 1);
        }
        let ParseState::Body(request, ..) = std::mem::replace(&mut self.state, ParseState::Answering) else {
            return Ok(None);
        };
        Ok(Some(*request))
    }

    fn read_head(
        &mut self,
        inbox: &mut Inbox,
        out: &mut Vec<u8>,
        admit: impl FnOnce(&Request<Vec<u8>>) -> Option<usize>,
    ) -> Result<(), BadRequest> {
        let (mut headers, waiting) = ([httparse::EMPTY_HEADER; MAX_HEADERS], inbox.waiting());
        let mut head = httparse::Request::new(&mut headers);
        let length = match head.parse(&waiting[..waiting.len().min(HEAD_BYTES)]).map_err(bad)? {
            Status::Complete(length) => length,
            Status::Partial if waiting.len() < HEAD_BYTES => return Ok(()),
            Status::Partial => {
                return Err((
                    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                    format!("a head has at most {HEAD_BYTES} bytes"),
                ));
            }
        };
        let request = Request::builder()
            .method(head.method.unwrap_or_default())
            .uri(head.path.unwrap_or_default())
            .version(if head.version == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 });
        let request = head.headers.iter().fold(request, |request, it| request.header(it.name, it.value));
        let request = request.body(Vec::new()).map_err(bad)?;
        inbox.consume(length);
        let says = |name: HeaderName, word: &str| {
            request
                .headers()
                .get(name)
                .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(word.as_bytes()))
        };
        let known = admit(&request);
        self.max_body_bytes = known.unwrap_or(ANONYMOUS_BODY_BYTES);
        self.is_last = says(CONNECTION, "close") || request.version() == Version::HTTP_10 || known.is_none();
        self.wants_only_head = request.method() == Method::HEAD;
        let mut lengths =
            request.headers().get_all(CONTENT_LENGTH).iter().map(|it| it.to_str().ok()?.parse::<u64>().ok());
        let (framing, left) =
            match (request.headers().contains_key(TRANSFER_ENCODING), lengths.next(), lengths.next()) {
                (true, None, _) if says(TRANSFER_ENCODING, "chunked") => (Framing::ChunkSize, 0),
                (false, None, _) => (Framing::Whole, 0),
                (false, Some(Some(length)), None) => (Framing::Whole, length),
                _ => return Err(bad("give one Content-Length, or send the body in chunks")),
            };
        check_size(left, self.max_body_bytes)?;
        if says(EXPECT, "100-continue") {
            out.extend_from_slice(b"HTTP/1.1 100 Continue\r\n\r\n");
        }
        self.state = ParseState::Body(Box::new(request), framing, left as usize);
        Ok(())
    }
}

/// Some clients look a header up by its usual capitals.
fn write_head<B>(response: &Response<B>, out: &mut Vec<u8>) {
    let _ = write!(out, "HTTP/1.1 {}\r\n", response.status());
    for (name, value) in response.headers() {
        let name = name.as_str().as_bytes();
        let starts_word = |at: usize| at == 0 || name[at - 1] == b'-';
        out.extend(
            (0..name.len()).map(|at| if starts_word(at) { name[at].to_ascii_uppercase() } else { name[at] }),
        );
        for part in [b": ", value.as_bytes(), b"\r\n"] {
            out.extend_from_slice(part);
        }
    }
}

fn check_size(bytes: u64, max: usize) -> Result<(), BadRequest> {
    match (bytes <= max as u64, max) {
        (true, _) => Ok(()),
        (false, ANONYMOUS_BODY_BYTES) => Err((
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("without credentials, a body has at most {max} bytes"),
        )),
        (false, _) => Err((StatusCode::PAYLOAD_TOO_LARGE, format!("a body has at most {max} bytes"))),
    }
}

fn bad(why: impl std::fmt::Display) -> BadRequest {
    (StatusCode::BAD_REQUEST, format!("this is no HTTP request: {why}"))
}

/// Saves a request whose body has come in part.
mod saved_request {
    use serde::{Deserializer, Serializer};

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct SavedRequest {
        method: String,
        uri: String,
        headers: Vec<(String, Vec<u8>)>,
        body: Vec<u8>,
    }

    pub fn serialize<S: Serializer>(request: &Request<Vec<u8>>, out: S) -> Result<S::Ok, S::Error> {
        let headers =
            request.headers().iter().map(|(name, value)| (name.to_string(), value.as_bytes().into()));
        let (method, uri) = (request.method().to_string(), request.uri().to_string());
        SavedRequest { method, uri, headers: headers.collect(), body: request.body().clone() }.serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Box<Request<Vec<u8>>>, D::Error> {
        let SavedRequest { method, uri, headers, body } = SavedRequest::deserialize(input)?;
        let request = Request::builder().method(&*method).uri(uri);
        let request = headers.into_iter().fold(request, |request, (name, value)| request.header(name, value));
        request.body(body).map(Box::new).map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The bodies that are read when the bytes come in pieces of that size, and the status that ends it.
    fn read(bytes: &[u8], piece: usize) -> (Vec<Vec<u8>>, Option<u16>) {
        let (mut http, mut inbox, mut bodies) = (HttpCodec::default(), Inbox::default(), Vec::new());
        for piece in bytes.chunks(piece) {
            inbox.extend(piece);
            loop {
                match http.next(&mut inbox, &mut Vec::new(), |_| Some(1000)) {
                    Ok(Some(request)) => bodies.push(request.into_body()),
                    Ok(None) => break,
                    Err((status, _)) => return (bodies, Some(status.as_u16())),
                }
                http.respond(&Response::default(), &mut Vec::new());
            }
        }
        (bodies, None)
    }

    #[test]
    fn a_request_that_is_ambiguous_or_too_large_is_refused_before_its_body() {
        let long = format!("A: {}", "a".repeat(HEAD_BYTES));
        for (headers, status) in [
            ("Content-Length: 1001", 413),
            ("Content-Length: -1", 400),
            ("Content-Length: 1\r\nContent-Length: 2", 400),
            ("Content-Length: 1\r\nTransfer-Encoding: chunked", 400),
            ("Transfer-Encoding: gzip", 400),
            ("Transfer-Encoding: chunked\r\n\r\nffffffffffffffff", 413),
            (&long, 431),
        ] {
            assert_eq!(
                read(format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes(), 7).1,
                Some(status),
                "{headers:.60}"
            );
        }
    }

    proptest! {
        #[test]
        fn bodies_arrive_whole_however_they_are_framed_and_cut(
            sent in prop::collection::vec((prop::collection::vec(any::<u8>(), 0..90), 0..40usize), 0..4),
            piece in 1..200usize,
        ) {
            let mut bytes = Vec::new();
            for (body, chunk) in &sent {
                if *chunk == 0 {
                    write!(bytes, "POST / HTTP/1.1\r\nContent-Length: {}\r\n\r\n", body.len()).unwrap();
                    bytes.extend(body);
                    continue;
                }
                bytes.extend(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n");
                body.chunks(*chunk).for_each(|chunk| HttpCodec::default().send_chunk(chunk, &mut bytes));
                bytes.extend(b"0\r\nA: b\r\n\r\n");
            }
            prop_assert_eq!(read(&bytes, piece), (sent.into_iter().map(|it| it.0).collect(), None));
        }
    }
}
