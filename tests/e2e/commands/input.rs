//! Which tasks a job has, and how their inputs reach them.

use std::io::Write;
use std::process::Stdio;

use kaon_schema::limits;
use kaon_testbed::Cluster;

use crate::harness::*;

#[test]
fn awkward_lines_arrive_as_they_are_and_nothing_in_them_runs() {
    let scratch = Scratch::new();
    let lines: [&[u8]; 7] =
        [b"it's \"so\"", b"$(touch x)", b"`touch x`; touch x", b"-n", b"a\xFFb", b" * ", b"{index} \\"];
    let wanted: Vec<u8> = lines.iter().flat_map(|line| [b"[", *line, b"]"].concat()).collect();
    for (flags, command) in [
        ("", &["printf", "[%s]"][..]),
        ("", &["printf", "%s", "[{}]"]),
        ("--shell", &["printf '[%s]' {}"]),
        ("--shell", &["printf %s \"[{}]\""]),
        ("--shell", &["printf %s '[{}]'"]),
        ("--shell --env LINE=[{}]", &["printf %s \"$LINE\""]),
    ] {
        let mut run = local(&format!("--lines - --keep-order {flags}"), command);
        assert_eq!(
            run.current_dir(scratch.path("")).feed(lines.join(&b'\n')).finish().exits(0).bytes,
            wanted
        );
    }
    assert!(!scratch.path("x").exists());
}

#[test]
fn a_line_is_appended_only_to_a_command_without_placeholders() {
    let printed = |flags: &str, command: &[&str]| {
        local(&format!("--lines - {flags}"), command).feed("\nx\n").finish().stdout
    };
    assert_eq!(printed("", &["echo", "{{}}"]), "{} x\n");
    assert_eq!(printed("", &["echo", "{index}"]), "0\n");
    assert_eq!(printed("--shell", &["echo a"]), "a x\n");
    assert_eq!(printed("--shell --param n=1", &["N=1 echo 'a;' 2>&1 # b"]), "a; x\n");
    assert_eq!(printed("--shell", &["I={index} echo a 2>&$((1 + {index}))"]), "a x\n");
    assert_eq!(printed("--shell", &["echo {index}"]), "0\n");
    assert_eq!(printed("--shell", &["echo $KAON_INPUT"]), "x\n");
}

#[test]
fn a_command_that_names_none_of_its_inputs_gets_a_warning() {
    for (flags, command, is_warned) in [
        ("--lines - --shell", &["true | true"][..], true),
        ("--lines -", &["echo", "{index}"], true),
        ("--lines -", &["sh", "-c", "true"], true),
        ("-n 2 --shell", &["echo a; echo b;"], true),
        ("-n 2", &["touch", "part{#}"], true),
        ("-n 2 --shell", &["echo a; echo {}"], false),
        ("-n 2 --shell", &["echo a; echo $2"], false),
        ("-n 2 --shell", &["echo a"], false),
        ("--csv -", &["true"], true),
        ("--param a=1", &["true"], true),
        ("--lines -", &["true"], false),
        ("--lines -", &["sh", "-c", "echo $1", "-"], false),
        ("--lines - --shell", &["true; echo $KAON_INPUT"], false),
        ("--csv - --env A={a}", &["true"], false),
        ("--count 2", &["true"], false),
    ] {
        let ran = local(&format!("--dry-run {flags}"), command).feed("a\nb\n").finish().exits(0);
        assert_eq!(ran.stderr.contains("names none of its inputs"), is_warned, "{flags} {command:?}");
    }
}

