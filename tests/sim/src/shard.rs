//! Takes a real shard through its turns, as the runtime's loop does.

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use kaon_runtime::{ConnId, LinkError, Network, NewConnection, Shard};
use kaon_schema::Message;

use crate::net::{Net, SimEvent, SimNode};

/// What a turn does to the network, which is applied at its end.
struct SimTurn {
    now: Instant,
    sent: Vec<(ConnId, Option<Vec<u8>>)>,
    closed: Vec<(ConnId, LinkError)>,
    open: Vec<ConnId>,
}

impl Network for SimTurn {
    fn now(&self) -> Instant {
        self.now
    }

    fn adopt(&mut self, arrival: NewConnection) -> ConnId {
        let conn = arrival.open();
        self.open.push(conn);
        conn
    }

    fn trust(&mut self, _: ConnId) {}

    fn send_message(&mut self, conn: ConnId, message: Message) {
        self.sent.push((conn, Some(kaon_schema::encode(&message))));
    }

    fn forward(&mut self, conn: ConnId, frame: &[u8]) {
        self.sent.push((conn, Some(frame.to_vec())));
    }

    fn answer(&mut self, _: ConnId, _: kaon_runtime::HttpAnswer) {
        unreachable!("no peer here speaks HTTP");
    }

    fn backlog(&self, _: ConnId) -> usize {
        0
    }

    fn close(&mut self, conn: ConnId, cause: LinkError) {
        // Every peer here is honest.
        assert!(!matches!(cause, LinkError::Unexpected(_)), "a shard dropped a peer: {cause}");
        if self.open.extract_if(.., |open| *open == conn).count() > 0 {
            self.sent.push((conn, None));
            self.closed.push((conn, cause));
        }
    }
}

pub struct DrivenShard<S: Shard> {
    node: SimNode,
    pub shard: S,
    mailbox: Receiver<Vec<S::Mail>>,
    mail: Vec<S::Mail>,
    /// What has come and has not been handled, which is how turns come to have batches.
    events: VecDeque<SimEvent>,
    open: Vec<ConnId>,
    alarm: Option<Instant>,
}

impl<S: Shard> DrivenShard<S> {
    pub fn new(node: SimNode, shard: S, mailbox: Receiver<Vec<S::Mail>>) -> Self {
        Self {
            node,
            shard,
            mailbox,
            mail: Vec::new(),
            events: VecDeque::new(),
            open: Vec::new(),
            alarm: None,
        }
    }

    /// Wakes it soon, if it has mail.
    pub fn check_mail(&mut self, net: &mut Net) {
        let before = self.mail.len();
        self.mail.extend(self.mailbox.try_iter().flatten());
        if self.mail.len() > before {
            let delay = net.delay(5);
            net.wake(self.node, delay, 0);
        }
    }

    /// Takes a turn with its mail alone, as a paused shard does. Returns whether it had any.
    pub fn take_mail(&mut self, net: &mut Net) -> bool {
        self.mail.extend(self.mailbox.try_iter().flatten());
        let (has_mail, unread) = (!self.mail.is_empty(), std::mem::take(&mut self.events));
        self.turn(net);
        self.events = unread;
        has_mail
    }

    /// A shard that is stalled only collects the event.
    pub fn on_event(&mut self, event: SimEvent, is_stalled: bool, net: &mut Net) {
        let is_put_off = !matches!(event, SimEvent::Wake(_)) && net.rng.u8(..4) == 0;
        self.events.push_back(event);
        if is_put_off {
            let delay = net.delay(20);
            net.wake(self.node, delay, 0);
        } else if !is_stalled {
            self.turn(net);
        }
    }

    fn turn(&mut self, net: &mut Net) {
        let mut turn = SimTurn {
            now: net.instant(),
            sent: Vec::new(),
            closed: Vec::new(),
            open: std::mem::take(&mut self.open),
        };
        self.mail.extend(self.mailbox.try_iter().flatten());
        self.mail.drain(..).for_each(|mail| self.shard.on_mail(mail, &mut turn));
        for event in self.events.drain(..) {
            match event {
                SimEvent::Frame(conn, frame) if turn.open.contains(&conn) => {
                    let message = kaon_schema::decode(&frame).expect("every frame here is sound");
                    self.shard
                        .on_message(conn, message, &frame, &mut turn)
                        .unwrap_or_else(|cause| turn.close(conn, cause));
                }
                // The shard dropped the connection as it came by mail.
                SimEvent::Frame(conn, _) => _ = net.close(conn),
                SimEvent::Closed(conn) => turn.close(conn, LinkError::Closed),
                SimEvent::Wake(_) => {}
            }
        }
        let due = loop {
            std::mem::take(&mut turn.closed)
                .into_iter()
                .for_each(|(conn, cause)| self.shard.on_closed(conn, "a peer", cause, &mut turn));
            let due = self.shard.end_turn(&mut turn);
            if turn.closed.is_empty() {
                break due;
            }
        };
        for (conn, frame) in turn.sent {
            match frame {
                Some(frame) => net.forward(conn, frame),
                None => _ = net.close(conn),
            }
        }
        self.open = turn.open;
        self.alarm = self.alarm.filter(|&alarm| alarm > turn.now);
        if let Some(due) = due.filter(|&due| self.alarm.is_none_or(|alarm| due < alarm)) {
            self.alarm = Some(due);
            net.wake_at(self.node, due);
        }
    }
}
