//! `echo` and `call` on two variants of kaon, by turns: what tracing costs, what epoll does, and what a change did.

use std::path::{Path, PathBuf};

use anyhow::Result;
use kaon_client::{Client, Job, Tasks};
use kaon_testbed::Cluster;

use super::EXECUTOR;
use super::calls::{one_call, pipeline};
use crate::Settings;
use crate::measure::{Subject, interleave, run_job, time};
use crate::report::{BenchmarkReport, Bound};

#[derive(Clone, Copy)]
struct Variant<'a> {
    name: &'a str,
    kaon: &'a Path,
    /// The daemons' variables.
    env: &'a [&'a str],
    is_traced: bool,
}

impl<'a> Variant<'a> {
    fn default(name: &'a str, settings: &'a Settings) -> Self {
        Self { name, kaon: &settings.kaon, env: &[], is_traced: true }
    }

    fn cluster(self, agents: &[&str]) -> Cluster {
        let mut cluster = Cluster::start_with_env(self.kaon, self.env);
        agents.iter().for_each(|name| cluster.add_agent(name, &["--cpus", "4"]));
        cluster
    }

    /// The `kaon-perf` that was built with it, since an executor needs an agent that is no older than itself.
    fn executor(self) -> Result<PathBuf> {
        let beside = self.kaon.with_file_name("kaon-perf");
        Ok(if beside.exists() { beside } else { std::env::current_exe()? })
    }

    fn label(self, what: &str) -> &'static str {
        format!("{what}, {}", self.name).leak()
    }
}

pub fn tracing(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let untraced = Variant { is_traced: false, ..Variant::default("untraced", settings) };
    compare([Variant::default("traced", settings), untraced], [1.03, 1.03], settings, report)
}

pub fn epoll(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let epoll = Variant { env: &["KAON_IO=epoll"], ..Variant::default("epoll", settings) };
    let uring = Variant { env: &["KAON_IO=uring"], ..Variant::default("io_uring", settings) };
    super::backends::one_command(settings, report)?;
    compare([uring, epoll], [1.05, 1.05], settings, report)
}

pub fn change(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let Some(kaon) = &settings.before else {
        report.notes.push("skipped: it needs --before".into());
        return Ok(());
    };
    let before = Variant { kaon, ..Variant::default("before", settings) };
    compare([Variant::default("now", settings), before], [1.03, 1.03], settings, report)
}

pub(super) type OneTask = Box<dyn FnMut() -> Result<()>>;
type Start = fn(&Path) -> Result<OneTask>;

/// These take so little time that the host's drift hides any change between two runs, so the programs take short turns.
pub fn change_single(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    const TURN_TASKS: usize = 20;
    let Some(before) = &settings.before else {
        report.notes.push("skipped: it needs --before".into());
        return Ok(());
    };
    let mut kinds: Vec<(&str, Start)> =
        vec![("command", commands), ("executor's task", super::mesos::executor_tasks)];
    if rustix::process::geteuid().is_root() {
        kinds.push(("container", super::containers::containers));
    }
    for (what, start) in kinds {
        let mut subjects = Vec::new();
        for (name, kaon) in [("now", &settings.kaon), ("before", before)] {
            subjects.push(Subject::timed(format!("one {what}, {name}").leak(), TURN_TASKS, start(kaon)?));
        }
        let found = interleave(10 * settings.rounds, subjects, report)?;
        report.ratio_target(
            &format!("one {what}, now / before"),
            found[0].1.ratio_to(&found[1].1),
            Bound::AtMost(1.03),
        );
    }
    Ok(())
}

fn commands(kaon: &Path) -> Result<OneTask> {
    let mut cluster = Cluster::start(kaon, &[]);
    cluster.stay_local();
    cluster.add_agent("a", &[]);
    Ok(on_own_client(cluster.client(), cluster, super::latency::one_task))
}

/// The result keeps the cluster alive.
pub(super) fn on_own_client(
    mut client: Client,
    cluster: impl Sized + 'static,
    task: fn(&mut Client) -> Result<()>,
) -> OneTask {
    Box::new(move || {
        let _alive = &cluster;
        task(&mut client)
    })
}

/// The bounds are on the first's time over the second's, for commands and for calls.
fn compare(
    variants: [Variant<'_>; 2],
    bounds: [f64; 2],
    settings: &Settings,
    report: &mut BenchmarkReport,
) -> Result<()> {
    let mut judge = |what: &str, rounds, bound, subjects: [Subject<'_>; 2]| -> Result<()> {
        let found = interleave(rounds, subjects.into(), report)?;
        let label = format!("{what}, {} / {}", variants[0].name, variants[1].name);
        report.ratio_target(&label, found[0].1.ratio_to(&found[1].1), Bound::AtMost(bound));
        Ok(())
    };
    let echo = |variant: Variant<'_>| {
        let (cluster, is_traced) = (variant.cluster(&["a", "b", "c"]), variant.is_traced);
        Subject::new(variant.label("echo"), move || {
            let (mut client, mut job) = (cluster.client(), Job::new(["echo", "hello", "world"]));
            (job.tasks, job.traced) = (Tasks::count(1000), is_traced);
            Ok(vec![time(|| run_job(&mut client, job, drop).map(drop))?])
        })
    };
    judge("echo", 3 * settings.rounds, bounds[0], variants.map(echo))?;

    // Two pools differ by a tenth with where their processes land, so each round has new ones.
    let pool = |variant: Variant<'_>| -> Result<_> {
        let (cluster, mut job) = (variant.cluster(&["a"]), Job::new([variant.executor()?, EXECUTOR.into()]));
        (job.max_running, job.traced) = (Some(2), variant.is_traced);
        let pool = cluster.client().into_pool(&job)?;
        pipeline(&pool, 10_000).map(|()| (cluster, pool))
    };
    let one = variants.map(|variant| {
        Subject::new(variant.label("one call"), move || {
            let (_cluster, pool) = pool(variant)?;
            (0..1000).map(|_| time(|| one_call(&pool))).collect()
        })
    });
    judge("one call", 8 * settings.rounds, bounds[1], one)?;
    let many = variants.map(|variant| {
        Subject::new(variant.label("100,000 calls"), move || {
            let (_cluster, pool) = pool(variant)?;
            Ok(vec![time(|| pipeline(&pool, 100_000))?])
        })
    });
    judge("pipelined calls", 8 * settings.rounds, bounds[1], many)
}
