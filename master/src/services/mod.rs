//! Services: which instances there should be, and where. No I/O. Agents restart them and check their health.
//!
//! The store has only what each service is meant to be. Where its instances are is learnt from the agents, so a master
//! that has restarted starts none until they have reported. [`rollout`] decides what to start and to stop, and
//! [`holdings`] finds the slots, on agents where [`ports`] has no other holder of its fixed ports.

mod holdings;
mod ports;
mod rollout;
mod service;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::time::{Duration, Instant};

use kaon_runtime::ConnId;
use kaon_schema::message::{
    ApplyService, AskServices, ControlService, Denial, Denied, Instance, InstanceState, Kill, LogPiece,
    ReadLog, ServiceList, ServiceVerb, UserInfo,
};
use kaon_schema::{AgentId, ClaimId, InvalidJob, JobId, Message, limits};

use self::ports::{FixedPorts, Held};
use self::service::{Service, Surroundings};
use crate::cluster::agent_table::{AgentTable, Member};
use crate::cluster::guests::Guests;
use crate::holders::dispatchers::{Effect, Jobs};
use crate::store::{Change, LoadedService};
use crate::users::{User, Users};

const SERVICES_PER_LIST: usize = 512;
const LOG_PATIENCE: Duration = Duration::from_secs(10);

/// What services need done.
pub(crate) enum Deed {
    Write(Change),
    /// This id is never to be given again.
    Retire(JobId),
    /// It waits for the writes ahead of it.
    Effect(Effect),
    Ask(AgentId, ReadLog),
    Answer(ConnId, Result<LogPiece, Denied>),
}

#[derive(Default)]
pub(crate) struct Services {
    all: BTreeMap<JobId, Service>,
    by_name: BTreeMap<String, JobId>,
    by_claim: BTreeMap<ClaimId, JobId>,
    changed: BTreeSet<JobId>,
    guests: Guests<JobId>,
    ports: FixedPorts,
    deadlines: BTreeSet<(Instant, JobId)>,
    /// Whether an agent has joined or changed its duty in this turn.
    supply_changed: bool,
    /// The services of an earlier start, for as long as agents that may have their instances are awaited.
    unsurveyed: BTreeSet<JobId>,
    /// By ticket, and so by deadline: who waits for a piece of a log, and from which agent.
    readers: BTreeMap<u64, (ConnId, AgentId, Instant)>,
    last_ticket: u64,
    pub deeds: Vec<Deed>,
}

impl Services {
    /// The error is a service that is damaged.
    pub fn load(loaded: BTreeMap<JobId, LoadedService>) -> Result<Self, JobId> {
        let mut services = Self::default();
        for (id, stored) in loaded {
            services.insert(Service::load(id, stored).ok_or(id)?);
            services.unsurveyed.insert(id);
        }
        Ok(services)
    }

    pub fn apply(
        &mut self,
        user: &User,
        users: &Users,
        mut apply: ApplyService,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        now_us: u64,
    ) -> Result<ServiceList, Denied> {
        let name =
            service::check(&apply).map_err(|invalid| Denied::new(Denial::Invalid, invalid))?.to_owned();
        user.check_quota(apply.needs)?;
        jobs.catalog.pin(&mut apply.template);
        if !self.by_name.contains_key(&name) {
            if self.all.len() >= limits::SERVICES {
                return Err(Denied::new(
                    Denial::Conflict,
                    format!("a cluster has at most {} services; remove one", limits::SERVICES),
                ));
            }
            let id = jobs.new_job_id();
            self.deeds.push(Deed::Retire(id));
            self.insert(Service::new(id, name.clone(), user.info.name.clone()));
        }
        self.change(user, users, &name, agent_table, |service, deeds| service.apply(apply, now_us, deeds))
    }

