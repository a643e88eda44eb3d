//! Reads each harness's results.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::read_text;
use crate::commands::bench::metric::{Metric, SECONDS};

/// Samples of one benchmark. A name may come more than once.
#[derive(Debug, PartialEq)]
pub struct Reported {
    pub name: String,
    pub unit: String,
    pub samples: Vec<f64>,
}

impl Reported {
    /// A time becomes seconds, and a rate the seconds for one. So less is always better.
    fn new(name: String, unit: &str, samples: Vec<f64>) -> Self {
        let plain = unit.trim().to_lowercase();
        let plain = plain.strip_suffix("/iter").or(plain.strip_suffix("/op")).unwrap_or(&plain);
        let period = plain.rsplit_once('/').and_then(|(_, period)| per_second(period.trim()));
        let samples = match (per_second(plain), period) {
            (Some(scale), _) => samples.iter().map(|time| time / scale).collect(),
            (None, Some(scale)) => samples.iter().map(|rate| (rate * scale).recip()).collect(),
            (None, None) => return Self { name, unit: unit.into(), samples },
        };
        Self { name, unit: SECONDS.into(), samples }
    }
}

/// How many of a unit of time make a second.
fn per_second(unit: &str) -> Option<f64> {
    match unit {
        "d" | "day" | "days" => Some(1.0 / 86_400.0),
        "h" | "hr" | "hour" | "hours" => Some(1.0 / 3600.0),
        "min" | "minute" | "minutes" => Some(1.0 / 60.0),
        "s" | "sec" | "second" | "seconds" => Some(1.0),
        "ms" | "msec" | "millisecond" | "milliseconds" => Some(1e3),
        "us" | "µs" | "μs" | "usec" | "microsecond" | "microseconds" => Some(1e6),
        "ns" | "nsec" | "nanosecond" | "nanoseconds" => Some(1e9),
        _ => None,
    }
}

fn parse<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_str(text).map_err(|error| format!("its JSON can't be read ({error})"))
}

/// Criterion makes a folder for each benchmark, with the latest results in `new`.
pub fn criterion(folder: &Path) -> Result<Vec<Reported>, String> {
    #[derive(Deserialize)]
    struct Benchmark {
        full_id: String,
    }
    #[derive(Deserialize)]
    struct Sample {
        iters: Vec<f64>,
        times: Vec<f64>,
    }

    let (latest, mut found) = (folder.join("new"), Vec::new());
    if latest.join("sample.json").is_file() {
        let Benchmark { full_id } = parse(&read_text(&latest.join("benchmark.json"))?)?;
        let Sample { iters, times } = parse(&read_text(&latest.join("sample.json"))?)?;
        found.push(Reported::new(
            full_id,
            "ns",
            times.iter().zip(iters).map(|(time, count)| time / count).collect(),
        ));
    }
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut folders =
        Vec::from_iter(entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()));
    folders.sort();
    for folder in folders {
        found.extend(criterion(&folder)?);
    }
    Ok(found)
}

