//! Usage, across a change of leader.

use super::*;
use crate::cluster::accounting::{usage, wait_for_rest};

#[test]
fn the_next_leader_has_the_usage_and_the_time_limits() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let cluster = elected(&etcd, 1, "");
    on(&cluster, "", &["sleep", "0.1"]).finish().exits(0);
    wait_for_rest(&cluster);
    let before = [usage(&cluster, "user", ""), usage(&cluster, "agent", "")];
    assert!(before[0][0].1 >= 0.1);
    user(&cluster, "ada", "--max-time 1s");
    cluster.master.signal(rustix::process::Signal::TERM);
    wait_for_lead(&cluster.standbys[0]);
    assert_eq!([usage(&cluster, "user", ""), usage(&cluster, "agent", "")], before);
    assert_eq!(about(&cluster, "token list --json").column("max_time_us")[0], 1_000_000);
}
