//! A request whose socket is the caller's own, and of whose answer only the status matters. It is the protocol part of
//! the one [client](super::client), which does no I/O.

use std::io;
use std::net::SocketAddr;

use hyper::Request;
use hyper::header::{CONNECTION, USER_AGENT};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use ureq_proto::client::Call;

/// How much of an answer has its status, as in `HTTP/1.1 200`.
pub const STATUS_BYTES: usize = 12;
/// The visible characters that a request's target can't have.
const UNSAFE: &AsciiSet = &CONTROLS.add(b'"').add(b'<').add(b'>').add(b'`');

/// The bytes of a `GET`, after which the server closes the connection.
pub fn request(address: SocketAddr, path: &str) -> io::Result<Vec<u8>> {
    let uri = format!("http://{address}{}", utf8_percent_encode(path, UNSAFE));
    let mut bytes = vec![0; uri.len() + 256];
    let request = Request::get(uri).header(USER_AGENT, "kaon").header(CONNECTION, "close").body(());
    let call = Call::new(request.map_err(io::Error::other)?).map_err(io::Error::other)?;
    let length = call.proceed().write(&mut bytes).map_err(io::Error::other)?;
    bytes.truncate(length);
    Ok(bytes)
}

/// The status in the first [`STATUS_BYTES`] of an answer, if that is HTTP.
pub fn status(head: &[u8]) -> Option<u16> {
    Some(ureq_proto::parser::try_parse_partial_response::<0>(head).ok()??.status().as_u16())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_visible_path_makes_a_whole_request() {
        let path = String::from_iter(['/', '?'].into_iter().chain('!'..='~'));
        for path in [&*path, &path.replace('?', "")] {
            let request = String::from_utf8(request("[::1]:80".parse().unwrap(), path).unwrap()).unwrap();
            assert!(request.starts_with("GET /") && request.ends_with("\r\n\r\n"), "{request}");
            assert!(request.contains("host: [::1]"), "{request}");
        }
    }

    #[test]
    fn a_status_is_read_from_the_start_of_an_answer() {
        let heads: [&[u8]; 4] = [b"HTTP/1.1 204", b"HTTP/1.0 503", b"HTTP/1.1 2", b"SSH-2.0-Open"];
        assert_eq!(heads.map(status), [Some(204), Some(503), None, None]);
    }
}
