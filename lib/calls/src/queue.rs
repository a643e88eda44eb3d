//! Decides which executor gets which call, and which call is blamed for an executor's end.
//!
//! Each executor gets a few milliseconds of work ahead, by the time that calls have taken so far. Where that guess is
//! wrong, the calls that have not started are taken back out of its ring. They go to the front of the queue, so a lone
//! executor runs all calls in order.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use kaon_runtime::shm::SharedMemory;
use kaon_schema::message::{Reports, Returned, Task, Tasks};
use kaon_schema::{ClaimId, LeaseId, Outcome, Report, limits};
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use crate::answer::RingAnswer;
use crate::batches::{BatchExecutor, OutOfOrder};
use crate::rings::{RingExecutor, RingHealth};

/// An executor gets about this much work ahead, so calls that take longer go singly.
const WORK_AHEAD: Duration = Duration::from_millis(10);
/// Less work than this is done before a second executor would have woken up.
const WORTH_WAKING: Duration = Duration::from_micros(50);
/// The longest that calls wait in one ring while another executor is idle.
const REBALANCE_TIME: Duration = Duration::from_millis(1);
/// The longest that they wait behind one call otherwise.
const STALL_TIME: Duration = Duration::from_millis(25);
/// A caller that sleeps is woken for about this much work at once, as long as more waits in the ring.
const WAKE_INTERVAL: Duration = Duration::from_millis(1);

/// A shorter call is over before its caller could have gone to sleep and woken up, even on the same cpu.
const WORTH_SLEEPING: Duration = Duration::from_micros(10);

const MAX_SUSPECTS: usize = 1 << 16;

/// What a queue asks its driver to do.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueEffect {
    /// Tell the dispatcher.
    Report(Reports),
    /// Tell the dispatcher.
    Return(Returned),
    /// Send these calls to the executor of this number, which has no rings.
    SendBatch(u64, Tasks),
    /// Wake the executor of this number, which has rings.
    Wake(u64),
    /// End the executor of this number, whose rings are corrupt or whose call is canceled.
    Kill(u64),
}

/// One lease's calls, from the dispatcher to their answers.
#[derive(Serialize, Deserialize)]
pub struct CallQueue {
    lease: LeaseId,
    claim: ClaimId,
    /// The lease's size. With none, only an executor that has had no call yet gets one.
    pub slots: u32,
    /// Whether an executor without rings gets one call at a time, as it must if calls have a timeout.
    pub sends_singly: bool,
    /// The cpu that the driver runs on, if it says. An executor on another cpu gets a call first.
    pub own_cpu: Option<usize>,
    waiting: VecDeque<Task>,
    rings: Vec<RingExecutor>,
    batches: BTreeMap<u64, BatchExecutor>,
    /// A moving average of how long a call takes.
    call_time: Option<Duration>,
    /// Calls of a batch in which some call crashed its executor. Each goes alone, to find out which.
    suspects: FxHashSet<u64>,
    /// From the rings. The driver takes these ahead of the effects.
    pub answers: Vec<RingAnswer>,
    /// For the driver to carry out.
    pub effects: Vec<QueueEffect>,
}

/// What the dispatcher and the executors say.
impl CallQueue {
    /// A queue with no executor.
    pub fn new(lease: LeaseId, claim: ClaimId, slots: u32) -> Self {
        Self {
            lease,
            claim,
            slots,
            sends_singly: false,
            own_cpu: None,
            waiting: VecDeque::new(),
            rings: Vec::new(),
            batches: BTreeMap::new(),
            call_time: None,
            suspects: FxHashSet::default(),
            answers: Vec::new(),
            effects: Vec::new(),
        }
    }

    /// Queues the calls that there is room for, and gives the rest back to the dispatcher.
    pub fn on_calls(&mut self, calls: Vec<Task>) {
        self.waiting.extend(calls);
        self.give_back_beyond((self.slots + limits::PREFETCH_TASKS) as usize);
    }

    /// Gives back up to `count` calls that have not started, but none that a slot is free for.
    pub fn take_back(&mut self, count: u32) {
        if count as usize > self.waiting.len() {
            for ring in self.rings.iter_mut().filter(|ring| ring.owed() > 1) {
                ring.take_back(&mut self.waiting);
            }
        }
        let queued = self.waiting_without_slot();
        self.give_back(queued.min(count as usize));
        if count as usize > queued {
            for executor in self.batches.values_mut() {
                executor.is_asked_back = true;
            }
        }
    }

