//! The launcher's real queues, with processes that only take time.

use std::collections::BTreeMap;
use std::time::Duration;

use kaon_agent::launcher::{Assignment, Queued, Queues, Root};
use kaon_runtime::ConnId;
use kaon_schema::{Chunk, LeaseId, Message, Outcome, Report, Stream};

use crate::net::{Event, Net, Node};
use crate::truth::{Attempt, Truth};

#[derive(Default)]
struct Lease {
    milli_cpus: u64,
    held: u32,
    /// The client whose job it has.
    client: usize,
}

pub struct Launcher {
    node: Node,
    conn: ConnId,
    queues: Queues,
    leases: BTreeMap<LeaseId, Lease>,
    /// By the number of the wake that ends each.
    running: BTreeMap<u64, (LeaseId, Attempt)>,
    last_number: u64,
}

impl Launcher {
    pub fn new(node: Node, conn: ConnId) -> Self {
        Self {
            node,
            conn,
            queues: Queues::default(),
            leases: BTreeMap::new(),
            running: BTreeMap::new(),
            last_number: 0,
        }
    }

    pub fn held_milli_cpus(&self) -> u64 {
        self.leases.values().map(|lease| lease.milli_cpus * u64::from(lease.held)).sum()
    }

    pub fn running_milli_cpus(&self) -> u64 {
        self.running.values().map(|(lease, _)| self.leases[lease].milli_cpus).sum()
    }

    pub fn die(self, truth: &mut Truth) {
        self.running.into_values().for_each(|(_, attempt)| truth.on_killed(attempt));
    }

    pub fn on_event(&mut self, event: Event, truth: &mut Truth, net: &mut Net) {
        match event {
            Event::Frame(_, frame) => {
                self.on_message(kaon_schema::decode(&frame).expect("it is sound"), truth, net)
            }
            Event::Wake(number) => {
                if let Some((lease, attempt)) = self.running.remove(&number) {
                    self.queues.finish(lease, truth.on_exited(attempt), net.instant());
                }
            }
            Event::Closed(_) => unreachable!("its agent ends it"),
        }
        while let Some(Queued { lease, task, .. }) = self.queues.next_to_start() {
            let attempt =
                Attempt { client: self.leases[&lease].client, index: task.index, number: task.attempt };
            let (first_words, time) = truth.on_started(attempt, &task.input);
            if !first_words.is_empty() {
                self.queues.send_output(
                    lease,
                    Chunk {
                        index: task.index,
                        attempt: task.attempt,
                        stream: Stream::Stdout,
                        bytes: first_words,
                        offset: 0,
                    },
                );
            }
            self.last_number += 1;
            self.running.insert(self.last_number, (lease, attempt));
            net.wake(self.node, time + Duration::from_micros(1), self.last_number);
        }
        self.queues.end_turn(net.instant()).into_iter().for_each(|due| net.wake_at(self.node, due));
        for message in self.queues.outbox.drain(..) {
            if let Message::Freed(freed) = &message {
                self.leases.entry(freed.lease).and_modify(|lease| lease.held -= freed.slots);
                self.leases.retain(|_, lease| lease.held > 0);
            }
            net.send(self.conn, message);
        }
    }

    fn on_message(&mut self, message: Message, truth: &mut Truth, net: &Net) {
        match message {
            Message::Resize(order) => {
                let lease = self.leases.entry(order.lease).or_default();
                (lease.milli_cpus, lease.held) = (order.slot.milli_cpus.0, lease.held.max(order.slots));
                self.queues.on_resize(&order);
            }
            Message::Assign(assign) => {
                self.leases
                    .entry(assign.lease)
                    .and_modify(|lease| lease.client = usize::from(assign.template.argv[0].text[0] - b'a'));
                self.queues.on_assign(assign.lease, Assignment::new(assign, Root::Host, "agent"));
            }
            Message::Tasks(tasks) => self.queues.on_tasks(tasks, net.instant()),
            Message::TakeBack(ask) => self.queues.take_back(ask.lease, ask.count),
            Message::Window(window) => self.queues.on_window(window.lease, window.bytes),
            Message::Kill(kill) => {
                self.queues.on_kill(&kill);
                let is_doomed = |_: &u64, it: &mut (LeaseId, Attempt)| {
                    it.0 == kill.lease && kill.index.is_none_or(|index| index == it.1.index)
                };
                for (_, (lease, attempt)) in self.running.extract_if(.., is_doomed) {
                    truth.on_killed(attempt);
                    let report = Report {
                        index: attempt.index,
                        attempt: attempt.number,
                        outcome: Outcome::Canceled,
                        ..Report::default()
                    };
                    self.queues.finish(lease, report, net.instant());
                }
            }
            other => panic!("a launcher got {other:?}"),
        }
    }
}
