//! All frameworks: which there are, and which one a call or an agent's note is for.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use kaon_master::{TOKEN_OUTDATED, User, UserId};
use kaon_mesos::MesosId;
use kaon_mesos::scheduler::{
    SchedulerCall, SchedulerCallBody, SchedulerEvent, SchedulerSubscribed, SubscribeCall,
};
use kaon_mesos::snapshot::FrameworkSnapshot;
use kaon_mesos::transport::{self, MesosHttpError};
use kaon_mesos::tunnel::{self, FrameworkKey, GatewayCommand, MesosAgentEvent};
use kaon_runtime::{ConnId, HttpAnswer, Io, tls};
use kaon_schema::message::Class;
use kaon_schema::{AgentId, ClaimId, Resources};

use crate::context::FrameworkContext;
use crate::framework::{ActiveFramework, FrameworkLifecycle};
use crate::metrics::GAUGES;
use crate::stream::{ClosedStream, EventStream, HEARTBEAT};
use crate::tasks::acknowledge;

const MAX_FRAMEWORKS: usize = 1024;
/// How many torn-down frameworks are still listed.
const MAX_COMPLETED: usize = 50;
/// How many torn-down frameworks are still refused if they subscribe again.
const MAX_REMOVED: usize = 10_000;
/// The least time that a framework gets to find a new master, whatever its failover timeout.
const RECOVERY_TIME: Duration = Duration::from_secs(300);

struct Subscription {
    key: FrameworkKey,
    conn: ConnId,
    user: Arc<User>,
}

#[derive(Default)]
pub(crate) struct Frameworks {
    pub all: BTreeMap<FrameworkKey, Box<ActiveFramework>>,
    by_claim: BTreeMap<ClaimId, FrameworkKey>,
    /// By the id of their stream, which is a secret.
    subscriptions: HashMap<String, Subscription>,
    removed: VecDeque<FrameworkKey>,
    pub completed: VecDeque<FrameworkSnapshot>,
    /// The streams that have ended in this turn.
    closed: Vec<ClosedStream>,
    /// Whether a claim of kaon's own waits for firm resources, and for revocable ones.
    others_wait: [bool; 2],
}

impl Frameworks {
    /// The user whose subscription has this stream.
    pub fn subscriber(&self, stream: &str) -> Option<&Arc<User>> {
        self.subscriptions.get(stream).map(|it| &it.user)
    }

    pub fn subscribe(
        &mut self,
        conn: ConnId,
        user: &Arc<User>,
        SubscribeCall { framework_info, suppressed_roles, events, .. }: SubscribeCall,
        master_info: &serde_json::Value,
        io: &mut Io,
        cx: &mut FrameworkContext<'_>,
    ) -> Result<(), MesosHttpError> {
        let id = framework_info
            .fields
            .id
            .clone()
            .filter(|id| !id.value.is_empty())
            .unwrap_or_else(|| MesosId::new(new_uuid()));
        let (key, stream_id) = (FrameworkKey(user.info.name.as_str().into(), id.clone()), new_uuid());
        if self.all.len() >= MAX_FRAMEWORKS && !self.all.contains_key(&key) {
            return Err(MesosHttpError(
                StatusCode::TOO_MANY_REQUESTS,
                format!("there are {MAX_FRAMEWORKS} frameworks; tear some down"),
            ));
        }
        io.trust(conn);
        io.answer(conn, HttpAnswer::Stream(transport::stream_head(Some(&stream_id), events)));
        if self.removed.contains(&key) {
            let mut stream = EventStream::default();
            stream.open(conn, events, cx.now);
            self.closed.extend(stream.close(Some("Framework has been removed")));
            return Ok(());
        }
        self.disconnect(&key, Some("Framework failed over"), cx);
        tracing::info!(user = user.info.name, framework = %id, "framework {:.200?} has subscribed", framework_info.fields.name);
        let description =
            Arc::new(tunnel::FrameworkRecord { key: key.clone(), info: framework_info.with_id(id.clone()) });
        self.subscriptions.insert(stream_id, Subscription { key, conn, user: user.clone() });
        let framework = self.find_or_add(&description, cx);
        framework.stream.open(conn, events, cx.now);
        let subscribed = SchedulerSubscribed {
            framework_id: &id,
            heartbeat_interval_seconds: HEARTBEAT.as_secs_f64(),
            master_info,
        };
        framework.stream.send(&SchedulerEvent::Subscribed { subscribed });
        framework.stream.flush(io);
        framework.on_subscribed(description, &suppressed_roles, cx);
        Ok(())
    }

