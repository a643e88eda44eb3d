//! Where and when tasks run.

use std::collections::BTreeSet;
use std::process::Stdio;

use kaon_client::{Event, Job, Tasks};
use kaon_testbed::{Cluster, status_bytes, wait_until};
use rustix::process::Signal;

use crate::harness::*;

#[test]
fn agents_that_join_mid_job_get_work_and_each_index_runs_once() {
    let (mut cluster, scratch) = (cluster(&[2]), Scratch::new());
    // The first agent gets stuck, so the job ends only if the newcomers take over even what it had queued.
    let script = format!(
        "echo {{index}} >>{marks}; [ $KAON_AGENT != a -o {{index}} -lt 500 ] || {{ touch {}; {}; }}",
        scratch.file("stuck"),
        scratch.gate("go"),
        marks = scratch.file("marks"),
    );
    let run = on(&cluster, "--count 10000 --json --shell", &[&script]).start();
    scratch.wait_for("stuck");
    ["b", "c"].into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "2"]));
    wait_until("every task to start", || scratch.lines("marks").len() >= 10_000);
    scratch.create("go");
    let agents: BTreeSet<_> = run.finish().exits(0).column("agent").iter().map(ToString::to_string).collect();
    let marks = scratch.lines("marks");
    assert_eq!((agents.len(), marks.len(), BTreeSet::from_iter(&marks).len()), (3, 10_000, 10_000));
}

#[test]
fn no_task_waits_behind_a_long_one_while_a_cpu_is_idle() {
    let (cluster, scratch) = (cluster(&[1, 1, 2]), Scratch::new());
    // Each of the last four tasks waits until all four have started.
    let gates = ["996", "997", "998", "999"].map(|name| scratch.gate(name)).join("; ");
    let script = format!("[ {{index}} -lt 996 ] || {{ touch {}{{index}}; {gates}; }}", scratch.file(""));
    on(&cluster, "--count 1000 --shell", &[&script]).finish().exits(0);
}

#[test]
fn a_large_task_gets_through_an_endless_stream_which_goes_on_beside_it() {
    let (cluster, scratch) = (cluster(&[4, 4]), Scratch::new());
    let stream = on(&cluster, "--count 1000000000", &["echo"]).start();
    wait_until("the stream to run", || stream.printed_bytes() > 100);
    let large =
        on(&cluster, "--cpus 4 --shell", &[&format!("touch {}; {}", scratch.file("in"), scratch.gate("go"))])
            .start();
    scratch.wait_for("in");
    let so_far = stream.printed_bytes();
    wait_until("the stream to go on", || stream.printed_bytes() > so_far + 1000);
    scratch.create("go");
    large.finish().exits(0);
}

#[test]
fn two_floods_share_the_cluster_evenly() {
    let (cluster, scratch, sleeps) = (cluster(&[4, 2]), Scratch::new(), [Sleep::new(), Sleep::new()]);
    // Tasks are short until the gate opens, and then keep the slots that they have.
    let runs = sleeps.each_ref().map(|sleep| {
        on(
            &cluster,
            "--count 1000000000 --shell",
            &[&format!("echo; [ ! -e {} ] || {sleep}", scratch.file("hold"))],
        )
        .start()
    });
    wait_until("both to run", || runs.iter().all(|run| run.printed_bytes() > 500));
    scratch.create("hold");
    sleeps.iter().for_each(|sleep| sleep.wait_for(3));
}

#[test]
fn cpus_memory_and_j_each_limit_how_many_run_at_once() {
    let mut cluster = cluster(&[]);
    cluster.add_agent("a", &["--cpus", "4", "--mem", "1GiB"]);
    for (flags, most) in [("--cpus 0.5", 8), ("--cpus 1.5", 2), ("--mem 300MiB", 3), ("-j 1", 1)] {
        let scratch = Scratch::new();
        let (log, gate) = (scratch.file("log"), scratch.gate("go"));
        let run = on(
            &cluster,
            &format!("--count 100 {flags} --shell"),
            &[&format!("echo 1 >>{log}; {gate}; echo -1 >>{log}")],
        )
        .start();
        wait_until("the first tasks", || scratch.lines("log").len() >= most);
        scratch.create("go");
        run.finish().exits(0);
        let running = scratch.lines("log").into_iter().scan(0, |sum, step| {
            *sum += step.parse::<i32>().unwrap();
            Some(*sum)
        });
        assert_eq!(running.max(), Some(most as i32), "{flags}");
    }
}

