//! A large job or a graph of calls, while its daemons are killed, stopped and reloaded, and their links are cut.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use kaon_client::detached::{Jobs, Results};
use kaon_client::{CallOptions, JobId, Options, TaskState};
use kaon_testbed::images::{Image, Layer};
use kaon_testbed::mesos::{self, Scheduler};
use kaon_testbed::{Cluster, Etcd, Process, wait_until};
use rustix::process::Signal;

use crate::cluster::hosts::Host;
use crate::cluster::values;
use crate::harness::*;

#[test]
fn no_task_is_lost_or_recorded_twice() {
    if !lacks_root() {
        run_in_chaos(&Host::network::<3>(), None, 100_000);
    }
}

/// Each master shares its host, and so each cut link, with a member of etcd.
#[test]
fn no_task_is_lost_or_recorded_twice_through_failovers() {
    if !lacks_root() && !lacks_program("etcd") {
        let hosts = Host::network::<5>();
        let members = (0..3).map(|at| (format!("10.77.0.{}", at + 1), hosts[at].wrapper()));
        run_in_chaos(&hosts, Some(Etcd::start_on(members.collect(), &[])), 20_000);
    }
}

fn pause(process: &Process, time: Duration) {
    process.signal(Signal::STOP);
    std::thread::sleep(time);
    process.signal(Signal::CONT);
}

