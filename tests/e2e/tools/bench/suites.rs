//! Suite files.

use super::*;

const SUITE: &str = r#"
runs = 2
env = { WHO = "all" }

[[benchmark]]
name = "levels"
command = "echo $WHO {level} >> log-{index}"
shell = true
warmup = 0
param = { level = [1, 9] }
on = ["name=a"]

[[benchmark]]
name = "pair"
commands = ["true", "false"]
ignore_failure = [1]
runs = 3
on = "name=b"
"#;

#[test]
fn a_suites_benchmarks_spread_over_the_cluster_with_their_own_flags() {
    let (scratch, cluster) = (Scratch::new(), cluster(&[1, 1]));
    scratch.write("suite.toml", format!("\u{feff}{}", SUITE.replace('\n', "\r\n")));
    let run = |flags: &[&str]| {
        results(scratch.run(cluster.kaon(&[&["bench", "--json", "--file", "suite.toml"], flags].concat())))
    };
    let found = run(&[]);
    assert_eq!(column(&found, "command"), json!(["levels", "levels", "pair: true", "pair: false"]));
    assert_eq!(column(&found, "agent"), json!(["a", "a", "b", "b"]));
    assert_eq!(column(&found, "exit_codes"), json!([[0, 0], [0, 0], [0, 0, 0], [1, 1, 1]]));
    assert_eq!(scratch.lines("log-1")[0], "all 9");

    let found = run(&["-M", "1", "--on", "name=b", "--env", "WHO=me"]);
    assert_eq!(column(&found, "agent"), json!(["b", "b", "b", "b"]));
    assert_eq!(column(&found, "exit_codes"), json!([[0], [0], [0], [1]]));
    assert_eq!(scratch.lines("log-1").last().unwrap(), "me 9");
}

#[test]
fn a_mistake_in_a_suite_is_named_before_anything_runs() {
    let scratch = Scratch::new();
    for (from, to, said) in [
        (
            "warmup = 0",
            "warmpu = 0",
            "benchmark `levels`: unknown key `warmpu`\n  hint: did you mean `warmup`?",
        ),
        ("runs = 3", "runs = 0", "benchmark `pair`: bad value for `runs`"),
        ("name = \"pair\"", "name = \"levels\"", "two benchmarks are named"),
        ("name = \"pair\"", "", "benchmark 2 has no name"),
        ("commands = ", "prepare = ", "needs one of `command` and `commands`"),
        ("shell = true", "", "benchmark `levels`: `echo"),
        ("[[benchmark]]", "[[bench]]", "has no benchmarks"),
        ("runs = 2", "version = 2", "upgrade kaon"),
        ("runs = 2", "runs = ", "line 2"),
    ] {
        scratch.write("suite.toml", SUITE.replace(from, to));
        bench(&scratch, "--file suite.toml", &[]).exits(2).says(said);
    }
    assert!(!scratch.path("log-0").exists());
}

#[test]
fn benchmarks_that_a_history_could_not_tell_apart_are_refused() {
    let scratch = Scratch::new();
    scratch.write("suite.toml", SUITE);
    bench(&scratch, "--file suite.toml -n same --param level=1 --record history", &[])
        .exits(2)
        .says("one name");
}
