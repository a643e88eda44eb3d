//! An HdrHistogram interval log, with a tagged histogram of nanoseconds for each command.

use std::io;
use std::time::Duration;

use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::commands::bench::report::BenchReport;
use crate::output::sink::escape_control;

pub fn render(report: &BenchReport) -> io::Result<Vec<u8>> {
    let (mut log, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
    let mut builder = IntervalLogWriterBuilder::new();
    // The format's tools expect each line's maximum in milliseconds.
    builder.add_comment("[Histogram log format version 1.3]").with_max_value_divisor(1e6);
    let mut writer = builder.begin_log_with(&mut log, &mut serializer)?;
    for (number, entry) in (1..).zip(report.results.iter().filter(|it| it.suite.is_none() || it.is_time())) {
        let mut histogram = Histogram::<u64>::new(4).map_err(io::Error::other)?;
        for seconds in &entry.times {
            histogram.record((seconds * 1e9).round() as u64).map_err(io::Error::other)?;
        }
        let tag = format!("{number}:{}", escape_control(&entry.label()))
            .replace(|it: char| it == ',' || it.is_whitespace(), "_");
        let start = Duration::from_secs(entry.environment.started);
        let length = Duration::try_from_secs_f64(entry.environment.elapsed_seconds).unwrap_or_default();
        let written = writer.write_histogram(&histogram, start, length, Tag::new(&tag));
        written.map_err(|error| io::Error::other(error.to_string()))?;
    }
    Ok(log)
}