pub fn google(text: &str, metric: Metric) -> Result<Vec<Reported>, String> {
    #[derive(Deserialize)]
    struct Report {
        benchmarks: Vec<Row>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Row {
        name: String,
        run_name: Option<String>,
        aggregate_name: Option<String>,
        error_occurred: bool,
        error_message: String,
        skipped: bool,
        real_time: Option<f64>,
        cpu_time: Option<f64>,
        time_unit: String,
    }

    // It writes these words for some counters, though JSON has no such numbers.
    let words = ["NaN", "-NaN", "Infinity", "-Infinity"];
    let text =
        words.iter().fold(text.to_owned(), |text, word| text.replace(&format!("\": {word}"), "\": null"));
    let mut found = Vec::<Reported>::new();
    for row in parse::<Report>(&text)?.benchmarks.into_iter().filter(|row| !row.skipped) {
        let name = row.run_name.unwrap_or(row.name);
        if row.error_occurred {
            return Err(format!("`{name}` failed with {:?}", row.error_message));
        }
        // The median stands in for the repetitions, if only aggregates are reported.
        let is_sample =
            |aggregate: String| aggregate == "median" && found.iter().rev().all(|it| it.name != name);
        let time = if metric == Metric::Cpu { row.cpu_time } else { row.real_time };
        if let Some(time) = time.filter(|_| row.aggregate_name.is_none_or(is_sample)) {
            found.push(Reported::new(name, &row.time_unit, vec![time]));
        }
    }
    Ok(found)
}

pub fn pytest(text: &str) -> Result<Vec<Reported>, String> {
    #[derive(Deserialize)]
    struct Report {
        benchmarks: Vec<Row>,
    }
    #[derive(Deserialize)]
    struct Row {
        fullname: String,
        stats: Stats,
    }
    #[derive(Deserialize)]
    struct Stats {
        median: f64,
        data: Option<Vec<f64>>,
    }

    // With no benchmark to report, it leaves its file empty.
    let rows = if text.is_empty() { Vec::new() } else { parse::<Report>(text)?.benchmarks };
    let reported =
        |Row { fullname, stats }| Reported::new(fullname, SECONDS, stats.data.unwrap_or(vec![stats.median]));
    Ok(rows.into_iter().map(reported).collect())
}

/// Any number of JSON values, each a benchmark, a list of them, or an object with such a list.
pub fn plain(text: &str) -> Result<Vec<Reported>, String> {
    #[derive(Deserialize)]
    struct Row {
        #[serde(alias = "command")]
        name: String,
        #[serde(alias = "samples", alias = "values")]
        times: Option<Vec<f64>>,
        value: Option<f64>,
        unit: Option<String>,
    }

    let mut found = Vec::new();
    for value in serde_json::Deserializer::from_str(text).into_iter::<Value>() {
        let mut value = value.map_err(|error| format!("its JSON can't be read ({error})"))?;
        let key = ["benchmarks", "results"].into_iter().find(|key| value[key].is_array());
        let rows = match key.map(|key| value[key].take()).unwrap_or(value) {
            Value::Array(rows) => rows,
            row => vec![row],
        };
        for row in rows {
            let row =
                Row::deserialize(row).map_err(|error| format!("a benchmark can't be read ({error})"))?;
            let samples = row.times.unwrap_or(Vec::from_iter(row.value));
            found.push(Reported::new(row.name, row.unit.as_deref().unwrap_or(SECONDS), samples));
        }
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(unit: &str, samples: &[f64]) -> Vec<Reported> {
        vec![Reported { name: "a".into(), unit: unit.into(), samples: samples.into() }]
    }

    #[test]
    fn plain_json_has_several_shapes_and_any_unit() {
        for text in [
            r#"{"name": "a", "times": [0.5]}"#,
            r#"[{"name": "a", "value": 500, "unit": " MS"}]"#,
            r#"{"benchmarks": [{"name": "a", "samples": [5e8], "unit": "ns/op"}]}"#,
            r#"{"results": [{"command": "a", "values": [2], "unit": "tasks/s"}]}"#,
            r#"{"name": "a", "value": 0.002, "unit": "ops/ms"}"#,
            r#"{"name": "a", "value": 120, "unit": "req/min"}"#,
        ] {
            assert_eq!(plain(text), Ok(one("s", &[0.5])), "{text}");
        }
        assert_eq!(plain(r#"{"name": "a", "value": 7, "unit": "bytes"}"#), Ok(one("bytes", &[7.0])));
        assert!(plain("done").is_err() && plain("7").is_err() && plain(r#"{"value": 1}"#).is_err());
    }

    #[test]
    fn googles_aggregates_count_only_without_their_repetitions() {
        let row = |rest: &str| format!(r#"{{"run_name": "a", "time_unit": "ms", "rate": NaN, {rest}}}"#);
        let [run, mean, median] = [
            r#""real_time": 1000, "cpu_time": 500"#,
            r#""aggregate_name": "mean", "real_time": 9"#,
            r#""aggregate_name": "median", "real_time": 2000"#,
        ]
        .map(row);
        let read =
            |rows: &[&str], metric| google(&format!(r#"{{"benchmarks": [{}]}}"#, rows.join(",")), metric);
        assert_eq!(read(&[&run, &mean, &median], Metric::Time), Ok(one("s", &[1.0])));
        assert_eq!(read(&[&run], Metric::Cpu), Ok(one("s", &[0.5])));
        assert_eq!(read(&[&mean, &median], Metric::Time), Ok(one("s", &[2.0])));
        let failed = row(r#""error_occurred": true, "error_message": "no input""#);
        assert!(read(&[&failed], Metric::Time).unwrap_err().contains("no input"));
    }
}