    /// Ends a call as canceled. If it runs, its executor is killed, and the report comes with that executor's end.
    pub fn kill_call(&mut self, index: u64, now: Instant) {
        if let Some(ring) = self.rings.iter_mut().find(|ring| ring.has_call(index)) {
            ring.take_back(&mut self.waiting);
        }
        self.collect(now);
        if let Some(ring) = self.rings.iter_mut().find(|ring| ring.has_call(index)) {
            ring.is_killed = true;
            self.effects.push(QueueEffect::Kill(ring.number));
        } else if let Some(place) = self.waiting.iter().position(|call| call.index == index)
            && let Some(Task { attempt, .. }) = self.waiting.remove(place)
        {
            self.report(vec![Report { index, attempt, outcome: Outcome::Canceled, ..Report::default() }]);
        }
    }

    /// Gives back every call that has not started, as far as that is known.
    pub fn give_back_all(&mut self) {
        for ring in &mut self.rings {
            ring.take_back(&mut self.waiting);
        }
        self.give_back(usize::MAX);
    }

    /// Adds an executor that has rings in this memory.
    pub fn add_rings(&mut self, number: u64, memory: SharedMemory, now: Instant) {
        self.rings.push(RingExecutor::new(number, memory, now));
    }

    /// Adds an executor that gets batches on its socket.
    pub fn add_socket(&mut self, number: u64) {
        self.batches.entry(number).or_default();
    }

    /// For an executor that is about to end. It can still answer the batch that it has.
    pub fn stop_sending_batches(&mut self, number: u64) {
        if let Some(executor) = self.batches.get_mut(&number) {
            executor.is_ending = true;
        }
    }

    /// Checks the answers to a batch, which the driver then passes on.
    pub fn on_answers(&mut self, number: u64, answers: &Reports, now: Instant) -> Result<(), OutOfOrder> {
        if let Some(each) =
            self.batch_of(number, answers.lease, answers.claim)?.on_answers(&answers.reports, now)?
        {
            self.observe(each);
        }
        Ok(())
    }

    /// Takes the calls of a batch that an executor gives back, because the one before them is slow or its last.
    pub fn on_declined(&mut self, number: u64, declined: &Returned) -> Result<(), OutOfOrder> {
        let executor = self.batch_of(number, declined.lease, declined.claim)?;
        let (calls, is_asked_back) = (executor.on_declined(&declined.indexes)?, executor.is_asked_back);
        for call in calls.into_iter().rev() {
            self.waiting.push_front(call);
        }
        self.give_back_beyond(if is_asked_back { 0 } else { (self.slots + limits::PREFETCH_TASKS) as usize });
        self.call_time = None;
        Ok(())
    }

    /// Removes an executor, and gives `report` to the call that it was running. If it never got as far as being added, and
    /// couldn't start, the call that has waited longest gets the report.
    pub fn on_executor_end(&mut self, number: u64, mut report: Report, now: Instant) {
        if self.rings.iter().any(|ring| ring.number == number && ring.is_killed) {
            report.outcome = Outcome::Canceled;
        }
        let is_batch = self.batches.contains_key(&number);
        let blamed = match self.remove_executor(number, now) {
            Some(started) if is_batch && started.len() > 1 => return self.return_suspects(&started),
            Some(started) => started,
            None if report.outcome.is_launch_failure() => Vec::from_iter(self.waiting.pop_front()),
            None => return,
        };
        for Task { index, attempt, .. } in blamed {
            self.report(vec![Report { index, attempt, run_us: 0, ..report.clone() }]);
        }
    }

    /// Removes an executor if it is here, and gives the calls that it may have started and has not answered.
    pub fn remove_executor(&mut self, number: u64, now: Instant) -> Option<Vec<Task>> {
        let Some(place) = self.rings.iter().position(|ring| ring.number == number) else {
            return self.batches.remove(&number).map(|executor| executor.owed.into());
        };
        let started = self.rings.remove(place).finish(&mut self.waiting, &mut self.answers, now);
        // Its slot was recalled, and the dispatcher may think that the call which it had not started runs there. That
        // call would then wait behind the other executors' calls, which may be waiting for it.
        if self.executors() >= self.slots.max(1) as usize {
            self.give_back_beyond(self.waiting.len() - self.waiting_without_slot());
        }
        Some(started)
    }

    /// How many of the waiting calls no slot is free for.
    fn waiting_without_slot(&self) -> usize {
        let busy = self.rings.iter().filter(|ring| ring.owed() > 0).count()
            + self.batches.values().filter(|executor| !executor.owed.is_empty()).count();
        self.waiting.len().saturating_sub((self.slots as usize).saturating_sub(busy))
    }

    /// For the end of the lease. Takes the last answers, and gives back the calls that have not started.
    pub fn close(&mut self, now: Instant) {
        for ring in std::mem::take(&mut self.rings) {
            ring.finish(&mut self.waiting, &mut self.answers, now);
        }
        self.give_back(usize::MAX);
    }

