//! The leases of calls whose executors are on this host. Their queues are here, and calls go straight into their rings.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Instant;

use kaon_calls::{AnswerKind, CallQueue, QueueEffect, RingAnswer};
use kaon_dispatch::{DispatchAction, Dispatcher};
use kaon_runtime::shm::{SharedMemory, wake_socket};
use kaon_schema::message::{ExecutorEnd, HolderToAgent, Kill, Rings, WantExecutors};
use kaon_schema::{AgentId, ClaimId, LeaseId};
use rustix::event::epoll::{self, EventData, EventFlags};

use super::poller::{ReadySockets, SocketPoller, WAKE_SOCKETS};

/// The socket on which this client and one executor wake each other.
struct WakeSocket {
    socket: OwnedFd,
    poller: SocketPoller,
}

impl WakeSocket {
    fn new(socket: OwnedFd, poller: SocketPoller) -> io::Result<Self> {
        let watched = Self { socket, poller };
        epoll::add(
            &*watched.poller.epoll,
            &watched.socket,
            EventData::new_u64(watched.token()),
            EventFlags::IN,
        )?;
        Ok(watched)
    }

    fn token(&self) -> u64 {
        WAKE_SOCKETS.start + self.socket.as_raw_fd() as u64
    }
}

/// A forked child may hold the socket too, which would keep it in the poller.
impl Drop for WakeSocket {
    fn drop(&mut self) {
        let _ = epoll::delete(&*self.poller.epoll, &self.socket);
    }
}

struct LocalLease {
    agent: AgentId,
    queue: CallQueue,
    sockets: BTreeMap<u64, WakeSocket>,
    /// How many executors the agent was asked for, since the last one ended or the lease changed size.
    asked: usize,
}

/// What a [`LocalLeases`] acts on.
pub(super) struct LeaseOutputs<'a> {
    pub dispatcher: &'a mut Dispatcher,
    pub actions: &'a mut Vec<DispatchAction>,
    /// The calls that succeeded, which bypass the dispatcher's results.
    pub successes: &'a mut Vec<(AgentId, RingAnswer)>,
}

#[derive(Default)]
pub(crate) struct LocalLeases(BTreeMap<LeaseId, LocalLease>);

