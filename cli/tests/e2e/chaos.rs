//! A large job, while its daemons are killed and stopped and their links are cut.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kaon_client::detached::{Jobs, Results};
use kaon_client::{JobId, Options, TaskState};
use rustix::process::Signal;

use crate::harness::*;
use crate::hosts::Host;

const TASKS: u64 = 100_000;

#[test]
fn no_task_is_lost_or_recorded_twice() {
    if lacks_root() {
        return;
    }
    let seed = std::env::var("KAON_CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("KAON_CHAOS_SEED={seed} picks the same faults");
    let (mut rng, scratch, hosts) = (fastrand::Rng::with_seed(seed), Scratch::new(), Host::network::<3>());
    let (state, access) = (scratch.file("0"), format!("{}/access.toml", scratch.file("0")));
    let start = |at: usize| {
        let (name, dir) = (format!("agent-{at}"), scratch.file(&at.to_string()));
        let master = [KAON, "master", "--agent-timeout", "2s", "--shards", "2", "--state-dir", &state];
        let agent = [KAON, "agent", "--cpus", "3", "--access", &access, "--name", &name, "--state-dir", &dir];
        let started = hosts[at].command(if at == 0 { &master } else { &agent }).start();
        started.process.wait_for_log(if at == 0 { "master is serving" } else { "shards are on" });
        started
    };
    let mut daemons = [0, 1, 2].map(start);
    let client =
        |words: &[&str]| hosts[0].command(&[KAON, words[0], "--access", &access]).args(&words[1..]).start();
    let script =
        format!("echo $KAON_JOB {{index}} $KAON_ATTEMPT >> {}; echo $KAON_ATTEMPT", scratch.file("marks"));
    let jobs = [(TASKS, "--retries=0"), (TASKS / 20, "--at-most-once")].map(|(count, flag)| {
        let job =
            client(&["submit", flag, "--clean-env", "--count", &count.to_string(), "--shell", "--", &script])
                .finish();
        (job.exits(0).stdout.trim().parse::<u64>().unwrap(), count)
    });
    let mut waiters = jobs.map(|(job, _)| client(&["wait", &job.to_string()]));

    let (mut faults, deadline) = (0, Instant::now() + Duration::from_secs(900));
    std::thread::sleep(Duration::from_secs(1));
    while waiters.iter_mut().any(|waiter| waiter.process.status().is_none()) {
        assert!(Instant::now() < deadline, "the jobs have not ended");
        let (at, time) = (rng.usize(..3), Duration::from_millis(rng.u64(..3500)));
        match rng.u8(..4) {
            0 | 1 => {
                daemons[at].process.signal(Signal::KILL);
                daemons[at].process.wait();
                std::thread::sleep(time / 4);
                daemons[at] = start(at);
            }
            2 => {
                daemons[at].process.signal(Signal::STOP);
                std::thread::sleep(time);
                daemons[at].process.signal(Signal::CONT);
            }
            _ => hosts[0].sh(&format!(
                "ip link set v{0} down; sleep {1}; ip link set v{0} up",
                at.max(1),
                time.as_secs_f64()
            )),
        }
        faults += 1;
        std::thread::sleep(Duration::from_millis(rng.u64(500..4000)));
    }
    assert!(faults >= 5 && daemons.iter_mut().all(|daemon| daemon.process.status().is_none()));

    let mut marks = BTreeMap::<(u64, u64), Vec<u32>>::new();
    for line in scratch.lines("marks") {
        let [job, index, attempt] =
            line.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<u64>>()[..]
        else {
            panic!("{line}")
        };
        marks.entry((job, index)).or_default().push(attempt as u32);
    }
    let mut options = Options::default();
    options.access = Some(access.clone().into());
    let mut reader = hosts[0].within(|| Jobs::connect(&options).unwrap());
    for ((job, count), is_at_most_once) in jobs.into_iter().zip([false, true]) {
        let (mut results, mut indexes) = (Results::of(JobId(job), None), Vec::new());
        while let Some(result) = results.next(&mut reader).unwrap() {
            let (report, mut ran) =
                (&result.report, marks.remove(&(job, result.report.index)).unwrap_or_default());
            ran.sort_unstable();
            assert!(
                ran.windows(2).all(|pair| pair[0] < pair[1]) && ran.last() <= Some(&report.attempt),
                "{result:?} ran as {ran:?}"
            );
            assert!(!is_at_most_once || report.attempt == 1, "{result:?}");
            match result.state() {
                TaskState::Succeeded => assert!(
                    ran.contains(&report.attempt)
                        && report.stdout == format!("{}\n", report.attempt).as_bytes(),
                    "{result:?}"
                ),
                state => assert!(
                    state == TaskState::Lost && (is_at_most_once || report.attempt == 4),
                    "{result:?}"
                ),
            }
            indexes.push(report.index);
        }
        indexes.sort_unstable();
        assert!(indexes.into_iter().eq(0..count));
    }
    assert!(marks.is_empty());
}
