//! Pages through a job's results. First come the stored ones, in the order of their arrival. Once the job has ended,
//! results for the tasks that it gave up on follow. Those aren't stored, and are made as they are asked for.

use kaon_schema::message::{Denied, ReadResults, Record, ResultPage};
use kaon_schema::{Report, TaskState};

use crate::jobs::no_job;
use crate::jobs::records::JobRecords;
use crate::jobs::task_states::TaskEntry;
use crate::store::{ResultsRead, rows};

const REST_PER_PAGE: usize = 2048;

/// What a page needs next.
pub(super) enum PageProgress {
    Read(Box<ResultsRead>),
    Done(ResultPage),
}

pub(super) fn begin(request: ReadResults, records: &JobRecords) -> Result<Box<ResultsRead>, Denied> {
    let (job, stored) = records.stored(request.job).ok_or_else(|| no_job(request.job))?;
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
    let ended_round = stored.job_state.end.as_ref().map(|_| stored.job_state.round);
    Ok(Box::new(ResultsRead {
        request,
        last_number: records.last_stored_result(),
        version: job.version,
        ended_round,
        page,
        is_of_rest: false,
    }))
}

pub(super) fn on_read(mut read: Box<ResultsRead>, records: &JobRecords) -> Result<PageProgress, Denied> {
    let (job, stored) = records.stored(read.request.job).ok_or_else(|| no_job(read.request.job))?;
    let page = &mut read.page;
    if read.is_of_rest {
        return Ok(PageProgress::Done(read.page));
    }
    // A retry supersedes a result.
    let is_current = |report: &Report| {
        job.positions
            .of(report.index)
            .is_some_and(|at| stored.task_states.get(at) == TaskEntry::ended(report))
    };
    page.records.retain(|record| is_current(&record.report));
    let end = stored.job_state.end.as_ref().filter(|_| read.ended_round == Some(stored.job_state.round));
    let Some(end) = end.filter(|_| page.caught_up_to.is_some()) else {
        return Ok(PageProgress::Done(read.page));
    };

    let given_up =
        stored.task_states.count(TaskState::Waiting) + stored.task_states.count(TaskState::Running);
    if read.request.most_rest.is_some_and(|most| given_up > most) {
        page.last = true;
        page.omitted = given_up;
        page.omitted_outcome = rows::outcome(end.rest);
        return Ok(PageProgress::Done(read.page));
    }
    let wanted =
        read.request.index.and_then(|index| job.positions.of(index)).map_or(0..u64::MAX, |at| at..at + 1);
    let unfinished = stored
        .task_states
        .within(wanted.start.max(page.cursor.rest)..wanted.end)
        .filter(|(_, entry)| !entry.state.is_final());
    let mut rest = unfinished.flat_map(|(run, entry)| run.map(move |position| (position, entry))).peekable();
    page.last = rest.peek().is_none();
    page.caught_up_to = page.caught_up_to.filter(|_| page.last);
    if page.last || !page.records.is_empty() {
        return Ok(PageProgress::Done(read.page));
    }
    for (position, entry) in
        rest.take(REST_PER_PAGE.min(1 + kaon_schema::limits::BATCH_BYTES / (1 + end.message.len())))
    {
        let (index, outcome, message) =
            (job.positions.index(position), rows::outcome(end.rest), end.message.clone());
        let report = Report { index, attempt: entry.attempts(), outcome, message, ..Report::default() };
        page.records.push(Record { report, ..Record::default() });
        page.cursor.rest = position + 1;
    }
    read.is_of_rest = true;
    Ok(if read.page.has_inputs { PageProgress::Read(read) } else { PageProgress::Done(read.page) })
}
