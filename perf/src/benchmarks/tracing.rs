//! What it costs that every task has its stages.

use anyhow::Result;
use kaon_client::{Job, Tasks};
use kaon_testbed::Cluster;

use super::EXECUTOR;
use super::calls::{one_call, pipeline};
use crate::Settings;
use crate::measure::{Subject, interleave, run_job, time};
use crate::report::{Bound, Report};

fn traced(mut job: Job, is_traced: bool) -> Job {
    job.traced = is_traced;
    job
}

pub fn cost(settings: &Settings, report: &mut Report) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    ["a", "b", "c"].into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "4"]));
    let echo = |(label, is_traced)| {
        let mut client = cluster.client();
        Subject::timed(label, 1, move || {
            let mut job = traced(Job::new(["echo", "hello", "world"]), is_traced);
            job.tasks = Tasks::count(1000);
            run_job(&mut client, job, drop).map(drop)
        })
    };
    compare("echo", 3 * settings.rounds, [("echo, traced", true), ("echo, not", false)].map(echo), report)?;

    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.add_agent("a", &["--cpus", "4"]);
    let pool = |is_traced| {
        let mut job = traced(Job::new([std::env::current_exe()?, EXECUTOR.into()]), is_traced);
        job.max_running = Some(2);
        let pool = cluster.client().into_pool(&job)?;
        pipeline(&pool, 10_000).map(|()| pool)
    };
    // Two pools differ by a tenth with where their executors land, so each round has new ones.
    let one = |(label, is_traced)| {
        Subject::new(label, move || {
            let pool = pool(is_traced)?;
            (0..1000).map(|_| time(|| one_call(&pool))).collect()
        })
    };
    let rounds = 8 * settings.rounds;
    compare("one call", rounds, [("one call, traced", true), ("one call, not", false)].map(one), report)?;
    let many = |(label, is_traced)| {
        Subject::new(label, move || {
            let pool = pool(is_traced)?;
            Ok(vec![time(|| pipeline(&pool, 100_000))?])
        })
    };
    compare(
        "pipelined calls",
        rounds,
        [("100,000 calls, traced", true), ("100,000 calls, not", false)].map(many),
        report,
    )
}

fn compare(what: &str, rounds: usize, subjects: [Subject<'_>; 2], report: &mut Report) -> Result<()> {
    let found = interleave(rounds, subjects.into(), report)?;
    report.ratio_target(
        &format!("{what}, traced / not"),
        found[0].1.ratio_to(&found[1].1),
        Bound::AtMost(1.03),
    );
    Ok(())
}
