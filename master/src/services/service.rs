//! One service: its versions, its instances, and how far it is from what it is meant to be.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kaon_schema::message::{
    AgentInfo, ApplyService, ControlService, EndRun, Health, Instance, InstanceState, Kill, Returned,
    ServiceInfo, ServiceState, ServiceVerb, ServiceVersion,
};
use kaon_schema::{AgentId, ClaimId, InvalidJob, JobId, LeaseId, Message, Supervision, limits};

use super::holdings::{Holdings, Wish};
use super::ports::{FixedPorts, Held};
use super::rollout::{self, Key, Placed};
use super::{Deed, tell};
use crate::blobs::service::Catalog;
use crate::cluster::agent_table::AgentTable;
use crate::store::LoadedService;
use crate::store::rows::{Course, Kind, Owner, ServicePart};
use crate::users::{User, UserId, Users};

/// How long a new instance waits for room beside the old one.
const ROOM_PATIENCE: Duration = Duration::from_secs(2);
/// And how long in its place, before the update halts.
const GAP_PATIENCE: Duration = Duration::from_secs(10);
/// How long a port is kept for the successor of an instance that has stopped. It outlasts the wait before a halt.
const PORT_PATIENCE: Duration = Duration::from_secs(15);
/// The most of a frame that a service's members may take.
const MEMBERS_BYTES: usize = limits::FRAME_BYTES * 3 / 4;

/// Returns the service's name.
pub(super) fn check(apply: &ApplyService) -> Result<&str, InvalidJob> {
    apply.template.check()?;
    match apply.template.service.as_ref().filter(|_| !apply.template.executor) {
        _ if !apply.needs.is_valid() => Err(InvalidJob::Needs),
        _ if apply.instances > Some(limits::INSTANCES) => Err(InvalidJob::Instances),
        _ if apply.definition.len() > limits::DEFINITION_BYTES => Err(InvalidJob::Malformed),
        Some(supervision) => Ok(&supervision.name),
        None => Err(InvalidJob::Malformed),
    }
}

/// What a service steps in.
#[derive(Clone, Copy)]
pub(super) struct Surroundings<'a> {
    /// Without this, it may have instances that it doesn't know of, and starts none.
    pub is_surveyed: bool,
    pub agent_table: &'a AgentTable,
    pub ports: &'a FixedPorts,
    pub now: Instant,
}

/// Why instances that have no slot can't go to some agents that suit them.
struct PortWait {
    /// As in `port 80 is held by service web on node-1`.
    cause: String,
    /// Whether that leaves no agent.
    is_everywhere: bool,
}

pub(super) struct Service {
    pub id: JobId,
    pub name: String,
    course: Course,
    /// Those that the course names.
    versions: BTreeMap<u32, ApplyService>,
    members: BTreeMap<Key, Placed>,
    /// The last of each index to stop, which says where its logs are.
    stopped: BTreeMap<u64, Placed>,
    pub holdings: Holdings,
    /// How many instances lack a slot, and since when none has been found.
    unplaced: Option<(usize, Instant)>,
    is_cramped: bool,
    /// Whether an old instance was stopped ahead of its successor, and no slot has been found since.
    has_gap: bool,
    /// The ports that it keeps for the successors of instances that it has stopped, and until when. A service that
    /// waits for one would otherwise take it in the middle of an update or a move.
    kept_ports: BTreeMap<(u32, AgentId), Instant>,
    port_wait: Option<PortWait>,
    /// Whether it has an instance on an agent that is draining.
    pub would_move: bool,
    /// When it next has to step.
    pub due: Option<Instant>,
}

impl Service {
    /// It has no version until it is applied.
    pub fn new(id: JobId, name: String, owner: String) -> Self {
        let (versions, members, stopped, holdings, unplaced, is_cramped, has_gap) = Default::default();
        Self {
            id,
            name,
            course: Course { instances: 1, owner: Owner(owner), ..Course::default() },
            versions,
            members,
            stopped,
            holdings,
            unplaced,
            is_cramped,
            has_gap,
            kept_ports: BTreeMap::new(),
            port_wait: None,
            would_move: false,
            due: None,
        }
    }

