//! One framework: what its calls do, and what it is told of its agents.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::StatusCode;
use kaon_mesos::notes::{self, Facts, Key, Launch, Order, Update};
use kaon_mesos::scheduler::{self, Allocation, Body, Event, Failure, FromExecutor, TaskRef, ToExecutor};
use kaon_mesos::snapshot::Activity;
use kaon_mesos::transport::Refusal;
use kaon_mesos::{Bag, Id, Parsed, Raw, Reason, State, TaskInfo};
use kaon_runtime::Io;
use kaon_schema::{AgentId, ClaimId};

use super::Scene;
use super::offers::{Contention, Offer, Offers};
use super::reconcile::Reconciliation;
use super::stream::{BACKLOG_BYTES, BACKLOG_PAUSE, Stream, Verdict};
use super::tasks::{Place, Tasks};
use super::teardown::Teardown;

/// With those whose last update has not been acknowledged.
const MOST_TASKS: usize = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Standing {
    Subscribed,
    /// It is torn down then, unless it comes back.
    AwayUntil(Instant),
    /// It goes once its tasks and executors have ended.
    TornDown,
}

pub(super) type Executors = BTreeMap<(AgentId, Id), (Arc<Facts>, Place)>;

pub(super) struct Framework {
    pub card: Arc<notes::Framework>,
    pub standing: Standing,
    pub stream: Stream,
    pub offers: Offers,
    tasks: Tasks,
    executors: Executors,
    reconciliation: Reconciliation,
    teardown: Option<Teardown>,
    registered: f64,
}

impl Framework {
    pub fn new(
        card: Arc<notes::Framework>,
        claims: [ClaimId; 2],
        standing: Standing,
        registered: f64,
    ) -> Self {
        let (mut stream, tasks, executors, reconciliation): (Stream, _, _, _) = Default::default();
        stream.is_partition_aware = card.info.fields.is_partition_aware();
        Self {
            card,
            standing,
            stream,
            offers: Offers::new(claims),
            tasks,
            executors,
            reconciliation,
            teardown: None,
            registered,
        }
    }

    /// Its stream must be open.
    pub fn on_subscribed(&mut self, card: Arc<notes::Framework>, is_suppressed: bool, scene: &mut Scene<'_>) {
        let info = &card.info.fields;
        (self.offers.takes_revocable, self.offers.takes_gpus) =
            (info.is_able("REVOCABLE_RESOURCES"), info.is_able("GPU_RESOURCES"));
        (self.offers.is_wanted, self.stream.is_partition_aware) = (!is_suppressed, info.is_partition_aware());
        (self.card, self.standing) = (card, Standing::Subscribed);
        self.offers.revive(scene);
        self.tasks.resend_all(scene.now);
    }

    /// Its stream must be closed.
    pub fn on_left(&mut self, scene: &mut Scene<'_>) {
        self.standing = Standing::AwayUntil(scene.now + self.card.info.fields.failover_timeout());
        (self.offers.is_wanted, self.reconciliation) = (false, Reconciliation::default());
        self.offers.withdraw(|_| true, scene);
    }

    /// As [`Self::on_left`].
    pub fn tear_down(&mut self, scene: &mut Scene<'_>) {
        self.on_left(scene);
        (self.standing, self.teardown) = (Standing::TornDown, Some(Teardown::WHOLE));
    }

    pub fn is_over(&self) -> bool {
        self.standing == Standing::TornDown && self.tasks.all.is_empty() && self.executors.is_empty()
    }

