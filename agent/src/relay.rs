//! Joins one shard's leases to their holders on one side, and to its launcher and its executors on the other.
//! Frames are verified, and then passed on as they came.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::message::{Assign, Freed, Hello, Installed, Kill, LeaseEnd, Leased, Resize, Returned};
use kaon_schema::{InvalidJob, JobId, LeaseId, Message, limits};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::executors::{Ends, Executors};

const MOST_OUTLIVED: usize = 1024;

struct Route {
    /// The lease's last order.
    order: Resize,
    /// Its slots, and those that were recalled and are not free yet.
    held: u32,
    /// Absent until the holder is connected, and after it has gone.
    conn: Option<ConnId>,
    /// What a direct holder shows.
    secret: String,
    job: Option<JobId>,
}

impl Route {
    fn announce(&self, io: &mut Io) {
        let Resize { lease, claim, slots, .. } = self.order;
        self.conn.inspect(|&conn| io.send(conn, Leased { lease, claim, slots }));
    }
}

pub(crate) struct Relay {
    shard: u32,
    launcher: Option<ConnId>,
    routes: FxHashMap<LeaseId, Route>,
    /// Leases that hold no slot any more.
    ending: Vec<LeaseId>,
    /// The master shards that hold leases here. One with no connection is being dialed.
    masters: FxHashMap<u32, Option<ConnId>>,
    /// The connections of direct holders.
    clients: FxHashSet<ConnId>,
    /// The secrets that have not been shown yet.
    secrets: HashMap<String, LeaseId>,
    /// The latest of those whose lease has ended. A client that is slow to dial gets in with one, and is then quick.
    outlived: VecDeque<String>,
    executors: Executors,
    /// For the ledger, and for the master.
    pub freed: Vec<Freed>,
    pub installed: Vec<Installed>,
}

impl Relay {
    /// `socket` is the agent's Unix socket.
    pub fn new(shard: u32, socket: &str) -> Self {
        let (launcher, routes, ending, masters, clients, secrets, freed, installed) = Default::default();
        Self {
            shard,
            launcher,
            routes,
            ending,
            masters,
            clients,
            secrets,
            outlived: VecDeque::new(),
            executors: Executors::new(socket, shard),
            freed,
            installed,
        }
    }

    pub fn has_launcher(&self) -> bool {
        self.launcher.is_some()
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
        for route in self.routes.values().filter(|route| route.held > 0) {
            io.send(conn, route.order.clone());
            route.announce(io);
        }
    }

    /// Closes the launcher's connection, and so ends it. Its leases are gone with it.
    pub fn drop_launcher(&mut self, io: &mut Io) {
        self.launcher.take().inspect(|&conn| io.close(conn, LinkError::Closed));
        self.clients.drain().for_each(|conn| io.close(conn, LinkError::Closed));
        for (lease, route) in self.routes.drain() {
            self.executors.close(lease, Ends { holder: None, launcher: None }, io);
            self.freed.push(Freed { lease, slots: route.held });
        }
        self.secrets.clear();
    }

    pub fn on_master(&mut self, shard: u32, conn: ConnId, io: &mut Io) {
        self.masters.insert(shard, Some(conn));
        for route in
            self.routes.values_mut().filter(|route| route.order.holder == shard && !route.order.direct)
        {
            route.conn = Some(conn);
            self.launcher.inspect(|_| route.announce(io));
        }
    }

    /// Installs a lease, and only then tells its holder. Returns whether the holder has to be dialed.
    pub fn on_resize(&mut self, order: Resize, io: &mut Io) -> bool {
        let must_dial = !order.direct && !self.masters.contains_key(&order.holder);
        let (lease, slots) = (order.lease, order.slots);
        self.executors.on_resize(&order);
        let route = self.routes.entry(lease).or_insert_with(|| {
            let mut route =
                Route { order: order.clone(), held: 0, conn: None, secret: String::new(), job: None };
            if order.direct {
                route.secret = kaon_runtime::tls::new_token();
                self.secrets.insert(route.secret.clone(), lease);
                self.installed.push(Installed { lease, shard: self.shard, secret: route.secret.clone() });
            } else {
                route.conn = *self.masters.entry(order.holder).or_default();
            }
            route
        });
        (route.order, route.held) = (order, route.held.max(slots));
        let recalled = route.held - slots;
        match self.launcher {
            Some(launcher) => {
                io.send(launcher, route.order.clone());
                route.announce(io);
            }
            None => self.on_freed(Freed { lease, slots: recalled }),
        }
        must_dial
    }

    /// Drops the holders, and kills their tasks.
    pub fn clear(&mut self, io: &mut Io) {
        let masters = self.masters.drain().filter_map(|(_, conn)| conn);
        masters.chain(self.clients.drain()).for_each(|conn| io.close(conn, LinkError::Closed));
        let Some(launcher) = self.launcher else { return self.drop_launcher(io) };
        self.secrets.clear();
        for lease in Vec::from_iter(self.routes.keys().copied()) {
            self.orphan(lease, io);
            self.routes.entry(lease).and_modify(|route| route.order.slots = 0);
            io.send(launcher, self.routes[&lease].order.clone());
        }
    }

