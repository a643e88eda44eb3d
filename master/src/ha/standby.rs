//! The shard of a master that stands by. It points every peer to the leader, and tells those that stay connected when that changes.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::header::{AUTHORIZATION, CONTENT_TYPE, LOCATION, RETRY_AFTER};
use http::{Request, Response, StatusCode};
use kaon_runtime::http::{forward, token_in};
use kaon_runtime::{ConnId, HttpAnswer, Io, LinkError, NewConnection, Sender, Shard, metrics};
use kaon_schema::Message;
use kaon_schema::message::{Masters, Right, Welcome};
use rustc_hash::{FxHashMap, FxHashSet};

use super::registry::{MasterAddresses, RegistrySnapshot};
use crate::auth::UserTable;
use crate::daemon::ports::PortKind;
use crate::holders::gateway::GatewayFactory;

/// How long a request waits for an election. Some clients ask again with no pause.
const ELECTION_WAIT: Duration = Duration::from_secs(1);
/// How long one that is passed on waits for the leader, and how many may.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_FORWARDED: usize = 32;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct LeaderInfo {
    pub(super) masters: Masters,
    /// The leader's addresses. One that is this master's too is on loopback, and leads nowhere.
    http: Option<String>,
    gateway: Option<String>,
}

impl LeaderInfo {
    pub(super) fn new(view: &RegistrySnapshot, own: &MasterAddresses) -> Self {
        let member = view.leader.as_ref().map(|leader| &leader.member_id);
        let leader = member.and_then(|member| view.members.get(member));
        let http = leader.map(|it| it.http.clone()).filter(|http| *http != own.http);
        let gateway =
            leader.and_then(|it| it.gateway.clone()).filter(|gateway| Some(gateway) != own.gateway.as_ref());
        Self { masters: view.masters(member), http, gateway }
    }

    pub(super) fn leader(&self) -> &str {
        self.masters.leader.first().map_or("none", |address| address)
    }
}

pub(crate) enum StandbyMail {
    Connected(NewConnection, PortKind),
    Users(UserTable),
    Leader(LeaderInfo),
    /// The leader's answer to a request that was passed on.
    Forwarded(ConnId, Response<Vec<u8>>),
    /// This process leads now, and has other shards for that.
    Retire(Masters),
}

pub(crate) struct Standby {
    mailbox: Sender<StandbyMail>,
    /// The cluster's, if its HTTP ports speak TLS off loopback. Each request that is being passed on has a clone.
    certificate: Arc<Option<String>>,
    gateway: Option<Arc<dyn GatewayFactory>>,
    leader_info: LeaderInfo,
    users: Option<UserTable>,
    ports: FxHashMap<ConnId, PortKind>,
    /// The peers that have shown a token, and are told of each new leader.
    watchers: FxHashSet<ConnId>,
    /// Each with when it is given up.
    requests: VecDeque<(ConnId, Request<Vec<u8>>, Instant)>,
    is_retired: bool,
}

impl Standby {
    pub fn new(
        mailbox: Sender<StandbyMail>,
        certificate: Option<String>,
        gateway: Option<Arc<dyn GatewayFactory>>,
    ) -> Self {
        let (leader_info, users, ports, watchers, requests) = Default::default();
        Self {
            mailbox,
            certificate: Arc::new(certificate),
            gateway,
            leader_info,
            users,
            ports,
            watchers,
            requests,
            is_retired: false,
        }
    }

    fn notify_watchers(&mut self, masters: &Masters, io: &mut Io) {
        for &conn in &self.watchers {
            io.send(conn, masters.clone());
        }
    }

    /// Returns false if the request should wait for a leader, which it may until it is due.
    fn serve(&self, conn: ConnId, request: &Request<Vec<u8>>, is_due: bool, io: &mut Io) -> bool {
        let path = request.uri().path();
        let gateway = self.gateway.as_ref().filter(|_| self.ports.get(&conn) == Some(&PortKind::Gateway));
        let token = request.headers().get(AUTHORIZATION).and_then(|it| token_in(it.to_str().ok()?));
        let may_view = || {
            let user = token.as_ref().and_then(|token| self.users.as_ref()?.bearer_of(token));
            user.is_some_and(|user| Right::View.is_given_to(user.info.role))
        };
        let response = match if gateway.is_some() {
            &self.leader_info.gateway
        } else {
            &self.leader_info.http
        } {
            _ if ["/health", "/master/health"].contains(&path) => text(StatusCode::OK, "ok\n".into()),
            _ if path == "/metrics" && may_view() => text(StatusCode::OK, metrics::render()),
            _ if path == "/metrics" => {
                text(StatusCode::UNAUTHORIZED, "send `Authorization: Bearer TOKEN`\n".into())
            }
            Some(leader) if path.ends_with("/redirect") => redirect(format!("//{leader}")),
            Some(leader) if token.is_some() && gateway.is_some_and(|it| it.is_forwarded_by_standby(path)) => {
                match leader
                    .parse()
                    .ok()
                    .and_then(|leader| self.forward_to_leader(conn, request.clone(), leader))
                {
                    Some(()) => return true,
                    None => unavailable("too many requests are on their way to the leader".into()),
                }
            }
            Some(leader) => {
                redirect(format!("//{leader}{}", request.uri().path_and_query().map_or("", |it| it.as_str())))
            }
            None if is_due => {
                unavailable(format!("this master stands by, and {} leads", self.leader_info.leader()))
            }
            None => return false,
        };
        io.answer(conn, HttpAnswer::Whole(response));
        true
    }

