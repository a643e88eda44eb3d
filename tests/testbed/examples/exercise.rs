//! Gives a `kaon` binary the work that it meets most, for `packaging/guide`. Its daemons then end by themselves, since a
//! process that is killed writes no profile.
//!
//! `cargo run --package kaon-testbed --example exercise -- PATH`

use std::error::Error;
use std::process::Stdio;

use kaon_client::{Job, Tasks, executor};
use kaon_testbed::{Cluster, Process};
use rustix::process::Signal;

const EXECUTOR: &str = "--executor";

type Outcome = Result<(), Box<dyn Error>>;

fn main() -> Outcome {
    let kaon = std::env::args().nth(1).ok_or("give the path of a kaon binary")?;
    if kaon == EXECUTOR {
        return Ok(executor::serve(Ok::<_, String>)?);
    }
    for uses_tls in [false, true] {
        let mut cluster = Cluster::start(&kaon, &[]);
        if !uses_tls {
            cluster.stay_local();
        }
        cluster.add_agent("a", &["--cpus", "4"]);
        commands(&cluster)?;
        calls(&cluster)?;
        cluster.agents.values_mut().for_each(stop);
        // Agents that spawn nothing keep the master as busy as a large cluster would.
        cluster.add_light_agents(8, 16);
        run(&cluster, 1, 300_000)?;
        stop(&mut cluster.master);
    }
    Ok(())
}

fn commands(cluster: &Cluster) -> Outcome {
    run(cluster, 3000, 1)?;
    let floods = ["run --count 3000 -- echo hello", "submit --count 3000 -- echo hello", "wait last"];
    for words in floods.into_iter().chain(["run --local -- true"; 50]) {
        let status = cluster.kaon(&Vec::from_iter(words.split(' '))).stdout(Stdio::null()).status()?;
        status.success().then_some(()).ok_or(format!("`kaon {words}` failed"))?;
    }
    Ok(())
}

fn run(cluster: &Cluster, jobs: u32, tasks: u64) -> Outcome {
    let mut client = cluster.client();
    for _ in 0..jobs {
        let mut job = Job::new(["true"]);
        job.tasks = Tasks::count(tasks);
        let mut run = client.run(job)?;
        while run.next_event()?.is_some() {}
    }
    Ok(())
}

fn calls(cluster: &Cluster) -> Outcome {
    let pool = cluster.client().into_pool(&Job::new([std::env::current_exe()?, EXECUTOR.into()]))?;
    for at_once in [1; 20_000].into_iter().chain([10_000; 20]) {
        let calls = Vec::from_iter((0..at_once).map(|_| pool.call("hello")));
        calls.into_iter().try_for_each(|call| call.wait().map(drop))?;
    }
    Ok(())
}

fn stop(daemon: &mut Process) {
    daemon.signal(Signal::TERM);
    assert!(daemon.wait().success(), "a daemon did not stop cleanly");
}
