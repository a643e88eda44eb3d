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
    // A key that it doesn't know only gets a warning.
    assert!(!verified.stderr.contains("kaon"), "{}", verified.stderr);
}