#[test]
fn a_value_never_runs_in_the_script_of_a_shell() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let lines = "a.txt\nx; touch y\n$(touch y) `touch y`\n'; touch y; '\n\"; touch y; \"\n";
    let run = |command: &[&str]| {
        on(&cluster, "--lines - --keep-order", command).current_dir(scratch.path("")).feed(lines).finish()
    };
    for shell in ["bash -ec", "/bin/sh -c", "env -i bash -o pipefail -c"] {
        let with = |script| run(&Vec::from_iter(shell.split(' ').chain([script])));
        for script in ["echo '{}'", "echo \"$(echo \"{}\")\"", "cat <<E\n{}\nE", "cat <<'E'\n{}\nE"] {
            assert_eq!(with(script).exits(0).stdout, lines, "{shell} {script}");
        }
        assert_eq!(with("echo {}").exits(1).says("--shell").says("eval").says("4 failed").stdout, "a.txt\n");
    }
    let mut job = submit(&cluster, "--csv -", &["bash", "-c", "echo \"{a}\" {b} $(({b} + 1))"]);
    job.current_dir(scratch.path("")).feed("a,b\n$(touch y),1\nx,a[$(touch y)]\n").finish().exits(0);
    about(&cluster, "wait last").exits(1);
    assert_eq!(about(&cluster, "logs last").stdout, "$(touch y) 1 2\n");
    assert!(!scratch.path("y").exists());
    for command in [&["sh", "-c", "{}"][..], &["sh", "-c"]] {
        assert_eq!(on(&cluster, "--lines -", command).feed("echo a; echo b").finish().stdout, "a\nb\n");
    }
}

#[test]
fn braces_are_an_escape_only_around_a_placeholder() {
    let words = ["echo", "{{end}}", "{{}}", "{{index}}"];
    assert_eq!(local("", &words).finish().stdout, "{{end}} {{}} {index}\n");
    assert_eq!(local("--lines -", &words).feed("x").finish().stdout, "{{end}} {} {index} x\n");
}

#[test]
fn nul_separated_inputs_may_hold_line_ends() {
    assert_eq!(
        local("--lines - -0 --json", &["true"]).feed("a\nb\0c\r\0").finish().column("input"),
        ["a\nb", "c\r"]
    );
}

#[test]
fn no_input_is_no_task_and_success() {
    for flags in ["--count 0", "--lines -", "--lines /dev/null --json --keep-order"] {
        let ran = local(flags, &["false"]).feed("\n\r\n").finish().exits(0);
        assert_eq!(ran.stdout + &ran.stderr, "");
    }
}

#[test]
fn tasks_start_before_their_input_has_ended() {
    let (mut run, mut stdout) = local("--lines -", &["echo"]).stdin(Stdio::piped()).start_piped();
    let mut stdin = run.child.stdin.take().unwrap();
    for line in ["a", "b"] {
        writeln!(stdin, "{line}").unwrap();
        assert_eq!(read_line(&mut stdout), line);
    }
    drop(stdin);
    assert!(run.wait().success());
}

#[test]
fn input_larger_than_the_window_is_streamed_whole() {
    let cluster = Cluster::start(KAON, &["--shards", "1"]);
    cluster.add_light_agents(2, 4);
    let many = (0..2 * limits::INPUT_WINDOW_TASKS).map(|line| line.to_string());
    let long = (0..300).map(|line| format!("{line:0>60000}").repeat(2));
    let lines: Vec<String> = many.chain(long).collect();
    assert!(
        on(&cluster, "--lines - --json", &["true"]).feed(lines.join("\n")).finish().exits(0).column("input")
            == lines
    );
}

#[test]
fn the_longest_line_runs() {
    let line = "x".repeat(limits::INPUT_BYTES);
    assert!(local("--lines -", &["printf", "%s"]).feed(&line).finish().exits(0).stdout == line);
}

#[test]
fn a_bad_line_in_a_file_stops_everything_and_in_a_stream_all_that_follows() {
    let text = format!("a\n{}\nb\n", "x".repeat(limits::INPUT_BYTES + 1));
    assert_eq!(local("--lines -", &["echo"]).feed(&text).finish().exits(2).says("stdin, line 2").stdout, "");
    let mut run = local("--lines -", &["echo"]).stdin(Stdio::piped()).start();
    let _ = run.process.child.stdin.take().unwrap().write_all(text.as_bytes());
    assert_eq!(run.finish().exits(2).says("stdin, line 2").stdout, "a\n");
}

#[test]
fn a_line_that_makes_the_command_enormous_fails_its_own_task() {
    for holes in [10, 4000] {
        let ran =
            local("--lines - --json", &[&"{}".repeat(holes)]).feed("x".repeat(100_000)).finish().exits(1);
        let result = &ran.json()[0];
        assert!(result["state"] == "failed" && result["message"].as_str().unwrap().len() < 500);
    }
}
