//! One shard's executors: their pools, and the connections on which they dial back.

mod pool;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::message::{Assign, Fetch, Kill, Piece, PieceTaken, Resize, Task, Tasks};
use kaon_schema::{LeaseId, Message};
use rustc_hash::FxHashMap;

pub(crate) use self::pool::HOLDER_PATIENCE;
use self::pool::{Effect, Pool};

/// An executor: its lease, and its number in that.
type Id = (LeaseId, u64);

enum Door {
    /// It has yet to show this token.
    Token(String),
    Conn(ConnId),
}

/// Where a lease's messages go, beside its executors.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub holder: Option<ConnId>,
    pub launcher: Option<ConnId>,
}

pub(crate) struct Executors {
    /// What an executor needs to dial this shard, but for its token.
    address: String,
    pools: FxHashMap<LeaseId, Pool>,
    /// Pools that have news or a deadline.
    active: BTreeSet<LeaseId>,
    doors: FxHashMap<Id, Door>,
    tokens: HashMap<String, Id>,
    conns: FxHashMap<ConnId, Id>,
}

impl Executors {
    pub fn new(socket: &str, shard: u32) -> Self {
        let (pools, active, doors, tokens, conns) = Default::default();
        Self {
            address: format!("{socket} {} {shard}", rustix::process::geteuid().as_raw()),
            pools,
            active,
            doors,
            tokens,
            conns,
        }
    }

    /// Makes a lease one that serves calls. Returns what its launcher is to be told.
    pub fn open(&mut self, mut assign: Assign, order: &Resize) -> Assign {
        let template = std::sync::Arc::make_mut(&mut assign.template);
        let timeout = template.timeout_us.take().map(Duration::from_micros);
        template.live = true;
        self.pools.insert(order.lease, Pool::new(order.lease, order.claim, order.slots, timeout));
        assign
    }

    pub fn serves(&self, lease: LeaseId) -> bool {
        self.pools.contains_key(&lease)
    }

    pub fn on_resize(&mut self, order: &Resize) {
        self.pool(order.lease).into_iter().for_each(|pool| pool.slots = order.slots);
    }

    /// Returns all that the lease still has queued, and forgets it.
    pub fn close(&mut self, lease: LeaseId, ends: Ends, io: &mut Io) {
        let Some(mut pool) = self.pools.remove(&lease) else { return };
        pool.step(io.now());
        pool.give_back(usize::MAX);
        self.carry_out(lease, pool.effects, Ends { launcher: None, ..ends }, io);
        let left: Vec<Id> = self.doors.keys().copied().filter(|id| id.0 == lease).collect();
        left.into_iter().for_each(|id| self.dismiss(id, io));
    }

    /// Whether any of the lease's executors is still connected, and so may have answers on their way.
    pub fn is_listening(&self, lease: LeaseId) -> bool {
        self.serves(lease) && self.conns.values().any(|id| id.0 == lease)
    }

    /// Returns whether the token was an executor's. It works once.
    pub fn admit(&mut self, token: &str, conn: ConnId) -> bool {
        let Some(id) = self.tokens.remove(token) else { return false };
        self.doors.insert(id, Door::Conn(conn));
        self.conns.insert(conn, id);
        true
    }

    pub fn lease_of(&self, conn: ConnId) -> Option<LeaseId> {
        self.conns.get(&conn).map(|id| id.0)
    }

    pub fn on_closed(&mut self, conn: ConnId, now: Instant) {
        if let Some(id) = self.conns.remove(&conn) {
            self.doors.remove(&id);
            self.pool(id.0).into_iter().for_each(|pool| pool.on_disconnected(id.1, now));
        }
    }

    /// Takes what is for a pool or an executor. Returns whether the launcher has to hear it.
    pub fn on_holder_message(&mut self, lease: LeaseId, message: Message, frame: &[u8], io: &mut Io) -> bool {
        match (message, self.pool(lease)) {
            (Message::Tasks(calls), Some(pool)) => pool.on_calls(calls.tasks),
            (Message::TakeBack(ask), Some(pool)) => pool.take_back(ask.count),
            // To the launcher, an index is an executor's.
            (Message::Kill(Kill { index: Some(_), .. }), Some(_)) => {}
            (Message::Kill(_), Some(pool)) => {
                pool.give_back(usize::MAX);
                return true;
            }
            (
                Message::Piece(Piece { executor, .. }) | Message::PieceTaken(PieceTaken { executor, .. }),
                pool,
            ) => {
                pool.into_iter().for_each(|pool| pool.on_piece(executor, true, io.now()));
                if let Some(&Door::Conn(conn)) = self.doors.get(&(lease, executor)) {
                    io.forward(conn, frame);
                }
            }
            _ => return true,
        }
        false
    }

