//! A master shard: it knows who is on each connection, and passes what they say to the state machines.

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::Request;
use kaon_dispatch::Dispatcher;
use kaon_runtime::http::HttpRoutes;
use kaon_runtime::{ConnId, DEFAULT_SILENCE_LIMIT, Io, LinkError, Purpose, Sender, Shard};
use kaon_schema::message::{
    Agents, Denial, Denied, Heartbeat, Hello, Join, Joined, Readers, Retire, Role, Welcome,
};
use kaon_schema::{AgentId, LeaseId, Message, limits};
use rustc_hash::FxHashMap;

use crate::Settings;
use crate::allocator;
use crate::blobs::service::{Errand, Work};
use crate::cluster::agent_table::{AgentTable, Duty, Member};
use crate::cluster::membership::Membership;
use crate::control_plane::ControlPlane;
use crate::ha::Term;
use crate::holders::direct::Direct;
use crate::holders::dispatchers::{Effect, Jobs};
use crate::ids::Counter;
use crate::mesos::{self, Gateway};
use crate::store::Order;
use crate::users::{OUTDATED, User, Users, least_right};

const AGENTS_PER_FRAME: usize = 1000;
/// A leader that has been replaced finds out within this time, even if it waits for etcd meanwhile.
const HUSH_TIME: Duration = Duration::from_secs(5);

// TEMPORARY
pub(crate) use crate::mailbox::{MasterMail as Mail, ShardEvent as Letter};

/// A connection that has shown a token.
struct Peer {
    user: Arc<User>,
    /// Present once it has joined or attached. Until then it is a client.
    agent: Option<AgentId>,
}

/// The first shard's ways to the threads that keep things on disk.
pub(crate) struct Staff {
    pub store_worker: Sender<Order>,
    pub blob_service: Sender<Errand>,
}

/// The logic of one shard.
pub struct MasterShard {
    index: u32,
    epoch: u32,
    /// Present for a master that was elected.
    term: Option<Arc<Term>>,
    /// Until then, frameworks are told nothing.
    hushed_until: Option<Instant>,
    users: Arc<Users>,
    site: HttpRoutes,
    /// A connection that isn't here has shown no token yet.
    peers: FxHashMap<ConnId, Peer>,
    agents: FxHashMap<AgentId, ConnId>,
    agent_timeout: Duration,
    /// Clients that wanted to wait for news while descriptors are short. They are answered now, and sent away.
    crowded_out: Vec<ConnId>,
    membership: Membership,
    agent_table: AgentTable,
    jobs: Jobs,
    direct: Direct,
    /// The first shard has them, and the next if the master serves frameworks.
    control_plane: Option<(ControlPlane, Staff)>,
    pub(crate) gateway: Option<Gateway>,
    allocator: Sender<allocator::Mail>,
}

impl MasterShard {
    pub(crate) fn new(
        (index, shards): (u32, u32),
        settings: &Settings,
        users: Arc<Users>,
        last_job: u64,
        allocator: Sender<allocator::Mail>,
        control_plane: Option<(ControlPlane, Staff)>,
    ) -> Self {
        // Agents, clients and the store may still have the ids of an earlier start.
        let of_this_start = || Counter::new(index, shards).above(LeaseId::first_of(settings.epoch).0);
        Self {
            index,
            epoch: settings.epoch,
            term: None,
            hushed_until: None,
            users,
            site: HttpRoutes::default(),
            peers: FxHashMap::default(),
            agents: FxHashMap::default(),
            agent_timeout: settings.agent_timeout,
            crowded_out: Vec::new(),
            membership: Membership::new(of_this_start(), settings.agent_timeout),
            agent_table: AgentTable::default(),
            jobs: Jobs::new(index, Counter::new(index, shards).above(last_job), of_this_start()),
            direct: Direct::new(index, settings.heartbeat()),
            control_plane,
            gateway: None,
            allocator,
        }
    }

