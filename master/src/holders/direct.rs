//! The claims of one shard's direct clients, which run their own dispatchers.
//!
//! The shard passes a client's demand to the allocator, and passes each lease back with a secret that its agent made.
//! Tasks and results then travel between the client and the agent alone.
//!
//! Nothing waits for such a client. Recalls go to the agent, new slots can be recalled after [`RECALL_DELAY`] whether
//! or not they were used, and a client that stops sending heartbeats loses its leases.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_dispatch::AllocatorRequest;
use kaon_runtime::ConnId;
use kaon_schema::message::{
    AgentLost, ClaimOpened, CloseClaim, Demand, DirectRequest, Granted, Installed, Obstacle, OpenClaim,
    Reason, Release, Supply,
};
use kaon_schema::{AgentId, ClaimId, Constraint, InvalidJob, JobId, LeaseId, Resources, limits};

use super::deposal::DeposalDelay;
use super::dispatchers::{CLAIMS_PER_CLIENT, RunRefusal};
use super::wait_notice::WaitNotice;
use super::{Caller, ClusterEvent, LeaseHolder, ShardState};
use crate::allocator::{AllocatorMail, ClaimTerms, TaskClient, TaskClientEvent};

/// How long new slots are safe from recall. It is time to dial the agent, start an executor and use it.
const RECALL_DELAY: Duration = Duration::from_millis(200);
const MAX_AVOIDED_AGENTS: usize = 1024;

struct DirectClaim {
    job: JobId,
    slot: Resources,
    on: Vec<Constraint>,
    is_revocable: bool,
    is_actor: bool,
    demand: AllocatorRequest,
    /// What the client was last told about the agents that fit.
    last_supply: Option<Supply>,
}

impl DirectClaim {
    fn supply(&self, id: ClaimId, shard: &ShardState) -> Supply {
        let fitting = shard.agents.fitting(self.slot, &self.on) as u32;
        Supply {
            claim: id,
            fitting,
            nearest: if fitting == 0 { shard.agents.nearest(self.slot, &self.on) } else { None },
            // One that fits may be about to reconnect.
            reason: shard.agents.why_unfit("task", self.slot, &self.on).filter(|_| !shard.awaits_agents),
            contended: shard.waiting.includes_other_than(id, self.is_revocable),
        }
    }
}

#[derive(Default)]
struct DirectClient {
    claims: BTreeMap<ClaimId, DirectClaim>,
    missed_heartbeats: u32,
}

impl DirectClient {
    fn is_hung(&self) -> bool {
        self.missed_heartbeats > limits::MISSED_HEARTBEATS
    }
}

#[derive(Default)]
pub(crate) struct DirectClaims {
    heartbeat: Duration,
    clients: BTreeMap<ConnId, DirectClient>,
    owners: BTreeMap<ClaimId, ConnId>,
    /// When each lease that has grown may be recalled, soonest first.
    recall_delays: VecDeque<(Instant, ClaimId, LeaseId)>,
    /// The claims that have not had a lease yet.
    unserved: BTreeMap<ClaimId, WaitNotice>,
    /// What the clients have yet to be told.
    lost_agents: DeposalDelay<AgentLost>,
    /// The clients whose claims have yet to be closed.
    departures: DeposalDelay<ConnId>,
    next_heartbeat_check: Option<Instant>,
    pub supply_changed: bool,
    /// An embedded cluster has few cpus and one user, so its actors take none from other work.
    pub is_embedded: bool,
}

impl DirectClaims {
    pub fn new(heartbeat: Duration) -> Self {
        Self { heartbeat, ..Self::default() }
    }

    /// A request about a claim that is not the client's own is ignored.
    pub fn on_request(
        &mut self,
        conn: ConnId,
        caller: Caller<'_>,
        request: DirectRequest,
        shard: &mut ShardState,
    ) -> Result<(), RunRefusal> {
        match request {
            DirectRequest::OpenClaim(open) => match self.open(conn, caller, open, shard) {
                // Closing the connection would end its other claims.
                Err(refusal) if self.clients.get(&conn).is_some_and(|client| !client.claims.is_empty()) => {
                    shard.effects.tell_client(conn, refusal.into_denied())
                }
                other => other?,
            },
            DirectRequest::Demand(Demand { claim: id, slots, avoid }) => {
                if let Some(claim) = self.clients.get_mut(&conn).and_then(|client| client.claims.get_mut(&id))
                {
                    let avoid = avoid.into_iter().take(MAX_AVOIDED_AGENTS).map(AgentId).collect();
                    let slots = if claim.is_actor { slots.min(1) } else { slots };
                    claim.demand = AllocatorRequest::Demand { slots, avoid };
                    shard.ask_allocator(id, claim.demand.clone());
                }
            }
            DirectRequest::Release(Release { claim, lease, keep }) => {
                if self.owners.get(&claim) == Some(&conn) {
                    shard.ask_allocator(claim, AllocatorRequest::Release { lease, keep });
                }
            }
            DirectRequest::CloseClaim(CloseClaim { claim }) => {
                if self.clients.get_mut(&conn).and_then(|client| client.claims.remove(&claim)).is_some() {
                    self.owners.remove(&claim);
                    shard.close_claim(claim);
                }
            }
            DirectRequest::Lend(lend) if self.owners.get(&lend.claim) == Some(&conn) => {
                shard.effects.tell_allocator(AllocatorMail::Lend(lend))
            }
            DirectRequest::Lend(lend) if lend.claim == ClaimId(0) && caller.parent.is_some() => {
                let client = TaskClient { shard: shard.index, conn };
                shard
                    .effects
                    .tell_allocator(AllocatorMail::TaskClient(client, TaskClientEvent::Lends(lend.slots)));
            }
            DirectRequest::Lend(_) | DirectRequest::Heartbeat(_) => {}
        }
        Ok(())
    }

