//! An agent that has reloaded, when its leader changes.

use rustix::process::Signal;

use super::*;

#[test]
fn an_agent_that_has_reloaded_still_leaves_a_leader_that_hangs() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let cluster = elected(&etcd, 1, "--etcd-lease 4s --agent-timeout 1h");
    on(&cluster, "", &["true"]).finish().exits(0);
    cluster.agents["a"].reload().unwrap();
    cluster.master.signal(Signal::STOP);
    cluster.agents["a"].wait_for_log(&format!("joined {}", cluster.standbys[0].logged("listen")));
}
