//! Jobs and steps that depend on each other.

use kaon_testbed::{Cluster, wait_until};
use serde_json::{Value, json};

use crate::harness::*;

/// `kaon submit --file`, in the scratch directory.
fn submit_file(cluster: &Cluster, scratch: &Scratch, flags: &str, toml: &str) -> Ran {
    std::fs::write(scratch.path("job.toml"), toml).unwrap();
    let mut command = cluster.kaon(&["submit", "--file", "job.toml"]);
    command.args(flags.split_whitespace()).current_dir(scratch.path("")).finish()
}

fn step(name: &str, keys: &str, script: &str) -> String {
    format!("[[step]]\nname = '{name}'\nshell = true\ncommand = '{script}'\n{keys}\n")
}

fn states(cluster: &Cluster, job: &str) -> Vec<Value> {
    about(cluster, &format!("results {job} --json")).exits(0).column("state")
}

#[test]
fn a_job_waits_for_another_and_says_so() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let script = format!("{}; touch {}", scratch.gate("go"), scratch.file("made"));
    submitted(&cluster, "--name first --shell", &[&script]);
    let second = submitted(&cluster, "--after first", &["test", "-e", &scratch.file("made")]);
    let attached = on(&cluster, "--after first", &["test", "-e", &scratch.file("made")]).start();
    let why = about(&cluster, &format!("explain {second} --json")).exits(0).json().remove(0);
    assert_eq!(why["reasons"][0]["waits_for"], "dependency");
    assert_eq!(status(&cluster, &second)["after"], json!([{"job": 1, "by_index": false}]));
    attached.process.wait_for_log("waits for job 1");
    scratch.create("go");
    about(&cluster, &format!("wait {second}")).exits(0);
    attached.finish().exits(0);
    submit(&cluster, "--after 99", &["true"]).finish().exits(2).says("no job 99");
}

#[test]
fn a_failure_skips_what_depends_on_it_and_a_retry_resumes_there() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    submitted(&cluster, "--name a", &["test", "-e", &scratch.file("mended")]);
    submitted(&cluster, "--name b --count 2 --after a", &["true"]);
    submitted(&cluster, "--name c --count 0 --after b", &["true"]);
    submitted(&cluster, "--name d --after c", &["true"]);
    about(&cluster, "wait d").exits(1).says("it depends on job 3, which did not succeed");
    assert_eq!(about(&cluster, "results b --json").column("reason"), ["dependency_failed"; 2]);
    on(&cluster, "--after a", &["true"]).finish().exits(1).says("job 1");
    scratch.create("mended");
    about(&cluster, "retry a").exits(0);
    about(&cluster, "wait d").exits(0);
    assert_eq!(about(&cluster, "results b --json").column("attempts"), [1, 1]);
}

#[test]
fn a_retry_leaves_the_own_failures_of_what_depends_on_it() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let toml =
        [step("a", "count = 2", "[ {index} = 0 ] || [ -e mended ]"), step("b", "after_each = 'a'", "false")];
    submit_file(&cluster, &scratch, "--name flow", &toml.concat()).exits(0);
    about(&cluster, "wait flow").exits(1);
    assert_eq!(states(&cluster, "flow/b"), ["failed", "skipped"]);
    scratch.create("mended");
    about(&cluster, "retry flow/a").exits(0);
    about(&cluster, "wait flow").exits(1);
    assert_eq!(about(&cluster, "results flow/b --json").column("attempts"), [1, 1]);
}

#[test]
fn steps_follow_each_other_whole_or_index_by_index() {
    let (cluster, scratch) = (cluster(&[4]), Scratch::new());
    std::fs::write(scratch.path("in.csv"), "word\nx\ny\nz\n").unwrap();
    let toml = [
        "name = 'flow'\n".into(),
        step("sum", "after = ['copy']", "cat x.2 y.2 z.2"),
        step("copy", "after_each = 'make'", "cp {word}.1 {word}.2"),
        step(
            "make",
            "csv = 'in.csv'",
            "[ {word} != y ] || until [ -e go ]; do sleep 0.01; done; echo {word} > {word}.1",
        ),
    ];
    assert_eq!(submit_file(&cluster, &scratch, "", &toml.concat()).exits(0).stdout, "1\n");
    wait_until("two copies", || status(&cluster, "flow/copy")["counts"]["succeeded"] == 2);
    assert_eq!(status(&cluster, "flow/sum")["state"], "waiting");
    assert_eq!(about(&cluster, "tasks flow --json").column("index"), [1]);
    assert!(about(&cluster, "explain flow").stdout.contains("step copy: it depends on step 1/make"));
    let follower = cluster.kaon(&["logs", "flow", "--follow"]).start();
    scratch.create("go");
    about(&cluster, "wait flow").exits(0);
    assert_eq!(follower.finish().exits(0).stdout, "x\ny\nz\n");
    let steps =
        Vec::from_iter(about(&cluster, "results 1 --json").json().iter().map(|it| it["step"].clone()));
    assert_eq!(steps, ["make", "make", "make", "copy", "copy", "copy", "sum"]);
    let listed = about(&cluster, "jobs --json").json();
    assert_eq!((listed.len(), &listed[0]["tasks"], &listed[0]["steps"]), (1, &json!(7), &json!(3)));
    assert_eq!(status(&cluster, "last")["job"], 1);
    assert!(about(&cluster, "status 1").stdout.contains("each of make"));
    about(&cluster, "status flow/cpy").exits(2).says("did you mean copy?");
    about(&cluster, "forget flow/sum").exits(2).says("only with its graph");
    about(&cluster, "forget flow").exits(0);
    about(&cluster, "status 2").exits(2);
}