    /// For any call but those that begin or end its stream.
    pub fn on_call(&mut self, call: Body, io: &Io, scene: &mut Scene<'_>) -> Result<(), Refusal> {
        let (framework, mut has_room) = (self.key().clone(), true);
        match call {
            Body::Accept { offers, tasks, refusal } => self.accept(&offers, tasks, refusal, io, scene),
            Body::Suppress => self.offers.is_wanted = false,
            Body::Revive => {
                self.offers.is_wanted = true;
                self.offers.revive(scene);
            }
            Body::Kill(task) => {
                match self.tasks.all.get(&task.task_id).is_some_and(|it| it.shown.state < State::Unreachable)
                {
                    true => self.kill(task, scene),
                    false => has_room = self.reconciliation.ask(vec![task], true, scene.now),
                }
            }
            Body::Reconcile(tasks) => has_room = self.reconciliation.ask(tasks, false, scene.now),
            Body::Acknowledge(scheduler::Acknowledge { task_id: task, uuid }) => {
                if let Some(agent) = self.tasks.acknowledge(&task, &uuid, &mut self.stream, scene.now) {
                    scene.agents.order(agent, Order::Acknowledge { framework, task, uuid });
                }
            }
            Body::Message(ToExecutor { agent_id, executor_id: executor, data }) => {
                let agent =
                    scene.agents.find(&agent_id).filter(|&agent| scene.backlog(agent, io) < BACKLOG_BYTES);
                if let Some((agent, data)) = agent.zip(data) {
                    scene.agents.order(agent, Order::Message { framework, executor, data });
                }
            }
            Body::Shutdown(ToExecutor { agent_id, executor_id: executor, .. }) => {
                if let Some(agent) = scene.agents.find(&agent_id) {
                    scene.agents.order(agent, Order::Shutdown { framework, executor });
                }
            }
            Body::Request | Body::Subscribe(_) | Body::Teardown => {}
        }
        let too_many = || {
            Refusal(
                StatusCode::SERVICE_UNAVAILABLE,
                "too many tasks wait to be reconciled; read the answers first".into(),
            )
        };
        has_room.then_some(()).ok_or_else(too_many)
    }

    /// Whether what an agent brings from an earlier stay is still wanted. Others than those that are aware of
    /// partitions were told that it is lost.
    pub fn wants_back(&self, agent: &Id, scene: &Scene<'_>) -> bool {
        self.standing != Standing::TornDown
            && (self.stream.is_partition_aware || !scene.agents.was_lost(agent))
    }

    /// Returns whether it has taken the task, which it doesn't if another of that id runs. With no state, it is an executor.
    pub fn adopt(
        &mut self,
        agent: AgentId,
        facts: Arc<Facts>,
        state: Option<State>,
        scene: &mut Scene<'_>,
    ) -> bool {
        let (place, Some(host)) = (Place { agent, is_leased: false }, scene.agents.all.get_mut(&agent))
        else {
            return false;
        };
        let old = self.tasks.all.get(&facts.id).map(|task| task.shown.state).filter(|_| state.is_some());
        if old.is_some_and(|old| old != State::Unreachable) {
            return false;
        }
        if !state.is_some_and(State::is_final) {
            host.taken += &facts.needs;
        }
        let Some(state) = state else {
            return self.executors.insert((agent, facts.id.clone()), (facts, place)).is_none();
        };
        if old.is_some() && !state.is_final() {
            let (task, agent, reason) = (&facts.id, Some(&host.id), Reason::Reconciliation);
            self.stream
                .tell(Verdict { task, agent, state, reason, message: "its agent is back" }, scene.time);
        }
        self.tasks.add(facts, (host.id.clone(), place), state, scene.time);
        true
    }

    /// An agent has said all that it has, so any other task that was there is gone.
    pub fn on_agent_ready(&mut self, name: &str, scene: &mut Scene<'_>) {
        let was_there = |agent: &Id| agent.value.rsplit_once("-S").is_some_and(|(it, _)| it == name);
        let stays = format!("{name}-S");
        let missed = self.tasks.on_agents(&stays).map(|task| &task.shown);
        let gone = missed.filter(|task| task.state == State::Unreachable && was_there(&task.agent));
        for id in Vec::from_iter(gone.map(|task| task.facts.id.clone())) {
            self.declare(
                &id,
                State::Gone,
                Reason::AgentRestarted,
                "its agent has come back without it",
                scene,
            );
        }
    }

