//! Passes an HTTP request on to another daemon. It blocks.

use std::io;
use std::net::SocketAddr;
use std::time::Instant;

use ureq::http::header::{CONNECTION, CONTENT_LENGTH, EXPECT, HeaderMap, TRANSFER_ENCODING};
use ureq::http::{Request, Response};

use super::client::{Trust, client};

/// Uses TLS if there is a certificate. It reads the whole response, which must therefore not be a stream.
pub fn forward(
    request: &Request<Vec<u8>>,
    address: SocketAddr,
    certificate: Option<&str>,
    deadline: Instant,
) -> io::Result<Response<Vec<u8>>> {
    let (scheme, trust) = match certificate {
        Some(certificate) => ("https", Trust::Cluster(certificate)),
        None => ("http", Trust::PlainHttp),
    };
    let timeout = deadline.saturating_duration_since(Instant::now());
    // An empty value keeps `ureq` from adding a header that the request didn't have.
    let client = client(trust, |config| {
        config
            .proxy(None)
            .timeout_global(Some(timeout))
            .allow_non_standard_methods(true)
            .user_agent("")
            .accept("")
    });
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    let head = Request::builder().method(request.method()).uri(format!("{scheme}://{address}{path}"));
    let mut outgoing = head.body(request.body().as_slice()).map_err(io::Error::other)?;
    outgoing.headers_mut().clone_from(request.headers());
    remove_framing(outgoing.headers_mut());

    let (mut head, mut body) = client.run(outgoing).map_err(ureq::Error::into_io)?.into_parts();
    remove_framing(&mut head.headers);
    let body = body.with_config().limit(u64::MAX).read_to_vec().map_err(ureq::Error::into_io)?;
    Ok(Response::from_parts(head, body))
}

/// Removes the headers that describe one connection, and not the message.
fn remove_framing(headers: &mut HeaderMap) {
    for name in [CONNECTION, CONTENT_LENGTH, EXPECT, TRANSFER_ENCODING] {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpListener;
    use std::time::Duration;

    use super::*;
    use crate::net::tls::TlsIdentity;

    /// Answers one request that ends with `end`. The response's body is that request.
    fn echo_server(identity: &TlsIdentity, end: &'static str) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        let tls = rustls::ServerConnection::new(identity.server().unwrap()).unwrap();
        std::thread::spawn(move || -> io::Result<()> {
            let mut stream = rustls::StreamOwned::new(tls, listener.accept()?.0);
            let mut request = String::new();
            while !request.ends_with(end) {
                let mut byte = [0];
                stream.read_exact(&mut byte)?;
                request.push(byte[0].into());
            }
            write!(stream, "HTTP/1.1 409 Conflict\r\nContent-Length: {}\r\n\r\n{request}", request.len())
        });
        address
    }

    fn deadline() -> Instant {
        Instant::now() + Duration::from_secs(20)
    }

    #[test]
    fn any_request_reaches_the_holder_of_the_certificate_and_any_status_comes_back() {
        let identity = TlsIdentity::generate();
        for method in ["GET", "POST", "DELETE"] {
            for (body, end) in [("", "\r\n\r\n"), ("{}", "{}")] {
                let head = Request::builder().method(method).uri("/v2/apps?a=b").header("host", "standby");
                let request = head.body(body.into()).unwrap();
                let address = echo_server(&identity, end);
                let response = forward(&request, address, Some(&identity.certificate), deadline()).unwrap();
                assert_eq!(response.status(), 409);
                assert!(response.headers().is_empty());
                let seen = String::from_utf8(response.into_body()).unwrap();
                assert!(seen.starts_with(&format!("{method} /v2/apps?a=b HTTP/1.1\r\n")), "{seen}");
                assert!(seen.contains("host: standby\r\n") && !seen.contains("accept"), "{seen}");
            }
        }
    }

    #[test]
    fn a_server_with_another_certificate_gets_no_request() {
        let address = echo_server(&TlsIdentity::generate(), "\r\n\r\n");
        let certificate = TlsIdentity::generate().certificate;
        let error = forward(&Request::default(), address, Some(&certificate), deadline()).unwrap_err();
        assert!(error.to_string().contains("certificate"), "{error}");
    }
}
