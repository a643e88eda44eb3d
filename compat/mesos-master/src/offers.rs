//! One framework's bulk leases, and its offers, which are the parts of those leases that no task uses.
//!
//! What a task frees is offered again at once, with no message to the allocator, unless another claim waits for resources.
//! The allocator never recalls a bulk lease. Instead, this gives back what the framework declines, and rescinds offers that
//! stay unanswered while others wait.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_dispatch::AllocatorRequest;
use kaon_master::MIN_BULK_LEASE;
use kaon_mesos::{MesosId, ResourceSet};
use kaon_schema::{AgentId, ClaimId, Resources};
use rustc_hash::FxHashMap;

use crate::context::FrameworkContext;
use crate::roles::FrameworkRoles;

/// The indexes of the two classes of resources, in every pair here.
const FIRM: usize = 0;
const REVOCABLE: usize = 1;
/// How long an offer stands while another claim waits.
const OFFER_TIMEOUT: Duration = Duration::from_secs(1);
/// The same, once the framework has let an offer time out.
const SHORT_OFFER_TIMEOUT: Duration = Duration::from_millis(50);
/// How often unused resources are looked at.
const REVIEW: Duration = Duration::from_millis(250);
/// While others wait, a framework that lets offers time out gets none for a time, which doubles up to this.
const MAX_PAUSE: Duration = Duration::from_secs(16);
/// Without this, a decline with no filter would be offered again at once for ever, and small offers would never
/// merge.
const MIN_REFUSAL: Duration = Duration::from_millis(50);

/// Whether another waits for what an agent has: firm, and revocable.
pub(crate) type AgentContention<'a> = &'a dyn Fn(AgentId) -> [bool; 2];

pub(crate) struct OpenOffer {
    pub agent: AgentId,
    pub role: Arc<str>,
    pub amounts: ResourceSet,
    made: Instant,
}

#[derive(Default)]
struct IdleResources {
    resources: [Resources; 2],
    /// Whether the allocator has just given some of it, so that it is this framework's turn.
    is_granted: bool,
}

pub(crate) struct OfferPool {
    /// The firm claim and the revocable one.
    pub claims: [ClaimId; 2],
    pub takes_revocable: bool,
    pub takes_gpus: bool,
    pub is_subscribed: bool,
    pub roles: FrameworkRoles,
    /// What the allocator was last told.
    demands: [bool; 2],
    pub open: BTreeMap<u64, OpenOffer>,
    by_agent: BTreeSet<(AgentId, u64)>,
    next_number: u64,
    /// What is leased, and neither used nor offered.
    idle: FxHashMap<AgentId, IdleResources>,
    changed: BTreeSet<AgentId>,
    filters: FxHashMap<(AgentId, usize), (Resources, Instant)>,
    filter_ends: BTreeSet<(Instant, AgentId, usize)>,
    review_due: Option<Instant>,
    /// The length of its last pause since it last answered an offer, and when that pause ends.
    pause: Option<(Duration, Option<Instant>)>,
}

/// The numbers of the offers that a step has made and rescinded.
#[derive(Default)]
pub(crate) struct OfferChanges {
    pub made: Vec<u64>,
    pub rescinded: Vec<u64>,
}

impl OfferPool {
    pub fn new(claims: [ClaimId; 2]) -> Self {
        Self {
            claims,
            takes_revocable: false,
            takes_gpus: false,
            is_subscribed: false,
            roles: FrameworkRoles::default(),
            demands: [false; 2],
            open: BTreeMap::new(),
            by_agent: BTreeSet::new(),
            next_number: 0,
            idle: FxHashMap::default(),
            changed: BTreeSet::new(),
            filters: FxHashMap::default(),
            filter_ends: BTreeSet::new(),
            review_due: None,
            pause: None,
        }
    }

    /// An offer's id, which is unique among all frameworks and masters.
    pub fn id(&self, number: u64) -> MesosId {
        MesosId::new(format!("{:x}-O{number}", self.claims[FIRM].0))
    }

    /// Whether it would take what an agent has free.
    pub fn wants(&self, agent: AgentId) -> [bool; 2] {
        [FIRM, REVOCABLE].map(|class| self.demands[class] && !self.filters.contains_key(&(agent, class)))
    }

