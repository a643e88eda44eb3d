//! The first shard's part in all that is stored: detached jobs, services, users, drains and images. No I/O: the store
//! is reached through orders.
//!
//! [`requests`] serves clients, whose answers wait at the [`desk`]. Whatever a turn decides goes through one
//! [journal](crate::journal), which holds back all that depends on a write.

mod control;
mod desk;
mod drains;
mod explain;
mod reconcile;
mod requests;
mod results;
mod submissions;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::message::{Denial, Denied, Output, Retire, Stored};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, Message};

use self::desk::View;
use self::requests::{Context, Requests};
use self::results::Step;
use crate::Settings;
use crate::allocator;
use crate::blobs::service::Errand;
use crate::cluster::agent_table::{AgentTable, Member};
use crate::holders::dispatchers::{Effect, Jobs};
use crate::jobs::feeds::{Feed, Feeds};
use crate::jobs::records::Records;
use crate::jobs::recovery::Recovery;
use crate::journal::{Answer, Held};
use crate::services::{Deed, Services};
use crate::store::rows::{Kind, Stay};
use crate::store::{Loaded, Order, Read, Reply, Work, Write};
use crate::users::{User, Users};

/// The most jobs and steps that are kept after their end.
const MOST_ENDED: usize = 100_000;
/// The most that are forgotten in one turn.
const FORGOTTEN_PER_TURN: usize = 16;
const REREAD: Duration = Duration::from_secs(1);

pub(crate) struct ControlPlane {
    records: Records,
    feeds: Feeds,
    recovery: Recovery,
    services: Services,
    requests: Requests,
    /// For each agent's connection: how many durable messages it has sent.
    received: BTreeMap<ConnId, u64>,
    /// Agents' messages that wait, with all that follow them, until the templates of a restart have been read.
    early: Option<VecDeque<(ConnId, AgentId, Message)>>,
    /// The agents that ask whether they may go.
    leaving: BTreeSet<AgentId>,
    /// An instant, and the same in microseconds since 1970.
    clock: (Instant, u64),
    keep: Duration,
    /// When the reads that failed are tried again.
    reread_at: Option<Instant>,
    is_stopping: bool,
    /// Whether the allocator has yet to hear that no agent of an earlier start is awaited any more.
    is_recovering: bool,
    /// Why nothing more is taken in, while the store is nearly full.
    pub shortage: Option<String>,
    pub orders: Vec<Order>,
    pub errands: Vec<Errand>,
}

impl ControlPlane {
    /// The error is a job that is damaged.
    pub fn load(loaded: Loaded, users: Arc<Users>, settings: &Settings) -> Result<Self, JobId> {
        let mut records = Records::load(loaded.jobs, loaded.last_job, LeaseId::first_of(settings.epoch).0)?;
        records.forget(loaded.abandoned);
        let mut feeds = Feeds { awaits_agents: !loaded.stays.is_empty(), ..Feeds::default() };
        records.jobs.keys().for_each(|&id| feeds.start(id, &records));
        Ok(Self {
            is_recovering: feeds.awaits_agents,
            recovery: Recovery::new(loaded.stays, &records, settings.heartbeat()),
            records,
            feeds,
            services: Services::load(loaded.services)?,
            requests: Requests::new(users, loaded.drained),
            received: BTreeMap::new(),
            early: Some(VecDeque::new()),
            leaving: BTreeSet::new(),
            clock: settings.clock,
            keep: settings.keep_jobs,
            reread_at: None,
            is_stopping: false,
            shortage: None,
            orders: Vec::new(),
            errands: Vec::new(),
        })
    }

    /// Whether a client's message is a request about what is stored.
    pub fn takes(control_plane: Option<&Self>, conn: ConnId, message: &Message) -> bool {
        Requests::takes(control_plane.map(|it| &it.requests), conn, message)
    }

    /// Returns whether the client was allowed to ask.
    pub fn on_request(
        &mut self,
        conn: ConnId,
        user: &Arc<User>,
        request: Message,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        now: Instant,
    ) -> bool {
        let is_allowed = self.requests.desk.admit(conn, user);
        // A master that is stopping leaves it to the next.
        if is_allowed && !self.is_stopping {
            let context = Context {
                now_us: self.now_us(now),
                records: &mut self.records,
                feeds: &mut self.feeds,
                services: &mut self.services,
                recovery: &self.recovery,
                shortage: self.shortage.as_deref(),
                errands: &mut self.errands,
                jobs,
                agent_table,
                now,
            };
            self.requests.on_request(conn, user, request, context);
        }
        is_allowed
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        self.errands.extend(self.requests.on_closed(conn, &mut self.records));
        self.received.remove(&conn);
    }

    /// From the blob service or the allocator.
    pub fn on_answer(&mut self, conn: ConnId, answer: Message) {
        self.requests.desk.answer(conn, Ok(answer));
    }

    pub fn on_agent_joined(&mut self, member: &Member) {
        let stay = Stay {
            name: member.info.name.clone(),
            identity: member.identity,
            incarnation: member.incarnation,
        };
        self.records.journal.write(Write::Row(None, Kind::Stay.put(&[member.id.0], &stay)));
        self.recovery.on_joined(member);
        self.services.on_agent_joined();
    }

