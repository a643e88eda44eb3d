//! One framework's bulk leases, and its offers, which are the parts of those that no task uses.
//!
//! What a task frees is offered again at once, without a word to the allocator, unless another waits for resources.
//! The allocator never recalls a bulk lease: this gives back whatever is refused, and what is sat on while others wait.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kaon_dispatch::Request;
use kaon_mesos::{Bag, Id};
use kaon_schema::{AgentId, ClaimId, Resources};
use rustc_hash::FxHashMap;

use super::Scene;
use crate::allocator::{Bulk, LEAST_BULK, Mail};

/// How long an offer stands while another waits: at first, and once the framework has let one lapse.
const PATIENCE: [Duration; 2] = [Duration::from_secs(1), Duration::from_millis(50)];
/// How often what lies unused is looked at.
const REVIEW: Duration = Duration::from_millis(250);
/// One that lets offers lapse gets none for a time that doubles up to this, while others wait.
const LONGEST_PAUSE: Duration = Duration::from_secs(16);
/// A decline with no filter would otherwise be answered for ever, and its pieces would never be joined.
const LEAST_REFUSAL: Duration = Duration::from_millis(50);

/// Whether another waits for what an agent has: firm, and revocable.
pub(super) type Contention<'a> = &'a dyn Fn(AgentId) -> [bool; 2];

pub(super) struct Offer {
    pub agent: AgentId,
    pub bag: Bag,
    made: Instant,
}

#[derive(Default)]
struct Idle {
    resources: [Resources; 2],
    /// Whether the allocator has just given some of it, so that it is this framework's turn.
    is_granted: bool,
}

pub(super) struct Offers {
    /// The firm one, and the revocable one. So it goes with all pairs here.
    pub claims: [ClaimId; 2],
    pub takes_revocable: bool,
    pub takes_gpus: bool,
    /// Whether it is subscribed, and has not suppressed offers.
    pub is_wanted: bool,
    /// What the allocator was last told.
    demands: [bool; 2],
    pub open: BTreeMap<u64, Offer>,
    by_agent: BTreeSet<(AgentId, u64)>,
    next_number: u64,
    /// What is leased, and neither used nor offered.
    idle: FxHashMap<AgentId, Idle>,
    changed: BTreeSet<AgentId>,
    filters: FxHashMap<(AgentId, usize), (Resources, Instant)>,
    filter_ends: BTreeSet<(Instant, AgentId, usize)>,
    review_due: Option<Instant>,
    /// Its last pause, since it last answered, and when that ends.
    pause: Option<(Duration, Option<Instant>)>,
}

/// What a step has come to.
#[derive(Default)]
pub(super) struct News {
    pub made: Vec<u64>,
    pub rescinded: Vec<u64>,
}

impl Offers {
    pub fn new(claims: [ClaimId; 2]) -> Self {
        let (open, idle, changed, filters, filter_ends) = Default::default();
        Self {
            claims,
            takes_revocable: false,
            takes_gpus: false,
            is_wanted: false,
            demands: [false; 2],
            open,
            by_agent: BTreeSet::new(),
            next_number: 0,
            idle,
            changed,
            filters,
            filter_ends,
            review_due: None,
            pause: None,
        }
    }

    /// No other framework or master has it.
    pub fn id(&self, number: u64) -> Id {
        Id::new(format!("{:x}-O{number}", self.claims[0].0))
    }

    /// Whether it would take what an agent has free.
    pub fn wants(&self, agent: AgentId) -> [bool; 2] {
        [0, 1].map(|class| self.demands[class] && !self.filters.contains_key(&(agent, class)))
    }

    pub fn on_leased(&mut self, agent: AgentId, claim: ClaimId, more: Resources) {
        let idle = self.idle.entry(agent).or_default();
        idle.resources[usize::from(claim == self.claims[1])] += more;
        idle.is_granted = true;
        self.changed.insert(agent);
    }

    /// A filter holds back only what fits inside it, and now there is more.
    pub fn on_freed(&mut self, agent: AgentId, bag: &Bag, scene: &mut Scene<'_>) {
        (0..2)
            .filter(|&class| bag.leased()[class] != Resources::NONE)
            .for_each(|class| self.lift(agent, class, scene));
        self.add_idle(agent, bag);
    }

