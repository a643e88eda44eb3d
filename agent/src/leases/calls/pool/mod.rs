//! Starts, times and dismisses one lease's executors. It has no socket and reads no frame.
//!
//! To the launcher an executor is a task, which takes a slot for as long as it lives. Calls bypass the launcher. At first
//! they wait in a [`CallQueue`] here. If the client is on this host, the queue moves there once an executor with rings is
//! ready, and calls bypass the agent too.

mod executor;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use kaon_calls::{CallQueue, OutOfOrder, QueueEffect};
use kaon_runtime::saved::{As, Drained, Monotonic};
use kaon_runtime::{PollCost, SpinWait};
use kaon_schema::message::{
    AgentToHolder, ExecutorEnd, Kill, Pause, Reports, Resume, Returned, Rings, Task, Wake,
};
use kaon_schema::{ClaimId, LeaseId, Outcome, Report};
use serde::{Deserialize, Serialize};

use self::executor::{ExecutorState, GRACE, PooledExecutor};
use super::rings::ExecutorRings;
use crate::leases::credit::{HOLDER_TIMEOUT, HolderCredit};
use crate::leases::effect::LeaseEffect;

/// How often the answers that bypass the agent are counted, for its metrics.
const COUNT_INTERVAL: Duration = Duration::from_secs(1);
/// The longest that the shard polls for an answer that is about to come. Sleeping, and being woken for it, takes longer.
const POLL_TIME: Duration = Duration::from_micros(10);

#[derive(Serialize, Deserialize)]
pub(in crate::leases) struct ExecutorPool {
    lease: LeaseId,
    slots: u32,
    timeout: Option<Duration>,
    /// Whether the client can take the queue over.
    pub holder_takes_rings: bool,
    /// An actor's state is in its executor, so no other may take its place.
    pub is_actor: bool,
    /// Absent once the client has it.
    queue: Option<Box<CallQueue>>,
    /// How many executors such a client has asked for, until they have been started.
    wanted: usize,
    executors: BTreeMap<u64, PooledExecutor>,
    next_executor: u64,
    #[serde(with = "As::<Option<Monotonic>>")]
    next_count: Option<Instant>,
    #[serde(skip)]
    spin_wait: SpinWait,
    /// Calls that were answered, for the lease table to add to its metrics.
    pub answered: u64,
    #[serde(with = "As::<Drained>")]
    pub effects: Vec<LeaseEffect>,
}

/// What the holder, the executors and the launcher say.
impl ExecutorPool {
    pub fn new(lease: LeaseId, claim: ClaimId, slots: u32, timeout: Option<Duration>) -> Self {
        let mut queue = CallQueue::new(lease, claim, slots);
        queue.sends_singly = timeout.is_some();
        Self {
            lease,
            slots,
            timeout,
            holder_takes_rings: false,
            is_actor: false,
            queue: Some(Box::new(queue)),
            wanted: 0,
            executors: BTreeMap::new(),
            next_executor: 0,
            next_count: None,
            spin_wait: SpinWait::default(),
            answered: 0,
            effects: Vec::new(),
        }
    }

    /// Whether the client has the queue and the rings.
    pub fn client_has_rings(&self) -> bool {
        self.queue.is_none()
    }

    pub fn set_slots(&mut self, slots: u32) {
        self.slots = slots;
        if let Some(queue) = &mut self.queue {
            queue.slots = slots;
        }
    }

    /// Once the queue has moved, calls that were still on their way are dropped. The client requeues them.
    pub fn on_calls(&mut self, calls: Vec<Task>) {
        if let Some(queue) = &mut self.queue {
            queue.on_calls(calls);
        }
    }

    pub fn take_back(&mut self, count: u32) {
        if let Some(queue) = &mut self.queue {
            queue.take_back(count);
        }
    }

    pub fn kill_call(&mut self, index: u64, now: Instant) {
        if let Some(queue) = &mut self.queue {
            queue.kill_call(index, now);
        }
    }

    /// Returns the calls that have not started, and starts no executor for them.
    pub fn give_back_all(&mut self) {
        self.wanted = 0;
        if let Some(queue) = &mut self.queue {
            queue.give_back_all();
        }
    }

    pub fn on_executors_wanted(&mut self, count: u32) {
        self.wanted = count as usize;
    }

