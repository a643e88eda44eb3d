//! Calls to executors, through the Rust library.

use std::collections::BTreeSet;
use std::time::Duration;

use kaon_client::executor::{Executor, ExecutorError};
use kaon_client::{Call, CallError, Job, Pool, limits};
use kaon_testbed::{Cluster, wait_until};
use rustix::process::Signal;

use crate::harness::{Runnable, Scratch, cluster, on};

/// Started by an agent, this is the executor of all the other tests. A call is a verb, a space and some bytes.
#[test]
fn an_executor_that_no_agent_started_says_so() {
    let mut executor = match Executor::connect() {
        Ok(executor) => executor,
        Err(error) => return assert!(matches!(error, ExecutorError::NoAgent), "{error}"),
    };
    while let Some(input) = executor.next_call().unwrap() {
        let (verb, rest) = input.split_at(input.iter().position(|&byte| byte == b' ').unwrap());
        let (rest, text) = (&rest[1..], || str::from_utf8(&rest[1..]).unwrap());
        let value = match verb {
            b"echo" | b"fail" => rest.to_vec(),
            b"pid" => std::process::id().to_string().into(),
            b"exit" => std::process::exit(text().parse().unwrap()),
            b"mark" => {
                let mut file = std::fs::OpenOptions::new().append(true).create(true).open(text()).unwrap();
                std::io::Write::write_all(&mut file, b".").map(|()| Vec::new()).unwrap()
            }
            b"blob" => {
                executor.fetch(text().parse().unwrap()).unwrap_or_else(|error| error.to_string().into())
            }
            _ => std::process::Command::new("sh").args(["-c", text()]).output().unwrap().stdout,
        };
        executor.answer(if verb == b"fail" { Err(&value) } else { Ok(&value) }).unwrap();
    }
}

pub fn job() -> Job {
    let script = r#"exec "$0" --exact cluster::calls::an_executor_that_no_agent_started_says_so >/dev/null"#;
    Job::new(["sh".into(), "-c".into(), script.into(), std::env::current_exe().unwrap()])
}

fn pool(cluster: &Cluster) -> Pool {
    cluster.client().into_pool(&job()).unwrap()
}

/// Runs a test with a client that shares the executors' rings, and with one that reaches them through the agent, by TLS.
fn on_both_routes(cpus: u32, test: impl Fn(Cluster)) {
    let mut local = Cluster::start(crate::harness::KAON, &[]);
    local.stay_local();
    local.add_agent("a", &["--cpus", &cpus.to_string()]);
    test(local);
    test(cluster(&[cpus]));
}

pub fn text(call: Call) -> String {
    String::from_utf8(call.wait_timeout(kaon_testbed::WAIT_LIMIT).unwrap().unwrap()).unwrap()
}

fn echoes(pool: &Pool, count: u32) {
    let calls: Vec<_> = (0..count).map(|number| pool.call(format!("echo {number}"))).collect();
    assert!(calls.into_iter().zip(0..).all(|(call, number)| text(call) == number.to_string()));
}

#[test]
fn every_call_gets_its_own_answer_from_any_thread() {
    let mut cluster = Cluster::start(crate::harness::KAON, &["--shards", "2"]);
    ["a", "b"].into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "2", "--shards", "2"]));
    let pool = pool(&cluster);
    std::thread::scope(|scope| {
        scope.spawn(|| echoes(&pool, 20_000));
        (0..3).for_each(|_| _ = scope.spawn(|| (0..300).for_each(|_| echoes(&pool, 1))));
    });
    assert_eq!(pool.call("fail no").wait(), Err(CallError::Failed("no".into())));
}

#[test]
fn a_call_is_a_future_that_needs_no_runtime_of_kaons() {
    on_both_routes(1, |cluster| {
        let pool = pool(&cluster);
        let both = futures_lite::future::zip(pool.call("echo one"), pool.call("echo two"));
        assert_eq!(futures_lite::future::block_on(both), (Ok("one".into()), Ok("two".into())));
    });
}

#[test]
fn a_call_is_one_message_each_way_and_none_at_the_master() {
    let cluster = cluster(&[1]);
    let pool = pool(&cluster);
    wait_until("the pool to settle", || {
        let before = pool.traffic().with_master;
        (0..100).for_each(|_| echoes(&pool, 1));
        pool.traffic().with_master == before
    });
    let before = pool.traffic();
    // If the master had any part in these calls, they would hang.
    cluster.master.signal(Signal::STOP);
    (0..1000).for_each(|_| echoes(&pool, 1));
    cluster.master.signal(Signal::CONT);
    let after = pool.traffic();
    assert_eq!((after.to_agents - before.to_agents, after.from_agents - before.from_agents), (1000, 1000));
    assert_eq!(after.with_master, before.with_master);
}

