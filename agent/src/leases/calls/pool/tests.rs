//! A pool with executors that the tests play.

use std::collections::BTreeSet;

use kaon_runtime::shm::{CalleeEnd, CallerEnd, SharedMemory, Words, monotonic_ns};
use kaon_schema::message::{AgentToExecutor, AgentToLauncher};
use proptest::prelude::*;

use super::*;

/// A pool, its executors, its launcher, and a holder that sends returned calls again.
struct PoolHarness {
    pool: ExecutorPool,
    now: Instant,
    batches: BTreeMap<u64, Vec<u64>>,
    results: BTreeMap<u64, Outcome>,
}

impl PoolHarness {
    fn new(slots: u32, timeout: Option<Duration>) -> Self {
        let pool = ExecutorPool::new(LeaseId(0), ClaimId(0), slots, timeout);
        Self { pool, now: Instant::now(), batches: BTreeMap::new(), results: BTreeMap::new() }
    }

    fn call(&mut self, indexes: impl IntoIterator<Item = u64>) {
        self.pool.on_calls(indexes.into_iter().map(|index| Task { index, ..Task::default() }).collect());
    }

    fn end(&mut self, number: u64) {
        self.batches.remove(&number);
        self.pool.on_ended(Report { index: number, exit_code: Some(1), ..Report::default() });
        self.pool.on_disconnected(number, self.now);
    }

    /// Each executor answers its batch, unless it holds a call that crashes or one that hangs.
    fn turn(&mut self, crashing: &BTreeSet<u64>, hanging: Option<u64>) {
        self.now += Duration::from_micros(100);
        self.pool.step(self.now);
        for effect in std::mem::take(&mut self.pool.effects) {
            match effect {
                LeaseEffect::StartExecutor(number) => self.pool.on_ready(number, false, self.now).unwrap(),
                LeaseEffect::DismissExecutor(number)
                | LeaseEffect::ToLauncher(AgentToLauncher::Kill(Kill { index: Some(number), .. })) => {
                    self.end(number)
                }
                LeaseEffect::ToExecutor(number, AgentToExecutor::Tasks(it)) => {
                    assert!(
                        self.batches
                            .insert(number, it.tasks.iter().map(|call| call.index).collect())
                            .is_none()
                    );
                }
                LeaseEffect::ToHolder(AgentToHolder::Returned(it)) => self.call(it.indexes),
                LeaseEffect::ToHolder(AgentToHolder::Reports(it)) => self.record(&it),
                other => panic!("{other:?}"),
            }
        }
        for (number, batch) in self.batches.clone() {
            if batch.iter().any(|index| crashing.contains(index)) {
                self.end(number);
            } else if hanging.is_none_or(|index| !batch.contains(&index)) {
                let reports = batch.into_iter().map(|index| Report { index, ..Report::default() }).collect();
                let answers = Reports { reports, ..Reports::default() };
                self.batches.remove(&number);
                self.pool.on_answers(number, &answers, self.now).unwrap();
                self.record(&answers);
            }
        }
    }

    fn record(&mut self, answers: &Reports) {
        for report in &answers.reports {
            assert!(self.results.insert(report.index, report.outcome).is_none());
        }
    }
}

proptest! {
    #[test]
    fn only_calls_that_crash_are_charged(
        crashing in prop::collection::btree_set(0..80u64, 0..5),
        sizes in prop::collection::vec(0..4u32, 0..12),
    ) {
        let mut harness = PoolHarness::new(2, None);
        harness.call(0..80);
        for slots in sizes.into_iter().chain([2; 200]) {
            harness.pool.set_slots(slots);
            harness.turn(&crashing, None);
        }
        let wanted = (0..80).map(|index| (index, if crashing.contains(&index) { Outcome::Crashed } else { Outcome::Exited }));
        prop_assert_eq!(harness.results, BTreeMap::from_iter(wanted));
    }
}

#[test]
fn a_call_past_its_timeout_alone_is_charged() {
    let mut harness = PoolHarness::new(1, Some(Duration::from_millis(1)));
    harness.call(0..9);
    for _ in 0..50 {
        harness.turn(&BTreeSet::new(), Some(4));
    }
    assert!(harness.results.iter().all(|(&index, &outcome)| (index == 4) == (outcome == Outcome::TimedOut)));
    assert_eq!(harness.results.len(), 9);
}

#[test]
fn an_executor_that_is_recalled_as_it_starts_still_serves_a_call() {
    let mut harness = PoolHarness::new(1, None);
    harness.call(0..3);
    harness.turn(&BTreeSet::new(), None);
    harness.pool.set_slots(0);
    for _ in 0..5 {
        harness.turn(&BTreeSet::new(), None);
    }
    assert_eq!((harness.results.len(), harness.pool.executors.len()), (1, 0));
}

#[test]
fn a_holder_that_keeps_a_recalled_slot_waiting_is_evicted() {
    let mut harness = PoolHarness::new(1, None);
    harness.call([7]);
    for _ in 0..2 {
        harness.turn(&BTreeSet::new(), Some(7));
    }
    harness.pool.on_piece_awaited(0, harness.now);
    for (slots, effects) in [(1, vec![]), (0, vec![LeaseEffect::DropHolder])] {
        harness.pool.set_slots(slots);
        harness.pool.step(harness.now + HOLDER_TIMEOUT);
        assert_eq!(harness.pool.effects, effects);
    }
}

