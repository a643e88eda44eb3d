//! The agents as frameworks see them. The allocator doesn't count ports or disk, so the gateway does that here.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use kaon_master::JoinedAgent;
use kaon_mesos::tunnel::{self, GatewayCommand, Unpacker};
use kaon_mesos::{MesosId, Raw, ResourceSet, monitoring};
use kaon_schema::{AgentId, MilliCpus, Resources};
use rustc_hash::FxHashMap;
use serde_json::json;

/// Mesos's default range. The ports of kaon's own tasks are below it.
const PORTS: Range<u32> = 31_000..32_001;
const MAX_LOST: usize = 16_384;
/// An acknowledgement waits this long for an order to go with, since each message wakes the agent.
const ACKNOWLEDGEMENT_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct OfferedAgent {
    pub id: MesosId,
    pub name: String,
    pub url: Option<Raw>,
    pub attributes: Option<Raw>,
    pub total: ResourceSet,
    /// What offers, tasks and executors hold. Only its ports and its disk are used.
    pub taken: ResourceSet,
    pub joined: f64,
    pub is_draining: bool,
    /// Whether this master has lost it before, with no restart of its own since.
    was_lost: bool,
    pub unpacker: Unpacker,
    orders: VecDeque<GatewayCommand>,
    /// About how large `orders` will be once they are packed.
    pub order_bytes: usize,
}

impl OfferedAgent {
    pub fn has_gpus(&self) -> bool {
        self.total.firm.named.iter().any(|(kind, _)| kind.name() == "gpu")
    }

    /// An offer gets the same share of the ports and the disk as of the cpus, so that some are left for the next offer.
    pub fn take_for_offer(&mut self, [firm, revocable]: [Resources; 2]) -> ResourceSet {
        let (MilliCpus(cpus), MilliCpus(all)) = ((firm + revocable).milli_cpus, self.total.firm.milli_cpus);
        let part = |whole: u64| (u128::from(whole) * u128::from(cpus)).div_ceil(all.max(1).into()) as u64;
        let disk = part(self.total.disk).min(self.total.disk.saturating_sub(self.taken.disk));
        let (mut amounts, mut wanted) =
            (ResourceSet { firm, revocable, disk, ..ResourceSet::default() }, part(PORTS.len() as u64));
        for gap in self.taken.ports.gaps(&PORTS) {
            let count = wanted.min(gap.len() as u64);
            wanted -= count;
            if count > 0 {
                amounts.ports.insert(gap.start..gap.start + count as u32);
            }
        }
        self.taken += &amounts;
        amounts
    }
}

#[derive(Default)]
pub(crate) struct OfferedAgents {
    pub all: FxHashMap<AgentId, OfferedAgent>,
    by_id: HashMap<MesosId, AgentId>,
    /// The agents that this master has lost lately. `lost_in_order` has the same ones, oldest first.
    lost: HashSet<MesosId>,
    lost_in_order: VecDeque<MesosId>,
    /// The agents with orders that must go in this turn.
    urgent: BTreeSet<AgentId>,
    /// The agents with acknowledgements, which may wait until `owed_by`.
    owed: BTreeSet<AgentId>,
    pub owed_by: Option<Instant>,
}

impl OfferedAgents {
    pub fn find_or_add(&mut self, member: &JoinedAgent, is_draining: bool, time: f64) -> &mut OfferedAgent {
        self.all.entry(member.id).or_insert_with(|| {
            let (id, info) = (tunnel::agent_id(&member.info.name, member.incarnation), &member.info);
            self.by_id.insert(id.clone(), member.id);
            let attribute = |(name, value)| json!({"name": name, "type": "TEXT", "text": {"value": value}});
            let attributes =
                Vec::from_iter(info.labels.iter().filter_map(|it| it.split_once('=')).map(attribute));
            OfferedAgent {
                was_lost: self.lost.contains(&id),
                id,
                name: info.name.clone(),
                url: monitoring::url(&monitoring::address(&info.http, &member.endpoint)),
                attributes: (!attributes.is_empty()).then(|| kaon_mesos::raw(&attributes)),
                total: ResourceSet { firm: info.resources, ports: [PORTS].into(), ..ResourceSet::default() },
                taken: ResourceSet::default(),
                joined: time,
                is_draining,
                unpacker: Unpacker::default(),
                orders: VecDeque::new(),
                order_bytes: 0,
            }
        })
    }

    pub fn remove(&mut self, agent: AgentId) -> Option<MesosId> {
        let OfferedAgent { id, .. } = self.all.remove(&agent)?;
        self.by_id.remove(&id);
        if self.lost.insert(id.clone()) {
            self.lost_in_order.push_back(id.clone());
        }
        if self.lost.len() > MAX_LOST
            && let Some(oldest) = self.lost_in_order.pop_front()
        {
            self.lost.remove(&oldest);
        }
        Some(id)
    }

    pub fn find(&self, id: &MesosId) -> Option<AgentId> {
        self.by_id.get(id).copied()
    }

    /// Whether this master has lost the agent before. It is false for an agent that isn't here now.
    pub fn was_lost(&self, id: &MesosId) -> bool {
        self.find(id).is_some_and(|agent| self.all[&agent].was_lost)
    }

    pub fn give_back(&mut self, agent: AgentId, amounts: &ResourceSet) {
        self.all.entry(agent).and_modify(|agent| agent.taken -= amounts);
    }

    pub fn order(&mut self, agent: AgentId, order: GatewayCommand) {
        let list = if matches!(order, GatewayCommand::Acknowledge { .. }) {
            &mut self.owed
        } else {
            &mut self.urgent
        };
        list.insert(agent);
        if let Some(agent) = self.all.get_mut(&agent) {
            agent.order_bytes += order.bytes();
            agent.orders.push_back(order);
        }
    }

    /// Returns the orders to send now.
    pub fn take_orders(&mut self, now: Instant) -> Vec<(AgentId, VecDeque<GatewayCommand>)> {
        if self.owed_by.take_if(|due| *due <= now).is_some() {
            self.urgent.append(&mut self.owed);
        }
        let take = |agent| {
            self.owed.remove(&agent);
            let OfferedAgent { orders, order_bytes, .. } = self.all.get_mut(&agent)?;
            *order_bytes = 0;
            Some((agent, std::mem::take(orders)))
        };
        let orders = std::mem::take(&mut self.urgent).into_iter().filter_map(take).collect();
        self.owed_by = (!self.owed.is_empty()).then(|| self.owed_by.unwrap_or(now + ACKNOWLEDGEMENT_DELAY));
        orders
    }
}
