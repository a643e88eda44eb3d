//! Jobs and tasks, as tables and as JSON.

use std::io::IsTerminal;

use bytesize::ByteSize;
use kaon_client::detached::{Jobs, TaskStatus};
use kaon_client::json::{self, time};
use kaon_client::work::WorkInfo;
use kaon_client::{JobId, JobInfo, JobState, Range, Reason, Stream, TaskState, limits};

use crate::failure::Failure;
use crate::output::sink::{Sink, escape_control};
use crate::output::table;

const TASK_COLUMNS: &[(&str, usize)] = &[
    ("JOB", 6),
    ("INDEX", 8),
    ("STATE", 10),
    ("ATTEMPTS", 8),
    ("AGENT", 16),
    ("TIME", 9),
    ("CPU", 9),
    ("MEM", 0),
];

pub fn jobs(all: &[JobInfo], is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    if is_json {
        for info in all {
            status(info, true, sink)?;
        }
        return Ok(());
    }
    let row = |info: &JobInfo| {
        let (id, state) = (info.job.0.to_string(), info.state.word().into());
        vec![
            id,
            escape_control(&info.name),
            info.user.clone(),
            state,
            counts(info),
            time(info.submitted_us),
            format!("{:.60}", escape_control(&info.command)),
        ]
    };
    sink.write(
        Stream::Stdout,
        table::text(&["JOB", "NAME", "USER", "STATE", "TASKS", "SUBMITTED", "COMMAND"], all.iter().map(row))
            .as_bytes(),
    )
}

pub fn status(info: &JobInfo, is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    let text = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
    let lines = if is_json {
        format!("{}\n", json::job(info))
    } else {
        let fields = [
            ("job", Some(info.job.0.to_string())),
            ("name", text(&info.name)),
            ("user", text(&info.user)),
            ("priority", (info.priority != 0).then(|| info.priority.to_string())),
            ("state", text(info.state.word())),
            ("tasks", Some(counts(info))),
            ("command", text(&info.command)),
            ("submitted", Some(time(info.submitted_us))),
            ("ended", info.ended_us.map(time)),
            ("after", text(&after(info, &[]))),
            ("note", text(&info.note)),
        ];
        table::fields(fields)
    };
    sink.write(Stream::Stdout, lines.as_bytes())
}

/// A graph's steps.
pub fn steps(steps: &[JobInfo], is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    if is_json {
        return jobs(steps, true, sink);
    }
    let row = |info: &JobInfo| {
        let (id, state, command) =
            (info.job.0.to_string(), info.state.word().into(), escape_control(&info.command));
        vec![
            escape_control(&info.name),
            id,
            state,
            counts(info),
            format!("{:.60}", after(info, steps)),
            format!("{command:.60}"),
        ]
    };
    let table = table::text(&["STEP", "JOB", "STATE", "TASKS", "AFTER", "COMMAND"], steps.iter().map(row));
    sink.write(Stream::Stdout, table.as_bytes())
}

/// Lists a job's dependencies. Those that are among `steps` are shown by name.
fn after(info: &JobInfo, steps: &[JobInfo]) -> String {
    let words = info.after.iter().map(|it| {
        let step = steps.binary_search_by_key(&it.job, |step| step.job);
        let name = step.map_or_else(|_| format!("job {}", it.job.0), |at| escape_control(&steps[at].name));
        if it.by_index { format!("each of {name}") } else { name }
    });
    Vec::from_iter(words).join(", ")
}

pub fn explanation(
    info: &JobInfo,
    reasons: &[Reason],
    is_json: bool,
    sink: &mut Sink,
) -> Result<(), Failure> {
    if is_json {
        return sink.write(Stream::Stdout, format!("{}\n", json::explanation(info, reasons)).as_bytes());
    }
    let mut text = format!("job {} {}: {}\n{}", info.job.0, info.state.word(), counts(info), lines(reasons));
    if reasons.is_empty() && !super::failures::has_failed(info) {
        text += if info.ended_us.is_some() { "it has ended\n" } else { "nothing holds it up\n" };
    }
    sink.write(Stream::Stdout, text.as_bytes())
}

/// The same for a run, a pool, a service or a framework.
pub fn work_explanation(
    info: &WorkInfo,
    reasons: &[Reason],
    is_json: bool,
    sink: &mut Sink,
) -> Result<(), Failure> {
    let WorkInfo { id: JobId(id), kind, running, waiting, .. } = info;
    let why = if reasons.is_empty() { "nothing holds it up\n".into() } else { lines(reasons) };
    let text = match is_json {
        true => format!("{}\n", json::work_explanation(info, reasons)),
        false => format!("{} {id}: {waiting} waiting, {running} running\n{why}", kind.word()),
    };
    sink.write(Stream::Stdout, text.as_bytes())
}

fn lines(reasons: &[Reason]) -> String {
    let line = |Reason { obstacle, message, cure }: &Reason| {
        format!("{}: {}\n  hint: {}\n", obstacle.word(), escape_control(message), escape_control(cure))
    };
    reasons.iter().map(line).collect()
}

/// Reports a job's state after a command changed it or waited for it. A script hears only of trouble.
pub fn changed(info: &JobInfo, is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    let why = if info.note.is_empty() { String::new() } else { format!("; {}", escape_control(&info.note)) };
    if is_json {
        status(info, true, sink)
    } else if info.state == JobState::Failed
        || info.state == JobState::Canceled
        || !why.is_empty()
        || std::io::stderr().is_terminal()
    {
        sink.say(&format!("job {} {}: {}{why}", info.job.0, info.state.word(), counts(info)))
    } else {
        Ok(())
    }
}

pub fn tasks(
    jobs: &mut Jobs,
    job: Option<JobId>,
    indexes: Option<Vec<Range>>,
    is_json: bool,
    sink: &mut Sink,
) -> Result<(), Failure> {
    let mut rows = table::StreamingTable::new(TASK_COLUMNS);
    let mut print = |jobs: &mut Jobs, mut tasks: Vec<TaskStatus>| {
        jobs.measure(&mut tasks)?;
        for task in tasks {
            let line = if is_json { format!("{}\n", json::task(&task)) } else { task_row(&task, &mut rows) };
            sink.write(Stream::Stdout, line.as_bytes())?;
        }
        Ok(())
    };
    let Some((job, indexes)) = job.zip(indexes) else {
        let running = jobs.running(job)?;
        return print(jobs, running);
    };
    let mut indexes = indexes.into_iter().flatten().peekable();
    while indexes.peek().is_some() {
        let batch = jobs.tasks(job, &Vec::from_iter(indexes.by_ref().take(limits::RECONCILE_TASKS)))?;
        print(jobs, batch)?;
    }
    Ok(())
}

fn task_row(task: &TaskStatus, rows: &mut table::StreamingTable<'_>) -> String {
    let clock =
        |us: u64| format!("{}:{:02}:{:02}", us / 3_600_000_000, us / 60_000_000 % 60, us / 1_000_000 % 60);
    let [time, cpu, mem] = task.usage.map_or_else(Default::default, |it| {
        [clock(it.run_us), clock(it.cpu_us), ByteSize(it.rss_bytes).display().iec().to_string()]
    });
    let agent = task.agent.as_deref().unwrap_or_default();
    rows.line(&[&task.job.0, &task.index, &task.state.word(), &task.attempts, &agent, &time, &cpu, &mem])
}

fn counts(info: &JobInfo) -> String {
    let present = TaskState::ALL.iter().filter(|&&state| info.count(state) > 0);
    let counts: Vec<_> =
        present.map(|&state| format!("{} {}", info.count(state), state.word().replace('_', " "))).collect();
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}