#[test]
fn a_graph_is_retried_from_what_failed_even_after_a_restart() {
    let (mut cluster, scratch) = (cluster(&[2]), Scratch::new());
    let toml = [
        step("a", "array = '1-3'", "echo a{index} >> ran; [ {index} != 2 ] || [ -e mended ]"),
        step("b", "after_each = 'a'", "echo b{index} >> ran"),
        step("c", "after = 'b'", "echo c >> ran"),
        step("aside", "", "echo aside >> ran"),
    ];
    submit_file(&cluster, &scratch, "", &toml.concat()).exits(0);
    about(&cluster, "wait 1").exits(1).says("5 succeeded, 1 failed, 2 skipped; step 1/a did not succeed");
    assert_eq!(states(&cluster, "1/b"), ["succeeded", "skipped", "succeeded"]);
    cluster.restart_master();
    for (verb, ran) in [("retry 1", 7), ("retry 1/a", 10)] {
        about(&cluster, verb).exits(0);
        about(&cluster, "wait 1").exits((ran == 7).into());
        assert_eq!(scratch.lines("ran").len(), ran);
        scratch.create("mended");
    }
    assert_eq!(scratch.lines("ran")[6..], ["a2", "a2", "b2", "c"]);
}

#[test]
fn a_cancel_ends_every_step_and_what_comes_after() {
    let (cluster, scratch, sleep) = (cluster(&[1]), Scratch::new(), Sleep::new());
    let toml = step("a", "", &format!("exec {sleep}")) + &step("b", "after = 'a'", "true");
    submit_file(&cluster, &scratch, "--name one", &toml).exits(0);
    submit_file(&cluster, &scratch, "--name two --after one", &toml).exits(0);
    sleep.wait_for(1);
    about(&cluster, "cancel one").exits(0);
    about(&cluster, "wait two").exits(1);
    assert_eq!((status(&cluster, "one")["state"].clone(), sleep.running()), (json!("canceled"), 0));
    assert_eq!([states(&cluster, "one"), states(&cluster, "two")], [["canceled"; 2], ["skipped"; 2]]);
}

#[test]
fn a_bad_graph_is_named_and_leaves_nothing() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    std::fs::write(scratch.path("lines"), "a\nb\n").unwrap();
    let first = step("first", "lines = 'lines'", "touch ran");
    for (more, cause) in [
        (step("a", "after = 'b'", "true") + &step("b", "after_each = 'a'", "true"), "cycle: a → b → a"),
        (step("a", "after = 'frist'", "true"), "did you mean first?"),
        (step("first", "", "true"), "two steps are named first"),
        (step("a/b", "", "true"), "slash"),
        (step("a", "after_each = 'first'\ncount = 3", "true"), "they have 3 and 2 tasks"),
        (step("a", "lines = 'absent'", "true"), "step a: "),
        (step("a", "timeot = '5s'", "true"), "timeot"),
        (step("a", "mem = 'much'", "true"), "line 10"),
    ] {
        submit_file(&cluster, &scratch, "", &(first.clone() + &more)).exits(2).says(cause);
    }
    submit_file(&cluster, &scratch, "", "").exits(2).says("[[step]]");
    submit_file(&cluster, &scratch, "--count 2", &first).exits(2).says("--file");
    let shown = submit_file(&cluster, &scratch, "--dry-run", &first).exits(0).stdout;
    assert_eq!(shown.matches("touch ran").count(), 2, "{shown}");
    assert_eq!((about(&cluster, "jobs --json").json(), scratch.path("ran").exists()), (vec![], false));
}

