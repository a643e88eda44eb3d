//! The agents that operators have drained.
//!
//! A drain is stored by the agent's name, so it outlasts a restart of the agent or the master. The allocator applies it
//! before it grants anything on a new session of that agent, and recalls all of the agent's leases but those of services.

use std::collections::BTreeSet;

use kaon_schema::message::{Denial, Denied, Drain};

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
        Drain { agent, lifts }: Drain,
        agents: &AgentTable,
        journal: &mut Journal,
    ) -> Result<Served, Denied> {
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

    /// Forgets a lost agent, with its drain. `is_awaited` says that the master has restarted, and still waits for it.
    pub fn remove_agent(
        &mut self,
        name: String,
        is_awaited: bool,
        agents: &AgentTable,
        journal: &mut Journal,
    ) -> Result<Served, Denied> {
        let conflict = |why| Err(Denied::new(Denial::Conflict, format!("agent {name} {why}")));
        if agents.named(&name).is_some() {
            return conflict("is connected, and only a lost agent can be removed\n  hint: stop it first");
        }
        if is_awaited {
            return conflict("may still reconnect to this master\n  hint: try again once it is lost");
        }
        let served = self.serve(Drain { agent: name.clone(), lifts: true }, agents, journal)?;
        journal.hold(Effect::Allocator(AllocatorMail::AgentForgotten(name)));
        Ok(served)
    }
}
