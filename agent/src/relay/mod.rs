//! Joins one shard's leases to their holders on one side, and to its launcher, its executors and its supervisor on the
//! other. Frames are verified, and then passed on as they came.

mod clients;
mod flow;
mod route;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use kaon_runtime::{ConnId, Io, LinkError, Purpose};
use kaon_schema::message::{
    Assign, Evict, Freed, Heartbeat, Hello, Installed, Kill, LeaseEnd, Recall, Reports, Resize, Returned,
    Window,
};
use kaon_schema::{InvalidJob, LeaseId, Message, Outcome, Report, STORE_SHARD, Template, limits};
use rustc_hash::FxHashMap;

use self::clients::Clients;
use self::flow::{SHARD_SPOOL_BYTES, Step};
use self::route::Route;
use crate::aides::Errand;
use crate::collector::Sighting;
use crate::custody::Custody;
use crate::executors::{Ends, Executors};
use crate::metrics::RelayMeter;
use crate::services::logs::Chore;
use crate::services::{Action, Supervisor};

const REVOKED: &str = "its token was revoked";

pub(crate) struct Relay {
    shard: u32,
    launcher: Option<ConnId>,
    routes: FxHashMap<LeaseId, Route>,
    /// Leases that hold no slot any more.
    ending: Vec<LeaseId>,
    /// Leases whose holders may have no credit left.
    blocked: BTreeSet<LeaseId>,
    /// How long the host of a master or of a direct client may be silent.
    pub timeout: Duration,
    /// The master shards that hold leases here. One with no connection is being dialed.
    masters: FxHashMap<u32, Option<ConnId>>,
    clients: Clients,
    executors: Executors,
    pub supervisor: Supervisor,
    custody: Custody,
    meter: RelayMeter,
    /// Whether the agent is stopping, so that a task which it ends is to run elsewhere.
    is_leaving: bool,
    /// For the ledger, and for the master.
    pub freed: Vec<Freed>,
    pub installed: Vec<Installed>,
    pub errands: Vec<Errand>,
}

impl Relay {
    /// `socket` is the agent's Unix socket.
    pub fn new(shard: u32, socket: &str) -> Self {
        let (launcher, routes, ending, masters, clients, freed, installed) = Default::default();
        Self {
            shard,
            launcher,
            routes,
            ending,
            blocked: BTreeSet::new(),
            timeout: kaon_runtime::DEFAULT_SILENCE_LIMIT,
            masters,
            clients,
            supervisor: Supervisor::default(),
            errands: Vec::new(),
            custody: Custody::default(),
            meter: RelayMeter::new(shard),
            is_leaving: false,
            executors: Executors::new(socket, shard),
            freed,
            installed,
        }
    }

    pub fn launcher(&self) -> Option<ConnId> {
        self.launcher
    }

    pub fn is_launcher(&self, conn: ConnId) -> bool {
        self.launcher == Some(conn)
    }

    pub fn is_master(&self, conn: ConnId) -> bool {
        self.masters.values().any(|&master| master == Some(conn))
    }

    /// Installs the leases that were ordered while there was no launcher.
    pub fn on_launcher(&mut self, conn: ConnId, io: &mut Io) {
        self.launcher = Some(conn);
        self.errands.push(Errand::Sighting(Sighting::Launcher));
        for route in self.routes.values().filter(|route| route.held > 0) {
            route.install(0, conn, io);
            route.announce(io);
        }
    }

    pub fn tell_launcher(&self, message: Message, io: &mut Io) {
        self.launcher.inspect(|&launcher| io.send(launcher, message));
    }

    /// For the master's first shard, if that is there.
    pub fn tell_store(&self, message: Message, io: &mut Io) {
        self.store().inspect(|&store| io.send(store, message));
    }