    /// Handles any call but `SUBSCRIBE`.
    pub fn on_call(
        &mut self,
        user: &User,
        stream: Option<&str>,
        call: SchedulerCall,
        io: &mut Io,
        cx: &mut FrameworkContext<'_>,
    ) -> Result<(), MesosHttpError> {
        let id = call.framework_id.ok_or_else(|| MesosHttpError::bad("a call needs a `framework_id`"))?;
        let key = FrameworkKey(user.info.name.as_str().into(), id);
        let framework = self.all.get_mut(&key).filter(|it| it.lifecycle != FrameworkLifecycle::TornDown);
        let framework =
            framework.ok_or_else(|| MesosHttpError::bad(format!("{} has no framework {}", key.0, key.1)))?;
        if framework.lifecycle != FrameworkLifecycle::Subscribed {
            return Err(MesosHttpError::forbidden(
                "the framework is not subscribed; send SUBSCRIBE with its id",
            ));
        }
        if stream.and_then(|stream| self.subscriptions.get(stream)).is_none_or(|it| it.key != key) {
            return Err(MesosHttpError::bad(
                "send the Mesos-Stream-Id header that the framework's last SUBSCRIBE got",
            ));
        }
        match call.body {
            SchedulerCallBody::Teardown => self.tear_down(&key, None, cx),
            other => framework.on_call(other, io, cx)?,
        }
        Ok(())
    }

    pub fn on_closed(&mut self, conn: ConnId, cx: &mut FrameworkContext<'_>) {
        if let Some(key) = self.subscriptions.values().find(|it| it.conn == conn).map(|it| it.key.clone()) {
            self.disconnect(&key, None, cx);
        }
    }

    pub fn on_users(&mut self, cx: &mut FrameworkContext<'_>) {
        let is_barred = |key: &&FrameworkKey| cx.shard.users.runner(UserId::of(&key.0)).is_none();
        for key in Vec::from_iter(self.all.keys().filter(is_barred).cloned()) {
            self.tear_down(&key, Some(TOKEN_OUTDATED), cx);
        }
        let outdated =
            self.subscriptions.values().filter(|it| cx.shard.users.still_valid(&it.user).is_none());
        for key in Vec::from_iter(outdated.map(|it| it.key.clone())) {
            self.disconnect(&key, Some(TOKEN_OUTDATED), cx);
        }
    }

    pub fn on_contention_changed(&mut self, cx: &FrameworkContext<'_>) {
        let others_wait = [Class::Batch, Class::Revocable].map(|class| cx.shard.others_wait_for(class));
        let has_begun = others_wait.into_iter().zip(self.others_wait).any(|(waits, waited)| waits && !waited);
        self.others_wait = others_wait;
        if has_begun {
            for framework in self.all.values_mut() {
                framework.offers.on_contention(cx.now);
            }
        }
    }

    pub fn on_note(&mut self, agent: AgentId, note: MesosAgentEvent, cx: &mut FrameworkContext<'_>) {
        let Some(host) = cx.agents.all.get_mut(&agent) else { return };
        let id = host.id.clone();
        match note {
            MesosAgentEvent::Framework(description) => {
                if cx.shard.users.runner(UserId::of(&description.key.0)).is_some()
                    && !self.removed.contains(&description.key)
                {
                    self.find_or_add(&description, cx).on_described(agent, &description, cx);
                }
            }
            MesosAgentEvent::Executor(framework, properties) => {
                let (executor, wanted) =
                    (properties.id.clone(), self.all.get_mut(&framework).filter(|it| it.wants_back(&id, cx)));
                if !wanted.is_some_and(|it| it.adopt(agent, properties, None, cx)) {
                    cx.agents.order(agent, GatewayCommand::Shutdown { framework, executor });
                }
            }
            MesosAgentEvent::Task(framework, properties, state) => {
                let (task, wanted) =
                    (properties.id.clone(), self.all.get_mut(&framework).filter(|it| it.wants_back(&id, cx)));
                if !wanted.is_some_and(|it| it.adopt(agent, properties, Some(state), cx)) {
                    cx.agents.order(agent, GatewayCommand::Kill { framework, task, grace: None });
                }
            }
            MesosAgentEvent::Ready { disk } => {
                host.total.disk = disk.saturating_mul(1000);
                let name = host.name.clone();
                for framework in self.all.values_mut() {
                    framework.on_agent_ready(&name, cx);
                }
            }
            // A claim that is closed has given back all that it had.
            MesosAgentEvent::Leased { claim, more } => {
                if let Some(framework) =
                    self.by_claim.get(&ClaimId(claim)).and_then(|key| self.all.get_mut(key))
                {
                    framework.offers.on_leased(agent, ClaimId(claim), more.into());
                }
            }
            MesosAgentEvent::Pressed => {
                for framework in self.all.values_mut() {
                    framework.rescind(agent, |offer| offer.amounts.revocable != Resources::NONE, cx);
                    framework.offers.on_pressed(agent, cx);
                }
            }
            MesosAgentEvent::Update(key, update) => match self.all.get_mut(&key) {
                Some(framework) => framework.on_update(agent, update, cx),
                None => acknowledge(&key, agent, &update, cx),
            },
            MesosAgentEvent::Health { framework, task, is_healthy } => {
                self.all.entry(framework).and_modify(|it| it.on_health(agent, &task, is_healthy));
            }
            MesosAgentEvent::Message { framework, executor, data } => {
                self.all.entry(framework).and_modify(|it| it.on_message(&id, &executor, &data));
            }
            MesosAgentEvent::ExecutorEnded { framework, executor, serial, status } => {
                self.all
                    .entry(framework)
                    .and_modify(|it| it.on_executor_ended((agent, &id), (executor, serial), status, cx));
            }
        }
    }

