//! The claims of one shard's direct clients, which run their own dispatchers. The shard only passes their requests
//! to the allocator and their leases back, and sees to it that a client that hangs holds nothing.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_dispatch::Request;
use kaon_runtime::ConnId;
use kaon_schema::message::{AgentLost, ClaimOpened, Demand, Granted, Installed, OpenClaim, Reason, Supply};
use kaon_schema::{AgentId, ClaimId, Constraint, InvalidJob, JobId, LeaseId, Resources, limits};

use crate::allocator::{Mail, Terms, Waiting};
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::{Effect, JOBS_PER_CLIENT, JobError};
use crate::holders::wait_notice::WaitNotice;
use crate::users::User;

/// How long new slots can't be recalled: time to dial the agent, and to start an executor and use it.
const QUANTUM: Duration = Duration::from_millis(200);
const MOST_AVOIDED: usize = 1024;

struct Claim {
    job: JobId,
    slot: Resources,
    on: Vec<Constraint>,
    is_revocable: bool,
    demand: Request,
    told: Option<Supply>,
}

#[derive(Default)]
struct Client {
    claims: BTreeMap<ClaimId, Claim>,
    silent_sweeps: u32,
}

impl Client {
    fn is_hung(&self) -> bool {
        self.silent_sweeps > limits::MISSED_HEARTBEATS
    }
}

pub(crate) struct Direct {
    shard: u32,
    heartbeat: Duration,
    clients: BTreeMap<ConnId, Client>,
    owners: BTreeMap<ClaimId, ConnId>,
    /// When each lease that has grown may be recalled, soonest first.
    quanta: VecDeque<(Instant, ClaimId, LeaseId)>,
    /// The claims that have not had a lease yet.
    unserved: BTreeMap<ClaimId, WaitNotice>,
    next_sweep: Option<Instant>,
    waiting: Waiting,
    supply_changed: bool,
    pub effects: Vec<Effect>,
}

impl Direct {
    pub fn new(shard: u32, heartbeat: Duration) -> Self {
        let (clients, owners, quanta, next_sweep, waiting, supply_changed, effects) = Default::default();
        Self {
            shard,
            heartbeat,
            clients,
            owners,
            quanta,
            unserved: BTreeMap::new(),
            next_sweep,
            waiting,
            supply_changed,
            effects,
        }
    }

    pub fn open(
        &mut self,
        conn: ConnId,
        user: &User,
        (id, job): (ClaimId, JobId),
        mut open: OpenClaim,
        now: Instant,
    ) -> Result<(), JobError> {
        open.slot = user.with_default_mem(open.slot);
        let (slot, on, is_revocable) = (open.slot, open.on.clone(), open.revocable);
        if !slot.is_valid() {
            return Err(JobError::Refused(InvalidJob::Needs.into()));
        }
        kaon_schema::check_constraints(&on).map_err(|invalid| JobError::Refused(invalid.into()))?;
        user.check_quota(slot).map_err(JobError::Quota)?;
        let claims = &mut self.clients.entry(conn).or_default().claims;
        if claims.len() >= JOBS_PER_CLIENT {
            return Err(JobError::TooMany);
        }
        claims.insert(
            id,
            Claim {
                slot,
                on,
                is_revocable,
                demand: Request::Demand { slots: 0, avoid: Vec::new() },
                told: None,
                job,
            },
        );
        self.owners.insert(id, conn);
        self.unserved.insert(id, WaitNotice::default());
        self.next_sweep.get_or_insert(now + self.heartbeat);
        self.supply_changed = true;
        let terms = Terms { direct: true, ..Terms::of_job(user.id, self.shard, open) };
        let heartbeat_us = self.heartbeat.as_micros() as u64;
        self.effects.push(Effect::Allocator(Mail::ClaimOpened(id, terms)));
        self.effects.push(Effect::Client(conn, ClaimOpened { claim: id, heartbeat_us, job }.into()));
        Ok(())
    }

    /// A client that was hung asks again for what it wanted.
    pub fn on_heard(&mut self, conn: ConnId) {
        let Some(client) = self.clients.get_mut(&conn) else { return };
        for (&id, claim) in client.claims.iter().filter(|_| client.is_hung()) {
            self.effects.push(Effect::Allocator(Mail::Request(id, claim.demand.clone())));
        }
        client.silent_sweeps = 0;
    }

    pub fn on_demand(&mut self, conn: ConnId, Demand { claim: id, slots, avoid }: Demand) {
        if let Some(claim) = self.clients.get_mut(&conn).and_then(|client| client.claims.get_mut(&id)) {
            claim.demand =
                Request::Demand { slots, avoid: avoid.into_iter().take(MOST_AVOIDED).map(AgentId).collect() };
            self.effects.push(Effect::Allocator(Mail::Request(id, claim.demand.clone())));
        }
    }

    pub fn on_release(&mut self, conn: ConnId, id: ClaimId, lease: LeaseId, keep: u32) {
        if self.owners.get(&id) == Some(&conn) {
            self.effects.push(Effect::Allocator(Mail::Request(id, Request::Release { lease, keep })));
        }
    }

