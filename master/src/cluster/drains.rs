//! The agents that operators have drained.
//!
//! A drain is stored by the agent's name, so it outlasts a restart of the agent or the master. The allocator applies it
//! before it grants anything on a new session of that agent, and recalls all of the agent's leases but those of services.

use std::collections::BTreeSet;

use kaon_schema::message::{Denial, Denied, Drain, DrainRequest};

use super::agent_table::AgentTable;
use crate::allocator::AllocatorMail;
use crate::effects::Effect;
use crate::ids::hash_name;
use crate::journal::{HeldAnswer, Journal};
use crate::pending::Served;
use crate::store::rows::RowKind;

const MAX_DRAINED: usize = 100_000;

pub(crate) struct Drains {
    pub names: BTreeSet<String>,
}

impl Drains {
    pub fn serve(
        &mut self,
        request: DrainRequest,
        agents: &AgentTable,
        journal: &mut Journal,
    ) -> Result<Served, Denied> {
        let DrainRequest::Drain(Drain { agent, lifts }) = request;
        journal.check_writable()?;
        if !self.names.contains(&agent) && !agents.knows(&agent) {
            let message = format!("no agent is named {agent:.200}; `kaon agents` lists them");
            return Err(Denied::new(Denial::NotFound, message));
        }
        let key = [hash_name(&agent)];
        if lifts {
            journal.write_row(RowKind::Drained.delete(&key));
            self.names.remove(&agent);
        } else if self.names.len() < MAX_DRAINED {
            journal.write_row(RowKind::Drained.put(&key, &agent));
            self.names.insert(agent.clone());
        } else {
            return Err(Denied::new(
                Denial::Conflict,
                format!("{MAX_DRAINED} agents are drained; undrain some"),
            ));
        }
        journal.hold(Effect::Allocator(AllocatorMail::Drained(agent, !lifts)));
        Ok(Served::WhenStored(HeldAnswer::DoneOnAllShards))
    }
}