    fn forward_to_leader(&self, conn: ConnId, request: Request<Vec<u8>>, leader: SocketAddr) -> Option<()> {
        let (certificate, mut mailbox) = (self.certificate.clone(), self.mailbox.clone());
        if Arc::strong_count(&certificate) > MAX_FORWARDED {
            return None;
        }
        let ask = move || {
            let trusted = certificate.as_deref().filter(|_| !leader.ip().is_loopback());
            let response = forward(&request, leader, trusted, Instant::now() + FORWARD_TIMEOUT);
            let response =
                response.unwrap_or_else(|error| unavailable(format!("the leader at {leader}: {error}")));
            mailbox.send_blocking(StandbyMail::Forwarded(conn, response));
        };
        kaon_runtime::spawn_pinned("forward".into(), None, ask).ok().map(drop)
    }
}

fn text(status: StatusCode, body: String) -> Response<Vec<u8>> {
    let head = Response::builder().status(status).header(CONTENT_TYPE, "text/plain");
    head.body(body.into()).expect("its header is valid")
}

fn redirect(location: String) -> Response<Vec<u8>> {
    let head = Response::builder().status(StatusCode::TEMPORARY_REDIRECT).header(LOCATION, location);
    head.body(Vec::new()).unwrap_or_else(|_| unavailable("the leader's address is damaged".into()))
}

fn unavailable(why: String) -> Response<Vec<u8>> {
    let mut response = text(StatusCode::SERVICE_UNAVAILABLE, why + "\n");
    response.headers_mut().insert(RETRY_AFTER, 1.into());
    response
}

impl Shard for Standby {
    type Mail = StandbyMail;

    fn on_mail(&mut self, mail: StandbyMail, io: &mut Io) {
        match mail {
            StandbyMail::Connected(link, port) => _ = self.ports.insert(io.adopt(link), port),
            StandbyMail::Forwarded(conn, response) => io.answer(conn, HttpAnswer::Whole(response)),
            StandbyMail::Users(users) => self.users = Some(users),
            StandbyMail::Leader(leader_info) => {
                self.notify_watchers(&leader_info.masters, io);
                self.leader_info = leader_info;
            }
            StandbyMail::Retire(masters) => {
                self.notify_watchers(&masters, io);
                for (&conn, &port) in &self.ports {
                    // A peer that has yet to say hello would take a closed connection for a master that is down.
                    if port != PortKind::Cluster || self.watchers.contains(&conn) {
                        io.close(conn, LinkError::Closed);
                    }
                }
                self.leader_info.masters = Masters { is_leader: false, ..masters };
                self.is_retired = true;
            }
        }
    }

    fn on_message(&mut self, conn: ConnId, message: Message, _: &[u8], io: &mut Io) -> Result<(), LinkError> {
        let Message::Hello(hello) = message else { return Err(LinkError::Closed) };
        let welcome = kaon_runtime::welcome(&hello, "the master")?;
        // Its users are a little old, so only the leader refuses a token.
        let is_known = self.users.as_ref().is_some_and(|users| {
            users.bearer_of(&hello.token).is_some() || users.task_of(&hello.token).is_some()
        });
        let masters = if is_known { self.leader_info.masters.clone() } else { Masters::default() };
        io.send(conn, Welcome { masters: Some(masters), ..welcome });
        if !is_known || self.is_retired {
            return Err(LinkError::Closed);
        }
        io.trust(conn);
        self.watchers.insert(conn);
        Ok(())
    }

    fn on_request(&mut self, conn: ConnId, request: Request<Vec<u8>>, io: &mut Io) {
        self.requests.push_back((conn, request, io.now() + ELECTION_WAIT));
    }

    fn on_closed(&mut self, conn: ConnId, _: &str, _: LinkError, _: &mut Io) {
        self.ports.remove(&conn);
        self.watchers.remove(&conn);
    }

    fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        let mut requests = std::mem::take(&mut self.requests);
        requests.retain(|(conn, request, due)| !self.serve(*conn, request, *due <= io.now(), io));
        self.requests = requests;
        self.requests.front().map(|&(.., due)| due)
    }
}
