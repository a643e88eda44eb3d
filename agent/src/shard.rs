//! An agent's shard: it passes what its connections and the other threads say to its relay, and the first one
//! also to the agent's [`Home`].

use std::time::Instant;

use kaon_runtime::http::HttpConnection;
use kaon_runtime::{ConnId, Io, Link, LinkError, Post, Sender, Shard};
use kaon_schema::message::{Freed, Heartbeat, Installed, Joined, Resize};
use kaon_schema::{AgentId, Message};

use crate::dialer::Request;
use crate::home::{Duty, Home};
use crate::relay::Relay;

/// The shard that has the [`Home`].
pub(crate) const HOME: u32 = 0;

/// Counts an agent's stays in the cluster, so that late news of one can't disturb the next.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Stay(pub u64);

/// What other threads tell a shard.
pub(crate) enum Mail {
    Launcher(Box<Link>),
    /// A direct client or an executor, which has yet to say so.
    Connected(Box<Link>),
    Http(HttpConnection),
    /// A connection to this master shard.
    Attached(Stay, u32, Box<Link>),
    /// An order that the ledger has booked.
    Resize(AgentId, Resize),
    /// The last stay is over, and the next will have this number.
    Clear(Stay),
    /// The agent is stopping.
    Stop,
    /// For the home shard, as are those below.
    Joined(Joined, Box<Link>),
    Freed(Freed),
    Installed(Installed),
    /// The stay can't go on, for this reason.
    Broken(Stay, String),
}

pub(crate) struct AgentShard {
    index: u32,
    stay: Stay,
    is_stopping: bool,
    relay: Relay,
    home: Option<Home>,
    /// The home shard's connection, on which it joined.
    master: Option<ConnId>,
    shards: Post<Mail>,
    dialer: Sender<Request>,
}

impl AgentShard {
    pub fn new(
        index: u32,
        socket: &str,
        home: Option<Home>,
        shards: Post<Mail>,
        dialer: Sender<Request>,
    ) -> Self {
        let (stay, relay) = (Stay::default(), Relay::new(index, socket));
        Self { index, stay, is_stopping: false, relay, home, master: None, shards, dialer }
    }

    /// Mail to this shard itself is handled at once.
    fn tell(&mut self, shard: u32, mail: Mail, io: &mut Io) {
        if shard == self.index { self.on_mail(mail, io) } else { self.shards.to(shard).push(mail) }
    }

    fn on_joined(&mut self, joined: Joined, conn: ConnId, io: &mut Io) {
        self.master = Some(conn);
        self.relay.on_master(joined.shard, conn, io);
        self.home.as_mut().expect("only the home shard is told of a join").on_joined(joined, io.now());
    }

    fn on_broken(&mut self, stay: Stay, why: &str, io: &mut Io) {
        let Some(next) = self.home.as_mut().and_then(|home| home.leave(stay).then_some(home.stay)) else {
            return;
        };
        tracing::warn!("left the cluster: {why}; its tasks are killed here, and it joins again");
        self.master = None;
        (0..self.shards.shards()).for_each(|shard| self.tell(shard, Mail::Clear(next), io));
    }

    fn on_freed(&mut self, freed: Freed, io: &mut Io) {
        let Some(home) = &mut self.home else { return };
        home.ledger.on_freed(&freed);
        self.master.inspect(|&master| io.send(master, freed));
    }

    /// The stay's end is told first, so that the ledger has recalled the slots that are then freed.
    fn on_launcher_lost(&mut self, io: &mut Io) {
        self.tell(HOME, Mail::Broken(self.stay, "a launcher ended".into()), io);
        self.relay.drop_launcher(io);
    }

