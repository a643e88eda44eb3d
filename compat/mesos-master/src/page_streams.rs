//! The responses of pages that stay open, such as Marathon's events. A thread makes the bytes of each.

use std::sync::Arc;

use http::{Response, StatusCode};
use kaon_master::MasterMail;
use kaon_mesos::snapshot::PageFeed;
use kaon_mesos::transport::MesosHttpError;
use kaon_runtime::{BlockingPool, ConnId, HttpAnswer, Io, LinkError, Sender};
use rustc_hash::FxHashMap;

use crate::background::WorkResult;

/// A client that leaves more than this unread is dropped.
const BACKLOG_BYTES: usize = 16 << 20;

pub(crate) struct PageStreams {
    pool: BlockingPool,
    shard: Sender<MasterMail>,
    /// A stream's thread ends once its entry is gone.
    open: FxHashMap<ConnId, Arc<()>>,
}

impl PageStreams {
    pub fn new(shard: Sender<MasterMail>) -> Self {
        let pool = BlockingPool::new("events", PageFeed::MAX_OPEN, PageFeed::MAX_OPEN);
        Self { pool, shard, open: FxHashMap::default() }
    }

    /// Sends a page's response, and starts its stream if it has one. The connection must be open.
    pub fn answer(
        &mut self,
        conn: ConnId,
        mut response: Response<Vec<u8>>,
        io: &mut Io,
    ) -> Result<(), MesosHttpError> {
        let Some(PageFeed(feed)) = response.extensions_mut().remove() else {
            io.answer(conn, HttpAnswer::Whole(response));
            return Ok(());
        };
        let (entry, mut shard) = (Arc::new(()), self.shard.clone());
        let is_open = Arc::downgrade(&entry);
        let mut send = move |bytes| {
            shard.send_blocking(MasterMail::for_gateway(conn, Box::new(WorkResult::Chunk(bytes))))
        };
        let spawned = self.pool.spawn(move || {
            while is_open.strong_count() > 0 {
                match feed.lock().ok().and_then(|mut next| next()) {
                    Some(bytes) if bytes.is_empty() => {}
                    Some(bytes) => send(bytes),
                    None => return send(Vec::new()),
                }
            }
        });
        spawned.map_err(|full| MesosHttpError(StatusCode::SERVICE_UNAVAILABLE, full.to_string()))?;
        self.open.insert(conn, entry);
        io.answer(conn, HttpAnswer::Stream(response.map(drop)));
        Ok(())
    }

    /// An empty chunk ends the stream.
    pub fn on_chunk(&mut self, conn: ConnId, bytes: Vec<u8>, io: &mut Io) {
        if !self.open.contains_key(&conn) {
            return;
        }
        if io.backlog(conn) > BACKLOG_BYTES {
            self.open.remove(&conn);
            return io.close(conn, LinkError::Closed);
        }
        io.answer(conn, HttpAnswer::Chunk(bytes));
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        self.open.remove(&conn);
    }
}
