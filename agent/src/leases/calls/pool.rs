//! One lease's executors and its queue of calls. No I/O.
//!
//! To the launcher an executor is a task, which takes a slot for as long as it lives. Calls bypass the launcher.
//! An executor has one batch at a time, and answers in order, so what it still owes is always known.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_schema::message::{AgentToHolder, Kill, Reports, Returned, Task, Tasks};
use kaon_schema::{ClaimId, LeaseId, Outcome, Report, limits};
use rustc_hash::FxHashSet;

use crate::leases::credit::{HOLDER_TIMEOUT, HolderCredit};
use crate::leases::effect::LeaseEffect;

/// A batch holds about this much work, so calls that take longer go singly.
const BATCH_TIME: Duration = Duration::from_millis(10);
/// How long an executor has to end once its socket is closed.
const GRACE: Duration = Duration::from_secs(1);

const MAX_SUSPECTS: usize = 1 << 16;

/// An executor answered for a call that it doesn't have.
#[derive(Debug, thiserror::Error)]
#[error("it answered for a call that it was not given, or out of order")]
pub(in crate::leases) struct OutOfTurn;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum SocketState {
    /// The executor has not said that it is ready.
    #[default]
    Awaited,
    Open,
    Closed,
}

#[derive(Clone, Copy)]
struct SentBatch {
    at: Instant,
    calls: u32,
}

#[derive(Default)]
struct PooledExecutor {
    socket: SocketState,
    /// The calls that it owes an answer for. All but a batch's first keep their input, in case they are declined.
    owed: VecDeque<Task>,
    /// Whether the holder has asked for calls back since this batch was sent.
    is_asked_back: bool,
    /// Whether it wants no further batch.
    is_retiring: bool,
    /// Its last one.
    batch: Option<SentBatch>,
    /// When it is killed.
    deadline: Option<Instant>,
    has_timed_out: bool,
    /// The pieces of blobs that its holder has yet to send or take.
    pieces: HolderCredit<1>,
    /// How its process ended. Its last answers may still be in its socket then.
    end: Option<Report>,
}

impl PooledExecutor {
    fn is_idle(&self) -> bool {
        self.socket == SocketState::Open && self.owed.is_empty() && self.end.is_none() && !self.has_timed_out
    }

    fn dismiss(&mut self, now: Instant) {
        let grace = if self.socket == SocketState::Open { GRACE } else { Duration::ZERO };
        self.socket = SocketState::Closed;
        self.deadline = Some(now + grace);
    }

    /// Whether it has had no call yet, and can still get one.
    fn is_fresh(&self) -> bool {
        self.batch.is_none() && self.socket != SocketState::Closed
    }
}

pub(in crate::leases) struct ExecutorPool {
    lease: LeaseId,
    claim: ClaimId,
    pub slots: u32,
    timeout: Option<Duration>,
    queue: VecDeque<Task>,
    executors: BTreeMap<u64, PooledExecutor>,
    next_executor: u64,
    /// A moving average of how long a call takes.
    call_time: Option<Duration>,
    /// Calls of a batch in which some call crashed its executor. Each goes alone, to find out which.
    suspects: FxHashSet<u64>,
    pub effects: Vec<LeaseEffect>,
}

impl ExecutorPool {
    pub fn new(lease: LeaseId, claim: ClaimId, slots: u32, timeout: Option<Duration>) -> Self {
        Self {
            lease,
            claim,
            slots,
            timeout,
            queue: VecDeque::new(),
            executors: BTreeMap::new(),
            next_executor: 0,
            call_time: None,
            suspects: FxHashSet::default(),
            effects: Vec::new(),
        }
    }

    /// Queues the calls that there is room for, and returns the rest.
    pub fn on_calls(&mut self, calls: Vec<Task>) {
        self.queue.extend(calls);
        self.give_back_surplus();
    }

    fn give_back_surplus(&mut self) {
        let surplus = self.queue.len().saturating_sub((self.slots + limits::PREFETCH_TASKS) as usize);
        if surplus > 0 {
            self.give_back(surplus);
        }
    }