/// The last two hosts have agents, and the others masters.
fn run_in_chaos(hosts: &[Host], mut etcd: Option<Etcd>, tasks: u64) {
    let (mut rng, scratch, masters) = (seeded(), Scratch::new(), hosts.len() - 2);
    let access = format!("{}/access.toml", scratch.file(&(masters - 1).to_string()));
    let elected =
        etcd.as_ref().map(|etcd| format!("--etcd-lease 2s --etcd {}", etcd.urls())).unwrap_or_default();
    let start = |at: usize| {
        let flags = match at < masters {
            true => format!("master --agent-timeout 2s --shards 2 {elected}"),
            false => format!("agent --cpus 3 --access {access} --name agent-{at}"),
        };
        let mut daemon = hosts[at].command(&[KAON]);
        let started = daemon
            .args(flags.split_whitespace())
            .args(["--state-dir", &scratch.file(&at.to_string())])
            .start();
        started.process.wait_for_log(if at < masters { "listen=" } else { "shards are on" });
        started
    };
    let mut daemons = Vec::from_iter((0..hosts.len()).map(start));
    let client =
        |words: &[&str]| hosts[0].command(&[KAON, words[0], "--access", &access]).args(&words[1..]).start();
    let script =
        format!("echo $KAON_JOB {{index}} $KAON_ATTEMPT >> {}; echo $KAON_ATTEMPT", scratch.file("marks"));
    let jobs = [(tasks, "--retries=0"), (tasks / 20, "--at-most-once")].map(|(count, flag)| {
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
        let time = Duration::from_millis(rng.u64(..if etcd.is_some() { 5000 } else { 3500 }));
        let leads =
            |at: &usize| daemons[*at].process.log().rsplit("master ").any(|it| it.starts_with("is serving"));
        let epoch = |at: &usize| daemons[*at].process.logged("epoch").parse::<u32>().unwrap();
        let leader = (0..masters).filter(leads).max_by_key(epoch).filter(|_| masters > 1 && rng.u8(..3) > 0);
        let at = leader.unwrap_or_else(|| rng.usize(..hosts.len()));
        match (rng.u8(..if etcd.is_some() { 6 } else { 4 }), &mut etcd) {
            (0 | 1, _) => {
                daemons[at].process.signal(Signal::KILL);
                daemons[at].process.wait();
                std::thread::sleep(time / 4);
                daemons[at] = start(at);
            }
            (2, _) => pause(&daemons[at].process, time),
            (4, Some(etcd)) => etcd.restart(at % masters),
            (5, Some(etcd)) => pause(&etcd.members[at % masters], time),
            _ => hosts[0].sh(&format!(
                "ip link set v{0} down; sleep {1}; ip link set v{0} up",
                at.max(1),
                time.as_secs_f64()
            )),
        }
        faults += 1;
        // The first reloads fall into the recovery.
        for _ in 0..4 {
            daemons[rng.usize(masters..hosts.len())].process.signal(Signal::HUP);
            std::thread::sleep(Duration::from_millis(rng.u64(100..1000)));
        }
    }
    assert!(faults >= 4, "the jobs ended after {faults} faults");
    assert!(daemons.iter_mut().all(|daemon| daemon.process.status().is_none()), "a daemon has exited");
    wait_until("a reload", || daemons.iter().any(|daemon| daemon.process.log().contains("reloaded as")));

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

/// A graph of large values grows at random, and an actor counts, while its agent reloads and the others fail.
#[test]
fn every_value_is_right_and_an_actor_loses_no_call() {
    let (mut rng, mut cluster) = (seeded(), cluster(&[]));
    let (names, scratch) = (["a", "b", "steady"], Scratch::new());
    let start = |cluster: &mut Cluster, name: &str| {
        let (label, dir) = (format!("role={name}"), scratch.file(""));
        cluster.add_agent(
            name,
            &["--cpus", "2", "--store-size", "1MiB", "--label", &label, "--scratch-dir", &dir],
        );
    };
    names.iter().for_each(|name| start(&mut cluster, name));
    let mut job = values::job();
    job.spec.retries = 5;
    let pool = cluster.client().into_pool(&job).unwrap();
    let on_steady = CallOptions::default().with("on", "role=steady").unwrap();
    let actor = pool.options(on_steady).actor("accumulate 0", &[]).unwrap();
    let (mut live, mut total) = (vec![(pool.submit("sum 1", &[]).unwrap(), 1u64)], 0);
    for round in 0..12 {
        for _ in 0..40 {
            let (number, taken) = (rng.u64(..1000), [(); 2].map(|()| &live[rng.usize(..live.len())]));
            let value = pool.submit(format!("sum {number}"), &taken.map(|(value, _)| value)).unwrap();
            live.push((value, taken.iter().fold(number, |sum, (_, it)| sum.wrapping_add(*it))));
            if live.len() > 30 {
                live.swap_remove(rng.usize(..live.len()));
            }
            total += 1;
            actor.call("accumulate 1", &[]).unwrap();
        }
        let (value, wanted) = &live[rng.usize(..live.len())];
        assert_eq!(values::read(value), *wanted);
        let name = names[rng.usize(..2)];
        cluster.agents["steady"].signal(Signal::HUP);
        match round % 4 {
            3 => cluster.agents[name].signal(Signal::HUP),
            0 => start(&mut cluster, name),
            1 => pause(&cluster.agents[name], Duration::from_millis(rng.u64(..300))),
            _ => cluster
                .agents
                .values()
                .for_each(|it| values::break_connections(it.pid(), values::master_port(&cluster))),
        }
    }
    assert!(live.iter().all(|(value, wanted)| values::read(value) == *wanted));
    assert_eq!(values::read(&actor.call("accumulate 0", &[]).unwrap()), total);
    drop((live, actor, pool));
    let is_empty = |agent: &Process| values::stored_files(agent.pid(), scratch.file("").as_ref()) == [0, 0];
    wait_until("the stores to empty", || cluster.agents.values().all(is_empty));
}

/// Nothing may be lost or repeated at all, since nothing fails.
#[test]
fn every_kind_of_work_goes_on_together_through_reloads() {
    let Some(image) = Layer::busybox().filter(|_| !lacks_root()).map(|it| Image::new().layer(it)) else {
        return;
    };
    let mut cluster = Cluster::start(KAON, &["--shards", "2", "--mesos", "127.0.0.1:0"]);
    cluster.add_agent("a", &["--cpus", "8", "--shards", "2", "--store-size", "1MiB"]);
    cluster.add_agent("b", &["--cpus", "8", "--store-size", "1MiB"]);
    import(&cluster, &image, APP);
    let (cluster, scratch, sleep) = (&cluster, &Scratch::new(), Sleep::new());
    start_in_container(cluster, "true", &format!("--wait --instances 4 --health-timeout 1m -- {sleep}"))
        .finish()
        .exits(0);
    let noting = |name: &str| format!("echo {{index}} >> {}; echo {{index}}", scratch.file(name));
    scratch.write("main.py", "import sys\nprint(sys.argv[1])\n");
    let commands = |flags: &str, command: &[&str], count: u64| {
        let ran = on(cluster, &format!("-j 2 --count {count} {flags}"), command).finish();
        assert_eq!(ran.exits(0).numbers(), Vec::from_iter(0..count));
    };
    let kinds: [&(dyn Fn() + Sync); 7] = [
        &|| commands("--shell", &[&noting("attached")], 1000),
        &|| commands("--shell --direct", &[&noting("direct")], 1000),
        &|| commands(&format!("--image {APP}"), &["echo", "{index}"], 100),
        &|| commands("--warm", &["python3", &scratch.file("main.py"), "{index}"], 100),
        &|| {
            let job = submitted(cluster, "-j 2 --count 1000 --shell", &[&noting("detached")]);
            about(cluster, &format!("wait {job}")).exits(0);
        },
        &|| {
            let mut job = values::job();
            job.spec.max_running = Some(3);
            let pool = cluster.client().into_pool(&job).unwrap();
            let (actor, mut sum) =
                (pool.actor("accumulate 0", &[]).unwrap(), pool.submit("sum 0", &[]).unwrap());
            for count in 1..200 {
                sum = pool.submit("sum 1", &[&sum]).unwrap();
                assert_eq!([&sum, &actor.call("accumulate 1", &[]).unwrap()].map(values::read), [count; 2]);
            }
        },
        &|| {
            let mut scheduler = Scheduler::start(cluster, serde_json::json!({}));
            let mut index = 0;
            while index < 30 {
                let offer = scheduler.offer();
                let script = noting("mesos").replace("{index}", &index.to_string());
                scheduler.launch(&offer, &[mesos::script(&offer, &index.to_string(), &script)], 0.0);
                // The other work leaves small offers, and has others rescinded.
                match scheduler.end() {
                    end if end["state"] == "TASK_FINISHED" => index += 1,
                    end => assert!(
                        end["source"] == "SOURCE_MASTER" && end["reason"] != "REASON_AGENT_REMOVED",
                        "{end}"
                    ),
                }
            }
        },
    ];
    cluster.while_reloading(|| std::thread::scope(|scope| kinds.map(|kind| _ = scope.spawn(kind))));
    for (name, count) in [("attached", 1000), ("direct", 1000), ("detached", 1000), ("mesos", 30)] {
        assert_eq!(sh(&format!("cat {}", scratch.file(name))).numbers(), Vec::from_iter(0..count), "{name}");
    }
    let service = about(cluster, "service status web --json").json().remove(0);
    assert!(
        service["members"].as_array().unwrap().iter().all(|it| it["restarts"] == 0) && sleep.running() == 4
    );
    crate::reload::assert_undisturbed(cluster);
}

fn seeded() -> fastrand::Rng {
    let seed = std::env::var("KAON_CHAOS_SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("KAON_CHAOS_SEED={seed} picks the same faults");
    fastrand::Rng::with_seed(seed)
}
