//! Passes clients' reads of a service's log to the agent that has it, and the pieces back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::AgentId;
use kaon_schema::message::{Denial, Denied, LogPiece, ReadLog};

use crate::cluster::agent_table::AgentTable;
use crate::effects::{Effect, Effects};
use crate::holders::ShardState;
use crate::pending::PendingRequests;

const READ_TIMEOUT: Duration = Duration::from_secs(10);

struct OpenLogRead {
    client: ConnId,
    agent: AgentId,
    deadline: Instant,
}

#[derive(Default)]
pub(super) struct LogReads {
    /// By ticket, and so also by deadline.
    open: BTreeMap<u64, OpenLogRead>,
    last_ticket: u64,
    unsent: Vec<(AgentId, ReadLog)>,
    answers: Vec<(ConnId, Result<LogPiece, Denied>)>,
}

impl LogReads {
    pub fn start(&mut self, client: ConnId, request: ReadLog, shard: &ShardState) -> Result<(), Denied> {
        let Some(agent) = shard.agents.named(&request.agent) else {
            return Err(Denied::new(
                Denial::NotFound,
                format!("its agent, {:.200}, is not up", request.agent),
            ));
        };
        // Such an agent has no logs, and no connection to be asked on.
        if shard.agents.get(agent).is_some_and(|it| it.can_attach_later)
            && !shard.agent_conns.contains_key(&agent)
        {
            self.answers.push((client, Ok(LogPiece { offset: request.offset, ..LogPiece::default() })));
            return Ok(());
        }
        self.last_ticket += 1;
        self.open.insert(self.last_ticket, OpenLogRead { client, agent, deadline: shard.now + READ_TIMEOUT });
        self.unsent.push((agent, ReadLog { ticket: self.last_ticket, ..request }));
        Ok(())
    }

    pub fn on_piece(&mut self, agent: AgentId, piece: LogPiece) {
        if self.open.get(&piece.ticket).is_some_and(|read| read.agent == agent)
            && let Some(read) = self.open.remove(&piece.ticket)
        {
            self.answers.push((read.client, Ok(piece)));
        }
    }

    /// Fails the reads that have timed out, and returns when the next one will.
    pub fn expire(&mut self, agents: &AgentTable, now: Instant) -> Option<Instant> {
        while let Some(oldest) = self.open.first_entry() {
            if now < oldest.get().deadline {
                return Some(oldest.get().deadline);
            }
            let read = oldest.remove();
            let why = format!("its agent, {}, doesn't answer", agents.name(read.agent));
            self.answers.push((read.client, Err(Denied::new(Denial::NotFound, why))));
        }
        None
    }

    /// A read changes nothing, so it doesn't wait for the journal.
    pub fn flush(&mut self, pending: &mut PendingRequests, effects: &mut Effects) {
        for (agent, request) in self.unsent.drain(..) {
            effects.push(Effect::Agent(agent, request.into()));
        }
        for (client, answer) in self.answers.drain(..) {
            pending.answer_or_deny(client, answer);
        }
    }
}
