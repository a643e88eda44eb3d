//! Files sent to agents, and output written there.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use kaon_testbed::{Cluster, wait_until};
use rustix::process::Signal;

use crate::cluster::calls;
use crate::harness::*;

/// A program, `tool`, that prints what is in `data`.
fn project() -> Scratch {
    let project = Scratch::new();
    fs::create_dir_all(project.path("data/deep")).unwrap();
    fs::write(project.path("data/deep/word"), "hello\n").unwrap();
    symlink("deep/word", project.path("data/link")).unwrap();
    fs::write(project.path("tool"), "#!/bin/sh\ntest ! -e unsent && cat data/link\n").unwrap();
    fs::set_permissions(project.path("tool"), fs::Permissions::from_mode(0o700)).unwrap();
    project.create("unsent");
    project
}

const SEND: &str = "--send tool --send data";

/// Adds an agent, and returns the directory of its scratch folders.
pub fn add_agent(cluster: &mut Cluster, name: &str, flags: &[&str]) -> Scratch {
    let dir = Scratch::new();
    cluster.add_agent(name, &[&["--cpus", "2", "--scratch-dir", &dir.file("")], flags].concat());
    dir
}

/// How many files below a directory have this in their path.
pub fn count(dir: &Path, part: &str) -> usize {
    let below = |entry: fs::DirEntry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
        true => count(&entry.path(), part),
        false => entry.path().to_string_lossy().contains(part).into(),
    };
    fs::read_dir(dir).into_iter().flatten().flatten().map(below).sum()
}

#[test]
fn every_kind_of_job_starts_among_its_files_which_an_agent_fetches_once() {
    let (mut cluster, project) = (cluster(&[]), project());
    let _dir = add_agent(&mut cluster, "a", &["--shards", "2"]);
    for how in ["", "--direct"] {
        let run = on(&cluster, &format!("{SEND} --count 5 {how}"), &["./tool"]);
        assert_eq!(project.run(run).exits(0).stdout, "hello\n".repeat(5));
    }
    project.run(submit(&cluster, SEND, &["./tool"])).exits(0);
    about(&cluster, "wait last").exits(0);
    assert_eq!(about(&cluster, "logs last").stdout, "hello\n");
    cluster.agents["a"].wait_for_log("fetched a job's files");
    assert_eq!(cluster.agents["a"].log().matches("fetched a job's files").count(), 1);
    let mut job = calls::job();
    job.send = vec![project.path("tool"), project.path("data")];
    assert_eq!(calls::text(cluster.client().into_pool(&job).unwrap().call("sh ./tool")), "hello\n");
}

#[test]
fn an_embedded_cluster_takes_files_and_leaves_none_behind() {
    let (project, temp) = (project(), Scratch::new());
    let mut run = local(
        "--send data/deep/word --cwd data --shell",
        &["cat deep/word $KAON_SCRATCH/data/deep/word; ls"],
    );
    run.env("TMPDIR", temp.path(""));
    assert_eq!(project.run(run).exits(0).stdout, "hello\nhello\ndeep\n");
    wait_until("nothing is left", || fs::read_dir(temp.path("")).unwrap().count() == 0);
}

#[test]
fn a_job_gets_the_files_as_they_were_sent_whatever_an_earlier_one_did() {
    let (mut cluster, project) = (cluster(&[]), project());
    let _dir = add_agent(&mut cluster, "a", &[]);
    let spoil =
        || project.run(on(&cluster, &format!("{SEND} --shell"), &["./tool; echo spoilt > data/link"]));
    assert_eq!([spoil().exits(0).stdout, spoil().exits(0).stdout], ["hello\n"; 2]);
    fs::write(project.path("data/deep/word"), "newer\n").unwrap();
    assert_eq!(spoil().exits(0).stdout, "newer\n");
}

#[test]
fn files_last_while_a_job_may_need_them_and_then_go() {
    const BRIEF: [&str; 2] = ["--keep-jobs", "1s"];
    let (mut cluster, project) = (Cluster::start(KAON, &BRIEF), project());
    let dir = add_agent(&mut cluster, "a", &["--keep-files", "1s"]);
    let job = project.run(submit(
        &cluster,
        &format!("{SEND} --on name=b --stdout {}", project.file("said")),
        &["./tool"],
    ));
    job.exits(0);
    cluster.restart_master_with(&BRIEF);
    let mut waiting = on(&cluster, "--send data --on name=b", &["cat", "data/link"]);
    let waiting = waiting.current_dir(project.path("")).start();
    let bundles = cluster.state_dir().join("parcels");
    wait_until("two parcels", || count(&bundles, "/blobs/") == 2);
    // This job's bundle is the newest. Once it is deleted, the others are old enough to be deleted too.
    project.run(on(&cluster, "--send tool", &["true"])).exits(0);
    wait_until("the third has gone", || count(&bundles, "/blobs/") <= 2);
    wait_until("the agent has deleted its own", || {
        count(&dir.path(""), "/blobs/") + count(&dir.path(""), "/tool") == 0
    });
    let _dir = add_agent(&mut cluster, "b", &[]);
    assert_eq!(waiting.finish().exits(0).stdout, "hello\n");
    wait_until("the job has run", || project.lines("said") == ["hello"]);
    wait_until("all have gone", || count(&bundles, "/blobs/") == 0);
}

