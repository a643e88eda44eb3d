//! Makes a call on whichever member answers.

use std::time::{Duration, Instant};

use http::uri::PathAndQuery;
use prost::Message;
use tokio::runtime::{Builder, Runtime};
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Request, Streaming};
use tonic_prost::ProstCodec;

use crate::wire::{Lease, Login, Number, Token, Watch, WatchAnswer, WatchRequest};
use crate::{KeyValue, Members, Range, Rows, Status, Txn, TxnAnswer};

/// The pause once every member has failed.
const ROUND_PAUSE: Duration = Duration::from_millis(100);

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No member served it in time. It may yet take effect.
    #[error("no member serves; at {url}: {cause}")]
    Away {
        /// The last that was tried.
        url: String,
        /// What happened there.
        cause: String,
    },
    /// Its database has reached its quota, and takes nothing until an operator says so.
    #[error("it has raised its NOSPACE alarm")]
    Full,
    /// For a reason that trying again won't change.
    #[error("it refused: {0}")]
    Refused(String),
}

/// How long a call may take.
#[derive(Clone, Copy)]
pub struct Patience {
    /// At one member.
    pub attempt: Duration,
    /// No attempt begins after this.
    pub total: Duration,
}

/// One connection, which moves on to the next member when its own fails. A call is then sent again, so it may take
/// effect twice. The calling thread does all the work: nothing runs between calls.
pub struct Client {
    members: Members,
    patience: Patience,
    at: usize,
    session: Option<Session>,
    runtime: Runtime,
}

struct Session {
    grpc: Grpc<Channel>,
    token: Option<AsciiMetadataValue>,
}