    /// Any message counts as a heartbeat. A client that was hung gets its demand back.
    pub fn on_heard(&mut self, conn: ConnId, shard: &mut ShardState) {
        let Some(client) = self.clients.get_mut(&conn) else { return };
        if client.is_hung() {
            for (&id, claim) in &client.claims {
                shard.ask_allocator(id, claim.demand.clone());
            }
        }
        client.missed_heartbeats = 0;
    }

    pub fn on_resized(&mut self, id: ClaimId, lease: LeaseId, now: Instant) {
        self.unserved.remove(&id);
        self.recall_delays.push_back((now + RECALL_DELAY, id, lease));
    }

    /// An agent that has moved to a later leader still serves its clients.
    pub fn on_agent_removed(&mut self, agent: AgentId, has_left: bool, shard: &mut ShardState) {
        let lost = AgentLost { agent, name: shard.agents.name(agent).into(), has_left };
        if shard.may_be_deposed() {
            self.lost_agents.put_off(lost, shard.now);
        } else {
            self.tell_of_loss(&lost, shard);
        }
    }

    fn has_actor(&self, conn: ConnId) -> bool {
        self.clients.get(&conn).is_some_and(|client| client.claims.values().any(|claim| claim.is_actor))
    }

    fn on_client_left(&mut self, conn: ConnId, shard: &mut ShardState) {
        for id in self.clients.remove(&conn).unwrap_or_default().claims.into_keys() {
            self.owners.remove(&id);
            shard.close_claim(id);
        }
    }

    fn tell_of_loss(&self, lost: &AgentLost, shard: &mut ShardState) {
        // Clients know an agent by its name, and would give up the leases of its next session too.
        if shard.agents.named(&lost.name).is_none() {
            for &conn in self.clients.keys() {
                shard.effects.tell_client(conn, lost.clone());
            }
        }
    }

    /// Passes a lease to its client, now that the agent is ready for it.
    pub fn on_installed(&self, claim: ClaimId, agent: AgentId, installed: Installed, shard: &mut ShardState) {
        if let (Some(&conn), Some(joined)) = (self.owners.get(&claim), shard.agents.get(agent)) {
            let (name, endpoint) = (joined.info.name.clone(), joined.endpoint.clone());
            shard.effects.tell_client(conn, Granted { claim, agent, name, endpoint, installed });
        }
    }

