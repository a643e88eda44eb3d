//! One start of a real agent, with models of the threads that dial the master and keep its launchers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use kaon_agent::{AgentShard, Aides, HOME, Mail, Request, Terms};
use kaon_runtime::{ConnId, Leadership, NewConnection, Post, Sender};
use kaon_schema::message::{Attach, Join};
use kaon_schema::{Message, MilliCpus, Resources};

use crate::launcher::Launcher;
use crate::master::{AGENT_TIMEOUT, Master};
use crate::net::{Event, Net, Node};
use crate::shard::Driven;
use crate::truth::Truth;

/// The numbers of the dialer's wakes: this one, or that of a shard whose launcher is to start.
const JOIN: u64 = u64::MAX;

pub struct Agent {
    number: usize,
    join: Join,
    shards: Vec<Driven<AgentShard>>,
    pub launchers: Vec<Option<Launcher>>,
    post: Post<Mail>,
    requests: Receiver<Vec<Request>>,
    /// What each connection that the dialer has is for.
    dialing: BTreeMap<ConnId, Request>,
    pub is_stopping: bool,
    pub leadership: Leadership,
    has_retired: Arc<AtomicBool>,
}

impl Agent {
    pub fn start(number: usize, incarnation: u64, cpus: u32, net: &mut Net) -> Self {
        let resources = Resources::new(MilliCpus::whole(cpus), 0);
        let join = Join {
            name: format!("agent-{number}"),
            identity: number as u64,
            incarnation,
            resources,
            ..Join::default()
        };
        let (senders, mailboxes): (Vec<_>, Vec<_>) =
            (0..net.rng.u32(1..=2)).map(|_| Sender::to_thread()).unzip();
        let (post, (dialer, requests)) = (Post::from_iter(senders), Sender::to_thread());
        let shard = |(at, mailbox)| {
            Driven::new(
                Node::AgentShard(number, at),
                AgentShard::new(at, &join, post.clone(), Aides::new(dialer.clone())),
                mailbox,
            )
        };
        let shards: Vec<_> = (0..).zip(mailboxes).map(shard).collect();
        for wake in (0..shards.len() as u64).chain([JOIN]) {
            let delay = net.delay(100);
            net.wake(Node::Dialer(number), delay, wake);
        }
        let launchers = shards.iter().map(|_| None).collect();
        Self {
            number,
            join,
            shards,
            launchers,
            post,
            requests,
            dialing: BTreeMap::new(),
            is_stopping: false,
            leadership: Leadership::default(),
            has_retired: Arc::default(),
        }
    }

    pub fn has(number: usize, node: Node) -> bool {
        matches!(node, Node::AgentShard(it, _) | Node::Launcher(it, _) | Node::Dialer(it) if it == number)
    }

    /// The thousandths of a cpu that it has, and that its launchers' leases have.
    pub fn cpus(&self) -> (u64, u64) {
        (
            self.join.resources.milli_cpus.0,
            self.launchers.iter().flatten().map(Launcher::held_milli_cpus).sum(),
        )
    }

    pub fn stop(&mut self, net: &mut Net) {
        self.is_stopping = true;
        self.post.broadcast(|| Mail::Stop);
        self.post.flush_blocking();
        self.shards.iter_mut().for_each(|shard| shard.check_mail(net));
    }

    pub fn retire(&mut self, net: &mut Net) {
        let has_retired = self.has_retired.clone();
        let on_retired = Box::new(move || has_retired.store(true, Ordering::Relaxed));
        self.post.to(HOME).push(Mail::Tenure(Terms::default(), on_retired));
        self.post.to(HOME).send_blocking(Mail::Retire);
        self.shards[HOME as usize].check_mail(net);
    }

    pub fn kill_launcher(&mut self, shard: u32, truth: &mut Truth, net: &mut Net) {
        if let Some(launcher) = self.launchers.get_mut(shard as usize).and_then(Option::take) {
            launcher.die(truth);
            net.kill(|node| node == Node::Launcher(self.number, shard));
            net.wake(Node::Dialer(self.number), Duration::from_millis(100), shard.into());
        }
    }