    /// The agents that an earlier start had, and that may yet come back with their tasks.
    pub fn awaited_agents(&self) -> impl Iterator<Item = &str> {
        self.recovery.awaited()
    }

    pub fn on_duty_changed(&mut self, agent: AgentId) {
        self.services.on_duty_changed(agent);
    }

    /// The dispatchers hear of it in the same turn, so the same commit has what became of its tasks.
    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.records.journal.write(Write::Row(None, Kind::Stay.delete(&[agent.0])));
        self.services.on_agent_lost(agent);
    }

    /// Whether an agent's message is about detached tasks or services.
    pub fn concerns(&self, message: &Message) -> bool {
        match message {
            _ if self.services.concerns(message) => true,
            Message::Retire(retire) => retire.is_last,
            Message::Reports(reports) => reports.durable,
            Message::Output(output) => output.durable,
            Message::Returned(returned) => {
                self.early.is_some() || self.recovery.adopted.contains_key(&returned.lease)
            }
            other => matches!(other, Message::Leftovers(_)),
        }
    }

    pub fn on_agent_message(
        &mut self,
        conn: ConnId,
        agent: AgentId,
        message: Message,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        now: Instant,
    ) {
        if let Some(early) = &mut self.early {
            return early.push_back((conn, agent, message));
        }
        let Some(member) = agent_table.get(agent) else { return };
        if self.services.concerns(&message) {
            return self.services.on_agent_message(member, message);
        }
        let claim_of = |lease, claim: ClaimId| self.recovery.adopted.get(&lease).copied().unwrap_or(claim);
        match message {
            Message::Retire(_) => {
                self.leaving.insert(agent);
                return;
            }
            Message::Leftovers(it) => {
                return self.recovery.on_leftovers(member, it, &mut self.records, &mut self.feeds, jobs, now);
            }
            Message::Returned(it) => {
                jobs.with_claim(claim_of(it.lease, it.claim), |to, _| to.on_returned(agent, &it, now));
                return;
            }
            Message::Reports(it) => {
                _ = jobs
                    .with_claim(claim_of(it.lease, it.claim), |to, out| to.on_reports(agent, it, now, out))
            }
            Message::Output(it) => {
                let job = jobs.with_claim(claim_of(it.lease, it.claim), |to, _| {
                    to.job().filter(|_| to.on_output(agent, &it))
                });
                if let (Some(job), Output { chunk, .. }) =
                    (job.flatten().filter(|job| self.feeds.all.contains_key(job)), it)
                {
                    self.records.write(job, Write::Chunk(job, chunk));
                }
            }
            _ => return,
        }
        let count = self.received.entry(conn).or_default();
        *count += 1;
        self.records.journal.hold(Held::Stored(conn, Stored { count: *count }));
    }

    pub fn on_reply(&mut self, reply: Reply, now: Instant) {
        if matches!(reply, Reply::Template(_, Err(_)) | Reply::Inputs(_, Err(_))) {
            self.reread_at.get_or_insert(now + REREAD);
        }
        let of_store = |error| Denied::new(Denial::Store, error);
        match reply {
            Reply::Committed => {
                if self.records.journal.failure().is_some() {
                    self.feeds.changed.extend(self.feeds.all.keys());
                }
                self.records.on_committed().into_iter().for_each(|job| self.feeds.start(job, &self.records));
                self.requests.desk.due = Some(now);
            }
            Reply::Failed(writes, error) => {
                if self.records.journal.failure().is_none() {
                    self.feeds.changed.extend(self.feeds.all.keys());
                }
                for conn in self.records.on_failed(writes, error.clone(), now) {
                    self.requests.on_unwritten(conn, &error, &mut self.records);
                }
                self.feeds.fresh_templates.retain(|job, _| self.records.jobs.contains_key(job));
            }
            Reply::Template(job, template) => self.feeds.on_template(job, template),
            Reply::Inputs(job, inputs) => self.feeds.on_inputs(job, inputs),
            Reply::Output(conn, page) => self.requests.desk.answer(conn, page.map_err(of_store)),
            Reply::Results(conn, read) => {
                match read.map_err(of_store).and_then(|read| results::on_read(read, &self.records)) {
                    Ok(Step::Read(read)) => self.feeds.reads.push(Read::Results(conn, read)),
                    Ok(Step::Done(page)) => self.requests.desk.answer(conn, Ok(page)),
                    Err(denied) => self.requests.desk.answer(conn, Err::<Message, _>(denied)),
                }
            }
        }
    }

    /// Has the store closed, once what was decided is in it.
    pub fn stop(&mut self) {
        self.is_stopping = true;
    }

    /// The part of a turn's end that comes before the dispatchers step. Says when it next needs a turn.
    pub fn prepare(&mut self, jobs: &mut Jobs, agent_table: &AgentTable, now: Instant) -> Option<Instant> {
        let now_us = self.now_us(now);
        if self.reread_at.take_if(|due| *due <= now).is_some() {
            self.feeds.forgive();
        }
        self.feeds.feed(&mut self.records, jobs, agent_table, (now, now_us));
        let is_unready = |feed: &Feed| {
            feed.claim.is_none()
                && feed.fault.as_ref().is_none_or(|it| it.is_passing)
                && feed.expected.unaccounted > 0
        };
        if let Some(early) = self.early.take_if(|_| !self.feeds.all.values().any(is_unready)) {
            early.into_iter().for_each(|(conn, agent, message)| {
                self.on_agent_message(conn, agent, message, jobs, agent_table, now)
            });
        }
        let due = self.recovery.step(&mut self.records, &mut self.feeds, jobs, agent_table, now);
        self.feeds.feed(&mut self.records, jobs, agent_table, (now, now_us));
        due
    }

    /// The part that comes after. Says when it next needs a turn.
    pub fn conclude(&mut self, jobs: &mut Jobs, agent_table: &AgentTable, now: Instant) -> Option<Instant> {
        let now_us = self.now_us(now);
        let (mut is_hungry, mut jobs_due) =
            (self.feeds.absorb(&mut self.records, jobs, agent_table, now_us), None);
        // So one commit has both a result and the tasks that it lets through.
        if !self.records.dependents.events.is_empty() {
            self.feeds.feed(&mut self.records, jobs, agent_table, (now, now_us));
            jobs_due = jobs.step(agent_table, now);
            is_hungry = self.feeds.absorb(&mut self.records, jobs, agent_table, now_us);
        }
        if self.feeds.all.is_empty() {
            self.recovery.adopted.clear();
        }
        if self.is_recovering && !self.feeds.awaits_agents {
            self.is_recovering = false;
            jobs.effects.push(Effect::Allocator(allocator::Mail::Recovered));
        }
        let services_due = self.services.step(jobs, agent_table, self.feeds.awaits_agents, (now, now_us));
        self.note_deeds();
        for agent in self.leaving.extract_if(.., |_| !self.recovery.is_settling()) {
            self.records.journal.hold(Held::Effect(Effect::Agent(
                agent,
                Retire { is_last: true, ..Retire::default() }.into(),
            )));
        }
        let expiry = self.forget_the_oldest(now);
        let is_last = self.is_stopping && self.records.journal.is_idle();
        let reads = self.feeds.reads.drain(..).map(Work::Read);
        self.orders.extend(self.records.cut(now).map(Work::Commit).into_iter().chain(reads).map(Order));
        if is_last {
            self.orders.push(Order(Work::Close));
        }

        let released = std::mem::take(&mut self.records.journal.released);
        let (view, mut effects) =
            (View { records: &self.records, feeds: &self.feeds, jobs, agent_table }, Vec::new());
        for held in released {
            match held {
                Held::Effect(effect) => effects.push(effect),
                Held::Stored(conn, stored) => effects.push(Effect::Custodian(conn, stored)),
                Held::Answer(conn, Answer::Done) => {
                    effects.push(Effect::Allocator(allocator::Mail::Confirm(conn)))
                }
                Held::Answer(conn, answer) => self.requests.desk.on_stored(conn, answer, view),
            }
        }
        effects.extend(self.requests.desk.end_turn(view, now));
        jobs.effects.append(&mut effects);
        [
            is_hungry.then_some(now),
            jobs_due,
            self.reread_at,
            services_due,
            expiry,
            self.requests.desk.due,
            self.records.journal.next_deadline(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    fn note_deeds(&mut self) {
        for deed in self.services.deeds.drain(..) {
            match deed {
                Deed::Write(change) => self.records.journal.write(Write::Row(None, change)),
                Deed::Retire(id) => self.records.retire(id),
                Deed::Effect(effect) => self.records.journal.hold(Held::Effect(effect)),
                Deed::Ask(agent, request) => {
                    self.records.journal.released.push(Held::Effect(Effect::Agent(agent, request.into())))
                }
                Deed::Answer(conn, answer) => self.requests.desk.answer(conn, answer),
            }
        }
    }

    /// Says when the next is due.
    fn forget_the_oldest(&mut self, now: Instant) -> Option<Instant> {
        for _ in 0..FORGOTTEN_PER_TURN {
            let &(ended_us, job) = self.records.ended.first()?;
            let left =
                self.keep.saturating_sub(Duration::from_micros(self.now_us(now).saturating_sub(ended_us)));
            if !left.is_zero() && self.records.ended_count <= MOST_ENDED {
                return now.checked_add(left);
            }
            // What depends on it has to hear of its end first.
            if !self.records.dependents.events.is_empty() {
                break;
            }
            if self.records.has_new_dependent(job) {
                return Some(now + Duration::from_millis(10));
            }
            self.records.forget([job]);
        }
        Some(now)
    }

    fn now_us(&self, now: Instant) -> u64 {
        self.clock.1 + now.saturating_duration_since(self.clock.0).as_micros() as u64
    }
}

fn no_job(job: JobId) -> Denied {
    Denied::new(
        Denial::NotFound,
        format!(
            "there is no job {}: the master stores only submitted jobs, until they are forgotten, and none of `kaon run`; \
             `kaon jobs` lists them",
            job.0
        ),
    )
}