    fn open(
        &mut self,
        conn: ConnId,
        caller: Caller<'_>,
        mut open: OpenClaim,
        shard: &mut ShardState,
    ) -> Result<(), RunRefusal> {
        let Caller { user, parent } = caller;
        open.slot = user.with_default_mem(open.slot);
        if !open.slot.is_valid() {
            return Err(RunRefusal::Invalid(InvalidJob::Needs.into()));
        }
        kaon_schema::check_constraints(&open.on).map_err(|invalid| RunRefusal::Invalid(invalid.into()))?;
        parent.map_or(Ok(()), |parent| parent.check_claim(&open))?;
        user.check_quota(open.slot).map_err(RunRefusal::Quota)?;
        let claims = &mut self.clients.entry(conn).or_default().claims;
        if claims.len() >= CLAIMS_PER_CLIENT {
            return Err(RunRefusal::TooManyClaims);
        }
        let id = shard.ids.new_claim_id();
        let job = shard.ids.new_job_id();
        let is_actor = open.is_actor && !open.revocable;
        let affinity = match open.affinity {
            // Connection ids are not evenly spread in their low bits.
            0 => (conn.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32,
            chosen => chosen,
        };
        let claim = DirectClaim {
            job,
            slot: open.slot,
            on: open.on.clone(),
            is_revocable: open.revocable,
            is_actor,
            demand: AllocatorRequest::Demand { slots: 0, avoid: Vec::new() },
            last_supply: None,
        };
        claims.insert(id, claim);
        self.owners.insert(id, conn);
        self.unserved.insert(id, WaitNotice::default());
        self.next_heartbeat_check.get_or_insert(shard.now + self.heartbeat);
        self.supply_changed = true;
        let terms = ClaimTerms {
            direct: Some(conn),
            affinity,
            is_actor,
            takes_no_cpus: is_actor && self.is_embedded,
            parent: parent.cloned(),
            ..ClaimTerms::of_job(user.id, shard.index, open)
        };
        shard.effects.tell_allocator(AllocatorMail::ClaimOpened(id, terms));
        let heartbeat_us = self.heartbeat.as_micros() as u64;
        shard.effects.tell_client(conn, ClaimOpened { claim: id, heartbeat_us, job });
        Ok(())
    }

    fn on_wait_reason(&mut self, id: ClaimId, reason: &Reason, shard: &mut ShardState) {
        if let (Obstacle::Ancestors, Some(&conn)) = (reason.obstacle, self.owners.get(&id)) {
            self.unserved.remove(&id);
            let claim = &self.clients[&conn].claims[&id];
            // It is an event, so the state follows at once.
            shard
                .effects
                .tell_client(conn, Supply { reason: Some(reason.clone()), ..claim.supply(id, shard) });
            shard.effects.tell_client(conn, claim.supply(id, shard));
        } else if let Some(mut wait) = self.unserved.remove(&id)
            && let Some(&conn) = self.owners.get(&id)
            && let Some(notice) = wait.on_reason(self.clients[&conn].claims[&id].job, reason)
        {
            shard.effects.tell_client(conn, notice);
        }
    }

    /// Asks the allocator about the claims that have waited for long. Returns when the next one will have.
    fn explain_long_waits(&mut self, shard: &mut ShardState) -> Option<Instant> {
        self.unserved.retain(|id, _| self.owners.contains_key(id));
        for (id, wait) in &mut self.unserved {
            let claim = &self.clients[&self.owners[id]].claims[id];
            let fits = claim.last_supply.as_ref().is_some_and(|supply| supply.fitting > 0);
            if wait
                .step(fits && matches!(claim.demand, AllocatorRequest::Demand { slots: 1.., .. }), shard.now)
            {
                shard.effects.tell_allocator(AllocatorMail::ExplainWait(*id));
            }
        }
        self.unserved.values().filter_map(WaitNotice::deadline).min()
    }

    fn check_heartbeats(&mut self, shard: &mut ShardState) {
        self.clients.retain(|_, client| !client.claims.is_empty());
        self.next_heartbeat_check = (!self.clients.is_empty()).then(|| shard.now + self.heartbeat);
        for client in self.clients.values_mut().filter(|client| !client.is_hung()) {
            client.missed_heartbeats += 1;
            if client.is_hung() {
                for &id in client.claims.keys() {
                    shard.effects.tell_allocator(AllocatorMail::ClaimEmptied(id));
                }
            }
        }
    }

    fn tell_supply(&mut self, shard: &mut ShardState) {
        for (&conn, client) in &mut self.clients {
            for (&id, claim) in &mut client.claims {
                let supply = claim.supply(id, shard);
                if claim.last_supply.as_ref() != Some(&supply) {
                    claim.last_supply = Some(supply.clone());
                    shard.effects.tell_client(conn, supply);
                }
            }
        }
    }
}

impl LeaseHolder for DirectClaims {
    fn on_event(&mut self, event: ClusterEvent<'_>, shard: &mut ShardState) {
        self.supply_changed |= event.changes_supply();
        match event {
            ClusterEvent::ContentionChanged => self.supply_changed = true,
            ClusterEvent::WaitReason(claim, reason) => self.on_wait_reason(claim, reason, shard),
            // It may have moved to a later leader, and closing its claims would end its actors.
            ClusterEvent::ClientLeft(conn) if shard.may_be_deposed() && self.has_actor(conn) => {
                self.departures.put_off(conn, shard.now)
            }
            ClusterEvent::ClientLeft(conn) => self.on_client_left(conn, shard),
            _ => {}
        }
    }

    fn end_turn(&mut self, shard: &mut ShardState) -> Option<Instant> {
        while let Some(&(due, id, lease)) = self.recall_delays.front()
            && due <= shard.now
        {
            self.recall_delays.pop_front();
            shard.ask_allocator(id, AllocatorRequest::Filled(lease));
        }
        if self.next_heartbeat_check.is_some_and(|due| due <= shard.now) {
            self.check_heartbeats(shard);
        }
        if std::mem::take(&mut self.supply_changed) {
            self.tell_supply(shard);
        }
        while let Some(conn) = self.departures.take_due(shard.now) {
            self.on_client_left(conn, shard);
        }
        while let Some(lost) = self.lost_agents.take_due(shard.now) {
            self.tell_of_loss(&lost, shard);
        }
        let (departure_due, lost_due) = (self.departures.next_due(), self.lost_agents.next_due());
        let recall_due = self.recall_delays.front().map(|&(due, ..)| due);
        [recall_due, lost_due, departure_due, self.next_heartbeat_check, self.explain_long_waits(shard)]
            .into_iter()
            .flatten()
            .min()
    }
}
