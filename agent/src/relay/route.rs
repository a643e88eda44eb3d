//! One lease, as its shard sees it.

use std::time::Duration;

use kaon_runtime::{ConnId, Io};
use kaon_schema::JobId;
use kaon_schema::message::{Class, Leased, Resize, Window};

use super::flow::Flow;

pub(super) struct Route {
    /// The lease's last order.
    pub order: Resize,
    /// Its slots, and those that were recalled and are not free yet.
    pub held: u32,
    /// Absent until the holder is connected, and after it has gone.
    pub conn: Option<ConnId>,
    /// What a direct holder shows.
    pub secret: String,
    pub job: Option<JobId>,
    pub is_durable: bool,
    /// Of its job.
    pub grace: Duration,
    pub may_be_evicted: bool,
    /// Unused for a durable one, whose output waits for the store alone.
    pub flow: Flow,
    /// Whether it is from an earlier stay in the cluster.
    pub is_former: bool,
}

impl Route {
    pub fn new(order: Resize) -> Self {
        let (held, conn, secret, job, is_durable, grace, may_be_evicted, flow, is_former) =
            Default::default();
        Self { order, held, conn, secret, job, is_durable, grace, may_be_evicted, flow, is_former }
    }

    /// Whether its tasks go on without a master, for the next one to take over.
    pub fn outlasts_stays(&self) -> bool {
        self.is_durable || self.order.class == Class::Service
    }

    /// Gives the launcher its size, which is no less than its instances need.
    pub fn install(&self, instances: u32, launcher: ConnId, io: &mut Io) {
        io.send(launcher, Resize { slots: self.order.slots.max(instances), ..self.order.clone() });
    }

    pub fn announce(&self, io: &mut Io) {
        let Resize { lease, claim, slots, .. } = self.order;
        self.conn.inspect(|&conn| io.send(conn, Leased { lease, claim, slots }));
    }

    /// Sends what its spool has credit for. Once that is all, the launcher's window is the holder's to fill again.
    pub fn unspool(&mut self, launcher: Option<ConnId>, io: &mut Io) {
        if !self.flow.is_spooling() {
            return;
        }
        while let Some(frame) = self.flow.next_frame(io.now()) {
            self.conn.inspect(|&conn| io.forward(conn, &frame));
        }
        if let Some(launcher) = launcher.filter(|_| !self.flow.is_spooling()) {
            io.send(launcher, Window { lease: self.order.lease, bytes: u64::MAX });
        }
    }

    /// Forgets its holder, and what was spooled for that.
    pub fn disconnect(&mut self) {
        (self.conn, self.flow) = (None, Flow::default());
    }

    /// Takes its slots away, without an order.
    pub fn recall(&mut self, instances: u32, launcher: ConnId, io: &mut Io) {
        if std::mem::take(&mut self.order.slots) > 0 {
            self.install(instances, launcher, io);
            self.announce(io);
        }
    }
}
