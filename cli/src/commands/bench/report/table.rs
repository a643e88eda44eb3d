//! A comparison as the cells of a table, which the terminal and each markup language then draw.

use kaon_stats::SeriesSummary;

use super::format::{Presentation, memory, ratio_with_interval};
use super::{CommandResult, Ratio};

/// The first row is the header. The first column is text, and the others are figures.
pub fn cells(entries: &[CommandResult], presentation: Presentation) -> Vec<Vec<String>> {
    let (is_suite, has_steps) = (entries[0].suite.is_some(), entries.iter().any(|it| it.step.is_some()));
    let is_lab = is_suite || entries[0].commit.is_some();
    let has_ratios = !is_lab || entries.iter().any(|it| it.ratio.is_some());
    let columns = [
        (if is_suite { "Benchmark" } else { "Command" }, true),
        ("Median", true),
        ("Mean", !is_lab),
        ("Min", true),
        ("Max", true),
        ("Peak memory", !is_lab),
        ("Ratio", has_ratios),
        ("Verdict", is_lab && has_ratios),
        ("Over the previous", has_steps),
    ];
    let shown = |cells: [String; 9]| {
        Vec::from_iter(cells.into_iter().zip(columns).filter(|it| it.1.1).map(|it| it.0))
    };
    let row = |entry: &CommandResult| {
        let summary = SeriesSummary::of(&entry.samples);
        let [median, mean, min, max] =
            [summary.median(), summary.mean(), summary.percentile(0.0), summary.percentile(100.0)]
                .map(|value| presentation.amount(value, &entry.unit));
        let figures = |it: &Ratio| ratio_with_interval(it.value, it.interval, entry.metric);
        let ratio = entry.ratio.as_ref().map_or("1".into(), figures);
        let verdict = entry.ratio.as_ref().map_or("", |it| it.word(entry.is_time())).into();
        let step = entry.step.as_ref().map(figures).unwrap_or_default();
        shown([entry.title.clone(), median, mean, min, max, memory(entry), ratio, verdict, step])
    };
    [shown(columns.map(|it| it.0.into()))]
        .into_iter()
        .chain(presentation.sorted(entries).into_iter().map(row))
        .collect()
}
