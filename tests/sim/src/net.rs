//! The clock, the queue of events, and connections that deliver in order, late or never.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hash::{DefaultHasher, Hash};
use std::time::{Duration, Instant};

use fastrand::Rng;
use kaon_runtime::ConnId;
use kaon_schema::{Encoder, Message};

/// Whatever takes events. Agents are counted from 0, and so are the shards of each daemon. A master goes by its epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SimNode {
    MasterShard(u32, u32),
    Allocator(u32),
    StoreWorker(u32),
    AgentShard(usize, u32),
    /// An agent counts its launchers as it starts them.
    Launcher(usize, u32),
    Dialer(usize),
    Client(usize),
    DirectClient(usize),
    ServiceClient,
    World,
}

#[derive(Debug)]
pub enum SimEvent {
    Frame(ConnId, Vec<u8>),
    Closed(ConnId),
    /// A time that the node asked for, with a number of its own.
    Wake(u64),
}

/// One end of a connection. The other's id differs in its lowest bit.
struct ConnEnd {
    /// Absent once it has closed, or its process has died.
    owner: Option<SimNode>,
    /// When the last that was sent to it arrives.
    busy_until: Duration,
    /// Whether what is sent to it is lost.
    is_cut: bool,
}

pub struct Net {
    pub rng: Rng,
    pub now: Duration,
    origin: Instant,
    queue: BinaryHeap<Reverse<(Duration, u64)>>,
    events: BTreeMap<u64, (SimNode, SimEvent)>,
    next_event: u64,
    ends: Vec<ConnEnd>,
    /// Until when each agent can't reach the master.
    pub partitions: BTreeMap<usize, Duration>,
    encoder: Encoder,
    pub digest: DefaultHasher,
    pub trace: bool,
}

impl Net {
    pub fn new(seed: u64, trace: bool) -> Self {
        let (now, queue, events, next_event, ends, partitions, encoder, digest) = Default::default();
        Self {
            rng: Rng::with_seed(seed),
            now,
            origin: Instant::now(),
            queue,
            events,
            next_event,
            ends,
            partitions,
            encoder,
            digest,
            trace,
        }
    }

    pub fn instant(&self) -> Instant {
        self.origin + self.now
    }

    /// Usually a small fraction of `most`, and occasionally a large one.
    pub fn delay(&mut self, most_ms: u64) -> Duration {
        let most_us = most_ms * if self.rng.u8(..16) == 0 { 1000 } else { 20 };
        Duration::from_micros(self.rng.u64(1..=most_us))
    }

    pub fn wake(&mut self, node: SimNode, after: Duration, number: u64) {
        self.schedule(self.now + after, node, SimEvent::Wake(number));
    }

    pub fn wake_at(&mut self, node: SimNode, time: Instant) {
        self.wake(node, time.saturating_duration_since(self.instant()).max(Duration::from_micros(1)), 0);
    }

    /// Returns the next event whose recipient still exists, and advances the clock to it.
    pub fn next(&mut self) -> Option<(SimNode, SimEvent)> {
        loop {
            let Reverse((time, id)) = self.queue.pop()?;
            let Some((node, event)) = self.events.remove(&id) else { continue };
            self.now = time;
            let taker = match &event {
                SimEvent::Frame(conn, _) => self.end(*conn).owner.filter(|_| !self.end(*conn).is_cut),
                SimEvent::Closed(conn) => self.end(*conn).owner.take(),
                SimEvent::Wake(_) => Some(node),
            };
            if let Some(taker) = taker {
                // The secrets in frames are random, so only a frame's length counts.
                let length = if let SimEvent::Frame(_, frame) = &event { frame.len() } else { 0 };
                (time, taker, length).hash(&mut self.digest);
                match &event {
                    SimEvent::Frame(conn, frame) if self.trace => println!(
                        "{time:?} {taker:?} {conn:?} {:.600}",
                        format!("{:?}", kaon_schema::decode(frame))
                    ),
                    SimEvent::Closed(conn) if self.trace => println!("{time:?} {taker:?} {conn:?} closed"),
                    _ => {}
                }
                return Some((taker, event));
            }
        }
    }

