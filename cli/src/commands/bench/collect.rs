//! Runs the comparisons as the tasks of a job, and collects their measurements.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::commands::bench::runner::{self, BenchRecord, VERSION};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kaon_client::{
    AgentInfo, AgentState, Client, Constraint, Error, Event, Inputs, Job, MilliCpus, Obstacle, TaskResult,
    Tasks, Unfit,
};

use super::args::PlacementFlags;
use super::plans::Comparison;
use crate::cluster::agent_checks;
use crate::failure::{Failure, status};
use crate::output::sink::{self, escape_control};

/// How one comparison went on one agent.
pub struct ComparisonOutcome {
    pub comparison: usize,
    pub agent: Option<String>,
    pub record: Result<BenchRecord, String>,
}

/// A job's agent, with `--each-agent`, and its constraints.
type JobPlacement = (Option<String>, Vec<Constraint>);

/// Returns the outcomes sorted by comparison, and then by agent.
pub fn measure(
    place: &PlacementFlags,
    comparisons: &[Comparison],
) -> Result<Vec<ComparisonOutcome>, Failure> {
    let options = crate::cluster::connect::options(place.access.clone(), place.local)?;
    let plans = comparisons.iter().map(|it| serde_json::to_vec(&it.plan)).collect::<Result<Vec<_>, _>>();
    let plans = plans.map_err(Failure::usage)?;
    let job = |on: Vec<Constraint>| {
        // On an agent, this path leads to its own kaon.
        let mut job = Job::new(["/proc/self/exe", runner::SUBCOMMAND]);
        job.tasks = Tasks::Inputs(Inputs::list(plans.clone()).map_err(|error| {
            Failure::usage(format!("the commands are too long together: {error}"))
                .hint("put them in script files")
        })?);
        (job.needs.milli_cpus, job.exclusive, job.on) = (MilliCpus::whole(place.cpus), true, on);
        Ok::<_, Failure>(job)
    };
    let mut client = Client::connect(&options)?;
    let refused = |error| Failure::of_request(error, &options);
    let choices = if place.each_agent && !client.is_embedded() {
        each_agent(client.agents().map_err(refused)?, &place.on)?
    } else {
        vec![(None, place.on.clone())]
    };
    let jobs = choices.into_iter().map(|(agent, on)| Ok((client.another()?, job(on)?, agent)));
    let jobs = jobs.collect::<Result<Vec<_>, Failure>>()?;

    let bar = progress_bar(jobs.len() * comparisons.len());
    let gathered = std::thread::scope(|scope| {
        let follower = JobFollower { comparisons, place, bar: &bar, refused: &refused };
        let start = |(client, job, agent)| {
            std::thread::Builder::new().spawn_scoped(scope, move || follower.follow(client, job, agent))
        };
        let threads = jobs.into_iter().map(start).collect::<Result<Vec<_>, _>>().map_err(Failure::cluster)?;
        let ended = threads.into_iter().map(|thread| thread.join().expect("following a job doesn't panic"));
        ended.collect::<Result<Vec<_>, _>>()
    });
    bar.finish_and_clear();
    let mut outcomes: Vec<ComparisonOutcome> = gathered?.into_iter().flatten().collect();
    outcomes.sort_by_key(|outcome| outcome.comparison);
    Ok(outcomes)
}

/// A constraint for each agent that is up and matches.
fn each_agent(agents: Vec<AgentInfo>, on: &[Constraint]) -> Result<Vec<JobPlacement>, Failure> {
    agent_checks::check_each_agent(&agents, on, agent_checks::unmet(status::USAGE))?;
    let chosen = agents.iter().filter(|agent| agent.state == AgentState::Up && agent.meets(on));
    let named = |name: &str| format!("name={name}").parse::<Constraint>().map_err(Failure::cluster);
    chosen.map(|agent| Ok((Some(agent.name.clone()), vec![named(&agent.name)?]))).collect()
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

#[derive(Clone, Copy)]
struct JobFollower<'a> {
    comparisons: &'a [Comparison],
    place: &'a PlacementFlags,
    bar: &'a ProgressBar,
    refused: &'a (dyn Fn(Error) -> Failure + Sync),
}

