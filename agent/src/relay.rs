//! Joins one shard's leases to their holders on one side, and to its launcher on the other. Frames are verified,
//! and then passed on as they came.

use kaon_runtime::{ConnId, Io, LinkError};
use kaon_schema::message::{Freed, Kill, Leased, Resize, Returned};
use kaon_schema::{LeaseId, Message};
use rustc_hash::FxHashMap;

struct Route {
    /// The lease's last order.
    order: Resize,
    /// Its slots, and those that were recalled and are not free yet.
    held: u32,
    /// Absent until the holder is connected, and after it has gone.
    conn: Option<ConnId>,
}

impl Route {
    fn announce(&self, io: &mut Io) {
        let Resize { lease, claim, slots, .. } = self.order;
        self.conn.inspect(|&conn| io.send(conn, Leased { lease, claim, slots }));
    }
}

#[derive(Default)]
pub(crate) struct Relay {
    launcher: Option<ConnId>,
    routes: FxHashMap<LeaseId, Route>,
    /// The master shards that hold leases here. One with no connection is being dialed.
    holders: FxHashMap<u32, Option<ConnId>>,
    /// For the ledger.
    pub freed: Vec<Freed>,
}

impl Relay {
    pub fn has_launcher(&self) -> bool {
        self.launcher.is_some()
    }

    pub fn is_launcher(&self, conn: ConnId) -> bool {
        self.launcher == Some(conn)
    }

    pub fn is_holder(&self, conn: ConnId) -> bool {
        self.holders.values().any(|&holder| holder == Some(conn))
    }

    /// Installs the leases that were ordered while there was no launcher.
    pub fn on_launcher(&mut self, conn: ConnId, io: &mut Io) {
        self.launcher = Some(conn);
        for route in self.routes.values() {
            io.send(conn, route.order.clone());
            route.announce(io);
        }
    }

    /// Closes the launcher's connection, and so ends it. Its leases are gone with it.
    pub fn drop_launcher(&mut self, io: &mut Io) {
        self.launcher.take().inspect(|&conn| io.close(conn, LinkError::Closed));
        self.freed.extend(self.routes.drain().map(|(lease, route)| Freed { lease, slots: route.held }));
    }

    pub fn on_holder(&mut self, holder: u32, conn: ConnId, io: &mut Io) {
        self.holders.insert(holder, Some(conn));
        for route in self.routes.values_mut().filter(|route| route.order.holder == holder) {
            route.conn = Some(conn);
            self.launcher.inspect(|_| route.announce(io));
        }
    }

    /// Installs a lease, and only then tells its holder. Returns whether the holder has to be dialed.
    pub fn on_resize(&mut self, order: Resize, io: &mut Io) -> bool {
        let is_new = !self.holders.contains_key(&order.holder);
        let conn = *self.holders.entry(order.holder).or_default();
        let held = self.routes.get(&order.lease).map_or(0, |route| route.held).max(order.slots);
        let (lease, slots, route) = (order.lease, order.slots, Route { order, held, conn });
        if let Some(launcher) = self.launcher {
            io.send(launcher, route.order.clone());
            route.announce(io);
        }
        self.routes.insert(lease, route);
        if self.launcher.is_none() {
            self.on_freed(Freed { lease, slots: held - slots });
        }
        is_new
    }

    /// Drops the holders, and kills their tasks.
    pub fn clear(&mut self, io: &mut Io) {
        self.holders.drain().filter_map(|(_, conn)| conn).for_each(|conn| io.close(conn, LinkError::Closed));
        let Some(launcher) = self.launcher else { return self.drop_launcher(io) };
        for (&lease, route) in &mut self.routes {
            (route.conn, route.order.slots) = (None, 0);
            io.send(launcher, Kill { lease, gently: false });
            io.send(launcher, route.order.clone());
        }
    }

    pub fn on_holder_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let (lease, checked) = match &message {
            Message::Assign(assign) => (assign.lease, assign.template.check()),
            Message::Tasks(batch) => {
                (batch.lease, batch.tasks.iter().try_for_each(|task| kaon_schema::check_input(&task.input)))
            }
            Message::TakeBack(ask) => (ask.lease, Ok(())),
            Message::Kill(kill) => (kill.lease, Ok(())),
            Message::Window(window) => (window.lease, Ok(())),
            other => return Err(LinkError::Unexpected(other.name())),
        };
        checked.map_err(|invalid| LinkError::Dropped(invalid.to_string()))?;
        let slots =
            self.routes.get(&lease).filter(|route| route.conn == Some(conn)).map(|route| route.order.slots);
        match (message, slots, self.launcher) {
            // The launcher's answer could come after the lease's last `Freed`, when it has no way back.
            (Message::Tasks(batch), None | Some(0), _) => {
                let indexes = batch.tasks.iter().map(|task| task.index).collect();
                io.send(conn, Returned { lease, claim: batch.claim, indexes });
            }
            (_, Some(_), Some(launcher)) => io.forward(launcher, frame),
            _ => {}
        }
        Ok(())
    }

    pub fn on_launcher_message(
        &mut self,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let lease = match message {
            Message::Reports(reports) => reports.lease,
            Message::Output(output) => output.lease,
            Message::Returned(returned) => returned.lease,
            Message::Freed(freed) => {
                self.on_freed(freed);
                return Ok(());
            }
            other => return Err(LinkError::Unexpected(other.name())),
        };
        self.routes.get(&lease).and_then(|route| route.conn).inspect(|&conn| io.forward(conn, frame));
        Ok(())
    }

    fn on_freed(&mut self, freed: Freed) {
        let Some(route) = self.routes.get_mut(&freed.lease).filter(|_| freed.slots > 0) else { return };
        route.held = route.held.saturating_sub(freed.slots);
        if route.held == 0 {
            self.routes.remove(&freed.lease);
        }
        self.freed.push(freed);
    }
}
