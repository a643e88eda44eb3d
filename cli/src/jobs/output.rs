//! `kaon results` and `kaon logs`.

use kaon_client::detached::{Jobs, Logs, Results};
use kaon_client::{JobId, Stream, json};

use crate::failure::{Failure, status};
use crate::logs::LogPrinter;
use crate::run::plain;
use crate::sink::Sink;
use crate::table::Rows;

pub fn results(jobs: &mut Jobs, job: JobId, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    let (mut results, mut losses) = (Results::of(job, None), LogPrinter::of_job(job, is_json));
    let mut rows = Rows::new(&[
        ("INDEX", 8),
        ("STATE", 10),
        ("ATTEMPTS", 8),
        ("SECONDS", 9),
        ("AGENT", 12),
        ("INPUT AND CAUSE", 0),
    ]);
    while let Some(result) = if is_json { results.next(jobs)? } else { results.next_without_output(jobs)? } {
        let report = &result.report;
        if is_json {
            sink.write(Stream::Stdout, &json::line(&result))?;
            result.lacks.map_or(Ok(()), |why| losses.lacks(report.index, why, sink))?;
            continue;
        }
        let input = result.input_words().map(|input| format!("{:.80}", String::from_utf8_lossy(&input)));
        let words = plain(&Vec::from_iter(input.into_iter().chain(result.message())).join(": "));
        let (seconds, agent) =
            (format!("{:.3}", report.run_us as f64 / 1e6), result.agent.as_deref().unwrap_or("-"));
        sink.write(
            Stream::Stdout,
            rows.line(&[&report.index, &result.state().word(), &report.attempt, &seconds, &agent, &words])
                .as_bytes(),
        )?;
    }
    Ok(status::SUCCESS)
}

pub fn logs(
    jobs: &mut Jobs,
    (job, index): (JobId, Option<u64>),
    follows: bool,
    is_json: bool,
    sink: &mut Sink,
) -> Result<u8, Failure> {
    let (mut logs, mut printer) = (Logs::open(jobs, job, index, follows)?, LogPrinter::of_job(job, is_json));
    while let Some(log) = logs.next(jobs)? {
        printer.print(log, logs.is_ready(), sink)?;
    }
    Ok(printer.status())
}