impl JobFollower<'_> {
    fn follow(
        self,
        mut client: Client,
        job: Job,
        agent: Option<String>,
    ) -> Result<Vec<ComparisonOutcome>, Failure> {
        let is_embedded = client.is_embedded();
        let mut run = client.run(job).map_err(self.refused)?;
        let (mut outcomes, mut printed) = (Vec::new(), BTreeMap::<_, [Vec<u8>; 2]>::new());
        while let Some(event) = run.next_event()? {
            match event {
                Event::Output(chunk) => {
                    let streams = printed.entry((chunk.index, chunk.attempt)).or_default();
                    streams[chunk.stream as usize].extend(chunk.bytes);
                }
                Event::Finished(result) => {
                    let earlier = printed.remove(&(result.report.index, result.report.attempt));
                    if let Some(outcome) = self.outcome(result, earlier.unwrap_or_default()) {
                        outcomes.push(outcome);
                    }
                    self.bar.inc(1);
                }
                // Dropping the run cancels its job.
                Event::Unfit(unfit) if agent.is_some() => {
                    return Ok(self.give_up(outcomes, agent, unfit.nearest));
                }
                Event::Unfit(unfit) => self.on_unfit(&unfit, is_embedded)?,
                Event::Notice(message) => self.say(&escape_control(&message)),
                _ => {}
            }
        }
        if outcomes.len() < self.comparisons.len() {
            return Err(
                Failure::cluster("the job ended before all of its comparisons had run").hint("run it again")
            );
        }
        Ok(outcomes)
    }

    /// Fails the comparisons that one agent has not finished, since no other may take them.
    fn give_up(
        self,
        mut outcomes: Vec<ComparisonOutcome>,
        agent: Option<String>,
        nearest: Option<AgentInfo>,
    ) -> Vec<ComparisonOutcome> {
        let message = match nearest {
            Some(AgentInfo { state: AgentState::Up, resources, .. }) => {
                format!("the agent can't give {} whole cores; it has {resources}", self.place.cpus)
            }
            _ => "the agent is no longer up".into(),
        };
        let finished = BTreeSet::from_iter(outcomes.iter().map(|outcome| outcome.comparison));
        for comparison in (0..self.comparisons.len()).filter(|it| !finished.contains(it)) {
            outcomes.push(ComparisonOutcome {
                comparison,
                agent: agent.clone(),
                record: Err(message.clone()),
            });
            self.bar.inc(1);
        }
        outcomes
    }

    fn on_unfit(self, unfit: &Unfit, is_embedded: bool) -> Result<(), Failure> {
        match &unfit.nearest {
            Some(AgentInfo { name, .. }) if unfit.reason.obstacle == Obstacle::Drain => {
                Err(Failure::cluster(format!("the agent {name} is draining"))
                    .hint(format!("`kaon undrain {name}`")))
            }
            Some(AgentInfo { name, resources, .. }) => {
                let cause = format!(
                    "no agent can give {} whole cores; the largest, {name}, has {resources}",
                    self.place.cpus
                );
                Err(Failure::usage(cause).hint("lower --cpus, or start a larger agent"))
            }
            None if is_embedded => agent_checks::check_embedded_labels(unfit),
            None if self.place.on.is_empty() => {
                self.say("the benchmark waits, because no agent is up\n  hint: start one with `kaon agent`");
                Ok(())
            }
            None => Err(agent_checks::unmet(status::USAGE)),
        }
    }

    fn say(self, text: &str) {
        self.bar.suspend(|| sink::warn(text));
    }

    fn outcome(
        self,
        result: TaskResult,
        [mut stdout, mut stderr]: [Vec<u8>; 2],
    ) -> Option<ComparisonOutcome> {
        let comparison = result.report.index as usize;
        let contenders = self.comparisons.get(comparison)?.plan.contenders.len();
        stdout.extend(&result.report.stdout);
        stderr.extend(&result.report.stderr);
        let is_complete = |it: &BenchRecord| {
            it.version == VERSION
                && it.series.len() == contenders
                && it.series.iter().all(|it| !it.wall_ns.is_empty())
        };
        let stderr = String::from_utf8_lossy(&stderr);
        let record = match (result.message(), stderr.strip_prefix("error: ")) {
            (None, _) => serde_json::from_slice(&stdout).ok().filter(is_complete).ok_or_else(|| {
                "the agent's measurements can't be read; run the same version of kaon on both".into()
            }),
            (Some(_), Some(said)) => Err(said.trim_end().into()),
            (Some(message), None) => Err(format!("{message}\n{stderr}").trim_end().into()),
        };
        Some(ComparisonOutcome { comparison, agent: result.agent.as_deref().map(String::from), record })
    }
}
