//! One lease's executors and its queue of calls. No I/O.
//!
//! To the launcher an executor is a task, which takes a slot for as long as it lives. Calls pass the launcher by.
//! An executor has one batch at a time, and answers in order, so what it still owes is always known.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_schema::message::{Kill, Reports, Returned, Task, Tasks};
use kaon_schema::{ClaimId, LeaseId, Message, Outcome, Report, limits};
use rustc_hash::FxHashSet;

/// A batch holds about this much work, so calls that take longer go singly.
const BATCH_TIME: Duration = Duration::from_millis(10);
/// How long an executor has to end once its socket is closed.
const GRACE: Duration = Duration::from_secs(1);
/// How long a holder may keep a task waiting, for a piece or for credit, in a slot that was recalled.
pub(crate) const HOLDER_PATIENCE: Duration = Duration::from_secs(5);
const MOST_SUSPECTS: usize = 1 << 16;

/// What a pool needs done.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Holder(Message),
    Launcher(Message),
    Executor(u64, Message),
    /// Have the launcher start the executor of this number.
    Start(u64),
    /// Close its socket, which tells it to end.
    Dismiss(u64),
    /// Close the connection of a holder that hangs.
    Evict,
}

/// An executor answered for a call that it doesn't have.
#[derive(Debug, thiserror::Error)]
#[error("it answered for a call that it was not given, or out of order")]
pub(crate) struct OutOfTurn;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Socket {
    /// The executor has not said that it is ready.
    #[default]
    Awaited,
    Open,
    Closed,
}

#[derive(Default)]
struct Executor {
    socket: Socket,
    /// The calls that it owes an answer for. All but a batch's first keep their input, in case they are declined.
    owed: VecDeque<Task>,
    /// Whether the holder has asked for calls back since this batch was sent.
    is_asked_back: bool,
    /// Whether it wants no further batch.
    is_retiring: bool,
    /// When its last batch was sent, and how many calls that held.
    batch: Option<(Instant, u32)>,
    /// When it is killed.
    deadline: Option<Instant>,
    has_timed_out: bool,
    /// How many pieces its holder has yet to send or take, and since when none has moved.
    pieces: Option<(u32, Instant)>,
    /// How its process ended. Its last answers may still be in its socket then.
    end: Option<Report>,
}

impl Executor {
    fn is_idle(&self) -> bool {
        self.socket == Socket::Open && self.owed.is_empty() && self.end.is_none() && !self.has_timed_out
    }

    fn dismiss(&mut self, now: Instant) {
        let grace = if self.socket == Socket::Open { GRACE } else { Duration::ZERO };
        (self.socket, self.deadline) = (Socket::Closed, Some(now + grace));
    }

    /// Whether it has yet to get a call, and can.
    fn is_fresh(&self) -> bool {
        self.batch.is_none() && self.socket != Socket::Closed
    }
}

pub(crate) struct Pool {
    lease: LeaseId,
    claim: ClaimId,
    pub slots: u32,
    timeout: Option<Duration>,
    queue: VecDeque<Task>,
    executors: BTreeMap<u64, Executor>,
    next_executor: u64,
    /// A running mean.
    call_time: Option<Duration>,
    /// Calls of a batch in which some call crashed its executor. Each goes alone, to find out which.
    suspects: FxHashSet<u64>,
    pub effects: Vec<Effect>,
}