    /// Returns up to `count` queued calls, but none that a slot is free for.
    pub fn take_back(&mut self, count: u32) {
        let busy = self.executors.values().filter(|executor| !executor.owed.is_empty()).count();
        let waiting = self.queue.len().saturating_sub((self.slots as usize).saturating_sub(busy));
        self.give_back(waiting.min(count as usize));
        if count as usize > waiting {
            for executor in self.executors.values_mut() {
                executor.is_asked_back = true;
            }
        }
    }

    /// Returns up to `count` calls from the back of the queue.
    pub fn give_back(&mut self, count: usize) {
        let indexes =
            self.queue.drain(self.queue.len().saturating_sub(count)..).map(|call| call.index).collect();
        self.effects
            .push(LeaseEffect::ToHolder(Returned { lease: self.lease, claim: self.claim, indexes }.into()));
    }

    pub fn on_ready(&mut self, number: u64) {
        if let Some(executor) = self.executors.get_mut(&number) {
            executor.socket = SocketState::Open;
        }
    }

    /// Hears that an executor wants to end after the calls that it has.
    pub fn on_retiring(&mut self, number: u64) {
        if let Some(executor) = self.executors.get_mut(&number) {
            executor.is_retiring = true;
        }
    }

    /// One that was never ready stays awaited, so that its end counts as a failure to start.
    pub fn on_disconnected(&mut self, number: u64, now: Instant) {
        if let Some(executor) = self.executors.get_mut(&number).filter(|it| it.socket != SocketState::Closed)
        {
            executor.deadline = Some(now + GRACE);
            if executor.socket == SocketState::Open {
                executor.socket = SocketState::Closed;
            }
        }
    }

    /// An executor has asked for a piece or sent one, and waits for the holder's answer.
    pub fn on_piece_awaited(&mut self, number: u64, now: Instant) {
        if let Some(executor) = self.executors.get_mut(&number) {
            executor.pieces.on_sent(1, now);
            executor.pieces.restart_wait(now);
        }
    }

    pub fn on_piece_answered(&mut self, number: u64, now: Instant) {
        if let Some(executor) = self.executors.get_mut(&number) {
            executor.pieces.on_acknowledged(1);
            executor.pieces.restart_wait(now);
        }
    }

    /// The launcher has reported an executor's exit.
    pub fn on_ended(&mut self, report: Report) {
        if let Some(executor) = self.executors.get_mut(&report.index) {
            executor.end = Some(report);
        }
    }

    /// Removes an executor without blaming any call.
    pub fn forget_executor(&mut self, number: u64) {
        self.executors.remove(&number);
        self.effects.push(LeaseEffect::DismissExecutor(number));
    }

    /// Checks answers, which the caller then passes on.
    pub fn on_answers(&mut self, number: u64, answers: &Reports, now: Instant) -> Result<(), OutOfTurn> {
        let executor = self.executors.get_mut(&number).ok_or(OutOfTurn)?;
        let answered = answers.reports.iter().map(|it| (it.index, it.attempt));
        let count = answers.reports.len();
        if (answers.lease, answers.claim) != (self.lease, self.claim)
            || !answered.eq(executor.owed.iter().map(|call| (call.index, call.attempt)).take(count))
        {
            return Err(OutOfTurn);
        }
        executor.owed.drain(..count);
        if let Some(batch) = executor.batch.filter(|_| executor.owed.is_empty() && count > 0) {
            let each = now.saturating_duration_since(batch.at) / batch.calls;
            self.call_time = Some(self.call_time.map_or(each, |mean| (mean + each) / 2));
            executor.deadline = None;
        }
        Ok(())
    }

    /// Takes calls that an executor gives back, because the one before them is slow or its last. They go to the front
    /// of the queue, so that a lone executor runs all calls in order.
    pub fn on_declined(&mut self, number: u64, declined: &Returned) -> Result<(), OutOfTurn> {
        let PooledExecutor { owed, batch, is_asked_back, .. } =
            self.executors.get_mut(&number).ok_or(OutOfTurn)?;
        let kept = owed.len().checked_sub(declined.indexes.len()).ok_or(OutOfTurn)?;
        if (declined.lease, declined.claim) != (self.lease, self.claim)
            || !owed.range(kept..).map(|call| &call.index).eq(&declined.indexes)
        {
            return Err(OutOfTurn);
        }
        let is_whole_batch = batch.is_some_and(|batch| batch.calls as usize == declined.indexes.len());
        for call in owed.drain(kept..).rev() {
            self.queue.push_front(call);
        }
        if *is_asked_back || is_whole_batch {
            self.give_back(usize::MAX);
        }
        self.give_back_surplus();
        self.call_time = None;
        Ok(())
    }

