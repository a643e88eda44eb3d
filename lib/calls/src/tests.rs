//! A queue with real rings, whose executors the tests play.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use kaon_runtime::shm::{CalleeEnd, SharedMemory, Words};
use kaon_schema::message::Task;
use kaon_schema::{ClaimId, LeaseId, Outcome, Report};
use proptest::prelude::*;

use crate::{AnswerKind, CallQueue, QueueEffect, RingAnswer};

struct QueueHarness {
    queue: CallQueue,
    now: Instant,
    executors: Vec<CalleeEnd>,
    started: Vec<u64>,
    results: BTreeMap<u64, Outcome>,
    returned: Vec<u64>,
    killed: Vec<u64>,
}

impl QueueHarness {
    /// Each executor has answered one call, in a microsecond.
    fn warm(executors: u32) -> Self {
        let (started, results, returned, killed) = Default::default();
        let queue = CallQueue::new(LeaseId(0), ClaimId(0), executors);
        let mut harness =
            Self { queue, now: Instant::now(), executors: Vec::new(), started, results, returned, killed };
        for _ in 0..executors {
            harness.add_executor();
        }
        harness.call(1000..1000 + u64::from(executors));
        for number in 0..executors as usize {
            assert!(harness.run_one(number).is_some());
        }
        harness.turn(Duration::ZERO);
        harness.started.clear();
        harness.results.clear();
        harness
    }

    fn add_executor(&mut self) -> SharedMemory {
        let file = SharedMemory::new_file().unwrap();
        let map = || SharedMemory::map(&file).unwrap();
        self.queue.add_rings(self.executors.len() as u64, map(), self.now);
        self.executors.push(CalleeEnd::new(map()));
        map()
    }

    fn call(&mut self, indexes: impl Iterator<Item = u64>) {
        self.queue.on_calls(indexes.map(|index| Task { index, ..Task::default() }).collect());
        self.turn(Duration::ZERO);
    }

    fn start(&mut self, number: usize) -> Option<u64> {
        let index = self.executors[number].claim(&mut Vec::new()).unwrap()?;
        self.started.push(index);
        Some(index)
    }

    fn answer(&mut self, number: usize) {
        self.executors[number].answer(AnswerKind::Value as u8, 1000, &[]);
    }

    fn run_one(&mut self, number: usize) -> Option<u64> {
        self.start(number).inspect(|_| self.answer(number))
    }

    fn crash(&mut self, number: usize) {
        let report = Report { outcome: Outcome::Crashed, ..Report::default() };
        self.queue.on_executor_end(number as u64, report, self.now);
    }

    fn turn(&mut self, after: Duration) -> Option<Instant> {
        self.now += after;
        self.queue.collect(self.now);
        let due = self.queue.feed(self.now);
        self.queue.report_answers();
        for effect in self.queue.effects.drain(..) {
            match effect {
                QueueEffect::Report(reports) => {
                    for report in reports.reports {
                        assert!(self.results.insert(report.index, report.outcome).is_none());
                    }
                }
                QueueEffect::Return(returned) => self.returned.extend(returned.indexes),
                QueueEffect::Kill(number) => self.killed.push(number),
                other => panic!("{other:?}"),
            }
        }
        due
    }
}

proptest! {
    #[test]
    fn each_call_starts_once_and_only_those_that_crash_are_blamed(
        crashing in prop::collection::btree_set(0..60u64, 0..6),
        steps in prop::collection::vec((0..2usize, 0..8u32, 0..30u64), 0..60),
    ) {
        let mut harness = QueueHarness::warm(2);
        let mut living = [0, 1];
        harness.call(0..60);
        for (slot, calls, pause_ms) in steps.into_iter().chain([(0, 60, 0), (1, 60, 0)].repeat(60)) {
            for _ in 0..calls {
                match harness.start(living[slot]) {
                    Some(index) if crashing.contains(&index) => {
                        harness.crash(living[slot]);
                        living[slot] = harness.executors.len();
                        harness.add_executor();
                    }
                    Some(_) => harness.answer(living[slot]),
                    None => break,
                }
            }
            harness.turn(Duration::from_millis(pause_ms));
        }
        let outcome = |index| if crashing.contains(&index) { Outcome::Crashed } else { Outcome::Exited };
        prop_assert_eq!(harness.results, BTreeMap::from_iter((0..60).map(|index| (index, outcome(index)))));
        prop_assert_eq!(harness.started.len(), BTreeSet::from_iter(&harness.started).len());
    }
}