#[test]
fn a_skipped_job_says_what_to_retry() {
    let cluster = cluster(&[1]);
    submitted(&cluster, "--name a --shell", &["exit 3"]);
    about(&cluster, "wait a").exits(1);
    submit(&cluster, "--name b --after a", &["true"]).finish().exits(0).says("job 1 did not succeed");
    submitted(&cluster, "--name c --after b", &["true"]);
    about(&cluster, "wait c").exits(1);
    let [a, c] = ["explain a", "explain c"].map(|words| about(&cluster, words).exits(0).stdout);
    assert!(a.contains("task 0: ") && a.contains("`kaon retry 1`") && c.contains("`kaon retry 1`"), "{a}{c}");
    about(&cluster, "retry c").exits(2).says("`kaon retry 1`");
    about(&cluster, "forget a").exits(0);
    about(&cluster, "retry b").exits(0).says("job 1, which was forgotten");
    about(&cluster, "wait c").exits(0);
}

#[test]
fn a_graph_says_how_its_indexes_are_named() {
    let (cluster, scratch) = (cluster(&[]), Scratch::new());
    let graph = |keys: &str| {
        step("a", "count = 2", "true") + &step("b", &format!("after_each = 'a'\n{keys}"), "true")
    };
    for keys in ["count = 3", "array = '1-2'"] {
        submit_file(&cluster, &scratch, "--dry-run", &graph(keys)).exits(2).says("name no tasks in b");
    }
    submit_file(&cluster, &scratch, "", &graph("array = '0,1'")).exits(0);
    about(&cluster, "logs 1 1").exits(2).says("1/STEP 1");
}

#[test]
fn what_no_agent_can_run_is_named_when_it_is_submitted_or_retried() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    submit(&cluster, "", &["false"]).finish().exits(0).says("job 1 waits: no agent is up");
    submit(&cluster, "--cpus 2", &["true"]).finish().exits(0).says("job 2 waits: no agent is up");
    submit(&cluster, "--after 2 --cpus 2", &["true"])
        .finish()
        .exits(0)
        .says("the new job waits: no agent is up");
    cluster.add_agent("a", &["--cpus", "2", "--mem", "1GiB"]);
    about(&cluster, "wait 1").exits(1);
    let ran = submit(&cluster, "--after 1 --cpus 9", &["true"]).finish().exits(0).says("is skipped");
    assert!(!ran.stderr.contains("waits"), "{}", ran.stderr);
    about(&cluster, "retry 1 --mem 2GiB").exits(0).says("the largest agent, a, has 2 cpus and 1.0 GiB");
    assert_eq!(submit(&cluster, "--cpus 2", &["true"]).finish().exits(0).stderr, "");
    let toml = [step("x", "", "true"), step("y", "on = 'rack=z'", "true"), step("z", "cpus = 3", "true")];
    let ran = submit_file(&cluster, &scratch, "", &toml.concat()).exits(0);
    assert!(
        !ran.says("step y waits: no agent that is up meets")
            .says("step z waits: each")
            .stderr
            .contains("step x")
    );
    let ran = submit(&cluster, "--each-agent --cpus 3", &["true"]).finish().exits(0);
    ran.says("step a waits: each task asks for 3 cpus, and its agent, a, has 2 cpus");
    submit(&cluster, "--on rack=z", &["true"])
        .finish()
        .exits(0)
        .says("no agent that is up meets --on rack=z");
    let behind = submitted(&cluster, "--after last --cpus 9", &["true"]);
    let reasons = &about(&cluster, &format!("explain {behind} --json")).json()[0]["reasons"];
    assert_eq!([&reasons[0]["waits_for"], &reasons[1]["waits_for"]], ["dependency", "resource"]);
    about(&cluster, "drain a").exits(0);
    for flags in ["", "--cpus 2"] {
        submit(&cluster, flags, &["true"]).finish().exits(0).says("is draining");
    }
    for words in
        ["run --each-agent -- true", "submit --each-agent -- true", "bench --each-agent true", "bench true"]
    {
        about(&cluster, words).exits(125).says("`kaon undrain a`");
    }
    about(&cluster, "bench --cpus 9 true").exits(2).says("lower --cpus");
}

#[test]
fn each_failed_step_is_explained_with_the_limit_to_raise() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let steps = [
        step("bad", "", "false"),
        step("slow", "timeout = '10ms'", "sleep 600"),
        step("last", "after = ['bad', 'slow']", "true"),
    ];
    submit_file(&cluster, &scratch, "", &steps.concat()).exits(0);
    about(&cluster, "wait 1").exits(1);
    let words = about(&cluster, "explain 1").exits(0).stdout;
    assert!(
        words.contains("`kaon retry 1` runs") && words.contains("kaon retry 1/slow --timeout TIME"),
        "{words}"
    );
    assert!(words.contains("task 0 of step bad: ") && words.contains("task 0 of step slow: "), "{words}");
    assert!(about(&cluster, "explain 1/last").exits(0).stdout.contains("`kaon retry 1` runs every step"));
    about(&cluster, "retry 1/slow --timeout 20ms").exits(0);
}
