//! Moves the requests that `HttpRoutes` has no page for off the HTTP thread, to a blocking pool.

use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock, mpsc};

use futures_lite::AsyncReadExt;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, RETRY_AFTER};
use hyper::{Request, Response, StatusCode};

use crate::http::executor::AsyncStream;
use crate::process::blocking::{BlockingPool, PoolFull};
use crate::process::descriptors::ConnectionPurpose;

const MAX_QUEUED: usize = 64;
const MAX_BODY_BYTES: usize = 16 << 10;
const MAX_THREADS: usize = 4;

type RespondFn = Box<dyn Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync>;

/// Answers requests on other threads, so that no other request waits for them. Clones share the threads.
#[derive(Clone)]
pub struct HttpHandler {
    pool: BlockingPool,
    respond: Arc<OnceLock<RespondFn>>,
}

/// In a request's extensions: its bearer token, if that may read the pages.
#[derive(Clone)]
pub struct BearerToken(pub String);

impl Default for HttpHandler {
    fn default() -> Self {
        Self { pool: BlockingPool::new("web", MAX_THREADS, MAX_QUEUED), respond: Arc::default() }
    }
}

impl HttpHandler {
    /// Sets the function that answers requests, once. Requests wait until it is set.
    pub fn start(&self, respond: impl Fn(&Request<Bytes>) -> Response<Bytes> + Send + Sync + 'static) {
        assert!(self.respond.set(Box::new(respond)).is_ok(), "a handler is started once");
    }

    pub(super) async fn answer(&self, request: Request<Incoming>) -> Response<Bytes> {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MAX_BODY_BYTES).collect().await else {
            let why = format!("send a whole body, of at most {MAX_BODY_BYTES} bytes\n");
            return refusal(StatusCode::PAYLOAD_TOO_LARGE, why);
        };
        self.ask(Request::from_parts(head, body.to_bytes())).await.unwrap_or_else(|| {
            let mut response = refusal(StatusCode::SERVICE_UNAVAILABLE, format!("{PoolFull}\n"));
            response.headers_mut().insert(RETRY_AFTER, 1.into());
            response
        })
    }

    /// Returns `None` if the queue is full or descriptors are short.
    async fn ask(&self, request: Request<Bytes>) -> Option<Response<Bytes>> {
        // Closing `done` wakes the executor, through a socket like any other.
        let (wait_for_done, done) = UnixStream::pair().ok()?;
        if !ConnectionPurpose::Cluster.may_keep(&done) {
            return None;
        }
        let (reply, response) = mpsc::sync_channel(1);
        let respond = self.respond.clone();
        let work = move || {
            // It fails only when the peer has left.
            let _ = reply.try_send(respond.wait()(&request));
            drop(done);
        };
        self.pool.spawn(work).ok()?;
        AsyncStream::new(wait_for_done.into()).read(&mut [0]).await.ok()?;
        response.try_recv().ok()
    }
}

fn refusal(status: StatusCode, why: String) -> Response<Bytes> {
    let response = Response::builder().status(status).header(CONTENT_TYPE, "text/plain");
    response.body(why.into()).expect("its headers are valid")
}

#[cfg(test)]
mod tests {
    use futures_lite::future::poll_once;

    use super::*;

    #[test]
    fn a_full_queue_refuses_at_once_and_those_in_it_are_still_answered() {
        let handler = HttpHandler::default();
        crate::http::executor::AsyncExecutor::new().unwrap().run(async move {
            let mut waiting = Vec::new();
            loop {
                let mut asked = Box::pin(handler.ask(Request::new(waiting.len().to_string().into())));
                if let Some(response) = poll_once(&mut asked).await {
                    assert!(response.is_none());
                    break;
                }
                waiting.push(asked);
            }
            assert!((MAX_QUEUED..=MAX_QUEUED + MAX_THREADS).contains(&waiting.len()));
            handler.start(|request| Response::new(request.body().clone()));
            for (number, asked) in waiting.into_iter().enumerate() {
                assert_eq!(asked.await.unwrap().body(), &number.to_string());
            }
        });
    }
}
