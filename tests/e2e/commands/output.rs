//! What is printed, when, and how much is held meanwhile.

use std::fs::File;
use std::io::Read;
use std::process::Stdio;

use kaon_client::AgentState;
use kaon_testbed::{Cluster, children_of, status_bytes, wait_until};
use rustix::process::Signal;
use rustix::pty::{self, OpenptFlags};
use serde_json::json;

use crate::harness::*;

/// The most that a process has had resident, without the pages of its binary. A debug build maps 40 MB or more of those.
fn peak_heap_bytes(pid: u32) -> u64 {
    status_bytes(pid, "VmHWM").unwrap().saturating_sub(status_bytes(pid, "RssFile").unwrap())
}

#[test]
fn one_tasks_line_shows_while_it_runs() {
    let scratch = Scratch::new();
    let (mut run, mut stdout) =
        local("--shell", &[&format!("echo early; {}", scratch.gate("go"))]).start_piped();
    assert_eq!(read_line(&mut stdout), "early");
    scratch.create("go");
    assert!(run.wait().success());
}

#[test]
fn a_thousand_large_outputs_arrive_whole_and_unmixed() {
    let cluster = cluster(&[4, 4]);
    let ran = on(&cluster, "--array 1000-1999 --shell", &["yes {index} | head -c 100000"]).finish().exits(0);
    let mut seen: Vec<u64> = Vec::new();
    for output in ran.bytes.chunks(100_000) {
        assert!(output == output[..5].repeat(20_000));
        seen.push(str::from_utf8(&output[..4]).unwrap().parse().unwrap());
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(1000..2000));
}

#[test]
fn a_stalled_reader_holds_up_its_own_job_alone_and_loses_nothing() {
    const BYTES: u64 = 2 << 30;
    let mut cluster = Cluster::start(KAON, &["--agent-timeout", "2s"]);
    cluster.stay_local();
    cluster.add_agent("a", &["--cpus", "2"]);
    let (mut run, mut stdout) =
        on(&cluster, "", &["head", "-c", &BYTES.to_string(), "/dev/zero"]).start_piped();
    stdout.read_exact(&mut [0]).unwrap();
    // This outlasts the agent's timeout, so heartbeats must have gone on.
    assert_eq!(on(&cluster, "--json", &["sleep", "3"]).finish().exits(0).column("attempts"), [1]);
    cluster.wait_for_agent("a", AgentState::Up);
    let agent = cluster.agents["a"].pid();
    for pid in [run.pid(), cluster.master.pid(), agent, children_of(agent)[0]] {
        assert!(peak_heap_bytes(pid) < 48 << 20);
    }
    assert_eq!(std::io::copy(&mut stdout, &mut std::io::sink()).unwrap(), BYTES - 1);
    assert!(run.wait().success());
}

#[test]
fn many_tasks_behind_a_stalled_reader_leave_their_cpus_to_others() {
    let (cluster, sleep) = (cluster(&[4]), Sleep::new());
    let (mut run, mut stdout) =
        on(&cluster, "--count 2000 --shell", &["head -c 100000 /dev/zero"]).start_piped();
    stdout.read_exact(&mut [0]).unwrap();
    let other = on(&cluster, "--count 4 --shell", &[&sleep.to_string()]).start();
    sleep.wait_for(4);
    assert!(peak_heap_bytes(run.pid()) < 48 << 20);
    drop(other);
    assert_eq!(std::io::copy(&mut stdout, &mut std::io::sink()).unwrap(), 200_000_000 - 1);
    assert!(run.wait().success());
}

#[test]
fn a_live_task_that_runs_again_says_so() {
    let ran = local("--retries 1 --shell", &["echo $KAON_ATTEMPT; [ $KAON_ATTEMPT = 2 ]"]).finish();
    assert_eq!(ran.exits(0).says("attempt 2").stdout, "1\n2\n");
    // Here each attempt writes to the pipe itself.
    let script = "echo out $KAON_ATTEMPT; echo err >&2; [ $KAON_ATTEMPT = 2 ]";
    let piped = sh(&format!("{KAON} run --local --retries 1 --shell -- '{script}' 2>&1 | cat")).stdout;
    assert_eq!(piped, "out 1\nerr\nkaon: the task runs again; what follows is from attempt 2\nout 2\nerr\n");
    let cut = sh(&format!("{KAON} run --local --retries 100 -- yes | head -n 1"));
    assert_eq!((&*cut.stdout, &*cut.stderr), ("y\n", ""));
}

#[test]
fn ctrl_c_works_while_the_reader_is_stalled() {
    let sleep = Sleep::new();
    let (mut run, _stdout) = local("--shell", &[&format!("{sleep} & yes")]).start_piped();
    sleep.wait_for(1);
    run.signal(Signal::INT);
    assert_eq!(run.wait().code(), Some(130));
    sleep.wait_for(0);
}

