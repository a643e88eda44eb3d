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

use crate::etcdserverpb::{
    AuthenticateResponse, CompactionRequest, KeyValue, LeaseGrantRequest, LeaseGrantResponse,
    LeaseKeepAliveRequest, LeaseKeepAliveResponse, LeaseRevokeRequest, RangeRequest, RangeResponse,
    StatusResponse, TxnRequest, TxnResponse, WatchCreateRequest, WatchRequest, WatchResponse,
};
use crate::members::{EtcdMembers, root_cause};

/// The pause once every member has failed.
const ROUND_PAUSE: Duration = Duration::from_millis(100);

/// The least time that a login gets. etcd checks the password with bcrypt, which is slow on a busy host.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(10);
const STATUS_PATH: &str = "/etcdserverpb.Maintenance/Status";

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EtcdError {
    /// No member served it in time. It may yet take effect.
    #[error("no member serves; at {url}: {cause}")]
    Unreachable {
        /// The last member that was tried.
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
pub struct EtcdTimeouts {
    /// At one member.
    pub attempt: Duration,
    /// No attempt begins after this.
    pub total: Duration,
}

/// One connection, which moves on to the next member when its own fails. A call is then sent again, so it may take
/// effect twice. The calling thread does all the work: nothing runs between calls.
pub struct EtcdClient {
    members: EtcdMembers,
    timeouts: EtcdTimeouts,
    member_index: usize,
    session: Option<GrpcSession>,
    runtime: Runtime,
}

struct GrpcSession {
    grpc: Grpc<Channel>,
    token: Option<AsciiMetadataValue>,
}

impl EtcdClient {
    /// It connects at its first call.
    pub fn new(members: EtcdMembers, timeouts: EtcdTimeouts) -> std::io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        Ok(Self { members, timeouts, member_index: 0, session: None, runtime })
    }

    /// Reads keys. It sees every write that ended before it began.
    pub fn range(&mut self, range: &RangeRequest) -> Result<RangeResponse, EtcdError> {
        self.call("/etcdserverpb.KV/Range", range)
    }

    /// Runs a transaction.
    pub fn txn(&mut self, txn: &TxnRequest) -> Result<TxnResponse, EtcdError> {
        self.call("/etcdserverpb.KV/Txn", txn)
    }

    /// Drops the history before a revision, of every key in etcd.
    pub fn compact(&mut self, revision: i64) -> Result<(), EtcdError> {
        match self.call("/etcdserverpb.KV/Compact", &CompactionRequest { revision }) {
            Err(EtcdError::Refused(why)) if why.contains("has been compacted") => Ok(()),
            other => other,
        }
    }

    /// Whether a revision can still be read. `key` is any that this user may read.
    pub fn has_revision(&mut self, key: &[u8], revision: i64) -> Result<bool, EtcdError> {
        match self.range(&RangeRequest {
            key: key.into(),
            revision,
            keys_only: true,
            ..RangeRequest::default()
        }) {
            Err(EtcdError::Refused(why)) if why.contains("has been compacted") => Ok(false),
            other => other.map(|_| true),
        }
    }

    /// Makes a lease, and returns its id. etcd may give it a longer time to live.
    pub fn grant(&mut self, ttl: Duration) -> Result<i64, EtcdError> {
        let request = LeaseGrantRequest { ttl: ttl.as_secs() as i64 };
        let response: LeaseGrantResponse = self.call("/etcdserverpb.Lease/LeaseGrant", &request)?;
        Ok(response.id)
    }

    /// Restarts a lease's time to live. Returns false if the lease has expired.
    pub fn renew(&mut self, id: i64) -> Result<bool, EtcdError> {
        // A stream of one request and one response is the same on the wire as a unary call.
        let response: LeaseKeepAliveResponse =
            self.call("/etcdserverpb.Lease/LeaseKeepAlive", &LeaseKeepAliveRequest { id })?;
        Ok(response.ttl > 0)
    }

    /// Ends a lease, and so deletes its keys.
    pub fn revoke(&mut self, id: i64) -> Result<(), EtcdError> {
        self.call("/etcdserverpb.Lease/LeaseRevoke", &LeaseRevokeRequest { id })
    }

    /// The bytes in use in the database of the member that answers, history included.
    pub fn used_bytes(&mut self) -> Result<u64, EtcdError> {
        let status: StatusResponse = self.call(STATUS_PATH, &())?;
        Ok(status.db_size_in_use.max(0) as u64)
    }

    /// Replays the history of a range of keys, and returns the first change that `is_wanted` picks. If there is none, it
    /// waits for one until it times out.
    pub fn find_change(
        &mut self,
        key: &[u8],
        range_end: &[u8],
        is_wanted: impl Fn(&KeyValue) -> bool,
    ) -> Result<KeyValue, EtcdError> {
        self.with_retries(async |session| {
            let mut watch =
                WatchCreateRequest { key: key.into(), range_end: range_end.into(), start_revision: 1 };
            let mut responses = session.watch(watch.clone()).await?;
            loop {
                let response = responses
                    .message()
                    .await?
                    .ok_or_else(|| tonic::Status::unavailable("it ended a watch"))?;
                if response.compact_revision > 0 {
                    watch.start_revision = response.compact_revision + 1;
                    responses = session.watch(watch.clone()).await?;
                } else if response.canceled {
                    return Err(tonic::Status::aborted(response.cancel_reason));
                } else if let Some(kv) = response.events.into_iter().filter_map(|it| it.kv).find(&is_wanted) {
                    return Ok(kv);
                }
            }
        })
    }

    fn call<Q, A>(&mut self, path: &'static str, request: &Q) -> Result<A, EtcdError>
    where
        Q: Message + Clone + 'static,
        A: Message + Default + 'static,
    {
        self.with_retries(async |session| session.call(path, request.clone()).await)
    }

    fn with_retries<A>(
        &mut self,
        call: impl AsyncFn(&mut GrpcSession) -> Result<A, tonic::Status>,
    ) -> Result<A, EtcdError> {
        let began = Instant::now();
        let count = self.members.endpoints.len();
        let mut failures = 0;
        loop {
            let is_fresh = self.session.is_none();
            let status = match self.attempt(&call) {
                Ok(answer) => return Ok(answer),
                Err(status) => status,
            };
            let cause = std::error::Error::source(&status).map_or(status.message().into(), root_cause);
            match status.code() {
                _ if cause.contains("database space exceeded") => return Err(EtcdError::Full),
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
                // Another member may be able to serve it.
                _ if cause.contains("learner") || status.code() == Code::DataLoss => {}
                _ => return Err(EtcdError::Refused(cause)),
            }
            let url = self.members.endpoints[self.member_index].0.clone();
            self.session = None;
            self.member_index = (self.member_index + 1) % count;
            failures += 1;
            if began.elapsed() >= self.timeouts.total {
                return Err(EtcdError::Unreachable { url, cause });
            }
            if failures % count == 0 {
                std::thread::sleep(ROUND_PAUSE);
            }
        }
    }

    fn attempt<A>(
        &mut self,
        call: &impl AsyncFn(&mut GrpcSession) -> Result<A, tonic::Status>,
    ) -> Result<A, tonic::Status> {
        let Self { members, timeouts, member_index, session, runtime } = self;
        runtime.block_on(async {
            let session = match session {
                Some(session) => session,
                None => session.insert(GrpcSession::open(members, *member_index, timeouts.attempt).await?),
            };
            within(timeouts.attempt, call(session)).await?
        })
    }
}

impl GrpcSession {
    async fn open(
        members: &EtcdMembers,
        member_index: usize,
        timeout: Duration,
    ) -> Result<Self, tonic::Status> {
        let channel = within(timeout, members.endpoints[member_index].1.connect()).await?;
        let grpc = Grpc::new(channel.map_err(|error| tonic::Status::unavailable(root_cause(&error)))?);
        let mut session = Self { grpc: grpc.max_decoding_message_size(usize::MAX), token: None };
        let Some(login) = &members.login else { return Ok(session) };
        // Any answer, even a refusal, shows that the member is alive. One that hangs must not get a login's long wait.
        let _ = within(timeout, session.call::<(), StatusResponse>(STATUS_PATH, ())).await?;
        let authenticate =
            session.call::<_, AuthenticateResponse>("/etcdserverpb.Auth/Authenticate", login.clone());
        let response = within(timeout.max(LOGIN_TIMEOUT), authenticate).await?;
        match response {
            Ok(response) => session.token = response.token.parse().ok(),
            // So that masters can be given their password before etcd asks for it.
            Err(status) if status.message().contains("authentication is not enabled") => {}
            Err(status) => return Err(status),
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

    async fn watch(&mut self, watch: WatchCreateRequest) -> Result<Streaming<WatchResponse>, tonic::Status> {
        let request = self.prepare(WatchRequest { create_request: Some(watch) }).await?;
        let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
        Ok(self.grpc.server_streaming(request, path, ProstCodec::default()).await?.into_inner())
    }

    async fn prepare<Q>(&mut self, request: Q) -> Result<Request<Q>, tonic::Status> {
        let mut request = Request::new(request);
        // A member that is cut off from the others then says so at once.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        if let Some(token) = &self.token {
            request.metadata_mut().insert("token", token.clone());
        }
        self.grpc.ready().await.map_err(|error| tonic::Status::unavailable(root_cause(&error)))?;
        Ok(request)
    }
}

async fn within<T>(timeout: Duration, work: impl Future<Output = T>) -> Result<T, tonic::Status> {
    let outcome = tokio::time::timeout(timeout, work).await;
    outcome.map_err(|_| tonic::Status::deadline_exceeded("it did not answer in time"))
}

fn is_about_token(message: &str) -> bool {
    ["auth token", "auth store", "user name is empty"].iter().any(|words| message.contains(words))
}
