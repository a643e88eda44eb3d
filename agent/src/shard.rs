//! An agent's shard: it passes what its connections and the other threads say to its relay, and the first one
//! also to the agent's [`Home`].

use std::time::{Duration, Instant};

use http::Request as HttpRequest;
use kaon_runtime::http::HttpConnection;
use kaon_runtime::{ConnId, Io, LinkError, NewConnection, Post, Shard};
use kaon_schema::message::{Checked, Evict, Freed, Heartbeat, Installed, Join, Joined, Resize, Retire};
use kaon_schema::{AgentId, Message, STORE_SHARD, limits};

use crate::aides::Aides;
use crate::collector::{Sighting, Spare};
use crate::dialer::Request;
use crate::home::Home;
use crate::mesos::{Host, Peer};
use crate::relay::Relay;
use crate::shutdown::Shutdown;
use crate::tenure::{Footing, Load, Step, Terms};

/// The shard that has the [`Home`].
pub const HOME: u32 = 0;
const FLUSH_PAUSE: Duration = Duration::from_millis(10);

/// Counts an agent's stays in the cluster, so that late news of one can't disturb the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StayNumber(pub(crate) u64);

/// What other threads tell a shard.
#[allow(missing_docs)]
pub enum Mail {
    Launcher(NewConnection),
    /// A direct client or an executor, which has yet to say so.
    Connected(NewConnection),
    Http(HttpConnection),
    /// A connection to this master shard.
    Attached(StayNumber, u32, NewConnection),
    /// An order that the ledger has booked.
    Resize(AgentId, Resize),
    /// The last stay is over, and the next will have this number.
    Clear(StayNumber),
    /// The next stay has begun, or none is waited for.
    Begin,
    /// How long the master lets a host be silent.
    Timeout(Duration),
    /// This user may run no tasks any more.
    Revoked(String),
    /// The agent is stopping.
    Stop,
    ForLauncher(Message),
    /// For the home shard, as are those below.
    Joined(Joined, NewConnection),
    Freed(Freed),
    Installed(Installed),
    /// For the master's first shard.
    ForStore(Message),
    Checked(Checked),
    /// A connection to the port for frameworks' executors.
    Executor(NewConnection, Peer),
    Spare(Spare),
    /// How long the agent stays, and what to call when that is over and it has nothing left to do.
    Tenure(Terms, Box<dyn FnOnce() + Send>),
    /// Ends its tenure now.
    Retire,
    /// The stay can't go on, for this reason.
    Broken(StayNumber, String),
}

/// The logic of one shard.
pub struct AgentShard {
    index: u32,
    stay: StayNumber,
    /// Present once the agent is stopping.
    shutdown: Option<Shutdown>,
    has_stopped: bool,
    relay: Relay,
    home: Option<Home>,
    /// The home shard's connection, on which it joined.
    master: Option<ConnId>,
    on_retired: Option<Box<dyn FnOnce() + Send>>,
    shards: Post<Mail>,
    aides: Aides,
}

impl AgentShard {
    /// The shard `index` of the agent that joins so.
    pub fn new(index: u32, join: &Join, mut shards: Post<Mail>, aides: Aides) -> Self {
        let (stay, relay) = (StayNumber::default(), Relay::new(index, &join.endpoint.socket));
        let host = || Host::new(join, aides.disk_mib, shards.to(HOME).clone());
        let home = (index == HOME).then(host).map(|host| Home::new(join.incarnation, join.resources, host));
        Self {
            index,
            stay,
            shutdown: None,
            has_stopped: false,
            relay,
            home,
            master: None,
            on_retired: None,
            shards,
            aides,
        }
    }

    /// Mail to this shard itself is handled at once.
    fn tell(&mut self, shard: u32, mail: Mail, io: &mut Io) {
        if shard == self.index { self.on_mail(mail, io) } else { self.shards.to(shard).push(mail) }
    }

    fn on_joined(&mut self, joined: Joined, conn: ConnId, io: &mut Io) {
        let home = self.home.as_mut().expect("only the home shard is told of a join");
        let (agent, shard, has_past) = (joined.agent, joined.shard, self.stay != StayNumber::default());
        let timeout = home.on_joined(joined, io.now());
        self.master = Some(conn);
        home.take_slack().into_iter().for_each(|slack| io.send(conn, slack));
        if home.tenure.is_retiring || self.shutdown.is_some() {
            io.send(conn, Retire { is_stopping: self.shutdown.is_some(), ..Retire::default() });
        }
        let vacant = home.ledger.first_vacant();
        (0..self.shards.shards()).for_each(|shard| self.tell(shard, Mail::Timeout(timeout), io));
        self.on_master(shard, conn, has_past, io);
        if has_past {
            io.send(conn, vacant);
            (0..self.shards.shards()).for_each(|shard| self.tell(shard, Mail::Begin, io));
        }
        // That shard wants its leftovers, and may ask for its logs.
        if self.relay.needs_master(STORE_SHARD) {
            self.aides.dialer.push(Request::Attach {
                stay: self.stay,
                agent,
                holder: STORE_SHARD,
                reply_to: HOME,
            });
        }
    }

