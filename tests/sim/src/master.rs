//! The real master, from its start to its exit.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use kaon_master::store::{StoreRequest, StoreWorker};
use kaon_master::{AllocatorLoop, MasterMail, MasterSettings, MasterShard, Parts, Term, Tokens, UserPolicy};
use kaon_runtime::{ConnId, NewConnection, Sender, ShardSenders};
use kaon_schema::message::{Hello, Masters};
use kaon_schema::{STORE_SHARD, VERSION};

use crate::disk::SimDisk;
use crate::net::{Net, SimEvent, SimNode};
use crate::shard::DrivenShard;

pub const AGENT_TIMEOUT: Duration = Duration::from_secs(4);
const TOKEN: &str = "token";

pub struct SimMaster {
    pub epoch: u32,
    shards: Vec<DrivenShard<MasterShard>>,
    post: ShardSenders<MasterMail>,
    allocator: AllocatorLoop,
    store_worker: StoreWorker,
    orders: Receiver<Vec<StoreRequest>>,
    /// The store worker's work, and its answers that have not been sent yet.
    work: VecDeque<StoreRequest>,
    replies: VecDeque<MasterMail>,
    pub stalled_until: Duration,
}

impl SimMaster {
    /// It can't on a disk that fails.
    pub fn start(epoch: u32, shards: u32, disk: &SimDisk, net: &mut Net) -> Option<Self> {
        let (senders, mailboxes): (Vec<_>, Vec<_>) = (0..shards).map(|_| Sender::to_thread()).unzip();
        let (post, tokens) =
            (ShardSenders::from_iter(senders), Tokens { admin: TOKEN.into(), agent: String::new() });
        let clock = (net.instant(), net.now.as_micros() as u64);
        let settings = MasterSettings {
            epoch,
            tokens,
            agent_timeout: AGENT_TIMEOUT,
            keep_jobs: Duration::MAX,
            keep_output_bytes: u64::MAX,
            clock,
            is_embedded: false,
            gateway: None,
        };
        let parts = disk.open(epoch).and_then(|(store, segment_store)| {
            Parts::new(&settings, UserPolicy::default(), store, segment_store, post.clone())
        });
        if !disk.works() {
            return None;
        }
        let masters = Masters { epoch, is_leader: true, ..Masters::default() };
        let term = Arc::new(Term {
            masters,
            sure_until: net.instant(),
            current_until: net.instant() + Duration::from_secs(86_400),
            outage: None,
            shortage: None,
        });
        (0..shards)
            .filter(|_| disk.etcd.is_some())
            .for_each(|shard| post.deliver(shard, MasterMail::term(term.clone())));
        let Parts { shards, allocator, store_worker, orders, .. } =
            parts.expect("whatever a master stored, the next can read");
        let shards = (0..)
            .zip(shards)
            .zip(mailboxes)
            .map(|((at, shard), mailbox)| DrivenShard::new(SimNode::MasterShard(epoch, at), shard, mailbox));
        Some(Self {
            epoch,
            shards: shards.collect(),
            post,
            allocator,
            store_worker,
            orders,
            work: VecDeque::new(),
            replies: VecDeque::new(),
            stalled_until: Duration::ZERO,
        })
    }

    /// Of the master that a node is a part of.
    pub fn epoch_of(node: SimNode) -> Option<u32> {
        match node {
            SimNode::MasterShard(epoch, _) | SimNode::Allocator(epoch) | SimNode::StoreWorker(epoch) => {
                Some(epoch)
            }
            _ => None,
        }
    }

    /// Connects, and sends the `Hello`.
    pub fn dial(&mut self, from: SimNode, shard: u32, net: &mut Net) -> ConnId {
        self.dial_with(TOKEN, from, shard, net)
    }

    pub fn dial_with(&mut self, token: &str, from: SimNode, shard: u32, net: &mut Net) -> ConnId {
        let shard = shard % self.post.shards();
        let [ours, theirs] = net.connect(from, SimNode::MasterShard(self.epoch, shard));
        self.post.to(shard).send_blocking(MasterMail::connected(NewConnection::new(theirs)));
        self.shards[shard as usize].check_mail(net);
        net.send(
            ours,
            Hello { version: VERSION, oldest_version: VERSION, token: token.into(), follows_masters: false },
        );
        ours
    }

    pub fn stall(&mut self, time: Duration, net: &mut Net) {
        self.stalled_until = self.stalled_until.max(net.now + time);
        (0..self.post.shards()).for_each(|shard| {
            net.wake(SimNode::MasterShard(self.epoch, shard), self.stalled_until - net.now, 0)
        });
    }

    pub fn on_event(&mut self, node: SimNode, event: SimEvent, net: &mut Net) {
        match node {
            SimNode::MasterShard(_, shard) => {
                self.shards[shard as usize].on_event(event, net.now < self.stalled_until, net);
                let delay = net.delay(5);
                net.wake(SimNode::Allocator(self.epoch), delay, 0);
            }
            SimNode::Allocator(_) => _ = self.allocator.poll(net.instant()),
            // One wake does an order, and the next sends its answer. The master may die between the two.
            _ => match self.replies.pop_front() {
                Some(reply) => self.post.to(STORE_SHARD).send_blocking(reply),
                None => self.replies.extend(
                    self.work
                        .pop_front()
                        .and_then(|order| self.store_worker.carry_out(order))
                        .map(Into::into),
                ),
            },
        }
        for order in self.orders.try_iter().flatten() {
            self.work.push_back(order);
            for _ in 0..2 {
                let delay = net.delay(100);
                net.wake(SimNode::StoreWorker(self.epoch), delay, 0);
            }
        }
        self.shards.iter_mut().for_each(|shard| shard.check_mail(net));
    }
}
