//! Runs the runner as the tasks of jobs, and collects its answers. Tasks with the same needs share a job.

mod follower;
mod stdout;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kaon_client::{AgentInfo, AgentState, Client, Constraint, Inputs, Job, TaskSpec, Tasks, Volume};
use tempfile::TempDir;

use self::follower::JobFollower;
pub use self::follower::UNREADABLE;
use super::args::ClusterChoice;
use super::runner::{self, RunnerAnswer, RunnerFiles, RunnerRequest, RunnerWork, VERSION};
use crate::cluster::agent_checks;
use crate::failure::{Failure, status};

/// Where a container has the runner and its libraries.
const RUNNER_IN_CONTAINER: &str = "/.kaon";

pub struct RunnerTask {
    /// It has no command.
    pub spec: TaskSpec,
    pub work: RunnerWork,
}

/// How one task went on one agent.
pub struct TaskOutcome {
    pub task: usize,
    pub agent: Option<String>,
    pub answer: Result<RunnerAnswer, String>,
}

#[derive(Default)]
pub struct CollectSettings {
    pub each_agent: bool,
    /// Whether what the tasks print is passed on as it comes.
    pub is_live: bool,
    pub has_bar: bool,
    /// A folder that every task is sent. It is deleted once the jobs have started.
    pub sent: Option<TempDir>,
}

/// One job, which is not yet started.
struct PlannedJob {
    spec: TaskSpec,
    /// With `--each-agent`, the only agent that it may use.
    agent: Option<String>,
    /// For each of its tasks: the number among all tasks, and the runner's argument.
    requests: Vec<(usize, Vec<u8>)>,
    sent: Option<Arc<TempDir>>,
}

/// Returns the outcomes sorted by task, and then by agent.
pub fn run(
    cluster: &ClusterChoice,
    tasks: Vec<RunnerTask>,
    settings: CollectSettings,
) -> Result<Vec<TaskOutcome>, Failure> {
    let options = crate::cluster::connect::options(cluster.access.clone(), cluster.local)?;
    let (marker, sent) = (format!("\0kaon-{:016x}", fastrand::u64(..)), settings.sent.map(Arc::new));
    let mut jobs = Vec::<PlannedJob>::new();
    for (number, RunnerTask { spec, work }) in tasks.into_iter().enumerate() {
        let request = (number, request(&marker, work)?);
        match jobs.iter_mut().find(|job| job.spec == spec) {
            Some(job) => job.requests.push(request),
            None => jobs.push(PlannedJob { spec, agent: None, requests: vec![request], sent: sent.clone() }),
        }
    }
    drop(sent);
    for job in &jobs {
        job.to_job(None)?.check().map_err(Failure::usage)?;
    }
    let mut client = Client::connect(&options)?;
    let refused = |error| Failure::of_request(error, &options);
    if settings.each_agent && !client.is_embedded() {
        jobs = on_each_agent(jobs, &client.agents().map_err(refused)?)?;
    }
    let total = jobs.iter().map(|job| job.requests.len()).sum();
    let bar = if settings.has_bar && !settings.is_live { progress_bar(total) } else { ProgressBar::hidden() };
    let jobs =
        jobs.into_iter().map(|job| Ok((client.another()?, job))).collect::<Result<Vec<_>, Failure>>()?;
    let gathered = std::thread::scope(|scope| {
        let follower =
            JobFollower { marker: &marker, is_live: settings.is_live, bar: &bar, refused: &refused };
        let start = |(client, job)| {
            std::thread::Builder::new().spawn_scoped(scope, move || follower.follow(client, job))
        };
        let threads = jobs.into_iter().map(start).collect::<Result<Vec<_>, _>>().map_err(Failure::cluster)?;
        let ended = threads.into_iter().map(|thread| thread.join().expect("following a job doesn't panic"));
        ended.collect::<Result<Vec<_>, _>>()
    });
    bar.finish_and_clear();
    let mut outcomes: Vec<TaskOutcome> = gathered?.into_iter().flatten().collect();
    outcomes.sort_by_key(|outcome| outcome.task);
    Ok(outcomes)
}

