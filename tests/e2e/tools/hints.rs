//! A hint names only flags that its command has, or that the command which it quotes has.

use super::manuals::commands;
use crate::harness::*;

/// Each command's words, and its help.
type Helps = [(Vec<String>, String)];

fn long_flags(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|it: char| !it.is_ascii_alphanumeric() && it != '-');
    words.filter(|word| word.len() > 2 && word.starts_with("--"))
}

#[track_caller]
fn check(helps: &Helps, own_help: &str, stderr: &str) {
    let hint = stderr.split_once("hint: ").map_or("", |it| it.1);
    for part in hint.split('`') {
        let is_quoted =
            |path: &[String]| !path.is_empty() && part.starts_with(&format!("kaon {} ", path.join(" ")));
        let help = helps.iter().rfind(|(path, _)| is_quoted(path)).map_or(own_help, |(_, help)| help);
        for flag in long_flags(part) {
            assert!(long_flags(help).any(|it| it == flag), "no {flag} in {help:.60}…\nbut: {stderr}");
        }
    }
}

#[test]
fn with_no_cluster_to_reach() {
    let (helps, mut cluster) = (commands(Vec::new()), cluster(&[]));
    cluster.stay_local();
    cluster.master.signal(rustix::process::Signal::KILL);
    cluster.master.wait();
    let mut checked = 0;
    // The daemons would wait for a master, and the doctor goes on without one.
    let is_client =
        |path: &[String]| path.first().is_some_and(|it| !["master", "agent", "doctor"].contains(&&**it));
    for (path, help) in helps.iter().filter(|(path, help)| is_client(path) && help.contains("--access")) {
        let attempt = |access: &str, words: &str| {
            kaon(&[]).args(path).args(["--access", access]).args(words.split_whitespace()).finish().stderr
        };
        let all_words =
            ["", "1", "-- true", "a -- true", "a 1", "1 -- true", "a --role user", "a --weight 1"];
        let mut errors =
            all_words.into_iter().map(|words| (words, attempt("/nonexistent/access.toml", words)));
        let Some((words, error)) = errors.find(|(_, error)| error.contains("/nonexistent/access.toml"))
        else {
            continue;
        };
        check(&helps, help, &error);
        check(&helps, help, &attempt(&cluster.access().display().to_string(), words));
        checked += 1;
    }
    assert!(checked >= 30, "only {checked} commands were given words that they take");
}

#[test]
fn for_the_flags_of_other_tools() {
    let helps = commands(Vec::new());
    let table = include_str!("../../../cli/src/flags/foreign.rs");
    let flags = Vec::from_iter(
        table.lines().filter_map(|line| line.strip_prefix("    (\"")?.split([' ', '"']).next()),
    );
    assert!(flags.len() > 40);
    for (path, help) in helps.iter().filter(|(path, _)| *path == ["run"] || *path == ["submit"]) {
        for flag in &flags {
            check(&helps, help, &kaon(&[&path[0], flag, "--", "true"]).finish().exits(2).stderr);
        }
    }
}