    pub fn load(id: JobId, LoadedService { course, versions }: LoadedService) -> Option<Self> {
        let read = |number: u32| match kaon_schema::decode(versions.get(&number)?) {
            Ok(Message::ApplyService(apply)) if check(&apply).is_ok() => Some((number, apply)),
            _ => None,
        };
        let versions: BTreeMap<_, _> =
            course.stable.into_iter().chain([course.target]).map(read).collect::<Option<_>>()?;
        let name = check(&versions[&course.target]).ok()?.to_owned();
        (course.instances <= limits::INSTANCES).then(|| Self {
            course,
            versions,
            ..Self::new(id, name, String::new())
        })
    }

    pub fn owner(&self) -> &str {
        &self.course.owner.0
    }

    pub fn apply(&mut self, mut apply: ApplyService, now_us: u64, deeds: &mut Vec<Deed>) {
        let instances = apply.instances.take().unwrap_or(self.course.instances);
        let newest = self.versions.get(&self.course.target);
        let is_same =
            newest.is_some_and(|it| *it == numbered(apply.clone(), self.course.target, made_us(it)));
        let target = if is_same { self.course.target } else { self.add_version(apply, now_us, deeds) };
        self.steer(Course { instances, is_stopped: false, target, halt: None, ..self.course.clone() }, deeds);
    }

    pub fn control(
        &mut self,
        control: &ControlService,
        catalog: &Catalog,
        now_us: u64,
        deeds: &mut Vec<Deed>,
    ) {
        let mut course = Course { is_stopped: false, ..self.course.clone() };
        match control.verb {
            ServiceVerb::Scale => course.instances = control.instances,
            ServiceVerb::Restart if control.version == course.target => {
                let mut again = self.versions[&course.target].clone();
                catalog.pin(&mut again.template);
                (course.target, course.halt) = (self.add_version(again, now_us, deeds), None);
            }
            ServiceVerb::Restart => return,
            ServiceVerb::Stop | ServiceVerb::Remove => course.is_stopped = true,
            ServiceVerb::Resume => {}
            ServiceVerb::EndRuns => {
                let runs = BTreeMap::from_iter(control.runs.iter().map(|run| ((run.index, run.lease), run)));
                let order = |(key, &run)| Some(tell(self.members.get(key)?.agent, EndRun::clone(run)));
                return deeds.extend(runs.iter().filter_map(order));
            }
        }
        self.steer(course, deeds);
    }

    pub fn remove(mut self, ports: &mut FixedPorts, deeds: &mut Vec<Deed>) {
        for (&(index, lease), member) in &self.members {
            ports.add_orphan(lease, index, member.agent, member.info.fixed_ports.clone());
        }
        deeds.push(Deed::Write(Kind::Service.delete(&[self.id.0])));
        Vec::from_iter(self.members.keys().copied()).into_iter().for_each(|key| self.stop(key, deeds));
        self.holdings.close(deeds);
    }

    pub fn on_instance(&mut self, agent: AgentId, mut info: Instance) {
        let key = (info.index, info.lease);
        if info.state == InstanceState::Stopped {
            self.members.remove(&key);
            info.health = Health::Unknown;
            self.stopped
                .extend((key.0 < limits::INSTANCES.into()).then_some((key.0, Placed { agent, info })));
            return;
        }
        if info.fixed_ports.is_empty() {
            // An agent of an older release doesn't say.
            info.fixed_ports = self.versions.get(&info.version).map(fixed_ports).unwrap_or_default();
        }
        // It may have crossed the order to stop.
        if self.members.get(&key).is_some_and(|known| known.agent == agent && known.is_stopping()) {
            info.state = InstanceState::Stopping;
        }
        let known = self.members.get(&key).filter(|known| known.info.restarts == info.restarts);
        info.since_us = known.map_or(0, |known| known.info.since_us);
        self.members.insert(key, Placed { agent, info });
    }

