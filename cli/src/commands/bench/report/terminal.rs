//! The report for a terminal.

use kaon_stats::SeriesSummary;

use super::format::{Axis, Presentation, memory, place};
use super::{BenchReport, CommandResult, table};
use crate::commands::bench::metric::Metric;
use crate::output::sink::escape_control;

const BINS: usize = 60;
const BARS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub fn text(report: &BenchReport) -> String {
    let comparison = |entries: &[CommandResult]| {
        let mut lines = vec![heading(&entries[0]), String::new()];
        if is_table(entries) {
            lines.extend(table_lines(entries, report.presentation));
        } else {
            lines.extend(details(entries, report.presentation));
        }
        lines.extend(findings(entries, report.presentation));
        lines.pop_if(|line| line.is_empty());
        lines.iter().map(|line| escape_control(line) + "\n").collect::<String>()
    };
    report.comparisons().map(comparison).collect::<Vec<_>>().join("\n")
}

/// Suites and revisions have many results, so each gets one row, with its verdict.
fn is_table(entries: &[CommandResult]) -> bool {
    entries[0].suite.is_some() || entries[0].commit.is_some()
}

fn table_lines(entries: &[CommandResult], presentation: Presentation) -> Vec<String> {
    let cells = table::cells(entries, presentation);
    let rows = cells[1..].iter().map(|row| row.iter().map(|cell| escape_control(cell)).collect());
    let text = crate::output::table::text(&Vec::from_iter(cells[0].iter().map(String::as_str)), rows);
    text.lines().chain([""]).map(String::from).collect()
}

fn details(entries: &[CommandResult], presentation: Presentation) -> Vec<String> {
    let (axis, mut lines) = (Axis::of(entries), Vec::new());
    for entry in entries {
        let (time, amount) =
            (|seconds| presentation.time(seconds), |value| presentation.amount(value, &entry.unit));
        let [median, p90, p99] = ["p50", "p90", "p99"].map(|name| time(entry.percentiles[name]));
        let [mean, min, max] = [entry.mean, entry.min, entry.max].map(time);
        let [user, system] = [entry.user, entry.system].map(|it| time(it.unwrap_or_default()));
        let deviation = entry.stddev.map(|it| format!(" ± {}", time(it))).unwrap_or_default();
        lines.extend([
            entry.title.clone(),
            format!("  wall    median {median}, mean {mean}{deviation}"),
            format!("  range   min {min}, p90 {p90}, p99 {p99}, max {max}"),
            format!("  cpu     user {user}, system {system}; peak memory {}", memory(entry)),
        ]);
        if !entry.counters.is_empty() {
            let counts =
                entry.counters.iter().map(|(name, count)| format!("{count} {}", name.replace('_', " ")));
            lines.push(format!("  events  {}", Vec::from_iter(counts).join(", ")));
        }
        if entry.metric != Metric::Time {
            let summary = SeriesSummary::of(&entry.samples);
            let [median, min, max] = [50.0, 0.0, 100.0].map(|percent| amount(summary.percentile(percent)));
            lines.push(format!("  metric  {}: median {median}, min {min}, max {max}", entry.metric.noun()));
        }
        let heights = axis.heights(&entry.samples, BINS);
        let bars: String = heights.iter().map(|height| BARS[(height * 8.0).ceil() as usize]).collect();
        lines.extend([format!("  {} |{bars}| {}", amount(axis.low), amount(axis.high)), String::new()]);
    }
    lines
}

/// Describes where a comparison ran. Any of its entries will do.
pub fn heading(entry: &CommandResult) -> String {
    let (host, runs) = (&entry.environment, entry.rounds.len());
    let cpus = Vec::from_iter(host.cpus.iter().map(usize::to_string)).join(",");
    let counting = match &host.instruction_source {
        Some(source) => format!(", instructions from {source}"),
        None if entry.counters.is_empty() && entry.suite.is_none() => ", no hardware counters".into(),
        None => String::new(),
    };
    format!(
        "{runs} run{}{}, cpu {cpus} ({}, Linux {}{counting})",
        if runs == 1 { "" } else { "s" },
        place(Some(&entry.agent), &entry.shared_parameters),
        host.cpu_model,
        host.kernel,
    )
}

/// A comparison's verdicts, unless its table has them, and then its warnings.
pub fn findings(entries: &[CommandResult], presentation: Presentation) -> Vec<String> {
    let judged = presentation.sorted(entries).into_iter().filter(|_| !is_table(entries));
    let verdicts =
        judged.filter_map(|it| Some(format!("`{}` {}", it.title, it.ratio.as_ref()?.sentence(it.metric))));
    let own = entries.iter().flat_map(|entry| {
        // A table's medians are unaffected by outliers, and so many lines would bury it.
        let warnings = entry
            .warnings
            .iter()
            .filter(|it| it.is_about_command && !(is_table(entries) && it.kind == "outliers"));
        warnings.map(|warning| format!("warning: `{}`: {}", entry.title, warning.message))
    });
    let shared = entries[0].warnings.iter().filter(|warning| !warning.is_about_command);
    verdicts.chain(own).chain(shared.map(|warning| format!("warning: {}", warning.message))).collect()
}