    pub fn control(
        &mut self,
        user: &User,
        users: &Users,
        control: &ControlService,
        jobs: &Jobs,
        agent_table: &AgentTable,
        now_us: u64,
    ) -> Result<ServiceList, Denied> {
        if control.instances > limits::INSTANCES {
            return Err(Denied::new(Denial::Invalid, InvalidJob::Instances));
        }
        let list = self.change(user, users, &control.name, agent_table, |service, deeds| {
            service.control(control, &jobs.catalog, now_us, deeds)
        })?;
        if control.verb == ServiceVerb::Remove
            && let Some(service) = self.by_name.remove(&control.name).and_then(|id| self.all.remove(&id))
        {
            self.by_claim.retain(|_, id| *id != service.id);
            self.guests.remove_guest(service.id);
            service.due.inspect(|&due| _ = self.deadlines.remove(&(due, service.id)));
            self.ports.set(service.id, &service.name, Held::new());
            service.remove(&mut self.ports, &mut self.deeds);
        }
        Ok(list)
    }

    /// Refuses a request for the logs of another's service, or to change it. One whose owner may no longer run tasks
    /// stays stopped.
    pub fn check_owner(&self, user: &User, users: &Users, request: &Message) -> Result<(), Denied> {
        let id = match request {
            Message::ApplyService(apply) => {
                apply.template.service.as_ref().and_then(|it| self.by_name.get(&it.name))
            }
            Message::ControlService(control) => self.by_name.get(&control.name),
            Message::ReadLog(read) => Some(&read.service),
            _ => None,
        };
        let check_account = |owner| match request {
            Message::ApplyService(apply) => check_account(owner, &apply.unix_user),
            _ => Ok(()),
        };
        let Some(service) = id.and_then(|id| self.all.get(id)) else { return check_account(user) };
        let what = format!("service {}", service.name);
        user.check_use(service.owner(), &what)?;
        match request {
            Message::ReadLog(_)
            | Message::ControlService(ControlService {
                verb: ServiceVerb::Stop | ServiceVerb::Remove, ..
            }) => Ok(()),
            _ => users.check_runner(service.owner(), what).and_then(check_account),
        }
    }

    pub fn stop_all_of(&mut self, owner: &str, jobs: &Jobs) {
        let stop = ControlService { verb: ServiceVerb::Stop, ..ControlService::default() };
        for service in self.all.values_mut().filter(|it| it.owner() == owner) {
            service.control(&stop, &jobs.catalog, 0, &mut self.deeds);
            self.changed.insert(service.id);
        }
    }

    pub fn list(
        &self,
        user: &User,
        users: &Users,
        AskServices { name, after }: &AskServices,
        agent_table: &AgentTable,
    ) -> Result<ServiceList, Denied> {
        let info = |id: &JobId| self.all[id].info(user, users, agent_table, self.unsurveyed.contains(id));
        if !name.is_empty() {
            let id = self.by_name.get(name).ok_or_else(|| no_service(name))?;
            let mut info = info(id);
            info.members = self.all[id].members(agent_table);
            return Ok(ServiceList { services: vec![info], last: true });
        }
        let later = self.by_name.range::<str, _>((Bound::Excluded(&**after), Bound::Unbounded));
        let (mut services, mut bytes) = (Vec::new(), 0);
        for info in later.map(|(_, id)| info(id)) {
            if services.len() == SERVICES_PER_LIST || bytes > limits::BATCH_BYTES {
                return Ok(ServiceList { services, last: false });
            }
            bytes += info.versions.iter().map(|it| it.definition.len()).sum::<usize>();
            services.push(info);
        }
        Ok(ServiceList { services, last: true })
    }