    /// Takes offers that the framework has answered. It gets their sum if all are open, and on one agent.
    pub fn take(&mut self, ids: &[Id], scene: &mut Scene<'_>) -> Option<(AgentId, Bag)> {
        self.pause = None;
        let number = |id: &Id| id.value.rsplit_once("-O")?.1.parse().ok().filter(|&it| self.id(it) == *id);
        let numbers = Vec::from_iter(ids.iter().filter_map(number));
        let taken = Vec::from_iter(numbers.into_iter().filter_map(|number| self.close(number)));
        let agent = taken.first()?.agent;
        if taken.len() < ids.len() || taken.iter().any(|offer| offer.agent != agent) {
            taken.iter().for_each(|offer| self.put_back(offer.agent, &offer.bag, scene));
            return None;
        }
        let mut sum = Bag::default();
        taken.iter().for_each(|offer| sum += &offer.bag);
        Some((agent, sum))
    }

    /// Takes back what an answer has left of that sum.
    pub fn refuse(
        &mut self,
        agent: AgentId,
        left: &Bag,
        time: Duration,
        has_launched: bool,
        scene: &mut Scene<'_>,
    ) {
        let time = if has_launched { time } else { time.max(LEAST_REFUSAL) };
        for (class, refused) in left.leased().into_iter().enumerate() {
            if !time.is_zero() && refused.covers(LEAST_BULK) {
                self.filter(agent, class, refused, scene.now + time, scene);
            }
        }
        self.put_back(agent, left, scene);
    }

    pub fn revive(&mut self, scene: &mut Scene<'_>) {
        self.pause = None;
        Vec::from_iter(self.filters.keys().copied())
            .into_iter()
            .for_each(|(agent, class)| self.lift(agent, class, scene));
    }

    /// Takes back the offers that `is_it` picks, and gives their numbers.
    pub fn withdraw(&mut self, is_it: impl Fn(&Offer) -> bool, scene: &mut Scene<'_>) -> Vec<u64> {
        self.changed.extend(self.idle.keys());
        let picked = self.open.iter().filter(|(_, offer)| is_it(offer)).map(|(&number, _)| number);
        self.take_back(picked.collect(), scene)
    }

    /// The same among one agent's.
    pub fn withdraw_on(
        &mut self,
        agent: AgentId,
        is_it: impl Fn(&Offer) -> bool,
        scene: &mut Scene<'_>,
    ) -> Vec<u64> {
        self.changed.insert(agent);
        let there = self.by_agent.range((agent, 0)..=(agent, u64::MAX)).map(|&(_, number)| number);
        self.take_back(there.filter(|number| is_it(&self.open[number])).collect(), scene)
    }

    /// Its offers must have been withdrawn.
    pub fn on_agent_lost(&mut self, agent: AgentId, scene: &mut Scene<'_>) {
        self.idle.remove(&agent);
        (0..2).for_each(|class| self.lift(agent, class, scene));
    }

    /// Gives back what it has there of revocable resources, which are spare no more.
    pub fn on_pressed(&mut self, agent: AgentId, scene: &mut Scene<'_>) {
        let idle = self.idle.get_mut(&agent).map(|idle| std::mem::take(&mut idle.resources[1]));
        scene.mail.extend(idle.map(|idle| Mail::Bulk(self.claims[1], agent, Bulk::Release(idle))));
    }

