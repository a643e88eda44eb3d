//! An agent that speaks the real protocol over the real wire, and reports success without spawning anything.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use kaon_runtime::{Access, Link, LinkError};
use kaon_schema::message::{Freed, Heartbeat, Join, Leased, Reports, Returned, Tasks};
use kaon_schema::{Message, MilliCpus, Report, Resources};

/// Joins one to a master of one shard. Its thread ends with the master.
pub(crate) fn join(access: &Access, name: &str, cpus: u32) {
    let mut link = access.dial(0).expect("the master answers");
    let resources = Resources { milli_cpus: MilliCpus::whole(cpus), mem_bytes: 0 };
    link.send(Join { name: name.to_owned(), resources, ..Join::default() });
    std::thread::spawn(move || serve(link));
}

fn serve(mut link: Link) -> Result<(), LinkError> {
    const HEARTBEAT: Duration = Duration::from_secs(1);
    let mut leases = HashMap::new();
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
                link.send(Reports { lease, claim, reports: reports.collect(), durable: false });
            }
            Ok(Message::TakeBack(ask)) => {
                link.send(Returned { lease: ask.lease, claim: leases[&ask.lease].1, indexes: Vec::new() })
            }
            Ok(_) => {}
        }
    }
}