    fn with_gateway<T>(
        &mut self,
        event: impl FnOnce(&mut Gateway, mesos::Surroundings<'_>) -> T,
    ) -> Option<T> {
        let gateway = self.gateway.as_mut()?;
        let is_recovering = self
            .control_plane
            .iter()
            .any(|(control_plane, _)| control_plane.awaited_agents().next().is_some());
        let (users, agent_table, jobs, links) =
            (&*self.users, &self.agent_table, &mut self.jobs, &self.agents);
        Some(event(gateway, mesos::Surroundings { users, agent_table, jobs, links, is_recovering }))
    }

    fn on_hello(&mut self, conn: ConnId, hello: &Hello, io: &mut Io) -> Result<(), LinkError> {
        let welcome = kaon_runtime::welcome(hello, "the master")?;
        let user = self.users.bearer_of(&hello.token);
        let user = user.ok_or(LinkError::Unauthorized("the token is not this cluster's, or was revoked"))?;
        if user.info.role != Role::Agent && !io.has_room_for(conn, Purpose::Client) {
            return Err(LinkError::Busy);
        }
        self.peers.insert(conn, Peer { user: user.clone(), agent: None });
        io.trust(conn);
        io.send(conn, Welcome { masters: self.term.as_ref().map(|term| term.masters.clone()), ..welcome });
        Ok(())
    }

    fn on_join(&mut self, conn: ConnId, join: Join, io: &mut Io) -> Result<(), LinkError> {
        let admission = self.membership.admit(join, io.now()).map_err(dropped)?;
        if let Some(earlier) = admission.replaces {
            self.drop_agent(earlier, "it has joined again", io);
        }
        let member = admission.member;
        tracing::info!(
            agent = member.info.name,
            "agent {} joined with {}",
            member.info.name,
            member.info.resources
        );
        self.link_agent(conn, member.id);
        self.allocator.push(allocator::Mail::AgentJoined(member));
        Ok(())
    }

    /// An agent is told that it has joined only once every shard can know it.
    fn on_agent_joined(&mut self, member: Arc<Member>, io: &mut Io) {
        let heartbeat_us = self.membership.heartbeat.as_micros() as u64;
        let joined = Joined {
            agent: member.id,
            epoch: self.epoch,
            shard: self.index,
            heartbeat_us,
            readers: self.users.readers(),
        };
        self.send_to_agent(member.id, joined.into(), io);
        // The standbys may have changed since its welcome.
        self.term.iter().for_each(|term| self.send_to_agent(member.id, term.masters.clone().into(), io));
        self.control_plane.iter_mut().for_each(|(control_plane, _)| control_plane.on_agent_joined(&member));
        self.agent_table.add(member);
        self.on_supply_changed();
    }

    /// It comes behind every order that gave the agent more, so one that retires has seen them all by the echo.
    fn on_duty(&mut self, agent: AgentId, duty: Duty, io: &mut Io) {
        if duty == Duty::Retiring && self.membership.has(agent) {
            self.send_to_agent(agent, Retire::default().into(), io);
        }
        self.agent_table.set_duty(agent, duty);
        self.with_gateway(|gateway, shard| gateway.on_duty(agent, shard, io.now()));
        self.control_plane.iter_mut().for_each(|(control_plane, _)| control_plane.on_duty_changed(agent));
        self.on_supply_changed();
    }

    /// A connection lasts only as long as its token and its role do.
    fn on_users(&mut self, users: Arc<Users>, io: &mut Io) {
        let readers = users.readers();
        let are_new = std::mem::replace(&mut self.users, users).readers() != readers;
        for (&conn, Peer { user, agent }) in &mut self.peers {
            match self.users.still(user) {
                Some(new) => *user = new.clone(),
                None => io.close(conn, LinkError::Unauthorized(OUTDATED)),
            }
            if are_new && agent.is_some_and(|agent| has_joined(agent, &self.membership, &self.agent_table)) {
                io.send(conn, Readers { readers: readers.clone() });
            }
        }
        self.site.set_readers(readers);
        if let Some((control_plane, _)) = &mut self.control_plane {
            control_plane.errands.push(Errand(Work::Users(self.users.clone())));
        }
        self.with_gateway(|gateway, shard| gateway.on_users(shard, io));
    }

    fn on_term(&mut self, term: Arc<Term>, io: &mut Io) {
        if self.term.as_ref().is_none_or(|old| old.masters != term.masters) {
            let agents = self
                .agents
                .iter()
                .filter(|&(&agent, _)| has_joined(agent, &self.membership, &self.agent_table));
            agents.for_each(|(_, &conn)| io.send(conn, term.masters.clone()));
        }
        self.control_plane
            .iter_mut()
            .for_each(|(control_plane, _)| control_plane.shortage.clone_from(&term.shortage));
        self.term = Some(term);
    }

    fn on_supply_changed(&mut self) {
        self.direct.on_supply_changed();
        self.jobs.on_supply_changed();
    }

    fn forget_client(&mut self, conn: ConnId) {
        self.jobs.on_client_left(conn);
        self.direct.on_client_left(conn);
        self.control_plane.iter_mut().for_each(|(control_plane, _)| control_plane.on_closed(conn));
    }

    fn link_agent(&mut self, conn: ConnId, agent: AgentId) {
        self.forget_client(conn);
        self.peers.entry(conn).and_modify(|peer| peer.agent = Some(agent));
        self.agents.insert(agent, conn);
    }

    /// Cuts an agent off, and has the allocator tell every shard. Its tasks run elsewhere from then on.
    fn drop_agent(&mut self, agent: AgentId, why: impl ToString, io: &mut Io) {
        let why = why.to_string();
        self.unlink_agent(agent, why.clone(), io);
        self.allocator.push(allocator::Mail::AgentLost(agent, why));
    }

    fn unlink_agent(&mut self, agent: AgentId, why: String, io: &mut Io) {
        // The agent may have gone over to a new leader, and its tasks are then not lost at all.
        if self.term.as_ref().is_some_and(|term| term.sure_until <= io.now()) {
            self.hushed_until = Some(io.now() + HUSH_TIME);
        }
        self.membership.remove(agent);
        self.jobs.on_agent_lost(agent, io.now());
        self.with_gateway(|gateway, shard| gateway.on_agent_lost(agent, shard, io.now()));
        if let Some(conn) = self.agents.remove(&agent) {
            io.close(conn, LinkError::Dropped(why));
        }
    }

    fn on_agent_message(
        &mut self,
        conn: ConnId,
        agent: AgentId,
        message: Message,
        io: &mut Io,
    ) -> Result<(), LinkError> {
        self.membership.on_heard(agent);
        let (jobs, now) = (&mut self.jobs, io.now());
        if let Some((control_plane, _)) =
            self.control_plane.as_mut().filter(|(control_plane, _)| control_plane.concerns(&message))
        {
            control_plane.on_agent_message(conn, agent, message, jobs, &self.agent_table, now);
            return Ok(());
        }
        match message {
            Message::Heartbeat(_) => io.send(conn, Heartbeat {}),
            Message::Freed(freed) => self.allocator.push(allocator::Mail::Freed(agent, freed)),
            Message::Vacant(vacant) => self.allocator.push(allocator::Mail::Vacant(agent, vacant)),
            // All that came ahead of it has been taken.
            Message::Retire(retire) if retire.is_last => io.send(conn, retire),
            Message::Retire(Retire { is_stopping, .. }) => {
                self.allocator.push(allocator::Mail::AgentRetires { agent, is_stopping })
            }
            Message::Slack(slack) => self.allocator.push(allocator::Mail::Slack(agent, slack)),
            Message::Installed(installed) => {
                self.allocator.push(allocator::Mail::Installed(agent, installed))
            }
            Message::Output(output) => jobs.on_output(agent, output),
            Message::StreamCredit(credit) => jobs.on_stream_credit(agent, credit),
            // Without a gateway, frameworks' tasks run on for a master that has one.
            Message::Tunnel(tunnel) => {
                _ = self.with_gateway(|it, shard| it.on_tunnel(agent, tunnel, shard, now)).transpose()?
            }
            Message::Leased(leased) => {
                jobs.with_claim_on(agent, leased.claim, |it| it.on_leased(agent, &leased))
            }
            Message::Reports(reports) => {
                jobs.with_claim(reports.claim, |it, out| it.on_reports(agent, reports, now, out));
            }
            Message::LeaseEnd(end) => {
                _ = jobs.with_claim(end.claim, |it, _| it.on_lease_end(agent, end.lease, now))
            }
            Message::Returned(returned) => {
                jobs.with_claim(returned.claim, |it, _| it.on_returned(agent, &returned, now));
            }
            other => return Err(LinkError::Unexpected(other.name())),
        }
        Ok(())
    }

    fn on_client_message(
        &mut self,
        conn: ConnId,
        user: &Arc<User>,
        mut message: Message,
        io: &mut Io,
    ) -> Result<(), LinkError> {
        let (right, role) =
            (least_right(&message).ok_or(LinkError::Unexpected(message.name()))?, user.info.role);
        let is_request = ControlPlane::takes(
            self.control_plane.as_ref().map(|(control_plane, _)| control_plane),
            conn,
            &message,
        );
        match right.is_given_to(role) {
            true => {}
            false if is_request && role != Role::Agent => {
                io.send(conn, Denied::new(Denial::Forbidden, right.refusal(role)));
                return Ok(());
            }
            false => return Err(LinkError::Unauthorized(right.refusal(role))),
        }
        let (jobs, direct, now) = (&mut self.jobs, &mut self.direct, io.now());
        direct.on_heard(conn);
        match &mut message {
            Message::AskJob(ask) if ask.patience_us > 0 && !io.has_room_for(conn, Purpose::Waiting) => {
                ask.patience_us = 0;
                self.crowded_out.push(conn);
            }
            Message::OpenClaim(_) => io.limit_silence(conn, self.agent_timeout),
            // Its job ends for good with the connection.
            Message::Submit(_) if !is_request => {
                io.limit_silence(conn, self.agent_timeout.max(DEFAULT_SILENCE_LIMIT))
            }
            _ => {}
        }
        if is_request {
            let (control_plane, _) = self
                .control_plane
                .as_mut()
                .ok_or_else(|| dropped("detached jobs, services and images are on shard 0; dial that one"))?;
            let is_allowed = control_plane.on_request(conn, user, message, jobs, &self.agent_table, now);
            return if is_allowed {
                Ok(())
            } else {
                Err(dropped("a request was sent before the last was answered"))
            };
        }
        match message {
            Message::Heartbeat(_) => {}
            Message::Join(join) => self.on_join(conn, join, io)?,
            Message::Attach(attach) => {
                let is_known =
                    self.agent_table.get(attach.agent).is_some_and(|it| it.identity == attach.identity);
                if !is_known || self.agents.contains_key(&attach.agent) {
                    return Err(dropped("that agent is not in the cluster, or is attached already"));
                }
                self.link_agent(conn, attach.agent);
            }
            Message::OpenClaim(open) => direct
                .open(conn, user, (jobs.new_claim_id(), jobs.new_job_id()), open, now)
                .map_err(dropped)?,
            Message::Demand(demand) => direct.on_demand(conn, demand),
            Message::Release(release) => direct.on_release(conn, release.claim, release.lease, release.keep),
            Message::CloseClaim(close) => direct.close(conn, close.claim),
            Message::Submit(submit) => {
                jobs.submit(conn, user, submit, &self.agent_table, now).map_err(dropped)?
            }
            Message::Inputs(inputs) => {
                jobs.with_job(conn, inputs.job, |it, _| it.on_inputs(inputs, now))
                    .transpose()
                    .map_err(dropped)?;
            }
            Message::StreamData(data) => {
                jobs.with_job(conn, data.job, |it, out| it.on_stream_data(data, out))
                    .transpose()
                    .map_err(dropped)?;
            }
            Message::Credit(credit) => _ = jobs.with_job(conn, credit.job, |it, _| it.on_credit(&credit)),
            Message::Cancel(cancel) => _ = jobs.with_job(conn, cancel.job, Dispatcher::cancel),
            // A list of many agents takes megabytes, and one read may bring thousands of requests.
            Message::ListAgents(_) if io.backlog(conn) > limits::FRAME_BYTES => {
                return Err(dropped("it asks for the agents, and doesn't read the answers"));
            }
            Message::ListAgents(_) => {
                let awaited =
                    self.control_plane.iter().flat_map(|(control_plane, _)| control_plane.awaited_agents());
                for agents in self.agent_table.list(awaited).chunks(AGENTS_PER_FRAME) {
                    io.send(conn, Agents { agents: agents.to_vec(), last: false });
                }
                io.send(conn, Agents { agents: Vec::new(), last: true });
            }
            other => return Err(LinkError::Unexpected(other.name())),
        }
        Ok(())
    }

    fn send_to_agent(&self, agent: AgentId, message: Message, io: &mut Io) {
        if let Some(&conn) = self.agents.get(&agent) {
            io.send(conn, message);
        }
    }
}

impl Shard for MasterShard {
    type Mail = Mail;

