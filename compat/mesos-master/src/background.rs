//! Does on other threads what would hold up the shard: parsing large calls, and rendering pages.

use http::{Response, StatusCode};
use kaon_master::MasterMail;
use kaon_mesos::scheduler::SchedulerCall;
use kaon_mesos::snapshot::{PageHandler, PageRequest};
use kaon_mesos::transport::{Encodings, MesosHttpError};
use kaon_runtime::{BlockingPool, ConnId, Sender};

use crate::auth::MesosCaller;
use crate::page_streams::PageStreams;

const THREADS: usize = 3;
const MAX_QUEUED: usize = 64;

/// What comes back to the shard.
pub(crate) enum WorkResult {
    Call(MesosCaller, Box<Result<SchedulerCall, MesosHttpError>>),
    Page(Response<Vec<u8>>),
    /// Of a page that is a stream.
    Chunk(Vec<u8>),
}

pub(crate) struct BackgroundWork {
    pool: BlockingPool,
    pages: PageHandler,
    shard: Sender<MasterMail>,
    pub streams: PageStreams,
}

impl BackgroundWork {
    pub fn new(pages: PageHandler, shard: Sender<MasterMail>) -> Self {
        let streams = PageStreams::new(shard.clone());
        Self { pool: BlockingPool::new("mesos", THREADS, MAX_QUEUED), pages, shard, streams }
    }

    pub fn parse_call(
        &self,
        conn: ConnId,
        caller: MesosCaller,
        body: Vec<u8>,
        encodings: Encodings,
    ) -> Result<(), MesosHttpError> {
        self.spawn(conn, move || WorkResult::Call(caller, Box::new(SchedulerCall::parse(&body, encodings))))
    }

    pub fn render_page(&self, conn: ConnId, request: PageRequest) -> Result<(), MesosHttpError> {
        let pages = self.pages.clone();
        self.spawn(conn, move || WorkResult::Page(pages(&request)))
    }

    fn spawn(
        &self,
        conn: ConnId,
        work: impl FnOnce() -> WorkResult + Send + 'static,
    ) -> Result<(), MesosHttpError> {
        let mut shard = self.shard.clone();
        let spawned =
            self.pool.spawn(move || shard.send_blocking(MasterMail::for_gateway(conn, Box::new(work()))));
        spawned.map_err(|full| MesosHttpError(StatusCode::SERVICE_UNAVAILABLE, full.to_string()))
    }
}