    fn batch_of(
        &mut self,
        number: u64,
        lease: LeaseId,
        claim: ClaimId,
    ) -> Result<&mut BatchExecutor, OutOfOrder> {
        self.batches.get_mut(&number).filter(|_| (lease, claim) == (self.lease, self.claim)).ok_or(OutOfOrder)
    }

    fn return_suspects(&mut self, calls: &[Task]) {
        let indexes = Vec::from_iter(calls.iter().map(|call| call.index));
        if self.suspects.len() > MAX_SUSPECTS {
            self.suspects.clear();
        }
        self.suspects.extend(&indexes);
        self.effects.push(QueueEffect::Return(Returned { lease: self.lease, claim: self.claim, indexes }));
    }

    fn report(&mut self, reports: Vec<Report>) {
        self.effects.push(QueueEffect::Report(Reports {
            lease: self.lease,
            claim: self.claim,
            reports,
            durable: false,
        }));
    }

    /// Gives back up to `count` calls from the back of the queue.
    fn give_back(&mut self, count: usize) {
        let indexes =
            self.waiting.drain(self.waiting.len().saturating_sub(count)..).map(|call| call.index).collect();
        self.effects.push(QueueEffect::Return(Returned { lease: self.lease, claim: self.claim, indexes }));
    }

    /// Gives back the waiting calls after the first `kept`.
    pub fn give_back_beyond(&mut self, kept: usize) {
        if self.waiting.len() > kept {
            self.give_back(self.waiting.len() - kept);
        }
    }
}

/// What its driver asks.
impl CallQueue {
    /// How many executors it has.
    pub fn executors(&self) -> usize {
        self.rings.len() + self.batches.len()
    }

    /// How many calls have no answer.
    pub fn unanswered(&self) -> usize {
        let in_rings: usize = self.rings.iter().map(RingExecutor::owed).sum();
        self.waiting.len()
            + in_rings
            + self.batches.values().map(|executor| executor.owed.len()).sum::<usize>()
    }

    /// Whether any call is with no executor.
    pub fn has_waiting_calls(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// How long its calls are likely to take together, if any has been measured.
    pub fn work_left(&self) -> Option<Duration> {
        Some(self.call_time?.saturating_mul(self.unanswered() as u32))
    }

    /// Whether all its calls should be answered within this time, through rings, by executors that are awake.
    pub fn expects_answers_within(&self, time: Duration) -> bool {
        let is_short = self.work_left().is_some_and(|left| left < time);
        is_short && self.effects.is_empty() && self.rings.iter().any(|ring| ring.owed() > 0)
    }

    /// Whether polling would take the driver's cpu from a call. Yielding is no help, since the kernel still gives the driver
    /// its share against an executor in another cgroup.
    pub fn has_work_on_own_cpu(&self) -> bool {
        self.call_time.is_some_and(|each| each >= WORTH_SLEEPING)
            && self.rings.iter().any(|ring| ring.owed() > 0 && ring.is_on(self.own_cpu))
    }

    /// Whether this executor has a call.
    pub fn is_busy(&self, number: u64) -> bool {
        self.rings.iter().any(|ring| ring.number == number && ring.owed() > 0)
            || self.batches.get(&number).is_some_and(|executor| !executor.owed.is_empty())
    }

    /// Whether this executor has yet to get through its first call.
    pub fn is_fresh(&self, number: u64) -> bool {
        self.rings.iter().any(|ring| ring.number == number && ring.health == RingHealth::Fresh)
            || self.batches.get(&number).is_some_and(BatchExecutor::is_fresh)
    }

    /// Whether [`collect`](Self::collect) would find any.
    pub fn has_answers(&self) -> bool {
        self.rings.iter().any(RingExecutor::has_answers)
    }
}

/// Each turn.
impl CallQueue {
    /// Takes what is in the rings into `answers`.
    pub fn collect(&mut self, now: Instant) {
        for place in 0..self.rings.len() {
            match self.rings[place].collect(&mut self.answers, now) {
                Ok(Some(each)) => self.observe(each),
                Ok(None) => {}
                Err(_) => self.effects.push(QueueEffect::Kill(self.rings[place].number)),
            }
        }
    }

    /// Turns `answers` into reports, ahead of the other effects.
    pub fn report_answers(&mut self) {
        let (later, mut reports, mut bytes) = (std::mem::take(&mut self.effects), Vec::new(), 0);
        for answer in std::mem::take(&mut self.answers) {
            bytes += answer.bytes.len() + limits::RESULT_BYTES as usize;
            reports.push(answer.into_report());
            if bytes >= limits::BATCH_BYTES {
                self.report(std::mem::take(&mut reports));
                bytes = 0;
            }
        }
        if !reports.is_empty() {
            self.report(reports);
        }
        self.effects.extend(later);
    }