#[test]
fn an_agent_clears_up_after_one_that_was_killed_and_not_after_one_that_runs() {
    let (mut cluster, project, dir) = (cluster(&[]), project(), Scratch::new());
    let flags = ["--scratch-dir", &dir.file("")];
    for name in ["a", "b"] {
        cluster.add_agent(name, &flags);
        project.run(on(&cluster, &format!("{SEND} --on name={name}"), &["./tool"])).exits(0);
    }
    cluster.agents["a"].signal(Signal::KILL);
    cluster.add_agent("c", &[&flags[..], &["--keep-files", "1s"]].concat());
    wait_until("one has gone", || fs::read_dir(dir.path("")).unwrap().count() == 1);
    project.run(on(&cluster, &format!("{SEND} --on name=b"), &["./tool"])).exits(0);
}

#[test]
fn an_agent_whose_directory_was_deleted_makes_another() {
    let (mut cluster, project) = (cluster(&[]), project());
    let dir = add_agent(&mut cluster, "a", &[]);
    for _ in 0..2 {
        assert_eq!(project.run(on(&cluster, SEND, &["./tool"])).exits(0).stdout, "hello\n");
        sh(&format!("rm -r {}", dir.file("kaon-scratch-*")));
    }
}

#[test]
fn what_cant_be_sent_is_named_before_anything_runs() {
    let project = project();
    sh(&format!("cd {}; mkfifo pipe; truncate -s 5G huge; touch data/tool", project.file("")));
    let clash = format!("--send tool --send {}", project.file("data/tool"));
    for (flags, why) in [
        ("--send absent", "can't send absent: No such file"),
        ("--send pipe", "it is no file, folder or link"),
        ("--send huge", "over the limit of 4294967296 bytes"),
        (&clash, "would have the same name there"),
    ] {
        assert_eq!(project.run(local(flags, &["echo", "ran"])).exits(2).says(why).stdout, "");
    }
}

#[test]
fn a_container_starts_among_its_files_and_its_output_file_is_on_the_host() {
    let (project, dir) = (project(), Scratch::new());
    let Some(cluster) = with_busybox(&format!("--scratch-dir {}", dir.file("")), |image| image) else {
        return;
    };
    let flags = format!("{SEND} --image {APP} --shell --count 3 --stdout {}", project.file("out/{index}"));
    project.run(on(&cluster, &flags, &["pwd; ./tool"])).exits(0);
    assert!((0..3).all(|index| project.lines(&format!("out/{index}")) == ["/scratch", "hello"]));
    on(&cluster, &format!("--image {APP} --stdout out"), &["true"])
        .finish()
        .exits(126)
        .says("as an absolute path");
}

#[test]
fn output_gets_its_name_only_when_its_attempt_ends() {
    let dir = Scratch::new();
    let script = format!("echo out; echo err >&2; touch began; {}; exit 3", dir.gate("go"));
    let mut run = local("--shell --stdout a/b/{index}.out --stderr {index}.err", &[&script]);
    fs::write(dir.path("0.err"), "earlier").unwrap();
    let run = run.current_dir(dir.path("")).start();
    dir.wait_for("began");
    assert!(!dir.path("a/b/0.out").exists() && dir.lines("0.err") == ["earlier"]);
    dir.create("go");
    assert_eq!(run.finish().exits(3).stdout, "");
    assert_eq!([dir.lines("a/b/0.out"), dir.lines("0.err")], [["out"], ["err"]]);
    assert_eq!(count(&dir.path(""), "/.kaon-"), 0);
}

#[test]
fn a_timeout_keeps_its_output_and_a_cancel_leaves_none() {
    let (cluster, dir, sleep) = (cluster(&[2]), Scratch::new(), Sleep::new());
    let script = format!("echo out; echo err >&2; exec {sleep}");
    dir.run(on(&cluster, "--shell --timeout 2s --stdout both --stderr both", &[&script])).exits(124);
    assert_eq!(dir.lines("both"), ["out", "err"]);
    dir.run(submit(&cluster, "--shell --stdout both", &[&script])).exits(0);
    sleep.wait_for(1);
    about(&cluster, "cancel last").exits(0);
    wait_until("the draft has gone", || count(&dir.path(""), "/.kaon-") == 0);
    assert_eq!(dir.lines("both"), ["out", "err"]);
}

