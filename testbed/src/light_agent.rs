//! An agent that speaks the real protocol over the real wire, and reports success without spawning anything.
//! A task whose command is `sleep` never ends.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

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
    loop {
        match link.receive(Some(Instant::now() + HEARTBEAT)) {
            Err(LinkError::Silent) => link.send(Heartbeat {}),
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
            Ok(_) => {}
        }
    }
}
