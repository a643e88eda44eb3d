//! What a task's process gets, and that nothing of it is left.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use kaon_client::AgentState;
use kaon_testbed::{children_of, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::harness::*;

#[test]
fn cancel_kills_children_that_left_the_session() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    let run = on(&cluster, "--json --shell", &[&format!("setsid {sleep} & {sleep}")]).start();
    sleep.wait_for(2);
    run.process.signal(Signal::INT);
    assert_eq!(run.finish().exits(130).column("state"), ["canceled"]);
    assert_eq!(sleep.running(), 0);
}

#[test]
fn no_task_outlives_a_killed_client_or_a_killed_agent() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    for kills_agent in [false, true] {
        let run = on(&cluster, "--shell", &[&format!("setsid {sleep} & {sleep}")]).start();
        sleep.wait_for(2);
        (if kills_agent { &cluster.agents["a"] } else { &run.process }).signal(Signal::KILL);
        sleep.wait_for(0);
    }
}

#[test]
fn a_killed_launcher_leaves_nothing_and_its_task_runs_again() {
    let (cluster, sleep) = (cluster(&[1]), Sleep::new());
    let run = on(
        &cluster,
        "--json --shell",
        &[&format!("[ $KAON_ATTEMPT = 2 ] || {{ setsid {sleep} & {sleep}; }}")],
    )
    .start();
    sleep.wait_for(2);
    let launcher = children_of(cluster.agents["a"].pid())[0];
    kill_process(Pid::from_raw(launcher as i32).unwrap(), Signal::KILL).unwrap();
    assert_eq!(run.finish().exits(0).column("attempts"), [2]);
    assert_eq!(sleep.running(), 0);
    cluster.wait_for_agent("a", AgentState::Up);
}

#[test]
fn a_task_ends_with_its_process_and_the_child_that_holds_its_pipe_is_killed() {
    let (cluster, sleep) = (cluster(&[1]), Sleep::new());
    let ran = on(&cluster, "--shell", &[&format!("(setsid sh -c '{sleep} & {sleep}' &); {sleep} & echo hi")])
        .finish();
    assert_eq!((ran.exits(0).stdout.as_str(), sleep.running()), ("hi\n", 0));
}

#[test]
fn a_running_task_keeps_its_daemon_when_another_task_ends() {
    let (cluster, sleep, scratch) = (cluster(&[2]), Sleep::new(), Scratch::new());
    let run = on(&cluster, "--shell", &[&format!("(setsid {sleep} &); {}", scratch.gate("go"))]).start();
    sleep.wait_for(1);
    on(&cluster, "", &["true"]).finish().exits(0);
    assert_eq!(sleep.running(), 1);
    scratch.create("go");
    run.finish().exits(0);
    assert_eq!(sleep.running(), 0);
}

#[test]
fn a_task_that_traps_term_is_killed_after_its_timeout_and_keeps_its_output() {
    let script = "trap 'echo term' TERM; echo before; while :; do sleep 0.05; done";
    let ran = local("--timeout 1s --json --shell", &[script]).finish().exits(124);
    let result = &ran.json()[0];
    assert_eq!(
        [&result["state"], &result["stdout"], &result["signal"]],
        ["timed_out", "before\nterm\n", "SIGKILL"]
    );
}

#[test]
fn no_signal_is_ignored_or_blocked_in_a_task() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["--ignore-signal=PIPE,HUP,CHLD", "--block-signal=USR1"], "a", &[]);
    let ran = on(&cluster, "--shell", &["yes | head -1"]).finish().exits(0);
    assert_eq!((ran.stdout.as_str(), ran.stderr.as_str()), ("y\n", ""));
    let masks = on(&cluster, "", &["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]).finish().stdout;
    assert_eq!(masks, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
}

#[test]
fn a_task_has_empty_stdin_and_no_descriptor_of_the_agents() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["sh", "-c", "exec 7</dev/null; exec \"$@\"", "-"], "a", &["--cpus", "8"]);
    let ran = on(&cluster, "--count 50", &["ls", "/proc/self/fd"]).finish().exits(0);
    assert_eq!(ran.stdout, "0\n1\n2\n3\n".repeat(50));
    assert_eq!(
        on(&cluster, "--no-stdin --shell", &["cat; echo end >/dev/stdout"]).feed("mine").finish().stdout,
        "end\n"
    );
}

#[test]
fn a_signal_is_named_and_a_code_is_passed_on() {
    local("--shell", &["kill -SEGV $$"]).finish().exits(139).says("SIGSEGV");
    assert_eq!(local("--shell", &["exit 3"]).finish().exits(3).stderr, "");
    let ran =
        local("--count 2 --json --shell", &["[ {index} = 0 ] && exit 3; kill -SEGV $$"]).finish().exits(1);
    assert_eq!(ran.column("exit_code"), [json!(3), json!(null)]);
    assert_eq!(ran.column("signal"), [json!(null), json!("SIGSEGV")]);
    assert_eq!(ran.column("state"), ["failed", "failed"]);
}