#[test]
fn a_call_behind_a_slow_one_moves_to_an_idle_executor() {
    let mut harness = QueueHarness::warm(2);
    harness.call(0..2);
    assert_eq!([harness.start(0), harness.start(1)], [Some(0), None]);
    let due = harness.turn(Duration::ZERO).unwrap();
    harness.turn(due - harness.now);
    assert_eq!(harness.start(1), Some(1));
}

#[test]
fn a_lone_executor_runs_calls_in_order_through_a_stall_and_a_crash() {
    let mut harness = QueueHarness::warm(1);
    harness.call(0..5);
    harness.start(0);
    harness.turn(Duration::from_secs(1));
    harness.call(5..9);
    harness.answer(0);
    harness.turn(Duration::ZERO);
    harness.start(0);
    harness.crash(0);
    harness.add_executor();
    for _ in 0..9 {
        harness.turn(Duration::ZERO);
        harness.run_one(1);
    }
    assert_eq!(harness.started, Vec::from_iter(0..9));
}

#[test]
fn calls_come_back_out_of_a_ring_while_another_runs() {
    let mut harness = QueueHarness::warm(1);
    harness.call(0..4);
    harness.start(0);
    harness.queue.take_back(u32::MAX);
    harness.answer(0);
    harness.turn(Duration::ZERO);
    assert_eq!((harness.start(0), harness.returned), (None, vec![1, 2, 3]));
}

#[test]
fn an_executor_that_ends_between_calls_is_blamed_on_none() {
    let mut harness = QueueHarness::warm(1);
    harness.call(0..3);
    harness.run_one(0);
    harness.crash(0);
    harness.turn(Duration::ZERO);
    assert_eq!(harness.results, BTreeMap::from([(0, Outcome::Exited)]));
    assert_eq!(harness.queue.unanswered(), 2);
}

#[test]
fn an_executor_that_overwrites_its_rings_is_killed_once_and_its_call_is_blamed() {
    let mut harness = QueueHarness::warm(0);
    harness.queue.slots = 1;
    let memory = harness.add_executor();
    harness.call(0..1);
    for at in 0..memory.count() {
        memory.swap(at, 0x4141_4141_4141_4141);
    }
    for _ in 0..2 {
        harness.turn(Duration::ZERO);
    }
    assert_eq!(harness.queue.arm(harness.now), None);
    harness.crash(0);
    harness.turn(Duration::ZERO);
    assert_eq!((harness.killed, harness.results), (vec![0], BTreeMap::from([(0, Outcome::Crashed)])));
}

#[test]
fn a_refusal_keeps_its_reason_and_its_error() {
    let mut bytes = b"error".to_vec();
    RingAnswer::append_reason(&mut bytes, "no numpy");
    let report =
        RingAnswer { index: 0, attempt: 1, kind: AnswerKind::Refusal, run_ns: 0, bytes }.into_report();
    assert_eq!(
        (report.outcome, &*report.message, &*report.value),
        (Outcome::SpawnFailed, "no numpy", &b"error"[..])
    );
}

#[test]
fn a_call_that_a_dismissed_executor_had_not_started_goes_back_to_the_dispatcher() {
    let mut harness = QueueHarness::warm(2);
    harness.call(0..2);
    assert_eq!(harness.start(0), Some(0));
    harness.turn(Duration::from_millis(30));
    harness.queue.slots = 1;
    harness.queue.take_back(1);
    harness.turn(Duration::ZERO);
    assert!(harness.returned.is_empty());
    harness.crash(1);
    harness.turn(Duration::ZERO);
    assert_eq!((harness.returned, harness.results.len()), (vec![1], 0));
}

#[test]
fn a_lone_call_goes_to_the_executor_that_has_another_cpu() {
    let mut harness = QueueHarness::warm(2);
    harness.executors[0].set_cpu(0);
    harness.executors[1].set_cpu(1);
    for own_cpu in [0, 1] {
        harness.queue.own_cpu = Some(own_cpu);
        harness.call(own_cpu as u64..own_cpu as u64 + 1);
        assert_eq!(harness.run_one(1 - own_cpu), Some(own_cpu as u64));
    }
}