    /// An executor has started. This fails if there is no descriptor or memory for rings.
    pub fn on_ready(&mut self, number: u64, takes_rings: bool, now: Instant) -> io::Result<()> {
        let Some(executor) = self.executors.get_mut(&number) else { return Ok(()) };
        match (executor.state, &mut self.queue) {
            (ExecutorState::Starting, _) if takes_rings => self.give_rings(number, now)?,
            (ExecutorState::Starting, Some(queue)) => {
                executor.state = ExecutorState::Serving;
                queue.add_socket(number);
            }
            (ExecutorState::Starting, None) => {
                return Err(io::Error::other("the lease's other executors take rings"));
            }
            _ => {}
        }
        Ok(())
    }

    fn give_rings(&mut self, number: u64, now: Instant) -> io::Result<()> {
        let rings = ExecutorRings::new()?;
        // In a lease that was recalled meanwhile, it serves one call from here and goes.
        let client_has_rings = self
            .queue
            .as_ref()
            .is_none_or(|queue| self.holder_takes_rings && self.slots > 0 && queue.executors() == 0);
        let is_timed = self.timeout.is_some();
        let message =
            Rings { lease: self.lease, executor: number, client_has_rings, is_timed, ..Rings::default() };
        if let Some(queue) = self.queue.as_mut().filter(|_| !client_has_rings) {
            let (memory, for_executor) = rings.for_relay()?;
            queue.add_rings(number, memory, now);
            self.effects.push(LeaseEffect::RingsToExecutor(message, for_executor));
        } else {
            let (for_client, for_executor) = rings.for_client()?;
            self.take_queues_effects(now);
            self.queue = None;
            self.next_count.get_or_insert(now + COUNT_INTERVAL);
            self.effects.push(LeaseEffect::RingsToExecutor(message.clone(), for_executor));
            self.effects.push(LeaseEffect::RingsToHolder(message, for_client));
        }
        let executor = self.executors.entry(number).or_default();
        executor.state = ExecutorState::Serving;
        executor.rings = Some(rings);
        executor.next_check = self.timeout.map(|_| now);
        Ok(())
    }

    pub fn on_paused(&mut self, number: u64) {
        if let Some(executor) =
            self.executors.get_mut(&number).filter(|it| it.is_connected() && it.rings.is_some())
        {
            executor.state = ExecutorState::Paused;
        }
    }

    /// Hears that an executor wants to end after the calls that it has.
    pub fn on_retiring(&mut self, number: u64) {
        if let Some(executor) = self.executors.get_mut(&number) {
            executor.is_retiring = !self.is_actor;
        }
    }

    /// An executor that disconnects before it is ready stays `Starting`, so its exit counts as a failure to start.
    pub fn on_disconnected(&mut self, number: u64, now: Instant) {
        if let Some(executor) = self.executors.get_mut(&number).filter(|it| it.is_staying()) {
            executor.deadline = Some(now + GRACE);
            executor.next_check = None;
            if executor.is_connected() {
                executor.state = ExecutorState::Disconnected;
            }
            self.stop_sending_batches(number);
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
        let number = report.index;
        if let Some(executor) = self.executors.get_mut(&number) {
            executor.end = Some(report);
            self.stop_sending_batches(number);
        }
    }

    /// Removes an executor without blaming any call.
    pub fn forget_executor(&mut self, number: u64, now: Instant) {
        self.executors.remove(&number);
        if let Some(queue) = &mut self.queue {
            queue.remove_executor(number, now);
        }
        self.effects.push(LeaseEffect::DismissExecutor(number));
    }

    /// Checks the answers to a batch, which the caller then passes on.
    pub fn on_answers(&mut self, number: u64, answers: &Reports, now: Instant) -> Result<(), OutOfOrder> {
        let queue = self.queue.as_mut().ok_or(OutOfOrder)?;
        queue.on_answers(number, answers, now)?;
        self.answered += answers.reports.len() as u64;
        if let Some(executor) = self.executors.get_mut(&number).filter(|_| !queue.is_busy(number)) {
            executor.deadline = None;
        }
        Ok(())
    }

    pub fn on_declined(&mut self, number: u64, declined: &Returned) -> Result<(), OutOfOrder> {
        self.queue.as_mut().ok_or(OutOfOrder)?.on_declined(number, declined)
    }

    fn stop_sending_batches(&mut self, number: u64) {
        if let Some(queue) = &mut self.queue {
            queue.stop_sending_batches(number);
        }
    }
}

/// Each turn.
impl ExecutorPool {
    /// Acts on all that it has heard, and says when it next has to.
    pub fn step(&mut self, now: Instant) -> Option<Instant> {
        if let Some(queue) = &mut self.queue {
            queue.collect(now);
        }
        self.count_answers(now);
        self.remove_ended(now);
        self.dismiss_unwanted(now);
        let queue_deadlines =
            self.queue.as_mut().map_or([None; 2], |queue| exchange(queue, &mut self.spin_wait, now));
        self.pause_or_resume();
        self.give_back_if_recalled();
        self.take_queues_effects(now);
        self.start_executors();
        for (&number, executor) in &mut self.executors {
            if executor.review_deadlines(self.timeout, now) {
                self.effects.push(kill(self.lease, number));
                if let Some(queue) = &mut self.queue {
                    queue.stop_sending_batches(number);
                }
            }
        }
        let holder_deadline = self.review_holder(now);
        let executor_deadlines =
            self.executors.values().flat_map(|executor| [executor.deadline, executor.next_check]);
        executor_deadlines.chain(queue_deadlines).chain([holder_deadline, self.next_count]).flatten().min()
    }