#[test]
fn each_reason_not_to_start_has_its_own_message_with_the_path() {
    let scratch = Scratch::new();
    let file = |name: &str, text: &str, mode| {
        fs::write(scratch.path(name), text).unwrap();
        fs::set_permissions(scratch.path(name), fs::Permissions::from_mode(mode)).unwrap();
        scratch.file(name)
    };
    let (missing, plain) = (scratch.file("missing"), file("plain", "#!/bin/sh\n", 0o644));
    local("", &[&missing]).finish().exits(127).says(&format!("command not found: {missing}"));
    local("", &[&plain]).finish().exits(126).says(&format!("can't execute {plain}: permission denied"));
    local(&format!("--cwd {missing}"), &["true"])
        .finish()
        .exits(126)
        .says(&format!("working directory {missing}"));
    local("", &["echo hi"]).finish().exits(127).says("--shell");
    sh(&format!("printf '#!/bin/sh\\r\\n' >{0}; chmod +x {0}", scratch.file("windows")));
    local("", &[&scratch.file("windows")]).finish().exits(126).says("line endings");
    let ran = local("--lines - --json", &["{}"]).feed(format!("{missing}\n{plain}\ntrue")).finish().exits(1);
    assert_eq!(ran.column("reason"), [json!("command_not_found"), json!("not_executable"), json!(null)]);
}

#[test]
fn arguments_keep_their_boundaries() {
    assert_eq!(
        local("", &["printf", "[%s]", "a b", "", "$HOME", "--json"]).finish().stdout,
        "[a b][][$HOME][--json]"
    );
}

#[test]
fn a_task_gets_the_submitters_surroundings_less_what_is_local() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let variables = |flags: &str| {
        let mut run = on(&cluster, flags, &["env"]);
        run.env_clear().env("KAON_ACCESS", cluster.access()).envs([("KEPT", "{index}"), ("OVER", "old")]);
        run.envs(
            ["SSH_AUTH_SOCK", "SLURM_JOB_ID", "DISPLAY", "TMPDIR", "CUDA_VISIBLE_DEVICES"]
                .map(|name| (name, "/tmp")),
        );
        let mut lines: Vec<_> = run.finish().exits(0).stdout.lines().map(String::from).collect();
        assert_eq!(lines.extract_if(.., |line| line.starts_with("KAON_LEASE")).count(), 2);
        lines.sort();
        lines.join(" ")
    };
    let own = |job| format!("KAON_AGENT=a KAON_ATTEMPT=1 KAON_INDEX=7 KAON_INPUT= KAON_JOB={job}");
    assert_eq!(
        variables("--array 7 --env OVER=a --env OVER=n{index}"),
        format!("{} KEPT={{index}} OVER=n7", own(1))
    );
    assert_eq!(
        variables("--array 7 --clean-env --env KEPT --env DISPLAY"),
        format!("DISPLAY=/tmp {} KEPT={{index}}", own(2))
    );

    fs::create_dir(scratch.path("sub")).unwrap();
    let mut run = on(&cluster, "--lines - --keep-order --cwd {} --shell", &["pwd -P"]);
    let ran = run.current_dir(scratch.path("")).feed("sub\n/usr\n").finish().exits(0);
    assert_eq!(ran.stdout, format!("{}\n/usr\n", scratch.file("sub")));
}

#[test]
fn an_agent_that_is_short_of_descriptors_still_runs_every_task() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["prlimit", "--nofile=512"], "a", &["--cpus", "400"]);
    let ran =
        on(&cluster, "--count 5000 --shell", &["[ {index} -ge 400 ] || sleep 1; echo {index}"]).finish();
    assert_eq!(ran.exits(0).numbers(), Vec::from_iter(0..5000));
}

#[test]
fn a_task_gets_the_agents_own_limit_on_descriptors() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["prlimit", "--nofile=300:900"], "a", &[]);
    assert_eq!(on(&cluster, "--shell", &["ulimit -Sn"]).finish().stdout, "300\n");
}

#[test]
fn a_script_with_no_interpreter_line_is_run_by_sh_and_a_foreign_binary_is_not() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let program = |name: &str, content: &[u8]| {
        fs::write(scratch.path("draft"), content).unwrap();
        // Another test's child may have this process's own descriptor for a moment, which would make the file busy.
        sh(&format!("install {} {}", scratch.file("draft"), scratch.file(name)));
        scratch.file(name)
    };
    let script = program("bare", b"printf '[%s]' \"$0\" \"$@\"; exit 3\n\0payload");
    for (flags, name) in [
        ("", &*script),
        ("--pids 9", &script),
        (&format!("--env PATH=/bin:{}", scratch.path("").components().as_path().display()), "bare"),
    ] {
        assert_eq!(
            on(&cluster, flags, &[name, "a b", ""]).finish().exits(3).stdout,
            format!("[{script}][a b][]")
        );
    }
    local("", &[&program("empty", b"")]).finish().exits(0);
    let mut binary = fs::read("/bin/true").unwrap();
    // Changes the ELF header's `e_machine` to an architecture that no host has.
    binary[18..20].copy_from_slice(&[0xff, 0xfe]);
    let foreign = program("foreign", &binary);
    let interpreted = program("interpreted", format!("#!{foreign}\necho wrong\n").as_bytes());
    for name in [foreign, interpreted, program("windows", b"MZ\x90\0\x03\0\necho wrong\n")] {
        assert_eq!(local("", &[&name]).finish().exits(126).says("no program for this host").stdout, "");
    }
    let instance =
        program("instance", format!("touch {}; exec sleep 600", scratch.file("served")).as_bytes());
    about(&cluster, &format!("service start web -- {instance}")).exits(0);
    scratch.wait_for("served");
}

