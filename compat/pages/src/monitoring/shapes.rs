//! The pages' JSON. It names what it shows, so nothing else that a framework has sent can get out.

use std::collections::{BTreeMap, BTreeSet};

use kaon_mesos::Bag;
use kaon_mesos::monitoring::{self, Task};
use kaon_mesos::snapshot::{self, Activity, Agent, Snapshot};
use kaon_schema::message::AgentState;
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::usage::{Counts, Usage, holdings};

#[derive(Serialize)]
pub struct State<'a> {
    #[serde(flatten)]
    pub master: Master<'a>,
    #[serde(flatten)]
    pub slaves: Slaves<'a>,
    #[serde(flatten)]
    pub frameworks: Frameworks<'a>,
}

#[derive(Serialize)]
pub struct Summary<'a> {
    pub hostname: &'a Value,
    pub slaves: Vec<Brief<Slave<'a>>>,
    pub frameworks: Vec<Brief<Head<'a>>>,
}

#[derive(Serialize)]
pub struct Slaves<'a> {
    slaves: Vec<Slave<'a>>,
    recovered_slaves: [(); 0],
}

impl<'a> Slaves<'a> {
    pub fn new(slaves: Vec<Slave<'a>>) -> Self {
        Self { slaves, recovered_slaves: [] }
    }
}

#[derive(Serialize)]
pub struct Frameworks<'a> {
    pub frameworks: Vec<Framework<'a>>,
    pub completed_frameworks: Vec<Framework<'a>>,
    pub unregistered_frameworks: [(); 0],
}

#[derive(Serialize)]
pub struct Tasks<'a> {
    pub tasks: Vec<Task<'a>>,
}

#[derive(Serialize)]
pub struct Master<'a> {
    id: &'a Value,
    pid: &'a Value,
    hostname: &'a Value,
    version: &'static str,
    start_time: f64,
    elected_time: f64,
    leader: &'a Value,
    leader_info: &'a Value,
    flags: BTreeMap<String, String>,
    activated_slaves: usize,
    deactivated_slaves: usize,
}

impl<'a> Master<'a> {
    pub fn new(Snapshot { master_info, started, agents, .. }: &'a Snapshot) -> Self {
        let activated_slaves = agents.iter().filter(|it| is_active(it)).count();
        Self {
            id: &master_info["id"],
            pid: &master_info["pid"],
            hostname: &master_info["hostname"],
            version: kaon_mesos::VERSION,
            start_time: *started,
            elected_time: *started,
            leader: &master_info["pid"],
            leader_info: master_info,
            flags: BTreeMap::new(),
            activated_slaves,
            deactivated_slaves: agents.len() - activated_slaves,
        }
    }
}

#[derive(Serialize)]
pub struct Slave<'a> {
    id: &'a str,
    /// As kaon knows it. It may be no host's.
    name: &'a str,
    pid: String,
    hostname: &'a str,
    port: u16,
    active: bool,
    version: &'static str,
    attributes: BTreeMap<&'a str, &'a str>,
    registered_time: f64,
    resources: kaon_mesos::Summary<'a>,
    used_resources: kaon_mesos::Summary<'a>,
    offered_resources: kaon_mesos::Summary<'a>,
    unreserved_resources: kaon_mesos::Summary<'a>,
    reserved_resources: BTreeMap<String, ()>,
}

impl<'a> Slave<'a> {
    pub fn new(Usage { agent, used, offered, .. }: &'a Usage<'a>) -> Self {
        let (host, port) = agent.http.rsplit_once(':').unwrap_or((&agent.info.name, ""));
        Self {
            id: &agent.id.value,
            name: &agent.info.name,
            pid: monitoring::pid(&agent.http),
            hostname: host.trim_matches(['[', ']']),
            port: port.parse().unwrap_or_default(),
            active: is_active(agent),
            version: kaon_mesos::VERSION,
            attributes: monitoring::attributes(&agent.info.labels),
            registered_time: agent.joined,
            resources: agent.total.summary(),
            used_resources: used.summary(),
            offered_resources: offered.summary(),
            unreserved_resources: agent.total.summary(),
            reserved_resources: BTreeMap::new(),
        }
    }
}

pub fn is_active(agent: &Agent) -> bool {
    agent.info.state == AgentState::Up
}