    pub fn on_event(
        &mut self,
        node: Node,
        event: Event,
        mut master: Option<&mut Master>,
        truth: &mut Truth,
        net: &mut Net,
    ) {
        match (node, event) {
            (Node::AgentShard(_, shard), event) => self.shards[shard as usize].on_event(event, false, net),
            (Node::Launcher(_, shard), Event::Closed(_)) => self.kill_launcher(shard, truth, net),
            (Node::Launcher(_, shard), event) => {
                self.launchers[shard as usize].as_mut().expect("it lives").on_event(event, truth, net)
            }
            (_, Event::Wake(_)) if self.is_stopping => {}
            (_, Event::Wake(JOIN)) => self.dial(Request::Rejoin, master.as_deref_mut(), net),
            (_, Event::Wake(shard)) => {
                let (shard, node) = (shard as u32, Node::Launcher(self.number, shard as u32));
                let [its_own, shards] = net.connect(node, Node::AgentShard(self.number, shard));
                self.launchers[shard as usize] = Some(Launcher::new(node, its_own));
                self.post.to(shard).send_blocking(Mail::Launcher(NewConnection::new(shards)));
            }
            (_, Event::Frame(conn, frame)) => {
                self.on_answer(conn, kaon_schema::decode(&frame).expect("it is sound"), net)
            }
            (_, Event::Closed(conn)) => {
                self.dialing.remove(&conn).into_iter().for_each(|request| self.on_failed(request, net))
            }
        }
        for request in Vec::from_iter(self.requests.try_iter().flatten()) {
            self.dial(request, master.as_deref_mut(), net);
        }
        if self.has_retired.swap(false, Ordering::Relaxed) && !self.is_stopping {
            self.stop(net);
        }
        self.shards.iter_mut().for_each(|shard| shard.check_mail(net));
    }

    fn dial(&mut self, request: Request, master: Option<&mut Master>, net: &mut Net) {
        let shard = match request {
            Request::Rejoin => kaon_schema::home_shard(&self.join.name),
            Request::Attach { holder, .. } => holder,
            Request::Readers(_) | Request::Masters(_) => return,
        };
        match master {
            Some(master) => {
                _ = self.dialing.insert(master.dial(Node::Dialer(self.number), shard, net), request)
            }
            None => self.on_failed(request, net),
        }
    }

    fn on_answer(&mut self, conn: ConnId, answer: Message, net: &mut Net) {
        if let Message::Welcome(welcome) = &answer
            && self.leadership.admit(welcome.masters.as_ref()).is_err()
        {
            net.close(conn);
            return self.dialing.remove(&conn).into_iter().for_each(|request| self.on_failed(request, net));
        }
        let (shard, mail) = match (&self.dialing[&conn], answer) {
            (Request::Rejoin, Message::Welcome(_)) => return net.send(conn, self.join.clone()),
            (Request::Rejoin, Message::Joined(joined)) => {
                self.join.has_past = true;
                (HOME, Mail::Joined(joined, NewConnection::new(conn)))
            }
            (&Request::Attach { stay, agent, holder, reply_to }, Message::Welcome(_)) => {
                net.send(conn, Attach { agent, identity: self.join.identity });
                (reply_to, Mail::Attached(stay, holder, NewConnection::new(conn)))
            }
            (_, other) => panic!("the dialer got {other:?}"),
        };
        self.dialing.remove(&conn);
        net.hand_over(conn, Node::AgentShard(self.number, shard));
        self.post.to(shard).send_blocking(mail);
    }

    fn on_failed(&mut self, request: Request, net: &mut Net) {
        match request {
            Request::Rejoin => net.wake(Node::Dialer(self.number), AGENT_TIMEOUT / 10, JOIN),
            Request::Readers(_) | Request::Masters(_) => {}
            Request::Attach { stay, .. } => {
                self.post.to(HOME).send_blocking(Mail::Broken(stay, "no answer".into()))
            }
        }
    }
}