    pub fn on_update(&mut self, agent: AgentId, update: Arc<Update>, scene: &mut Scene<'_>) {
        let Some(task) = self.tasks.all.get(&update.task).filter(|task| task.place.agent == agent) else {
            return acknowledge(self.key(), agent, &update, scene);
        };
        if update.state.is_final() && !task.shown.state.is_final() {
            *scene.ended.entry(update.state).or_default() += 1;
            free(&mut self.offers, &task.shown.facts, task.place, scene);
        }
        if self.standing != Standing::TornDown {
            return self.tasks.on_update(update, &mut self.stream, (scene.now, scene.time));
        }
        // This stands for its earlier updates too.
        acknowledge(self.key(), agent, &update, scene);
        if update.state.is_final() {
            self.tasks.complete(&update.task, update.state);
        }
    }

    /// Mesos promises no message its arrival.
    pub fn on_message(&mut self, agent_id: &Id, executor_id: &Id, data: &Raw) {
        if !self.stream.is_behind() {
            self.stream.send(&Event::Message { message: FromExecutor { agent_id, executor_id, data } });
        }
    }

    pub fn on_executor_ended(
        &mut self,
        (agent, agent_id): (AgentId, &Id),
        (id, serial): (Id, u64),
        status: i32,
        scene: &mut Scene<'_>,
    ) {
        let Entry::Occupied(known) = self.executors.entry((agent, id)) else { return };
        // The end of one that was not taken back may cross the launch of its successor.
        if known.get().0.serial != serial {
            return;
        }
        let (facts, place) = known.remove();
        free(&mut self.offers, &facts, place, scene);
        self.stream.send(&Event::Failure {
            failure: Failure { agent_id, executor_id: Some(&facts.id), status: Some(status) },
        });
    }

    pub fn on_agent_lost(&mut self, (agent, agent_id): (AgentId, &Id), scene: &mut Scene<'_>) {
        self.rescind(agent, |_| true, scene);
        self.offers.on_agent_lost(agent, scene);
        for executor in executors_on(&self.executors, agent) {
            self.executors.remove(&(agent, executor));
        }
        let there = self.tasks.on_agents(&agent_id.value).filter(|task| task.place.agent == agent);
        let lost = there.filter(|task| !task.shown.state.is_final());
        for id in Vec::from_iter(lost.map(|task| task.shown.facts.id.clone())) {
            self.declare(&id, State::Unreachable, Reason::AgentRemoved, "its agent is lost", scene);
        }
        self.stream.send(&Event::Failure { failure: Failure { agent_id, executor_id: None, status: None } });
    }

    pub fn rescind(&mut self, agent: AgentId, is_it: impl Fn(&Offer) -> bool, scene: &mut Scene<'_>) {
        let numbers = self.offers.withdraw_on(agent, is_it, scene);
        self.tell_rescinded(numbers);
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let away = if let Standing::AwayUntil(end) = self.standing { Some(end) } else { None };
        let soonest = if self.stream.is_behind() { now + BACKLOG_PAUSE } else { now };
        let [updates, answers] =
            [self.tasks.next_deadline(), self.reconciliation.due].map(|due| Some(due?.max(soonest)));
        let teardown = self.teardown.as_ref().map(|_| now);
        [away, self.offers.next_deadline(now), updates, answers, teardown].into_iter().flatten().min()
    }

    pub fn step(&mut self, contention: Contention<'_>, scene: &mut Scene<'_>) {
        let news = self.offers.step(contention, scene);
        self.tell_rescinded(news.rescinded);
        let offer = |number: u64| {
            let Offer { agent: id, bag, .. } = self.offers.open.get(&number)?;
            let (agent, role) = (scene.agents.all.get(id)?, self.card.info.fields.role());
            Some(scheduler::Offer {
                id: self.offers.id(number),
                framework_id: &self.card.key.1,
                agent_id: &agent.id,
                hostname: &agent.name,
                allocation_info: Allocation { role: role.into() },
                resources: bag.list(Some(role)),
                attributes: agent.attributes.as_deref(),
                executor_ids: executors_on(&self.executors, *id),
            })
        };
        if !news.made.is_empty() {
            let offers = scheduler::Offers { offers: news.made.into_iter().filter_map(offer).collect() };
            self.stream.send(&Event::Offers { offers });
        }
        if let Some(teardown) = self.teardown.take() {
            self.teardown = teardown.step(&self.card.key, &mut self.tasks, &self.executors, scene);
        }
        self.tasks.step(&mut self.stream, scene.now);
        for task in self.reconciliation.step(&self.tasks, &mut self.stream, scene) {
            self.kill(task, scene);
        }
    }