    /// Closes the launcher's connection, and so ends it. Its leases are gone with it.
    pub fn drop_launcher(&mut self, io: &mut Io) {
        self.launcher.take().inspect(|&conn| io.close(conn, LinkError::Closed));
        self.clients.drop_all(io);
        // The end of one connection ends the stay, and the other shards may still have results to hand in.
        if !self.is_leaving {
            self.drop_masters(io);
        }
        self.custody.on_launcher_lost();
        self.supervisor = Supervisor::default();
        self.meter.held.set(0);
        for (lease, route) in self.routes.drain() {
            self.errands.push(Errand::Sighting(Sighting::Gone(lease)));
            self.executors.close(lease, Ends { holder: None, launcher: None }, io);
            self.freed.push(Freed { lease, slots: route.held });
        }
    }

    /// Returns whether that shard of the master has yet to be dialed. From now on it counts as being dialed.
    pub fn needs_master(&mut self, shard: u32) -> bool {
        let is_new = !self.masters.contains_key(&shard);
        self.masters.entry(shard).or_default();
        is_new
    }

    pub fn on_master(&mut self, shard: u32, conn: ConnId, has_past: bool, io: &mut Io) {
        self.masters.insert(shard, Some(conn));
        io.limit_silence(conn, self.timeout);
        if shard == STORE_SHARD && has_past {
            self.supervisor.on_new_master();
            self.supervise(io);
            let (leftovers, frames) = self.custody.begin_connection();
            leftovers.into_iter().for_each(|leftovers| io.send(conn, leftovers));
            frames.for_each(|frame| io.forward(conn, frame));
        }
        for (&lease, route) in
            self.routes.iter_mut().filter(|(_, it)| it.order.holder == shard && !it.order.direct)
        {
            route.conn = (route.outlasts_stays() || !route.is_former).then_some(conn);
            match self.launcher {
                // Credit that was on its way is lost.
                Some(launcher) if route.is_former => io.send(launcher, Window { lease, bytes: u64::MAX }),
                Some(_) => route.announce(io),
                None => {}
            }
        }
    }

    /// Installs a lease, and only then tells its holder. Returns whether the holder has to be dialed.
    pub fn on_resize(&mut self, order: Resize, io: &mut Io) -> bool {
        let must_dial = !order.direct && self.needs_master(order.holder);
        let (lease, slots, recall) = (order.lease, order.slots, order.recall);
        self.executors.on_resize(&order);
        let route = self.routes.entry(lease).or_insert_with(|| {
            let mut route = Route::new(order.clone());
            if order.direct {
                route.secret = self.clients.new_secret(lease);
                self.installed.push(Installed { lease, shard: self.shard, secret: route.secret.clone() });
            } else {
                route.conn = *self.masters.entry(order.holder).or_default();
            }
            route
        });
        (route.order, route.held) = (order, route.held.max(slots));
        let (recalled, direct_holder) = (route.held - slots, route.conn.filter(|_| route.order.direct));
        match self.launcher {
            Some(launcher) => {
                route.install(self.supervisor.slots_needed(lease), launcher, io);
                route.announce(io);
            }
            None => self.on_freed(Freed { lease, slots: recalled }),
        }
        if recall != Recall::Finish {
            self.tell_launcher(Evict { lease }.into(), io);
        }
        if let (Recall::Revoke, Some(conn)) = (recall, direct_holder) {
            io.close(conn, LinkError::Unauthorized(REVOKED));
        }
        must_dial
    }

    /// Ends a stay in the cluster. Attached tasks are killed. Detached ones run to their end, services go on,
    /// and direct clients keep their leases.
    pub fn end_stay(&mut self, io: &mut Io) {
        self.drop_masters(io);
        let Some(launcher) = self.launcher else { return self.drop_launcher(io) };
        for (&lease, route) in &mut self.routes {
            route.is_former = true;
            if !route.order.direct {
                route.disconnect();
                route.recall(self.supervisor.slots_needed(lease), launcher, io);
                if !route.outlasts_stays() {
                    io.send(launcher, Kill { lease, gently: false, index: None });
                }
            }
        }
    }