#[test]
fn executors_stay_warm_and_are_no_more_than_asked_for() {
    on_both_routes(4, |cluster| {
        let mut job = job();
        job.max_running = Some(2);
        let pool = cluster.client().into_pool(&job).unwrap();
        let calls: Vec<_> = (0..40).map(|_| pool.call("sh sleep 0.01; echo $PPID")).collect();
        let pids: BTreeSet<_> = calls.into_iter().map(text).collect();
        assert!(pids.len() <= 2 && pids.contains(&(text(pool.call("pid ")) + "\n")), "{pids:?}");
    });
}

#[test]
fn inputs_values_and_blobs_of_any_size_arrive_whole() {
    on_both_routes(1, |cluster| {
        let pool = pool(&cluster);
        let (inline, piece) = (limits::INLINE_BYTES, limits::PIECE_BYTES);
        for size in
            [0, 1, inline - 5, inline - 4, inline, inline + 1, piece - 5, piece, 9 * piece, 20 * piece + 1]
        {
            let bytes: Vec<u8> = (0..size).map(|at| (at % 251) as u8).collect();
            assert!(pool.call([b"echo ", &bytes[..]].concat()).wait() == Ok(bytes.clone()), "{size}");
            let blob = pool.share(bytes.clone()).unwrap();
            assert!(pool.call(format!("blob {}", blob.number())).wait() == Ok(bytes), "{size}");
        }
        assert!(text(pool.call("blob 1")).contains("no blob 1"));
        let too_large = limits::PAYLOAD_BYTES + 1;
        assert_eq!(pool.call(vec![0; too_large]).wait(), Err(CallError::TooLarge(too_large)));
    });
}

#[test]
fn a_crash_in_a_batch_is_charged_to_its_call_alone() {
    on_both_routes(2, |cluster| {
        let pool = pool(&cluster);
        echoes(&pool, 2000);
        let calls: Vec<_> =
            (0..2000).map(|at| pool.call(if at % 700 == 1 { "exit 7" } else { "echo fine" })).collect();
        for (at, call) in calls.into_iter().enumerate() {
            let crashed = Err(CallError::Broke("its executor exited with code 7".into()));
            assert_eq!(call.wait(), if at % 700 == 1 { crashed } else { Ok("fine".into()) });
        }
    });
}

#[test]
fn a_call_past_its_timeout_is_killed_with_its_executor() {
    on_both_routes(1, |cluster| {
        let mut job = job();
        job.timeout = Some(Duration::from_secs(1));
        let pool = cluster.client().into_pool(&job).unwrap();
        let [first, slow, last] = ["pid ", "sh sleep 600", "pid "].map(|input| pool.call(input));
        assert_eq!(slow.wait(), Err(CallError::TimedOut));
        assert_ne!(text(first), text(last));
    });
}

#[test]
fn a_slow_call_holds_up_none_that_shared_its_batch() {
    on_both_routes(2, |cluster| {
        let scratch = Scratch::new();
        let pool = pool(&cluster);
        echoes(&pool, 5000);
        let before: Vec<_> = (0..500).map(|_| pool.call("echo before")).collect();
        let slow = pool.call(format!("sh {}", scratch.gate("go")));
        echoes(&pool, 500);
        before.into_iter().for_each(|call| assert_eq!(text(call), "before"));
        scratch.create("go");
        text(slow);
    });
}

#[test]
fn a_call_that_is_queued_at_an_agent_can_be_canceled() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let pool = pool(&cluster);
    echoes(&pool, 1000);
    let mut running = pool.call(format!("sh touch {}; {}", scratch.file("started"), scratch.gate("go")));
    scratch.wait_for("started");
    let sent = pool.traffic().to_agents;
    let mut queued = pool.call(format!("sh touch {}", scratch.file("ran")));
    wait_until("it to be sent", || pool.traffic().to_agents > sent);
    wait_until("its agent to give it back", || queued.cancel());
    assert!(!running.cancel());
    scratch.create("go");
    echoes(&pool, 1);
    assert_eq!((running.wait(), queued.wait()), (Ok(Vec::new()), Err(CallError::Canceled)));
    assert!(!scratch.path("ran").exists());
}

