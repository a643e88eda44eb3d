//! The agents that operators have drained. They are kept by name, so a drain outlasts both the agent and the master.

use std::collections::BTreeSet;

use kaon_schema::message::{Denial, Denied, Drain};

use crate::allocator::Mail;
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::Effect;
use crate::journal::{Held, Journal};
use crate::store::Write;
use crate::store::rows::{Kind, number_of};

const MOST_DRAINED: usize = 100_000;

pub(super) struct Drains(pub BTreeSet<String>);

impl Drains {
    pub fn carry_out(
        &mut self,
        Drain { agent, lifts }: Drain,
        agent_table: &AgentTable,
        journal: &mut Journal,
    ) -> Result<(), Denied> {
        if !self.0.contains(&agent) && !agent_table.knows(&agent) {
            return Err(Denied::new(
                Denial::NotFound,
                format!("no agent is named {agent:.200}; `kaon agents` lists them"),
            ));
        }
        if !lifts && self.0.len() >= MOST_DRAINED {
            return Err(Denied::new(
                Denial::Conflict,
                format!("{MOST_DRAINED} agents are drained; undrain some"),
            ));
        }
        let key = [number_of(&agent)];
        journal.write(Write::Row(
            None,
            if lifts { Kind::Drained.delete(&key) } else { Kind::Drained.put(&key, &agent) },
        ));
        _ = if lifts { self.0.remove(&agent) } else { self.0.insert(agent.clone()) };
        journal.hold(Held::Effect(Effect::Allocator(Mail::Drained(agent, !lifts))));
        Ok(())
    }
}
