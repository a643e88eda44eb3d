//! Fuzzes the messages that a master sends to an agent's shard.

#![no_main]

use kaon_agent::{AgentEvent, AgentShard, WorkerSenders};
use kaon_fuzz::{CPU, Void};
use kaon_runtime::{ConnId, NewConnection, Sender, ShardSenders};
use kaon_schema::message::{Join, Joined};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let ((mut sender, mailbox), (dialer, requests), mut void) =
        (Sender::to_thread(), Sender::to_thread(), Void::default());
    let join = Join { incarnation: 1, resources: CPU * 2, ..Join::default() };
    let mut shard =
        AgentShard::new(0, &join, ShardSenders::from_iter([sender.clone()]), WorkerSenders::new(dialer));
    let facts = kaon_agent::extension::AgentFacts { join: &join, disk_mib: 0, primary_shard: &sender };
    shard.set_extension(kaon_mesos_agent::new_extension(&facts, &[]));
    let joined = |conn| {
        AgentEvent::Joined(
            Joined { epoch: 1, heartbeat_us: 99_999, ..Joined::default() },
            NewConnection::new(conn),
        )
    };
    let mut master = ConnId(1);
    sender.send_blocking(AgentEvent::Launcher(NewConnection::new(ConnId(0))));
    sender.send_blocking(joined(master));
    for (_, message) in kaon_fuzz::messages(bytes) {
        void.turn(&mut shard, &mailbox, Some((master, message)));
        if requests
            .try_iter()
            .flatten()
            .any(|request| matches!(request, kaon_agent::DialRequest::Rejoin { .. }))
        {
            master.0 += 1;
            sender.send_blocking(joined(master));
        }
    }
});