    pub fn on_leased(&mut self, agent: AgentId, claim: ClaimId, more: Resources) {
        let idle = self.idle.entry(agent).or_default();
        let class = if claim == self.claims[REVOCABLE] { REVOCABLE } else { FIRM };
        idle.resources[class] += more;
        idle.is_granted = true;
        self.changed.insert(agent);
    }

    /// Takes back what a task has freed. That lifts the agent's filter, which was for a smaller amount.
    pub fn on_freed(&mut self, agent: AgentId, amounts: &ResourceSet, cx: &mut FrameworkContext<'_>) {
        for class in [FIRM, REVOCABLE] {
            if amounts.leased()[class] != Resources::NONE {
                self.lift(agent, class, cx);
            }
        }
        self.roles.drop_refusals(agent);
        self.add_idle(agent, amounts);
    }

    /// Takes offers that the framework launches tasks in. It gets their sum if all are open, and are for one agent and
    /// one role.
    pub fn take(&mut self, ids: &[MesosId], cx: &mut FrameworkContext<'_>) -> Option<OpenOffer> {
        let (mut sums, are_all_open) = self.close_all(ids);
        if are_all_open && sums.len() == 1 {
            return sums.pop();
        }
        for offer in &sums {
            self.put_back(offer.agent, &offer.amounts, cx);
        }
        None
    }

    /// The offers may be of several agents.
    pub fn decline(&mut self, ids: &[MesosId], time: Duration, cx: &mut FrameworkContext<'_>) {
        for offer in self.close_all(ids).0 {
            self.refuse(&offer, time, false, cx);
        }
    }

    /// Takes back what an answer left unused, and filters it for `time`, unless another role may want it.
    pub fn refuse(
        &mut self,
        left: &OpenOffer,
        time: Duration,
        has_launched: bool,
        cx: &mut FrameworkContext<'_>,
    ) {
        let OpenOffer { agent, role, amounts, .. } = left;
        let end = self.roles.refuse(*agent, role, amounts.leased(), cx.now + time, cx.now);
        let end = if has_launched { end } else { end.max(cx.now + MIN_REFUSAL) };
        for (class, refused) in amounts.leased().into_iter().enumerate() {
            if cx.now < end && refused.covers(MIN_BULK_LEASE) {
                self.filter(*agent, class, refused, end, cx);
            }
        }
        self.put_back(*agent, amounts, cx);
    }

    pub fn revive(&mut self, cx: &mut FrameworkContext<'_>) {
        self.pause = None;
        for (agent, class) in Vec::from_iter(self.filters.keys().copied()) {
            self.lift(agent, class, cx);
        }
    }

    /// Takes back the offers that `is_it` picks, and gives their numbers.
    pub fn withdraw(
        &mut self,
        is_it: impl Fn(&OpenOffer) -> bool,
        cx: &mut FrameworkContext<'_>,
    ) -> Vec<u64> {
        self.changed.extend(self.idle.keys());
        let picked = self.open.iter().filter(|(_, offer)| is_it(offer)).map(|(&number, _)| number);
        self.take_back(picked.collect(), cx)
    }

    /// The same among one agent's.
    pub fn withdraw_on(
        &mut self,
        agent: AgentId,
        is_it: impl Fn(&OpenOffer) -> bool,
        cx: &mut FrameworkContext<'_>,
    ) -> Vec<u64> {
        self.changed.insert(agent);
        let there = self.by_agent.range((agent, 0)..=(agent, u64::MAX)).map(|&(_, number)| number);
        self.take_back(there.filter(|number| is_it(&self.open[number])).collect(), cx)
    }

    /// Its offers must have been withdrawn.
    pub fn on_agent_lost(&mut self, agent: AgentId, cx: &mut FrameworkContext<'_>) {
        self.idle.remove(&agent);
        self.roles.on_agent_lost(agent);
        for class in [FIRM, REVOCABLE] {
            self.lift(agent, class, cx);
        }
    }

