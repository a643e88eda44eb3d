//! Pages of a job's results: first those that are stored, in the order that they came, and once the job has ended,
//! those of the tasks that it gave up on, which are made up as they are asked for.

use kaon_schema::message::{Denied, ReadResults, Record, ResultPage};
use kaon_schema::{Report, TaskState};

use super::no_job;
use crate::jobs::marks::Mark;
use crate::jobs::records::Records;
use crate::store::{ResultsRead, rows};

const REST_PER_PAGE: usize = 2048;

/// What a page needs next.
pub(super) enum Step {
    Read(Box<ResultsRead>),
    Done(ResultPage),
}

pub(super) fn begin(request: ReadResults, records: &Records) -> Result<Box<ResultsRead>, Denied> {
    let (job, shown) = records.shown(request.job).ok_or_else(|| no_job(request.job))?;
    if let Some(index) = request.index.filter(|&index| job.positions.of(index).is_none()) {
        return Err(job.no_task(request.job, index));
    }
    let page = ResultPage {
        cursor: request.cursor,
        has_inputs: job.description.has_inputs,
        has_named_inputs: job.description.has_named_inputs,
        is_of_graph: !job.steps.is_empty(),
        ..ResultPage::default()
    };
    let ended_round = shown.standing.end.as_ref().map(|_| shown.standing.round);
    Ok(Box::new(ResultsRead {
        request,
        last_number: records.last_stored_result(),
        version: job.version,
        ended_round,
        page,
        is_of_rest: false,
    }))
}

pub(super) fn on_read(mut read: Box<ResultsRead>, records: &Records) -> Result<Step, Denied> {
    let (job, shown) = records.shown(read.request.job).ok_or_else(|| no_job(read.request.job))?;
    let page = &mut read.page;
    if read.is_of_rest {
        return Ok(Step::Done(read.page));
    }
    // A retry supersedes a result.
    let is_current = |report: &Report| {
        job.positions.of(report.index).is_some_and(|at| shown.marks.get(at) == Mark::ended(report))
    };
    page.records.retain(|record| is_current(&record.report));
    let end = shown.standing.end.as_ref().filter(|_| read.ended_round == Some(shown.standing.round));
    let Some(end) = end.filter(|_| page.caught_up_to.is_some()) else { return Ok(Step::Done(read.page)) };

    let given_up = shown.marks.count(TaskState::Waiting) + shown.marks.count(TaskState::Running);
    if read.request.most_rest.is_some_and(|most| given_up > most) {
        (page.last, page.omitted, page.omitted_outcome) = (true, given_up, rows::outcome(end.rest));
        return Ok(Step::Done(read.page));
    }
    let wanted =
        read.request.index.and_then(|index| job.positions.of(index)).map_or(0..u64::MAX, |at| at..at + 1);
    let unfinished = shown
        .marks
        .within(wanted.start.max(page.cursor.rest)..wanted.end)
        .filter(|(_, mark)| !mark.state.is_final());
    let mut rest = unfinished.flat_map(|(run, mark)| run.map(move |position| (position, mark))).peekable();
    page.last = rest.peek().is_none();
    page.caught_up_to = page.caught_up_to.filter(|_| page.last);
    if page.last || !page.records.is_empty() {
        return Ok(Step::Done(read.page));
    }
    for (position, mark) in
        rest.take(REST_PER_PAGE.min(1 + kaon_schema::limits::BATCH_BYTES / (1 + end.message.len())))
    {
        let (index, outcome, message) =
            (job.positions.index(position), rows::outcome(end.rest), end.message.clone());
        let report = Report { index, attempt: mark.attempts(), outcome, message, ..Report::default() };
        page.records.push(Record { report, ..Record::default() });
        page.cursor.rest = position + 1;
    }
    read.is_of_rest = true;
    Ok(if read.page.has_inputs { Step::Read(read) } else { Step::Done(read.page) })
}