    /// Recalls what direct clients still have of earlier stays. The master leases it anew.
    pub fn begin_stay(&mut self, io: &mut Io) {
        let Some(launcher) = self.launcher else { return };
        for route in self.routes.values_mut().filter(|route| route.is_former && route.order.direct) {
            route.recall(0, launcher, io);
            self.executors.on_resize(&route.order);
        }
    }

    /// Ends the direct leases of earlier stays that a user has, whose token the master no longer allows to run tasks.
    pub fn revoke(&mut self, user: &str, io: &mut Io) {
        let is_theirs = |route: &&Route| route.order.account.as_ref().is_some_and(|it| it.user == user);
        let former = self.routes.values().filter(|route| route.is_former && route.order.direct);
        for conn in former.filter(is_theirs).filter_map(|route| route.conn) {
            io.close(conn, LinkError::Unauthorized(REVOKED));
        }
    }

    /// Starts no more tasks, and asks those that run to end. Returns the longest grace that any has.
    pub fn leave(&mut self, io: &mut Io) -> Duration {
        self.is_leaving = true;
        let Some(launcher) = self.launcher else { return Duration::ZERO };
        for (&lease, route) in &mut self.routes {
            route.flow.on_ending();
            route.unspool(self.launcher, io);
            route.recall(self.supervisor.slots_needed(lease), launcher, io);
            self.executors.on_resize(&route.order);
            match self.supervisor.serves(lease) {
                true => self.supervisor.stop(lease, None),
                false => io.send(launcher, Kill { lease, gently: true, index: None }),
            }
        }
        self.routes.values().map(|route| route.grace).max().unwrap_or_default()
    }

    /// Whether the master has yet to store something.
    pub fn holds_results(&self) -> bool {
        !self.custody.holds_nothing()
    }

    pub fn has_leases(&self) -> bool {
        !self.routes.is_empty()
    }

    /// Whether the sockets of its direct clients have taken all.
    pub fn is_flushed(&self, io: &Io) -> bool {
        self.clients.are_flushed(io)
    }

    /// Its connections to the master's shards. One that is absent is being dialed.
    pub fn masters(&self) -> impl Iterator<Item = Option<ConnId>> {
        self.masters.values().copied()
    }

    /// The connection to the master's first shard.
    pub fn store(&self) -> Option<ConnId> {
        *self.masters.get(&STORE_SHARD)?
    }

    fn drop_masters(&mut self, io: &mut Io) {
        self.masters.drain().filter_map(|(_, conn)| conn).for_each(|conn| io.close(conn, LinkError::Closed));
    }

    /// For any connection but the launcher's and a master's. Returns whether the peer was known.
    pub fn on_closed(&mut self, conn: ConnId, io: &mut Io) -> bool {
        let was_executor = self.executors.lease_of(conn).is_some();
        self.executors.on_closed(conn, io.now());
        let was_client = self.clients.on_closed(conn);
        if was_client {
            let held =
                self.routes.iter().filter(|(_, route)| route.conn == Some(conn)).map(|(&lease, _)| lease);
            Vec::from_iter(held).into_iter().for_each(|lease| self.orphan(lease, io));
        }
        was_executor || was_client
    }