#[test]
fn a_task_that_fits_nowhere_says_why_and_waits_for_a_larger_agent() {
    let mut cluster = cluster(&[2, 8]);
    let run = on(&cluster, "--cpus 16", &["true"]).start();
    run.process.wait_for_log("each task asks for 16 cpus, and the largest agent, b, has 8 cpus");
    cluster.add_agent("small", &["--cpus", "1"]);
    cluster.add_agent("c", &["--cpus", "16"]);
    assert_eq!(run.finish().exits(0).stderr.matches("can't run").count(), 1);
}

#[test]
fn a_run_is_told_in_the_words_of_a_submit_what_no_agent_has() {
    let cluster = cluster(&[1]);
    for (flags, words) in [
        ("--resource gpus=1", "no agent offers gpus"),
        ("--cpus 2 --on name=a", "its agent, a, has 1 cpu"),
        ("--on rack=z", "no agent that is up meets --on rack=z"),
    ] {
        submit(&cluster, flags, &["true"]).finish().exits(0).says(words);
        for way in ["", "--direct"] {
            on(&cluster, &format!("{flags} {way}"), &["true"]).start().process.wait_for_log(words);
            assert_eq!(
                on(&cluster, &format!("{flags} {way} --count 0"), &["true"]).finish().exits(0).stderr,
                ""
            );
        }
    }
}

#[test]
fn an_agent_on_which_every_task_fails_is_excluded_once_they_succeed_elsewhere() {
    let cluster = cluster(&[4, 2]);
    let ran = on(&cluster, "--count 300 --retries 1 --json --shell", &["[ $KAON_AGENT = b ]"]).finish();
    let attempts = ran.exits(0).says("agent a is excluded").column("attempts");
    assert!(attempts.iter().filter(|&attempts| attempts == 2).count() < 100);
}

#[test]
fn an_agent_that_lacks_the_directory_costs_no_task_and_no_retry() {
    if lacks_root() {
        return;
    }
    let (mut cluster, scratch) = (cluster(&[2]), Scratch::new());
    std::fs::create_dir(scratch.path("work")).unwrap();
    let hide = format!("mount -t tmpfs none {} && exec \"$@\"", scratch.file(""));
    cluster.add_wrapped_agent(&["unshare", "--mount", "sh", "-c", &hide, "-"], "blind", &["--cpus", "8"]);
    let ran = on(&cluster, "--count 200 --json", &["true"]).current_dir(scratch.path("work")).finish();
    let ran = ran.exits(0).says("agent blind is excluded").says(&scratch.file("work"));
    assert!(ran.json().iter().all(|result| result["agent"] == "a" && result["attempts"] == 1));
    assert!(on(&cluster, "--cpus 8", &["true"]).current_dir("/").finish().exits(0).stderr.is_empty());
}

#[test]
fn a_misspelt_command_fails_the_job_at_once_and_excludes_nobody() {
    let cluster = cluster(&[2, 2, 2]);
    let ran = on(&cluster, "--count 1000000000000 --retries 5", &["ehco"]).finish().exits(1);
    let ran = ran.says("command not found: ehco").says("1000000000000 failed");
    assert!(!ran.stderr.contains("excluded") && ran.stderr.lines().count() < 25);
    assert_eq!(
        on(&cluster, "--count 50 --json", &["ehco"]).finish().column("reason"),
        ["command_not_found"; 50]
    );
}

#[test]
fn a_failed_task_is_retried_on_another_agent_and_only_its_last_output_counts() {
    let (cluster, scratch) = (cluster(&[1, 1]), Scratch::new());
    let script = format!("echo $KAON_AGENT >>{}; echo $KAON_ATTEMPT; exit 4", scratch.file("agents"));
    let result = on(&cluster, "--retries 2 --json --shell", &[&script]).finish().exits(4).json().remove(0);
    assert!(result["attempts"] == 3 && result["stdout"] == "3\n");
    assert_ne!(scratch.lines("agents")[0], scratch.lines("agents")[1]);
}

