//! A detached job's life, through the command line.

use kaon_testbed::{Cluster, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn a_submitted_job_has_the_results_that_a_run_has() {
    let (cluster, script) = (cluster(&[2]), "echo out {}; echo err >&2; [ {} != b ]");
    let id = submit(&cluster, "--lines - --shell", &[script]).feed(b"a\nb\n\xff\n").finish().exits(0).stdout;
    assert_eq!(id, "1\n");
    about(&cluster, "wait 1").exits(1).says("2 succeeded, 1 failed");
    let (stored, ran) = (
        about(&cluster, "results 1 --json").exits(0),
        on(&cluster, "--json --lines - --shell", &[script]).feed(b"a\nb\n\xff\n").finish(),
    );
    for field in [
        "index",
        "input",
        "input_base64",
        "state",
        "reason",
        "message",
        "exit_code",
        "attempts",
        "agent",
        "stdout",
        "stdout_base64",
        "stderr",
    ] {
        assert_eq!(stored.column(field), ran.column(field), "{field}");
    }
    let logs = about(&cluster, "logs last 1").exits(0);
    assert_eq!((&*logs.stdout, &*logs.stderr), ("out b\n", "err\n"));
    assert!(about(&cluster, "results 1").stdout.contains("b: exited with code 1"));
    assert_eq!(about(&cluster, "jobs --json").column("job"), [1]);
}

#[test]
fn a_job_is_named_by_id_by_its_newest_name_or_as_last() {
    let cluster = cluster(&[]);
    let ids = ["--name x", "--name x", "--count 0"].map(|flags| submitted(&cluster, flags, &["true"]));
    assert_eq!(
        ["x", "last", &ids[0]].map(|job| status(&cluster, job)["job"].to_string()),
        [&*ids[1], &ids[2], &ids[0]]
    );
    about(&cluster, "wait last").exits(0);
    let waiting = status(&cluster, "x");
    assert_eq!(
        (&waiting["state"], &waiting["counts"]["waiting"], &waiting["counts"]["lost"]),
        (&json!("waiting"), &json!(1), &json!(0))
    );
    assert!(waiting["note"].as_str().unwrap().contains("no agent is up"));
    for (words, cause) in [
        ("status 99", "no job 99"),
        ("status 0", "named 0"),
        ("wait y", "named y"),
        ("logs x 5", "no task 5"),
        ("forget x", "has not ended"),
        ("retry x", "has not ended"),
    ] {
        about(&cluster, words).exits(2).says(cause);
    }
}

#[test]
fn a_refused_submission_leaves_no_job() {
    let cluster = cluster(&[]);
    kaon(&["submit", "--", "true"]).finish().exits(125).says("kaon master");
    submit(&cluster, "--name 12", &["true"]).finish().exits(2).says("neither a number");
    submit(&cluster, "--at-most-once --retries 1", &["true"]).finish().exits(2).says("at most once");
    sh(&format!(
        "printf 'a\\nb\\0' | {KAON} submit --access {} --lines - -- true || [ $? = 2 ]",
        cluster.access().display()
    ))
    .says("line 2");
    assert_eq!(about(&cluster, "jobs --json").stdout, "");
}

#[test]
fn large_inputs_and_outputs_are_stored_whole() {
    let cluster = cluster(&[2]);
    let lines: String = (0..40).map(|number| format!("{}{number}\n", "0".repeat(100_000))).collect();
    submit(&cluster, "--lines - --shell", &["echo {}; echo {}; echo {}"]).feed(&lines).finish().exits(0);
    let logs = about(&cluster, "logs last --follow").exits(0);
    assert_eq!(logs.numbers(), Vec::from_iter((0..120).map(|number| number / 3)));
    let results = about(&cluster, "results last --json");
    assert_eq!(results.column("input"), Vec::from_iter(lines.lines()));
    assert!(
        results
            .column("stdout")
            .iter()
            .zip(lines.lines())
            .all(|(stdout, line)| *stdout == format!("{line}\n").repeat(3))
    );
}

#[test]
fn logs_follow_a_running_task() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let job = submitted(
        &cluster,
        "--array 4,7 --shell",
        &[&format!("echo begins {{index}}; {}; echo ends", scratch.gate("go"))],
    );
    let (mut follower, mut lines) = cluster.kaon(&["logs", &job, "7", "--follow"]).start_piped();
    assert_eq!(read_line(&mut lines), "begins 7");
    assert_eq!(about(&cluster, &format!("logs {job} 7")).stdout, "begins 7\n");
    assert_eq!(about(&cluster, "tasks --json").column("index"), [4, 7]);
    scratch.create("go");
    assert_eq!((read_line(&mut lines), follower.wait().code()), ("ends".into(), Some(0)));
}

#[test]
fn a_canceled_job_accounts_for_every_task_and_can_be_retried() {
    let (cluster, scratch, sleep) = (cluster(&[2]), Scratch::new(), Sleep::new());
    let script = format!(
        "echo {{}} >> {}; [ {{}} -lt 3 -o -e {} ] || {sleep}",
        scratch.file("marks"),
        scratch.file("fixed")
    );
    submit(&cluster, "--lines - --shell", &[&script])
        .feed((0..50).map(|number| format!("{number}\n")).collect::<String>())
        .finish()
        .exits(0);
    sleep.wait_for(2);
    about(&cluster, "cancel last").exits(0);
    assert_eq!((sleep.running(), &status(&cluster, "last")["state"]), (0, &json!("canceled")));
    let results = about(&cluster, "results last --json");
    assert_eq!(results.column("state"), [&["succeeded"; 3][..], &["canceled"; 47]].concat());
    assert_eq!(results.column("input")[49], "49");

    scratch.create("fixed");
    about(&cluster, "retry last").exits(0);
    about(&cluster, "wait last").exits(0);
    assert_eq!(scratch.lines("marks").len(), 52);
    let attempts = about(&cluster, "results last --json").column("attempts");
    assert_eq!((attempts.len(), attempts.iter().filter(|attempts| **attempts == 2).count()), (50, 2));
    about(&cluster, "forget last").exits(0);
    about(&cluster, "status last").exits(2);
}

