//! What the allocator takes over one event, in a small cluster and in a large one.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use anyhow::{Result, ensure};
use kaon_dispatch::AllocatorRequest;
use kaon_master::AllocatorBench;
use kaon_schema::message::{Freed, Resize};
use kaon_schema::{AgentId, ClaimId, LeaseId, MilliCpus, Resources};
use kaon_stats::Samples;

use crate::Settings;
use crate::report::{BenchmarkReport, Bound, Unit};

const USERS: usize = 1000;
const AGENT: Resources = size(32, 128);
const STEPS_PER_ROUND: usize = 1000;

const fn size(cpus: u32, gibibytes: u64) -> Resources {
    Resources::new(MilliCpus::whole(cpus), gibibytes << 30)
}

struct Scene {
    name: &'static str,
    /// Each user has one job, with tasks of one of these sizes.
    slots: &'static [Resources],
    /// How many slots it wants, for each hundred agents.
    wanted: u32,
    step: fn(&mut Model),
}

const SCENES: [Scene; 4] = [
    Scene {
        name: "a job comes and goes, with room",
        slots: &[size(1, 2)],
        wanted: 2,
        step: Model::run_a_job,
    },
    Scene {
        name: "a slot changes hands, cpus full",
        slots: &[size(1, 2)],
        wanted: 1000,
        step: Model::release_a_slot,
    },
    Scene {
        name: "the same, memory full, 3 sizes",
        slots: &[size(1, 6), size(1, 8), size(2, 12)],
        wanted: 1000,
        step: Model::release_a_slot,
    },
    Scene {
        name: "a job comes and goes, cpus full",
        slots: &[size(1, 2)],
        wanted: 1000,
        step: Model::run_a_job,
    },
];

enum AllocationEvent {
    Opened(ClaimId, usize, Resources, u32),
    Closed(ClaimId),
    Request(ClaimId, AllocatorRequest),
    Freed(AgentId, Freed),
}

/// Agents that free recalled slots at once, and holders that fill new ones at once.
struct Model {
    rig: AllocatorBench,
    events: VecDeque<AllocationEvent>,
    leases: HashMap<LeaseId, (ClaimId, u32)>,
    /// Some of these have ended.
    granted: Vec<LeaseId>,
    next_claim: u64,
    random: fastrand::Rng,
    times: Vec<u64>,
}

impl Model {
    fn new(agents: usize, scene: &Scene) -> Result<Self> {
        let (events, leases, granted, next_claim, times) = Default::default();
        let (rig, random) =
            (AllocatorBench::new(std::iter::repeat_n(AGENT, agents), USERS), fastrand::Rng::with_seed(1));
        let mut model = Self { rig, events, leases, granted, next_claim, random, times };
        for user in 0..USERS {
            model.open(user, scene.slots[user % scene.slots.len()], scene.wanted * agents as u32 / 100);
        }
        while !model.events.is_empty() {
            model.pass(usize::MAX);
        }
        ensure!(model.leases.len() >= agents, "the cluster is not in use");
        Ok(model)
    }

    fn open(&mut self, user: usize, slot: Resources, wanted: u32) -> ClaimId {
        self.next_claim += 1;
        self.events.push_back(AllocationEvent::Opened(ClaimId(self.next_claim), user, slot, wanted));
        ClaimId(self.next_claim)
    }

    fn run_a_job(&mut self) {
        let user = self.random.usize(..USERS);
        let claim = self.open(user, size(1, 2), 1);
        self.settle();
        self.events.push_back(AllocationEvent::Closed(claim));
        self.settle();
    }

    fn release_a_slot(&mut self) {
        while self.events.is_empty() {
            let at = self.random.usize(..self.granted.len());
            match self.leases.get(&self.granted[at]) {
                Some(&(claim, slots)) => {
                    let request = AllocatorRequest::Release { lease: self.granted[at], keep: slots - 1 };
                    self.events.push_back(AllocationEvent::Request(claim, request));
                }
                None => _ = self.granted.swap_remove(at),
            }
        }
        self.settle();
    }

    /// Each event has a pass to itself, which is the most that it can cost.
    fn settle(&mut self) {
        while !self.events.is_empty() {
            self.pass(1);
        }
    }

    fn pass(&mut self, most_events: usize) {
        let started = Instant::now();
        for event in self.events.drain(..most_events.min(self.events.len())) {
            match event {
                AllocationEvent::Opened(claim, user, slot, slots) => {
                    self.rig.open(claim, user, slot);
                    self.rig.on_request(claim, AllocatorRequest::Demand { slots, avoid: Vec::new() });
                }
                AllocationEvent::Closed(claim) => self.rig.close(claim),
                AllocationEvent::Request(claim, request) => self.rig.on_request(claim, request),
                AllocationEvent::Freed(agent, freed) => self.rig.on_freed(agent, &freed),
            }
        }
        let orders = self.rig.pass();
        self.times.push(started.elapsed().as_nanos() as u64);
        orders.into_iter().for_each(|(agent, order)| self.obey(agent, &order));
    }

    fn obey(&mut self, agent: AgentId, &Resize { lease, claim, slots, .. }: &Resize) {
        let old =
            if slots == 0 { self.leases.remove(&lease) } else { self.leases.insert(lease, (claim, slots)) };
        self.granted.extend(old.is_none().then_some(lease));
        self.events.push_back(match old.map_or(0, |(_, slots)| slots).checked_sub(slots) {
            Some(slots) => AllocationEvent::Freed(agent, Freed { lease, slots }),
            None => AllocationEvent::Request(claim, AllocatorRequest::Filled(lease)),
        });
    }
}

pub fn decisions(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    for scene in &SCENES {
        let mut models = [Model::new(100, scene)?, Model::new(10_000, scene)?];
        let [mut all, mut tails] = <[[Samples; 2]; 2]>::default();
        for _ in 0..settings.rounds {
            for ((model, all), tails) in models.iter_mut().zip(&mut all).zip(&mut tails) {
                model.times.clear();
                (0..STEPS_PER_ROUND).for_each(|_| (scene.step)(model));
                model.times.sort_unstable();
                tails.add_round(vec![model.times[model.times.len() * 99 / 100]]);
                all.add_round(model.times.clone());
            }
        }
        let name = scene.name;
        report.row(&format!("{name}: 100"), Unit::Nanoseconds, &all[0]);
        report.row(&format!("{name}: 10,000"), Unit::Nanoseconds, &all[1]);
        report.estimate_target(&format!("{name}: p99"), Unit::Nanoseconds, all[1].p99(), Bound::AtMost(20e3));
        report.ratio_target(
            &format!("{name}: p99 / that at 100"),
            tails[1].ratio_to(&tails[0]),
            Bound::AtMost(2.0),
        );
    }
    Ok(())
}