    fn on_mail(&mut self, mail: Mail, io: &mut Io) {
        match mail.0 {
            Letter::Connected(link) => _ = io.adopt(link),
            Letter::HttpRoutes(site) => {
                site.set_readers(self.users.readers());
                self.site = site;
            }
            Letter::Http(connection) => connection.serve(self.site.clone()),
            Letter::Users(users) => self.on_users(users, io),
            Letter::Term(term) => self.on_term(term, io),
            Letter::Answer(conn, answer) => {
                _ = self
                    .control_plane
                    .as_mut()
                    .map(|(control_plane, _)| control_plane.on_answer(conn, answer))
            }
            Letter::Catalog(catalog) => self.jobs.catalog = catalog,
            Letter::Store(reply) => {
                _ = self
                    .control_plane
                    .as_mut()
                    .map(|(control_plane, _)| control_plane.on_reply(reply, io.now()))
            }
            Letter::Stop => self.control_plane.iter_mut().for_each(|(control_plane, _)| control_plane.stop()),
            Letter::AgentJoined(member) => self.on_agent_joined(member, io),
            Letter::AgentLost(agent) => {
                self.unlink_agent(agent, "another of its connections ended".into(), io);
                self.agent_table.remove(agent);
                self.control_plane
                    .iter_mut()
                    .for_each(|(control_plane, _)| control_plane.on_agent_lost(agent));
                self.direct.on_agent_lost(agent, self.agent_table.name(agent));
                self.jobs.on_supply_changed();
            }
            Letter::DrainState(agent, duty) => self.on_duty(agent, duty, io),
            Letter::Order(agent, order) => self.send_to_agent(agent, order, io),
            Letter::GatewayWorkDone(conn, done) => {
                let done = *done.downcast().unwrap();
                _ = self.with_gateway(|gateway, shard| gateway.on_done(conn, done, shard, io))
            }
            Letter::Waiting(waiting) => {
                self.jobs.on_waiting(waiting);
                self.direct.on_waiting(waiting);
                self.gateway.iter_mut().for_each(|gateway| gateway.on_waiting(waiting, io.now()));
            }
            Letter::WaitReason(claim, reason) => {
                self.jobs.on_wait_reason(claim, &reason);
                self.direct.on_wait_reason(claim, &reason);
            }
            Letter::Resized(claim, lease) => self.direct.on_resized(claim, lease, io.now()),
            Letter::Installed(claim, agent, installed) => {
                self.direct.on_installed(claim, agent, installed, &self.agent_table)
            }
        }
    }

