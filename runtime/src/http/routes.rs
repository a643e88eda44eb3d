//! What an HTTP port serves: `/health` to anyone, and `/metrics` and JSON pages to those who show a token.
//! Anything else goes to its handler, if it has one.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, AUTHORIZATION, CONTENT_TYPE, WWW_AUTHENTICATE};
use hyper::{Method, Request, Response, StatusCode};

use super::handler::{BearerToken, HttpHandler};
use crate::net::tls;

/// The pages of one port. Clones share them. The lock is held only for a lookup or a swap.
#[derive(Clone, Default)]
pub struct HttpRoutes(Arc<Mutex<RouteTable>>);

type PageRenderer = Arc<dyn Fn() -> Bytes + Send + Sync>;

#[derive(Default)]
struct RouteTable {
    readers: Vec<String>,
    pages: BTreeMap<&'static str, PageRenderer>,
    handler: Option<HttpHandler>,
}

impl HttpRoutes {
    /// Sets who may read the pages, by the [fingerprints](tls::fingerprint) of their tokens.
    pub fn set_readers(&self, readers: Vec<String>) {
        self.table().readers = readers;
    }

    /// Replaces a page. A request that is being answered keeps the one that it began with.
    pub fn publish(&self, paths: &[&'static str], json: Vec<u8>) {
        let json = Bytes::from(json);
        self.publish_fresh(paths, move || json.clone());
    }

    /// Replaces a small page that is rendered for each request. `render` must not block.
    pub fn publish_fresh<B: Into<Bytes>>(
        &self,
        paths: &[&'static str],
        render: impl Fn() -> B + Send + Sync + 'static,
    ) {
        let page: PageRenderer = Arc::new(move || render().into());
        self.table().pages.extend(paths.iter().map(|&path| (path, page.clone())));
    }

    /// Sets who answers requests for all other paths.
    pub fn set_handler(&self, handler: HttpHandler) {
        self.table().handler = Some(handler);
    }

    /// The request's token, if it is a reader's.
    pub(super) fn bearer<B>(&self, request: &Request<B>) -> Option<BearerToken> {
        let authorization = request.headers().get(AUTHORIZATION)?.to_str().ok()?;
        let is_bearer = authorization.split_once(' ')?.0.eq_ignore_ascii_case("bearer");
        let token = token_in(authorization).filter(|_| is_bearer || self.takes_basic())?;
        let fingerprint = tls::fingerprint(&token);
        self.table().readers.contains(&fingerprint).then_some(BearerToken(token))
    }

    pub(super) async fn answer(
        &self,
        mut request: Request<Incoming>,
        bearer: Option<BearerToken>,
    ) -> Response<Bytes> {
        let (own, handler) = (self.own_answer(&request, bearer.is_some()), self.table().handler.clone());
        let Some(handler) = handler.filter(|_| own.status() == StatusCode::NOT_FOUND) else { return own };
        if let Some(bearer) = bearer {
            request.extensions_mut().insert(bearer);
        }
        handler.answer(request).await
    }

    fn own_answer<B>(&self, request: &Request<B>, is_known: bool) -> Response<Bytes> {
        let path = percent_encoding::percent_decode_str(request.uri().path()).decode_utf8_lossy();
        let text = |status: StatusCode| Response::builder().status(status).header(CONTENT_TYPE, "text/plain");
        let page = self.table().pages.get(&*path).cloned();
        let response = match page {
            None if !["/health", "/metrics"].contains(&&*path) => {
                text(StatusCode::NOT_FOUND).body("there is no such page\n".into())
            }
            _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
                text(StatusCode::METHOD_NOT_ALLOWED)
                    .header(ALLOW, "GET, HEAD")
                    .body("only GET is served here\n".into())
            }
            _ if path == "/health" => text(StatusCode::OK).body("ok\n".into()),
            _ if !is_known => {
                let head = text(StatusCode::UNAUTHORIZED).header(WWW_AUTHENTICATE, "Bearer");
                let head = if self.takes_basic() {
                    head.header(WWW_AUTHENTICATE, "Basic realm=\"kaon\"")
                } else {
                    head
                };
                head.body(
                    "send `Authorization: Bearer TOKEN`, with the token of the master's access.toml\n".into(),
                )
            }
            None => Response::builder()
                .header(CONTENT_TYPE, prometheus::TEXT_FORMAT)
                .body(crate::metrics::render().into()),
            Some(page) => Response::builder().header(CONTENT_TYPE, "application/json").body(page()),
        };
        response.expect("its headers are valid")
    }

    /// A browser repeats Basic credentials in requests that other sites make it send. That is harmless only with no
    /// handler, where a request changes nothing.
    fn takes_basic(&self) -> bool {
        self.table().handler.is_none()
    }

    fn table(&self) -> MutexGuard<'_, RouteTable> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The token in an `Authorization` header. With Basic authentication it is the password.
pub fn token_in(authorization: &str) -> Option<String> {
    let (scheme, rest) = authorization.split_once([' ', '='])?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return ["bearer", "token"]
            .iter()
            .any(|it| scheme.eq_ignore_ascii_case(it))
            .then(|| rest.trim().into());
    }
    let credentials = String::from_utf8(BASE64_STANDARD.decode(rest.trim()).ok()?).ok()?;
    Some(credentials.rsplit_once(':')?.1.trim().into())
}