    pub fn task_count(&self) -> usize {
        self.tasks.all.len()
    }

    pub fn activity(&self, scene: &Scene<'_>) -> Activity {
        let id_of = |agent| scene.agents.all.get(&agent).map(|it| it.id.clone()).unwrap_or_default();
        Activity {
            framework: self.card.clone(),
            is_connected: self.standing == Standing::Subscribed,
            is_completed: self.standing == Standing::TornDown,
            registered: self.registered,
            offers: self
                .offers
                .open
                .iter()
                .map(|(&at, it)| (self.offers.id(at), id_of(it.agent), it.bag.clone()))
                .collect(),
            executors: self
                .executors
                .values()
                .map(|(facts, place)| (id_of(place.agent), facts.clone()))
                .collect(),
            tasks: self.tasks.all.values().map(|task| task.shown.clone()).collect(),
            completed_tasks: self.tasks.completed.iter().rev().cloned().collect(),
        }
    }

    fn key(&self) -> &Key {
        &self.card.key
    }

    fn accept(
        &mut self,
        offers: &[Id],
        tasks: Vec<Parsed<TaskInfo>>,
        refusal: Duration,
        io: &Io,
        scene: &mut Scene<'_>,
    ) {
        let (mut taken, mut has_launched) = (self.offers.take(offers, scene), false);
        for task in tasks {
            let (id, agent_id) = (task.fields.task_id.clone(), task.fields.agent_id.clone());
            let dropped = |why: &str| Err((State::Dropped, Reason::InvalidOffers, why.into()));
            let launched = match &mut taken {
                None => {
                    dropped("an offer was used, rescinded or never made, or the offers are of several agents")
                }
                Some((agent, _)) if scene.backlog(*agent, io) >= BACKLOG_BYTES => {
                    dropped("too much data is on its way to its agent")
                }
                Some((agent, left)) => self
                    .launch(task, *agent, left, scene)
                    .map_err(|why| (State::Error, Reason::TaskInvalid, why)),
            };
            has_launched |= launched.is_ok();
            if let Err((state, reason, message)) = launched {
                *scene.ended.entry(state.for_framework(self.stream.is_partition_aware)).or_default() += 1;
                self.stream.tell(
                    Verdict { task: &id, agent: Some(&agent_id), state, reason, message: &message },
                    scene.time,
                );
            }
        }
        if let Some((agent, left)) = taken {
            self.offers.refuse(agent, &left, refusal, has_launched, scene);
        }
    }