    /// Acts on all that it has heard, and says when it next has to.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        let is_gone = |_: &u64, executor: &mut PooledExecutor| {
            executor.end.is_some() && executor.socket != SocketState::Open
        };
        for (number, executor) in Vec::from_iter(self.executors.extract_if(.., is_gone)) {
            self.effects.push(LeaseEffect::DismissExecutor(number));
            self.charge_exit(executor);
        }
        for (&number, executor) in self.executors.iter_mut().filter(|(_, it)| it.is_retiring && it.is_idle())
        {
            executor.dismiss(now);
            self.effects.push(LeaseEffect::DismissExecutor(number));
        }
        self.dismiss_surplus(now);
        self.send_batches(now);
        self.start_executors();
        for (&number, executor) in &mut self.executors {
            if executor.deadline.take_if(|due| *due <= now).is_some() {
                executor.has_timed_out |= executor.socket == SocketState::Open;
                self.effects.push(LeaseEffect::ToLauncher(
                    Kill { lease: self.lease, gently: false, index: Some(number) }.into(),
                ));
            }
        }
        let holder_deadline = self.review_holder(now);
        self.executors.values().filter_map(|executor| executor.deadline).chain(holder_deadline).min()
    }

    /// For the end of the lease. Returns the last that its holder is to hear, which gives back all queued calls.
    pub fn close(&mut self, now: Instant) -> Vec<AgentToHolder> {
        self.step(now);
        self.give_back(usize::MAX);
        let for_holder = |effect| match effect {
            LeaseEffect::ToHolder(message) => Some(message),
            _ => None,
        };
        self.effects.drain(..).filter_map(for_holder).collect()
    }

    /// Drops a holder that keeps an executor waiting for a piece while slots are recalled. Says when to look again.
    fn review_holder(&mut self, now: Instant) -> Option<Instant> {
        if self.executors.len() <= self.slots as usize {
            return None;
        }
        let waiting_since =
            self.executors.values().filter_map(|executor| executor.pieces.blocked_since()).min()?;
        if now < waiting_since + HOLDER_TIMEOUT {
            return Some(waiting_since + HOLDER_TIMEOUT);
        }
        for executor in self.executors.values_mut() {
            executor.pieces = HolderCredit::default();
        }
        self.effects.push(LeaseEffect::DropHolder);
        None
    }

    /// Charges an executor's exit to the call that it was running, if that is known.
    fn charge_exit(&mut self, executor: PooledExecutor) {
        let PooledExecutor { socket, owed, has_timed_out, end, .. } = executor;
        let mut report = end.unwrap_or_default();
        let how = match (report.exit_code, report.signal) {
            _ if report.outcome == Outcome::OutOfMemory => report.message.clone(),
            (_, Some(signal)) => format!("was killed by {}", kaon_schema::signal_name(signal)),
            (code, None) => format!("exited with code {}", code.unwrap_or_default()),
        };
        let charged = match owed.len() {
            0 if socket == SocketState::Awaited => {
                if !report.outcome.is_launch_failure() {
                    report.outcome = Outcome::SpawnFailed;
                    report.message = format!("its executor {how} before it was ready");
                }
                self.queue.pop_front().map(|call| (call.index, call.attempt))
            }
            0 => None,
            1 => {
                report.outcome = if has_timed_out { Outcome::TimedOut } else { Outcome::Crashed };
                report.message = format!("its executor {how}");
                owed.front().map(|call| (call.index, call.attempt))
            }
            _ => {
                let indexes: Vec<u64> = owed.iter().map(|call| call.index).collect();
                if self.suspects.len() > MAX_SUSPECTS {
                    self.suspects.clear();
                }
                self.suspects.extend(&indexes);
                self.effects.push(LeaseEffect::ToHolder(
                    Returned { lease: self.lease, claim: self.claim, indexes }.into(),
                ));
                None
            }
        };
        if let Some((index, attempt)) = charged {
            let reports = vec![Report { index, attempt, run_us: 0, ..report }];
            self.effects.push(LeaseEffect::ToHolder(
                Reports { lease: self.lease, claim: self.claim, reports, durable: false }.into(),
            ));
        }
    }

    /// Dismisses executors in recalled slots. A new one first gets a call, or a slot that keeps changing hands would
    /// never serve any.
    fn dismiss_surplus(&mut self, now: Instant) {
        let staying =
            self.executors.values().filter(|executor| executor.socket != SocketState::Closed).count();
        let surplus = staying.saturating_sub(self.slots as usize);
        let may_go = |executor: &PooledExecutor| {
            if executor.is_fresh() { self.queue.is_empty() } else { executor.is_idle() }
        };
        let going = self.executors.iter_mut().rev().filter(|(_, executor)| may_go(executor)).take(surplus);
        for (&number, executor) in going {
            executor.dismiss(now);
            self.effects.push(LeaseEffect::DismissExecutor(number));
        }
        let fresh = self.executors.values().filter(|executor| executor.is_fresh()).count();
        if self.slots == 0 && self.queue.len() > fresh {
            self.give_back(self.queue.len() - fresh);
        }
    }

    fn send_batches(&mut self, now: Instant) {
        let share = self.queue.len().div_ceil(self.executors.len().max(1));
        let fit_in_time = self
            .call_time
            .filter(|_| self.timeout.is_none())
            .map(|each| BATCH_TIME.div_duration_f64(each) as usize);
        let max_calls = fit_in_time.unwrap_or(1).min(share).max(1);
        for (&number, executor) in self.executors.iter_mut().filter(|(_, executor)| executor.is_idle()) {
            let Some(first) = self.queue.front() else { return };
            let mut bytes = 0;
            let fits = |call: &&Task| {
                bytes += call.input.len();
                bytes <= limits::BATCH_BYTES && !self.suspects.contains(&call.index)
            };
            let count = self.queue.iter().take(max_calls).take_while(fits).count().max(1);
            self.suspects.remove(&first.index);
            let tasks: Vec<Task> = self.queue.drain(..count).collect();
            executor.owed.push_back(Task { input: Vec::new(), ..tasks[0] });
            executor.owed.extend(tasks[1..].iter().cloned());
            executor.batch = Some(SentBatch { at: now, calls: count as u32 });
            executor.is_asked_back = false;
            executor.deadline = self.timeout.and_then(|timeout| now.checked_add(timeout));
            self.effects.push(LeaseEffect::ToExecutor(
                number,
                Tasks { lease: self.lease, claim: self.claim, tasks }.into(),
            ));
        }
    }

    fn start_executors(&mut self) {
        let starting =
            self.executors.values().filter(|executor| executor.socket == SocketState::Awaited).count();
        let room = (self.slots as usize).saturating_sub(self.executors.len());
        for _ in 0..room.min(self.queue.len().saturating_sub(starting)) {
            self.executors.insert(self.next_executor, PooledExecutor::default());
            self.effects.push(LeaseEffect::StartExecutor(self.next_executor));
            self.next_executor += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
                    LeaseEffect::StartExecutor(number) => self.pool.on_ready(number),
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
                    let reports =
                        batch.into_iter().map(|index| Report { index, ..Report::default() }).collect();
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
                harness.pool.slots = slots;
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
        assert!(
            harness.results.iter().all(|(&index, &outcome)| (index == 4) == (outcome == Outcome::TimedOut))
        );
        assert_eq!(harness.results.len(), 9);
    }

    #[test]
    fn an_executor_that_is_recalled_as_it_starts_still_serves_a_call() {
        let mut harness = PoolHarness::new(1, None);
        harness.call(0..3);
        harness.turn(&BTreeSet::new(), None);
        harness.pool.slots = 0;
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
            harness.pool.slots = slots;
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
        assert!(harness.pool.queue.iter().map(|call| call.index).eq(2..6));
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
}