#[test]
fn a_retry_can_change_the_limits() {
    let cluster = cluster(&[1]);
    let job = submitted(
        &cluster,
        "--count 5 --timeout 50ms --max-failures 1 --shell",
        &["[ $KAON_ATTEMPT = 2 -o {index} != 0 ] || sleep 600"],
    );
    about(&cluster, "wait last").exits(1).says("1 timed out, 4 skipped");
    about(&cluster, "retry last --timeout 1h").exits(0);
    about(&cluster, "wait last").exits(0);
    assert_eq!(about(&cluster, &format!("tasks {job} 0,4 --json")).column("attempts"), [2, 1]);
}

#[test]
fn a_trillion_tasks_cost_nothing_until_they_run() {
    let cluster = cluster(&[1]);
    submitted(&cluster, "--count 1000000000000", &["no-such-program"]);
    about(&cluster, "wait last").exits(1).says("1000000000000 failed").says("no-such-program");
}

#[test]
fn at_most_once_ends_a_lost_agents_task_as_lost() {
    let (mut cluster, sleep) = (cluster(&[2]), Sleep::new());
    submitted(&cluster, "--count 3 --at-most-once --shell", &[&format!("[ $KAON_AGENT = b ] || {sleep}")]);
    sleep.wait_for(2);
    cluster.agents.remove("a");
    cluster.add_agent("b", &[]);
    about(&cluster, "wait last").exits(1);
    assert_eq!(about(&cluster, "results last --json").column("state"), ["lost", "lost", "succeeded"]);
    about(&cluster, "logs last").exits(1).says("its agent was lost");
}

#[test]
fn the_oldest_output_and_jobs_go_as_the_master_is_told() {
    let mut cluster = Cluster::start(KAON, &["--keep-output", "1MiB"]);
    cluster.add_agent("a", &[]);
    for _ in 0..5 {
        submitted(&cluster, "", &["head", "-c", "400000", "/dev/zero"]);
        about(&cluster, "wait last").exits(0);
    }
    about(&cluster, "logs 1").exits(1).says("--keep-output");
    assert_eq!(about(&cluster, "results 1 --json").column("stdout_truncated"), [true]);
    assert_eq!(about(&cluster, "logs last").exits(0).bytes.len(), 400_000);
    cluster.restart_master_with(&["--keep-jobs", "1ms"]);
    wait_until("all to be forgotten", || about(&cluster, "jobs --json").json() == Vec::<Value>::new());
    wait_until("their output to go", || {
        std::fs::read_dir(cluster.state_dir().join("output")).unwrap().count() == 0
    });
}

#[test]
fn a_remark_that_cannot_be_written_fails_no_change() {
    let cluster = cluster(&[1]);
    let full = || std::fs::File::options().write(true).open("/dev/full").unwrap();
    for words in [
        "submit --cpus 2 -- true",
        "submit --after 1 --cpus 2 -- true",
        "cancel 1",
        "service start web -- sleep 600",
        "service remove web",
        "drain a",
    ] {
        let output = cluster.kaon(&Vec::from_iter(words.split(' '))).stderr(full()).output().unwrap();
        assert_eq!(output.status.code(), Some(0), "{words}");
    }
    let output =
        submit(&cluster, "", &["true"]).stdout(full()).stderr(std::process::Stdio::piped()).output().unwrap();
    assert!(!output.status.success() && String::from_utf8(output.stderr).unwrap().contains("is stored"));
}

#[test]
fn reading_a_vast_canceled_job_costs_only_what_ran() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let script =
        format!("echo {{index}}; test {{index}} -lt 2 || {{ touch {}; sleep 600; }}", scratch.file("began"));
    let step = format!(
        "[[step]]\nname = 'a'\ncount = 1000000000\nshell = true\nat_most_once = true\ncommand = '{script}'\n"
    );
    std::fs::write(scratch.path("graph"), step).unwrap();
    about(&cluster, &format!("submit --name g --file {}", scratch.file("graph"))).exits(0);
    scratch.wait_for("began");
    about(&cluster, "cancel g").exits(0);
    about(&cluster, "wait g").exits(1);
    for job in ["g", "g/a"] {
        assert_eq!(about(&cluster, &format!("logs {job} --follow")).exits(0).stdout, "0\n1\n2\n");
        assert!(about(&cluster, &format!("trace {job}")).exits(0).stdout.contains("stages of 3 tasks"));
        for (format, lines) in [("--json", 3), ("--csv", 7), ("--failed", 2)] {
            let ran = about(&cluster, &format!("results {job} {format}")).exits(0).says("999999997 tasks");
            assert_eq!(ran.stdout.lines().count(), lines, "{format}");
        }
        about(&cluster, &format!("explain {job}")).exits(0);
        about(&cluster, &format!("tasks {job}")).exits(0);
    }
    assert_eq!(about(&cluster, "logs g/a 999999999").exits(0).stdout, "");
    let (_results, mut stdout) = cluster.kaon(&["results", "g", "--json", "--all"]).start_piped();
    assert!((0..4).map(|_| read_line(&mut stdout)).last().unwrap().contains("\"index\":3,"));
}
