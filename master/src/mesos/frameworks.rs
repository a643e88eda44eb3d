//! All frameworks: which there are, and which one a call or an agent's note is for.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use kaon_mesos::Id;
use kaon_mesos::notes::{self, Key, Note, Order};
use kaon_mesos::scheduler::{Body, Call, Event, Subscribe, Subscribed};
use kaon_mesos::snapshot::Activity;
use kaon_mesos::transport::{self, Refusal};
use kaon_runtime::{Answer, ConnId, Io, tls};
use kaon_schema::message::Class;
use kaon_schema::{AgentId, ClaimId, Resources, STORE_SHARD};

use super::Scene;
use super::framework::{Framework, Standing, acknowledge};
use super::stream::{HEARTBEAT, Stream};
use crate::allocator::{Mail, Terms, Waiting};
use crate::metrics::FrameworksMeter;
use crate::users::{OUTDATED, User, UserId};

const MOST_FRAMEWORKS: usize = 1024;
/// How many that were torn down are still shown, and how many are still refused.
const MOST_COMPLETED: usize = 50;
const MOST_REMOVED: usize = 10_000;
/// The least time that one has to find a new master, whatever its failover timeout.
const RECOVERY_TIME: Duration = Duration::from_secs(300);

struct Subscription {
    key: Key,
    conn: ConnId,
    user: Arc<User>,
}

