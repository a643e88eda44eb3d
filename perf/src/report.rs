//! What a benchmark found, as a table or as JSON.

use comfy_table::{CellAlignment, Table, presets};
use kaon_stats::{Estimate, Samples};
use serde_json::{Value, json};

/// What a number counts.
#[derive(Clone, Copy)]
pub enum Unit {
    Nanoseconds,
    Bytes,
    PerSecond,
    Ratio,
    /// Millionths of one.
    Millionths,
    Count,
}

impl Unit {
    fn show(self, value: f64) -> String {
        match self {
            Self::Nanoseconds if value >= 1e9 => format!("{:.2} s", value / 1e9),
            Self::Nanoseconds if value >= 1e6 => format!("{:.2} ms", value / 1e6),
            Self::Nanoseconds => format!("{:.1} µs", value / 1e3),
            Self::Bytes if value < 1e3 => format!("{value:.0} B"),
            Self::Bytes if value < 1e6 => format!("{:.1} kB", value / 1e3),
            Self::Bytes => format!("{:.1} MiB", value / f64::from(1 << 20)),
            Self::PerSecond => format!("{value:.0}/s"),
            Self::Ratio => format!("{value:.3}×"),
            Self::Millionths => format!("{:.4}%", value / 1e4),
            Self::Count => value.to_string(),
        }
    }

    fn word(self) -> &'static str {
        match self {
            Self::Nanoseconds => "ns",
            Self::Bytes => "bytes",
            Self::PerSecond => "per_second",
            Self::Ratio => "ratio",
            Self::Millionths => "millionths",
            Self::Count => "count",
        }
    }
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

struct Target {
    what: String,
    unit: Unit,
    measured: Estimate,
    bound: Bound,
}

impl Target {
    fn verdict(&self) -> &'static str {
        let holds = |value: f64| match self.bound {
            Bound::AtMost(limit) => value <= limit,
            Bound::AtLeast(limit) => value >= limit,
        };
        let (low, high) = self.measured.interval.unwrap_or((self.measured.value, self.measured.value));
        match (holds(low), holds(high)) {
            (true, true) => "met",
            (false, false) => "missed",
            _ => "unresolved",
        }
    }
}

#[derive(Default)]
pub struct BenchmarkReport {
    rows: Vec<(String, Unit, Samples)>,
    targets: Vec<Target>,
    pub notes: Vec<String>,
}

const PERCENTILES: [(&str, f64); 5] =
    [("min", 0.0), ("p50", 50.0), ("p90", 90.0), ("p99", 99.0), ("max", 100.0)];

impl BenchmarkReport {
    pub fn row(&mut self, subject: &str, unit: Unit, samples: &Samples) {
        self.rows.push((subject.to_owned(), unit, samples.clone()));
    }

    pub fn ratio_target(&mut self, what: &str, measured: Estimate, bound: Bound) {
        self.estimate_target(what, Unit::Ratio, measured, bound);
    }

    pub fn estimate_target(&mut self, what: &str, unit: Unit, measured: Estimate, bound: Bound) {
        self.targets.push(Target { what: what.to_owned(), unit, measured, bound });
    }

    /// For a figure that is read once, such as a size or a count, and so has no interval.
    pub fn target(&mut self, what: &str, unit: Unit, value: f64, bound: Bound) {
        self.estimate_target(what, unit, Estimate { value, interval: None }, bound);
    }

    pub fn to_text(&self) -> String {
        let mut table = Table::new();
        let percentiles = PERCENTILES.map(|(name, _)| name);
        table.load_preset(presets::NOTHING).set_header([&["", "n"][..], &percentiles, &["spread"]].concat());
        for (subject, unit, samples) in &self.rows {
            let values = PERCENTILES.map(|(_, percent)| unit.show(samples.percentile(percent) as f64));
            let spread = format!("{:.0}%", samples.spread() * 100.0);
            table.add_row(
                [subject.clone(), samples.count().to_string()].into_iter().chain(values).chain([spread]),
            );
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));
        let targets = self.targets.iter().map(|target| {
            let Target { what, unit, measured, bound } = target;
            let interval =
                measured.interval.map(|(low, high)| format!(" ({} to {})", unit.show(low), unit.show(high)));
            let goal = match *bound {
                Bound::AtMost(limit) => format!("at most {}", unit.show(limit)),
                Bound::AtLeast(limit) => format!("at least {}", unit.show(limit)),
            };
            let (value, interval) = (unit.show(measured.value), interval.unwrap_or_default());
            format!(" {:<10}  {what}: {value}{interval}; target {goal}", target.verdict())
        });
        let table = (!self.rows.is_empty()).then(|| table.trim_fmt());
        let notes = self.notes.iter().map(|note| format!(" {note}"));
        table.into_iter().chain(targets).chain(notes).collect::<Vec<_>>().join("\n")
    }

    pub fn to_json(&self, benchmark: &str) -> Value {
        let rows = self.rows.iter().map(|(subject, unit, samples)| {
            let mut row =
                json!({"subject": subject, "unit": unit.word(), "count": samples.count(), "spread": samples.spread()});
            PERCENTILES.into_iter().for_each(|(name, percent)| row[name] = samples.percentile(percent).into());
            row
        });
        let targets = self.targets.iter().map(|target| {
            let (at_most, at_least) = match target.bound {
                Bound::AtMost(limit) => (Some(limit), None),
                Bound::AtLeast(limit) => (None, Some(limit)),
            };
            json!({
                "what": target.what, "unit": target.unit.word(), "value": target.measured.value,
                "interval": target.measured.interval, "at_most": at_most, "at_least": at_least,
                "verdict": target.verdict(),
            })
        });
        json!({"benchmark": benchmark, "rows": Value::from_iter(rows), "targets": Value::from_iter(targets), "notes": self.notes})
    }
}