    /// For the end of the lease. Returns the last that its holder is to hear, which gives back all queued calls.
    pub fn close(&mut self, now: Instant) -> Vec<AgentToHolder> {
        self.step(now);
        if let Some(queue) = &mut self.queue {
            queue.close(now);
        }
        self.take_queues_effects(now);
        let for_holder = |effect| match effect {
            LeaseEffect::ToHolder(message) => Some(message),
            _ => None,
        };
        self.effects.drain(..).filter_map(for_holder).collect()
    }

    fn count_answers(&mut self, now: Instant) {
        for rings in self.executors.values_mut().filter_map(|executor| executor.rings.as_mut()) {
            self.answered += rings.count_answers();
        }
        if let Some(due) = self.next_count.as_mut().filter(|due| **due <= now) {
            *due = now + COUNT_INTERVAL;
        }
    }

    fn remove_ended(&mut self, now: Instant) {
        let is_gone =
            |_: &u64, executor: &mut PooledExecutor| executor.end.is_some() && !executor.is_connected();
        for (number, executor) in Vec::from_iter(self.executors.extract_if(.., is_gone)) {
            self.effects.push(LeaseEffect::DismissExecutor(number));
            if executor.state != ExecutorState::Dismissed {
                self.tell_queue_of_end(number, executor.into_blame(), now);
            }
        }
    }

    fn tell_queue_of_end(&mut self, number: u64, blame: Report, now: Instant) {
        if let Some(queue) = &mut self.queue {
            queue.on_executor_end(number, blame.clone(), now);
        }
        if self.client_has_rings() || self.is_actor {
            self.take_queues_effects(now);
            let end = ExecutorEnd { lease: self.lease, report: Report { index: number, ..blame } };
            self.effects.push(LeaseEffect::ToHolder(end.into()));
        }
    }

    fn surplus(&self) -> usize {
        let staying = self.executors.values().filter(|executor| executor.is_staying()).count();
        staying.saturating_sub(self.slots as usize)
    }

    /// Whether an executor has yet to serve a call that waits here. Without that, a slot that keeps changing hands would
    /// never serve any.
    fn owes_first_call(&self, number: u64, executor: &PooledExecutor) -> bool {
        let Some(queue) = &self.queue else { return false };
        let is_fresh = executor.state == ExecutorState::Starting || queue.is_fresh(number);
        is_fresh && (queue.has_waiting_calls() || queue.is_busy(number))
    }

    fn is_between_calls(&self, number: u64, executor: &PooledExecutor) -> bool {
        match executor.state {
            ExecutorState::Starting | ExecutorState::Paused => true,
            ExecutorState::Serving if executor.rings.is_none() && executor.timed_out_item.is_none() => {
                self.queue.as_ref().is_some_and(|queue| !queue.is_busy(number))
            }
            _ => false,
        }
    }