impl Pool {
    pub fn new(lease: LeaseId, claim: ClaimId, slots: u32, timeout: Option<Duration>) -> Self {
        let (queue, executors, next_executor, call_time, suspects, effects) = Default::default();
        Self { lease, claim, slots, timeout, queue, executors, next_executor, call_time, suspects, effects }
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
            self.executors.values_mut().for_each(|executor| executor.is_asked_back = true);
        }
    }

    /// Returns up to `count` calls from the back of the queue.
    pub fn give_back(&mut self, count: usize) {
        let indexes =
            self.queue.drain(self.queue.len().saturating_sub(count)..).map(|call| call.index).collect();
        self.effects.push(Effect::Holder(Returned { lease: self.lease, claim: self.claim, indexes }.into()));
    }

    pub fn on_ready(&mut self, number: u64) {
        self.executors.entry(number).and_modify(|executor| executor.socket = Socket::Open);
    }

    /// Hears that an executor wants to end after the calls that it has.
    pub fn on_retiring(&mut self, number: u64) {
        self.executors.entry(number).and_modify(|executor| executor.is_retiring = true);
    }

    /// One that was never ready stays awaited, so that its end counts as a failure to start.
    pub fn on_disconnected(&mut self, number: u64, now: Instant) {
        if let Some(executor) = self.executors.get_mut(&number).filter(|it| it.socket != Socket::Closed) {
            executor.deadline = Some(now + GRACE);
            if executor.socket == Socket::Open {
                executor.socket = Socket::Closed;
            }
        }
    }

    /// Hears that an executor has asked for a piece or sent one, or that its holder has answered that.
    pub fn on_piece(&mut self, number: u64, is_answer: bool, now: Instant) {
        self.executors.entry(number).and_modify(|executor| {
            let before = executor.pieces.map_or(0, |(count, _)| count);
            let count = if is_answer { before.saturating_sub(1) } else { before.saturating_add(1) };
            executor.pieces = (count > 0).then_some((count, now));
        });
    }

    pub fn on_ended(&mut self, report: Report) {
        self.executors.entry(report.index).and_modify(|executor| executor.end = Some(report));
    }

    /// Hears that the launcher gave an executor back unstarted.
    pub fn on_never_started(&mut self, number: u64) {
        self.executors.remove(&number);
        self.effects.push(Effect::Dismiss(number));
    }

    /// Checks answers, which the caller then passes on.
    pub fn on_answers(&mut self, number: u64, answers: &Reports, now: Instant) -> Result<(), OutOfTurn> {
        let executor = self.executors.get_mut(&number).ok_or(OutOfTurn)?;
        let (answered, count) =
            (answers.reports.iter().map(|it| (it.index, it.attempt)), answers.reports.len());
        if (answers.lease, answers.claim) != (self.lease, self.claim)
            || !answered.eq(executor.owed.iter().map(|call| (call.index, call.attempt)).take(count))
        {
            return Err(OutOfTurn);
        }
        executor.owed.drain(..count);
        if let Some((sent, calls)) = executor.batch.filter(|_| executor.owed.is_empty() && count > 0) {
            let each = now.saturating_duration_since(sent) / calls;
            self.call_time = Some(self.call_time.map_or(each, |mean| (mean + each) / 2));
            executor.deadline = None;
        }
        Ok(())
    }

    /// Takes calls that an executor gives back, because the one before them is slow or its last. They go to the front
    /// of the queue, so that a lone executor runs all calls in order.
    pub fn on_declined(&mut self, number: u64, declined: &Returned) -> Result<(), OutOfTurn> {
        let Executor { owed, batch, is_asked_back, .. } = self.executors.get_mut(&number).ok_or(OutOfTurn)?;
        let kept = owed.len().checked_sub(declined.indexes.len()).ok_or(OutOfTurn)?;
        if (declined.lease, declined.claim) != (self.lease, self.claim)
            || !owed.range(kept..).map(|call| &call.index).eq(&declined.indexes)
        {
            return Err(OutOfTurn);
        }
        let has_first = batch.is_some_and(|(_, calls)| calls as usize == declined.indexes.len());
        owed.drain(kept..).rev().for_each(|call| self.queue.push_front(call));
        if *is_asked_back || has_first {
            self.give_back(usize::MAX);
        }
        self.give_back_surplus();
        self.call_time = None;
        Ok(())
    }

    /// Acts on all that it has heard, and says when it next has to.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        let is_gone =
            |_: &u64, executor: &mut Executor| executor.end.is_some() && executor.socket != Socket::Open;
        for (number, executor) in Vec::from_iter(self.executors.extract_if(.., is_gone)) {
            self.effects.push(Effect::Dismiss(number));
            self.settle(executor);
        }
        for (&number, executor) in self.executors.iter_mut().filter(|(_, it)| it.is_retiring && it.is_idle())
        {
            executor.dismiss(now);
            self.effects.push(Effect::Dismiss(number));
        }
        self.dismiss_surplus(now);
        self.hand_out(now);
        self.start_executors();
        for (&number, executor) in &mut self.executors {
            if executor.deadline.take_if(|due| *due <= now).is_some() {
                executor.has_timed_out |= executor.socket == Socket::Open;
                self.effects.push(Effect::Launcher(
                    Kill { lease: self.lease, gently: false, index: Some(number) }.into(),
                ));
            }
        }
        let stuck = self.executors.values().filter_map(|executor| Some(executor.pieces?.1 + HOLDER_PATIENCE));
        let mut eviction = (self.executors.len() > self.slots as usize).then(|| stuck.min()).flatten();
        if eviction.take_if(|due| *due <= now).is_some() {
            self.executors.values_mut().for_each(|executor| executor.pieces = None);
            self.effects.push(Effect::Evict);
        }
        self.executors.values().filter_map(|executor| executor.deadline).chain(eviction).min()
    }

    /// Charges the end of an executor to the call that it was running, if that is known.
    fn settle(&mut self, executor: Executor) {
        let Executor { socket, owed, has_timed_out, end, .. } = executor;
        let mut report = end.unwrap_or_default();
        let how = match (report.exit_code, report.signal) {
            _ if report.outcome == Outcome::OutOfMemory => report.message.clone(),
            (_, Some(signal)) => format!("was killed by {}", kaon_schema::signal_name(signal)),
            (code, None) => format!("exited with code {}", code.unwrap_or_default()),
        };
        let charged = match owed.len() {
            0 if socket == Socket::Awaited => {
                if !report.outcome.is_launch_failure() {
                    (report.outcome, report.message) =
                        (Outcome::SpawnFailed, format!("its executor {how} before it was ready"));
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
                if self.suspects.len() > MOST_SUSPECTS {
                    self.suspects.clear();
                }
                self.suspects.extend(&indexes);
                self.effects
                    .push(Effect::Holder(Returned { lease: self.lease, claim: self.claim, indexes }.into()));
                None
            }
        };
        if let Some((index, attempt)) = charged {
            let reports = vec![Report { index, attempt, run_us: 0, ..report }];
            self.effects.push(Effect::Holder(
                Reports { lease: self.lease, claim: self.claim, reports, durable: false }.into(),
            ));
        }
    }

    /// One that has had no call yet gets its first, or a slot that is passed around could never serve any.
    fn dismiss_surplus(&mut self, now: Instant) {
        let staying = self.executors.values().filter(|executor| executor.socket != Socket::Closed).count();
        let surplus = staying.saturating_sub(self.slots as usize);
        let may_go = |executor: &Executor| {
            if executor.is_fresh() { self.queue.is_empty() } else { executor.is_idle() }
        };
        let going = self.executors.iter_mut().rev().filter(|(_, executor)| may_go(executor)).take(surplus);
        for (&number, executor) in going {
            executor.dismiss(now);
            self.effects.push(Effect::Dismiss(number));
        }
        let fresh = self.executors.values().filter(|executor| executor.is_fresh()).count();
        if self.slots == 0 && self.queue.len() > fresh {
            self.give_back(self.queue.len() - fresh);
        }
    }

    fn hand_out(&mut self, now: Instant) {
        let share = self.queue.len().div_ceil(self.executors.len().max(1));
        let timely = self
            .call_time
            .filter(|_| self.timeout.is_none())
            .map(|each| BATCH_TIME.div_duration_f64(each) as usize);
        let most = timely.unwrap_or(1).min(share).max(1);
        for (&number, executor) in self.executors.iter_mut().filter(|(_, executor)| executor.is_idle()) {
            let Some(first) = self.queue.front() else { return };
            let mut bytes = 0;
            let fits = |call: &&Task| {
                bytes += call.input.len();
                bytes <= limits::BATCH_BYTES && !self.suspects.contains(&call.index)
            };
            let count = self.queue.iter().take(most).take_while(fits).count().max(1);
            self.suspects.remove(&first.index);
            let tasks: Vec<Task> = self.queue.drain(..count).collect();
            executor.owed.push_back(Task { input: Vec::new(), ..tasks[0] });
            executor.owed.extend(tasks[1..].iter().cloned());
            (executor.batch, executor.is_asked_back) = (Some((now, count as u32)), false);
            executor.deadline = self.timeout.and_then(|timeout| now.checked_add(timeout));
            self.effects
                .push(Effect::Executor(number, Tasks { lease: self.lease, claim: self.claim, tasks }.into()));
        }
    }

    fn start_executors(&mut self) {
        let starting = self.executors.values().filter(|executor| executor.socket == Socket::Awaited).count();
        let room = (self.slots as usize).saturating_sub(self.executors.len());
        for _ in 0..room.min(self.queue.len().saturating_sub(starting)) {
            self.executors.insert(self.next_executor, Executor::default());
            self.effects.push(Effect::Start(self.next_executor));
            self.next_executor += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    /// A pool, its executors, its launcher, and a holder that sends returned calls again.
    struct World {
        pool: Pool,
        now: Instant,
        batches: BTreeMap<u64, Vec<u64>>,
        results: BTreeMap<u64, Outcome>,
    }

    impl World {
        fn new(slots: u32, timeout: Option<Duration>) -> Self {
            let pool = Pool::new(LeaseId(0), ClaimId(0), slots, timeout);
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
                    Effect::Start(number) => self.pool.on_ready(number),
                    Effect::Dismiss(number)
                    | Effect::Launcher(Message::Kill(Kill { index: Some(number), .. })) => self.end(number),
                    Effect::Executor(number, Message::Tasks(it)) => {
                        assert!(
                            self.batches
                                .insert(number, it.tasks.iter().map(|call| call.index).collect())
                                .is_none()
                        );
                    }
                    Effect::Holder(Message::Returned(it)) => self.call(it.indexes),
                    Effect::Holder(Message::Reports(it)) => self.record(&it),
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
            answers
                .reports
                .iter()
                .for_each(|it| assert!(self.results.insert(it.index, it.outcome).is_none()));
        }
    }

    proptest! {
        #[test]
        fn only_calls_that_crash_are_charged(
            crashing in prop::collection::btree_set(0..80u64, 0..5),
            sizes in prop::collection::vec(0..4u32, 0..12),
        ) {
            let mut world = World::new(2, None);
            world.call(0..80);
            for slots in sizes.into_iter().chain([2; 200]) {
                world.pool.slots = slots;
                world.turn(&crashing, None);
            }
            let wanted = (0..80).map(|index| (index, if crashing.contains(&index) { Outcome::Crashed } else { Outcome::Exited }));
            prop_assert_eq!(world.results, BTreeMap::from_iter(wanted));
        }
    }

    #[test]
    fn a_call_past_its_timeout_alone_is_charged() {
        let mut world = World::new(1, Some(Duration::from_millis(1)));
        world.call(0..9);
        (0..50).for_each(|_| world.turn(&BTreeSet::new(), Some(4)));
        assert!(
            world.results.iter().all(|(&index, &outcome)| (index == 4) == (outcome == Outcome::TimedOut))
        );
        assert_eq!(world.results.len(), 9);
    }

    #[test]
    fn an_executor_that_is_recalled_as_it_starts_still_serves_a_call() {
        let mut world = World::new(1, None);
        world.call(0..3);
        world.turn(&BTreeSet::new(), None);
        world.pool.slots = 0;
        (0..5).for_each(|_| world.turn(&BTreeSet::new(), None));
        assert_eq!((world.results.len(), world.pool.executors.len()), (1, 0));
    }

    #[test]
    fn a_holder_that_keeps_a_recalled_slot_waiting_is_evicted() {
        let mut world = World::new(1, None);
        world.call([7]);
        (0..2).for_each(|_| world.turn(&BTreeSet::new(), Some(7)));
        world.pool.on_piece(0, false, world.now);
        for (slots, effects) in [(1, vec![]), (0, vec![Effect::Evict])] {
            world.pool.slots = slots;
            world.pool.step(world.now + HOLDER_PATIENCE);
            assert_eq!(world.pool.effects, effects);
        }
    }

    #[test]
    fn calls_that_are_declined_keep_their_place() {
        let mut world = World::new(1, None);
        world.call([0]);
        (0..2).for_each(|_| world.turn(&BTreeSet::new(), None));
        world.call(1..4);
        world.turn(&BTreeSet::new(), Some(1));
        world.call(4..6);
        world.pool.on_declined(0, &Returned { indexes: vec![2, 3], ..Returned::default() }).unwrap();
        assert!(world.pool.queue.iter().map(|call| call.index).eq(2..6));
    }

    #[test]
    fn an_executor_that_retires_is_replaced_and_no_call_is_charged() {
        let mut world = World::new(1, None);
        world.call(0..3);
        world.turn(&BTreeSet::new(), None);
        world.turn(&BTreeSet::new(), None);
        world.pool.on_retiring(0);
        (0..5).for_each(|_| world.turn(&BTreeSet::new(), None));
        assert!(world.results.values().eq(&[Outcome::Exited; 3]));
        assert!(world.pool.executors.keys().eq(&[1]));
    }

    #[test]
    fn an_answer_out_of_turn_is_refused() {
        let mut world = World::new(1, None);
        world.call([7]);
        (0..2).for_each(|_| world.turn(&BTreeSet::new(), Some(7)));
        let other = Reports { reports: vec![Report::default()], ..Reports::default() };
        assert!(world.pool.on_answers(0, &other, world.now).is_err());
    }
}