    /// Gives a time to the runs that are new.
    pub fn date_runs(&mut self, now_us: u64) {
        self.members.values_mut().filter(|it| it.info.since_us == 0).for_each(|it| it.info.since_us = now_us);
    }

    pub fn on_returned(&mut self, agent: AgentId, Returned { lease, indexes, .. }: &Returned) {
        for key in indexes.iter().map(|&index| (index, *lease)) {
            self.members.extract_if(key..=key, |_, member| member.agent == agent).for_each(drop);
        }
    }

    /// Returns whether it had anything there.
    pub fn on_agent_lost(&mut self, agent: AgentId) -> bool {
        let lost =
            Vec::from_iter(self.members.values().filter(|it| it.agent == agent).map(|it| it.info.clone()));
        let kept_any = self.kept_ports.extract_if(.., |key, _| key.1 == agent).count() > 0;
        let had_any = self.holdings.on_agent_lost(agent) || !lost.is_empty() || kept_any;
        for info in lost {
            let (state, message) = (InstanceState::Stopped, "its agent was lost".into());
            self.on_instance(agent, Instance { state, message, ports: Vec::new(), ..info });
        }
        had_any
    }

    /// The fixed ports of its instances, and those that it keeps.
    pub fn held_ports(&self) -> Held {
        let used =
            self.members.values().flat_map(|it| it.info.fixed_ports.iter().map(|&port| (port, it.agent)));
        used.chain(self.kept_ports.keys().copied()).collect()
    }

    pub fn waits_for_port(&self) -> bool {
        self.port_wait.is_some()
    }

