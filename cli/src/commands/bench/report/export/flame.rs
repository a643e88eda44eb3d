//! Flame graphs of the profiles.

use std::io;

use kaon_stats::flame;

use crate::commands::bench::report::format::xml_safe;
use crate::commands::bench::report::{BenchReport, CommandResult};

/// One flame graph, with a root frame for each command.
pub fn each(report: &BenchReport) -> io::Result<Vec<u8>> {
    let mut stacks = String::new();
    for (number, entry) in (1..).zip(profiled(report)) {
        // A semicolon would start a frame.
        let root = xml_safe(entry.suite.as_ref().unwrap_or(&entry.label())).replace(';', "；");
        stacks.extend(entry.stacks.lines().map(|stack| format!("{number}: {root};{}\n", xml_safe(stack))));
    }
    flame::draw("kaon bench", &stacks)
}

/// The second command's flame graph, coloured by how it differs from the first's.
pub fn difference(report: &BenchReport) -> io::Result<Vec<u8>> {
    let [before, after] = Vec::from_iter(profiled(report))[..] else {
        return Err(io::Error::other("it needs the profiles of exactly two commands, on one agent"));
    };
    let safe = |entry: &CommandResult| Vec::from_iter(entry.stacks.lines().map(xml_safe)).join("\n");
    let title = format!("{}: red takes longer than in {}, and blue less", after.title, before.title);
    flame::draw(&xml_safe(&title), &flame::difference(&safe(before), &safe(after))?)
}

/// Of a suite's benchmarks, only the first has its profile.
fn profiled(report: &BenchReport) -> impl Iterator<Item = &CommandResult> {
    report.results.iter().filter(|entry| entry.suite.is_none() || !entry.stacks.is_empty())
}