#[test]
fn a_link_or_a_pipe_is_written_in_place() {
    let dir = Scratch::new();
    sh(&format!("cd {}; mkfifo pipe; ln -s real link", dir.file("")));
    let reader = Command::new("cat").arg(dir.path("pipe")).start();
    dir.run(local("--shell --stdout pipe --stderr link", &["echo out; echo err >&2"])).exits(0);
    assert_eq!((reader.finish().stdout, dir.lines("real")), ("out\n".into(), vec!["err".into()]));
    assert!(dir.path("pipe").metadata().unwrap().file_type().is_fifo() && dir.path("link").is_symlink());
}

#[test]
fn known_tasks_that_would_write_one_file_are_refused() {
    let (cluster, dir) = (cluster(&[1, 1]), Scratch::new());
    fs::write(dir.path("lines"), "a/x\nb/x\n").unwrap();
    fs::write(dir.path("rows"), "{\"a\":\"x\"}\n{\"a\":\"new/../x\"}\n").unwrap();
    for flags in [
        "--param a=1,2 --param b=x,y --stdout o/{a}.txt",
        "--lines lines --stderr o/{/}",
        "--lines lines --cwd {//} --stdout ../o/out",
        "--lines lines --send lines --stdout {/}",
        "--jsonl rows --stdout o/{a} --dry-run",
        "--count 20 --stdout o/{index} --stderr o/1{index}",
        "--each-agent --stdout o/all",
    ] {
        for start in [on, submit] {
            dir.run(start(&cluster, flags, &["echo", "{index}"])).exits(2).says("would both write");
        }
    }
    let step =
        |name| format!("[[step]]\nname = '{name}'\ncount = 2\ncommand = ['true']\nstdout = 'o/{{index}}'\n");
    fs::write(dir.path("graph"), step("a") + &step("b")).unwrap();
    let graph = dir.run(cluster.kaon(&["submit", "--file", "graph"]));
    graph.exits(2).says("task 0 of step a and task 0 of step b");
    assert!(!dir.path("o").exists() && about(&cluster, "jobs --json").stdout.is_empty());
}

#[test]
fn a_streamed_task_fails_if_its_file_is_anothers() {
    let (cluster, dir) = (cluster(&[2]), Scratch::new());
    let piped = |mut command: Command, lines: &str| {
        let mut run = command.current_dir(dir.path("")).stdin(Stdio::piped()).start();
        run.process.child.stdin.take().unwrap().write_all(lines.as_bytes()).unwrap();
        run.finish()
    };
    let (flags, lines) = ("--lines - --stdout o/{/}", "a/x\nb/x\na/y\na/y\nc/z\n");
    for more in ["--retries 1", "--direct --keep-order"] {
        let ran = piped(on(&cluster, &format!("{flags} {more} --json"), &["echo"]), lines).exits(1);
        assert_eq!(ran.column("state"), ["succeeded", "failed", "succeeded", "failed", "succeeded"]);
        assert_eq!(["o/x", "o/y", "o/z"].map(|name| dir.lines(name)), [["a/x"], ["a/y"], ["c/z"]]);
    }
    piped(on(&cluster, flags, &["echo"]), lines).exits(1).says("task 0 and task 1 would both write");
    piped(submit(&cluster, flags, &["echo"]), lines).exits(2).says("task 0 and task 1 would both write");
}

#[test]
fn a_resumed_or_retried_task_replaces_its_own_file_and_no_other() {
    let (cluster, dir) = (cluster(&[1]), Scratch::new());
    let (flags, script) = ("--lines - --shell --stdout o/{index}", "echo {} $KAON_ATTEMPT; test -e {}");
    let resume = |lines: &str| {
        let mut run = on(&cluster, &format!("{flags} --joblog log --resume"), &[script]);
        run.current_dir(dir.path("")).feed(lines).finish()
    };
    dir.create("a");
    resume("a\nb\n").exits(1);
    dir.create("b");
    resume("b\na\n").exits(2).says("task 0 of an earlier run and task 0 would both write");
    resume("a\nb\n").exits(0);
    assert_eq!([dir.lines("o/0"), dir.lines("o/1")], [["a 1"], ["b 1"]]);
    submit(&cluster, flags, &[script]).current_dir(dir.path("")).feed("c").finish().exits(0);
    about(&cluster, "wait last").exits(1);
    dir.create("c");
    about(&cluster, "retry last").exits(0);
    about(&cluster, "wait last").exits(0);
    assert_eq!(dir.lines("o/0"), ["c 2"]);
}