    /// Moves toward its course, and says when it next has to.
    pub fn step(
        &mut self,
        around @ Surroundings { is_surveyed, agent_table, now, .. }: Surroundings<'_>,
        new_claim: &mut dyn FnMut() -> ClaimId,
        deeds: &mut Vec<Deed>,
    ) -> Option<Instant> {
        self.leave_unfit_agents(agent_table, now, deeds);
        self.leave_taken_ports(around.ports, deeds);
        self.judge(deeds);
        let version = self.course.current();
        let description = &self.versions[&version];
        let ports = fixed_ports(description);
        // The old instance would keep a fixed port, or whole cores, from the new one.
        let stops_first = description.stops_first || description.template.exclusive || !ports.is_empty();
        let one_per_agent = description.one_per_agent || !ports.is_empty();
        let mut unable =
            BTreeSet::from_iter(unable_agents(description, agent_table).into_iter().flatten().copied());
        unable.extend(self.holdings.agents().filter(|&agent| agent_table.is_draining(agent)));
        if description.one_per_agent {
            unable.extend(self.members.values().map(|member| member.agent));
        }
        unable.extend(self.taken(&ports, around.ports).into_keys());
        self.would_move = self.members.values().any(|member| agent_table.is_draining(member.agent));
        let may_fit = agent_table.fitting(description.needs, &description.template.on) > 0;
        let (ignores_gaps, must_leave) =
            (self.is_cramped && !self.has_gap, |agent| may_fit && agent_table.is_draining(agent));
        let mut plan = rollout::plan(&self.course, &self.members, stops_first, ignores_gaps, must_leave);
        self.has_gap |= plan.opens_gap && is_surveyed;
        if !is_surveyed {
            plan.start.clear();
            plan.stop.retain(|key| key.0 >= self.course.wanted());
        }
        for key in plan.stop {
            let Placed { agent, info } = &self.members[&key];
            if key.0 < self.course.wanted() && !agent_table.is_draining(*agent) {
                self.kept_ports
                    .extend(info.fixed_ports.iter().map(|&port| ((port, *agent), now + PORT_PATIENCE)));
            }
            self.stop(key, deeds);
        }

        let mut used = BTreeMap::<LeaseId, u32>::new();
        self.members.keys().for_each(|key| *used.entry(key.1).or_default() += 1);
        let mut wish = Wish {
            service: self.id,
            user: UserId::of(self.owner()),
            version,
            description: &self.versions[&version],
            indexes: plan.start,
            one_per_agent,
            unable,
        };
        let placed = self.holdings.place(&mut wish, &mut used, deeds);
        for &(index, lease, agent) in &placed {
            let info = Instance {
                service: self.id,
                version,
                lease,
                index,
                agent: agent_table.name(agent).into(),
                fixed_ports: ports.clone(),
                ..Instance::default()
            };
            self.members.insert((index, lease), Placed { agent, info });
            // Any others stay kept, for the last good version, in case the update halts.
            for &port in &ports {
                self.kept_ports.remove(&(port, agent));
            }
        }
        let mut moving = plan.stop_for_move;
        if !moving.is_empty() && self.members.values().any(Placed::is_stopping) {
            // Those are for the instances that are moving already.
            wish.unable.extend(self.kept_ports.keys().map(|&(_, agent)| agent));
        }
        let destinations = self.holdings.idle_slots(&wish, &used);
        let unready = moving.split_off(moving.len().min(destinations.len()));
        for &agent in destinations.iter().take(moving.len()) {
            self.kept_ports.extend(ports.iter().map(|&port| ((port, agent), now + PORT_PATIENCE)));
        }
        wish.indexes.extend(unready.iter().map(|key| key.0).filter(|_| is_surveyed));
        let forgiveness = self.holdings.settle(&wish, &used, new_claim, now, deeds);

        // What is stopping will leave room, and where no agent is large enough none can be made.
        let unplaced = BTreeSet::from_iter(wish.indexes);
        moving.into_iter().for_each(|key| self.stop(key, deeds));
        self.renew_kept_ports(unplaced.is_empty(), now);
        self.port_wait = if unplaced.is_empty() { None } else { self.explain_port_wait(&ports, around) };
        let is_stuck = placed.is_empty() && !self.members.values().any(Placed::is_stopping);
        let since = self.unplaced.filter(|_| is_stuck).map_or(now, |(_, since)| since);
        self.unplaced = (!unplaced.is_empty()).then_some((unplaced.len(), since));
        self.is_cramped = since + ROOM_PATIENCE <= now;
        self.has_gap &= placed.is_empty() || plan.opens_gap;
        if self.has_gap && self.course.is_updating() && since + GAP_PATIENCE <= now {
            let cause = self.port_wait.as_ref().map(|it| format!(": {}", it.cause)).unwrap_or_default();
            let halt = Some(format!(
                "there is no room for version {version}, even in an old instance's place{cause}"
            ));
            self.steer(Course { halt, ..self.course.clone() }, deeds);
            return Some(now);
        }
        let in_the_way = plan.in_the_way.into_iter().filter(|key| unplaced.contains(&key.0));
        for key in Vec::from_iter(in_the_way.filter(|_| self.is_cramped && may_fit)) {
            self.stop(key, deeds);
            self.has_gap = true;
        }
        let next_look = self.unplaced.map(|_| if self.is_cramped { now } else { since } + ROOM_PATIENCE);
        let kept_until = self.kept_ports.values().copied();
        next_look.into_iter().chain(forgiveness).chain(kept_until).min()
    }

