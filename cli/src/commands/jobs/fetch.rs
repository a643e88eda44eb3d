//! `kaon fetch`: gets the files that a submitted job's tasks have returned.

use kaon_client::detached::{Fetched, Jobs};
use kaon_client::{JobId, Stream, TaskState};
use serde_json::json;

use crate::failure::{Failure, status};
use crate::output::sink::{Sink, escape_control};

pub fn run(jobs: &mut Jobs, job: JobId, is_json: bool, sink: &mut Sink) -> Result<u8, Failure> {
    let (info, mut printed) = (jobs.status(job)?, Ok(()));
    let (mut tasks, mut failures) = (0, 0);
    jobs.fetch(job, ".".as_ref(), |fetched| {
        tasks += 1;
        failures += u64::from(fetched.paths.is_err());
        // The files are wanted even if their list is not.
        if printed.is_ok() {
            printed = print(&fetched, is_json, sink);
        }
    })?;
    printed?;
    let others = info.tasks() - info.count(TaskState::Succeeded);
    if others > 0 {
        let (so_far, verb, remedy) = match info.ended_us {
            Some(_) => ("", "explain", "says why"),
            None => (" yet", "wait", "waits for them"),
        };
        sink.say(&format!(
            "{others} of {} tasks have not succeeded{so_far}, and so have no files\n  hint: `kaon {verb} {}` {remedy}",
            info.tasks(),
            job.0
        ))?;
    } else if tasks == 0 {
        sink.say(&format!(
            "job {} has returned no files\n  hint: name them with `kaon submit --return`",
            job.0
        ))?;
    }
    Ok(if failures == 0 && others == 0 { status::SUCCESS } else { status::TASK_FAILED })
}

fn print(Fetched { task, paths, .. }: &Fetched, is_json: bool, sink: &mut Sink) -> Result<(), Failure> {
    let (job, step, index) = (task.job.0, task.step.as_deref(), task.report.index);
    let paths = match paths {
        Ok(paths) => paths,
        Err(why) => {
            let step = step.map(|step| format!(" of step {step}")).unwrap_or_default();
            return sink.say(&escape_control(&format!("task {index}{step} can't return {why}")));
        }
    };
    for path in paths.iter().map(|path| path.to_string_lossy()) {
        let line = if is_json {
            json!({"job": job, "step": step, "index": index, "path": path}).to_string()
        } else {
            escape_control(&path)
        };
        sink.write(Stream::Stdout, (line + "\n").as_bytes())?;
    }
    Ok(())
}