fn request(marker: &str, work: RunnerWork) -> Result<Vec<u8>, Failure> {
    serde_json::to_vec(&RunnerRequest { version: VERSION, marker: marker.into(), work })
        .map_err(Failure::usage)
}

impl PlannedJob {
    /// The job that finds the runner's files on an agent like this job's.
    fn locator(&self, marker: &str) -> Result<Self, Failure> {
        let mut spec = TaskSpec::default();
        (spec.needs, spec.on, spec.cwd) = (self.spec.needs, self.spec.on.clone(), Some("/".into()));
        Ok(Self {
            spec,
            agent: self.agent.clone(),
            requests: vec![(0, request(marker, RunnerWork::Locate)?)],
            sent: None,
        })
    }

    /// A job with an image needs the runner's files.
    fn to_job(&self, files: Option<&RunnerFiles>) -> Result<Job, Failure> {
        let inputs =
            Inputs::list(self.requests.iter().map(|it| it.1.clone()).collect()).map_err(|error| {
                Failure::usage(format!("the commands are too long together: {error}"))
                    .hint("put them in script files, or give fewer")
            })?;
        let mut job = Job::from_spec(self.spec.clone(), Tasks::Inputs(inputs));
        job.send.extend(self.sent.as_ref().map(|folder| folder.path().to_owned()));
        // On an agent, this path leads to its own kaon.
        job.command = files.map_or(vec!["/proc/self/exe".into()], |files| mount_runner(&mut job.spec, files));
        job.command.push(runner::SUBCOMMAND.into());
        Ok(job)
    }
}

/// Mounts the runner with its own loader and libraries, which an image may lack. Returns the command that starts it.
fn mount_runner(spec: &mut TaskSpec, files: &RunnerFiles) -> Vec<OsString> {
    spec.skips_entrypoint = true;
    let mut mount = |source: &PathBuf| {
        let target = Path::new(RUNNER_IN_CONTAINER).join(source.file_name().unwrap_or_default());
        spec.volumes.push(Volume { source: source.clone(), target: target.clone(), read_only: true });
        OsString::from(target)
    };
    for library in &files.libraries {
        mount(library);
    }
    match &files.loader {
        Some(loader) => {
            vec![mount(loader), "--library-path".into(), RUNNER_IN_CONTAINER.into(), mount(&files.program)]
        }
        None => vec![mount(&files.program)],
    }
}

/// A copy of each job for each agent that is up and matches.
fn on_each_agent(jobs: Vec<PlannedJob>, agents: &[AgentInfo]) -> Result<Vec<PlannedJob>, Failure> {
    let mut copies = Vec::new();
    for job in jobs {
        agent_checks::check_each_agent(agents, &job.spec.on, agent_checks::unmet(status::USAGE))?;
        for agent in agents.iter().filter(|agent| agent.state == AgentState::Up && agent.meets(&job.spec.on))
        {
            let mut spec = job.spec.clone();
            spec.on = vec![format!("name={}", agent.name).parse::<Constraint>().map_err(Failure::cluster)?];
            copies.push(PlannedJob {
                spec,
                agent: Some(agent.name.clone()),
                requests: job.requests.clone(),
                sent: job.sent.clone(),
            });
        }
    }
    Ok(copies)
}

/// The bar shows only on a terminal. It ticks once a second, to disturb little if this host is the one that measures.
fn progress_bar(total: usize) -> ProgressBar {
    let style = ProgressStyle::with_template("measuring for {elapsed}: {pos} of {len} comparisons are done");
    let bar = ProgressBar::new(total as u64).with_style(style.expect("the layout is valid"));
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_secs(1));
    }
    bar.with_finish(ProgressFinish::AndClear)
}
