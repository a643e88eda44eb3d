//! A service's claims, one for each version that has or needs a slot, and their leases. It is no dispatcher: an
//! instance has no queue, result or retry, and its slot is never recalled.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kaon_dispatch::Request;
use kaon_schema::message::{ApplyService, Assign, Class, Leased, Task, Tasks};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, STORE_SHARD};

use super::{Deed, tell};
use crate::allocator::{Mail, Terms};
use crate::holders::dispatchers::Effect;
use crate::users::UserId;

/// How long an agent that can't start a version gets none of it.
const AVOIDED_FOR: Duration = Duration::from_secs(60);
/// When this many can't, the fault is not theirs.
const MOST_AVOIDED: usize = 8;

struct Claim {
    id: ClaimId,
    told: Option<Request>,
}

struct Lease {
    agent: AgentId,
    version: u32,
    slots: u32,
    is_assigned: bool,
    /// Whether it has changed since the allocator last heard of it.
    is_new: bool,
}

/// The instances that are to start.
pub(super) struct Wish<'a> {
    pub service: JobId,
    pub user: UserId,
    pub version: u32,
    pub description: &'a ApplyService,
    pub indexes: Vec<u64>,
    /// Whether it asks for that, or has a fixed port.
    pub one_per_agent: bool,
    /// Agents that say that they can't run it, that are draining, that may have no more of its instances, or where one
    /// of its fixed ports is held.
    pub unable: BTreeSet<AgentId>,
}

#[derive(Default)]
pub(super) struct Holdings {
    /// By version.
    claims: BTreeMap<u32, Claim>,
    /// Those of earlier stays or starts are not here: their agents give them up as their instances stop.
    leases: BTreeMap<LeaseId, Lease>,
    /// The agents that have failed to start a version, and until when they count as such.
    avoided: BTreeMap<(u32, AgentId), Instant>,
}

impl Holdings {
    pub fn claims(&self) -> impl Iterator<Item = ClaimId> {
        self.claims.values().map(|claim| claim.id)
    }

    pub fn agents(&self) -> impl Iterator<Item = AgentId> {
        self.leases.values().map(|lease| lease.agent)
    }

    /// The agent of each further instance of the wish that could start now.
    pub fn idle_slots(&self, wish: &Wish<'_>, used: &BTreeMap<LeaseId, u32>) -> Vec<AgentId> {
        let usable = self
            .leases
            .iter()
            .filter(|(_, it)| it.version == wish.version && !wish.unable.contains(&it.agent));
        let mut agents = Vec::from_iter(usable.flat_map(|(id, it)| {
            std::iter::repeat_n(
                it.agent,
                it.slots.saturating_sub(used.get(id).copied().unwrap_or(0)) as usize,
            )
        }));
        if wish.one_per_agent {
            agents.sort_unstable();
            agents.dedup();
        }
        agents
    }

    pub fn on_leased(&mut self, agent: AgentId, &Leased { lease, claim, slots }: &Leased) {
        let Some((&version, _)) = self.claims.iter().find(|(_, it)| it.id == claim) else { return };
        let lease = self.leases.entry(lease).or_insert(Lease {
            agent,
            version,
            slots,
            is_assigned: false,
            is_new: true,
        });
        (lease.slots, lease.is_new) = (slots, true);
    }

    /// Returns whether it had a lease there.
    pub fn on_agent_lost(&mut self, agent: AgentId) -> bool {
        self.avoided.retain(|key, _| key.1 != agent);
        self.leases.extract_if(.., |_, lease| lease.agent == agent).count() > 0
    }

    /// For an agent that can't start a version. Returns whether another of the `fitting` ones is left to try.
    pub fn avoid(&mut self, version: u32, agent: AgentId, fitting: usize, now: Instant) -> bool {
        if self.avoided.keys().filter(|key| key.0 == version).count() + 1 < fitting.min(MOST_AVOIDED) {
            self.avoided.entry((version, agent)).or_insert(now + AVOIDED_FOR);
        }
        self.avoided.contains_key(&(version, agent))
    }