#[derive(Default)]
pub(super) struct Frameworks {
    pub all: BTreeMap<Key, Box<Framework>>,
    by_claim: BTreeMap<ClaimId, Key>,
    /// By the id of their stream, which is a secret.
    subscriptions: HashMap<String, Subscription>,
    removed: VecDeque<Key>,
    pub completed: VecDeque<Activity>,
    waiting: Waiting,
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
        Subscribe { framework_info, suppressed_roles, .. }: Subscribe,
        master_info: &serde_json::Value,
        io: &mut Io,
        scene: &mut Scene<'_>,
    ) -> Result<(), Refusal> {
        let id = framework_info
            .fields
            .id
            .clone()
            .filter(|id| !id.value.is_empty())
            .unwrap_or_else(|| Id::new(new_uuid()));
        let (key, stream_id) = (Key(user.info.name.as_str().into(), id.clone()), new_uuid());
        if self.all.len() >= MOST_FRAMEWORKS && !self.all.contains_key(&key) {
            return Err(Refusal(
                StatusCode::TOO_MANY_REQUESTS,
                format!("there are {MOST_FRAMEWORKS} frameworks; tear some down"),
            ));
        }
        io.trust(conn);
        io.answer(conn, Answer::Stream(transport::stream_head(Some(&stream_id))));
        if self.removed.contains(&key) {
            let mut stream = Stream::default();
            stream.open(conn, scene.now);
            stream.close(Some("Framework has been removed"), io);
            return Ok(());
        }
        self.disconnect(&key, Some("Framework failed over"), io, scene);
        tracing::info!(user = user.info.name, framework = %id, "framework {:.200?} has subscribed", framework_info.fields.name);
        let card = Arc::new(notes::Framework { key: key.clone(), info: framework_info.with_id(id.clone()) });
        self.subscriptions.insert(stream_id, Subscription { key, conn, user: user.clone() });
        let framework = self.meet(&card, scene);
        framework.stream.open(conn, scene.now);
        let subscribed = Subscribed {
            framework_id: &id,
            heartbeat_interval_seconds: HEARTBEAT.as_secs_f64(),
            master_info,
        };
        framework.stream.send(&Event::Subscribed { subscribed });
        framework.stream.flush(io);
        framework.on_subscribed(card, !suppressed_roles.is_empty(), scene);
        Ok(())
    }

    /// For any other call.
    pub fn on_call(
        &mut self,
        user: &User,
        stream: Option<&str>,
        call: Call,
        io: &mut Io,
        scene: &mut Scene<'_>,
    ) -> Result<(), Refusal> {
        let id = call.framework_id.ok_or_else(|| Refusal::bad("a call needs a `framework_id`"))?;
        let key = Key(user.info.name.as_str().into(), id);
        let framework = self.all.get_mut(&key).filter(|it| it.standing != Standing::TornDown);
        let framework =
            framework.ok_or_else(|| Refusal::bad(format!("{} has no framework {}", key.0, key.1)))?;
        if framework.standing != Standing::Subscribed {
            return Err(Refusal::forbidden("the framework is not subscribed; send SUBSCRIBE with its id"));
        }
        if stream.and_then(|stream| self.subscriptions.get(stream)).is_none_or(|it| it.key != key) {
            return Err(Refusal::bad(
                "send the Mesos-Stream-Id header that the framework's last SUBSCRIBE got",
            ));
        }
        match call.body {
            Body::Teardown => self.tear_down(&key, None, io, scene),
            other => framework.on_call(other, io, scene)?,
        }
        Ok(())
    }

    pub fn on_closed(&mut self, conn: ConnId, io: &mut Io, scene: &mut Scene<'_>) {
        if let Some(key) = self.subscriptions.values().find(|it| it.conn == conn).map(|it| it.key.clone()) {
            self.disconnect(&key, None, io, scene);
        }
    }

    pub fn on_users(&mut self, io: &mut Io, scene: &mut Scene<'_>) {
        let is_barred = |key: &&Key| scene.users.runner(UserId::of(&key.0)).is_none();
        for key in Vec::from_iter(self.all.keys().filter(is_barred).cloned()) {
            self.tear_down(&key, Some(OUTDATED), io, scene);
        }
        let outdated = self.subscriptions.values().filter(|it| scene.users.still(&it.user).is_none());
        for key in Vec::from_iter(outdated.map(|it| it.key.clone())) {
            self.disconnect(&key, Some(OUTDATED), io, scene);
        }
    }

    pub fn on_waiting(&mut self, waiting: Waiting, now: Instant) {
        let old = std::mem::replace(&mut self.waiting, waiting).beside_bulk;
        if old.into_iter().zip(waiting.beside_bulk).any(|(was, is)| is && !was) {
            self.all.values_mut().for_each(|framework| framework.offers.on_contention(now));
        }
    }

    pub fn on_note(&mut self, agent: AgentId, note: Note, scene: &mut Scene<'_>) {
        let Some(host) = scene.agents.all.get_mut(&agent) else { return };
        let id = host.id.clone();
        match note {
            Note::Framework(card) => {
                if scene.users.runner(UserId::of(&card.key.0)).is_some() && !self.removed.contains(&card.key)
                {
                    self.meet(&card, scene);
                }
            }
            Note::Executor(framework, facts) => {
                let (executor, wanted) =
                    (facts.id.clone(), self.all.get_mut(&framework).filter(|it| it.wants_back(&id, scene)));
                if !wanted.is_some_and(|it| it.adopt(agent, facts, None, scene)) {
                    scene.agents.order(agent, Order::Shutdown { framework, executor });
                }
            }
            Note::Task(framework, facts, state) => {
                let (task, wanted) =
                    (facts.id.clone(), self.all.get_mut(&framework).filter(|it| it.wants_back(&id, scene)));
                if !wanted.is_some_and(|it| it.adopt(agent, facts, Some(state), scene)) {
                    scene.agents.order(agent, Order::Kill { framework, task, grace: None });
                }
            }
            Note::Ready { disk } => {
                host.total.disk = disk.saturating_mul(1000);
                let name = host.name.clone();
                self.all.values_mut().for_each(|framework| framework.on_agent_ready(&name, scene));
            }
            // A claim that is closed has given back all that it had.
            Note::Leased { claim, more } => {
                if let Some(framework) =
                    self.by_claim.get(&ClaimId(claim)).and_then(|key| self.all.get_mut(key))
                {
                    framework.offers.on_leased(agent, ClaimId(claim), more.into());
                }
            }
            Note::Pressed => self.all.values_mut().for_each(|framework| {
                framework.rescind(agent, |offer| offer.bag.revocable != Resources::NONE, scene);
                framework.offers.on_pressed(agent, scene);
            }),
            Note::Update(key, update) => match self.all.get_mut(&key) {
                Some(framework) => framework.on_update(agent, update, scene),
                None => acknowledge(&key, agent, &update, scene),
            },
            Note::Message { framework, executor, data } => {
                self.all.entry(framework).and_modify(|it| it.on_message(&id, &executor, &data));
            }
            Note::ExecutorEnded { framework, executor, serial, status } => {
                self.all
                    .entry(framework)
                    .and_modify(|it| it.on_executor_ended((agent, &id), (executor, serial), status, scene));
            }
        }
    }

    /// Says when it next needs a turn.
    pub fn step(&mut self, io: &mut Io, scene: &mut Scene<'_>) -> Option<Instant> {
        let (now, waiting) = (scene.now, self.waiting.beside_bulk);
        let is_due = |it: &Framework| it.is_over() || it.next_deadline(now).is_some_and(|due| due <= now);
        for key in Vec::from_iter(self.all.iter().filter(|(_, it)| is_due(it)).map(|(key, _)| key.clone())) {
            if matches!(self.all[&key].standing, Standing::AwayUntil(end) if end <= now) {
                self.tear_down(&key, None, io, scene);
            }
            let Some(mut framework) = self.all.remove(&key) else { continue };
            let contention = |agent| {
                let others = self.all.values().map(|other| other.offers.wants(agent));
                others.fold(waiting, |sum, wants| [sum[0] || wants[0], sum[1] || wants[1]])
            };
            framework.step(&contention, scene);
            if !framework.is_over() {
                self.all.insert(key, framework);
                continue;
            }
            for claim in framework.offers.claims {
                self.by_claim.remove(&claim);
                scene.mail.push(Mail::ClaimClosed(claim));
            }
            self.completed.truncate(MOST_COMPLETED - 1);
            self.completed.push_front(framework.activity(scene));
        }
        self.measure();
        self.all.values_mut().flat_map(|it| [it.stream.flush(io), it.next_deadline(now)]).flatten().min()
    }

    fn measure(&self) {
        let FrameworksMeter { frameworks: [subscribed, away], offers, tasks } = FrameworksMeter::get();
        let sum =
            |count: fn(&Framework) -> usize| self.all.values().map(|it| count(it)).sum::<usize>() as i64;
        subscribed.set(self.subscriptions.len() as i64);
        away.set(sum(|it| matches!(it.standing, Standing::AwayUntil(_)).into()));
        offers.set(sum(|it| it.offers.open.len()));
        tasks.set(sum(Framework::task_count));
    }

    /// A new one counts as away.
    fn meet(&mut self, card: &Arc<notes::Framework>, scene: &mut Scene<'_>) -> &mut Framework {
        self.all.entry(card.key.clone()).or_insert_with(|| {
            let claims = [Class::Batch, Class::Revocable].map(|class| {
                let claim = scene.jobs.new_claim_id();
                scene
                    .mail
                    .push(Mail::ClaimOpened(claim, Terms::bulk(UserId::of(&card.key.0), STORE_SHARD, class)));
                self.by_claim.insert(claim, card.key.clone());
                claim
            });
            let standing =
                Standing::AwayUntil(scene.now + card.info.fields.failover_timeout().max(RECOVERY_TIME));
            Box::new(Framework::new(card.clone(), claims, standing, scene.time))
        })
    }

    fn disconnect(&mut self, key: &Key, error: Option<&str>, io: &mut Io, scene: &mut Scene<'_>) {
        let Some(framework) = self.all.get_mut(key).filter(|it| it.standing == Standing::Subscribed) else {
            return;
        };
        self.subscriptions.retain(|_, subscription| subscription.key != *key);
        framework.stream.close(error, io);
        framework.on_left(scene);
    }

    fn tear_down(&mut self, key: &Key, error: Option<&str>, io: &mut Io, scene: &mut Scene<'_>) {
        self.disconnect(key, error, io, scene);
        let Some(framework) = self.all.get_mut(key).filter(|it| it.standing != Standing::TornDown) else {
            return;
        };
        tracing::info!(user = &*key.0, framework = %key.1, "framework {:.200?} is torn down", framework.card.info.fields.name);
        framework.tear_down(scene);
        self.removed.truncate(MOST_REMOVED - 1);
        self.removed.push_front(key.clone());
    }
}

fn new_uuid() -> String {
    let hex = tls::hex(&tls::random::<16>());
    [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")
}