    pub fn read_log(
        &mut self,
        conn: ConnId,
        request: ReadLog,
        agent_table: &AgentTable,
        now: Instant,
    ) -> Result<(), Denied> {
        if !self.all.contains_key(&request.service) {
            return Err(Denied::new(Denial::NotFound, "the service has been removed"));
        }
        let agent = agent_table.named(&request.agent);
        let agent = agent.ok_or_else(|| {
            Denied::new(Denial::NotFound, format!("its agent, {:.200}, is not up", request.agent))
        })?;
        self.last_ticket += 1;
        self.readers.insert(self.last_ticket, (conn, agent, now + LOG_PATIENCE));
        self.deeds.push(Deed::Ask(agent, ReadLog { ticket: self.last_ticket, ..request }));
        Ok(())
    }

    /// The ids of the imported images that they have, and a service's name for each.
    pub fn images(&self) -> BTreeMap<String, String> {
        self.all.values().flat_map(|it| it.images().map(|id| (id.to_owned(), it.name.clone()))).collect()
    }

    pub fn concerns(&self, message: &Message) -> bool {
        match message {
            Message::Leased(leased) => self.by_claim.contains_key(&leased.claim),
            Message::Returned(returned) => {
                self.by_claim.contains_key(&returned.claim) || self.ports.has_orphan_in(returned.lease)
            }
            other => matches!(other, Message::Instances(_) | Message::LogPiece(_)),
        }
    }

    pub fn on_agent_message(&mut self, agent: &Member, message: Message) {
        match message {
            Message::Leased(leased) => {
                let Some(service) = self.of_claim(leased.claim) else { return };
                service.holdings.on_leased(agent.id, &leased);
                let id = service.id;
                self.guests.add(agent.id, id);
            }
            Message::Returned(returned) => {
                returned.indexes.iter().for_each(|&index| self.ports.remove_orphan(returned.lease, index));
                _ = self.of_claim(returned.claim).map(|it| it.on_returned(agent.id, &returned))
            }
            Message::Instances(news) => {
                news.instances.into_iter().for_each(|instance| self.on_instance(agent, instance))
            }
            Message::LogPiece(piece) => {
                let asked = self
                    .readers
                    .extract_if(piece.ticket..=piece.ticket, |_, reader| reader.1 == agent.id)
                    .next();
                self.deeds.extend(asked.map(|(_, (conn, ..))| Deed::Answer(conn, Ok(piece))));
            }
            _ => {}
        }
    }

    pub fn on_agent_joined(&mut self) {
        self.supply_changed = true;
    }

    pub fn on_duty_changed(&mut self, agent: AgentId) {
        self.supply_changed = true;
        self.changed.extend(self.guests.of(agent));
    }

    pub fn on_agent_lost(&mut self, agent: AgentId) {
        self.ports.on_agent_lost(agent);
        let had_any = |id: &JobId| self.all.get_mut(id).is_some_and(|service| service.on_agent_lost(agent));
        self.changed.extend(self.guests.remove_agent(agent).into_iter().filter(had_any));
    }

    /// Steps each service that has news or a deadline behind it, and says when the next is due.
    pub fn step(
        &mut self,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        awaits_agents: bool,
        (now, now_us): (Instant, u64),
    ) -> Option<Instant> {
        if !awaits_agents {
            self.changed.append(&mut self.unsurveyed);
        }
        if std::mem::take(&mut self.supply_changed) {
            self.changed
                .extend(self.all.values().filter(|it| it.due.is_some() || it.would_move).map(|it| it.id));
        }
        self.changed.extend(self.deadlines.iter().take_while(|(due, _)| *due <= now).map(|&(_, id)| id));
        // Whichever steps first must know of the ports that agents have just told of.
        for service in self.changed.iter().filter_map(|id| self.all.get(id)) {
            self.ports.set(service.id, &service.name, service.held_ports());
        }
        while let Some(id) = self.next_to_step() {
            let Some(service) = self.all.get_mut(&id) else { continue };
            service.holdings.claims().for_each(|claim| _ = self.by_claim.remove(&claim));
            let is_surveyed = !self.unsurveyed.contains(&id);
            let around = Surroundings { is_surveyed, agent_table, ports: &self.ports, now };
            let due = service.step(around, &mut || jobs.new_claim_id(), &mut self.deeds);
            self.ports.set(id, &service.name, service.held_ports());
            service.date_runs(now_us);
            self.by_claim.extend(service.holdings.claims().map(|claim| (claim, id)));
            std::mem::replace(&mut service.due, due).inspect(|&old| _ = self.deadlines.remove(&(old, id)));
            self.deadlines.extend(due.map(|due| (due, id)));
        }
        while let Some(reader) = self.readers.first_entry().filter(|reader| reader.get().2 <= now) {
            let (conn, agent, _) = reader.remove();
            let why = format!("its agent, {}, doesn't answer", agent_table.name(agent));
            self.deeds.push(Deed::Answer(conn, Err(Denied::new(Denial::NotFound, why))));
        }
        let next_reader = self.readers.values().next().map(|reader| reader.2);
        self.deadlines.first().map(|&(due, _)| due).into_iter().chain(next_reader).min()
    }

