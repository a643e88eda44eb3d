//! `kaon results --csv`: a row for each result, with its input's columns beside it.

use std::collections::BTreeSet;

use kaon_client::detached::{Jobs, Results};
use kaon_client::{Stream, TaskResult, limits};

use super::results::{ResultsFilter, report_omitted};
use crate::failure::{Failure, status};
use crate::output::logs::LogPrinter;
use crate::output::sink::Sink;
use crate::output::table::escape_formula;

/// The columns after the index and the input. They are named as the keys of `--json`.
const COLUMNS: [&str; 15] = [
    "state",
    "reason",
    "message",
    "exit_code",
    "signal",
    "attempts",
    "agent",
    "stdout",
    "stderr",
    "stdout_truncated",
    "stderr_truncated",
    "queued_us",
    "run_us",
    "cpu_us",
    "max_rss_bytes",
];
/// Excel takes 32,767 characters in a cell, and spills the rest over the next rows.
const CELL_BYTES: usize = 32_000;

/// The columns before [`COLUMNS`]. They depend on the inputs, so a first pass over the results finds them.
#[derive(Default)]
struct InputColumns {
    has_steps: bool,
    has_lines: bool,
    /// The keys of all named inputs. They may differ between objects, and between steps.
    keys: Vec<String>,
    /// How many results the first pass saw. Later results may have other keys, so they are not printed.
    results: u64,
}

pub fn print(jobs: &mut Jobs, filter: ResultsFilter, sink: &mut Sink) -> Result<u8, Failure> {
    let (ResultsFilter { job, only_failed, .. }, mut first_pass) = (filter, filter.results());
    let layout = InputColumns::of(jobs, &mut first_pass)?;
    write_row(layout.header(), sink)?;
    let (mut results, mut losses) = (filter.results(), LogPrinter::of_job(job, false));
    for _ in 0..layout.results {
        let Some(result) = results.next(jobs)? else { break };
        if !(only_failed && result.report.succeeded()) {
            write_row(layout.cells(&result).into_iter().chain(own_cells(&result)), sink)?;
            if let Some(why) = result.lacks {
                losses.report_missing(result.report.index, why, sink)?;
            }
        }
    }
    report_omitted(&first_pass, sink)?;
    Ok(status::SUCCESS)
}

impl InputColumns {
    fn of(jobs: &mut Jobs, results: &mut Results) -> Result<Self, Failure> {
        let (mut layout, mut seen) = (Self::default(), BTreeSet::new());
        while let Some(result) = results.next_without_output(jobs)? {
            layout.results += 1;
            layout.has_steps |= result.step.is_some();
            layout.has_lines |= result.input.is_some() && !result.has_named_input;
            for key in result.row().iter().flat_map(|row| row.keys()) {
                if !seen.contains(key) {
                    seen.insert(key.to_owned());
                    layout.keys.push(key.to_owned());
                }
            }
            if layout.keys.len() > 2 * limits::COLUMNS {
                let cause =
                    format!("the inputs have over {} different keys, each a column", 2 * limits::COLUMNS);
                return Err(Failure::usage(cause).hint("use --json"));
            }
        }
        Ok(layout)
    }

    /// A key with the name of one of kaon's own columns gets the prefix `input_`.
    fn header(&self) -> impl Iterator<Item = String> {
        let first = [self.has_steps.then_some("step"), Some("index"), self.has_lines.then_some("input")];
        let name = move |key: &String| {
            let mut name = key.clone();
            while first.contains(&Some(&name))
                || COLUMNS.contains(&&*name)
                || (name != *key && self.keys.contains(&name))
            {
                name.insert_str(0, "input_");
            }
            name
        };
        first
            .into_iter()
            .flatten()
            .map(String::from)
            .chain(self.keys.iter().map(name))
            .chain(COLUMNS.map(String::from))
    }

    fn cells(&self, result: &TaskResult) -> Vec<String> {
        let (row, line) = (result.row(), result.input_words().filter(|_| !result.has_named_input));
        let step = self.has_steps.then(|| result.step.as_deref().unwrap_or_default().into());
        let line = self.has_lines.then(|| String::from_utf8_lossy(&line.unwrap_or_default()).into_owned());
        let value = |key: &String| row.as_ref().and_then(|row| row.get(key)).unwrap_or_default().into_owned();
        let first = [step, Some(result.report.index.to_string()), line];
        first.into_iter().flatten().chain(self.keys.iter().map(value)).collect()
    }
}

fn own_cells(result: &TaskResult) -> [String; COLUMNS.len()] {
    let report = &result.report;
    let [(stdout, stdout_truncated), (stderr, stderr_truncated)] =
        [&report.stdout, &report.stderr].map(|bytes| {
            let text = String::from_utf8_lossy(bytes).into_owned();
            let is_cut = text.len() > CELL_BYTES || result.lacks.is_some();
            (text, is_cut.to_string())
        });
    [
        result.state().word().into(),
        result.reason().unwrap_or_default().into(),
        result.message().unwrap_or_default(),
        report.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        result.signal_name().unwrap_or_default(),
        report.attempt.to_string(),
        result.agent.as_deref().unwrap_or_default().into(),
        stdout,
        stderr,
        stdout_truncated,
        stderr_truncated,
        report.queued_us.to_string(),
        report.run_us.to_string(),
        report.cpu_us.to_string(),
        report.max_rss_bytes.to_string(),
    ]
}

fn write_row(cells: impl Iterator<Item = String>, sink: &mut Sink) -> Result<(), Failure> {
    let cells = cells
        .map(|cell| escape_formula(&cell[..cell.floor_char_boundary(CELL_BYTES)].replace('\0', "\u{fffd}")));
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells).expect("a Vec takes every write");
    sink.write(Stream::Stdout, &writer.into_inner().expect("a Vec takes every write"))
}