impl Client {
    /// It connects at its first call.
    pub fn new(members: Members, patience: Patience) -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { members, patience, at: 0, session: None, runtime })
    }

    /// Reads keys. It sees every write that ended before it began.
    pub fn range(&mut self, range: &Range) -> Result<Rows, Error> {
        self.call("/etcdserverpb.KV/Range", range)
    }

    /// Takes some steps as one.
    pub fn txn(&mut self, txn: &Txn) -> Result<TxnAnswer, Error> {
        self.call("/etcdserverpb.KV/Txn", txn)
    }

    /// Drops the history before a revision, of every key in etcd.
    pub fn compact(&mut self, revision: i64) -> Result<(), Error> {
        match self.call("/etcdserverpb.KV/Compact", &Number { number: revision }) {
            Err(Error::Refused(why)) if why.contains("has been compacted") => Ok(()),
            other => other,
        }
    }

    /// Whether a revision can still be read. `key` is any that this user may read.
    pub fn has_revision(&mut self, key: &[u8], revision: i64) -> Result<bool, Error> {
        match self.range(&Range { from: key.into(), revision, keys_only: true, ..Range::default() }) {
            Err(Error::Refused(why)) if why.contains("has been compacted") => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Gives a new lease's id. etcd may make it longer than this.
    pub fn grant(&mut self, time: Duration) -> Result<i64, Error> {
        let seconds = Number { number: time.as_secs() as i64 };
        self.call("/etcdserverpb.Lease/LeaseGrant", &seconds).map(|lease: Lease| lease.id)
    }

    /// Starts a lease's time anew. Returns false if it had ended.
    pub fn renew(&mut self, lease: i64) -> Result<bool, Error> {
        // A stream of one request and one answer is the same on the wire as a plain call.
        self.call("/etcdserverpb.Lease/LeaseKeepAlive", &Number { number: lease })
            .map(|it: Lease| it.seconds > 0)
    }

    /// Ends a lease, and so deletes its keys.
    pub fn revoke(&mut self, lease: i64) -> Result<(), Error> {
        self.call("/etcdserverpb.Lease/LeaseRevoke", &Number { number: lease })
    }

    /// Of the member that answers.
    pub fn status(&mut self) -> Result<Status, Error> {
        self.call("/etcdserverpb.Maintenance/Status", &())
    }

    /// Goes through the history that is kept of the keys from `from` and below `to`, and gives the first change that
    /// `is_wanted`. If there is none, it waits for one until its patience is over.
    pub fn find_change(
        &mut self,
        from: &[u8],
        to: &[u8],
        is_wanted: impl Fn(&KeyValue) -> bool,
    ) -> Result<KeyValue, Error> {
        self.exchange(async |session| {
            let mut watch = Watch { from: from.into(), to: to.into(), revision: 1 };
            loop {
                let mut answers = session.watch(watch.clone()).await?;
                watch.revision = loop {
                    let answer = answers.message().await?;
                    let answer = answer.ok_or_else(|| tonic::Status::unavailable("it ended a watch"))?;
                    if answer.compacted > 0 {
                        break answer.compacted + 1;
                    } else if answer.canceled {
                        return Err(tonic::Status::aborted(answer.reason));
                    }
                    if let Some(row) = answer.events.into_iter().filter_map(|it| it.row).find(&is_wanted) {
                        return Ok(row);
                    }
                };
            }
        })
    }

    fn call<Q, A>(&mut self, path: &'static str, request: &Q) -> Result<A, Error>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        self.exchange(async |session| session.call(path, request.clone()).await)
    }

    fn exchange<A>(
        &mut self,
        talk: impl AsyncFn(&mut Session) -> Result<A, tonic::Status>,
    ) -> Result<A, Error> {
        let (began, count, mut failures) = (Instant::now(), self.members.endpoints.len(), 0);
        loop {
            let is_fresh = self.session.is_none();
            let status = match self.attempt(&talk) {
                Ok(answer) => return Ok(answer),
                Err(status) => status,
            };
            let cause = std::error::Error::source(&status).map_or(status.message().into(), causes);
            match status.code() {
                _ if cause.contains("database space exceeded") => return Err(Error::Full),
                // A token expires, and a change of users or roles outdates it.
                Code::Unauthenticated | Code::InvalidArgument if !is_fresh && is_about_token(&cause) => {
                    self.session = None;
                    continue;
                }
                Code::Unavailable
                | Code::DeadlineExceeded
                | Code::Cancelled
                | Code::Unknown
                | Code::Internal => {}
                Code::ResourceExhausted if cause.contains("too many requests") => {}
                // Another member may be whole.
                _ if cause.contains("learner") || status.code() == Code::DataLoss => {}
                _ => return Err(Error::Refused(cause)),
            }
            let url = self.members.endpoints[self.at].0.clone();
            (self.session, self.at, failures) = (None, (self.at + 1) % count, failures + 1);
            if began.elapsed() >= self.patience.total {
                return Err(Error::Away { url, cause });
            }
            if failures % count == 0 {
                std::thread::sleep(ROUND_PAUSE);
            }
        }
    }

    fn attempt<A>(
        &mut self,
        talk: &impl AsyncFn(&mut Session) -> Result<A, tonic::Status>,
    ) -> Result<A, tonic::Status> {
        let Self { members, patience, at, session, runtime } = self;
        let exchange = async {
            let session = match session {
                Some(session) => session,
                None => session.insert(Session::open(members, *at).await?),
            };
            talk(session).await
        };
        let answer = runtime.block_on(async { tokio::time::timeout(patience.attempt, exchange).await });
        answer.unwrap_or_else(|_| Err(tonic::Status::deadline_exceeded("it did not answer in time")))
    }
}

impl Session {
    async fn open(members: &Members, at: usize) -> Result<Self, tonic::Status> {
        let channel = members.endpoints[at].1.connect().await;
        let grpc = Grpc::new(channel.map_err(|error| tonic::Status::unavailable(causes(&error)))?);
        let mut session = Self { grpc: grpc.max_decoding_message_size(usize::MAX), token: None };
        if let Some(login) = &members.login {
            match session.call::<Login, Token>("/etcdserverpb.Auth/Authenticate", login.clone()).await {
                Ok(answer) => session.token = answer.token.parse().ok(),
                // So that masters can be given their password before etcd asks for it.
                Err(status) if status.message().contains("authentication is not enabled") => {}
                Err(status) => return Err(status),
            }
        }
        Ok(session)
    }

    async fn call<Q, A>(&mut self, path: &'static str, request: Q) -> Result<A, tonic::Status>
    where
        Q: Message + 'static,
        A: Message + Default + 'static,
    {
        let (request, path) = (self.prepare(request).await?, PathAndQuery::from_static(path));
        Ok(self.grpc.unary(request, path, ProstCodec::default()).await?.into_inner())
    }

    async fn watch(&mut self, watch: Watch) -> Result<Streaming<WatchAnswer>, tonic::Status> {
        let request = self.prepare(WatchRequest { create: Some(watch) }).await?;
        let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
        Ok(self.grpc.server_streaming(request, path, ProstCodec::default()).await?.into_inner())
    }

    async fn prepare<Q>(&mut self, request: Q) -> Result<Request<Q>, tonic::Status> {
        let mut request = Request::new(request);
        // A member that is cut off from the others then says so at once.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        self.token.clone().map(|token| request.metadata_mut().insert("token", token));
        self.grpc.ready().await.map_err(|error| tonic::Status::unavailable(causes(&error)))?;
        Ok(request)
    }
}

fn is_about_token(message: &str) -> bool {
    ["auth token", "auth store", "user name is empty"].iter().any(|words| message.contains(words))
}

/// The outer errors of tonic and hyper say only that the transport failed.
pub(crate) fn causes(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
