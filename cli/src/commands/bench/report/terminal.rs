//! The report for a terminal.

use super::format::{Axis, memory, place, time};
use super::{BenchReport, CommandResult};

use crate::output::sink::escape_control;

const BINS: usize = 60;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn text(report: &BenchReport) -> String {
    let comparison =
        |entries| lines(entries).iter().map(|line| escape_control(line) + "\n").collect::<String>();
    report.comparisons().map(comparison).collect::<Vec<_>>().join("\n")
}

fn lines(entries: &[CommandResult]) -> Vec<String> {
    let (axis, mut lines) = (Axis::of(entries), vec![heading(&entries[0]), String::new()]);
    for entry in entries {
        let [median, p90, p99] = ["p50", "p90", "p99"].map(|name| time(entry.percentiles[name]));
        let [mean, min, max, user, system] =
            [entry.mean, entry.min, entry.max, entry.user, entry.system].map(time);
        let deviation = entry.stddev.map(|it| format!(" ± {}", time(it))).unwrap_or_default();
        lines.extend([
            entry.command.clone(),
            format!("  wall    median {median}, mean {mean}{deviation}"),
            format!("  range   min {min}, p90 {p90}, p99 {p99}, max {max}"),
            format!("  cpu     user {user}, system {system}; peak memory {}", memory(entry)),
        ]);
        if !entry.counters.is_empty() {
            let counts =
                entry.counters.iter().map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
            lines.push(format!("  events  {}", Vec::from_iter(counts).join(", ")));
        }
        let heights = axis.heights(&entry.times, BINS);
        let bars: String = heights.iter().map(|height| BARS[(height * 8.0).ceil() as usize]).collect();
        lines.extend([format!("  {} |{bars}| {}", time(axis.low), time(axis.high)), String::new()]);
    }
    lines.extend(findings(entries));
    lines.pop_if(|line| line.is_empty());
    lines
}

/// Describes where a comparison ran. Any of its entries will do.
pub fn heading(entry: &CommandResult) -> String {
    let (host, runs) = (&entry.environment, entry.times.len());
    let cpus = Vec::from_iter(host.cpus.iter().map(usize::to_string)).join(",");
    format!(
        "{runs} run{}{}, cpu {cpus} ({}, Linux {}{})",
        if runs == 1 { "" } else { "s" },
        place(Some(&entry.agent), &entry.parameters),
        host.cpu_model,
        host.kernel,
        if entry.counters.is_empty() { ", no hardware counters" } else { "" },
    )
}

/// A comparison's verdicts, and then its warnings.
pub fn findings(entries: &[CommandResult]) -> Vec<String> {
    let verdicts =
        entries.iter().filter_map(|it| Some(format!("`{}` {}", it.command, it.ratio.as_ref()?.sentence())));
    let own = entries.iter().flat_map(|entry| {
        let warnings = entry.warnings.iter().filter(|warning| warning.is_about_command);
        warnings.map(|warning| format!("warning: `{}`: {}", entry.command, warning.message))
    });
    let shared = entries[0].warnings.iter().filter(|warning| !warning.is_about_command);
    verdicts.chain(own).chain(shared.map(|warning| format!("warning: {}", warning.message))).collect()
}
