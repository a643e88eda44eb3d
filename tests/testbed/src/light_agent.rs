//! An agent that speaks the real protocol, and reports success without spawning anything. A task whose command is
//! `sleep` never ends, nor does a framework's. A [`Fleet`](crate::Fleet) has its sockets.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kaon_mesos::tunnel::{self, GatewayCommand, LaunchCommand, MesosAgentEvent, UnackedUpdate, Unpacker};
use kaon_mesos::{MesosTaskState, MesosTaskStatus, StatusSource};
use kaon_runtime::{Access, LinkError};
use kaon_schema::message::{
    Assign, Freed, Heartbeat, Join, Joined, Leased, Reports, Resize, Returned, SurvivingTasks, Task, Tasks,
    Vacant,
};
use kaon_schema::{LeaseId, Message, MilliCpus, Report, Resources, STORE_SHARD};

/// Messages, each with the master's shard that it is for.
pub(crate) type Outbox = Vec<(u32, Message)>;

struct Lease {
    order: Resize,
    assign: Assign,
    sleepers: Vec<Task>,
}

pub(crate) struct LightAgent {
    pub join: Join,
    leases: BTreeMap<LeaseId, Lease>,
    unpacker: Unpacker,
}

impl LightAgent {
    pub fn new(name: String, cpus: u32) -> Self {
        let join = Join { name, resources: Resources::new(MilliCpus::whole(cpus), 0), ..Join::default() };
        Self { join, leases: BTreeMap::new(), unpacker: Unpacker::default() }
    }

    /// From its second session on, it reports its free resources and the detached tasks that it still runs.
    pub fn on_joined(&mut self, joined: &Joined, out: &mut Outbox) {
        if !std::mem::replace(&mut self.join.has_past, true) {
            return;
        }
        self.leases.retain(|_, lease| lease.assign.durable && !lease.sleepers.is_empty());
        let mut resources = self.join.resources;
        for (&lease, Lease { order, assign, sleepers }) in &self.leases {
            resources -= order.slot * sleepers.len() as u32;
            let surviving = SurvivingTasks {
                lease,
                job: assign.job,
                tasks: sleepers.clone(),
                ..SurvivingTasks::default()
            };
            out.push((STORE_SHARD, surviving.into()));
        }
        out.push((STORE_SHARD, SurvivingTasks { last: true, ..SurvivingTasks::default() }.into()));
        out.push((joined.shard, Vacant { resources, ..Vacant::default() }.into()));
    }

    pub fn on_message(&mut self, message: Message, home: u32, out: &mut Outbox) -> Result<(), LinkError> {
        match message {
            Message::Resize(order) => {
                let Resize { lease, claim, slots, holder, .. } = order;
                out.push((holder, Leased { lease, claim, slots }.into()));
                let new = || Lease { order: order.clone(), assign: Assign::default(), sleepers: Vec::new() };
                let earlier =
                    std::mem::replace(&mut self.leases.entry(lease).or_insert_with(new).order, order);
                out.extend(
                    (earlier.slots > slots)
                        .then(|| (home, Freed { lease, slots: earlier.slots - slots }.into())),
                );
            }
            Message::Assign(assign) => {
                let lease = self.lease(assign.lease);
                lease.assign = assign;
            }
            Message::Tasks(Tasks { lease: id, claim, tasks }) => {
                let Lease { order, assign, sleepers } = self.lease(id);
                if assign.template.argv[0].text == b"sleep" {
                    sleepers.extend(tasks);
                } else {
                    let reports = tasks.iter().map(success).collect();
                    out.push((
                        order.holder,
                        Reports { lease: id, claim, reports, durable: assign.durable }.into(),
                    ));
                }
            }
            Message::TakeBack(ask) => {
                let Resize { lease, claim, holder, .. } = self.lease(ask.lease).order;
                out.push((holder, Returned { lease, claim, indexes: Vec::new() }.into()));
            }
            Message::ResizeBulk(order) if order.more != Resources::NONE => {
                tell([MesosAgentEvent::Leased { claim: order.claim.0, more: order.more.into() }].into(), out);
            }
            Message::Tunnel(tunnel) => {
                let orders = self.unpacker.take(tunnel).map_err(LinkError::Dropped)?.into_iter();
                let answer =
                    |order| if let GatewayCommand::Launch(it) = order { Some(running(&it)) } else { None };
                tell(orders.filter_map(answer).collect(), out);
            }
            _ => {}
        }
        Ok(())
    }

    fn lease(&mut self, id: LeaseId) -> &mut Lease {
        self.leases.get_mut(&id).expect("a holder hears of a lease from its agent")
    }
}

/// Joins one that is too small for any task, and gives the nanoseconds that each of its heartbeats took.
pub(crate) fn time_heartbeats(access: &Access, interval: Duration, is_over: &AtomicBool) -> Vec<u64> {
    let (mut link, mut times) = (access.dial(0).expect("the master answers"), Vec::new());
    link.send(Join { name: "probe".into(), resources: Resources::new(MilliCpus(1), 0), ..Join::default() });
    link.receive(None).expect("it may join");
    while !is_over.load(Ordering::Relaxed) {
        let sent = Instant::now();
        link.send(Heartbeat::default());
        link.receive(None).expect("the master answers");
        times.push(sent.elapsed().as_nanos() as u64);
        std::thread::sleep(interval);
    }
    times
}

/// Every field has a value, as in a real report, so that it costs the master as much.
fn success(&Task { index, attempt, .. }: &Task) -> Report {
    Report {
        index,
        attempt,
        exit_code: Some(0),
        queued_us: 1,
        spawned_ns: 1,
        run_us: 1,
        cpu_us: 1,
        max_rss_bytes: 1,
        ..Report::default()
    }
}

fn tell(mut notes: VecDeque<MesosAgentEvent>, out: &mut Outbox) {
    while !notes.is_empty() {
        out.extend(tunnel::pack(&mut notes).into_iter().map(|tunnel| (STORE_SHARD, tunnel.into())));
    }
}

fn running(LaunchCommand { framework, task, .. }: &LaunchCommand) -> MesosAgentEvent {
    // An update is told only from the others of its task.
    const UUID: &str = "AAAAAAAAAAAAAAAAAAAAAA==";
    let (task_id, state) = (&task.fields.task_id, MesosTaskState::Running);
    let status = kaon_mesos::raw(&MesosTaskStatus {
        task_id,
        state,
        source: StatusSource::Executor,
        reason: None,
        message: "",
        agent_id: Some(&task.fields.agent_id),
        executor_id: Some(task_id),
        uuid: Some(UUID),
        timestamp: 0.0,
        healthy: None,
        container_status: None,
    });
    MesosAgentEvent::Update(
        framework.key.clone(),
        Arc::new(UnackedUpdate { task: task_id.clone(), state, uuid: UUID.into(), status }),
    )
}