#[test]
fn order_is_kept_when_the_first_task_is_retried_and_later_ones_print_a_lot() {
    let scratch = Scratch::new();
    let script = format!(
        "yes {{index}} | head -c 1000000; touch {}{{index}}; [ {{index}}.$KAON_ATTEMPT != 100.1 ] || {{ {}; exit 1; }}",
        scratch.file(""),
        scratch.gate("149"),
    );
    let ran = local("--array 100-149 -j 4 --retries 1 --keep-order --shell", &[&script]).finish().exits(0);
    assert!(ran.stdout == (100..150).map(|index| format!("{index}\n").repeat(250_000)).collect::<String>());
}

#[test]
fn order_is_the_arrays_own_and_holds_beyond_how_far_a_job_may_run_ahead() {
    assert_eq!(
        local("--array 9,2-6:2,0 --keep-order", &["echo", "{index}"]).finish().stdout,
        "9\n2\n4\n6\n0\n"
    );
    let cluster = Cluster::start(KAON, &["--shards", "1"]);
    cluster.add_light_agents(3, 4);
    let ran = on(&cluster, "--count 150000 --keep-order --json", &["true"]).finish().exits(0);
    assert!(ran.stdout.lines().zip(0..).all(|(line, index)| line.contains(&format!("\"index\":{index},"))));
    assert_eq!(ran.stdout.lines().count(), 150_000);
}

#[test]
fn a_reader_that_leaves_ends_the_run_quietly() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    for (flags, script) in [("--count 1000000000", "echo y".to_owned()), ("", format!("echo y; {sleep}"))] {
        let (mut run, mut stdout) = on(&cluster, &format!("{flags} --shell"), &[&script]).start_piped();
        assert_eq!(read_line(&mut stdout), "y");
        drop(stdout);
        assert_eq!((run.wait().code(), run.log().as_str()), (Some(141), ""));
    }
    sleep.wait_for(0);
    on(&cluster, "--cpus 2", &["true"]).finish().exits(0);
}

#[test]
fn a_full_disk_is_an_error() {
    let mut run =
        kaon_testbed::Process::spawn(local("", &["echo", "hi"]).stdout(File::create("/dev/full").unwrap()));
    assert_eq!(run.wait().code(), Some(1));
    assert!(run.log().contains("No space left"));
}

#[test]
fn a_json_line_has_every_key_and_base64_only_for_what_is_not_text() {
    let ran = local("--lines - --json --keep-order --shell", &["printf %s {}; echo e >&2"])
        .feed(b"a\n\xFF\n")
        .finish();
    let mut results = ran.exits(0).json();
    assert_eq!([&results[1]["input_base64"], &results[1]["stdout_base64"]], ["/w==", "/w=="]);
    let first = results[0].as_object_mut().unwrap();
    assert!(first.remove("agent").unwrap().is_string() && first.remove("queued_us").unwrap().is_u64());
    assert!(
        ["run_us", "cpu_us", "max_rss_bytes"]
            .iter()
            .all(|key| first.remove(*key).unwrap().as_u64() > Some(0))
    );
    let wanted = json!({
        "job": 1, "index": 0, "input": "a", "state": "succeeded", "reason": null, "message": null, "exit_code": 0,
        "signal": null, "attempts": 1, "stdout": "a", "stderr": "e\n", "stdout_truncated": false,
        "stderr_truncated": false,
    });
    assert_eq!(results[0], wanted);
}

#[test]
fn json_cuts_long_output_between_characters_and_says_so() {
    let result = local("--json --shell", &["printf x; yes é | tr -d '\\n' | head -c 17000000"])
        .finish()
        .json()
        .remove(0);
    assert_eq!(result["stdout"].as_str().unwrap().len(), (16 << 20) - 1);
    assert_eq!((&result["stdout_truncated"], result.get("stdout_base64")), (&json!(true), None));
}

#[test]
fn failed_tasks_are_named_with_their_input_as_plain_text() {
    let ran = local("--lines -", &["test", "ok", "="]).feed("ok\n\x1b[2Jbad\n").finish().exits(1);
    ran.says("task 1 (\\u{1b}[2Jbad)").says("exited with code 1").says("1 succeeded, 1 failed");
}

#[test]
fn only_a_terminal_gets_a_progress_bar_and_a_summary() {
    assert_eq!(local("--count 3", &["true"]).finish().exits(0).stderr, "");
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let (scratch, terminal) = (Scratch::new(), pty::openpt(flags).unwrap());
    pty::unlockpt(&terminal).unwrap();
    let mut run =
        local("--count 3 -j 3 --shell", &[&format!("[ {{index}} != 2 ] || {}", scratch.gate("go"))]);
    run.env("TERM", "xterm").stdout(Stdio::null()).stderr(pty::ioctl_tiocgptpeer(&terminal, flags).unwrap());
    let (mut child, mut terminal, mut shown) = (run.spawn().unwrap(), File::from(terminal), Vec::new());
    rustix::io::ioctl_fionbio(&terminal, true).unwrap();
    let mut wait_to_see = |text: &str| {
        wait_until(text, || {
            let _ = terminal.read_to_end(&mut shown);
            String::from_utf8_lossy(&shown).contains(text)
        });
    };
    wait_to_see(" 2/3 ");
    scratch.create("go");
    wait_to_see(": 3 succeeded\r\n");
    assert!(child.wait().unwrap().success());
}
