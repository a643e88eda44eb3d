//! Passes a client's request to the agent that can answer it, and the answer back. No I/O.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::AgentId;
use kaon_schema::message::{
    AskTaskUsage, Denial, Denied, Exec, LogPiece, MasterToAgent, MasterToClient, ReadLog, RelayedAnswer,
    RelayedRequest, TaskUsages,
};

use crate::effects::Effect;
use crate::holders::ShardState;
use crate::pending::PendingRequests;

const TIMEOUT: Duration = Duration::from_secs(10);
/// A listing goes on without a slow agent's figures.
const USAGE_TIMEOUT: Duration = Duration::from_secs(1);

struct OpenRequest {
    client: ConnId,
    agent: AgentId,
    deadline: Instant,
    may_repeat: bool,
}

/// It is bounded, since each client has one request open.
#[derive(Default)]
pub(crate) struct AgentRelay {
    pub unsent: Vec<(ConnId, RelayedRequest)>,
    /// By ticket.
    open: BTreeMap<u64, OpenRequest>,
    last_ticket: u64,
}

impl AgentRelay {
    /// Nothing that is relayed is stored, so it doesn't wait for the journal.
    fn send(
        &mut self,
        client: ConnId,
        request: RelayedRequest,
        pending: &mut PendingRequests,
        shard: &mut ShardState,
    ) {
        let name = match &request {
            RelayedRequest::ReadLog(it) => &it.agent,
            RelayedRequest::Exec(it) => &it.agent,
            RelayedRequest::AskTaskUsage(it) => &it.agent,
        };
        // A command goes on while its agent finds a new master.
        let may_repeat =
            matches!(&request, RelayedRequest::Exec(exec) if exec.start.is_none() && !exec.closes);
        let Some(agent) = shard.agents.named(name).and_then(|id| shard.agents.get(id)) else {
            return pending.answer(client, no_answer(name, "is not up", may_repeat));
        };
        // Such an agent has no logs and no stored tasks, and no connection to be asked on.
        let has_nothing = agent.can_attach_later && !shard.agent_conns.contains_key(&agent.id);
        // An older agent would hang up on a message that it doesn't know.
        let is_older = !agent.keeps_runs;
        let (agent, ticket) = (agent.id, self.last_ticket + 1);
        let (message, timeout): (MasterToAgent, _) = match request {
            RelayedRequest::ReadLog(read) if has_nothing => {
                return pending.answer(client, LogPiece { offset: read.offset, ..LogPiece::default() });
            }
            RelayedRequest::Exec(exec) if is_older => {
                return pending
                    .answer(client, exec.refusal("its agent is of an older release; upgrade that"));
            }
            RelayedRequest::Exec(exec) if has_nothing => return pending.answer(client, exec.not_running()),
            RelayedRequest::AskTaskUsage(_) if has_nothing || is_older => {
                return pending.answer(client, TaskUsages::default());
            }
            RelayedRequest::ReadLog(read) => (ReadLog { ticket, ..read }.into(), TIMEOUT),
            RelayedRequest::Exec(exec) => (Exec { ticket, ..exec }.into(), TIMEOUT),
            RelayedRequest::AskTaskUsage(ask) => (AskTaskUsage { ticket, ..ask }.into(), USAGE_TIMEOUT),
        };
        self.last_ticket = ticket;
        self.open.insert(ticket, OpenRequest { client, agent, deadline: shard.now + timeout, may_repeat });
        shard.effects.push(Effect::Agent(agent, message));
    }

    pub fn on_answer(&mut self, agent: AgentId, answer: RelayedAnswer, pending: &mut PendingRequests) {
        let (ticket, answer) = match answer {
            RelayedAnswer::LogPiece(it) => (it.ticket, MasterToClient::from(it)),
            RelayedAnswer::ExecState(it) => (it.ticket, it.into()),
            RelayedAnswer::TaskUsages(it) => (it.ticket, it.into()),
        };
        if self.open.get(&ticket).is_some_and(|request| request.agent == agent)
            && let Some(request) = self.open.remove(&ticket)
        {
            pending.answer(request.client, answer);
        }
    }

    /// Sends the new requests, fails those that have timed out, and returns when the next one will.
    pub fn end_turn(&mut self, pending: &mut PendingRequests, shard: &mut ShardState) -> Option<Instant> {
        for (client, request) in std::mem::take(&mut self.unsent) {
            self.send(client, request, pending, shard);
        }
        for (_, request) in self.open.extract_if(.., |_, request| request.deadline <= shard.now) {
            pending.answer(
                request.client,
                no_answer(shard.agents.name(request.agent), "doesn't answer", request.may_repeat),
            );
        }
        self.open.values().map(|request| request.deadline).min()
    }
}

fn no_answer(agent: &str, why: &str, may_repeat: bool) -> Denied {
    let message = format!("its agent, {agent:.200}, {why}");
    match may_repeat {
        true => Denied { is_unsettled: true, ..Denied::new(Denial::Store, message) },
        false => Denied::new(Denial::NotFound, message),
    }
}
