//! What a dependency costs, in time and in memory.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use kaon_client::detached::{Graph, Step};
use kaon_client::{Job, JobState, TaskState, Tasks};
use kaon_testbed::{Cluster, status_bytes};

use super::TRUE;
use crate::Settings;
use crate::chain::Chain;
use crate::floor::Floor;
use crate::measure::{Subject, interleave, time};
use crate::report::{BenchmarkReport, Bound, Unit};

const LINKS: u64 = 1000;

/// Each step comes after the last: by index, if it has many tasks.
fn chain_of(tasks_each: u64) -> Result<Graph> {
    let step = |number: u64| {
        let mut step = Step::new(number.to_string(), Job::new(TRUE));
        step.job.tasks = Tasks::count(tasks_each);
        let after = if tasks_each == 1 { &mut step.after } else { &mut step.after_each };
        after.extend(number.checked_sub(1).map(|last| last.to_string()));
        step
    };
    Ok(Graph::new((0..LINKS).map(step).collect())?)
}

pub fn chain(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.stay_local();
    cluster.add_agent("a", &[]);
    let (mut jobs, mut file) = (cluster.client().jobs()?, tempfile::tempfile_in(cluster.state_dir())?);
    let (floor, relay) = (Floor::new(TRUE)?, Chain::over_unix()?);
    let run = || {
        let graph = jobs.submit_graph(chain_of(1)?, None, &[])?;
        let took = time(|| {
            ensure!(jobs.wait(graph, None)?.state == JobState::Succeeded, "the chain failed");
            Ok(())
        })?;
        Ok(vec![took / LINKS])
    };
    let bare = || {
        let link = |_| {
            file.write_all(&[1; 128]).and_then(|()| file.sync_data())?;
            relay.call()?;
            floor.run_on_threads(1, 1).map(drop)
        };
        Ok(vec![time(|| (0..LINKS).try_for_each(link))? / LINKS])
    };
    let subjects =
        vec![Subject::new("a link", run), Subject::new("floor: spawn, fdatasync, round trip", bare)];
    let found = interleave(settings.rounds, subjects, report)?;
    report.ratio_target("a link / the floor", found[0].1.ratio_to(&found[1].1), Bound::AtMost(1.5));
    Ok(())
}

pub fn waiting(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const TASKS: u64 = 1_000_000;
    let cluster = Cluster::start(&settings.kaon, &[]);
    let resident = || status_bytes(cluster.master.pid(), "VmRSS").context("the master has gone");
    let (mut jobs, before) = (cluster.client().jobs()?, resident()?);
    let graph = jobs.submit_graph(chain_of(TASKS / LINKS)?, None, &[])?;
    ensure!(jobs.status(graph)?.count(TaskState::Waiting) == TASKS, "tasks are missing");
    let each = resident()?.saturating_sub(before) as f64 / TASKS as f64;
    report.target("bytes for each task", Unit::Count, each.round(), Bound::AtMost(100.0));
    Ok(())
}
