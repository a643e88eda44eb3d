//! A row for each command. The first columns are hyperfine's.

use std::io;

use crate::commands::bench::report::BenchReport;
use crate::output::table::escape_formula;

const COLUMNS: &str = "command,mean,stddev,median,user,system,min,max,p90,p99,ratio,ratio_low,ratio_high,runs,\
    max_rss_bytes,verdict,warnings,agent,cpu_model";

pub fn render(report: &BenchReport) -> io::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    let names = report.results.iter().take(1).flat_map(|entry| entry.parameters.keys());
    writer.write_record(
        COLUMNS.split(',').map(String::from).chain(names.map(|name| format!("parameter_{name}"))),
    )?;
    for it in &report.results {
        let (ratio, [p90, p99]) = (it.ratio.as_ref(), ["p90", "p99"].map(|name| it.percentiles[name]));
        let (low, high) = ratio.and_then(|ratio| ratio.interval).unzip();
        let numbers = [Some(it.mean), it.stddev]
            .into_iter()
            .chain([it.median, it.user, it.system, it.min, it.max, p90, p99].map(Some))
            .chain([ratio.map(|ratio| ratio.value), low, high])
            .chain([it.times.len() as f64, it.max_rss_bytes as f64].map(Some))
            .map(|number| number.map(|number| number.to_string()).unwrap_or_default());
        let warnings = Vec::from_iter(it.warnings.iter().map(|warning| warning.kind)).join(" ");
        let texts =
            [ratio.map_or("", |ratio| ratio.verdict.into()), &warnings, &it.agent, &it.environment.cpu_model];
        let texts = texts.into_iter().chain(it.parameters.values().map(String::as_str)).map(escape_formula);
        writer.write_record([escape_formula(&it.command)].into_iter().chain(numbers).chain(texts))?;
    }
    writer.into_inner().map_err(|error| error.into_error())
}