    /// Without its members.
    pub fn info(
        &self,
        caller: &User,
        users: &Users,
        agent_table: &AgentTable,
        is_unsurveyed: bool,
    ) -> ServiceInfo {
        let (course, ApplyService { template, needs, one_per_agent, .. }) =
            (&self.course, &self.versions[&self.course.current()]);
        let state = match () {
            () if course.is_stopped => ServiceState::Stopped,
            () if course.halt.is_some() => ServiceState::Halted,
            () if self.is_complete() => ServiceState::Running,
            () if course.is_updating() => ServiceState::Updating,
            () => ServiceState::Deploying,
        };
        let port_cause = self.port_wait.as_ref().map(|it| format!("; {}", it.cause)).unwrap_or_default();
        let note = match (&course.halt, self.unplaced) {
            _ if course.is_stopped => None,
            (None, _) if state == ServiceState::Running => self
                .would_move
                .then(|| format!("an instance stays on a draining agent until another has room for it{port_cause}")),
            (Some(halt), _) => Some(halt.clone()),
            _ if is_unsurveyed => Some("the master has restarted, and waits for its agents to report".into()),
            (None, Some((count, _))) if self.port_wait.as_ref().is_some_and(|it| it.is_everywhere) => Some(
                format!("no agent has the port free for {count} of its instances{port_cause}; start another agent, or free the port"),
            ),
            (None, unplaced) => {
                agent_table.why_unfit("instance", *needs, &template.on).map(|it| it.message).or_else(|| {
                    let (count, _) = unplaced.filter(|_| self.is_cramped)?;
                    let apart = if *one_per_agent { " and on an agent with no other" } else { "" };
                    let owner = users.named(self.owner()).filter(|owner| !owner.quota.is_unlimited());
                    let within = owner.map(|it| format!(", within {}'s quota of {}", it.info.name, it.quota));
                    let within = within.unwrap_or_default();
                    Some(format!(
                        "there is no room yet for {count} of its instances, of {needs} each{apart}{within}{port_cause}"
                    ))
                })
            }
        };
        let is_open_to_caller = caller.may_use(self.owner());
        let version = |(&number, it): (&u32, &ApplyService)| ServiceVersion {
            number,
            made_us: made_us(it),
            is_good: course.stable == Some(number),
            definition: if is_open_to_caller { it.definition.clone() } else { String::new() },
        };
        ServiceInfo {
            service: self.id,
            name: self.name.clone(),
            state,
            version: course.target,
            instances: course.wanted() as u32,
            running: self.members.values().filter(|member| member.is_running()).count() as u32,
            needs: *needs,
            command: template.shown(),
            image: template.container.as_ref().map(|container| container.image.clone()).unwrap_or_default(),
            note: note.unwrap_or_default(),
            members: Vec::new(),
            user: self.owner().into(),
            versions: self.versions.iter().map(version).collect(),
            is_open_to_caller,
        }
    }

    pub fn members(&self, agent_table: &AgentTable) -> Vec<Instance> {
        let has_successor = |it: &Placed| {
            self.of_index(it.info.index)
                .any(|later| later.info.agent == it.info.agent || agent_table.get(it.agent).is_none())
        };
        let mut members = Vec::from_iter(
            self.stopped.values().filter(|it| !has_successor(it)).chain(self.members.values()),
        );
        members.sort_by_key(|member| member.info.index);
        let mut bytes = 0;
        let fits = |it: &Instance| {
            bytes += 136 + it.message.len() + it.agent.len() + 4 * (it.ports.len() + it.fixed_ports.len());
            bytes < MEMBERS_BYTES
        };
        members.into_iter().map(|member| member.info.clone()).take_while(fits).collect()
    }

    /// Whether it has what it is meant to have, and nothing else but what is stopping.
    fn is_complete(&self) -> bool {
        let mut live = self.members.values().filter(|member| !member.is_stopping());
        let is_right = |it: &Placed, index| {
            it.is_running() && (it.info.index, it.info.version) == (index, self.course.target)
        };
        (0..self.course.wanted()).all(|index| live.next().is_some_and(|it| is_right(it, index)))
            && live.next().is_none()
    }

    /// Whether it is complete but for the instances that there is no room for.
    fn has_replaced_all(&self) -> bool {
        let mut live = self.members.values().filter(|member| !member.is_stopping()).peekable();
        let may_be_short = self.is_cramped && !self.has_gap;
        live.peek().is_some()
            && (self.is_complete()
                || (may_be_short && live.all(|it| it.is_running() && it.info.version == self.course.target)))
    }

    /// The ids of the imported images of its versions.
    pub fn images(&self) -> impl Iterator<Item = &str> {
        self.versions.values().filter_map(|version| Some(&*version.template.container.as_ref()?.pinned))
    }