    /// Takes what the task needs from `left`. The error is for the framework.
    fn launch(
        &mut self,
        task: Parsed<TaskInfo>,
        agent: AgentId,
        left: &mut Bag,
        scene: &mut Scene<'_>,
    ) -> Result<(), String> {
        let TaskInfo { name, task_id, agent_id, executor, .. } = &task.fields;
        let (needs, process) = (task.fields.needs()?, task.fields.process()?);
        match () {
            () if scene.agents.find(agent_id) != Some(agent) => {
                return Err("its agent_id is not that of the offer".into());
            }
            () if self.tasks.all.contains_key(task_id) => {
                return Err(format!("the task id {task_id} is in use"));
            }
            () if self.tasks.all.len() >= MOST_TASKS => {
                return Err(format!("the framework has {MOST_TASKS} tasks; acknowledge their updates"));
            }
            () => {}
        }
        let executor = executor.as_ref().map(|it| &it.fields);
        let new_executor = match executor.map(|it| (it, self.executors.get(&(agent, it.executor_id.clone()))))
        {
            Some((given, Some((known, _)))) if given.digest() != known.digest => {
                return Err(format!("the executor {} runs there with another ExecutorInfo", known.id));
            }
            Some((given, None)) => {
                Some(Facts::of_executor(given, u64::from_be_bytes(kaon_runtime::tls::random()))?)
            }
            _ => None,
        };
        let shares_port =
            |executor: &Facts| needs.ports.iter().any(|ports| executor.needs.ports.overlaps(ports));
        if new_executor.as_ref().is_some_and(shares_port) {
            return Err("it names a port that its executor names too".into());
        }
        let mut all = needs.clone();
        new_executor.iter().for_each(|executor| all += &executor.needs);
        // A task of an executor that runs already starts no process.
        if let Some(user) =
            scene.users.named(&self.key().0).filter(|_| executor.is_none() || new_executor.is_some())
            && user.escapes_quota(all.firm + all.revocable)
        {
            return Err(format!(
                "{}'s quota is {}, so it must have a `mem` resource",
                user.info.name, user.quota
            ));
        }
        if !left.covers(&all) {
            return Err(format!("it needs {}, and the offer has {} left", all.summary(), left.summary()));
        }
        *left -= &all;
        let (place, starts_executor) =
            (Place { agent, is_leased: true }, new_executor.as_ref().map(|it| it.serial));
        self.executors
            .extend(new_executor.map(|facts| ((agent, facts.id.clone()), (Arc::new(facts), place))));
        let facts = Facts::of_task(task_id, name, needs, executor);
        self.tasks.add(Arc::new(facts), (agent_id.clone(), place), State::Staging, scene.time);
        let mut template = Arc::new(process.template);
        scene.jobs.catalog.pin(&mut template);
        let pinned = template.container.as_ref().map(|it| it.pinned.clone()).unwrap_or_default();
        let (framework, claims) = (self.card.clone(), self.offers.claims.map(|claim| claim.0));
        scene.agents.order(
            agent,
            Order::Launch(Box::new(Launch { framework, claims, task, starts_executor, pinned })),
        );
        Ok(())
    }

    fn kill(&self, TaskRef { task_id, kill_policy, .. }: TaskRef, scene: &mut Scene<'_>) {
        let (agent, grace) = (self.tasks.all[&task_id].place.agent, kill_policy.and_then(|it| it.grace()));
        scene.agents.order(agent, Order::Kill { framework: self.key().clone(), task: task_id, grace });
    }

    /// Says what has become of a task that its agent can't speak for.
    fn declare(&mut self, id: &Id, state: State, reason: Reason, message: &str, scene: &mut Scene<'_>) {
        self.tasks.drop_updates(id);
        let Some(task) = self.tasks.all.get_mut(id) else { return };
        (task.shown.state, task.shown.since) =
            (state.for_framework(self.stream.is_partition_aware), scene.time);
        let state = task.shown.state;
        self.stream
            .tell(Verdict { task: id, agent: Some(&task.shown.agent), state, reason, message }, scene.time);
        if state.is_final() || self.standing == Standing::TornDown {
            *scene.ended.entry(state).or_default() += 1;
            self.tasks.complete(id, state);
        }
    }

    fn tell_rescinded(&mut self, numbers: Vec<u64>) {
        for offer_id in numbers.into_iter().map(|number| self.offers.id(number)) {
            self.stream.send(&Event::Rescind { rescind: scheduler::Rescind { offer_id } });
        }
    }
}

fn executors_on(all: &Executors, agent: AgentId) -> Vec<Id> {
    let there = all.range((agent, Id::default())..).take_while(|((there, _), _)| *there == agent);
    there.map(|((_, id), _)| id.clone()).collect()
}

/// In the name of a framework that is gone, or doesn't know the task.
pub(super) fn acknowledge(framework: &Key, agent: AgentId, update: &Update, scene: &mut Scene<'_>) {
    let (framework, task, uuid) = (framework.clone(), update.task.clone(), update.uuid.clone());
    scene.agents.order(agent, Order::Acknowledge { framework, task, uuid });
}

fn free(offers: &mut Offers, facts: &Facts, Place { agent, is_leased }: Place, scene: &mut Scene<'_>) {
    scene.agents.give_back(agent, &facts.needs);
    if is_leased {
        offers.on_freed(agent, &facts.needs, scene);
    }
}
