//! A lease in etcd, which a thread of its own renews, so that nothing else that the master waits for can cost it that.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_etcd::Error;
use kaon_runtime::StartError;

use super::board::Board;
use super::{EtcdConfig, TICK};

/// Its thread ends with it. One that has run out is replaced by another.
pub(super) struct Lease {
    /// Its id, and until when it lasts for sure.
    held: Arc<Mutex<Option<(i64, Instant)>>>,
    began: Instant,
}

impl Lease {
    pub fn keep(etcd: &EtcdConfig, time: Duration) -> Result<Self, StartError> {
        let (held, began) = (Arc::default(), Instant::now());
        let (mut board, kept) = (Board::new(etcd)?, Arc::downgrade(&held));
        let keep = move || {
            while let Some(pause) = kept.upgrade().map(|held| Self { held, began }.renew(&mut board, time)) {
                std::thread::sleep(pause);
            }
        };
        kaon_runtime::spawn_pinned("etcd-lease".into(), None, keep)?;
        Ok(Self { held, began })
    }

    pub fn id(&self) -> Option<i64> {
        self.held().map(|(id, _)| id)
    }

    /// For any lease but its own, a time that is past.
    pub fn sure_until(&self, lease: Option<i64>) -> Instant {
        self.held().filter(|&(id, _)| Some(id) == lease).map_or(self.began, |(_, until)| until)
    }

    /// If etcd doesn't hear of it, it runs out by itself.
    pub fn give_up(&self, board: &mut Board) {
        self.id().map(|id| board.client.revoke(id));
    }

    /// Says how long it is until the next time.
    fn renew(&self, board: &mut Board, time: Duration) -> Duration {
        // etcd counts from when it hears, which is later.
        let asked_at = Instant::now();
        let renewed = match self.id() {
            Some(id) => board.client.renew(id).map(|lasts| lasts.then_some(id)),
            None => board.client.grant(time).map(Some),
        };
        // Whoever has the lease says that etcd is away.
        let renewed = if matches!(renewed, Err(Error::Away { .. })) { None } else { board.note(renewed) };
        let Some(id) = renewed else { return TICK };
        *self.held() = id.map(|id| (id, asked_at + time));
        id.map_or(Duration::ZERO, |_| time / 3)
    }

    fn held(&self) -> MutexGuard<'_, Option<(i64, Instant)>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
