//! An agent that speaks the real protocol over the real wire, and reports success without spawning anything.
//! A task whose command is `sleep` never ends, nor does a framework's.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use kaon_mesos::notes::{self, Launch, Note, Order, Unpacker, Update};
use kaon_mesos::{Source, State, Status};
use kaon_runtime::{Access, Link, LinkError};
use kaon_schema::message::{Freed, Heartbeat, Join, Leased, Reports, Returned, Tasks};
use kaon_schema::{Message, MilliCpus, Report, Resources};

/// Joins one to a master of one shard. Its thread ends with the master.
pub(crate) fn join(access: &Access, name: &str, cpus: u32) {
    let mut link = access.dial(0).expect("the master answers");
    let resources = Resources::new(MilliCpus::whole(cpus), 0);
    link.send(Join { name: name.to_owned(), resources, ..Join::default() });
    std::thread::spawn(move || serve(link));
}

/// Joins one that is too small for any task, and gives the nanoseconds that each of its heartbeats took.
pub(crate) fn time_heartbeats(access: &Access, interval: Duration, is_over: &AtomicBool) -> Vec<u64> {
    let (mut link, mut times) = (access.dial(0).expect("the master answers"), Vec::new());
    link.send(Join { name: "probe".into(), resources: Resources::new(MilliCpus(1), 0), ..Join::default() });
    link.receive(None).expect("it may join");
    while !is_over.load(Ordering::Relaxed) {
        let sent = Instant::now();
        link.send(Heartbeat {});
        link.receive(None).expect("the master answers");
        times.push(sent.elapsed().as_nanos() as u64);
        std::thread::sleep(interval);
    }
    times
}

fn serve(mut link: Link) -> Result<(), LinkError> {
    const HEARTBEAT: Duration = Duration::from_secs(1);
    let (mut leases, mut assigned) = (HashMap::new(), HashMap::new());
    let (mut unpacker, mut due) = (Unpacker::default(), Instant::now() + HEARTBEAT);
    loop {
        match link.receive(Some(due)) {
            Err(LinkError::Silent) => {
                link.send(Heartbeat {});
                due = Instant::now() + HEARTBEAT;
            }
            Err(error) => return Err(error),
            Ok(Message::Resize(order)) => {
                let (lease, slots) = (order.lease, order.slots);
                link.send(Leased { lease, claim: order.claim, slots });
                if let Some((earlier, _)) =
                    leases.insert(lease, (slots, order.claim)).filter(|it| it.0 > slots)
                {
                    link.send(Freed { lease, slots: earlier - slots });
                }
            }
            Ok(Message::Assign(assign)) => _ = assigned.insert(assign.lease, assign),
            Ok(Message::Tasks(batch)) if assigned[&batch.lease].template.argv[0].text == b"sleep" => {}
            Ok(Message::Tasks(Tasks { lease, claim, tasks })) => {
                // Every field has a value, as in a real report, so that it costs the master as much.
                let measured = Report {
                    exit_code: Some(0),
                    queued_us: 1,
                    spawned_ns: 1,
                    run_us: 1,
                    cpu_us: 1,
                    max_rss_bytes: 1,
                    ..Report::default()
                };
                let reports = tasks.iter().map(|task| Report {
                    index: task.index,
                    attempt: task.attempt,
                    ..measured.clone()
                });
                link.send(Reports {
                    lease,
                    claim,
                    reports: reports.collect(),
                    durable: assigned[&lease].durable,
                });
            }
            Ok(Message::TakeBack(ask)) => {
                link.send(Returned { lease: ask.lease, claim: leases[&ask.lease].1, indexes: Vec::new() })
            }
            Ok(Message::Allot(order)) if order.more != Resources::NONE => {
                tell(&mut link, [Note::Leased { claim: order.claim.0, more: order.more.into() }].into());
            }
            Ok(Message::Tunnel(tunnel)) => {
                let orders = unpacker.take(tunnel).map_err(LinkError::Dropped)?.into_iter();
                let answer = |order| if let Order::Launch(it) = order { Some(running(&it)) } else { None };
                tell(&mut link, orders.filter_map(answer).collect());
            }
            Ok(_) => {}
        }
    }
}

fn tell(link: &mut Link, mut notes: VecDeque<Note>) {
    while !notes.is_empty() {
        notes::pack(&mut notes).into_iter().for_each(|tunnel| link.send(tunnel));
    }
}

fn running(Launch { framework, task, .. }: &Launch) -> Note {
    // An update is told only from the others of its task.
    const UUID: &str = "AAAAAAAAAAAAAAAAAAAAAA==";
    let (task_id, state) = (&task.fields.task_id, State::Running);
    let status = kaon_mesos::raw(&Status {
        task_id,
        state,
        source: Source::Executor,
        reason: None,
        message: "",
        agent_id: Some(&task.fields.agent_id),
        executor_id: Some(task_id),
        uuid: Some(UUID),
        timestamp: 0.0,
    });
    Note::Update(
        framework.key.clone(),
        Arc::new(Update { task: task_id.clone(), state, uuid: UUID.into(), status }),
    )
}
