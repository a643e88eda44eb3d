//! The commands in the README and the guides. The words after a block's fence say what is done with it:
//!
//! | Fence | Its lines |
//! |---|---|
//! | `sh` | Run in order, and succeed. A daemon stays until the page ends |
//! | `sh pairs` | The same, and each two print the same lines |
//! | `sh not-run` | Need other hosts, systemd or a registry. kaon's own commands are only parsed |
//! | `toml NAME`, or another language and a name | Become that file |
//! | `text` | Are only shown |
//! | `python` | Run in `client/python/tests/test_guides.py` |

use std::fs;
use std::path::Path;
use std::path::PathBuf;
use std::process::Command;

use kaon_testbed::skip;
use kaon_testbed::wait_until;

use crate::cluster::hosts::Host;
use crate::harness::*;

const README: &str = include_str!("../../../README.md");
const TUTORIAL: &str = include_str!("../../../docs/tutorial.md");
const CLUSTER: &str = include_str!("../../../docs/guides/cluster.md");
const OPERATIONS: &str = include_str!("../../../docs/guides/operations.md");
const SLURM: &str = include_str!("../../../docs/guides/slurm.md");
const USERS: &str = include_str!("../../../docs/guides/users.md");
const MIGRATING: &str = include_str!("../../../docs/guides/migrating.md");
const FROM_SLURM: &str = include_str!("../../../docs/guides/from-slurm.md");
const PERF_LAB: &str = include_str!("../../../docs/guides/perf-lab.md");
const WORKFLOWS: &str = include_str!("../../../docs/guides/workflows.md");

/// Each block's fence, and its lines that aren't blank.
fn blocks(page: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    page.split("```").skip(1).step_by(2).map(|block| {
        let (fence, text) = block.split_once('\n').unwrap();
        (fence, text.lines().filter(|line| !line.trim().is_empty()).collect())
    })
}

/// Someone who follows a page, on a host whose default ports are free.
struct Reader {
    daemons: Vec<Started>,
    host: Host,
    home: Scratch,
}

impl Reader {
    fn follow(page: &str) {
        let [host] = Host::network();
        let mut reader = Self { daemons: Vec::new(), host, home: Scratch::new() };
        reader.run("mkdir old; seq 3 >a.log; seq 5 9 >old/b.log; ls *.log old/*.log >files.txt");
        reader.run(r"printf '#!/bin/sh\necho $1\n' >simulate; chmod +x simulate");
        for (fence, lines) in blocks(page) {
            match Vec::from_iter(fence.split(' '))[..] {
                ["sh"] => lines.iter().for_each(|line| _ = reader.run(line)),
                ["sh", "pairs"] => lines.chunks(2).for_each(|pair| {
                    let printed = reader.run(pair[0]);
                    assert!(!printed.is_empty());
                    assert_eq!(reader.run(pair[1]), printed, "{pair:?}");
                }),
                ["toml" | "make" | "python", name] => {
                    fs::write(reader.home.path(name), lines.join("\n")).unwrap()
                }
                ["sh", "not-run"] | ["python" | "text"] => {}
                _ => panic!("no test covers a block of {fence:?}"),
            }
        }
    }

    /// Returns what it printed, sorted.
    fn run(&mut self, line: &str) -> Vec<String> {
        let daemon = |log| (self.shell(&format!("exec {line}")).start(), log);
        let (daemon, log) = match Vec::from_iter(line.split_whitespace())[..] {
            ["kaon", "master", ..] => daemon("master is serving"),
            ["kaon", "agent", ..] => daemon(" joined "),
            _ => {
                let ran = self.shell(line).finish().exits(0);
                let mut printed = Vec::from_iter(ran.stdout.lines().map(String::from));
                printed.sort();
                return printed;
            }
        };
        daemon.process.wait_for_log(log);
        self.daemons.push(daemon);
        self.run("cp kaon/access.toml kaon/agent.toml .");
        wait_until("every agent to be listed", || {
            self.run("kaon agents --json").len() + 1 == self.daemons.len()
        });
        Vec::new()
    }

    fn shell(&self, line: &str) -> Command {
        let path =
            format!("{}:{}", Path::new(KAON).parent().unwrap().display(), std::env::var("PATH").unwrap());
        let (mut shell, home) =
            (self.host.command(&["bash", "-eo", "pipefail", "-c", line]), self.home.path(""));
        shell.env("PATH", path).env("HOME", &home).env("XDG_STATE_HOME", &home).current_dir(&home);
        shell.env_remove("KAON_ACCESS").env_remove("KAON_NO_LOCAL").stdin(std::process::Stdio::null());
        shell
    }
}

