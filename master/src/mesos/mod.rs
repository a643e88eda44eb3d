//! The gateway: Mesos's scheduler API, on the first shard. A framework is the holder of two bulk claims, and its
//! [`offers`] are what their leases have idle. Nothing of it is stored: the agents hold its tasks and their updates, and
//! a new master learns all from them.

mod agents;
mod door;
mod framework;
mod frameworks;
mod offers;
mod porters;
mod reconcile;
mod stream;
mod tasks;
mod teardown;

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ops::Bound;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::{Request, Response};
use kaon_mesos::notes::{self, CALL_BYTES};
use kaon_mesos::scheduler::{Body, Call, Credentials};
use kaon_mesos::snapshot::{self, Pages, Snapshot, Visit};
use kaon_mesos::transport::{self, Refusal};
use kaon_mesos::{State, monitoring};
use kaon_runtime::{Answer, ConnId, Io, LinkError, Sender};
use kaon_schema::AgentId;
use kaon_schema::message::Tunnel;
use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};

use self::agents::Agents;
use self::door::Caller;
use self::frameworks::Frameworks;
pub(crate) use self::porters::Done;
use self::porters::{Chore, Porters};
use crate::cluster::agent_table::AgentTable;
use crate::holders::dispatchers::{Effect, Jobs};
use crate::users::{Anonymous, Right, Users};
use crate::{Mail, Settings, allocator};

const SCHEDULER_PATHS: [&str; 2] = ["/api/v1/scheduler", "/master/api/v1/scheduler"];
/// Clients need an idle connection kept for ever.
const MOST_CONNECTIONS: usize = 8192;
/// A larger call is read off the shard.
const INLINE_BYTES: usize = 256 << 10;
/// How many of a framework's tasks one turn sends again, reconciles or tears down.
const TASKS_PER_TURN: usize = 512;
/// The largest body of any other request.
const PAGE_BODY_BYTES: usize = 1 << 20;
/// A snapshot of more tasks than this also serves the requests that come while it is in use, for that long.
const SHARED_SNAPSHOT: (usize, Duration) = (10_000, Duration::from_secs(1));

/// What a master's gateway is told at its start.
#[derive(Clone)]
pub struct MesosSettings {
    /// Of its port.
    pub address: SocketAddr,
    /// For all routes there but the scheduler API.
    pub pages: Pages,
    /// Who those are that show no token, if they are let in.
    pub anonymous: Option<Anonymous>,
}

/// What the gateway sees of its shard.
pub(crate) struct Surroundings<'a> {
    pub users: &'a Users,
    pub agent_table: &'a AgentTable,
    pub jobs: &'a mut Jobs,
    pub links: &'a FxHashMap<AgentId, ConnId>,
    /// Whether agents from before a restart may yet come back.
    pub is_recovering: bool,
}

/// What frameworks share during a turn.
struct Scene<'a> {
    agents: &'a mut Agents,
    mail: &'a mut Vec<allocator::Mail>,
    ended: &'a mut BTreeMap<State, u64>,
    users: &'a Users,
    jobs: &'a mut Jobs,
    links: &'a FxHashMap<AgentId, ConnId>,
    is_recovering: bool,
    now: Instant,
    /// The same in seconds since 1970.
    time: f64,
}

impl Scene<'_> {
    fn backlog(&self, agent: AgentId, io: &Io) -> usize {
        let unsent = self.links.get(&agent).map_or(0, |&conn| io.backlog(conn));
        unsent + self.agents.all.get(&agent).map_or(0, |it| it.order_bytes)
    }
}

struct Shared {
    agents: Agents,
    mail: Vec<allocator::Mail>,
    ended: BTreeMap<State, u64>,
    /// An instant, and the same in seconds since 1970.
    clock: (Instant, f64),
}

impl Shared {
    fn scene<'a>(&'a mut self, shard: Surroundings<'a>, now: Instant) -> Scene<'a> {
        let (Self { agents, mail, ended, clock }, Surroundings { users, jobs, links, is_recovering, .. }) =
            (self, shard);
        let time = clock.1 + now.saturating_duration_since(clock.0).as_secs_f64();
        Scene { agents, mail, ended, users, jobs, links, is_recovering, now, time }
    }
}

pub(crate) struct Gateway {
    frameworks: Frameworks,
    connections: FxHashSet<ConnId>,
    shared: Shared,
    porters: Porters,
    master_info: Value,
    /// A large one, and until when it may be used again.
    last_snapshot: Option<(Weak<Snapshot>, Instant)>,
    /// The token of whoever shows none, if that is allowed.
    anonymous: Option<String>,
}

