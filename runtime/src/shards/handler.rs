//! The way from a shard to the threads that answer what a [`HttpRoutes`](super::site::HttpRoutes) has no page for.

use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};

use futures_lite::AsyncReadExt;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Bytes, Incoming};
use hyper::header::{CONTENT_TYPE, RETRY_AFTER};
use hyper::{Request, Response, StatusCode};

use super::backend::Stream;
use super::descriptors::Purpose;

const MOST_QUEUED: usize = 64;
const MOST_BODY_BYTES: usize = 16 << 10;

/// Takes requests off a shard, which never waits for it.
#[derive(Clone)]
pub struct Handler(SyncSender<Visit>);

/// The other end of a [`Handler`], which any number of threads may serve.
#[derive(Clone)]
pub struct Visits(Arc<Mutex<Receiver<Visit>>>);

/// Among a request's extensions: its bearer token, if that is a reader's.
#[derive(Clone)]
pub struct Bearer(pub String);

struct Visit {
    request: Request<Bytes>,
    reply: SyncSender<Response<Bytes>>,
    /// Closing it wakes the shard. Like mail, that goes through the back end, and not through a waker on another thread.
    _chime: UnixStream,
}

impl Handler {
    /// Both ends of a bounded queue.
    pub fn new() -> (Self, Visits) {
        let (sender, receiver) = mpsc::sync_channel(MOST_QUEUED);
        (Self(sender), Visits(Arc::new(Mutex::new(receiver))))
    }

    pub(super) async fn answer(&self, request: Request<Incoming>) -> Response<Bytes> {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MOST_BODY_BYTES).collect().await else {
            let why = format!("send a whole body, of at most {MOST_BODY_BYTES} bytes\n");
            return refusal(StatusCode::PAYLOAD_TOO_LARGE, why);
        };
        self.ask(Request::from_parts(head, body.to_bytes())).await.unwrap_or_else(|| {
            let why = "too many requests are waiting; try again in a second\n";
            let mut response = refusal(StatusCode::SERVICE_UNAVAILABLE, why.into());
            response.headers_mut().insert(RETRY_AFTER, 1.into());
            response
        })
    }

    async fn ask(&self, request: Request<Bytes>) -> Option<Response<Bytes>> {
        let ((ours, theirs), (reply, answer)) = (UnixStream::pair().ok()?, mpsc::sync_channel(1));
        Purpose::Cluster.may_keep(&theirs).then_some(())?;
        self.0.try_send(Visit { request, reply, _chime: theirs }).ok()?;
        Stream::new(ours.into()).read(&mut [0]).await.ok()?;
        answer.try_recv().ok()
    }
}

impl Visits {
    /// Answers requests on this thread, until every [`Handler`] is gone.
    pub fn serve(&self, mut answer: impl FnMut(&Request<Bytes>) -> Response<Bytes>) {
        while let Some(visit) = self.next() {
            // It fails only when the peer has left.
            let _ = visit.reply.try_send(answer(&visit.request));
        }
    }

    fn next(&self) -> Option<Visit> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).recv().ok()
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
        let (handler, visits) = Handler::new();
        crate::shards::backend::Executor::new().unwrap().run(async move {
            let ask = |number: usize| Box::pin(handler.ask(Request::new(number.to_string().into())));
            let mut waiting = Vec::from_iter((0..MOST_QUEUED).map(ask));
            for asked in &mut waiting {
                assert!(poll_once(asked).await.is_none());
            }
            assert!(matches!(poll_once(ask(MOST_QUEUED)).await, Some(None)));
            std::thread::spawn(move || visits.serve(|request| Response::new(request.body().clone())));
            for (number, asked) in waiting.into_iter().enumerate() {
                assert_eq!(asked.await.unwrap().body(), &number.to_string());
            }
        });
    }
}
