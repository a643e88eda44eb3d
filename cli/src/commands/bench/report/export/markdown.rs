//! A table for each comparison, with its findings.

use crate::commands::bench::report::format::{memory, time};
use crate::commands::bench::report::terminal::{findings, heading};
use crate::commands::bench::report::{BenchReport, CommandResult};
use crate::output::sink::escape_control;

const HEAD: &str =
    "| Command | Median | Mean | Min | Max | Peak memory | Ratio |\n|:--|--:|--:|--:|--:|--:|--:|\n";

pub fn render(report: &BenchReport) -> String {
    let comparison = |entries: &[CommandResult]| {
        let rows: String = entries.iter().map(row).collect();
        let findings: String =
            findings(entries).iter().map(|line| format!("- {}\n", escape_markdown(line))).collect();
        format!("{}\n\n{HEAD}{rows}\n{findings}", escape_markdown(&heading(&entries[0])))
    };
    report.comparisons().map(comparison).collect::<Vec<_>>().join("\n")
}

fn row(entry: &CommandResult) -> String {
    let times = [entry.median, entry.mean, entry.min, entry.max].map(time).join(" | ");
    let ratio = entry.ratio.as_ref().map_or("1".into(), |ratio| match ratio.interval {
        Some((low, high)) => format!("{:.3} ({low:.3} to {high:.3})", ratio.value),
        None => format!("{:.3}", ratio.value),
    });
    format!("| {} | {times} | {} | {ratio} |\n", escape_markdown(&entry.command), memory(entry))
}

/// Escapes every character that Markdown could read as markup.
fn escape_markdown(text: &str) -> String {
    let mut escaped = String::new();
    for char in escape_control(text).chars() {
        if "\\`*_[]<>|&~$!#".contains(char) {
            escaped.push('\\');
        }
        escaped.push(char);
    }
    escaped
}
