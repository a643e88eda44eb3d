//! The gateway as the shard sees it: it routes the port's requests and the cluster's events to the frameworks.

use std::any::Any;
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use http::{Request, Response};
use kaon_master::{ClusterEvent, Gateway, GatewaySettings, LeaseHolder, ShardState, WorkQuery};
use kaon_mesos::monitoring;
use kaon_mesos::scheduler::{FrameworkCredentials, SchedulerCall, SchedulerCallBody};
use kaon_mesos::snapshot::{self, GatewaySnapshot, PageRequest};
use kaon_mesos::transport::{self, MesosHttpError};
use kaon_mesos::tunnel::{self, CALL_BYTES};
use kaon_runtime::{ConnId, HttpAnswer, Io, LinkError};
use kaon_schema::AgentId;
use kaon_schema::message::{Right, Tunnel};
use rustc_hash::FxHashSet;
use serde_json::{Value, json};

use crate::agents;
use crate::auth::{self, MesosCaller};
use crate::background::{BackgroundWork, WorkResult};
use crate::context::SharedState;
use crate::frameworks::Frameworks;

const SCHEDULER_PATHS: [&str; 2] = ["/api/v1/scheduler", "/master/api/v1/scheduler"];
/// Mesos clients expect an idle connection to stay open, so their number is bounded instead.
const MAX_CONNECTIONS: usize = 8192;
/// A larger call is parsed on another thread.
const INLINE_BYTES: usize = 256 << 10;

/// The largest body of any other request.
const PAGE_BODY_BYTES: usize = 1 << 20;
/// A snapshot of more tasks than this is shared by the requests that come while it is in use.
const LARGE_SNAPSHOT_TASKS: usize = 10_000;
/// For how long at most it is shared.
const SNAPSHOT_MAX_AGE: Duration = Duration::from_secs(1);

pub(crate) struct MesosGateway {
    frameworks: Frameworks,
    connections: FxHashSet<ConnId>,
    shared: SharedState,
    background: BackgroundWork,
    /// When the master started, in seconds since 1970.
    started: f64,
    master_info: Value,
    /// The last large snapshot, and until when it may be shared.
    last_snapshot: Option<(Weak<GatewaySnapshot>, Instant)>,
    /// The token of whoever shows none, if that is allowed.
    anonymous: Option<String>,
}

impl MesosGateway {
    pub fn new(settings: &GatewaySettings, epoch: u32, started_us: u64, background: BackgroundWork) -> Self {
        let address = settings.address;
        // Mesos has the address's bytes in the order of the network.
        let ip = if let IpAddr::V4(ip) = address.ip() { u32::from_le_bytes(ip.octets()) } else { 0 };
        let (host, port) = (address.ip().to_string(), address.port());
        let master_info = json!({
            "id": format!("kaon-{epoch}"), "ip": ip, "port": port, "hostname": host, "pid": format!("master@{address}"),
            "version": kaon_mesos::VERSION, "address": {"hostname": host, "ip": host, "port": port},
        });
        Self {
            frameworks: Frameworks::default(),
            connections: FxHashSet::default(),
            shared: SharedState::default(),
            background,
            started: started_us as f64 / 1e6,
            master_info,
            last_snapshot: None,
            anonymous: settings.anonymous.as_ref().map(|anonymous| anonymous.token.clone()),
        }
    }

    fn on_call(
        &mut self,
        conn: ConnId,
        mut caller: MesosCaller,
        call: Result<SchedulerCall, MesosHttpError>,
        shard: &mut ShardState,
        io: &mut Io,
    ) -> Result<(), MesosHttpError> {
        if let Ok(SchedulerCall { body: SchedulerCallBody::Subscribe(subscribe), .. }) = &call {
            caller = caller.or_token(subscribe.credentials.as_ref().and_then(FrameworkCredentials::secret));
        }
        let user = caller
            .user(&shard.users, &self.frameworks, self.anonymous.as_deref())
            .ok_or_else(|| caller.unknown())?;
        auth::check(&user, Right::Run)?;

        let cx = &mut self.shared.context(shard);
        match call? {
            SchedulerCall { body: SchedulerCallBody::Subscribe(_), .. } if caller.stream.is_some() => {
                Err(MesosHttpError::bad("a SUBSCRIBE has no Mesos-Stream-Id header"))
            }
            SchedulerCall { body: SchedulerCallBody::Subscribe(subscribe), .. } => {
                self.frameworks.subscribe(conn, &user, subscribe, &self.master_info, io, cx)
            }
            call => {
                // Mesos answers only this call once it has taken effect.
                let is_done = matches!(call.body, SchedulerCallBody::UpdateFramework(_));
                self.frameworks.on_call(&user, caller.stream.as_deref(), call, io, cx)?;
                io.answer(
                    conn,
                    HttpAnswer::Whole(if is_done { Response::default() } else { transport::accepted() }),
                );
                Ok(())
            }
        }
    }