    /// For any connection but the launcher's and a master's. Returns whether the peer was known.
    pub fn on_closed(&mut self, conn: ConnId, io: &mut Io) -> bool {
        let was_executor = self.executors.lease_of(conn).is_some();
        self.executors.on_closed(conn, io.now());
        let was_client = self.clients.remove(&conn);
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
            if self.executors.on_executor_message(conn, &message, io.now())? {
                self.forward_to_holder(lease, frame, io);
            }
            return Ok(());
        }
        let is_client = self.clients.contains(&conn);
        match message {
            _ if self.is_launcher(conn) => self.on_launcher_message(message, frame, io),
            // A lease may be over before its secret is shown, so a wrong one is no fault.
            Message::Present(present) if is_client => {
                self.bind(&present.secret, conn, io);
                Ok(())
            }
            _ if is_client || self.is_master(conn) => self.on_holder_message(conn, message, frame, io),
            Message::Hello(hello) => self.on_hello(conn, &hello, io),
            other => Err(LinkError::Unexpected(other.name())),
        }
    }

    /// Says when it next needs a turn.
    pub fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        let (routes, launcher) = (&self.routes, self.launcher);
        let due = self
            .executors
            .step(|lease| Ends { holder: routes.get(&lease).and_then(|it| it.conn), launcher }, io);
        let over: Vec<_> = self.ending.extract_if(.., |lease| !self.executors.is_listening(*lease)).collect();
        for (lease, route) in over.into_iter().filter_map(|lease| self.routes.remove_entry(&lease)) {
            self.executors.close(lease, Ends { holder: route.conn, launcher }, io);
            self.outlived.extend(self.secrets.contains_key(&route.secret).then_some(route.secret));
            if self.outlived.len() > MOST_OUTLIVED {
                self.outlived.pop_front().inspect(|secret| _ = self.secrets.remove(secret));
            }
            route.conn.filter(|_| route.order.direct).inspect(|&conn| io.send(conn, LeaseEnd { lease }));
        }
        due
    }

    fn on_hello(&mut self, conn: ConnId, hello: &Hello, io: &mut Io) -> Result<(), LinkError> {
        let welcome = kaon_runtime::welcome(hello, "the agent")?;
        if self.secrets.contains_key(&hello.token) {
            self.clients.insert(conn);
        } else if !self.executors.admit(&hello.token, conn) {
            return Err(LinkError::Dropped("the secret is not that of a lease on this agent".into()));
        }
        io.trust(conn);
        io.send(conn, welcome);
        self.bind(&hello.token, conn, io);
        Ok(())
    }

    fn bind(&mut self, secret: &str, conn: ConnId, io: &mut Io) {
        let Some(lease) = self.secrets.remove(secret) else { return };
        let Some(route) = self.routes.get_mut(&lease) else { return io.send(conn, LeaseEnd { lease }) };
        route.conn = Some(conn);
        self.launcher.inspect(|_| route.announce(io));
    }

    /// Nothing outlives its holder's connection.
    fn orphan(&mut self, lease: LeaseId, io: &mut Io) {
        self.routes.entry(lease).and_modify(|route| route.conn = None);
        let kill = Message::from(Kill { lease, gently: false, index: None });
        self.executors.on_holder_message(lease, kill.clone(), &[], io);
        self.launcher.inspect(|&launcher| io.send(launcher, kill));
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
            Message::Window(it) => it.lease,
            Message::Piece(it) => it.lease,
            Message::PieceTaken(it) => it.lease,
            other => return Err(LinkError::Unexpected(other.name())),
        };
        let serves_calls = self.executors.serves(lease);
        let slots =
            self.routes.get(&lease).filter(|route| route.conn == Some(conn)).map(|route| route.order.slots);
        match (message, slots, self.launcher) {
            // The launcher's answer could come after the lease's last `Freed`, when it has no way back.
            (Message::Tasks(batch), None | Some(0), _) => {
                let indexes = batch.tasks.iter().map(|task| task.index).collect();
                io.send(conn, Returned { lease, claim: batch.claim, indexes });
            }
            (_, None, _) | (_, _, None) => {}
            (Message::Assign(assign), _, Some(launcher)) => self.assign(assign, launcher, frame, io)?,
            (message, _, Some(launcher)) => {
                check(&message, serves_calls).map_err(|invalid| LinkError::Dropped(invalid.to_string()))?;
                if self.executors.on_holder_message(lease, message, frame, io) {
                    io.forward(launcher, frame);
                }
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
        assign.template.check().map_err(|invalid| LinkError::Dropped(invalid.to_string()))?;
        let Some(route) = self.routes.get_mut(&assign.lease) else { return Ok(()) };
        let earlier = route.job.replace(assign.job);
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
            io.forward(launcher, frame);
        }
        Ok(())
    }

    fn on_launcher_message(&mut self, message: Message, frame: &[u8], io: &mut Io) -> Result<(), LinkError> {
        let lease = match &message {
            Message::Reports(reports) => reports.lease,
            Message::Output(output) => output.lease,
            Message::Returned(returned) => returned.lease,
            Message::Freed(freed) => {
                self.on_freed(freed.clone());
                return Ok(());
            }
            other => return Err(LinkError::Unexpected(other.name())),
        };
        if self.executors.on_launcher_message(lease, message) {
            self.forward_to_holder(lease, frame, io);
        }
        Ok(())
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