    fn of_index(&self, index: u64) -> impl Iterator<Item = &Placed> {
        self.members.range((index, LeaseId(0))..=(index, LeaseId(u64::MAX))).map(|(_, member)| member)
    }

    /// The agents where one of these ports is held, by one of its own instances too. See [`FixedPorts::taken`].
    fn taken<'a>(&'a self, ports: &[u32], all: &'a FixedPorts) -> BTreeMap<AgentId, (u32, Option<&'a str>)> {
        let mut taken = BTreeMap::new();
        for member in self.members.values() {
            let shared = member.info.fixed_ports.iter().find(|port| ports.contains(port));
            taken.extend(shared.map(|&port| (member.agent, (port, Some(&*self.name)))));
        }
        taken.extend(all.taken(ports, self.id));
        taken
    }

    fn explain_port_wait(&self, ports: &[u32], around: Surroundings<'_>) -> Option<PortWait> {
        let (agent_table, description) = (around.agent_table, &self.versions[&self.course.current()]);
        let suits = |info: &AgentInfo| {
            info.resources.covers(description.needs) && info.meets(&description.template.on)
        };
        let mut taken = self.taken(ports, around.ports);
        taken.retain(|&agent, _| {
            !agent_table.is_draining(agent) && agent_table.get(agent).is_some_and(|it| suits(&it.info))
        });
        let (&agent, &(port, holder)) =
            taken.iter().min_by_key(|(_, (_, holder))| *holder == Some(&self.name))?;
        let holder = match holder {
            Some(name) if name == self.name => "another of its instances".into(),
            Some(name) => format!("service {name}"),
            None => "a removed service that is still stopping".into(),
        };
        let elsewhere = match taken.len() - 1 {
            0 => String::new(),
            1 => ", and is taken on 1 other agent".into(),
            count => format!(", and is taken on {count} other agents"),
        };
        Some(PortWait {
            cause: format!("port {port} is held by {holder} on {}{elsewhere}", agent_table.name(agent)),
            is_everywhere: taken.len() >= agent_table.fitting(description.needs, &description.template.on),
        })
    }

    /// Their time runs from when the last instance has stopped.
    fn renew_kept_ports(&mut self, has_placed_all: bool, now: Instant) {
        if self.course.wanted() == 0 {
            self.kept_ports.clear();
        } else if self.members.values().any(|it| it.is_stopping() || it.info.state == InstanceState::Starting)
        {
            self.kept_ports.values_mut().for_each(|until| *until = now + PORT_PATIENCE);
        } else {
            self.kept_ports.retain(|_, until| !has_placed_all && now < *until);
        }
    }

    /// Stops an instance that keeps failing beside another holder of its port, as an older master may have left it.
    fn leave_taken_ports(&mut self, all: &FixedPorts, deeds: &mut Vec<Deed>) {
        let is_failing =
            |it: &Placed| it.info.state == InstanceState::Backoff && !it.info.fixed_ports.is_empty();
        for key in Vec::from_iter(self.members.iter().filter(|(_, it)| is_failing(it)).map(|(&key, _)| key)) {
            let Placed { agent, info } = &self.members[&key];
            let shares_port = |(other_key, other): (&Key, &Placed)| {
                (other.agent == *agent && *other_key != key && !other.is_stopping())
                    && other.info.fixed_ports.iter().any(|port| info.fixed_ports.contains(port))
            };
            if self.members.iter().any(shares_port)
                || all.taken(&info.fixed_ports, self.id).contains_key(agent)
            {
                self.stop(key, deeds);
            }
        }
    }

    fn leave_unfit_agents(&mut self, agent_table: &AgentTable, now: Instant, deeds: &mut Vec<Deed>) {
        let version = self.course.current();
        let is_stuck = |it: &Placed| {
            it.info.cant_start && it.info.version == version && it.info.state == InstanceState::Backoff
        };
        let stuck = self.members.iter().filter(|(_, it)| is_stuck(it)).map(|(&key, it)| (key, it.agent));
        for (key, agent) in Vec::from_iter(stuck) {
            let description = &self.versions[&version];
            let unable = unable_agents(description, agent_table);
            let fitting = agent_table.fitting(description.needs, &description.template.on);
            let fitting = fitting.saturating_sub(unable.map_or(0, BTreeSet::len));
            if unable.is_some_and(|it| it.contains(&agent))
                || self.holdings.avoid(version, agent, fitting, now)
            {
                self.stop(key, deeds);
            }
        }
    }

    /// Notes that the newest version has proved good, or bad.
    fn judge(&mut self, deeds: &mut Vec<Deed>) {
        let mut course = self.course.clone();
        let mut newest =
            self.members.values().filter(|it| it.info.version == course.target && !it.is_stopping());
        let has_failed = |it: &&Placed| it.info.state == InstanceState::Backoff || it.info.restarts > 0;
        if course.stable.is_none() {
            course.stable = newest.any(Placed::is_running).then_some(course.target);
        } else if course.is_updating() && !course.is_stopped {
            match newest.find(has_failed) {
                Some(Placed { info: Instance { index, agent, message, .. }, .. }) => {
                    course.halt = Some(format!(
                        "instance {index} of version {} failed on {agent}: {message}",
                        course.target
                    ));
                }
                None if self.has_replaced_all() => course.stable = Some(course.target),
                None => {}
            }
        }
        self.steer(course, deeds);
    }

    fn stop(&mut self, key: Key, deeds: &mut Vec<Deed>) {
        if let Some(member) = self.members.get_mut(&key).filter(|member| !member.is_stopping()) {
            member.info.state = InstanceState::Stopping;
            deeds.push(tell(member.agent, Kill { lease: key.1, gently: true, index: Some(key.0) }));
        }
    }

    fn add_version(&mut self, apply: ApplyService, now_us: u64, deeds: &mut Vec<Deed>) -> u32 {
        let number = self.course.target.saturating_add(1);
        // Marathon's API names a version by its millisecond.
        let earliest_us = self.versions.values().map(|it| made_us(it).saturating_add(1000)).max();
        let version = numbered(apply, number, now_us.max(earliest_us.unwrap_or(0)));
        let frame = kaon_schema::encode(&version.clone().into());
        deeds.push(Deed::Write(Kind::Service.put(&[self.id.0, number.into()], &ServicePart::Version(frame))));
        self.versions.insert(number, version);
        number
    }

    fn steer(&mut self, course: Course, deeds: &mut Vec<Deed>) {
        if course != self.course {
            if course.current() != self.course.current() {
                (self.unplaced, self.is_cramped) = (None, false);
            }
            let unnamed = self
                .versions
                .extract_if(.., |&number, _| number != course.target && Some(number) != course.stable);
            deeds.extend(
                unnamed.map(|(number, _)| Deed::Write(Kind::Service.delete(&[self.id.0, number.into()]))),
            );
            deeds.push(Deed::Write(Kind::Service.put(&[self.id.0, 0], &ServicePart::Course(course.clone()))));
            self.course = course;
        }
    }
}

/// Those that run no containers, for a version that has one. If that is all of them, they may say so themselves.
fn unable_agents<'a>(
    description: &ApplyService,
    agent_table: &'a AgentTable,
) -> Option<&'a BTreeSet<AgentId>> {
    description.template.container.as_ref().and(agent_table.odd_ones_without_containers())
}

fn fixed_ports(version: &ApplyService) -> Vec<u32> {
    version.template.service.as_ref().map(Supervision::fixed_ports).unwrap_or_default()
}

fn made_us(version: &ApplyService) -> u64 {
    version.template.service.as_ref().map_or(0, |it| it.made_us)
}

fn numbered(mut apply: ApplyService, version: u32, made_us: u64) -> ApplyService {
    Arc::make_mut(&mut apply.template)
        .service
        .iter_mut()
        .for_each(|supervision| (supervision.version, supervision.made_us) = (version, made_us));
    apply
}
