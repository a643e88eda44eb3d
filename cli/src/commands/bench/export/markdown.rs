//! A table for each comparison, with its findings.

use crate::commands::bench::report::{Entry, Report};
use crate::commands::bench::terminal::{findings, heading};
use crate::commands::bench::units::{memory, time};
use crate::output::sink::plain;

const HEAD: &str =
    "| Command | Median | Mean | Min | Max | Peak memory | Ratio |\n|:--|--:|--:|--:|--:|--:|--:|\n";

pub fn render(report: &Report) -> String {
    let comparison = |entries: &[Entry]| {
        let rows: String = entries.iter().map(row).collect();
        let findings: String = findings(entries).iter().map(|line| format!("- {}\n", prose(line))).collect();
        format!("{}\n\n{HEAD}{rows}\n{findings}", prose(&heading(&entries[0])))
    };
    report.comparisons().map(comparison).collect::<Vec<_>>().join("\n")
}

fn row(entry: &Entry) -> String {
    let times = [entry.median, entry.mean, entry.min, entry.max].map(time).join(" | ");
    let ratio = entry.ratio.as_ref().map_or("1".into(), |ratio| match ratio.interval {
        Some((low, high)) => format!("{:.3} ({low:.3} to {high:.3})", ratio.value),
        None => format!("{:.3}", ratio.value),
    });
    format!("| {} | {times} | {} | {ratio} |\n", prose(&entry.command), memory(entry))
}

/// Text in which nothing is markup.
fn prose(text: &str) -> String {
    let escaped = |char: char| "\\`*_[]<>|&~$!#".contains(char).then_some('\\').into_iter().chain([char]);
    plain(text).chars().flat_map(escaped).collect()
}