    /// Gives each node its end.
    pub fn connect(&mut self, one: SimNode, other: SimNode) -> [ConnId; 2] {
        [one, other].map(|node| {
            self.ends.push(ConnEnd { owner: Some(node), busy_until: self.now, is_cut: false });
            ConnId(self.ends.len() as u64 - 1)
        })
    }

    pub fn hand_over(&mut self, conn: ConnId, to: SimNode) {
        self.end(conn).owner.iter_mut().for_each(|owner| *owner = to);
    }

    pub fn send(&mut self, from: ConnId, message: impl Into<Message>) {
        let mut frame = Vec::new();
        self.encoder.encode(&message.into(), &mut frame);
        self.forward(from, frame);
    }

    pub fn forward(&mut self, from: ConnId, frame: Vec<u8>) {
        if self.end(from).owner.is_some() {
            self.deliver(from, SimEvent::Frame(ConnId(from.0 ^ 1), frame));
        }
    }

    /// Returns whether it was open.
    pub fn close(&mut self, conn: ConnId) -> bool {
        let was_open = self.end(conn).owner.is_some();
        if was_open {
            self.deliver(conn, SimEvent::Closed(ConnId(conn.0 ^ 1)));
            self.end(conn).owner = None;
        }
        was_open
    }

    /// Ends some processes. What they had sent may be lost with them.
    pub fn kill(&mut self, dies: impl Fn(SimNode) -> bool) {
        self.events.retain(|_, (node, event)| !(matches!(event, SimEvent::Wake(_)) && dies(*node)));
        for conn in self.conns_of(&dies) {
            self.end(ConnId(conn.0 ^ 1)).is_cut |= self.rng.bool();
            self.close(conn);
        }
    }

    /// Loses all that is on its way, and lets each end find out in its own time.
    pub fn reset(&mut self, conn: ConnId) {
        for end in [conn, ConnId(conn.0 ^ 1)] {
            self.end(end).is_cut = true;
            let time = self.now + self.delay(3000);
            self.schedule(time, SimNode::World, SimEvent::Closed(end));
        }
    }

    /// Ends a connection under its owner, as the watcher of a standby does.
    pub fn shut_down(&mut self, conn: ConnId) {
        self.end(conn).is_cut = true;
        self.schedule(self.now, SimNode::World, SimEvent::Closed(conn));
        self.deliver(conn, SimEvent::Closed(ConnId(conn.0 ^ 1)));
    }

    /// The open ends that one kind of node has, of connections to another.
    pub fn conns_between(
        &self,
        has: impl Fn(SimNode) -> bool,
        is_peer: impl Fn(SimNode) -> bool,
    ) -> Vec<ConnId> {
        let mut conns = self.conns_of(has);
        conns.retain(|conn| self.ends[conn.0 as usize ^ 1].owner.is_some_and(&is_peer));
        conns
    }

    /// The open ends that such nodes have.
    fn conns_of(&self, is_wanted: impl Fn(SimNode) -> bool) -> Vec<ConnId> {
        (0..)
            .zip(&self.ends)
            .filter(|(_, end)| end.owner.is_some_and(&is_wanted))
            .map(|(id, _)| ConnId(id))
            .collect()
    }

    fn deliver(&mut self, from: ConnId, event: SimEvent) {
        let to = ConnId(from.0 ^ 1);
        let healed = match [self.end(from).owner, self.end(to).owner] {
            [
                Some(SimNode::MasterShard(..)),
                Some(SimNode::AgentShard(agent, _) | SimNode::Dialer(agent)),
            ]
            | [
                Some(SimNode::AgentShard(agent, _) | SimNode::Dialer(agent)),
                Some(SimNode::MasterShard(..)),
            ] => self.partitions.get(&agent).copied(),
            _ => None,
        };
        let time = (self.now.max(healed.unwrap_or_default()) + self.delay(20)).max(self.end(to).busy_until);
        self.end(to).busy_until = time;
        self.schedule(time, SimNode::World, event);
    }

    fn schedule(&mut self, time: Duration, node: SimNode, event: SimEvent) {
        self.queue.push(Reverse((time, self.next_event)));
        self.events.insert(self.next_event, (node, event));
        self.next_event += 1;
    }

    fn end(&mut self, conn: ConnId) -> &mut ConnEnd {
        &mut self.ends[conn.0 as usize]
    }
}