    /// Gives back its idle revocable resources on an agent that needs them again.
    pub fn on_pressed(&mut self, agent: AgentId, cx: &mut FrameworkContext<'_>) {
        if let Some(idle) = self.idle.get_mut(&agent) {
            cx.shard.release_bulk(
                self.claims[REVOCABLE],
                agent,
                std::mem::take(&mut idle.resources[REVOCABLE]),
            );
        }
    }

    pub fn on_contention(&mut self, now: Instant) {
        self.review_due = self.review_due.map(|_| now);
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let has_changed = !self.changed.is_empty() || self.demands != self.wanted_classes();
        [has_changed.then_some(now), self.review_due, self.filter_ends.first().map(|it| it.0)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn step(&mut self, contention: AgentContention<'_>, cx: &mut FrameworkContext<'_>) -> OfferChanges {
        let mut changes = OfferChanges::default();
        while let Some(&(_, agent, class)) = self.filter_ends.first().filter(|it| it.0 <= cx.now) {
            self.lift(agent, class, cx);
        }
        if self.review_due.take_if(|due| *due <= cx.now).is_some() {
            changes.rescinded = self.review(contention, cx);
        }
        // The demand falls before anything goes back, or the allocator would grant it again.
        for (class, is_wanted) in self.wanted_classes().into_iter().enumerate() {
            if std::mem::replace(&mut self.demands[class], is_wanted) != is_wanted {
                let demand = AllocatorRequest::Demand {
                    slots: if is_wanted { u32::MAX } else { 0 },
                    avoid: Vec::new(),
                };
                cx.shard.ask_allocator(self.claims[class], demand);
                self.changed.extend(self.idle.keys());
            }
        }
        for agent in std::mem::take(&mut self.changed) {
            changes.made.extend(self.offer_or_release(agent, contention(agent), cx));
        }
        let is_paused = self.pause.is_some_and(|(_, end)| end.is_some());
        if is_paused || !self.open.is_empty() || !self.idle.is_empty() {
            self.review_due
                .get_or_insert(cx.now + if self.pause.is_some() { SHORT_OFFER_TIMEOUT } else { REVIEW });
        }
        changes
    }

    fn wanted_classes(&self) -> [bool; 2] {
        let is_wanted = self.is_subscribed
            && self.roles.wants_offers()
            && self.pause.is_none_or(|(_, end)| end.is_none());
        [is_wanted, is_wanted && self.takes_revocable]
    }

    fn review(&mut self, contention: AgentContention<'_>, cx: &mut FrameworkContext<'_>) -> Vec<u64> {
        let now = cx.now;
        let timeout = if self.pause.is_some() { SHORT_OFFER_TIMEOUT } else { OFFER_TIMEOUT };
        if let Some((_, end)) = &mut self.pause {
            end.take_if(|end| *end <= now || !cx.agents.all.keys().any(|&agent| contention(agent)[FIRM]));
        }
        let is_in_the_way = |OpenOffer { agent, amounts, made, .. }: &OpenOffer| {
            let mut parts = amounts.leased().into_iter().zip(contention(*agent));
            *made + timeout <= now
                && parts.any(|(part, is_contended)| is_contended && part != Resources::NONE)
        };
        let lapsed = self.withdraw(is_in_the_way, cx);
        if !lapsed.is_empty() {
            let time = self.pause.map_or(OFFER_TIMEOUT, |(last, _)| MAX_PAUSE.min(last * 2));
            self.pause = Some((time, Some(now + time)));
        }
        lapsed
    }

    fn offer_or_release(
        &mut self,
        id: AgentId,
        contention: [bool; 2],
        cx: &mut FrameworkContext<'_>,
    ) -> Option<u64> {
        let (IdleResources { resources, is_granted }, agent) =
            self.idle.remove(&id).zip(cx.agents.all.get(&id))?;
        // As in Mesos, so that the cpus beside GPUs are left to those who use both.
        let (lacks_gpu_capability, total, is_draining) =
            (agent.has_gpus() && !self.takes_gpus, agent.total.firm, agent.is_draining);
        let mut offered = [Resources::NONE; 2];
        for (class, idle) in resources.into_iter().enumerate().filter(|(_, idle)| *idle != Resources::NONE) {
            let filter = self.filters.get(&(id, class)).copied().filter(|(refused, _)| refused.covers(idle));
            let filter = filter.or(lacks_gpu_capability.then(|| (total, cx.now + Duration::from_secs(3600))));
            let is_its_own = self.demands[class] && !is_draining && (is_granted || !contention[class]);
            match filter {
                // The allocator drops a filter as soon as more is free, even if another then takes that.
                Some((refused, end)) if is_granted => self.filter(id, class, refused, end, cx),
                None if is_its_own && idle.covers(MIN_BULK_LEASE) => {
                    self.lift(id, class, cx);
                    offered[class] = idle;
                    continue;
                }
                // Memory alone waits for a cpu to go with it.
                None if is_its_own && !is_granted => {
                    self.idle.entry(id).or_default().resources[class] = idle;
                    continue;
                }
                _ => {}
            }
            cx.shard.release_bulk(self.claims[class], id, idle);
        }
        let amounts =
            cx.agents.all.get_mut(&id).filter(|_| offered != [Resources::NONE; 2])?.take_for_offer(offered);
        self.next_number += 1;
        let role = self.roles.pick(id, offered, cx.now);
        self.open.insert(self.next_number, OpenOffer { agent: id, role, amounts, made: cx.now });
        self.by_agent.insert((id, self.next_number));
        Some(self.next_number)
    }

    fn take_back(&mut self, numbers: Vec<u64>, cx: &mut FrameworkContext<'_>) -> Vec<u64> {
        for &number in &numbers {
            if let Some(offer) = self.close(number) {
                self.put_back(offer.agent, &offer.amounts, cx);
            }
        }
        numbers
    }

    /// Returns a sum for each agent and role, and whether all of the offers were open.
    fn close_all(&mut self, ids: &[MesosId]) -> (Vec<OpenOffer>, bool) {
        self.pause = None;
        let number =
            |id: &MesosId| id.value.rsplit_once("-O")?.1.parse().ok().filter(|&it| self.id(it) == *id);
        let numbers = Vec::from_iter(ids.iter().filter_map(number));
        let mut offers = Vec::from_iter(numbers.into_iter().filter_map(|number| self.close(number)));
        let are_all_open = offers.len() == ids.len();
        offers.sort_by(|a, b| (a.agent, &a.role).cmp(&(b.agent, &b.role)));
        offers.dedup_by(|offer, sum| {
            let is_alike = (offer.agent, &offer.role) == (sum.agent, &sum.role);
            if is_alike {
                sum.amounts += &offer.amounts;
            }
            is_alike
        });
        (offers, are_all_open)
    }

    fn close(&mut self, number: u64) -> Option<OpenOffer> {
        let offer = self.open.remove(&number)?;
        self.by_agent.remove(&(offer.agent, number));
        Some(offer)
    }

    fn put_back(&mut self, agent: AgentId, amounts: &ResourceSet, cx: &mut FrameworkContext<'_>) {
        cx.agents.give_back(agent, amounts);
        self.add_idle(agent, amounts);
    }

    fn add_idle(&mut self, agent: AgentId, amounts: &ResourceSet) {
        let idle = &mut self.idle.entry(agent).or_default().resources;
        for (idle, more) in idle.iter_mut().zip(amounts.leased()) {
            *idle += more;
        }
        self.changed.insert(agent);
    }

    fn filter(
        &mut self,
        agent: AgentId,
        class: usize,
        refused: Resources,
        end: Instant,
        cx: &mut FrameworkContext<'_>,
    ) {
        if let Some((_, old)) = self.filters.insert((agent, class), (refused, end)) {
            self.filter_ends.remove(&(old, agent, class));
        }
        self.filter_ends.insert((end, agent, class));
        cx.shard.refuse_bulk(self.claims[class], agent, Some(refused));
    }

    fn lift(&mut self, agent: AgentId, class: usize, cx: &mut FrameworkContext<'_>) {
        if let Some((_, end)) = self.filters.remove(&(agent, class)) {
            self.filter_ends.remove(&(end, agent, class));
            cx.shard.refuse_bulk(self.claims[class], agent, None);
        }
    }
}