    fn next_to_step(&mut self) -> Option<JobId> {
        if self.changed.is_empty() && std::mem::take(&mut self.ports.has_freed) {
            self.changed.extend(self.all.values().filter(|it| it.waits_for_port()).map(|it| it.id));
        }
        self.changed.pop_first()
    }

    fn on_instance(&mut self, agent: &Member, instance: Instance) {
        let Instance { service: id, lease, index, state, .. } = instance;
        match self.all.get_mut(&id) {
            Some(service) => {
                service.on_instance(agent.id, Instance { agent: agent.info.name.clone(), ..instance });
                self.guests.add(agent.id, id);
                self.changed.insert(id);
            }
            None if state == InstanceState::Stopped => self.ports.remove_orphan(lease, index),
            None => {
                self.ports.add_orphan(lease, index, agent.id, instance.fixed_ports);
                if state != InstanceState::Stopping {
                    self.deeds.push(tell(agent.id, Kill { lease, gently: true, index: Some(index) }));
                }
            }
        }
    }

    fn of_claim(&mut self, claim: ClaimId) -> Option<&mut Service> {
        let id = *self.by_claim.get(&claim)?;
        self.changed.insert(id);
        self.all.get_mut(&id)
    }

    fn insert(&mut self, service: Service) {
        self.by_name.insert(service.name.clone(), service.id);
        self.changed.insert(service.id);
        self.all.insert(service.id, service);
    }

    fn change(
        &mut self,
        user: &User,
        users: &Users,
        name: &str,
        agent_table: &AgentTable,
        change: impl FnOnce(&mut Service, &mut Vec<Deed>),
    ) -> Result<ServiceList, Denied> {
        let service =
            self.by_name.get(name).and_then(|id| self.all.get_mut(id)).ok_or_else(|| no_service(name))?;
        change(service, &mut self.deeds);
        self.changed.insert(service.id);
        self.list(user, users, &AskServices { name: name.into(), after: String::new() }, agent_table)
    }
}

fn tell(agent: AgentId, message: impl Into<Message>) -> Deed {
    Deed::Effect(Effect::Agent(agent, message.into()))
}

/// Refuses a service that names another account than its owner's. An admin who has none stands for root.
fn check_account(owner: &User, named: &str) -> Result<(), Denied> {
    let UserInfo { name, unix_user, .. } = &owner.info;
    if [unix_user.as_str(), ""].contains(&named)
        || (named == "root" && unix_user.is_empty() && owner.is_admin())
    {
        return Ok(());
    }
    let why = format!(
        "`user` is {named:.100}, but {name}'s services run as their token's account; leave it out, or use a token \
         that was made with that --unix-user"
    );
    Err(Denied::new(Denial::Invalid, why))
}

fn no_service(name: &str) -> Denied {
    Denied::new(Denial::NotFound, format!("no service is named {name:.200}; `kaon service list` lists them"))
}