    /// Starts what it has slots for, and takes those indexes out of the wish. `used` counts each lease's instances.
    pub fn place(
        &mut self,
        wish: &mut Wish<'_>,
        used: &mut BTreeMap<LeaseId, u32>,
        deeds: &mut Vec<Deed>,
    ) -> Vec<(u64, LeaseId, AgentId)> {
        let (mut placed, Some(claim)) = (Vec::new(), self.claims.get(&wish.version)) else {
            return Vec::new();
        };
        let is_welcome = |agent| !self.avoided.contains_key(&(wish.version, agent));
        let usable =
            self.leases.iter_mut().filter(|(_, it)| it.version == wish.version && is_welcome(it.agent));
        for (&id, lease) in usable {
            let used = used.entry(id).or_default();
            let mut count = wish.indexes.len().min(lease.slots.saturating_sub(*used) as usize);
            if count == 0 || wish.unable.contains(&lease.agent) {
                continue;
            }
            if wish.one_per_agent {
                count = 1;
                wish.unable.insert(lease.agent);
            }
            if !std::mem::replace(&mut lease.is_assigned, true) {
                let template = wish.description.template.clone();
                deeds.push(tell(
                    lease.agent,
                    Assign { lease: id, job: wish.service, template, ..Assign::default() },
                ));
            }
            let tasks = Vec::from_iter(wish.indexes.drain(..count).map(|index| Task {
                index,
                attempt: 1,
                input: Vec::new(),
            }));
            placed.extend(tasks.iter().map(|task| (task.index, id, lease.agent)));
            deeds.push(tell(lease.agent, Tasks { lease: id, claim: claim.id, tasks }));
            *used += count as u32;
        }
        placed
    }

    /// Asks for what the wish still needs, and gives back every idle slot. Says when an agent is next forgiven.
    pub fn settle(
        &mut self,
        wish: &Wish<'_>,
        used: &BTreeMap<LeaseId, u32>,
        new_claim: &mut dyn FnMut() -> ClaimId,
        now: Instant,
        deeds: &mut Vec<Deed>,
    ) -> Option<Instant> {
        let mut ask = |mail| deeds.push(Deed::Effect(Effect::Allocator(mail)));
        if !wish.indexes.is_empty() && !self.claims.contains_key(&wish.version) {
            let (id, slot) = (new_claim(), wish.description.needs);
            self.claims.insert(wish.version, Claim { id, told: None });
            let (class, on) = (Class::Service, wish.description.template.on.clone());
            let (priority, plain) = (wish.description.priority, Terms::new(wish.user, STORE_SHARD, slot));
            ask(Mail::ClaimOpened(id, Terms { class, on, priority, ..plain }));
        }
        let used = |lease: &LeaseId| used.get(lease).copied().unwrap_or(0);
        self.avoided.retain(|_, until| now < *until);
        self.claims.retain(|&version, claim| {
            let filled: u32 =
                self.leases.iter().filter(|(_, it)| it.version == version).map(|(id, _)| used(id)).sum();
            if filled == 0 && version != wish.version {
                self.leases.retain(|_, lease| lease.version != version);
                ask(Mail::ClaimClosed(claim.id));
                return false;
            }
            let slots = filled + if version == wish.version { wish.indexes.len() as u32 } else { 0 };
            let avoided = self.avoided.keys().filter(|key| key.0 == version).map(|key| key.1);
            let demand =
                Request::Demand { slots, avoid: avoided.chain(wish.unable.iter().copied()).collect() };
            if claim.told.replace(demand.clone()).as_ref() != Some(&demand) {
                ask(Mail::Request(claim.id, demand));
            }
            for (&id, lease) in self.leases.iter_mut().filter(|(_, it)| it.version == version) {
                if lease.slots > used(&id) {
                    lease.slots = used(&id);
                    ask(Mail::Request(claim.id, Request::Release { lease: id, keep: lease.slots }));
                } else if std::mem::take(&mut lease.is_new) {
                    ask(Mail::Request(claim.id, Request::Filled(id)));
                }
            }
            true
        });
        self.leases.retain(|id, lease| lease.slots + used(id) > 0);
        self.avoided.values().copied().min()
    }

    pub fn close(self, deeds: &mut Vec<Deed>) {
        deeds.extend(self.claims().map(|claim| Deed::Effect(Effect::Allocator(Mail::ClaimClosed(claim)))));
    }
}