impl Drop for Reader {
    /// An agent that is killed leaves its cgroups behind.
    fn drop(&mut self) {
        while let Some(mut daemon) = self.daemons.pop().filter(|_| !std::thread::panicking()) {
            daemon.process.signal(rustix::process::Signal::TERM);
            daemon.process.wait();
        }
    }
}

#[test]
fn the_readmes_commands_work() {
    if !lacks_root() {
        Reader::follow(README);
    }
}

#[test]
fn the_tutorials_commands_work() {
    if !lacks_root() {
        Reader::follow(TUTORIAL);
    }
}

#[test]
fn the_commands_that_set_up_a_cluster_work() {
    if !lacks_root() {
        Reader::follow(CLUSTER);
    }
}

#[test]
fn the_commands_for_operators_work() {
    if !lacks_root() {
        Reader::follow(OPERATIONS);
    }
}

#[test]
fn the_commands_for_users_work() {
    if !lacks_root() {
        Reader::follow(USERS);
    }
}

#[test]
fn kaon_prints_what_xargs_and_parallel_print() {
    if !Command::new("parallel").arg("--version").output().is_ok_and(|it| it.stdout.starts_with(b"GNU")) {
        return skip("GNU parallel");
    }
    if !lacks_root() {
        Reader::follow(MIGRATING);
    }
}

#[test]
fn the_commands_for_those_who_know_slurm_work() {
    if !lacks_root() {
        Reader::follow(FROM_SLURM);
    }
}

#[test]
fn make_snakemake_and_pytest_run_their_work_on_kaon() {
    if !["make", "snakemake", "pytest"].into_iter().any(lacks_program) && !lacks_root() {
        Reader::follow(WORKFLOWS);
    }
}

#[test]
fn the_commands_of_a_perf_lab_work() {
    if !lacks_program("make") && !lacks_root() {
        Reader::follow(PERF_LAB);
    }
}

/// The parser reports the first argument that it doesn't know. So it reports an extra last one only if all others are valid.
fn parses(words: &[String]) -> bool {
    let own = words.iter().take_while(|word| !["--", "|", "||", "&&"].contains(&word.as_str()));
    kaon(&[]).args(own).arg("--zzzzzzzz").finish().exits(2).stderr.contains("`--zzzzzzzz` is not expected")
}

#[test]
fn kaons_commands_that_cant_run_here_are_parsed() {
    let all = [README, TUTORIAL, CLUSTER, OPERATIONS, SLURM, USERS, MIGRATING, PERF_LAB]
        .into_iter()
        .flat_map(blocks);
    let mut count = 0;
    for line in all.filter(|(fence, _)| *fence == "sh not-run").flat_map(|(_, lines)| lines) {
        let words = shell_words::split(&line.replace("cargo run --release --", "kaon")).unwrap();
        for at in (0..words.len()).filter(|&at| words[at] == "kaon") {
            assert!(parses(&words[at + 1..]), "{line}");
            count += 1;
        }
    }
    assert!(count > 0);
    for wrong in ["run --imgae x", "run --mem much", "service start", "drian a"] {
        assert!(!parses(&shell_words::split(wrong).unwrap()), "{wrong}");
    }
}

/// The Markdown files in a directory and below it.
fn pages_under(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            pages.extend(pages_under(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

/// A page's text without its code blocks.
fn prose(page: &Path) -> String {
    fs::read_to_string(page).unwrap().split("```").step_by(2).collect()
}

/// Whether the page has a heading to which GitHub gives this anchor.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    prose(page).lines().filter(|line| line.starts_with('#')).any(|heading| {
        let mut title = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        title.retain(|c| c.is_alphanumeric() || c == '-' || c == '_');
        title == anchor
    })
}

#[test]
fn every_relative_link_in_the_manual_resolves() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut pages = pages_under(&root.join("docs"));
    pages.extend(["README.md", "CONTRIBUTING.md", "CHANGELOG.md"].map(|name| root.join(name)));
    let mut broken = Vec::new();
    for page in pages {
        for rest in prose(&page).split("](").skip(1) {
            let (link, _) = rest.split_once(')').unwrap();
            if link.contains("://") {
                continue;
            }
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let resolves = target.exists() && (anchor.is_empty() || has_anchor(&target, anchor));
            if !resolves {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