#[test]
fn the_calls_of_a_lost_agent_run_elsewhere() {
    on_both_routes(1, |mut cluster| {
        let scratch = Scratch::new();
        let pool = pool(&cluster);
        let call = pool.call(format!(
            "sh touch {}; {}; echo $KAON_AGENT",
            scratch.file("started"),
            scratch.gate("go")
        ));
        scratch.wait_for("started");
        cluster.agents.remove("a");
        cluster.add_agent("b", &["--cpus", "1"]);
        scratch.create("go");
        assert_eq!(text(call), "b\n");
    });
}

#[test]
fn an_executor_that_cannot_start_fails_every_call_with_its_last_words() {
    let cluster = cluster(&[2]);
    for (command, cause) in
        [(&["no-such-program"][..], "no-such-program"), (&["sh", "-c", "echo broken >&2; exit 3"], "broken")]
    {
        let pool = cluster.client().into_pool(&Job::new(command)).unwrap();
        for call in Vec::from_iter((0..50).map(|_| pool.call(""))) {
            let error = call.wait().unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}

#[test]
fn an_idle_pool_makes_way_for_a_job_and_then_goes_on() {
    on_both_routes(1, |cluster| {
        let pool = pool(&cluster);
        echoes(&pool, 10);
        on(&cluster, "--count 3", &["true"]).finish().exits(0);
        echoes(&pool, 10);
    });
}

#[test]
fn more_pools_than_cpus_all_get_their_turn() {
    on_both_routes(1, |cluster| {
        let pools = [(); 3].map(|()| pool(&cluster));
        let busy: Vec<_> = (0..5000).map(|_| pools[0].call("sh sleep 0.05")).collect();
        pools[1..].iter().for_each(|pool| echoes(pool, 100));
        assert!(busy.into_iter().next_back().unwrap().wait_timeout(Duration::ZERO).is_err());
    });
}

#[test]
fn dropping_a_pool_ends_its_calls_and_their_processes() {
    on_both_routes(1, |cluster| {
        let sleep = crate::harness::Sleep::new();
        let pool = pool(&cluster);
        let call = pool.call(format!("sh {sleep}"));
        sleep.wait_for(1);
        drop(pool);
        assert!(matches!(call.wait(), Err(CallError::Closed(_))));
        sleep.wait_for(0);
    });
}

#[test]
fn calls_on_one_host_go_on_while_both_daemons_are_stopped() {
    let mut cluster = Cluster::start(crate::harness::KAON, &[]);
    cluster.stay_local();
    cluster.add_agent("a", &["--cpus", "1"]);
    let pool = pool(&cluster);
    echoes(&pool, 10);
    cluster.master.signal(Signal::STOP);
    cluster.agents["a"].signal(Signal::STOP);
    std::thread::scope(|scope| {
        scope.spawn(|| echoes(&pool, 20_000));
        for _ in 0..3 {
            scope.spawn(|| (0..1000).for_each(|_| echoes(&pool, 1)));
        }
    });
    cluster.agents["a"].signal(Signal::CONT);
    cluster.master.signal(Signal::CONT);
}

#[test]
fn no_call_runs_twice_because_another_crashed_or_timed_out() {
    on_both_routes(2, |cluster| {
        let (scratch, mut job) = (Scratch::new(), job());
        job.timeout = Some(Duration::from_secs(2));
        let pool = cluster.client().into_pool(&job).unwrap();
        echoes(&pool, 2000);
        let input = |at| match at {
            100 | 700 | 701 => format!("sh printf . >>{}; kill -KILL $PPID", scratch.file("marks")),
            400 => format!("sh printf . >>{}; sleep 600", scratch.file("marks")),
            _ => format!("mark {}", scratch.file("marks")),
        };
        let calls = Vec::from_iter((0..1000).map(|at| pool.call(input(at))));
        let failed = Vec::from_iter(
            (0..).zip(calls).filter_map(|(at, call)| Some((at, call.wait().err()? == CallError::TimedOut))),
        );
        assert_eq!(failed, [(100, false), (400, true), (700, false), (701, false)]);
        assert_eq!(std::fs::read(scratch.path("marks")).unwrap().len(), 1000);
    });
}

#[test]
fn a_recall_takes_the_executor_whose_call_ends_first() {
    on_both_routes(2, |cluster| {
        let (scratch, pool) = (Scratch::new(), pool(&cluster));
        let slow = pool.call(format!("sh touch {}; {}", scratch.file("started"), scratch.gate("go")));
        scratch.wait_for("started");
        let busy = Vec::from_iter((0..5000).map(|_| pool.call("sh sleep 0.05")));
        text(busy.into_iter().next().unwrap());
        on(&cluster, "--count 3", &["true"]).finish().exits(0);
        scratch.create("go");
        text(slow);
    });
}
