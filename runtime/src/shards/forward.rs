//! Passes an HTTP request on to another daemon. It blocks.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Instant;

use hyper::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HeaderName, TRANSFER_ENCODING};
use hyper::{Request, Response};

use crate::wire::Wire;
use crate::{Link, LinkError, tls};

/// Those that are about one connection, and not about the message.
const FRAMING: [HeaderName; 4] = [CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING];

/// With a certificate, it speaks TLS. The answer must not be a stream.
pub fn forward(
    request: &Request<Vec<u8>>,
    address: SocketAddr,
    certificate: Option<&str>,
    deadline: Instant,
) -> Result<Response<Vec<u8>>, LinkError> {
    let socket = TcpStream::connect_timeout(&address, deadline.saturating_duration_since(Instant::now()))?;
    let wire = certificate.map(tls::connect).transpose()?.map(Wire::with_tls).unwrap_or_default();
    let mut link = Link::new(socket.into(), wire, address.to_string());
    let (out, body) = (&mut link.wire.outbox, request.body());
    write!(out, "{} {} HTTP/1.1\r\n", request.method(), request.uri())?;
    for (name, value) in request.headers().iter().filter(|(name, _)| !FRAMING.contains(name)) {
        out.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    write!(out, "Connection: close\r\nContent-Length: {}\r\n\r\n", body.len())?;
    out.extend(body);
    loop {
        match link.wait(None, Some(deadline)) {
            Ok(_) => {}
            Err(LinkError::Closed) => break,
            Err(error) => return Err(error),
        }
    }
    let is_whole = |length, body: &[u8]| request.method() == "HEAD" || length == body.len();
    read(link.wire.inbox.waiting(), is_whole)
        .ok_or_else(|| io::Error::other("its answer was cut short").into())
}

fn read(bytes: &[u8], is_whole: impl Fn(usize, &[u8]) -> bool) -> Option<Response<Vec<u8>>> {
    let mut headers = [httparse::EMPTY_HEADER; 32];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(end) = head.parse(bytes).ok()? else { return None };
    let response =
        head.headers.iter().fold(Response::builder(), |it, header| it.header(header.name, header.value));
    let mut response = response.status(head.code?).body(bytes[end..].to_vec()).ok()?;
    let length = response.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()?;
    FRAMING.iter().for_each(|name| _ = response.headers_mut().remove(name));
    is_whole(length, response.body()).then_some(response)
}