    /// Frameworks' tasks go first, since the master takes the last of the leftovers to mean that it knows all.
    fn on_master(&mut self, shard: u32, conn: ConnId, has_past: bool, io: &mut Io) {
        if let Some(home) = self.home.as_mut().filter(|_| shard == STORE_SHARD) {
            home.frameworks.on_gateway(conn, &home.ledger, io);
        }
        self.relay.on_master(shard, conn, has_past, io);
    }

    fn on_broken(&mut self, stay: StayNumber, why: &str, io: &mut Io) {
        let Some(next) = self.home.as_mut().and_then(|home| home.leave(stay).then_some(home.stay)) else {
            return;
        };
        tracing::warn!(
            "left the cluster: {why}; services, detached tasks and direct leases go on, and it joins again"
        );
        self.master = None;
        (0..self.shards.shards()).for_each(|shard| self.tell(shard, Mail::Clear(next), io));
        self.aides.dialer.push(Request::Rejoin);
        if self.home.as_ref().is_some_and(|home| home.tenure.is_retiring) {
            self.announce_retirement(io);
        }
    }

    /// With no master to recall the leases of direct clients, it does so itself.
    fn announce_retirement(&mut self, io: &mut Io) {
        match self.master {
            Some(master) => io.send(master, Retire::default()),
            None => (0..self.shards.shards()).for_each(|shard| self.tell(shard, Mail::Begin, io)),
        }
    }

    /// Says when it next has to.
    fn review_tenure(&mut self, io: &mut Io) -> Option<Instant> {
        let home = self.home.as_mut().filter(|home| home.tenure.is_limited() && self.shutdown.is_none())?;
        let load =
            if self.relay.holds_results() { Load::Tasks } else { home.ledger.load(home.tenure.is_retiring) };
        match home.tenure.step(load, self.relay.store().is_some(), io.now()) {
            Step::Stay(until) => until,
            Step::Retire(why) => {
                tracing::info!(
                    "retires, since {why}: it takes no more tasks, and leaves when its own have ended; a service has a minute more to move"
                );
                self.announce_retirement(io);
                Some(io.now())
            }
            Step::AskLeave => {
                self.relay.tell_store(Retire { is_last: true, ..Retire::default() }.into(), io);
                Some(io.now())
            }
            Step::Leave => {
                self.on_retired.take()?();
                None
            }
        }
    }

    fn on_stop(&mut self, io: &mut Io) {
        if let Some(master) = self.master {
            io.send(master, Retire { is_stopping: true, ..Retire::default() });
        }
        let mut grace = self.relay.leave(io);
        if let Some(home) = &mut self.home {
            home.frameworks.leave();
            // Only the launcher knows the graces of frameworks' tasks.
            if !home.frameworks.is_idle() {
                grace = Duration::from_micros(*limits::SERVICE_TIMES_US.end());
            }
        }
        self.shutdown = Some(Shutdown::new(grace, io.now()));
    }

    /// Ends the launcher once the tasks are gone and their ends are known. Says when it does so regardless.
    fn review_shutdown(&mut self, io: &mut Io) -> Option<Instant> {
        let shutdown = self.shutdown.as_mut()?;
        let mut is_done =
            !self.relay.has_leases() && self.home.as_ref().is_none_or(|home| home.frameworks.is_idle());
        if is_done {
            shutdown.on_tasks_ended(io.now());
            for conn in self.relay.masters().flatten().filter(|&conn| shutdown.must_ask(conn)) {
                io.send(conn, Retire { is_last: true, is_stopping: true });
            }
            is_done = self.relay.masters().all(|conn| conn.is_some_and(|conn| shutdown.has_answered(conn)))
                && self.relay.is_flushed(io);
        }
        if !is_done && io.now() < shutdown.deadline {
            // No event tells that a socket has taken its last bytes.
            return Some(if self.relay.is_flushed(io) { shutdown.deadline } else { io.now() + FLUSH_PAUSE });
        }
        self.has_stopped = true;
        self.relay.drop_launcher(io);
        None
    }