impl Gateway {
    pub fn start(settings: &Settings, config: &MesosSettings, shard: &Sender<Mail>) -> io::Result<Self> {
        let MesosSettings { address, pages, .. } = config;
        // Mesos has the address's bytes in the order of the network.
        let ip = if let IpAddr::V4(ip) = address.ip() { u32::from_le_bytes(ip.octets()) } else { 0 };
        let (host, port) = (address.ip().to_string(), address.port());
        let master_info = json!({
            "id": format!("kaon-{}", settings.epoch), "ip": ip, "port": port, "hostname": host, "pid": format!("master@{address}"),
            "version": kaon_mesos::VERSION, "address": {"hostname": host, "ip": host, "port": port},
        });
        let clock = (settings.clock.0, settings.clock.1 as f64 / 1e6);
        Ok(Self {
            frameworks: Frameworks::default(),
            connections: FxHashSet::default(),
            shared: Shared { agents: Agents::default(), mail: Vec::new(), ended: BTreeMap::new(), clock },
            porters: Porters::start(pages, shard)?,
            master_info,
            last_snapshot: None,
            anonymous: config.anonymous.as_ref().map(|it| it.token.clone()),
        })
    }

    /// How large a request's body may be, if its sender is known.
    pub fn admit(&self, head: &Request<Vec<u8>>, users: &Users) -> Option<usize> {
        let user = Caller::of(head).user(users, &self.frameworks, self.anonymous.as_deref())?;
        let is_call = SCHEDULER_PATHS.contains(&head.uri().path()) && Right::Work.is_given_to(user.info.role);
        Some(if is_call { CALL_BYTES } else { PAGE_BODY_BYTES })
    }

    pub fn on_request(
        &mut self,
        conn: ConnId,
        request: Request<Vec<u8>>,
        shard: Surroundings<'_>,
        io: &mut Io,
    ) {
        let caller = Caller::of(&request);
        if self.connections.insert(conn) && self.connections.len() > MOST_CONNECTIONS {
            tracing::warn!("dropped a connection to the Mesos port: {MOST_CONNECTIONS} are open");
            return io.close(conn, LinkError::Closed);
        }
        let handled = match request.uri().path() {
            "/health" | "/master/health" => {
                io.answer(conn, Answer::Whole(Response::default()));
                Ok(())
            }
            path if !SCHEDULER_PATHS.contains(&path) => {
                self.ask_for_page(conn, &caller, request, shard, io.now())
            }
            _ => transport::check_head(&request).and_then(|()| match request.into_body() {
                body if body.len() > INLINE_BYTES => self.porters.give(conn, Chore::Read(caller, body)),
                body => self.on_call(conn, caller, Call::parse(&body), shard, io),
            }),
        };
        handled.unwrap_or_else(|refusal| io.answer(conn, Answer::Whole(refusal.into_response())));
    }

    pub fn on_done(&mut self, conn: ConnId, done: Done, shard: Surroundings<'_>, io: &mut Io) {
        let response = match done {
            Done::Page(response) => Some(response),
            // Nobody would hear of the end of a stream that has ended already.
            Done::Read(_, call) if matches!(*call, Ok(Call { body: Body::Subscribe(_), .. })) => {
                Some(Refusal::bad(format!("a SUBSCRIBE has at most {INLINE_BYTES} bytes")).into_response())
            }
            Done::Read(caller, call) => {
                self.on_call(conn, caller, *call, shard, io).err().map(Refusal::into_response)
            }
        };
        response.into_iter().for_each(|response| io.answer(conn, Answer::Whole(response)));
    }

    /// Returns whether the connection had brought it a request.
    pub fn on_closed(&mut self, conn: ConnId, shard: Surroundings<'_>, io: &mut Io) -> bool {
        let (now, was_its_own) = (io.now(), self.connections.remove(&conn));
        if was_its_own {
            self.frameworks.on_closed(conn, io, &mut self.shared.scene(shard, now));
        }
        was_its_own
    }

    pub fn on_tunnel(
        &mut self,
        agent: AgentId,
        tunnel: Tunnel,
        shard: Surroundings<'_>,
        now: Instant,
    ) -> Result<(), LinkError> {
        let (Some(member), is_draining) =
            (shard.agent_table.get(agent), shard.agent_table.is_draining(agent))
        else {
            return Ok(());
        };
        let scene = &mut self.shared.scene(shard, now);
        let notes = scene
            .agents
            .meet(member, is_draining, scene.time)
            .unpacker
            .take(tunnel)
            .map_err(LinkError::Dropped)?;
        notes.into_iter().for_each(|note| self.frameworks.on_note(agent, note, scene));
        Ok(())
    }

    pub fn on_agent_lost(&mut self, agent: AgentId, shard: Surroundings<'_>, now: Instant) {
        let scene = &mut self.shared.scene(shard, now);
        let Some(id) = scene.agents.remove(agent) else { return };
        self.frameworks.all.values_mut().for_each(|framework| framework.on_agent_lost((agent, &id), scene));
    }

    pub fn on_duty(&mut self, agent: AgentId, shard: Surroundings<'_>, now: Instant) {
        let is_draining = shard.agent_table.is_draining(agent);
        let scene = &mut self.shared.scene(shard, now);
        scene.agents.all.entry(agent).and_modify(|agent| agent.is_draining = is_draining);
        self.frameworks.all.values_mut().for_each(|it| it.rescind(agent, |_| is_draining, scene));
    }

    pub fn on_users(&mut self, shard: Surroundings<'_>, io: &mut Io) {
        let now = io.now();
        self.frameworks.on_users(io, &mut self.shared.scene(shard, now));
    }

