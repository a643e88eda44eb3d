//! Reads from the store, each of a bounded size.

use std::sync::Arc;

use kaon_runtime::ConnId;
use kaon_schema::message::{OutputPage, ReadOutput, ReadResults, Record, ResultPage};
use kaon_schema::{JobId, Message, Template, limits};

use super::output::Output;
use super::rows::{Extent, Kind, Part, Results};
use super::{Reply, Store, StoreError};

/// The most results that one read looks at.
const MOST_LOOKED_AT: usize = 100_000;
const MOST_CHUNKS: usize = 4096;

pub(crate) enum Read {
    Template(JobId),
    /// The inputs around this index.
    Inputs(JobId, u64),
    Results(ConnId, Box<ResultsRead>),
    Output(ConnId, ReadOutput),
}

/// A request for results, which comes back with its page filled.
pub(crate) struct ResultsRead {
    pub request: ReadResults,
    /// The number of the last result that may be shown.
    pub last_number: u64,
    pub version: u64,
    /// The job's round, if it had ended.
    pub ended_round: Option<u32>,
    /// With records in it already, they only get their inputs, and those that don't fit are dropped.
    pub page: ResultPage,
    pub is_of_rest: bool,
}

pub(super) fn answer(read: Read, store: &mut dyn Store, output: &mut Output) -> Reply {
    match read {
        Read::Template(job) => Reply::Template(job, template(store, job)),
        Read::Inputs(job, index) => Reply::Inputs(job, inputs(store, job, index)),
        Read::Results(conn, mut read) => {
            Reply::Results(conn, results(store, output, &mut read).map(|()| read))
        }
        Read::Output(conn, request) => Reply::Output(conn, chunks(store, output, &request)),
    }
}

fn template(store: &mut dyn Store, job: JobId) -> Result<Arc<Template>, StoreError> {
    let mut found = None;
    Kind::Job.scan(store, &[job.0, Part::TEMPLATE], &[], |[], part| {
        if let Part::Template(frame) = part {
            found = Some(kaon_schema::decode(&frame));
        }
        false
    })?;
    match found {
        Some(Ok(Message::Assign(assign))) => Ok(assign.template),
        _ => Err(StoreError::new(format!(
            "{} is damaged: it lacks the command of job {}",
            store.name(),
            job.0
        ))),
    }
}

fn inputs(store: &mut dyn Store, job: JobId, index: u64) -> Result<(u64, Vec<Vec<u8>>), StoreError> {
    let mut found = None;
    Kind::Inputs.scan(store, &[job.0], &[index.saturating_add(1)], |[_, end], inputs: Vec<Vec<u8>>| {
        found =
            end.checked_sub(inputs.len() as u64).filter(|&first| first <= index).map(|first| (first, inputs));
        false
    })?;
    found.ok_or_else(|| {
        StoreError::new(format!("{} is damaged: it lacks input {index} of job {}", store.name(), job.0))
    })
}

fn results(store: &mut dyn Store, output: &mut Output, read: &mut ResultsRead) -> Result<(), StoreError> {
    let mut numbers = Vec::new();
    let is_caught_up = !read.is_of_rest && stored_results(store, output, read, &mut numbers)?;
    let ResultPage { records, cursor, has_inputs, caught_up_to, .. } = &mut read.page;
    let (mut page, mut bytes, mut fitting) = ((0, Vec::new()), 0, 0);
    for record in records.iter_mut().take_while(|_| *has_inputs) {
        if bytes >= limits::BATCH_BYTES {
            break;
        }
        let index = record.report.index;
        if index.checked_sub(page.0).is_none_or(|at| at >= page.1.len() as u64) {
            page = inputs(store, read.request.job, index)?;
        }
        record.input = page.1.get((index - page.0) as usize).cloned().unwrap_or_default();
        (bytes, fitting) = (bytes + record.input.len(), fitting + 1);
    }
    if *has_inputs && fitting < records.len() {
        match numbers.get(fitting) {
            Some(number) => cursor.result = number - 1,
            // With inputs, a task's index is its position.
            None => cursor.rest = records[fitting].report.index,
        }
        records.truncate(fitting);
    } else if is_caught_up {
        *caught_up_to = Some(read.version);
    }
    Ok(())
}

/// Returns whether they were the last.
fn stored_results(
    store: &mut dyn Store,
    output: &mut Output,
    read: &mut ResultsRead,
    numbers: &mut Vec<u64>,
) -> Result<bool, StoreError> {
    let (ResultPage { records, cursor, .. }, wanted) = (&mut read.page, read.request.index);
    let (mut looked_at, mut bytes, mut is_full) = (0, 0, false);
    let mut failure = Ok(());
    Kind::Results.scan(
        store,
        &[read.request.job.0],
        &[cursor.result.saturating_add(1)],
        |[_, last], row: Results| {
            if last > read.last_number {
                return false;
            }
            let is_wanted = |index: u64| wanted.is_none_or(|wanted| wanted == index);
            let needs_output = row.results.iter().any(|result| is_wanted(result.index));
            let read =
                row.output.filter(|_| needs_output).map_or(Ok(Ok(Vec::new())), |extent| output.read(extent));
            let Ok(written) = read.map_err(|error| failure = Err(error)) else { return false };
            let (mut rest, first) =
                (written.as_deref().unwrap_or_default(), last.saturating_sub(row.results.len() as u64));
            looked_at += row.results.len();
            for (number, result) in (first + 1..=last).zip(row.results) {
                let has_output = result.output_bytes != [0; 2];
                let [stdout, stderr] =
                    result.output_bytes.map(|count| rest.split_off(..count as usize).unwrap_or_default());
                if number > cursor.result && is_wanted(result.index) {
                    let mut report = result.into_report();
                    (report.stdout, report.stderr) = (stdout.to_vec(), stderr.to_vec());
                    let lacks = written.as_ref().err().filter(|_| has_output).cloned().unwrap_or_default();
                    bytes += report.window_bytes() as usize + row.agent.len() + lacks.len();
                    records.push(Record { agent: row.agent.clone(), input: Vec::new(), report, lacks });
                    numbers.push(number);
                }
            }
            cursor.result = last;
            is_full = bytes >= limits::BATCH_BYTES || looked_at >= MOST_LOOKED_AT;
            !is_full
        },
    )?;
    failure.map(|()| !is_full)
}

fn chunks(
    store: &mut dyn Store,
    output: &mut Output,
    request: &ReadOutput,
) -> Result<OutputPage, StoreError> {
    let (mut page, mut count) = (OutputPage { next: request.offset, ..OutputPage::default() }, 0);
    let mut failure = Ok(());
    let stream = [request.job.0, request.index, request.attempt.into(), request.stream as u64];
    Kind::Chunk.scan(store, &stream, &[request.offset], |[_, _, _, _, offset], extent: Extent| {
        if offset != page.next {
            (page.lacks, page.next) = ("it was never stored".into(), offset);
            return false;
        }
        match output.read(extent) {
            Ok(Ok(bytes)) => page.bytes.extend(bytes),
            Ok(Err(why)) => page.lacks = why,
            Err(error) => failure = Err(error),
        }
        (page.next, count) = (offset.saturating_add(extent.bytes.into()), count + 1);
        failure.is_ok()
            && page.lacks.is_empty()
            && page.bytes.len() < limits::BATCH_BYTES
            && count < MOST_CHUNKS
    })?;
    failure.map(|()| page)
}