    pub fn on_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        if let Some(lease) = self.executors.lease_of(conn) {
            self.meter.on_executor_message(&message);
            if self.executors.on_executor_message(conn, &message, io.now())? {
                self.forward_to_holder(lease, frame, io);
            }
            return Ok(());
        }
        let is_client = self.clients.has(conn);
        match message {
            _ if self.is_launcher(conn) => self.on_launcher_message(message, frame, io),
            // A lease may be over before its secret is shown, so a wrong one is no fault.
            Message::Present(present) if is_client => {
                self.bind(&present.secret, conn, io);
                Ok(())
            }
            Message::Heartbeat(_) if is_client || self.is_master(conn) => {
                for lease in &self.blocked {
                    if let Some(route) = self.routes.get_mut(lease).filter(|route| route.conn == Some(conn)) {
                        route.flow.on_heartbeat(is_client, io.now());
                    }
                }
                Ok(())
            }
            Message::Stored(stored) if self.store() == Some(conn) => {
                self.custody.on_stored(stored.count);
                Ok(())
            }
            Message::ReadLog(read) if self.store() == Some(conn) => {
                self.errands.push(Errand::Log(Chore::Read(read)));
                Ok(())
            }
            _ if is_client || self.is_master(conn) => self.on_holder_message(conn, message, frame, io),
            Message::Hello(hello) => self.on_hello(conn, &hello, io),
            other => Err(LinkError::Unexpected(other.name())),
        }
    }

    /// Says when it next needs a turn.
    pub fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        let services_due = self.supervise(io);
        let (routes, launcher) = (&self.routes, self.launcher);
        let due = self
            .executors
            .step(|lease| Ends { holder: routes.get(&lease).and_then(|it| it.conn), launcher }, io);
        let is_over = |lease: &mut LeaseId| {
            !self.executors.is_listening(*lease) && routes.get(lease).is_none_or(|it| !it.flow.has_frames())
        };
        let over: Vec<_> = self.ending.extract_if(.., is_over).collect();
        for (lease, route) in over.into_iter().filter_map(|lease| self.routes.remove_entry(&lease)) {
            self.executors.close(lease, Ends { holder: route.conn, launcher }, io);
            self.supervisor.close(lease);
            self.clients.on_lease_end(route.secret);
            route.conn.inspect(|&conn| io.send(conn, LeaseEnd { lease, claim: route.order.claim }));
        }
        self.meter.end_turn(self.routes.len());
        [due, services_due, self.unblock(io)].into_iter().flatten().min()
    }

    /// Sees to it that no holder keeps recalled slots by not reading. Says when it next has to.
    fn unblock(&mut self, io: &mut Io) -> Option<Instant> {
        self.blocked.retain(|lease| self.routes.get(lease).is_some_and(|route| route.flow.is_blocked()));
        let spooled_bytes: u64 = self.blocked.iter().map(|lease| self.routes[lease].flow.spooled_bytes).sum();
        let (launcher, mut soonest) = (self.launcher?, None);
        for &lease in &self.blocked {
            let Some(route) = self.routes.get_mut(&lease).filter(|it| it.held > it.order.slots) else {
                continue;
            };
            let Some(holder) = route.conn else { continue };
            match route.flow.step(route.order.direct, spooled_bytes < SHARD_SPOOL_BYTES, io.now()) {
                Step::Wait(due) => soonest = soonest.into_iter().chain(due).min(),
                Step::Credit => io.send(launcher, Window { lease, bytes: u64::MAX }),
                Step::Probe => io.send(holder, Heartbeat {}),
                // An executor's end would be charged to its call.
                Step::Evict if self.executors.serves(lease) => io.close(
                    holder,
                    LinkError::Dropped("it kept calls waiting in slots that were recalled".into()),
                ),
                Step::Evict => {
                    let user = route.order.account.as_ref().map(|account| &account.user);
                    tracing::warn!(
                        lease = lease.0,
                        user,
                        "evicts tasks whose client doesn't read their output"
                    );
                    io.send(launcher, Evict { lease });
                }
            }
        }
        soonest
    }

    fn supervise(&mut self, io: &mut Io) -> Option<Instant> {
        let due = self.supervisor.step(io.now());
        for action in std::mem::take(&mut self.supervisor.actions) {
            match action {
                Action::Launcher(message) => self.tell_launcher(message, io),
                Action::Master(message) => self.tell_store(message, io),
                Action::Log(chore) => self.errands.push(Errand::Log(chore)),
                Action::Probe(probe) => self.errands.push(Errand::Probe(probe)),
                Action::Shrunk(lease) => {
                    let instances = self.supervisor.slots_needed(lease);
                    self.routes
                        .get(&lease)
                        .zip(self.launcher)
                        .inspect(|(it, to)| it.install(instances, *to, io));
                }
            }
        }
        due
    }

    fn on_hello(&mut self, conn: ConnId, hello: &Hello, io: &mut Io) -> Result<(), LinkError> {
        let welcome = kaon_runtime::welcome(hello, "the agent")?;
        if self.clients.knows(&hello.token) {
            if !io.has_room_for(conn, Purpose::Client) {
                return Err(LinkError::Busy);
            }
            self.clients.admit(conn);
            io.limit_silence(conn, self.timeout);
        } else if !self.executors.admit(&hello.token, conn) {
            return Err(LinkError::Unauthorized("the secret is not that of a lease on this agent"));
        }
        io.trust(conn);
        io.send(conn, welcome);
        self.bind(&hello.token, conn, io);
        Ok(())
    }

    fn bind(&mut self, secret: &str, conn: ConnId, io: &mut Io) {
        let Some(lease) = self.clients.redeem(secret) else { return };
        let Some(route) = self.routes.get_mut(&lease) else {
            return io.send(conn, LeaseEnd { lease, ..LeaseEnd::default() });
        };
        route.conn = Some(conn);
        self.launcher.inspect(|_| route.announce(io));
    }

    /// Nothing outlives its holder's connection.
    fn orphan(&mut self, lease: LeaseId, io: &mut Io) {
        self.routes.entry(lease).and_modify(Route::disconnect);
        let kill = Message::from(Kill { lease, gently: self.is_leaving, index: None });
        self.executors.on_holder_message(lease, kill.clone(), &[], io);
        self.tell_launcher(kill, io);
    }

    fn on_holder_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let lease = match &message {
            Message::Assign(it) => it.lease,
            Message::Tasks(it) => it.lease,
            Message::TakeBack(it) => it.lease,
            Message::Kill(it) => it.lease,
            Message::EndRun(it) => it.lease,
            Message::Window(it) => it.lease,
            Message::StreamData(it) => it.lease,
            Message::Piece(it) => it.lease,
            Message::PieceTaken(it) => it.lease,
            other => return Err(LinkError::Unexpected(other.name())),
        };
        let mut route = self.routes.get_mut(&lease).filter(|route| route.conn == Some(conn));
        match (&message, &mut route) {
            (Message::Window(window), Some(route)) => {
                route.flow.on_credit(window.bytes);
                if route.flow.is_spooling() {
                    route.unspool(self.launcher, io);
                    return Ok(());
                }
            }
            // A holder that cancels its job may never give credit again.
            (Message::Kill(Kill { index: None, .. }), Some(route)) => {
                route.flow.on_ending();
                route.unspool(self.launcher, io);
            }
            (Message::Tasks(_), Some(route)) if !self.is_leaving => route.flow.on_tasks(),
            _ => {}
        }
        let (slots, serves_calls) = (route.map(|route| route.order.slots), self.executors.serves(lease));
        match (message, slots, self.launcher) {
            // The launcher's answer could come after the lease's last `Freed`, when it has no way back.
            (Message::Tasks(batch), None | Some(0), _) => {
                let indexes = batch.tasks.iter().map(|task| task.index).collect();
                io.send(conn, Returned { lease, claim: batch.claim, indexes });
            }
            (_, None, _) | (_, _, None) => {}
            (Message::Assign(assign), _, Some(launcher)) => self.assign(assign, launcher, frame, io)?,
            (message, Some(slots), _) if self.supervisor.serves(lease) => {
                match message {
                    Message::Tasks(batch) => self.supervisor.on_tasks(batch, slots),
                    Message::Kill(kill) => self.supervisor.stop(lease, kill.index),
                    Message::EndRun(run) => self.supervisor.end_run(&run),
                    other => return Err(LinkError::Unexpected(other.name())),
                }
                // The launcher must hear of it ahead of a later order.
                self.supervise(io);
            }
            (Message::EndRun(_), ..) => {}
            (message, _, Some(launcher)) => {
                check(&message, serves_calls).map_err(|invalid| LinkError::Dropped(invalid.to_string()))?;
                if let (Message::Tasks(batch), false) = (&message, serves_calls) {
                    self.meter.held.add(batch.tasks.len() as i64);
                }
                let durable_job =
                    self.routes.get(&lease).filter(|route| route.is_durable).and_then(|route| route.job);
                match (message, durable_job) {
                    (Message::Tasks(batch), Some(job)) => self.custody.on_tasks(job, batch),
                    (message, _) => {
                        if !self.executors.on_holder_message(lease, message, frame, io) {
                            return Ok(());
                        }
                    }
                }
                io.forward(launcher, frame);
            }
        }
        Ok(())
    }

    fn assign(
        &mut self,
        assign: Assign,
        launcher: ConnId,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let Some(route) = self.routes.get_mut(&assign.lease) else { return Ok(()) };
        // No master has seen a direct client's template.
        let checked = match route.order.direct {
            true => {
                assign.template.check_as_sent(route.order.slot).and_then(|()| check_image(&assign.template))
            }
            false => assign.template.check(),
        };
        checked.map_err(|invalid| LinkError::Dropped(invalid.to_string()))?;
        route.grace = route.grace.max(Duration::from_micros(assign.template.grace_us.unwrap_or_default()));
        route.may_be_evicted = assign.template.may_be_evicted();
        let earlier = route.job.replace(assign.job);
        let may_be_durable =
            !route.order.direct && route.order.holder == STORE_SHARD && !assign.template.executor;
        if (assign.durable && !may_be_durable) || (earlier.is_some() && assign.durable != route.is_durable) {
            return Err(LinkError::Dropped(
                "only the master's first shard has durable leases, and for all their life".into(),
            ));
        }
        let is_service = assign.template.service.is_some();
        if assign.template.class() != route.order.class || (is_service && (!may_be_durable || assign.durable))
        {
            return Err(LinkError::Dropped("the lease is for another class of tasks".into()));
        }
        if is_service {
            self.supervisor.open(assign, route.order.claim);
            return Ok(());
        }
        route.is_durable = assign.durable;
        // A holder that gave the lease up, and then heard that it had grown, takes it for a new one.
        if earlier == route.job && self.executors.serves(assign.lease) {
            return Ok(());
        }
        if earlier.is_some() && (assign.template.executor || self.executors.serves(assign.lease)) {
            return Err(LinkError::Dropped("a lease that serves calls has one job for all its life".into()));
        }
        if assign.template.executor {
            io.send(launcher, self.executors.open(assign, &route.order));
        } else {
            route.flow.on_assign();
            route.unspool(Some(launcher), io);
            io.forward(launcher, frame);
        }
        Ok(())
    }

    fn on_launcher_message(&mut self, message: Message, frame: &[u8], io: &mut Io) -> Result<(), LinkError> {
        let Some(message) = self.divert(message, io.now()) else { return Ok(()) };
        let lease = match &message {
            Message::Reports(reports)
                if reports.reports.iter().any(|it| self.has_interrupted(reports.lease, it)) =>
            {
                let interrupted = self.as_interrupted(reports.clone());
                return self.on_launcher_message(interrupted.clone(), &kaon_schema::encode(&interrupted), io);
            }
            Message::Reports(reports) => {
                if reports.durable {
                    self.custody.hold_reports(reports, frame);
                }
                reports.lease
            }
            Message::Output(output) => {
                if output.durable {
                    self.custody.hold_output(frame);
                }
                output.lease
            }
            Message::Returned(returned) => {
                self.custody.on_returned(returned);
                returned.lease
            }
            Message::StreamCredit(credit) => credit.lease,
            Message::Freed(freed) => {
                self.on_freed(freed.clone());
                return Ok(());
            }
            other => return Err(LinkError::Unexpected(other.name())),
        };
        let window_bytes = match &message {
            Message::Output(output) => output.chunk.window_bytes(),
            Message::Reports(reports) => reports.reports.iter().map(Report::output_bytes).sum(),
            _ => 0,
        };
        if !self.executors.serves(lease) {
            self.meter.on_launcher_message(&message);
        }
        if self.executors.on_launcher_message(lease, message)
            && let Some(route) = self.routes.get_mut(&lease)
            && let Some(holder) = route.conn
        {
            if route.is_durable || route.flow.on_frame(frame, window_bytes, io.now()) {
                io.forward(holder, frame);
            }
            self.blocked.extend(route.flow.is_blocked().then_some(lease));
        }
        Ok(())
    }

    /// Whether this agent has ended an attempt for a reason that its job didn't agree to.
    fn has_interrupted(&self, lease: LeaseId, report: &Report) -> bool {
        match report.outcome {
            Outcome::Canceled => self.is_leaving,
            Outcome::Evicted => {
                !self.executors.serves(lease) && self.routes.get(&lease).is_some_and(|it| !it.may_be_evicted)
            }
            _ => false,
        }
    }

    /// Such a task is lost through no fault of its own, since only its holder knows whether it may run again.
    fn as_interrupted(&self, mut reports: Reports) -> Message {
        let Reports { lease, claim, .. } = reports;
        if self.executors.serves(lease) {
            // Then no call is charged with an executor's end, and the lease's own end returns them all.
            return Returned { lease, claim, indexes: reports.reports.iter().map(|it| it.index).collect() }
                .into();
        }
        let why = if self.is_leaving {
            "its agent was stopped"
        } else {
            "its output was not read while others waited"
        };
        for report in reports.reports.iter_mut().filter(|it| self.has_interrupted(lease, it)) {
            (report.outcome, report.is_blameless, report.message) = (Outcome::Lost, true, why.into());
        }
        reports.into()
    }

    /// Takes what the launcher says that is not for a holder, and gives back the rest.
    fn divert(&mut self, message: Message, now: Instant) -> Option<Message> {
        match message {
            Message::WantImage(want) => self.errands.push(Errand::Image(want)),
            Message::WantTaskEnvironment(want) => self.errands.push(Errand::TaskEnvironment(want)),
            Message::Watch(watch) => {
                self.supervisor.on_started(&watch, now);
                self.errands.push(Errand::Sighting(Sighting::Watch(Box::new(watch))));
            }
            Message::Unwatch(unwatch) => self.errands.push(Errand::Sighting(Sighting::Unwatch(unwatch))),
            Message::Checked(checked) => self.supervisor.on_checked(checked, now),
            Message::Output(output) if self.supervisor.serves(output.lease) => {
                self.supervisor.on_output(output)
            }
            Message::Reports(reports) if self.supervisor.serves(reports.lease) => {
                self.supervisor.on_reports(reports, now)
            }
            Message::Returned(returned) if self.supervisor.serves(returned.lease) => {
                self.supervisor.on_returned(&returned, now)
            }
            other => return Some(other),
        }
        None
    }

    fn forward_to_holder(&self, lease: LeaseId, frame: &[u8], io: &mut Io) {
        self.routes.get(&lease).and_then(|route| route.conn).inspect(|&conn| io.forward(conn, frame));
    }

    fn on_freed(&mut self, freed: Freed) {
        let Some(route) = self.routes.get_mut(&freed.lease).filter(|_| freed.slots > 0) else { return };
        route.held = route.held.saturating_sub(freed.slots);
        self.ending.extend((route.held == 0).then_some(freed.lease));
        self.freed.push(freed);
    }
}

/// A call's input is any bytes, and a command's must be fit for an argument.
fn check(message: &Message, serves_calls: bool) -> Result<(), InvalidJob> {
    let Message::Tasks(batch) = message else { return Ok(()) };
    batch.tasks.iter().try_for_each(|task| match serves_calls {
        true if task.input.len() <= limits::INPUT_BYTES => Ok(()),
        _ => kaon_schema::check_input(&task.input),
    })
}

fn check_image(template: &Template) -> Result<(), InvalidJob> {
    let is_valid = template.container.as_ref().is_none_or(|it| kaon_image::canonical_name(&it.image).is_ok());
    if is_valid { Ok(()) } else { Err(InvalidJob::Image) }
}
