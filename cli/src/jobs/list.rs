//! Jobs and tasks, as tables and as JSON.

use std::io::IsTerminal;

use kaon_client::detached::{Jobs, TaskStatus};
use kaon_client::{JobId, JobInfo, JobState, Range, Stream, TaskState, limits};
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::run::plain;
use crate::sink::Sink;
use crate::table::{self, time};

pub fn jobs(all: &[JobInfo], is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    if is_json {
        return all.iter().try_for_each(|info| status(info, true, sink));
    }
    let row = |info: &JobInfo| {
        let (id, state) = (info.job.0.to_string(), info.state.word().into());
        vec![
            id,
            plain(&info.name),
            state,
            counts(info),
            time(info.submitted_us),
            format!("{:.60}", plain(&info.command)),
        ]
    };
    sink.write(
        Stream::Stdout,
        table::text(&["JOB", "NAME", "STATE", "TASKS", "SUBMITTED", "COMMAND"], all.iter().map(row))
            .as_bytes(),
    )
}

pub fn status(info: &JobInfo, is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    let text = |text: &str| Some(text.to_owned()).filter(|text| !text.is_empty());
    let lines = if is_json {
        let counts: Map<_, Value> =
            TaskState::ALL.iter().map(|&state| (state.word().to_owned(), info.count(state).into())).collect();
        let line = json!({
            "job": info.job.0, "name": text(&info.name), "state": info.state.word(), "tasks": info.tasks(), "counts": counts,
            "command": info.command, "submitted": time(info.submitted_us), "ended": info.ended_us.map(time), "note": text(&info.note),
        });
        format!("{line}\n")
    } else {
        let fields = [
            ("job", Some(info.job.0.to_string())),
            ("name", text(&info.name)),
            ("state", text(info.state.word())),
            ("tasks", Some(counts(info))),
            ("command", text(&info.command)),
            ("submitted", Some(time(info.submitted_us))),
            ("ended", info.ended_us.map(time)),
            ("note", text(&info.note)),
        ];
        table::fields(fields)
    };
    sink.write(Stream::Stdout, lines.as_bytes())
}

/// What a command that changed a job, or waited for it, has to say.
pub fn changed(info: &JobInfo, is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    let why = if info.note.is_empty() { String::new() } else { format!("; {}", plain(&info.note)) };
    if is_json {
        status(info, true, sink)
    } else if info.state == JobState::Failed
        || info.state == JobState::Canceled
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
    let mut rows =
        table::Rows::new(&[("JOB", 6), ("INDEX", 8), ("STATE", 10), ("ATTEMPTS", 8), ("AGENT", 0)]);
    let mut print = |TaskStatus { job, index, state, attempts, agent, .. }: TaskStatus| {
        let (job, state, agent) = (job.0, state.word(), agent.as_deref());
        let line = match is_json {
            true => format!(
                "{}\n",
                json!({"job": job, "index": index, "state": state, "attempts": attempts, "agent": agent})
            ),
            false => rows.line(&[&job, &index, &state, &attempts, &agent.unwrap_or_default()]),
        };
        sink.write(Stream::Stdout, line.as_bytes())
    };
    let Some((job, indexes)) = job.zip(indexes) else {
        return jobs.running(job)?.into_iter().try_for_each(print);
    };
    let mut indexes = indexes.into_iter().flatten().peekable();
    while indexes.peek().is_some() {
        jobs.tasks(job, &Vec::from_iter(indexes.by_ref().take(limits::RECONCILE_TASKS)))?
            .into_iter()
            .try_for_each(&mut print)?;
    }
    Ok(())
}

fn counts(info: &JobInfo) -> String {
    let present = TaskState::ALL.iter().filter(|&&state| info.count(state) > 0);
    let counts: Vec<_> =
        present.map(|&state| format!("{} {}", info.count(state), state.word().replace('_', " "))).collect();
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}
