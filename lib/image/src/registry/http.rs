//! Requests, and the rules on where they may go. No error quotes a URL, whose query may be a secret.

use std::io::Read;
use std::net::IpAddr;

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use kaon_runtime::http::{ClientConfig, Trust, client};
use ureq::http::{Method, Response, Uri};
use ureq::{Agent, Body};

use super::retry::{self, RequestFailure};
use crate::error::printable;
use crate::{ImageError, limits};

const MAX_REDIRECTS: usize = 10;

pub(super) struct RegistryHttp {
    /// Goes through the environment's proxy, if it has one.
    remote: Agent,
    local: Agent,
    /// Only a registry on this host may be plain HTTP, or send kaon on to something that is.
    is_local: bool,
    has_connected: AtomicBool,
}

pub(super) struct RegistryResponse {
    pub response: Response<Body>,
    /// Where it came from, after redirects.
    pub url: Uri,
}

fn with_timeouts(config: ClientConfig, timeout: Duration) -> ClientConfig {
    config
        .timeout_resolve(Some(timeout))
        .timeout_connect(Some(timeout))
        .timeout_recv_response(Some(timeout))
        .timeout_per_read(Some(timeout))
        .timeout_per_write(Some(timeout))
}

/// The content of any HTTP or HTTPS URL, after redirects.
pub fn download(url: &str) -> std::io::Result<impl Read + use<>> {
    let agent = client(Trust::SystemRoots, |config| {
        with_timeouts(config, Duration::from_secs(60))
            .max_redirects(MAX_REDIRECTS as u32)
            .http_status_as_error(true)
    });
    Ok(agent.get(url).call().map_err(ureq::Error::into_io)?.into_body().into_reader())
}

impl RegistryHttp {
    pub fn new(registry: &Uri, timeout: Duration) -> RegistryHttp {
        RegistryHttp {
            remote: client(Trust::SystemRoots, |config| with_timeouts(config, timeout)),
            local: client(Trust::SystemRoots, |config| with_timeouts(config, timeout).proxy(None)),
            is_local: is_loopback(registry),
            has_connected: false.into(),
        }
    }

    /// `base`, which is HTTPS, or its plain form if it is on this host and doesn't speak TLS.
    pub fn detect_scheme(&self, base: String) -> String {
        let is_plain = self.is_local
            && match self.local.get(&base).call() {
                Ok(_) | Err(ureq::Error::Timeout(_)) => false,
                Err(ureq::Error::Rustls(cause)) => !matches!(cause, rustls::Error::InvalidCertificate(_)),
                Err(ureq::Error::Io(cause)) => {
                    !matches!(cause.downcast(), Ok(rustls::Error::InvalidCertificate(_)))
                }
                Err(_) => true,
            };
        if is_plain { base.replacen("https", "http", 1) } else { base }
    }

    /// Whether any host has taken a connection, even if that then broke.
    pub fn has_connected(&self) -> bool {
        self.has_connected.load(Ordering::Relaxed)
    }

    /// Asks for the bytes from `offset`, and follows redirects. `authorization` goes only to the scheme, host and port
    /// of `first`.
    pub fn send(
        &self,
        method: &Method,
        first: &Uri,
        accept: &str,
        offset: u64,
        authorization: Option<&str>,
    ) -> Result<RegistryResponse, RequestFailure> {
        let mut url = first.clone();
        for _ in 0..=MAX_REDIRECTS {
            let agent = self.agent(&url)?;
            let request = if method == Method::HEAD { agent.head(&url) } else { agent.get(&url) };
            let mut request = request.header("accept", accept);
            if offset > 0 {
                request = request.header("range", format!("bytes={offset}-"));
            }
            if let Some(authorization) = authorization.filter(|_| same_origin(first, &url)) {
                request = request.header("authorization", authorization);
            }
            let response = self.receive(&url, request.call())?;
            if !matches!(response.status().as_u16(), 301 | 302 | 303 | 307 | 308) {
                return Ok(RegistryResponse { response, url });
            }
            let location = response.headers().get("location").and_then(|location| location.to_str().ok());
            let next = location.and_then(|location| join(&url, location));
            url = next.ok_or_else(|| bad_answer(&url, "redirects to something that is not a URL"))?;
        }
        Err(bad_answer(first, "redirects without end").into())
    }

    pub fn post(&self, url: &Uri, form: &[(&str, &str)]) -> Result<RegistryResponse, RequestFailure> {
        let sent = self.agent(url)?.post(url).send_form(form.iter().copied());
        Ok(RegistryResponse { response: self.receive(url, sent)?, url: url.clone() })
    }