    pub fn close(&mut self, conn: ConnId, id: ClaimId) {
        if self.clients.get_mut(&conn).and_then(|client| client.claims.remove(&id)).is_some() {
            self.owners.remove(&id);
            self.effects.push(Effect::Allocator(Mail::ClaimClosed(id)));
        }
    }

    pub fn on_client_left(&mut self, conn: ConnId) {
        for id in self.clients.remove(&conn).into_iter().flat_map(|client| client.claims.into_keys()) {
            self.owners.remove(&id);
            self.effects.push(Effect::Allocator(Mail::ClaimClosed(id)));
        }
    }

    pub fn on_resized(&mut self, id: ClaimId, lease: LeaseId, now: Instant) {
        self.unserved.remove(&id);
        self.quanta.push_back((now + QUANTUM, id, lease));
    }

    pub fn on_wait_reason(&mut self, id: ClaimId, reason: &Reason) {
        if let Some(mut wait) = self.unserved.remove(&id)
            && let Some(&conn) = self.owners.get(&id)
            && let Some(notice) = wait.on_reason(self.clients[&conn].claims[&id].job, reason)
        {
            self.effects.push(Effect::Client(conn, notice.into()));
        }
    }

    pub fn on_installed(
        &mut self,
        claim: ClaimId,
        agent: AgentId,
        installed: Installed,
        agent_table: &AgentTable,
    ) {
        if let (Some(&conn), Some(member)) = (self.owners.get(&claim), agent_table.get(agent)) {
            let (name, endpoint) = (member.info.name.clone(), member.endpoint.clone());
            self.effects
                .push(Effect::Client(conn, Granted { claim, agent, name, endpoint, installed }.into()));
        }
    }

    pub fn on_supply_changed(&mut self) {
        self.supply_changed = true;
    }

    pub fn on_agent_lost(&mut self, agent: AgentId, name: &str) {
        self.supply_changed = true;
        self.effects.extend(
            self.clients
                .keys()
                .map(|&conn| Effect::Client(conn, AgentLost { agent, name: name.into() }.into())),
        );
    }

    pub fn on_waiting(&mut self, waiting: Waiting) {
        (self.waiting, self.supply_changed) = (waiting, true);
    }

    /// Does what is due, and says when more will be.
    pub fn step(&mut self, agent_table: &AgentTable, now: Instant) -> Option<Instant> {
        while let Some(&(_, id, lease)) = self.quanta.front().filter(|(due, ..)| *due <= now) {
            self.quanta.pop_front();
            self.effects.push(Effect::Allocator(Mail::Request(id, Request::Filled(lease))));
        }
        if self.next_sweep.is_some_and(|due| due <= now) {
            self.sweep(now);
        }
        if std::mem::take(&mut self.supply_changed) {
            self.tell_supply(agent_table);
        }
        let quantum_due = self.quanta.front().map(|&(due, ..)| due);
        [quantum_due, self.next_sweep, self.review_waits(now)].into_iter().flatten().min()
    }

    /// Asks the allocator about the claims that have waited for long, and says when the next one will have.
    fn review_waits(&mut self, now: Instant) -> Option<Instant> {
        self.unserved.retain(|id, wait| {
            let Some(conn) = self.owners.get(id) else { return false };
            let claim = &self.clients[conn].claims[id];
            let fits = claim.told.as_ref().is_some_and(|supply| supply.fitting > 0);
            if wait.step(fits && matches!(claim.demand, Request::Demand { slots: 1.., .. }), now) {
                self.effects.push(Effect::Allocator(Mail::ExplainWait(*id)));
            }
            true
        });
        self.unserved.values().filter_map(WaitNotice::deadline).min()
    }

    fn sweep(&mut self, now: Instant) {
        self.clients.retain(|_, client| !client.claims.is_empty());
        self.next_sweep = (!self.clients.is_empty()).then(|| now + self.heartbeat);
        for client in self.clients.values_mut().filter(|client| !client.is_hung()) {
            client.silent_sweeps += 1;
            let emptied = client.claims.keys().filter(|_| client.is_hung());
            self.effects.extend(emptied.map(|&id| Effect::Allocator(Mail::ClaimEmptied(id))));
        }
    }

    fn tell_supply(&mut self, agent_table: &AgentTable) {
        for (&conn, client) in &mut self.clients {
            for (&id, claim) in &mut client.claims {
                let fitting = agent_table.fitting(claim.slot, &claim.on) as u32;
                let nearest = (fitting == 0).then(|| agent_table.nearest(claim.slot, &claim.on)).flatten();
                let supply = Supply {
                    claim: id,
                    fitting,
                    nearest,
                    reason: agent_table.why_unfit("task", claim.slot, &claim.on),
                    contended: self.waiting.includes_other_than(id, claim.is_revocable),
                };
                if claim.told.replace(supply.clone()).as_ref() != Some(&supply) {
                    self.effects.push(Effect::Client(conn, supply.into()));
                }
            }
        }
    }
}