/// A framework without its lists.
#[derive(Serialize)]
pub struct Head<'a> {
    id: &'a str,
    name: String,
    user: String,
    /// Whose token it has.
    principal: &'a str,
    role: String,
    active: bool,
    connected: bool,
    failover_timeout: f64,
    registered_time: f64,
    #[serde(serialize_with = "summary")]
    used_resources: Bag,
    #[serde(serialize_with = "summary")]
    offered_resources: Bag,
}

impl<'a> Head<'a> {
    fn new(activity: &'a Activity) -> Self {
        let (key, info) = (&activity.framework.key, &activity.framework.info.fields);
        let (mut used_resources, mut offered_resources) = (Bag::default(), Bag::default());
        holdings(activity).for_each(|(_, needs)| used_resources += needs);
        activity.offers.iter().for_each(|(.., bag)| offered_resources += bag);
        let [name, user, role] = info.names();
        Self {
            id: &key.1.value,
            name,
            user,
            principal: &key.0,
            role,
            active: activity.is_connected,
            connected: activity.is_connected,
            failover_timeout: info.failover_timeout().as_secs_f64(),
            registered_time: activity.registered,
            used_resources,
            offered_resources,
        }
    }
}

fn summary<S: Serializer>(bag: &Bag, out: S) -> Result<S::Ok, S::Error> {
    bag.summary().serialize(out)
}

#[derive(Serialize)]
pub struct Framework<'a> {
    #[serde(flatten)]
    head: Head<'a>,
    tasks: Vec<Task<'a>>,
    completed_tasks: Vec<Task<'a>>,
    unreachable_tasks: [(); 0],
    offers: Vec<Offer<'a>>,
    executors: Vec<Executor<'a>>,
}

#[derive(Serialize)]
struct Offer<'a> {
    id: &'a str,
    framework_id: &'a str,
    slave_id: &'a str,
    resources: kaon_mesos::Summary<'a>,
}

#[derive(Serialize)]
struct Executor<'a> {
    executor_id: &'a str,
    name: &'a str,
    framework_id: &'a str,
    slave_id: &'a str,
    resources: kaon_mesos::Summary<'a>,
}

impl<'a> Framework<'a> {
    pub fn new(activity: &'a Activity) -> Self {
        let framework_id = &*activity.framework.key.1.value;
        let [tasks, completed_tasks] = [&activity.tasks, &activity.completed_tasks]
            .map(|list| list.iter().map(|it| task(activity, it)).collect());
        let offers = activity.offers.iter().map(|(id, agent, bag)| Offer {
            id: &id.value,
            framework_id,
            slave_id: &agent.value,
            resources: bag.summary(),
        });
        let executors = activity.executors.iter().map(|(agent, facts)| Executor {
            executor_id: &facts.id.value,
            name: &facts.name,
            framework_id,
            slave_id: &agent.value,
            resources: facts.needs.summary(),
        });
        let (offers, executors) = (offers.collect(), executors.collect());
        Self { head: Head::new(activity), tasks, completed_tasks, unreachable_tasks: [], offers, executors }
    }
}

pub fn task<'a>(activity: &'a Activity, task: &'a snapshot::Task) -> Task<'a> {
    Task::new(&task.facts, &activity.framework.key.1.value, &task.agent.value, task.state, task.since)
}

/// An agent or a framework, with the number of its tasks in each state.
#[derive(Serialize)]
pub struct Brief<T> {
    #[serde(flatten)]
    head: T,
    #[serde(flatten)]
    tasks: Counts,
    #[serde(flatten)]
    partners: Partners,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Partners {
    FrameworkIds(Vec<String>),
    SlaveIds(Vec<String>),
}

impl<'a> Brief<Slave<'a>> {
    pub fn of_slave(usage: &'a Usage<'a>) -> Self {
        let partners = Partners::FrameworkIds(usage.frameworks.iter().map(|&id| id.into()).collect());
        Self { head: Slave::new(usage), tasks: usage.tasks.clone(), partners }
    }
}

impl<'a> Brief<Head<'a>> {
    pub fn of_framework(activity: &'a Activity) -> Self {
        let agents = BTreeSet::from_iter(holdings(activity).map(|(agent, _)| &*agent.value));
        Self {
            head: Head::new(activity),
            tasks: Counts::of(activity.tasks.iter().chain(&activity.completed_tasks)),
            partners: Partners::SlaveIds(agents.into_iter().map(Into::into).collect()),
        }
    }
}