#[test]
fn a_retry_names_a_changed_file_or_sends_it_anew() {
    let (mut cluster, project) = (cluster(&[1]), project());
    let write = |name: &str, text: &str| fs::write(project.path(name), text).unwrap();
    let retried = |cluster: &Cluster, flags: &str| {
        about(cluster, format!("retry first {flags}").trim_end()).exits(0);
        about(cluster, "wait first");
        about(cluster, "logs first").stdout
    };
    write("tool", "#!/bin/sh\ncat data/link; exit 1\n");
    project.run(submit(&cluster, &format!("{SEND} --name first"), &["./tool"])).exits(0);
    project.run(submit(&cluster, &format!("{SEND} --after first"), &["./tool"])).exits(0);
    about(&cluster, "wait last").exits(1);
    write("data/deep/word", "hello\n");
    assert_eq!(retried(&cluster, ""), "hello\n");

    write("data/deep/word", "again\n");
    let refused = about(&cluster, "retry first").exits(2).says("data/deep/word").says("--send");
    assert!(!refused.stderr.contains("tool"), "{}", refused.stderr);
    assert_eq!(about(&cluster, "results first --json").column("attempts"), [2]);
    assert_eq!(retried(&cluster, "--as-sent"), "hello\n");
    assert_eq!(retried(&cluster, "--send"), "again\n");
    cluster.restart_master();
    fs::rename(project.path("data"), project.path("moved")).unwrap();
    about(&cluster, "retry first").exits(0).says("not here");
    about(&cluster, "wait last").exits(1);
    assert_eq!(about(&cluster, "logs first").stdout, "again\n");

    fs::rename(project.path("moved"), project.path("data")).unwrap();
    write("tool", "#!/bin/sh\necho mended\n");
    assert_eq!(retried(&cluster, "--send"), "mended\n");
    about(&cluster, "wait last").exits(0);
    assert_eq!(about(&cluster, "logs last").stdout, "mended\n");
}

#[test]
fn only_its_owner_sends_a_jobs_files_anew_and_only_if_it_has_some() {
    let (cluster, project) = (cluster(&[1]), project());
    let job = user(&cluster, "ada", "").submitted(&format!("--send {}", project.file("tool")), "false");
    about(&cluster, &format!("wait {job}")).exits(1);
    about(&cluster, &format!("retry {job} --send")).exits(125).says("only a job's owner");
    submitted(&cluster, "", &["false"]);
    about(&cluster, "wait last").exits(1);
    about(&cluster, "retry last --send").exits(2).says("no record of sent files");
}

#[test]
fn a_task_whose_output_cant_be_written_fails() {
    let dir = project();
    dir.run(local("--stdout tool/out", &["touch", "ran"])).exits(126).says("tool/out: Not a directory");
    assert!(!dir.path("ran").exists());
    dir.run(local("--stderr late", &["mkdir", "late"])).exits(126).says("late: Is a directory");
    assert_eq!(count(&dir.path(""), "/.kaon-"), 0);
}

#[test]
fn a_service_keeps_its_files_until_it_is_removed_and_other_files_update_it() {
    let (mut cluster, project) = (Cluster::start(KAON, &["--keep-jobs", "1s"]), project());
    let (said, bundles) = (project.file("said"), cluster.state_dir().join("parcels"));
    let start = |cluster: &Cluster, flags: &str| {
        let words = format!("service start web {SEND} --clean-env --on name=b --json --shell {flags}");
        let mut kaon = cluster.kaon(&Vec::from_iter(words.split_whitespace()));
        kaon.args(["--", &format!("./tool >> {said}; exec sleep 600")]);
        project.run(kaon).exits(0)
    };
    let _dir = add_agent(&mut cluster, "a", &[]);
    start(&cluster, "").says("no agent that is up meets --on name=b");
    // This bundle is newer than the service's. Once it is deleted, the service's is old enough to be deleted too.
    project.run(on(&cluster, "--send tool", &["true"])).exits(0);
    wait_until("the second has gone", || count(&bundles, "/blobs/") <= 1);
    let _dir = add_agent(&mut cluster, "b", &[]);
    assert_eq!(start(&cluster, "--wait").column("version"), [1]);
    fs::write(project.path("data/deep/word"), "again\n").unwrap();
    assert_eq!(start(&cluster, "--wait").column("version"), [2]);
    wait_until("both versions have run", || project.lines("said") == ["hello", "again"]);
    about(&cluster, "service remove web").exits(0);
    wait_until("all have gone", || count(&bundles, "/blobs/") == 0);
}