    fn on_message(&mut self, conn: ConnId, message: Message, _: &[u8], io: &mut Io) -> Result<(), LinkError> {
        match (self.peers.get(&conn), message) {
            (Some(&Peer { agent: Some(agent), .. }), message) => {
                self.on_agent_message(conn, agent, message, io)
            }
            (Some(Peer { user, .. }), message) => self.on_client_message(conn, &user.clone(), message, io),
            (None, Message::Hello(hello)) => self.on_hello(conn, &hello, io),
            (None, other) => Err(LinkError::Unexpected(other.name())),
        }
    }

    fn admit(&self, _: ConnId, head: &Request<Vec<u8>>) -> Option<usize> {
        self.gateway.as_ref()?.admit(head, &self.users)
    }

    fn on_request(&mut self, conn: ConnId, request: Request<Vec<u8>>, io: &mut Io) {
        self.with_gateway(|gateway, shard| gateway.on_request(conn, request, shard, io));
    }

    fn on_closed(&mut self, conn: ConnId, peer: &str, cause: LinkError, io: &mut Io) {
        if self.with_gateway(|gateway, shard| gateway.on_closed(conn, shard, io)) == Some(true) {
            return;
        }
        self.forget_client(conn);
        match self.peers.remove(&conn).map(|peer| peer.agent) {
            Some(Some(agent)) if self.agents.contains_key(&agent) => self.drop_agent(agent, cause, io),
            Some(Some(_)) => {}
            known => {
                if known.is_none() || !matches!(cause, LinkError::Closed | LinkError::Busy) {
                    tracing::warn!(peer, "dropped a connection: {cause}");
                }
            }
        }
    }