    /// Checks what an executor says. Returns whether it is for the holder.
    pub fn on_executor_message(
        &mut self,
        conn: ConnId,
        message: &Message,
        now: Instant,
    ) -> Result<bool, LinkError> {
        let id = self.conns[&conn];
        let checked = match (message, self.pool(id.0)) {
            (Message::Ready(_), Some(pool)) => {
                pool.on_ready(id.1);
                return Ok(false);
            }
            (Message::Reports(answers), Some(pool)) => pool.on_answers(id.1, answers, now),
            (Message::Retire(_), Some(pool)) => {
                pool.on_retiring(id.1);
                return Ok(false);
            }
            (Message::Returned(declined), Some(pool)) => pool.on_declined(id.1, declined),
            (
                Message::Fetch(Fetch { lease, executor, .. }) | Message::Piece(Piece { lease, executor, .. }),
                Some(pool),
            ) if (*lease, *executor) == id => {
                pool.on_piece(id.1, false, now);
                Ok(())
            }
            (other, _) => return Err(LinkError::Unexpected(other.name())),
        };
        checked
            .map(|()| !matches!(message, Message::Returned(_)))
            .map_err(|error| LinkError::Dropped(error.to_string()))
    }

    /// Takes the launcher's word on the executors themselves. Returns whether it is for the holder instead.
    pub fn on_launcher_message(&mut self, lease: LeaseId, message: Message) -> bool {
        match (message, self.pool(lease)) {
            (Message::Reports(ends), Some(pool)) => {
                ends.reports.into_iter().for_each(|end| pool.on_ended(end))
            }
            (Message::Returned(it), Some(pool)) => {
                it.indexes.into_iter().for_each(|it| pool.on_never_started(it))
            }
            _ => return true,
        }
        false
    }

    /// Steps the pools that need it, and says when one next will.
    pub fn step(&mut self, ends: impl Fn(LeaseId) -> Ends, io: &mut Io) -> Option<Instant> {
        let (mut active, mut soonest) = (std::mem::take(&mut self.active), None);
        active.retain(|&lease| {
            let Some(pool) = self.pools.get_mut(&lease) else { return false };
            let (due, effects) = (pool.step(io.now()), std::mem::take(&mut pool.effects));
            self.carry_out(lease, effects, ends(lease), io);
            soonest = soonest.into_iter().chain(due).min();
            due.is_some()
        });
        self.active = active;
        soonest
    }

    fn pool(&mut self, lease: LeaseId) -> Option<&mut Pool> {
        self.pools.get_mut(&lease).inspect(|_| _ = self.active.insert(lease))
    }

    fn carry_out(&mut self, lease: LeaseId, effects: Vec<Effect>, ends: Ends, io: &mut Io) {
        for effect in effects {
            let (conn, message) = match effect {
                Effect::Holder(message) => (ends.holder, message),
                Effect::Launcher(message) => (ends.launcher, message),
                Effect::Executor(number, message) => match self.doors.get(&(lease, number)) {
                    Some(&Door::Conn(conn)) => (Some(conn), message),
                    _ => continue,
                },
                Effect::Start(number) => {
                    let token = kaon_runtime::tls::new_token();
                    let input = format!("{} {} {number} {token}", self.address, lease.0).into_bytes();
                    self.doors.insert((lease, number), Door::Token(token.clone()));
                    self.tokens.insert(token, (lease, number));
                    let tasks = vec![Task { index: number, attempt: 1, input }];
                    (ends.launcher, Tasks { lease, tasks, ..Tasks::default() }.into())
                }
                Effect::Evict => {
                    let why = "it kept an executor waiting in a slot that was recalled";
                    ends.holder.inspect(|&conn| io.close(conn, LinkError::Dropped(why.into())));
                    continue;
                }
                Effect::Dismiss(number) => {
                    self.dismiss((lease, number), io);
                    continue;
                }
            };
            conn.inspect(|&conn| io.send(conn, message));
        }
    }

    fn dismiss(&mut self, id: Id, io: &mut Io) {
        match self.doors.remove(&id) {
            Some(Door::Token(token)) => _ = self.tokens.remove(&token),
            Some(Door::Conn(conn)) => {
                self.conns.remove(&conn);
                io.close(conn, LinkError::Closed);
            }
            None => {}
        }
    }
}
