//! The files that packages bring. `packaging/check` tries the packages themselves.

use std::fs;
use std::process::Command;

use crate::harness::*;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging");

#[test]
fn systemd_finds_no_fault_in_the_units() {
    if lacks_program("systemd-analyze") {
        return;
    }
    let scratch = Scratch::new();
    let units = ["kaon-master.service", "kaon-agent.service"].map(|name| {
        let unit = fs::read_to_string(format!("{PACKAGING}/systemd/{name}")).unwrap();
        fs::write(scratch.path(name), unit.replace("/usr/bin/kaon", KAON)).unwrap();
        scratch.path(name)
    });
    let verified = Command::new("systemd-analyze").args(["verify", "--man=no"]).args(units).finish().exits(0);
    // systemd only warns of a key that it doesn't know.
    assert!(!verified.stderr.contains("kaon"), "{}", verified.stderr);
}

#[test]
fn the_default_config_files_show_every_flag_with_a_value_that_it_takes() {
    let scratch = Scratch::new();
    for daemon in ["master", "agent"] {
        let text = fs::read_to_string(format!("{PACKAGING}/config/{daemon}.conf.toml")).unwrap();
        let settings = text.lines().map(|line| line.trim_start_matches('#'));
        let settings = Vec::from_iter(settings.filter(|line| line.starts_with(char::is_alphabetic)));
        // Keys are checked in order, so this last one stops the daemon once all others have passed.
        fs::write(scratch.path(daemon), settings.join("\n") + "\nzzz = 1\n").unwrap();
        let refused =
            kaon(&[daemon, "--config", &scratch.file(daemon)]).finish().exits(2).says("unknown key \"zzz\"");
        for key in refused.stderr.split_once("the keys are ").unwrap().1.trim().split(", ") {
            let is_shown = settings.iter().any(|line| line.starts_with(&format!("{key} = ")));
            assert!(is_shown, "add {key} to packaging/config/{daemon}.conf.toml");
        }
    }
}