    /// Dismisses the executors that retire or are in recalled slots, once they are between calls.
    fn dismiss_unwanted(&mut self, now: Instant) {
        let may_go = |(&number, executor): (&u64, &PooledExecutor)| {
            let is_free = self.is_between_calls(number, executor) && executor.end.is_none();
            (is_free && (executor.is_retiring || !self.owes_first_call(number, executor))).then_some(number)
        };
        let mut going =
            Vec::from_iter(self.executors.iter().filter(|(_, it)| it.is_retiring).filter_map(may_go));
        let surplus = self.surplus().saturating_sub(going.len());
        going.extend(
            self.executors.iter().rev().filter(|(_, it)| !it.is_retiring).filter_map(may_go).take(surplus),
        );
        for number in going {
            self.executors.entry(number).or_default().dismiss(now);
            self.effects.push(LeaseEffect::DismissExecutor(number));
            let message = "its executor was dismissed".into();
            self.tell_queue_of_end(
                number,
                Report { outcome: Outcome::Crashed, message, ..Report::default() },
                now,
            );
        }
    }

    /// While slots are recalled, asks every executor with rings to pause, so that the first to end its call goes.
    fn pause_or_resume(&mut self) {
        let has_surplus = self.surplus() > 0;
        let mut changes = Vec::new();
        for (&number, executor) in self.executors.iter().filter(|(_, executor)| executor.rings.is_some()) {
            match executor.state {
                ExecutorState::Serving if has_surplus && !self.owes_first_call(number, executor) => {
                    changes.push((number, ExecutorState::Pausing, Pause {}.into()))
                }
                ExecutorState::Paused if !executor.is_retiring => {
                    changes.push((number, ExecutorState::Serving, Resume {}.into()))
                }
                _ => {}
            }
        }
        for (number, state, message) in changes {
            self.executors.entry(number).or_default().state = state;
            self.effects.push(LeaseEffect::ToExecutor(number, message));
        }
    }

    /// A lease with no slot keeps one call for each executor that is still starting.
    fn give_back_if_recalled(&mut self) {
        let starting = self.executors.values().filter(|it| it.state == ExecutorState::Starting).count();
        if let Some(queue) = self.queue.as_mut().filter(|_| self.slots == 0) {
            queue.give_back_beyond(starting);
        }
    }

    fn take_queues_effects(&mut self, now: Instant) {
        let Some(queue) = &mut self.queue else { return };
        queue.report_answers();
        for effect in queue.effects.drain(..) {
            self.effects.push(match effect {
                QueueEffect::Report(reports) => LeaseEffect::ToHolder(reports.into()),
                QueueEffect::Return(returned) => LeaseEffect::ToHolder(returned.into()),
                QueueEffect::Wake(number) => LeaseEffect::ToExecutor(number, Wake {}.into()),
                QueueEffect::Kill(number) => kill(self.lease, number),
                QueueEffect::SendBatch(number, batch) => {
                    if let Some(executor) = self.executors.get_mut(&number) {
                        executor.deadline = self.timeout.and_then(|timeout| now.checked_add(timeout));
                    }
                    LeaseEffect::ToExecutor(number, batch.into())
                }
            });
        }
    }

    fn start_executors(&mut self) {
        if self.is_actor && self.next_executor > 0 {
            return;
        }
        let wanted =
            self.queue.as_ref().map_or(self.wanted, |queue| queue.unanswered()).min(self.slots as usize);
        let missing = wanted.saturating_sub(self.executors.values().filter(|it| it.is_staying()).count());
        let room = (self.slots as usize).saturating_sub(self.executors.len());
        for _ in 0..missing.min(room) {
            self.executors.insert(self.next_executor, PooledExecutor::default());
            self.effects.push(LeaseEffect::StartExecutor(self.next_executor));
            self.next_executor += 1;
        }
        if missing <= room {
            self.wanted = 0;
        }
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
}

/// Feeds the executors, and takes any answers that come at once. Returns when the queue next needs a step.
fn exchange(queue: &mut CallQueue, spin_wait: &mut SpinWait, now: Instant) -> [Option<Instant>; 2] {
    queue.disarm();
    let mut due = queue.feed(now);
    if queue.answers.is_empty()
        && queue.expects_answers_within(POLL_TIME / 2)
        && spin_wait.spin(POLL_TIME, PollCost::Memory, || queue.has_answers())
    {
        queue.collect(now);
        due = queue.feed(now);
    }
    [due, queue.arm(now)]
}

fn kill(lease: LeaseId, executor: u64) -> LeaseEffect {
    LeaseEffect::ToLauncher(Kill { lease, gently: false, index: Some(executor) }.into())
}