    fn ask_for_page(
        &mut self,
        conn: ConnId,
        caller: &MesosCaller,
        request: Request<Vec<u8>>,
        shard: &mut ShardState,
        now: Instant,
    ) -> Result<(), MesosHttpError> {
        let (path, mut snapshot) = (request.uri().path(), Arc::default());
        let caller = match caller.bearer(&shard.users, self.anonymous.as_deref()) {
            // Clients ask for the version before they show their credentials.
            _ if path == "/version" => None,
            Some((user, token)) => {
                auth::check(user, Right::View).map(|()| Some((user.info.clone(), token.into())))?
            }
            None => return Err(caller.unknown()),
        };
        if path.starts_with("/v2/") {
            snapshot =
                Arc::new(GatewaySnapshot { master_info: self.master_info.clone(), ..Default::default() });
        } else if caller.is_some() {
            let last = self.last_snapshot.as_ref().filter(|(_, until)| now < *until);
            snapshot = last.and_then(|(last, _)| last.upgrade()).unwrap_or_else(|| self.snapshot(shard, now));
        }
        self.background.render_page(conn, PageRequest { request, caller, snapshot })
    }

    fn snapshot(&mut self, shard: &mut ShardState, now: Instant) -> Arc<GatewaySnapshot> {
        let cx = self.shared.context(shard);
        let agent_table = &cx.shard.agents;
        let agent = |(&id, agent): (&AgentId, &agents::OfferedAgent)| {
            let member = agent_table.get(id)?;
            Some(snapshot::AgentSnapshot {
                id: agent.id.clone(),
                info: agent_table.info(member),
                http: monitoring::address(&member.info.http, &member.endpoint),
                total: agent.total.clone(),
                joined: agent.joined,
            })
        };
        let active = self.frameworks.all.values().map(|framework| framework.activity(&cx));
        let snapshot = Arc::new(GatewaySnapshot {
            master_info: self.master_info.clone(),
            started: self.started,
            agents: cx.agents.all.iter().filter_map(agent).collect(),
            frameworks: active.chain(self.frameworks.completed.iter().cloned()).collect(),
            ended: cx.ended.iter().map(|(&state, &count)| (state, count)).collect(),
        });

        let is_large =
            snapshot.frameworks.iter().map(|it| it.tasks.len()).sum::<usize>() > LARGE_SNAPSHOT_TASKS;
        self.last_snapshot = is_large.then(|| (Arc::downgrade(&snapshot), now + SNAPSHOT_MAX_AGE));
        snapshot
    }
}

impl LeaseHolder for MesosGateway {
    fn on_event(&mut self, event: ClusterEvent<'_>, shard: &mut ShardState) {
        let cx = &mut self.shared.context(shard);
        match event {
            ClusterEvent::AgentDisconnected(agent) => {
                let Some(id) = cx.agents.remove(agent) else { return };
                for framework in self.frameworks.all.values_mut() {
                    framework.on_agent_lost((agent, &id), cx);
                }
            }
            ClusterEvent::DrainStateChanged(agent) => {
                let is_draining = cx.shard.agents.is_draining(agent);
                cx.agents.all.entry(agent).and_modify(|agent| agent.is_draining = is_draining);
                for framework in self.frameworks.all.values_mut() {
                    framework.rescind(agent, |_| is_draining, cx);
                }
            }
            ClusterEvent::UsersChanged => self.frameworks.on_users(cx),
            ClusterEvent::ContentionChanged => self.frameworks.on_contention_changed(cx),
            _ => {}
        }
    }

    /// The deadlines depend on how much of each stream is unsent, so `flush` returns them.
    fn end_turn(&mut self, shard: &mut ShardState) -> Option<Instant> {
        self.frameworks.step(&mut self.shared.context(shard));
        None
    }
}