#[test]
fn calls_that_are_declined_keep_their_place() {
    let mut harness = PoolHarness::new(1, None);
    harness.call([0]);
    for _ in 0..2 {
        harness.turn(&BTreeSet::new(), None);
    }
    harness.call(1..4);
    harness.turn(&BTreeSet::new(), Some(1));
    harness.call(4..6);
    harness.pool.on_declined(0, &Returned { indexes: vec![2, 3], ..Returned::default() }).unwrap();
    harness.pool.effects.clear();
    harness.pool.give_back_all();
    harness.pool.step(harness.now);
    let returned = Returned { indexes: vec![2, 3, 4, 5], ..Returned::default() };
    assert_eq!(harness.pool.effects, [LeaseEffect::ToHolder(returned.into())]);
}

#[test]
fn an_executor_that_retires_is_replaced_and_no_call_is_charged() {
    let mut harness = PoolHarness::new(1, None);
    harness.call(0..3);
    harness.turn(&BTreeSet::new(), None);
    harness.turn(&BTreeSet::new(), None);
    harness.pool.on_retiring(0);
    for _ in 0..5 {
        harness.turn(&BTreeSet::new(), None);
    }
    assert!(harness.results.values().eq(&[Outcome::Exited; 3]));
    assert!(harness.pool.executors.keys().eq(&[1]));
}

#[test]
fn an_answer_out_of_turn_is_refused() {
    let mut harness = PoolHarness::new(1, None);
    harness.call([7]);
    for _ in 0..2 {
        harness.turn(&BTreeSet::new(), Some(7));
    }
    let other = Reports { reports: vec![Report::default()], ..Reports::default() };
    assert!(harness.pool.on_answers(0, &other, harness.now).is_err());
}

type RingEnds = (CallerEnd<Vec<u8>>, CalleeEnd, SharedMemory);

/// A pool whose client has taken over the queue, with both ends of each executor's rings.
fn direct_pool(slots: u32, timeout: Option<Duration>) -> (PoolHarness, Vec<RingEnds>) {
    let mut harness = PoolHarness::new(slots, timeout);
    harness.pool.holder_takes_rings = true;
    harness.call(0..slots.into());
    harness.pool.step(harness.now);
    for number in 0..slots.into() {
        harness.pool.on_ready(number, true, harness.now).unwrap();
    }
    let mut rings = Vec::new();
    for effect in step(&mut harness, Duration::ZERO) {
        if let LeaseEffect::RingsToHolder(_, descriptors) = effect {
            let map = || SharedMemory::map(&descriptors.0[0]).unwrap();
            rings.push((CallerEnd::new(map()), CalleeEnd::new(map()), map()));
        }
    }
    assert_eq!(rings.len(), slots as usize);
    (harness, rings)
}

fn step(harness: &mut PoolHarness, after: Duration) -> Vec<LeaseEffect> {
    harness.now += after;
    harness.pool.step(harness.now);
    std::mem::take(&mut harness.pool.effects)
}

#[test]
fn a_recall_takes_the_first_executor_to_pause_whatever_the_rings_hold() {
    let (mut harness, rings) = direct_pool(2, None);
    for (.., memory) in &rings {
        for at in 0..memory.count() {
            memory.swap(at, u64::MAX);
        }
    }
    harness.pool.set_slots(1);
    assert_eq!(
        step(&mut harness, Duration::ZERO),
        [0, 1].map(|number| LeaseEffect::ToExecutor(number, Pause {}.into()))
    );
    harness.pool.on_paused(0);
    assert_eq!(step(&mut harness, Duration::ZERO)[0], LeaseEffect::DismissExecutor(0));
    harness.pool.on_paused(1);
    assert_eq!(
        step(&mut harness, GRACE),
        [LeaseEffect::ToExecutor(1, Resume {}.into()), kill(LeaseId(0), 0)]
    );
}

#[test]
fn a_timeout_names_the_item_that_ran_even_if_the_executor_misstates_its_start() {
    const TIMEOUT: Duration = Duration::from_secs(100);
    for since_ns in [monotonic_ns(), u64::MAX] {
        let (mut harness, mut rings) = direct_pool(1, Some(TIMEOUT));
        let (caller, callee, _) = &mut rings[0];
        assert_eq!(step(&mut harness, 9 * TIMEOUT), []);
        caller.push(0, Vec::new());
        caller.publish();
        callee.claim(&mut Vec::new()).unwrap();
        callee.set_running(7, since_ns);
        assert_eq!(step(&mut harness, TIMEOUT), [kill(LeaseId(0), 0)]);
        harness.end(0);
        let Some(LeaseEffect::ToHolder(AgentToHolder::ExecutorEnd(end))) =
            step(&mut harness, Duration::ZERO).pop()
        else {
            panic!("the client was not told");
        };
        assert_eq!((end.report.outcome, end.report.item), (Outcome::TimedOut, 7));
    }
}

#[test]
fn a_client_with_the_rings_gets_a_new_executor_only_when_it_asks() {
    let (mut harness, _) = direct_pool(1, None);
    harness.end(0);
    let is_start = |effect: &LeaseEffect| matches!(effect, LeaseEffect::StartExecutor(_));
    assert!(!step(&mut harness, Duration::ZERO).iter().any(is_start));
    harness.pool.on_executors_wanted(5);
    assert_eq!(step(&mut harness, Duration::ZERO), [LeaseEffect::StartExecutor(1)]);
    harness.end(1);
    assert!(!step(&mut harness, Duration::ZERO).iter().any(is_start));
}