    fn do_duties(&mut self, io: &mut Io) {
        while let Some(duty) = self.home.as_mut().and_then(|home| home.take_duty(io.now())) {
            match duty {
                Duty::Beat => _ = self.master.inspect(|&master| io.send(master, Heartbeat {})),
                Duty::Leave => self.on_broken(self.stay, "the master answered no heartbeat in time", io),
                Duty::Rejoin => self.dialer.push(Request::Rejoin),
            }
        }
    }
}

impl Shard for AgentShard {
    type Mail = Mail;

    fn on_mail(&mut self, mail: Mail, io: &mut Io) {
        match mail {
            _ if self.is_stopping => {}
            Mail::Launcher(link) => {
                // The keeper can be quicker than the news of the old one's end.
                if self.relay.has_launcher() {
                    self.on_launcher_lost(io);
                }
                self.relay.on_launcher(adopt(*link, io), io);
            }
            Mail::Connected(link) => _ = io.adopt(*link),
            Mail::Installed(installed) => _ = self.master.inspect(|&master| io.send(master, installed)),
            Mail::Http(connection) => connection.serve(),
            Mail::Attached(stay, holder, link) if stay == self.stay => {
                self.relay.on_master(holder, adopt(*link, io), io);
            }
            Mail::Attached(..) => {}
            Mail::Resize(agent, order) => {
                let holder = order.holder;
                if self.relay.on_resize(order, io) {
                    self.dialer.push(Request::Attach {
                        stay: self.stay,
                        agent,
                        holder,
                        reply_to: self.index,
                    });
                }
            }
            Mail::Clear(next) => {
                self.stay = next;
                self.relay.clear(io);
            }
            Mail::Stop => {
                self.is_stopping = true;
                self.relay.drop_launcher(io);
                self.relay.clear(io);
            }
            Mail::Joined(joined, link) => self.on_joined(joined, adopt(*link, io), io),
            Mail::Freed(freed) => self.on_freed(freed, io),
            Mail::Broken(stay, why) => self.on_broken(stay, &why, io),
        }
    }

    fn on_message(
        &mut self,
        conn: ConnId,
        message: Message,
        frame: &[u8],
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let Some(home) = self.home.as_mut().filter(|_| self.master == Some(conn)) else {
            return self.relay.on_message(conn, message, frame, io);
        };
        home.on_heard();
        match message {
            Message::Heartbeat(_) => {}
            Message::Resize(order) => {
                let booked = home.on_resize(&order, self.shards.shards());
                let (shard, agent) = booked.map_err(|bad| LinkError::Dropped(bad.to_string()))?;
                self.tell(shard, Mail::Resize(agent, order), io);
            }
            other => return self.relay.on_message(conn, other, frame, io),
        }
        Ok(())
    }

    fn on_closed(&mut self, conn: ConnId, peer: &str, cause: LinkError, io: &mut Io) {
        if self.relay.is_launcher(conn) {
            self.on_launcher_lost(io);
        } else if self.relay.is_master(conn) {
            self.tell(HOME, Mail::Broken(self.stay, format!("the master at {peer}: {cause}")), io);
        } else if !self.relay.on_closed(conn, io) && !matches!(cause, LinkError::Closed) {
            tracing::warn!(peer, "dropped a connection: {cause}");
        }
    }

    fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        if self.is_stopping {
            return None;
        }
        self.do_duties(io);
        let relay_due = self.relay.end_turn(io);
        for installed in std::mem::take(&mut self.relay.installed) {
            self.tell(HOME, Mail::Installed(installed), io);
        }
        for freed in std::mem::take(&mut self.relay.freed) {
            self.tell(HOME, Mail::Freed(freed), io);
        }
        self.do_duties(io);
        let home_due = self.home.as_ref().and_then(Home::next_deadline);
        [home_due, relay_due, self.shards.flush(io.now()), self.dialer.flush(io.now())]
            .into_iter()
            .flatten()
            .min()
    }
}

fn adopt(link: Link, io: &mut Io) -> ConnId {
    let conn = io.adopt(link);
    io.trust(conn);
    conn
}