impl Gateway for MesosGateway {
    fn max_body_bytes(&self, head: &Request<Vec<u8>>, shard: &ShardState) -> Option<usize> {
        let user = MesosCaller::of(head).user(&shard.users, &self.frameworks, self.anonymous.as_deref())?;
        let is_call = SCHEDULER_PATHS.contains(&head.uri().path()) && Right::Run.is_given_to(user.info.role);
        Some(if is_call { CALL_BYTES } else { PAGE_BODY_BYTES })
    }

    fn on_request(&mut self, conn: ConnId, request: Request<Vec<u8>>, shard: &mut ShardState, io: &mut Io) {
        let caller = MesosCaller::of(&request);
        if self.connections.insert(conn) && self.connections.len() > MAX_CONNECTIONS {
            tracing::warn!("dropped a connection to the Mesos port: {MAX_CONNECTIONS} are open");
            return io.close(conn, LinkError::Closed);
        }
        let handled = match request.uri().path() {
            "/health" | "/master/health" => return io.answer(conn, HttpAnswer::Whole(Response::default())),
            path if !SCHEDULER_PATHS.contains(&path) => {
                self.ask_for_page(conn, &caller, request, shard, io.now())
            }
            _ => transport::check_head(&request).and_then(|encodings| match request.into_body() {
                body if body.len() > INLINE_BYTES => {
                    self.background.parse_call(conn, caller, body, encodings)
                }
                body => self.on_call(conn, caller, SchedulerCall::parse(&body, encodings), shard, io),
            }),
        };
        if let Err(refusal) = handled {
            io.answer(conn, HttpAnswer::Whole(refusal.into_response()));
        }
    }

    fn on_work_done(&mut self, conn: ConnId, result: Box<dyn Any>, shard: &mut ShardState, io: &mut Io) {
        let handled = match *result.downcast().expect("the gateway sends itself only `WorkResult`s") {
            WorkResult::Page(_) if !self.connections.contains(&conn) => return,
            WorkResult::Page(response) => self.background.streams.answer(conn, response, io),
            WorkResult::Chunk(bytes) => return self.background.streams.on_chunk(conn, bytes, io),
            // The connection may have closed meanwhile, and nothing would then end the subscription.
            WorkResult::Call(_, call)
                if matches!(*call, Ok(SchedulerCall { body: SchedulerCallBody::Subscribe(_), .. })) =>
            {
                Err(MesosHttpError::bad(format!("a SUBSCRIBE has at most {INLINE_BYTES} bytes")))
            }
            WorkResult::Call(caller, call) => self.on_call(conn, caller, *call, shard, io),
        };
        if let Err(refusal) = handled {
            io.answer(conn, HttpAnswer::Whole(refusal.into_response()));
        }
    }

    fn on_closed(&mut self, conn: ConnId, shard: &mut ShardState) -> bool {
        let was_its_own = self.connections.remove(&conn);
        if was_its_own {
            self.background.streams.on_closed(conn);
            self.frameworks.on_closed(conn, &mut self.shared.context(shard));
        }
        was_its_own
    }

    fn on_tunnel(&mut self, agent: AgentId, tunnel: Tunnel, shard: &mut ShardState) -> Result<(), LinkError> {
        let cx = &mut self.shared.context(shard);
        let Some(joined) = cx.shard.agents.get(agent) else { return Ok(()) };
        let known = cx.agents.find_or_add(joined, cx.shard.agents.is_draining(agent), cx.time);
        for note in known.unpacker.take(tunnel).map_err(LinkError::Dropped)? {
            self.frameworks.on_note(agent, note, cx);
        }
        Ok(())
    }

    fn list_or_cancel(&mut self, query: &mut WorkQuery, shard: &mut ShardState) {
        crate::work::add(&mut self.frameworks, query, &mut self.shared.context(shard));
    }

    fn flush(&mut self, shard: &mut ShardState, io: &mut Io) -> Option<Instant> {
        let due = self.frameworks.flush(shard.now, io);
        for (agent, mut orders) in self.shared.agents.take_orders(shard.now) {
            let Some(&conn) = shard.agent_conns.get(&agent) else { continue };
            while !orders.is_empty() {
                for tunnel in tunnel::pack(&mut orders) {
                    io.send(conn, tunnel);
                }
            }
        }
        [due, self.shared.agents.owed_by].into_iter().flatten().min()
    }
}
