//! The shard of a master that stands by. It points every peer to the leader, and tells lookouts when that changes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use http::header::{CONTENT_TYPE, LOCATION, RETRY_AFTER};
use http::{Request, Response, StatusCode};
use kaon_runtime::{Answer, Arrival, ConnId, Io, LinkError, Shard};
use kaon_schema::Message;
use kaon_schema::message::{Masters, Welcome};
use rustc_hash::{FxHashMap, FxHashSet};

use super::board::{Notice, View};
use crate::users::Users;

/// How long a request waits for an election. Some clients ask again with no pause.
const REQUEST_PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Port {
    Own,
    Http,
    Mesos,
}

#[derive(Clone, Default, PartialEq)]
pub(crate) struct News {
    pub(super) masters: Masters,
    /// The leader's addresses. One that is this master's too is on loopback, and leads nowhere.
    http: Option<String>,
    mesos: Option<String>,
}

impl News {
    pub(super) fn new(view: &View, own: &Notice) -> Self {
        let seat = view.leader.as_ref().map(|(seat, _)| seat);
        let leader = seat.and_then(|seat| view.seats.get(seat));
        let http = leader.map(|it| it.http.clone()).filter(|http| *http != own.http);
        let mesos = leader.and_then(|it| it.mesos.clone()).filter(|mesos| Some(mesos) != own.mesos.as_ref());
        Self { masters: view.masters(seat), http, mesos }
    }

    pub(super) fn leader(&self) -> &str {
        self.masters.leader.first().map_or("none", |address| address)
    }
}

pub(crate) enum Mail {
    Connected(Arrival, Port),
    Users(Users),
    News(News),
    /// This process leads now, and has other shards for that.
    Retire(Masters),
}

#[derive(Default)]
pub(crate) struct Standby {
    news: News,
    users: Option<Users>,
    ports: FxHashMap<ConnId, Port>,
    /// Those that have shown a token.
    lookouts: FxHashSet<ConnId>,
    /// Each with its path and query, and when it is given up.
    requests: VecDeque<(ConnId, String, Instant)>,
    is_retired: bool,
}

impl Standby {
    fn tell(&mut self, masters: &Masters, io: &mut Io) {
        self.lookouts.iter().for_each(|&conn| io.send(conn, masters.clone()));
    }

    /// There is none while it is worth waiting for a leader.
    fn answer(&self, conn: ConnId, path: &str, is_due: bool) -> Option<Response<Vec<u8>>> {
        let text = Response::builder().header(CONTENT_TYPE, "text/plain");
        let leader =
            if self.ports.get(&conn) == Some(&Port::Mesos) { &self.news.mesos } else { &self.news.http };
        let response = match leader {
            _ if ["/health", "/master/health"].contains(&path) => text.body("ok\n".into()),
            Some(leader) => {
                let path = if path.ends_with("/redirect") { "" } else { path };
                text.status(StatusCode::TEMPORARY_REDIRECT)
                    .header(LOCATION, format!("//{leader}{path}"))
                    .body(Vec::new())
            }
            None if is_due => {
                let body = format!("this master stands by, and {} leads\n", self.news.leader());
                text.status(StatusCode::SERVICE_UNAVAILABLE).header(RETRY_AFTER, 1).body(body.into())
            }
            None => return None,
        };
        response.ok()
    }
}

impl Shard for Standby {
    type Mail = Mail;

    fn on_mail(&mut self, mail: Mail, io: &mut Io) {
        match mail {
            Mail::Connected(link, port) => _ = self.ports.insert(io.adopt(link), port),
            Mail::Users(users) => self.users = Some(users),
            Mail::News(news) => {
                self.tell(&news.masters, io);
                self.news = news;
            }
            Mail::Retire(masters) => {
                self.tell(&masters, io);
                // One that has yet to say hello would take a closed connection for a master that is down.
                let has_spoken =
                    |conn: &&ConnId| self.lookouts.contains(conn) || self.ports[conn] != Port::Own;
                self.ports.keys().filter(has_spoken).for_each(|&conn| io.close(conn, LinkError::Closed));
                (self.news.masters, self.is_retired) = (Masters { is_leader: false, ..masters }, true);
            }
        }
    }

    fn on_message(&mut self, conn: ConnId, message: Message, _: &[u8], io: &mut Io) -> Result<(), LinkError> {
        let Message::Hello(hello) = message else { return Err(LinkError::Closed) };
        let welcome = kaon_runtime::welcome(&hello, "the master")?;
        // Its users are a little old, so only the leader refuses a token.
        let is_known = self.users.as_ref().is_some_and(|users| users.bearer_of(&hello.token).is_some());
        let masters = if is_known { self.news.masters.clone() } else { Masters::default() };
        io.send(conn, Welcome { masters: Some(masters), ..welcome });
        if !is_known || self.is_retired {
            return Err(LinkError::Closed);
        }
        io.trust(conn);
        self.lookouts.insert(conn);
        Ok(())
    }

    fn on_request(&mut self, conn: ConnId, request: Request<Vec<u8>>, io: &mut Io) {
        let path = request.uri().path_and_query().map_or("/", |it| it.as_str());
        self.requests.push_back((conn, path.into(), io.now() + REQUEST_PATIENCE));
    }

    fn on_closed(&mut self, conn: ConnId, _: &str, _: LinkError, _: &mut Io) {
        self.ports.remove(&conn);
        self.lookouts.remove(&conn);
    }

    fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        let mut requests = std::mem::take(&mut self.requests);
        requests.retain(|(conn, path, due)| {
            let answer = self.answer(*conn, path, *due <= io.now());
            answer.map(|response| io.answer(*conn, Answer::Whole(response))).is_none() && *due > io.now()
        });
        self.requests = requests;
        self.requests.front().map(|&(.., due)| due)
    }
}