    /// Hands calls to executors. Says when it next has to, if no answer or call comes first.
    pub fn feed(&mut self, now: Instant) -> Option<Instant> {
        self.take_from_slow_rings(now);
        if !self.waiting.is_empty() {
            self.fill_rings(now);
            self.send_batches(now);
        }
        for ring in &mut self.rings {
            if ring.publish() {
                self.effects.push(QueueEffect::Wake(ring.number));
            }
        }
        let longest_wait = self.longest_wait();
        self.rings.iter().filter(|ring| ring.owed() > 1).map(|ring| ring.progress_at + longest_wait).min()
    }

    /// Call before sleeping, to be woken by answers. Says when to look even without that, which may be now.
    pub fn arm(&mut self, now: Instant) -> Option<Instant> {
        let (per_wake, mut due) = (self.calls_in(WAKE_INTERVAL), None);
        for ring in &mut self.rings {
            let count = per_wake.min(ring.owed() / 2).max(1);
            if ring.arm(count) {
                return Some(now);
            }
            if count > 1 {
                due = Some(now + 2 * WAKE_INTERVAL);
            }
        }
        due
    }

    /// Call while awake, so that answers cost no system call.
    pub fn disarm(&mut self) {
        for ring in &mut self.rings {
            ring.disarm();
        }
    }

    fn observe(&mut self, each: Duration) {
        self.call_time = Some(self.call_time.map_or(each, |mean| mean.saturating_add(each) / 2));
    }

    /// How many calls take this long. It is 0 until one has been measured.
    fn calls_in(&self, time: Duration) -> usize {
        self.call_time
            .map_or(0, |each| time.div_duration_f32(each).min(limits::PREFETCH_TASKS as f32) as usize)
    }

    fn has_starving_executor(&self) -> bool {
        self.waiting.is_empty() && self.rings.iter().any(RingExecutor::is_idle)
    }

    fn longest_wait(&self) -> Duration {
        if self.has_starving_executor() { REBALANCE_TIME } else { STALL_TIME }
    }

    fn take_from_slow_rings(&mut self, now: Instant) {
        if self.slots > 0 && self.rings.iter().all(|ring| ring.owed() <= 1) {
            return;
        }
        let longest_wait = self.longest_wait();
        let most_owed = if self.has_starving_executor() { self.calls_in(REBALANCE_TIME) } else { usize::MAX };
        for ring in &mut self.rings {
            if ring.owed() > 1 && now >= ring.progress_at + longest_wait && !ring.has_answers() {
                ring.take_back(&mut self.waiting);
                ring.progress_at = now;
                if ring.health == RingHealth::Working {
                    ring.health = RingHealth::Stalled;
                }
                self.call_time = None;
            } else if ring.owed() > most_owed.max(1) || (self.slots == 0 && ring.health != RingHealth::Fresh)
            {
                ring.take_back(&mut self.waiting);
            }
        }
    }

    fn fill_rings(&mut self, now: Instant) {
        let share = self.unanswered().div_ceil(self.executors().max(1));
        let depth = share.max(self.calls_in(WORTH_WAKING)).min(self.calls_in(WORK_AHEAD) + 1);
        if self.rings.len() > 1 && self.rings[0].is_on(self.own_cpu) && !self.rings[1].is_on(self.own_cpu) {
            self.rings.swap(0, 1);
        }
        for ring in &mut self.rings {
            if self.slots > 0 || ring.health == RingHealth::Fresh {
                ring.fill(&mut self.waiting, depth, now);
            }
        }
    }

    fn send_batches(&mut self, now: Instant) {
        if self.batches.is_empty() {
            return;
        }
        let share = self.waiting.len().div_ceil(self.batches.len());
        let max_calls = if self.sends_singly { 1 } else { self.calls_in(WORK_AHEAD).min(share) };
        for (&number, executor) in
            self.batches.iter_mut().filter(|(_, it)| it.owed.is_empty() && !it.is_ending)
        {
            let Some(first) = self.waiting.front() else { return };
            let mut bytes = 0;
            let fits = |call: &&Task| {
                bytes += call.input.len();
                bytes <= limits::BATCH_BYTES && !self.suspects.contains(&call.index)
            };
            let count = self.waiting.iter().take(max_calls).take_while(fits).count().max(1);
            self.suspects.remove(&first.index);
            let tasks = Vec::from_iter(self.waiting.drain(..count));
            executor.on_sent(&tasks, now);
            self.effects
                .push(QueueEffect::SendBatch(number, Tasks { lease: self.lease, claim: self.claim, tasks }));
        }
    }
}