    fn end_turn(&mut self, io: &mut Io) -> Option<Instant> {
        for agent in self.membership.sweep(io.now()) {
            self.drop_agent(agent, "it sent no heartbeat in time", io);
        }
        let (jobs, agent_table, now) = (&mut self.jobs, &self.agent_table, io.now());
        let recovery_due = self
            .control_plane
            .as_mut()
            .and_then(|(control_plane, _)| control_plane.prepare(jobs, agent_table, now));
        let jobs_due = jobs.step(agent_table, now);
        let control_plane_due =
            self.control_plane.as_mut().and_then(|(control_plane, Staff { store_worker, blob_service })| {
                let due = control_plane.conclude(jobs, agent_table, now);
                control_plane.orders.drain(..).for_each(|order| store_worker.push(order));
                control_plane.errands.drain(..).for_each(|errand| blob_service.push(errand));
                [due, store_worker.flush(now), blob_service.flush(now)].into_iter().flatten().min()
            });
        self.hushed_until.take_if(|due| *due <= io.now());
        let gateway_due =
            self.hushed_until.or_else(|| self.with_gateway(|it, shard| it.end_turn(shard, io))?);
        let direct_due = self.direct.step(&self.agent_table, io.now());
        let mut effects = std::mem::take(&mut self.jobs.effects);
        effects.append(&mut self.direct.effects);
        // Peers are written to in this order, and a task's start is more urgent than news of it.
        effects.sort_by_key(|effect| !matches!(effect, Effect::Agent(..) | Effect::Custodian(..)));
        for effect in effects.drain(..) {
            match effect {
                Effect::Client(conn, message) => io.send(conn, message),
                Effect::Agent(agent, message) => self.send_to_agent(agent, message, io),
                Effect::Custodian(conn, stored) => io.send(conn, stored),
                Effect::Allocator(mail) => self.allocator.push(mail),
            }
        }
        self.jobs.effects = effects;
        for conn in self.crowded_out.drain(..) {
            io.close(conn, LinkError::Busy);
        }
        [
            recovery_due,
            control_plane_due,
            jobs_due,
            direct_due,
            gateway_due,
            self.membership.next_deadline(),
            self.allocator.flush(io.now()),
        ]
        .into_iter()
        .flatten()
        .min()
    }
}

/// Whether this is an agent's home, and has sent it its `Joined`. It expects nothing ahead of that, and gets the
/// newest readers and masters then.
fn has_joined(agent: AgentId, membership: &Membership, agent_table: &AgentTable) -> bool {
    membership.has(agent) && agent_table.get(agent).is_some()
}

fn dropped(why: impl ToString) -> LinkError {
    LinkError::Dropped(why.to_string())
}
