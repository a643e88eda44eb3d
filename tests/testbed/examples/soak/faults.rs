//! What happens to agents and launchers. Each workload harms its own clients and executors.

use std::time::Duration;

use fastrand::Rng;
use kaon_testbed::{Cluster, children_of};
use rustix::process::{Pid, Signal, kill_process};

use crate::soak_cluster::{self, AGENT_TIMEOUT, STEADY, UNRELIABLE};

/// One fault, which is over when this returns. A new agent's cgroups are added to `trees`.
pub fn inflict(cluster: &mut Cluster, rng: &mut Rng, trees: &mut Vec<String>) {
    let (either, unreliable) =
        (if rng.bool() { STEADY } else { UNRELIABLE }, cluster.agents[UNRELIABLE].pid());
    // A third of the pauses make the master give the agent up.
    let time = AGENT_TIMEOUT.mul_f64(rng.f64() * 1.5);
    let launcher_of = |agent| *children_of(agent).first().expect("an agent has a launcher");
    match rng.u8(..6) {
        0 | 1 => pause(cluster.agents[either].pid(), time),
        2 => pause(launcher_of(cluster.agents[either].pid()), time),
        3 => signal(launcher_of(unreliable), Signal::KILL),
        kind => {
            signal(unreliable, if kind == 4 { Signal::KILL } else { Signal::TERM });
            std::thread::sleep(time / 2);
            trees.push(soak_cluster::start_frail(cluster));
        }
    }
    let agents = cluster.agents.iter_mut().map(|(name, agent)| (name.as_str(), agent));
    for (name, daemon) in agents.chain([("the master", &mut cluster.master)]) {
        assert_eq!(daemon.status(), None, "{name} has ended");
    }
}

pub fn pause(pid: u32, time: Duration) {
    signal(pid, Signal::STOP);
    std::thread::sleep(time);
    signal(pid, Signal::CONT);
}

/// Ends an agent in good order.
pub fn stop(cluster: &mut Cluster, name: &str) {
    let mut agent = cluster.agents.remove(name).expect("it was started");
    agent.signal(Signal::TERM);
    assert!(agent.wait().success(), "{name} did not stop cleanly");
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).expect("no process has id 0"), signal).expect("it is there");
}
