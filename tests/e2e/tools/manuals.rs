//! What the binary says of itself: its version, its manual pages, and its completions in real shells.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::harness::*;

#[test]
fn the_version_follows_the_programs_name() {
    assert_eq!(
        kaon(&["--version"]).finish().exits(0).stdout,
        format!("kaon {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn help_on_a_command_that_there_is_not_says_so() {
    let ask = |words: &str| kaon(&Vec::from_iter(words.split(' '))).finish();
    for words in ["help nosuch", "nosuch --help", "help token nosuch", "token help nosuch"] {
        ask(words).exits(2).says("there is no command `nosuch`");
    }
    for (words, plain) in [
        ("help", "--help"),
        ("help help", "--help"),
        ("service help", "service --help"),
        ("service help stop", "service stop --help"),
        ("status help --help", "status --help"),
    ] {
        assert_eq!(ask(words).exits(0).stdout, ask(plain).exits(0).stdout);
    }
}

/// The commands that `--help` lists below these words, at every depth, and the words themselves.
pub fn commands(path: Vec<String>) -> Vec<(Vec<String>, String)> {
    let help = kaon(&[]).args(&path).arg("--help").finish().exits(0).stdout;
    let listing = help.split_once("Available commands:\n").map_or("", |it| it.1);
    let names = listing.lines().filter_map(|line| line.strip_prefix("    ")?.split(' ').next());
    let below = names.filter(|name| !name.is_empty()).map(|name| [&path[..], &[name.into()]].concat());
    let below = Vec::from_iter(below.flat_map(commands));
    [(path, help)].into_iter().chain(below).collect()
}

#[test]
fn every_command_has_a_page_with_its_usage_and_all_its_flags() {
    if lacks_program("groff") {
        return;
    }
    let (scratch, commands) = (Scratch::new(), commands(Vec::new()));
    kaon(&["man", &scratch.file("man/man1")]).finish().exits(0);
    assert_eq!(fs::read_dir(scratch.path("man/man1")).unwrap().count(), commands.len());
    for (path, help) in commands {
        let title = path.iter().fold("kaon".to_owned(), |title, word| format!("{title}-{word}"));
        let file = scratch.file(&format!("man/man1/{title}.1"));
        let page = sh(&format!("groff -man -Tascii -ww -P-cbou -rLL=500n {file}"));
        assert_eq!(page.stderr, "", "{title}");
        let usage = help.lines().find_map(|line| line.strip_prefix("Usage: ")).unwrap();
        let flags = help.split([' ', '=', '\n']).filter(|word| word.starts_with("--"));
        for text in flags.chain([usage, &format!("{title} - "), "SEE ALSO"]) {
            assert!(page.stdout.contains(text), "{text:?} is not in: {}", page.stdout);
        }
    }
    kaon(&["man", "/dev/null/man1"]).finish().exits(2).says("can't write the pages in /dev/null/man1");
}

/// Types lines into an interactive shell under a terminal, with a Tab at the end of each. Each is then run with a
/// `kaon` that records its arguments.
const TYPIST: &str = r#"
zmodload zsh/zpty
shell=$1 setup=$2
shift 2
zpty terminal $shell
await() { until [[ -e $1 ]]; do zpty -rt terminal >&2 || sleep 0.01; done; rm $1 }
zpty -w terminal "$setup; touch done"
await done
for line; do
    zpty -w terminal "$line"$'\t'
    await done
done
zpty -d terminal
"#;

#[test]
fn tab_completes_commands_flags_and_files_and_runs_nothing_in_each_shell() {
    let shells = [
        ("bash", "bash --norc -i", "source script"),
        ("zsh", "zsh -fi", "autoload compinit; fpath=($PWD $fpath); cp script _kaon; compinit -u -D"),
        ("fish", "fish --no-config -i", "source script"),
    ];
    let lines = [
        ("kaon se", "service"),
        ("kaon service sc", "service scale"),
        ("kaon run --count=3 --keep", "run --count=3 --keep-order"),
        ("kaon run --lines inp", "run --lines inputs.txt"),
        ("kaon run --lines=inp", "run --lines=inputs.txt"),
        ("kaon run -- cat inp", "run -- cat inputs.txt"),
        ("kaon run -- cat --keep", "run -- cat --keep"),
        ("kaon completions z", "completions zsh"),
        ("kaon run --cwd \"$(echo >> ran)\" --js", "run --cwd  --json"),
    ];
    for (name, shell, setup) in shells {
        if lacks_program("zsh") || lacks_program(name) {
            continue;
        }
        let scratch = Scratch::new();
        scratch.create("inputs.txt");
        fs::write(scratch.path("script"), kaon(&["completions", name]).finish().exits(0).stdout).unwrap();
        let recorder =
            format!("[ $1 = internal-complete ] && exec {KAON} \"$@\"; echo \"$*\" >> lines; touch done");
        sh(&format!("printf '#!/bin/sh\\n%s\\n' '{recorder}' > {0}; chmod +x {0}", scratch.file("kaon")));
        let home = scratch.path("");
        let mut typist = Command::new("zsh");
        typist.args(["-fc", TYPIST, "typist", shell, setup]).args(lines.map(|it| it.0)).current_dir(&home);
        typist.env_clear().env("HOME", &home).env("TERM", "dumb").env("PATH", path_after(&home));
        typist.finish().exits(0);
        assert_eq!(scratch.lines("lines"), lines.map(|it| it.1), "{name}");
        assert_eq!(scratch.lines("ran").len(), 1, "{name} ran a part of the line at Tab");
    }
    kaon(&["completions", "csh"]).finish().exits(2).says("give bash, zsh or fish");
}

fn path_after(first: &Path) -> String {
    format!("{}:{}", first.display(), std::env::var("PATH").unwrap())
}