/// Children that ignore SIGTERM, each in a session of its own: chains that keep growing, and some that fork a
/// successor and exit. All hold a lock on the file in `$1`, and make a file `$2` once they are many.
const FORKERS: &str = r#"
import fcntl, os, signal, sys, time
lock = open(sys.argv[1], "w")
fcntl.flock(lock, fcntl.LOCK_EX)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
end = time.time() + 60
for kind in range(4):
    if os.fork() == 0:
        depth = 0
        while time.time() < end:
            if os.fork() == 0:
                os.setsid()
                depth += 1
                if depth == 12:
                    open(sys.argv[2], "w")
            elif kind == 0 or depth >= 12:
                os._exit(0)
            else:
                time.sleep(60)
        os._exit(0)
while not os.path.exists(sys.argv[2]) or sys.argv[3] == "stay":
    time.sleep(0.01)
"#;

#[test]
fn children_that_keep_forking_into_new_sessions_are_dead_when_their_task_is_reported() {
    if lacks_program("python3") {
        return;
    }
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    fs::write(scratch.path("forkers.py"), FORKERS).unwrap();
    for limit in ["", "--pids 200"] {
        for (how, flags, code) in [("leave", "", 0), ("stay", "--timeout 1s", 124), ("stay", "", 130)] {
            let _ = fs::remove_file(scratch.path("many"));
            let flags = format!("{limit} {flags} --kill-grace 50ms --cwd {}", scratch.file(""));
            let run = on(&cluster, &flags, &["python3", "forkers.py", "lock", "many", how]).start();
            if code == 130 {
                scratch.wait_for("many");
                run.process.signal(Signal::INT);
            }
            run.finish().exits(code);
            let lock = fs::File::create(scratch.path("lock")).unwrap();
            assert!(lock.try_lock().is_ok(), "{flags}");
        }
    }
}

/// A program that takes longer than the default grace to save its work, under a shell that dies of SIGTERM at once.
pub fn slow_to_stop(dir: &str) -> String {
    format!(
        "sh -c 'trap \"sleep 1.3; echo >>{dir}/saved; exit\" TERM; echo >>{dir}/ready; while :; do sleep 0.05; done'; true"
    )
}

#[test]
fn a_program_under_a_shell_gets_its_grace_at_a_timeout_a_cancel_and_an_eviction() {
    let ends = ["--timeout 1s", "--timeout 1s --pids 50", "", "--revocable"];
    std::thread::scope(|scope| {
        for flags in ends {
            scope.spawn(move || {
                let (cluster, scratch) = (cluster(&[1]), Scratch::new());
                let script = slow_to_stop(&scratch.file(""));
                let job = submitted(&cluster, &format!("--kill-grace 1h --shell {flags}"), &[&script]);
                scratch.wait_for("ready");
                match flags {
                    "" => _ = about(&cluster, &format!("cancel {job}")).exits(0),
                    "--revocable" => _ = on(&cluster, "", &["true"]).finish().exits(0),
                    _ => {}
                }
                scratch.wait_for("saved");
                // The grace ends with the last process.
                on(&cluster, "", &["true"]).finish().exits(0);
            });
        }
    });
}

#[test]
fn what_ignores_sigterm_under_a_shell_is_killed_when_the_grace_is_over() {
    let sleep = Sleep::new();
    for limit in ["", "--pids 50"] {
        let script = format!("(trap '' TERM; exec {sleep}); true");
        local(&format!("--timeout 300ms --kill-grace 100ms --shell {limit}"), &[&script]).finish().exits(124);
        assert_eq!(sleep.running(), 0);
    }
}

#[test]
fn sigterm_to_an_agent_and_its_launcher_gives_a_task_its_grace() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    submitted(&cluster, "--kill-grace 1h --shell", &[&slow_to_stop(&scratch.file(""))]);
    scratch.wait_for("ready");
    let agent = cluster.agents["a"].pid();
    for pid in children_of(agent).into_iter().chain([agent]) {
        kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::TERM).unwrap();
    }
    wait_until("its work is saved", || scratch.path("saved").exists());
}