    pub fn on_waiting(&mut self, waiting: allocator::Waiting, now: Instant) {
        self.frameworks.on_waiting(waiting, now);
    }

    /// Says when it next needs a turn.
    pub fn end_turn(&mut self, shard: Surroundings<'_>, io: &mut Io) -> Option<Instant> {
        let now = io.now();
        let scene = &mut self.shared.scene(shard, now);
        let due = self.frameworks.step(io, scene);
        for (agent, mut orders) in scene.agents.take_orders(now) {
            let Some(&conn) = scene.links.get(&agent) else { continue };
            while !orders.is_empty() {
                notes::pack(&mut orders).into_iter().for_each(|tunnel| io.send(conn, tunnel));
            }
        }
        scene.jobs.effects.extend(scene.mail.drain(..).map(Effect::Allocator));
        due.into_iter().chain(scene.agents.owed_by).min()
    }

    fn on_call(
        &mut self,
        conn: ConnId,
        mut caller: Caller,
        call: Result<Call, Refusal>,
        shard: Surroundings<'_>,
        io: &mut Io,
    ) -> Result<(), Refusal> {
        if let Ok(Call { body: Body::Subscribe(subscribe), .. }) = &call {
            caller = caller.or_token(subscribe.credentials.as_ref().and_then(Credentials::secret));
        }
        let user = caller
            .user(shard.users, &self.frameworks, self.anonymous.as_deref())
            .ok_or_else(|| caller.unknown())?;
        door::check(&user, Right::Work)?;
        let now = io.now();
        let scene = &mut self.shared.scene(shard, now);
        match call? {
            Call { body: Body::Subscribe(_), .. } if caller.stream.is_some() => {
                Err(Refusal::bad("a SUBSCRIBE has no Mesos-Stream-Id header"))
            }
            Call { body: Body::Subscribe(subscribe), .. } => {
                self.frameworks.subscribe(conn, &user, subscribe, &self.master_info, io, scene)
            }
            call => {
                self.frameworks.on_call(&user, caller.stream.as_deref(), call, io, scene)?;
                io.answer(conn, Answer::Whole(transport::accepted()));
                Ok(())
            }
        }
    }

    fn ask_for_page(
        &mut self,
        conn: ConnId,
        caller: &Caller,
        request: Request<Vec<u8>>,
        shard: Surroundings<'_>,
        now: Instant,
    ) -> Result<(), Refusal> {
        let (path, mut snapshot) = (request.uri().path(), Arc::default());
        let caller = match caller.bearer(shard.users, self.anonymous.as_deref()) {
            // Clients ask for it before they show their credentials.
            _ if path == "/version" => None,
            Some((user, token)) => {
                door::check(user, Right::Look).map(|()| Some((user.info.clone(), token.into())))?
            }
            None => return Err(caller.unknown()),
        };
        if caller.is_some() && !path.starts_with("/v2/") {
            let last = self.last_snapshot.as_ref().filter(|(_, until)| now < *until);
            snapshot = last.and_then(|(last, _)| last.upgrade()).unwrap_or_else(|| self.snapshot(shard, now));
        }
        self.porters.give(conn, Chore::Page(Box::new(Visit { request, caller, snapshot })))
    }

    fn snapshot(&mut self, shard: Surroundings<'_>, now: Instant) -> Arc<Snapshot> {
        let (agent_table, started) = (shard.agent_table, self.shared.clock.1);
        let scene = self.shared.scene(shard, now);
        let agent = |(&id, agent): (&AgentId, &agents::Agent)| {
            let member = agent_table.get(id)?;
            Some(snapshot::Agent {
                id: agent.id.clone(),
                info: agent_table.info(member),
                http: monitoring::address(&member.info.http, &member.endpoint),
                total: agent.total.clone(),
                joined: agent.joined,
            })
        };
        let active = self.frameworks.all.values().map(|framework| framework.activity(&scene));
        let snapshot = Arc::new(Snapshot {
            master_info: self.master_info.clone(),
            started,
            agents: scene.agents.all.iter().filter_map(agent).collect(),
            frameworks: active.chain(self.frameworks.completed.iter().cloned()).collect(),
            ended: scene.ended.iter().map(|(&state, &count)| (state, count)).collect(),
        });
        let (tasks, time) = SHARED_SNAPSHOT;
        let is_large = snapshot.frameworks.iter().map(|it| it.tasks.len()).sum::<usize>() > tasks;
        self.last_snapshot = is_large.then(|| (Arc::downgrade(&snapshot), now + time));
        snapshot
    }
}

/// Visits one turn's entries, and says where the next turn goes on, if any may be left.
fn visit_slice<K: Clone + Ord, V>(
    all: &BTreeMap<K, V>,
    from: Bound<K>,
    mut visit: impl FnMut(&K, &V),
) -> Option<Bound<K>> {
    let mut entries = all.range((from, Bound::Unbounded)).inspect(|(key, value)| visit(key, value));
    entries.nth(TASKS_PER_TURN - 1).map(|(last, _)| Bound::Excluded(last.clone()))
}