    /// A status that says to come back later is a failure.
    fn receive(
        &self,
        url: &Uri,
        sent: Result<Response<Body>, ureq::Error>,
    ) -> Result<Response<Body>, RequestFailure> {
        use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
        let has_connected = match &sent {
            Err(ureq::Error::Io(cause)) => {
                matches!(cause.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
            }
            other => other.is_ok(),
        };
        self.has_connected.fetch_or(has_connected, Ordering::Relaxed);
        let response = sent.map_err(|cause| unreachable(url, cause))?;
        if !retry::is_transient(response.status().as_u16()) {
            return Ok(response);
        }
        let asked = retry::retry_after(response.headers());
        let when = asked.map_or("later".into(), |time| format!("in {} s", time.as_secs()));
        Err(RequestFailure::Transient(
            bad_answer(url, &format!("answers {}; try again {when}", response.status())),
            asked,
        ))
    }

    fn agent(&self, url: &Uri) -> Result<&Agent, ImageError> {
        match (url.scheme_str(), is_loopback(url)) {
            (Some("https"), false) => Ok(&self.remote),
            (Some("https"), true) => Ok(&self.local),
            (Some("http"), true) if self.is_local => Ok(&self.local),
            _ => Err(bad_answer(
                url,
                "is where the registry sends kaon, but not by HTTPS; mend the registry's URLs",
            )),
        }
    }
}

impl RegistryResponse {
    pub fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    pub fn bad(&self, what: &str) -> ImageError {
        bad_answer(&self.url, what)
    }

    pub fn document(self) -> Result<Vec<u8>, RequestFailure> {
        let mut json = Vec::new();
        let mut reader = self.response.into_body().into_reader().take(limits::DOCUMENT_BYTES.max + 1);
        reader.read_to_end(&mut json).map_err(|cause| unreachable(&self.url, cause.into()))?;
        limits::DOCUMENT_BYTES
            .check(json.len())
            .map_err(|fault| fault.at(format!("the answer of {}", host(&self.url))))?;
        Ok(json)
    }

    /// The error for a status that has no meaning of its own. The body is left out: it may echo a secret.
    pub fn unexpected(&self) -> ImageError {
        self.bad(&format!("answers {}; check that it is an OCI registry", self.response.status()))
    }
}

pub(super) fn same_origin(one: &Uri, other: &Uri) -> bool {
    let port = |url: &Uri| url.port_u16().unwrap_or(if url.scheme_str() == Some("http") { 80 } else { 443 });
    let origin = |url: &Uri| (url.scheme().cloned(), url.host().map(str::to_ascii_lowercase), port(url));
    origin(one) == origin(other)
}

pub(super) fn bad_answer(url: &Uri, what: &str) -> ImageError {
    ImageError::BadAnswer { host: host(url), what: what.into() }
}

/// What `location` means in an answer from `base`.
pub(super) fn join(base: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let has_scheme = location.split(['/', '?', '#']).next()?.contains(':');
    let whole = match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        [b'?', ..] => format!("{scheme}://{authority}{}{location}", base.path()),
        _ => format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    whole
        .parse()
        .ok()
        .filter(|url: &Uri| url.scheme().is_some() && url.host().is_some_and(|host| !host.is_empty()))
}

fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default();
    host.eq_ignore_ascii_case("localhost")
        || host.trim_matches(['[', ']']).parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

fn host(url: &Uri) -> String {
    let port = url.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    printable(&format!("{}{port}", url.host().unwrap_or_default()))
}

fn unreachable(url: &Uri, cause: ureq::Error) -> RequestFailure {
    let is_transient = match &cause {
        ureq::Error::Io(cause) => !cause.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()),
        ureq::Error::Timeout(_)
        | ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::ConnectProxyFailed(_)
        | ureq::Error::Protocol(_) => true,
        _ => false,
    };
    let mut cause = match cause {
        ureq::Error::Io(cause) => cause.to_string(),
        ureq::Error::Timeout(_) => "it doesn't answer in time".into(),
        ureq::Error::BadUri(_) => "its URL is not valid".into(),
        cause => cause.to_string(),
    };
    if cause.contains("UnknownIssuer") {
        cause += "; add its authority to this host's trust roots, or set SSL_CERT_FILE";
    }
    let error = ImageError::Unreachable { host: host(url), cause: printable(&cause) };
    if is_transient { RequestFailure::Transient(error, None) } else { RequestFailure::Final(error) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_location_gives_a_whole_url_or_none(location in "(https?:)?[a1/:@?#.\\[\\] é%]{0,10}") {
            if let Some(url) = join(&"https://a.test/v2/".parse().unwrap(), &location) {
                prop_assert!(url.scheme().is_some() && !host(&url).is_empty());
            }
        }
    }

    #[test]
    fn plain_http_is_only_for_loopback_from_loopback() {
        let allows = |registry: &str, url: &str| {
            RegistryHttp::new(&registry.parse().unwrap(), Duration::MAX).agent(&url.parse().unwrap()).is_ok()
        };
        assert!(allows("https://localhost:5000/", "http://[::1]:1/"));
        assert!(allows("https://a.test/", "https://b.test/"));
        assert!(!allows("https://localhost:5000/", "http://a.test/"));
        assert!(!allows("https://a.test/", "http://a.test/"));
        assert!(!allows("https://a.test/", "http://127.0.0.1/"));
        assert!(!allows("https://127.0.0.1.a.test/", "http://127.0.0.1.a.test/"));
    }

    #[test]
    fn a_location_may_be_relative() {
        let base = "https://a.test:1/v2/x?q".parse().unwrap();
        for (location, url) in [
            ("http://b.test/y", "http://b.test/y"),
            ("//b.test/y", "https://b.test/y"),
            ("/y?u=http://c", "https://a.test:1/y?u=http://c"),
            ("y", "https://a.test:1/v2/y"),
        ] {
            assert_eq!(join(&base, location).unwrap().to_string(), url);
        }
    }
}
