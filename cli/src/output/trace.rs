//! The report of `kaon trace` and `kaon run --trace`: how long tasks spent in each stage.

use std::fs::File;
use std::io::{self, BufWriter};
use std::path::PathBuf;

use kaon_client::TaskResult;
use kaon_client::trace::{SPANS, Timeline, Trace};
use kaon_client::work::CallStats;

use crate::failure::Failure;
use crate::output::sink::escape_control;

/// Collects the stages of tasks, and writes the timeline of `--out`.
pub struct Tracer {
    trace: Trace,
    timeline: Option<(Timeline<BufWriter<File>>, PathBuf)>,
}

impl Tracer {
    pub fn new(out: Option<PathBuf>) -> Result<Self, Failure> {
        let open =
            |path: PathBuf| match File::create(&path).and_then(|file| Timeline::new(BufWriter::new(file))) {
                Ok(timeline) => Ok((timeline, path)),
                Err(error) => Err(cant_write(&path, &error)),
            };
        Ok(Self { trace: Trace::default(), timeline: out.map(open).transpose()? })
    }

    pub fn add(&mut self, result: &TaskResult) -> Result<(), Failure> {
        self.trace.add(result);
        if let Some((timeline, path)) = &mut self.timeline {
            timeline.add(result).map_err(|error| cant_write(path, &error))?;
        }
        Ok(())
    }

    /// Finishes the timeline's file, and returns the report.
    pub fn finish(self, is_json: bool) -> Result<String, Failure> {
        if let Some((timeline, path)) = self.timeline {
            timeline.finish(&self.trace).map_err(|error| cant_write(&path, &error))?;
        }
        Ok(if is_json { format!("{}\n", self.trace.to_json()) } else { text(&self.trace) })
    }
}

fn cant_write(path: &std::path::Path, error: &io::Error) -> Failure {
    Failure::usage(format!("can't write the timeline to {}: {error}", path.display()))
        .hint("give --out another file")
}

fn text(trace: &Trace) -> String {
    const MEANINGS: [&str; 7] = [
        "waiting for a lease",
        "waiting for its turn",
        "on the way to its agent",
        "queued there",
        "starting and running",
        "on the way back",
        "",
    ];
    if trace.tasks() == 0 {
        return "no task has been traced: none has come back from an agent, or KAON_NO_TRACE was set\n"
            .into();
    }
    let columns = [50.0, 90.0, 99.0, 100.0].map(|percent| trace.percentile_us(percent));
    let stage = |at: usize| {
        [SPANS[at].into()]
            .into_iter()
            .chain(columns.iter().map(|it| time(it[at])))
            .chain([MEANINGS[at].into()])
            .collect()
    };
    let stages =
        crate::output::table::text(&["UNTIL", "P50", "P90", "P99", "MAX", ""], (0..SPANS.len()).map(stage));
    let slowest = trace.slowest().iter().map(|slow| {
        let names = [slow.index.to_string(), escape_control(slow.agent.as_deref().unwrap_or("-"))];
        names.into_iter().chain(slow.spans_us.map(time)).collect()
    });
    let header = ["TASK", "AGENT", "LEASED", "SENT", "RECEIVED", "SPAWNED", "EXITED", "REPORTED", "TOTAL"];
    let (count, slowest) = (trace.tasks(), crate::output::table::text(&header, slowest));
    format!(
        "stages of {count} task{}\n{stages}\nthe slowest, apart from waiting\n{slowest}",
        if count == 1 { "" } else { "s" }
    )
}

/// The report for a pool.
pub fn of_calls(calls: &CallStats, is_json: bool) -> String {
    if is_json {
        return format!("{}\n", kaon_client::json::call_trace(calls));
    }
    let stages =
        [("exited", &calls.run, "running"), ("total", &calls.latency, "from being ready to its answer")];
    let rows = stages.into_iter().map(|(stage, times, meaning)| {
        let columns = [50.0, 90.0, 99.0, 100.0].map(|percent| time(times.percentile_ns(percent) / 1000));
        [stage.into()].into_iter().chain(columns).chain([meaning.into()]).collect()
    });
    let (count, stages) =
        (calls.run.count(), crate::output::table::text(&["UNTIL", "P50", "P90", "P99", "MAX", ""], rows));
    format!("stages of {count} call{}\n{stages}", if count == 1 { "" } else { "s" })
}

fn time(us: u64) -> String {
    match us {
        0..1000 => format!("{us} µs"),
        1000..1_000_000 => format!("{:.1} ms", us as f64 / 1e3),
        _ => format!("{:.2} s", us as f64 / 1e6),
    }
}