impl LocalLeases {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, lease: LeaseId) -> bool {
        self.0.contains_key(&lease)
    }

    pub fn queues(&self) -> impl Iterator<Item = &CallQueue> {
        self.0.values().map(|lease| &lease.queue)
    }

    /// Call before sleeping. Says when to look at the rings even if nothing wakes this process.
    pub fn arm(&mut self, now: Instant) -> Option<Instant> {
        self.0.values_mut().filter_map(|lease| lease.queue.arm(now)).min()
    }

    pub fn disarm(&mut self) {
        for lease in self.0.values_mut() {
            lease.queue.disarm();
        }
    }

    /// A lease's first rings move its queue here. The agent drops the calls that it had, none of which has started.
    pub(super) fn on_rings(
        &mut self,
        agent: AgentId,
        rings: &Rings,
        [file, socket]: [OwnedFd; 2],
        poller: SocketPoller,
        dispatcher: &mut Dispatcher,
        now: Instant,
    ) -> io::Result<()> {
        let (memory, socket) = (SharedMemory::map(file)?, WakeSocket::new(socket, poller)?);
        let lease = self.0.entry(rings.lease).or_insert_with(|| {
            dispatcher.on_lease_emptied(agent, rings.lease, now);
            LocalLease {
                agent,
                queue: CallQueue::new(rings.lease, ClaimId::default(), 0),
                sockets: BTreeMap::new(),
                asked: 0,
            }
        });
        lease.queue.add_rings(rings.executor, memory, now);
        lease.sockets.insert(rings.executor, socket);
        Ok(())
    }

    /// While a lease is small, its agent drops requests for executors. It may have grown again before the next step.
    pub(super) fn on_resized(&mut self, lease: LeaseId) {
        if let Some(lease) = self.0.get_mut(&lease) {
            lease.asked = 0;
        }
    }

    pub(super) fn on_executor_end(&mut self, end: ExecutorEnd, out: &mut LeaseOutputs<'_>, now: Instant) {
        if let Some(lease) = self.0.get_mut(&end.lease) {
            lease.asked = 0;
            lease.sockets.remove(&end.report.index);
            lease.queue.on_executor_end(end.report.index, end.report, now);
            lease.pass_on(end.lease, out, now);
        }
    }

    /// Ends the leases that `is_over` picks. What their rings hold still counts, so no finished call runs again.
    pub(super) fn close(
        &mut self,
        is_over: impl Fn(LeaseId, AgentId) -> bool,
        out: &mut LeaseOutputs<'_>,
        now: Instant,
    ) {
        for (id, mut lease) in self.0.extract_if(.., |&id, lease| is_over(id, lease.agent)) {
            lease.queue.close(now);
            lease.pass_on(id, out, now);
        }
    }

    /// Takes a message of the dispatcher's if it is for a queue that is here, and else gives it back.
    pub(super) fn intercept(
        &mut self,
        message: HolderToAgent,
        dispatcher: &Dispatcher,
        now: Instant,
    ) -> Option<HolderToAgent> {
        let id = match &message {
            HolderToAgent::Tasks(calls) => calls.lease,
            HolderToAgent::TakeBack(request) => request.lease,
            HolderToAgent::KillCall(call) => call.lease,
            _ => return Some(message),
        };
        let Some(lease) = self.0.get_mut(&id) else { return Some(message) };
        lease.queue.slots = dispatcher.slots_in(id);
        match message {
            HolderToAgent::Tasks(calls) => lease.queue.on_calls(calls.tasks),
            HolderToAgent::TakeBack(request) => lease.queue.take_back(request.count),
            HolderToAgent::KillCall(call) => lease.queue.kill_call(call.index, now),
            _ => {}
        }
        None
    }

    /// Reads the wake sockets that a wait has found.
    pub(super) fn on_ready(&mut self, ready: &ReadySockets) {
        if !ready.tokens().any(|token| WAKE_SOCKETS.contains(&token)) {
            return;
        }
        for lease in self.0.values_mut() {
            let is_ready = |socket: &WakeSocket| ready.tokens().any(|token| token == socket.token());
            lease.sockets.retain(|_, socket| !is_ready(socket) || wake_socket::acknowledge(&socket.socket));
        }
    }

    /// Takes the answers that are in the rings.
    pub(super) fn collect(&mut self, out: &mut LeaseOutputs<'_>, now: Instant) {
        for (&id, lease) in &mut self.0 {
            lease.queue.collect(now);
            lease.pass_on(id, out, now);
        }
    }

    /// Puts calls into the rings. Says when the next step is due.
    pub(super) fn feed(&mut self, out: &mut LeaseOutputs<'_>, now: Instant) -> Option<Instant> {
        let mut soonest = None;
        for (&id, lease) in &mut self.0 {
            lease.queue.slots = out.dispatcher.slots_in(id);
            lease.queue.own_cpu = Some(rustix::thread::sched_getcpu());
            let mut due = lease.queue.feed(now);
            if lease.queue.slots == 0 {
                lease.queue.give_back_beyond(0);
            }
            let wanted = lease.queue.unanswered().min(lease.queue.slots as usize);
            if wanted > lease.queue.executors().max(lease.asked) {
                lease.asked = wanted;
                out.actions.push(DispatchAction::Send(
                    lease.agent,
                    WantExecutors { lease: id, count: wanted as u32 }.into(),
                ));
            }
            if lease.pass_on(id, out, now) {
                due = Some(now);
            }
            soonest = soonest.into_iter().chain(due).min();
        }
        soonest
    }
}

impl LocalLease {
    /// Carries out what its queue has for others. Returns whether the dispatcher has had calls back.
    fn pass_on(&mut self, id: LeaseId, out: &mut LeaseOutputs<'_>, now: Instant) -> bool {
        let answers = &mut self.queue.answers;
        // Beside a failure, successes take the same way as it does, which keeps their order.
        if answers.iter().any(|answer| answer.kind != AnswerKind::Value) {
            self.queue.report_answers();
        } else if !answers.is_empty() {
            out.dispatcher.on_successes(
                id,
                answers.iter().map(|answer| (answer.index, answer.run_ns / 1000)),
                now,
                out.actions,
            );
            out.successes.extend(answers.drain(..).map(|answer| (self.agent, answer)));
        }
        let mut has_returned = false;
        for effect in self.queue.effects.drain(..) {
            match effect {
                QueueEffect::Report(reports) => {
                    out.dispatcher.on_reports(self.agent, reports, now, out.actions)
                }
                QueueEffect::Return(returned) => {
                    has_returned = true;
                    out.dispatcher.on_returned(self.agent, &returned, now);
                }
                QueueEffect::Wake(number) => {
                    if let Some(socket) = self.sockets.get(&number) {
                        wake_socket::wake(&socket.socket);
                    }
                }
                QueueEffect::Kill(number) => {
                    let kill = Kill { lease: id, gently: false, index: Some(number) };
                    out.actions.push(DispatchAction::Send(self.agent, kill.into()));
                }
                QueueEffect::SendBatch(..) => unreachable!("every executor here has rings"),
            }
        }
        has_returned
    }
}