#[test]
fn after_too_many_failures_running_tasks_finish_and_the_rest_are_skipped() {
    for source in ["--count 6", "--lines -"] {
        let script = "case {index} in 0) sleep 1;; 2|3) exit 1;; esac";
        let ran = local(&format!("{source} -j 2 --max-failures 2 --json --shell"), &[script])
            .feed("x\n".repeat(6))
            .finish();
        let states = ran.exits(1).column("state");
        assert_eq!(states[..4], ["succeeded", "succeeded", "failed", "failed"]);
        assert_eq!(states.len(), 6);
    }
    let ran = local("--count 4 -j 1 --max-failures 1 --json", &["test", "{index}", "=", "0"]).finish();
    assert_eq!(ran.column("state"), ["succeeded", "failed", "skipped", "skipped"]);
}

#[test]
fn a_job_that_gives_up_ends_even_if_its_input_does_not() {
    let mut yes = kaon_testbed::Process::spawn(std::process::Command::new("yes").stdout(Stdio::piped()));
    let ran =
        local("--lines - --max-failures 1", &["false"]).stdin(yes.child.stdout.take().unwrap()).finish();
    ran.exits(1).says("the rest of its input was not read");
}

#[test]
fn ctrl_c_counts_every_task() {
    let sleep = Sleep::new();
    let run = local("--count 1000 -j 2 --shell", &[&format!("[ {{index}} -lt 10 ] || {sleep}")]).start();
    sleep.wait_for(2);
    run.process.signal(Signal::INT);
    run.finish().exits(130).says("10 succeeded, 990 canceled");
}

#[test]
fn sharded_daemons_run_many_jobs_at_once() {
    let mut cluster = Cluster::start(KAON, &["--shards", "3"]);
    ["a", "b", "c"].into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "3", "--shards", "2"]));
    let runs: Vec<_> =
        (0..24).map(|_| on(&cluster, "--count 100 --json --shell", &["echo $PPID"]).start()).collect();
    let results: Vec<_> = runs.into_iter().flat_map(|run| run.finish().exits(0).json()).collect();
    let distinct =
        |key: fn(&serde_json::Value) -> String| results.iter().map(key).collect::<BTreeSet<_>>().len();
    assert_eq!(distinct(|result| format!("{} {}", result["job"], result["index"])), 2400);
    assert!(
        distinct(|result| (result["job"].as_u64().unwrap() % 3).to_string()) > 1,
        "one master shard had every job"
    );
    assert!(distinct(|result| result["stdout"].to_string()) > 3, "each agent used one launcher");
    assert!(results.iter().all(|result| result["attempts"] == 1));
}

#[test]
fn ten_jobs_of_a_million_tasks_leave_the_masters_memory_flat() {
    let mut cluster = Cluster::start(KAON, &["--shards", "1"]);
    cluster.stay_local();
    cluster.add_light_agents(2, 8);
    let mut client = cluster.client();
    let resident_after_a_job = |_| {
        let mut job = Job::new(["true"]);
        job.tasks = Tasks::count(1_000_000);
        let mut run = client.run(job).unwrap();
        let events = std::iter::from_fn(|| run.next_event().unwrap());
        assert_eq!(events.filter(|event| matches!(event, Event::Finished(_))).count(), 1_000_000);
        status_bytes(cluster.master.pid(), "VmRSS").unwrap()
    };
    let resident: Vec<u64> = (0..10).map(resident_after_a_job).collect();
    // Keeping even one byte for each task would add more.
    assert!(resident[9] < resident[0] + (8 << 20), "{resident:?}");
}

#[test]
fn an_agent_that_only_fails_soon_gets_no_more_without_retries() {
    let cluster = cluster(&[1, 1]);
    let script = "test $KAON_AGENT = b && sleep 0.01";
    let failures = |ran: Ran| ran.column("state").iter().filter(|state| *state == "failed").count();
    for flags in ["", "--direct"] {
        let ran = on(&cluster, &format!("--count 100 --json --shell {flags}"), &[script]).finish();
        assert!(failures(ran.exits(1).says("agent a is excluded")) < 40);
    }
    submitted(&cluster, "--count 100 --shell", &[script]);
    about(&cluster, "wait last").exits(1);
    assert!(failures(about(&cluster, "results last --json")) < 40);
    let ran = on(&cluster, "--count 200", &["false"]).finish().exits(1).says("200 failed");
    assert!(!ran.stderr.contains("excluded"));
}
