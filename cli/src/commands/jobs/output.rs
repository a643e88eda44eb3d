//! `kaon results` and `kaon logs`.

use kaon_client::detached::{Jobs, Log, Logs, Results};
use kaon_client::{JobId, Stream, json};

use crate::failure::{Failure, status};
use crate::output::logs::LogPrinter;
use crate::output::sink::{Sink, plain};
use crate::output::table::Rows;
use crate::output::tag::Tagger;

/// Which results `kaon results` lists.
#[derive(Clone, Copy)]
pub struct Listing {
    pub job: JobId,
    pub only_failed: bool,
    /// Whether it has the tasks that never ran, however many they are.
    pub has_all: bool,
}

impl Listing {
    pub fn results(self) -> Results {
        let results = Results::of(self.job, None);
        if self.has_all { results } else { results.with_most_unrun(Results::MOST_UNRUN_LISTED) }
    }
}

/// For results that were read to their end.
pub fn tell_of_omitted(results: &Results, sink: &mut Sink) -> Result<(), Failure> {
    match results.omitted().map(|(_, count)| count).sum::<u64>() {
        0 => Ok(()),
        count => sink
            .say(&format!("{count} tasks that the job gave up on are not listed\n  hint: --all lists them")),
    }
}

pub fn results(jobs: &mut Jobs, listing: Listing, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    let Listing { job, only_failed, .. } = listing;
    let (mut results, mut losses) = (listing.results(), LogPrinter::of_job(job, is_json));
    let is_graph = jobs.status(job)?.steps > 0;
    let columns = [
        if is_graph { ("STEP AND INDEX", 20) } else { ("INDEX", 8) },
        ("STATE", 10),
        ("ATTEMPTS", 8),
        ("SECONDS", 9),
        ("AGENT", 12),
        ("INPUT AND CAUSE", 0),
    ];
    let mut rows = Rows::new(&columns);
    while let Some(result) = if is_json { results.next(jobs)? } else { results.next_without_output(jobs)? } {
        let report = &result.report;
        if only_failed && report.succeeded() {
            continue;
        }
        if is_json {
            sink.write(Stream::Stdout, &json::line(&result))?;
            result.lacks.map_or(Ok(()), |why| losses.lacks(report.index, why, sink))?;
            continue;
        }
        let input = result.input_words().map(|input| format!("{:.80}", String::from_utf8_lossy(&input)));
        let words = plain(&Vec::from_iter(input.into_iter().chain(result.message())).join(": "));
        let (seconds, agent) =
            (format!("{:.3}", report.run_us as f64 / 1e6), result.agent.as_deref().unwrap_or("-"));
        let step = result.step.as_deref().map(|step| format!("{step} ")).unwrap_or_default();
        sink.write(
            Stream::Stdout,
            rows.line(&[
                &format!("{step}{}", report.index),
                &result.state().word(),
                &report.attempt,
                &seconds,
                &agent,
                &words,
            ])
            .as_bytes(),
        )?;
    }
    tell_of_omitted(&results, sink)?;
    Ok(status::SUCCESS)
}

pub fn logs(
    jobs: &mut Jobs,
    (job, index): (JobId, Option<u64>),
    follows: bool,
    is_tagged: bool,
    is_json: bool,
    sink: &mut Sink,
) -> Result<u8, Failure> {
    let (mut logs, mut printer) = (Logs::open(jobs, job, index, follows)?, LogPrinter::of_job(job, is_json));
    let (mut tagged, mut tagger) = (None, Tagger::new(None, 0, None));
    while let Some(log) = logs.next(jobs)? {
        match log {
            Log::Bytes(index, stream, bytes) if is_tagged => {
                let (step, name) = logs.step().unzip();
                if tagged.replace((step, index)) != Some((step, index)) {
                    tagger.end_lines(sink)?;
                    tagger = Tagger::new(name, index, logs.input_words());
                }
                tagger.write(stream, &bytes, sink)?;
                if !logs.is_ready() {
                    sink.flush()?;
                }
            }
            log => {
                logs.step().into_iter().for_each(|step| printer.move_to(step));
                printer.print(log, logs.is_ready(), sink)?
            }
        }
    }
    tagger.end_lines(sink)?;
    Ok(printer.status())
}
