use std::collections::BTreeMap;

use kaon_schema::message::{Instance, InstanceState};
use kaon_schema::{AgentId, LeaseId};
use proptest::prelude::*;

use super::rollout::{Key, Placed, plan};
use crate::store::rows::Course;

/// A service's members, and agents that do as they are told when a test lets them.
#[derive(Default)]
struct World {
    course: Course,
    stops_first: bool,
    members: BTreeMap<Key, Placed>,
    leases: u64,
    /// Where new instances go. Those before it are draining.
    agent: u64,
}

impl World {
    fn running(instances: u32, stops_first: bool) -> Self {
        let mut world = Self {
            course: Course { instances, target: 1, ..Course::default() },
            stops_first,
            ..Self::default()
        };
        world.converge();
        (world.course.stable, world.course.target) = (Some(1), 2);
        world
    }

    fn step(&mut self) {
        let plan = plan(&self.course, &self.members, self.stops_first, false, |agent| agent.0 < self.agent);
        plan.stop
            .iter()
            .chain(&plan.stop_for_move)
            .for_each(|key| self.members.get_mut(key).unwrap().info.state = InstanceState::Stopping);
        for index in plan.start {
            self.leases += 1;
            let info = Instance {
                index,
                lease: LeaseId(self.leases),
                version: self.course.current(),
                ..Instance::default()
            };
            self.members.insert((index, info.lease), Placed { agent: AgentId(self.agent), info });
        }
    }

    /// Lets one of those that are starting or stopping get there. Returns whether there was one.
    fn advance(&mut self, choice: usize) -> bool {
        let moving =
            Vec::from_iter(self.members.iter().filter(|(_, it)| !it.is_running()).map(|(&key, _)| key));
        let Some(key) = moving.get(choice % moving.len().max(1)) else { return false };
        match self.members[key].is_stopping() {
            true => _ = self.members.remove(key),
            false => self.members.get_mut(key).unwrap().info.state = InstanceState::Running,
        }
        true
    }

    fn converge(&mut self) {
        assert!((0..1000).any(|_| (self.step(), !self.advance(0)).1), "it never comes to rest");
    }

    fn count(&self, is_it: impl Fn(&Placed) -> bool) -> u32 {
        self.members.values().filter(|it| is_it(it)).count() as u32
    }
}

proptest! {
    #[test]
    fn an_update_keeps_its_service_up_and_ends_with_one_new_instance_of_each_index(
        instances in 1..20u32,
        stops_first: bool,
        choices in prop::collection::vec(0..100usize, 0..80),
    ) {
        let (mut world, quarter) = (World::running(instances, stops_first), (instances / 4).max(1));
        for choice in choices {
            world.step();
            let (running, live) = (world.count(Placed::is_running), world.count(|it| !it.is_stopping()));
            prop_assert!(running + quarter * u32::from(stops_first) >= instances && live <= instances + quarter);
            prop_assert!(!stops_first || world.members.len() as u32 <= instances);
            prop_assert!(world.count(|it| it.info.version == 2) <= 1 || world.count(|it| it.info.version == 2 && it.is_running()) > 0);
            world.advance(choice);
        }
        world.converge();
        let members = Vec::from_iter(world.members.values().map(|it| (it.info.index, it.info.version)));
        prop_assert_eq!(members, Vec::from_iter((0..instances.into()).map(|index| (index, 2))));
    }

    #[test]
    fn after_any_halts_losses_drains_and_scalings_each_index_has_one_instance(
        stops_first: bool,
        steps in prop::collection::vec((0..8u8, 0..12usize), 0..60),
    ) {
        let mut world = World::running(6, stops_first);
        for (kind, number) in steps {
            match kind {
                0 => world.course.halt = Some(String::new()),
                1 => (world.course.target, world.course.halt) = (world.course.target + 1, None),
                2 => world.course.instances = number as u32,
                3 => world.members.retain(|key, _| key.1.0 % 12 != number as u64),
                4 => world.agent += 1,
                _ => _ = world.advance(number),
            }
            world.step();
        }
        world.converge();
        let indexes = Vec::from_iter(world.members.keys().map(|key| key.0));
        prop_assert_eq!(indexes, Vec::from_iter(0..world.course.wanted()));
        prop_assert_eq!(world.count(|it| it.agent.0 < world.agent), 0);
    }
}
