//! Writes the report to the files that the `--export` flags name.

mod csv;
mod hdr;
mod markdown;
mod svg;

use std::io;
use std::path::{Path, PathBuf};

use bpaf::Bpaf;
use rustix::fs::Access;

use super::BenchReport;
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::escape_control;

/// Output:
#[derive(Bpaf)]
pub struct Exports {
    /// Print one JSON object, with every sample
    #[bpaf(long)]
    pub json: bool,
    /// Write the same JSON to a file, which --baseline can read
    #[bpaf(long, argument("FILE"))]
    export_json: Option<PathBuf>,
    /// Write CSV, with a row for each command
    #[bpaf(long, argument("FILE"))]
    export_csv: Option<PathBuf>,
    /// Write Markdown, with a table for each comparison
    #[bpaf(long, argument("FILE"))]
    export_markdown: Option<PathBuf>,
    /// Write an HdrHistogram log, in nanoseconds
    #[bpaf(long, argument("FILE"))]
    export_hdr: Option<PathBuf>,
    /// Write histograms of the times as SVG
    #[bpaf(long, argument("FILE"))]
    export_svg: Option<PathBuf>,
    /// Run each command once more under perf, and write a flame graph as SVG
    #[bpaf(long, argument("FILE"))]
    pub flamegraph: Option<PathBuf>,
}

type Render = fn(&BenchReport) -> io::Result<Vec<u8>>;

impl Exports {
    /// Checks the paths before any time is spent measuring. It changes no file.
    pub fn check(&self, baseline: Option<&Path>) -> Result<(), Failure> {
        let real =
            |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or(path.into());
        let mut taken = Vec::from_iter(baseline.map(real));
        for (path, _) in self.wanted() {
            values::file_to_write(path.into())
                .map_err(|hint| Failure::usage("can't export to -").hint(hint))?;
            if taken.contains(&real(path)) {
                let cause = escape_control(&format!("{} is named twice", path.display()));
                return Err(Failure::usage(cause).hint("give the baseline and each export a file of its own"));
            }
            taken.push(real(path));
        }
        self.wanted().try_for_each(|(path, _)| {
            let dir = path.parent().filter(|dir| *dir != Path::new("")).unwrap_or(".".as_ref());
            let allowed = match path.metadata() {
                Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
                Ok(_) => rustix::fs::access(path, Access::WRITE_OK).map_err(io::Error::from),
                Err(error) if error.kind() != io::ErrorKind::NotFound || path.as_os_str().is_empty() => {
                    Err(error)
                }
                Err(_) => rustix::fs::access(dir, Access::WRITE_OK).map_err(io::Error::from),
            };
            allowed.map_err(|error| {
                unwritable(status::USAGE, path, &error).hint("name a file in a writable directory")
            })
        })
    }

    /// Tries every file even if one fails, and returns the first error. With no results it writes nothing, so that
    /// earlier files are kept.
    pub fn write(&self, report: &BenchReport) -> Result<(), Failure> {
        let mut outcome = Ok(());
        if report.results.is_empty() {
            return outcome;
        }
        for (path, render) in self.wanted() {
            let written = render(report).and_then(|bytes| std::fs::write(path, bytes));
            outcome = outcome.and(written.map_err(|error| unwritable(status::TASK_FAILED, path, &error)));
        }
        outcome
    }

    fn wanted(&self) -> impl Iterator<Item = (&Path, Render)> {
        let all: [(_, Render); 6] = [
            (&self.export_json, |report| Ok(json(report).into())),
            (&self.export_csv, csv::render),
            (&self.export_markdown, |report| Ok(markdown::render(report).into())),
            (&self.export_hdr, hdr::render),
            (&self.export_svg, |report| Ok(svg::render(report).into())),
            (&self.flamegraph, flame_graph),
        ];
        all.into_iter().filter_map(|(path, render)| Some((path.as_deref()?, render)))
    }
}

fn unwritable(status: u8, path: &Path, error: &io::Error) -> Failure {
    Failure::new(status, escape_control(&format!("can't write {}: {error}", path.display())))
}

pub fn json(report: &BenchReport) -> String {
    serde_json::to_string(report).expect("all of its keys are strings") + "\n"
}

/// One flame graph, with a root frame for each command.
fn flame_graph(report: &BenchReport) -> io::Result<Vec<u8>> {
    let mut stacks = String::new();
    for (number, entry) in (1..).zip(&report.results) {
        // A semicolon would start a frame.
        let root = svg::xml_safe(&entry.label()).replace(';', "；");
        stacks.extend(
            entry.series.stacks.lines().map(|stack| format!("{number}: {root};{}\n", svg::xml_safe(stack))),
        );
    }
    kaon_stats::flame::draw("kaon bench", &stacks)
}
