//! A task has what the same command would have from its caller's shell.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use crate::harness::*;

/// What a process has inherited, but for its variables.
const SHOW: &str = "umask; nice; ionice; chrt -p $$ | cut -d: -f2; grep -v locks /proc/self/limits; env --list-signal-handling true 2>&1";

fn bash(script: &str, scratch: &Scratch) -> String {
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).stdin(Stdio::null()).current_dir(scratch.path(""));
    bash.finish().exits(0).stdout
}

#[test]
fn a_task_has_its_callers_umask_limits_priorities_and_ignored_signals() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let caller = "umask 027; ulimit -n 500 -f 9000 -t 800; ulimit -S -s 4096 -c 0; trap '' USR1; \
        nice -n 5 ionice -c 3 chrt -b 0 env --default-signal=HUP,INT,QUIT,TSTP,TTIN,TTOU";
    let wanted = bash(&format!("{caller} sh -c '{SHOW}'"), &scratch);
    let access = format!("--access {}", cluster.access().display());
    for run in ["run --local".into(), format!("run {access}"), format!("run --direct --clean-env {access}")] {
        assert_eq!(bash(&format!("{caller} {KAON} {run} --shell -- '{SHOW}'"), &scratch), wanted, "{run}");
    }
    let job = bash(&format!("{caller} {KAON} submit {access} --shell -- '{SHOW}'"), &scratch);
    about(&cluster, &format!("wait {}", job.trim())).exits(0);
    assert_eq!(about(&cluster, &format!("logs {}", job.trim())).stdout, wanted);
}

#[test]
fn the_callers_umask_applies_to_output_files_and_their_folders() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    bash(
        &format!("umask 077; {KAON} run --access {} --stdout o/out -- touch f", cluster.access().display()),
        &scratch,
    );
    let mode = |name| std::fs::metadata(scratch.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["f", "o", "o/out"].map(mode), [0o600, 0o700, 0o600]);
}

#[test]
fn a_cluster_never_raises_a_limit_or_a_priority() {
    let mut cluster = cluster(&[]);
    cluster.add_wrapped_agent(&["nice", "-n", "19", "prlimit", "--fsize=5120000:10240000"], "a", &[]);
    let ran = on(&cluster, "--shell", &["nice; ulimit -Sf; ulimit -Hf"]).finish().exits(0);
    assert_eq!(ran.stdout, "19\n10000\n20000\n");
}

#[test]
fn what_belongs_to_the_callers_login_reaches_only_an_embedded_cluster() {
    let cluster = cluster(&[1]);
    let names =
        ["SSH_AUTH_SOCK", "SLURM_JOB_ID", "DISPLAY", "TMPDIR", "CUDA_VISIBLE_DEVICES", "XDG_RUNTIME_DIR"];
    let script = format!("echo $KAON_INDEX $KAON_SCRATCH ${}", names.join(" $"));
    let print = |mut run: Command| {
        run.envs(names.map(|name| (name, "/tmp"))).envs([("KAON_INDEX", "9"), ("KAON_SCRATCH", "/outer")]);
        run.finish().exits(0).stdout
    };
    assert_eq!(print(local("--shell", &[&script])), format!("0{}\n", " /tmp".repeat(names.len())));
    assert_eq!(print(on(&cluster, "--shell", &[&script])), "0\n");
}

#[test]
fn the_directory_variables_are_those_of_a_shell_after_a_cd() {
    let scratch = Scratch::new();
    bash("mkdir -p real/sub; ln -s real link", &scratch);
    for dir in ["sub", "./sub/", "../real", "/usr", "."] {
        let wanted = bash(&format!("cd link; cd {dir}; printenv PWD OLDPWD"), &scratch);
        let script = format!("cd link; {KAON} run --local --cwd {dir} -- printenv PWD OLDPWD");
        assert_eq!(bash(&script, &scratch), wanted, "{dir}");
    }
    let stale = local("", &["printenv", "PWD"]).env("PWD", "/usr").current_dir(scratch.path("real")).finish();
    assert_eq!(stale.stdout.trim(), scratch.file("real"));
}

#[test]
fn a_task_has_its_kill_grace_to_clean_up() {
    let script = "trap 'sleep 1.5; echo cleaned; exit' TERM; sleep 600 & wait";
    let ran = local("--timeout 1s --kill-grace 1m --shell", &[script]).finish().exits(124);
    assert_eq!(ran.stdout, "cleaned\n");
}

#[test]
fn a_single_tasks_stdout_and_stderr_keep_their_order_in_one_file() {
    let script =
        format!("{KAON} run --local --shell -- 'for n in 1 3 5; do echo $n; echo $((n + 1)) >&2; done' 2>&1");
    assert_eq!(bash(&script, &Scratch::new()), "1\n2\n3\n4\n5\n6\n");
}

#[test]
fn a_task_of_an_embedded_cluster_reads_a_process_substitution() {
    let script = format!("{KAON} run --local -- grep --file=<(echo b) <(printf 'a\\nb\\n')");
    assert_eq!(bash(&script, &Scratch::new()), "b\n");
}