    pub fn on_contention(&mut self, now: Instant) {
        self.review_due = self.review_due.map(|_| now);
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let has_news = !self.changed.is_empty() || self.demands != self.wishes();
        [has_news.then_some(now), self.review_due, self.filter_ends.first().map(|it| it.0)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn step(&mut self, contention: Contention<'_>, scene: &mut Scene<'_>) -> News {
        let mut news = News::default();
        while let Some(&(_, agent, class)) = self.filter_ends.first().filter(|it| it.0 <= scene.now) {
            self.lift(agent, class, scene);
        }
        if self.review_due.take_if(|due| *due <= scene.now).is_some() {
            news.rescinded = self.review(contention, scene);
        }
        // The demand falls before anything goes back, or the allocator would grant it again.
        for (class, wish) in self.wishes().into_iter().enumerate() {
            if std::mem::replace(&mut self.demands[class], wish) != wish {
                let demand = Request::Demand { slots: if wish { u32::MAX } else { 0 }, avoid: Vec::new() };
                scene.mail.push(Mail::Request(self.claims[class], demand));
                self.changed.extend(self.idle.keys());
            }
        }
        for agent in std::mem::take(&mut self.changed) {
            news.made.extend(self.offer_or_release(agent, contention(agent), scene));
        }
        let is_paused = self.pause.is_some_and(|(_, end)| end.is_some());
        if is_paused || !self.open.is_empty() || !self.idle.is_empty() {
            self.review_due
                .get_or_insert(scene.now + if self.pause.is_some() { PATIENCE[1] } else { REVIEW });
        }
        news
    }

    fn wishes(&self) -> [bool; 2] {
        let wish = self.is_wanted && self.pause.is_none_or(|(_, end)| end.is_none());
        [wish, wish && self.takes_revocable]
    }

    fn review(&mut self, contention: Contention<'_>, scene: &mut Scene<'_>) -> Vec<u64> {
        let (now, patience) = (scene.now, PATIENCE[usize::from(self.pause.is_some())]);
        if let Some((_, end)) = &mut self.pause {
            end.take_if(|end| *end <= now || !scene.agents.all.keys().any(|&agent| contention(agent)[0]));
        }
        let is_in_the_way = |Offer { agent, bag, made }: &Offer| {
            let mut parts = bag.leased().into_iter().zip(contention(*agent));
            *made + patience <= now
                && parts.any(|(part, is_contended)| is_contended && part != Resources::NONE)
        };
        let lapsed = self.withdraw(is_in_the_way, scene);
        if !lapsed.is_empty() {
            let time = self.pause.map_or(PATIENCE[0], |(last, _)| LONGEST_PAUSE.min(last * 2));
            self.pause = Some((time, Some(now + time)));
        }
        lapsed
    }

    fn offer_or_release(&mut self, id: AgentId, contention: [bool; 2], scene: &mut Scene<'_>) -> Option<u64> {
        let (Idle { resources, is_granted }, agent) = self.idle.remove(&id).zip(scene.agents.all.get(&id))?;
        // As in Mesos, so that the cpus beside GPUs are left to those who use both.
        let (is_shunned, total, is_draining) =
            (agent.has_gpus() && !self.takes_gpus, agent.total.firm, agent.is_draining);
        let mut offered = [Resources::NONE; 2];
        for (class, idle) in resources.into_iter().enumerate().filter(|(_, idle)| *idle != Resources::NONE) {
            let filter = self.filters.get(&(id, class)).copied().filter(|(refused, _)| refused.covers(idle));
            let filter = filter.or(is_shunned.then(|| (total, scene.now + Duration::from_secs(3600))));
            let is_its_own = self.demands[class] && !is_draining && (is_granted || !contention[class]);
            match filter {
                // The allocator drops a filter as soon as more is free, even if another then takes that.
                Some((refused, end)) if is_granted => self.filter(id, class, refused, end, scene),
                None if is_its_own && idle.covers(LEAST_BULK) => {
                    self.lift(id, class, scene);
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
            scene.mail.push(Mail::Bulk(self.claims[class], id, Bulk::Release(idle)));
        }
        let bag = scene
            .agents
            .all
            .get_mut(&id)
            .filter(|_| offered != [Resources::NONE; 2])?
            .take_for_offer(offered);
        self.next_number += 1;
        self.open.insert(self.next_number, Offer { agent: id, bag, made: scene.now });
        self.by_agent.insert((id, self.next_number));
        Some(self.next_number)
    }

    fn take_back(&mut self, numbers: Vec<u64>, scene: &mut Scene<'_>) -> Vec<u64> {
        for &number in &numbers {
            self.close(number).inspect(|offer| self.put_back(offer.agent, &offer.bag, scene));
        }
        numbers
    }

    fn close(&mut self, number: u64) -> Option<Offer> {
        self.open.remove(&number).inspect(|offer| _ = self.by_agent.remove(&(offer.agent, number)))
    }

    fn put_back(&mut self, agent: AgentId, bag: &Bag, scene: &mut Scene<'_>) {
        scene.agents.give_back(agent, bag);
        self.add_idle(agent, bag);
    }

    fn add_idle(&mut self, agent: AgentId, bag: &Bag) {
        let idle = &mut self.idle.entry(agent).or_default().resources;
        idle.iter_mut().zip(bag.leased()).for_each(|(idle, more)| *idle += more);
        self.changed.insert(agent);
    }

    fn filter(
        &mut self,
        agent: AgentId,
        class: usize,
        refused: Resources,
        end: Instant,
        scene: &mut Scene<'_>,
    ) {
        if let Some((_, old)) = self.filters.insert((agent, class), (refused, end)) {
            self.filter_ends.remove(&(old, agent, class));
        }
        self.filter_ends.insert((end, agent, class));
        scene.mail.push(Mail::Bulk(self.claims[class], agent, Bulk::Refuse(Some(refused))));
    }

    fn lift(&mut self, agent: AgentId, class: usize, scene: &mut Scene<'_>) {
        if let Some((_, end)) = self.filters.remove(&(agent, class)) {
            self.filter_ends.remove(&(end, agent, class));
            scene.mail.push(Mail::Bulk(self.claims[class], agent, Bulk::Refuse(None)));
        }
    }
}