    /// Steps each framework that has something to do.
    pub fn step(&mut self, cx: &mut FrameworkContext<'_>) {
        let (now, waiting) = (cx.now, self.others_wait);
        let is_due =
            |it: &ActiveFramework| it.is_over() || it.next_deadline(now).is_some_and(|due| due <= now);
        for key in Vec::from_iter(self.all.iter().filter(|(_, it)| is_due(it)).map(|(key, _)| key.clone())) {
            if matches!(self.all[&key].lifecycle, FrameworkLifecycle::AwayUntil(end) if end <= now) {
                self.tear_down(&key, None, cx);
            }
            let Some(mut framework) = self.all.remove(&key) else { continue };
            let contention = |agent| {
                let others = self.all.values().map(|other| other.offers.wants(agent));
                others.fold(waiting, |sum, wants| [sum[0] || wants[0], sum[1] || wants[1]])
            };
            framework.step(&contention, cx);
            if !framework.is_over() {
                self.all.insert(key, framework);
                continue;
            }
            for claim in framework.offers.claims {
                self.by_claim.remove(&claim);
                cx.shard.close_claim(claim);
            }
            self.completed.truncate(MAX_COMPLETED - 1);
            self.completed.push_front(framework.activity(cx));
        }
        self.measure();
    }

    /// Sends the frameworks their events. Returns when one next needs a turn.
    pub fn flush(&mut self, now: Instant, io: &mut Io) -> Option<Instant> {
        for stream in self.closed.drain(..) {
            stream.finish(io);
        }
        self.all.values_mut().flat_map(|it| [it.stream.flush(io), it.next_deadline(now)]).flatten().min()
    }

    fn measure(&self) {
        let sum = |count: fn(&ActiveFramework) -> usize| {
            self.all.values().map(|it| count(it)).sum::<usize>() as i64
        };
        GAUGES.subscribed.set(self.subscriptions.len() as i64);
        GAUGES.away.set(sum(|it| matches!(it.lifecycle, FrameworkLifecycle::AwayUntil(_)).into()));
        GAUGES.offers.set(sum(|it| it.offers.open.len()));
        GAUGES.tasks.set(sum(ActiveFramework::task_count));
    }

    /// Finds or adds a framework. A new one counts as away until it subscribes.
    fn find_or_add(
        &mut self,
        description: &Arc<tunnel::FrameworkRecord>,
        cx: &mut FrameworkContext<'_>,
    ) -> &mut ActiveFramework {
        self.all.entry(description.key.clone()).or_insert_with(|| {
            let claims = [Class::Batch, Class::Revocable].map(|class| {
                let claim = cx.shard.open_bulk_claim(UserId::of(&description.key.0), class);
                self.by_claim.insert(claim, description.key.clone());
                claim
            });
            let lifecycle = FrameworkLifecycle::AwayUntil(
                cx.now + description.info.fields.failover_timeout().max(RECOVERY_TIME),
            );
            let mut framework = ActiveFramework::new(description.clone(), claims, lifecycle, cx.time);
            framework.work_id = cx.shard.new_work_id();
            Box::new(framework)
        })
    }

    fn disconnect(&mut self, key: &FrameworkKey, error: Option<&str>, cx: &mut FrameworkContext<'_>) {
        let Some(framework) =
            self.all.get_mut(key).filter(|it| it.lifecycle == FrameworkLifecycle::Subscribed)
        else {
            return;
        };
        self.subscriptions.retain(|_, subscription| subscription.key != *key);
        self.closed.extend(framework.stream.close(error));
        framework.on_left(cx);
    }

    pub fn tear_down(&mut self, key: &FrameworkKey, error: Option<&str>, cx: &mut FrameworkContext<'_>) {
        self.disconnect(key, error, cx);
        let Some(framework) = self.all.get_mut(key).filter(|it| it.lifecycle != FrameworkLifecycle::TornDown)
        else {
            return;
        };
        tracing::info!(user = &*key.0, framework = %key.1, "framework {:.200?} is torn down", framework.description.info.fields.name);
        framework.tear_down(cx);
        self.removed.truncate(MAX_REMOVED - 1);
        self.removed.push_front(key.clone());
    }
}

fn new_uuid() -> String {
    let hex = tls::hex(&tls::random::<16>());
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
