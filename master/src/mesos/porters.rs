//! The threads that do for the gateway whatever would hold up its shard: reading large calls, and making pages.

use std::io;
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, PoisonError};

use http::{Response, StatusCode};
use kaon_mesos::scheduler::Call;
use kaon_mesos::snapshot::{Pages, Visit};
use kaon_mesos::transport::Refusal;
use kaon_runtime::{ConnId, Sender};

use super::door::Caller;
use crate::shard::{Letter, Mail};

const THREADS: usize = 3;
const MOST_QUEUED: usize = 64;

pub(super) enum Chore {
    Read(Caller, Vec<u8>),
    Page(Box<Visit>),
}

pub(crate) enum Done {
    Read(Caller, Box<Result<Call, Refusal>>),
    Page(Response<Vec<u8>>),
}

pub(super) struct Porters(SyncSender<(ConnId, Chore)>);

impl Porters {
    pub fn start(pages: &Pages, shard: &Sender<Mail>) -> io::Result<Self> {
        let (sender, chores) = mpsc::sync_channel(MOST_QUEUED);
        let chores = Arc::new(Mutex::new(chores));
        for number in 0..THREADS {
            let (chores, pages, mut shard) = (chores.clone(), pages.clone(), shard.clone());
            let next = move || chores.lock().unwrap_or_else(PoisonError::into_inner).recv().ok();
            kaon_runtime::spawn_pinned(format!("mesos-{number}"), None, move || {
                while let Some((conn, chore)) = next() {
                    let done = match chore {
                        Chore::Read(caller, body) => Done::Read(caller, Box::new(Call::parse(&body))),
                        Chore::Page(visit) => Done::Page(pages(&visit)),
                    };
                    shard.send_blocking(Letter::GatewayWorkDone(conn, Box::new(done)).into());
                }
            })?;
        }
        Ok(Self(sender))
    }

    pub fn give(&self, conn: ConnId, chore: Chore) -> Result<(), Refusal> {
        let busy = |_| {
            Refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many requests are waiting; try again in a second".into(),
            )
        };
        self.0.try_send((conn, chore)).map_err(busy)
    }
}
