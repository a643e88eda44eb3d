//! A row for each command. The first columns are hyperfine's.

use std::collections::BTreeSet;
use std::io;

use crate::commands::bench::metric::Metric;
use crate::commands::bench::report::{BenchReport, CommandResult};
use crate::output::table::escape_formula;

const COLUMNS: &str = "command,mean,stddev,median,user,system,min,max,p90,p99,ratio,ratio_low,ratio_high,runs,\
    max_rss_bytes,verdict,warnings,agent,cpu_model";
/// Only a report with suites, revisions or another metric has these.
const LAB_COLUMNS: &str = "suite,commit,metric,value,unit";

fn is_labs(entry: &CommandResult) -> bool {
    entry.suite.is_some() || entry.commit.is_some() || entry.metric != Metric::Time
}

pub fn render(report: &BenchReport) -> io::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let names = BTreeSet::from_iter(report.results.iter().flat_map(|entry| entry.parameters.keys()));
    let lab = Vec::from_iter(LAB_COLUMNS.split(',').filter(|_| report.results.iter().any(is_labs)));
    let parameters = names.iter().map(|name| format!("parameter_{name}"));
    writer.write_record(COLUMNS.split(',').chain(lab.iter().copied()).map(String::from).chain(parameters))?;
    for it in &report.results {
        let (ratio, [p90, p99]) = (it.ratio.as_ref(), ["p90", "p99"].map(|name| it.percentiles[name]));
        let (low, high) = ratio.and_then(|ratio| ratio.interval).unzip();
        let numbers = [Some(it.mean), it.stddev, Some(it.median), it.user, it.system]
            .into_iter()
            .chain([it.min, it.max, p90, p99].map(Some))
            .chain([ratio.map(|ratio| ratio.value), low, high])
            .chain([it.rounds.len() as f64, it.max_rss_bytes as f64].map(Some))
            .map(|number| number.map(|number| number.to_string()).unwrap_or_default());
        let warnings = Vec::from_iter(it.warnings.iter().map(|warning| warning.kind)).join(" ");
        let texts =
            [ratio.map_or("", |ratio| ratio.verdict.into()), &warnings, &it.agent, &it.environment.cpu_model];
        let value = it.value.to_string();
        let more = [
            it.suite.as_deref().unwrap_or(""),
            it.commit.as_deref().unwrap_or(""),
            it.metric.name(),
            &value,
            &it.unit,
        ];
        let parameters = names.iter().map(|&name| it.parameters.get(name).map_or("", String::as_str));
        let texts =
            texts.into_iter().chain(more.into_iter().take(lab.len())).chain(parameters).map(escape_formula);
        writer.write_record([escape_formula(&it.command)].into_iter().chain(numbers).chain(texts))?;
    }
    writer.into_inner().map_err(|error| error.into_error())
}
