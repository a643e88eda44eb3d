//! Clients of the master. They are written as `async` so that they read in order, and are polled by hand.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use kaon_runtime::ConnId;
use kaon_schema::message::{Denial, Denied};
use kaon_schema::{Message, STORE_SHARD};

use crate::master::SimMaster;
use crate::net::{Net, SimEvent, SimNode};

/// What a script and its driver share.
#[derive(Default)]
struct ScriptChannel {
    outgoing: Vec<Message>,
    /// Whether its next connections go to the store shard.
    wants_store_shard: bool,
    /// That of the master that it has dialed last.
    epoch: u32,
    /// `None` is the end of the connection.
    incoming: VecDeque<Option<Message>>,
    pause: Option<Duration>,
    is_asleep: bool,
}

/// Drives one script.
pub struct ScriptedClient {
    node: SimNode,
    shard: u32,
    conn: Option<ConnId>,
    channel: Rc<RefCell<ScriptChannel>>,
    /// Absent once it is done.
    script: Option<Pin<Box<dyn Future<Output = ()>>>>,
}

impl ScriptedClient {
    /// The script talks to that shard of whichever master leads.
    pub fn start<F: Future<Output = ()> + 'static>(
        node: SimNode,
        shard: u32,
        script: impl FnOnce(ScriptLink) -> F,
        net: &mut Net,
    ) -> Self {
        let channel = Rc::<RefCell<ScriptChannel>>::default();
        let script = script(ScriptLink { channel: channel.clone(), rng: net.rng.fork() });
        let delay = Duration::from_millis(net.rng.u64(..2000));
        net.wake(node, delay, 0);
        Self { node, shard, conn: None, channel, script: Some(Box::pin(script)) }
    }

    pub fn node(&self) -> SimNode {
        self.node
    }

    pub fn is_done(&self) -> bool {
        self.script.is_none()
    }

    pub fn on_event(&mut self, event: SimEvent, mut master: Option<&mut SimMaster>, net: &mut Net) {
        match event {
            SimEvent::Frame(_, frame) => match kaon_schema::decode(&frame).expect("it is sound") {
                Message::Welcome(_) => {}
                message => self.channel.borrow_mut().incoming.push_back(Some(message)),
            },
            SimEvent::Closed(_) => {
                self.conn = None;
                self.channel.borrow_mut().incoming.push_back(None);
            }
            SimEvent::Wake(_) => self.channel.borrow_mut().is_asleep = false,
        }
        while let Some(script) = &mut self.script {
            if script.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
                self.script = None;
                self.channel.borrow_mut().outgoing.clear();
                if let Some(conn) = self.conn.take() {
                    net.close(conn);
                }
            }
            let mut channel = self.channel.borrow_mut();
            if let Some(time) = channel.pause.take() {
                net.wake(self.node, time, 0);
            }
            if channel.outgoing.is_empty() {
                return;
            }
            let messages = std::mem::take(&mut channel.outgoing);
            let shard = if channel.wants_store_shard { STORE_SHARD } else { self.shard };
            if let (None, Some(master)) = (self.conn, &mut master) {
                channel.epoch = master.epoch;
                self.conn = Some(master.dial(self.node, shard, net));
            }
            match self.conn {
                Some(conn) => return messages.into_iter().for_each(|message| net.send(conn, message)),
                None => channel.incoming.push_back(None),
            }
        }
    }
}

/// A script's connection to the master, which is dialed again after it ends.
pub struct ScriptLink {
    channel: Rc<RefCell<ScriptChannel>>,
    pub rng: Rng,
}

impl ScriptLink {
    pub fn send(&self, message: impl Into<Message>) {
        self.channel.borrow_mut().outgoing.push(message.into());
    }

    pub fn epoch(&self) -> u32 {
        self.channel.borrow().epoch
    }

    /// After its connection has ended.
    pub fn move_to_store_shard(&self) {
        self.channel.borrow_mut().wants_store_shard = true;
    }

    /// Until it is answered. Only the store may refuse: a job that was acknowledged exists.
    pub async fn ask(&mut self, request: impl Into<Message>) -> Message {
        let request = request.into();
        loop {
            match self.exchange(request.clone()).await {
                None | Some(Message::Denied(Denied { kind: Denial::Store, .. })) => self.pause(300).await,
                Some(Message::Denied(denied)) => panic!("{request:?} was denied: {denied:?}"),
                Some(answer) => return answer,
            }
        }
    }

    pub async fn exchange(&mut self, request: Message) -> Option<Message> {
        self.channel.borrow_mut().incoming.clear();
        self.channel.borrow_mut().outgoing = vec![request];
        self.receive().await
    }

    pub async fn receive(&self) -> Option<Message> {
        std::future::poll_fn(|_| {
            self.channel.borrow_mut().incoming.pop_front().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// The same, or nothing if no message has come after a pause.
    pub async fn receive_within(&mut self, most_ms: u64) -> Option<Option<Message>> {
        if !std::mem::replace(&mut self.channel.borrow_mut().is_asleep, true) {
            self.channel.borrow_mut().pause = Some(Duration::from_millis(self.rng.u64(1..most_ms)));
        }
        std::future::poll_fn(|_| {
            let mut channel = self.channel.borrow_mut();
            match channel.incoming.pop_front() {
                None if channel.is_asleep => Poll::Pending,
                message => Poll::Ready(message),
            }
        })
        .await
    }

    pub async fn pause(&mut self, most_ms: u64) {
        self.channel.borrow_mut().pause = Some(Duration::from_millis(self.rng.u64(1..most_ms)));
        self.channel.borrow_mut().is_asleep = true;
        std::future::poll_fn(
            |_| if self.channel.borrow().is_asleep { Poll::Pending } else { Poll::Ready(()) },
        )
        .await;
    }
}