    fn on_freed(&mut self, freed: Freed, io: &mut Io) {
        let told = self.home.as_mut().and_then(|home| home.ledger.on_freed(&freed));
        self.master.zip(told).into_iter().for_each(|(master, told)| io.send(master, told));
    }

    /// Sends a heartbeat if one is due, and says when the next is.
    fn beat(&mut self, io: &mut Io) -> Option<Instant> {
        let (master, home) = (self.master?, self.home.as_mut()?);
        if home.take_beat(io.now()) {
            io.send(master, Heartbeat {});
        }
        home.next_deadline()
    }

    /// Acts on what this turn has changed in the ledger.
    fn settle_ledger(&mut self, io: &mut Io) {
        let Some(home) = &mut self.home else { return };
        self.master
            .zip(home.ledger.take_vacated())
            .into_iter()
            .for_each(|(master, vacant)| io.send(master, vacant));
        self.master.zip(home.take_slack()).into_iter().for_each(|(master, slack)| io.send(master, slack));
        home.take_batch().into_iter().for_each(|cpus| self.aides.collector.push(Sighting::Batch(cpus)));
        home.frameworks.take_sightings().into_iter().for_each(|it| self.aides.collector.push(it));
        for (shard, lease) in home.ledger.take_evictions() {
            tracing::info!(lease = lease.0, "evicts revocable tasks: too little is spare");
            self.tell(shard, Mail::ForLauncher(Evict { lease }.into()), io);
        }
    }

    /// The stay's end is told first, so that the ledger has recalled the slots that are then freed.
    fn on_launcher_lost(&mut self, io: &mut Io) {
        self.tell(HOME, Mail::Broken(self.stay, "a launcher ended".into()), io);
        self.relay.drop_launcher(io);
        self.home.iter_mut().for_each(|home| home.frameworks.on_launcher_lost(&mut home.ledger, io));
    }
}

impl Shard for AgentShard {
    type Mail = Mail;

    fn on_mail(&mut self, mail: Mail, io: &mut Io) {
        match mail {
            _ if self.has_stopped => {}
            Mail::Resize(..) | Mail::Connected(_) | Mail::Launcher(_) if self.shutdown.is_some() => {}
            Mail::Launcher(link) => {
                // The keeper can be quicker than the news of the old one's end.
                if self.relay.launcher().is_some() {
                    self.on_launcher_lost(io);
                }
                self.relay.on_launcher(adopt(link, io), io);
            }
            Mail::Connected(link) => _ = io.adopt(link),
            Mail::Executor(link, peer) => {
                let conn = io.adopt(link);
                self.home
                    .as_mut()
                    .expect("only the home shard has that port")
                    .frameworks
                    .on_connected(conn, peer);
            }
            Mail::Installed(installed) => _ = self.master.inspect(|&master| io.send(master, installed)),
            Mail::Http(connection) => self.aides.http.push(connection),
            Mail::Spare(spare) => self.home.iter_mut().for_each(|home| home.ledger.spare = spare),
            Mail::Tenure(terms, on_retired) => {
                self.home.iter_mut().for_each(|home| home.tenure.set_terms(terms, io.now()));
                self.on_retired = Some(on_retired);
            }
            Mail::Retire => self.home.iter_mut().for_each(|home| home.tenure.cut_short(io.now())),
            Mail::ForLauncher(message) => {
                if let (Message::TaskEnvironment(task_environment), Some(home)) = (&message, &mut self.home) {
                    home.frameworks.on_task_environment(task_environment);
                }
                self.relay.tell_launcher(message, io);
            }
            Mail::ForStore(message) => self.relay.tell_store(message, io),
            Mail::Checked(checked) => self.relay.supervisor.on_checked(checked, io.now()),
            Mail::Attached(stay, holder, link) if stay == self.stay => {
                self.on_master(holder, adopt(link, io), stay != StayNumber::default(), io);
            }
            Mail::Attached(..) => {}
            Mail::Resize(agent, order) => {
                let holder = order.holder;
                if self.relay.on_resize(order, io) {
                    self.aides.dialer.push(Request::Attach {
                        stay: self.stay,
                        agent,
                        holder,
                        reply_to: self.index,
                    });
                }
            }
            Mail::Clear(next) => {
                self.stay = next;
                self.relay.end_stay(io);
            }
            Mail::Begin => self.relay.begin_stay(io),
            Mail::Timeout(timeout) => self.relay.timeout = timeout,
            Mail::Revoked(user) => self.relay.revoke(&user, io),
            Mail::Stop => self.on_stop(io),
            Mail::Joined(joined, link) => self.on_joined(joined, adopt(link, io), io),
            Mail::Freed(freed) => self.on_freed(freed, io),
            Mail::Broken(stay, why) => self.on_broken(stay, &why, io),
        }
    }

