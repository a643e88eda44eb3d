//! Runs a command for each of some inputs, and prints what each wrote.
//!
//! With `kaon` on the `PATH`: `cargo run --package kaon-client --example commands`

use kaon_client::{Client, Event, Inputs, Job, Options, TaskState, Tasks};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut job = Job::new(["echo", "task {index} greets {}"]);
    job.tasks = Tasks::Inputs(Inputs::list(vec!["Mercury".into(), "Venus".into(), "Earth".into()])?);

    let mut client = Client::connect(&Options::default())?;
    let mut run = client.run(job)?;
    while let Some(event) = run.next_event()? {
        match event {
            Event::Finished(result) if result.state() == TaskState::Succeeded => {
                print!("{}", String::from_utf8_lossy(&result.report.stdout));
            }
            Event::Finished(result) => return Err(result.message().unwrap_or_default().into()),
            _ => {}
        }
    }
    Ok(())
}
