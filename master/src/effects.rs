//! What a shard's state machines want sent. The shard sends it at the end of the turn.

use kaon_runtime::ConnId;
use kaon_schema::AgentId;
use kaon_schema::message::{HolderToAgent, MasterToAgent, MasterToClient, Stored};

use crate::allocator;

pub(crate) enum Effect {
    Client(ConnId, MasterToClient),
    /// A message about one of the agent's leases.
    Lease(AgentId, HolderToAgent),
    Agent(AgentId, MasterToAgent),
    /// Tells an agent how many of its durable messages are stored. The count is for one connection.
    Stored(ConnId, Stored),
    Allocator(allocator::AllocatorMail),
}

impl Effect {
    pub fn is_for_agent(&self) -> bool {
        matches!(self, Self::Lease(..) | Self::Agent(..) | Self::Stored(..))
    }
}

/// The effects of one turn, in order.
#[derive(Default)]
pub(crate) struct Effects(pub Vec<Effect>);

impl Effects {
    pub fn push(&mut self, effect: Effect) {
        self.0.push(effect);
    }

    pub fn tell_client(&mut self, conn: ConnId, message: impl Into<MasterToClient>) {
        self.push(Effect::Client(conn, message.into()));
    }

    pub fn tell_allocator(&mut self, mail: allocator::AllocatorMail) {
        self.push(Effect::Allocator(mail));
    }
}