    fn on_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let message = match (message, &mut self.home) {
            (Message::Tunnel(tunnel), Some(home)) if self.relay.is_master(conn) => {
                return home.frameworks.on_tunnel(conn, tunnel, &mut home.ledger, io.now());
            }
            (message, Some(home)) if self.relay.is_launcher(conn) => {
                home.frameworks.on_launcher_message(message, &mut home.ledger, io)
            }
            (message, _) => Some(message),
        };
        let Some(message) = message else { return Ok(()) };
        if let Message::Retire(echo) = &message
            && self.relay.is_master(conn)
        {
            match (&mut self.shutdown, &mut self.home) {
                (Some(shutdown), _) if echo.is_last => shutdown.on_echo(conn),
                (None, Some(home)) => {
                    home.tenure.footing = if echo.is_last { Footing::HasLeave } else { Footing::GetsNoOrders }
                }
                _ => {}
            }
            return Ok(());
        }
        let Some(home) = self.home.as_mut().filter(|_| self.master == Some(conn)) else {
            return self.relay.on_message(conn, message, frame, io);
        };
        match message {
            Message::RevokeUser(revoke) => {
                for shard in 0..self.shards.shards() {
                    self.tell(shard, Mail::Revoked(revoke.name.clone()), io);
                }
            }
            Message::Readers(readers) => self.aides.dialer.push(Request::Readers(readers.readers)),
            Message::Masters(masters) => self.aides.dialer.push(Request::Masters(masters)),
            Message::Allot(order) => {
                home.on_allot(&order).map_err(|bad| LinkError::Dropped(bad.to_string()))?
            }
            Message::Resize(order) if home.is_overtaken(&order) => {}
            Message::Resize(order) => {
                let booked = home.on_resize(&order, self.shards.shards());
                let (shard, agent) = booked.map_err(|bad| LinkError::Dropped(bad.to_string()))?;
                self.tell(shard, Mail::Resize(agent, order), io);
            }
            other => return self.relay.on_message(conn, other, frame, io),
        }
        Ok(())
    }

    fn admit(&self, conn: ConnId, _: &HttpRequest<Vec<u8>>) -> Option<usize> {
        self.home.as_ref()?.frameworks.admit(conn)
    }

    fn on_request(&mut self, conn: ConnId, request: HttpRequest<Vec<u8>>, io: &mut Io) {
        self.home
            .iter_mut()
            .for_each(|home| home.frameworks.on_request(conn, &request, &mut home.ledger, io));
    }

    fn on_closed(&mut self, conn: ConnId, peer: &str, cause: LinkError, io: &mut Io) {
        if self.home.as_mut().is_some_and(|home| home.frameworks.on_closed(conn, io.now())) {
            return;
        }
        if self.relay.is_launcher(conn) {
            self.on_launcher_lost(io);
        } else if self.relay.is_master(conn) {
            self.tell(HOME, Mail::Broken(self.stay, format!("the master at {peer}: {cause}")), io);
        } else if !self.relay.on_closed(conn, io) && !matches!(cause, LinkError::Closed) {
            tracing::warn!(peer, "dropped a connection: {cause}");
        }
    }

    fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        if self.has_stopped {
            // The other shards' tasks may have a longer grace.
            return self.beat(io);
        }
        let relay_due = self.relay.end_turn(io);
        for installed in std::mem::take(&mut self.relay.installed) {
            self.tell(HOME, Mail::Installed(installed), io);
        }
        for freed in std::mem::take(&mut self.relay.freed) {
            self.tell(HOME, Mail::Freed(freed), io);
        }
        self.relay.errands.drain(..).for_each(|errand| self.aides.take(self.index, errand));
        let launcher = self.relay.launcher();
        let frameworks_due =
            self.home.as_mut().and_then(|home| home.frameworks.end_turn(launcher, &mut home.ledger, io));
        self.settle_ledger(io);
        let tenure_due = self.review_tenure(io);
        let (shutdown_due, home_due) = (self.review_shutdown(io), self.beat(io));
        [
            home_due,
            tenure_due,
            relay_due,
            shutdown_due,
            frameworks_due,
            self.shards.flush(io.now()),
            self.aides.flush(io.now()),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

fn adopt(link: NewConnection, io: &mut Io) -> ConnId {
    let conn = io.adopt(link);
    io.trust(conn);
    conn
}
