//! `kaon submit`.

use std::ffi::OsString;
use std::path::PathBuf;

use bpaf::Bpaf;
use kaon_client::detached::{Graph, JobRef};
use kaon_client::{Stream, Tasks};
use serde_json::json;

use super::outlook::{self, Submitted};
use super::{after, connect};
use crate::cluster::agent_checks;
use crate::cluster::connect::{Common, common};
use crate::cluster::enforcement::Ask;
use crate::failure::{Failure, status};
use crate::flags::task;
use crate::output::dry_run;
use crate::output::sink::{self, Sink};

#[derive(Bpaf)]
pub struct Args {
    #[bpaf(external(task::flags))]
    flags: task::Flags,
    /// A graph of steps, in place of a command and the flags above
    #[bpaf(long, argument("JOB.toml"))]
    file: Option<PathBuf>,
    /// A name to use for the job in place of its id
    #[bpaf(long, argument("NAME"))]
    name: Option<String>,
    #[bpaf(external(after::after))]
    after: Vec<JobRef>,
    #[bpaf(external)]
    common: Common,
}

pub fn run(
    Args { flags, file, name, after, common }: Args,
    command: Vec<OsString>,
    sink: &mut Sink,
) -> Result<u8, Failure> {
    let (jobs, id, submitted) = if let Some(file) = file {
        if !command.is_empty() || !flags.are_defaults() {
            return Err(Failure::usage("--file describes all the tasks")
                .hint("put the command and its flags in a [[step]] there"));
        }
        let (graph, own_name) = Graph::read(&file).map_err(Failure::usage)?;
        for step in graph.steps() {
            step.job.warnings().iter().for_each(|it| sink::warn(&format!("step {}: {it}", step.name)));
        }
        if flags.dry_run {
            return dry_run::print_graph(graph, common.json, sink);
        }
        let mut jobs = connect(&common)?;
        let (after, is_skipped) = after::resolve(&mut jobs, after)?;
        let submitted = if is_skipped { Submitted::Unremarkable } else { Submitted::steps(&graph) };
        let id = jobs.submit_graph(graph, name.or(own_name).as_deref(), &after)?;
        (jobs, id, submitted)
    } else {
        let (job, shape, recipe) = flags.into_recipe("submit", command)?;
        let each_agent = || {
            let agents = common.connect("a submitted job")?.agents()?;
            agent_checks::check_each(&agents, &job.on, agent_checks::unmet(status::CLUSTER))?;
            Graph::on_each_agent(&agents, || recipe.job(Tasks::count(1))).map_err(Failure::usage)
        };
        let graph = shape.is_on_each_agent.then(each_agent).transpose()?;
        if shape.is_dry {
            return match graph {
                Some(graph) => dry_run::print_graph(graph, common.json, sink),
                None => dry_run::print(job, common.json, sink),
            };
        }
        let mut jobs = connect(&common)?;
        let (after, is_skipped) = after::resolve(&mut jobs, after)?;
        let submitted = match &graph {
            _ if is_skipped => Submitted::Unremarkable,
            Some(graph) => Submitted::steps(graph),
            None if after.is_empty() => Submitted::Alone(Ask::of(&job)),
            None => Submitted::dependent(Ask::of(&job)),
        };
        let id = match graph {
            Some(graph) => jobs.submit_graph(graph, name.as_deref(), &after)?,
            None => jobs.submit_after(job, name.as_deref(), &after)?,
        };
        (jobs, id, submitted)
    };
    let line = if common.json { json!({"job": id.0}).to_string() } else { id.0.to_string() };
    let printed = sink.write(Stream::Stdout, format!("{line}\n").as_bytes()).and_then(|()| sink.flush());
    printed.inspect_err(|_| sink::warn(&format!("job {} is stored all the same", id.0)))?;
    outlook::warn(jobs, id, submitted);
    Ok(status::SUCCESS)
}
