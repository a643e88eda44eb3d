//! Measures one command in the worktrees of several commits: all of them, or those that a bisection asks for.

use std::io;
use std::path::Path;
use std::time::Instant;

use kaon_stats::Bisection;

use super::command::ReadyCommand;
use super::spawn::TimedSpawner;
use super::worktrees::Worktrees;
use super::{
    BenchCommand, BenchPlan, BisectRecord, ComparisonRecord, OutputTarget, RunnerError, Series, SourcePlan,
    comparison,
};
use crate::commands::bench::git::short;

/// A commit that doesn't build, or in which a command fails, is left out.
pub fn compare(
    source: &SourcePlan,
    plans: &[BenchPlan],
    spawner: &mut TimedSpawner,
) -> Result<Vec<ComparisonRecord>, RunnerError> {
    let mut trees = Worktrees::open(source, plans.iter().any(shows_output), spawner)?;
    let built = Vec::from_iter((0..trees.commits.len()).map(|at| trees.build(at, spawner)));
    let mut records = Vec::new();
    for plan in plans {
        let command = plan.contenders.first().ok_or(RunnerError::Plan)?;
        let (mut plan, mut commits, mut skipped) =
            (BenchPlan { contenders: Vec::new(), ..plan.clone() }, Vec::new(), Vec::new());
        for (commit, built) in trees.commits.iter().zip(&built) {
            match built {
                Ok(directory) => {
                    plan.contenders.push(in_worktree(command, commit, directory));
                    commits.push(commit.clone());
                }
                Err(why) => skipped.push((commit.clone(), why.clone())),
            }
        }
        let record = loop {
            if commits.is_empty() {
                break Err("no revision is left to measure".into());
            }
            match comparison::measure(&plan, spawner) {
                Err(error @ RunnerError::Command { contender: Some(at), .. }) => {
                    plan.contenders.remove(at);
                    skipped.push((commits.remove(at), error.to_string()));
                }
                ended => break ended.map_err(|error| error.to_string()),
            }
        };
        records.push(ComparisonRecord { record, commits, skipped });
    }
    Ok(records)
}

pub fn bisect(
    source: &SourcePlan,
    plan: &BenchPlan,
    least_change: f64,
    spawner: &mut TimedSpawner,
) -> Result<BisectRecord, RunnerError> {
    let command = plan.contenders.first().ok_or(RunnerError::Plan)?;
    let mut trees = Worktrees::open(source, shows_output(plan), spawner)?;
    let last = trees.commits.len().checked_sub(1).ok_or(RunnerError::Plan)?;
    let (mut bisection, mut skipped) = (Bisection::new(last, least_change, plan.limits()), Vec::new());
    'search: while let wanted @ [_, ..] = &bisection.wanted()[..] {
        let mut skip = |bisection: &mut Bisection, at: usize, why: String, commit: &str| {
            if !bisection.skip(at) {
                return Err(RunnerError::Io(
                    "bisect",
                    io::Error::other(format!("{} is needed, and {why}", short(commit))),
                ));
            }
            skipped.push((at, why));
            Ok(())
        };
        let mut contenders = Vec::new();
        for &at in wanted {
            match trees.build(at, spawner) {
                Ok(directory) => contenders.push(in_worktree(command, &trees.commits[at], &directory)),
                Err(why) => {
                    skip(&mut bisection, at, why, &trees.commits[at])?;
                    continue 'search;
                }
            }
        }
        let commands = Vec::from_iter(contenders.iter().zip(wanted).map(|(command, &number)| ReadyCommand {
            plan,
            command,
            number,
        }));
        match comparison::with_setups(&commands, spawner, |spawner| {
            answer(&mut bisection, &commands, spawner)
        }) {
            Err(error @ RunnerError::Command { contender: Some(at), .. }) => {
                skip(&mut bisection, at, error.to_string(), &trees.commits[at])?;
            }
            ended => ended?,
        }
    }
    let found = bisection.outcome();
    Ok(BisectRecord {
        overall: found.overall.map_or((1.0, None), |it| (it.value, it.interval)),
        is_slower: found.is_slower,
        steps: found
            .steps
            .iter()
            .map(|it| (it.before, it.after, it.ratio.value, it.ratio.interval))
            .collect(),
        skipped,
        builds: trees.builds(),
        rounds: found.rounds,
    })
}

/// Runs rounds for as long as the bisection wants these commits.
fn answer(
    bisection: &mut Bisection,
    commands: &[ReadyCommand<'_>],
    spawner: &mut TimedSpawner,
) -> Result<(), RunnerError> {
    let (wanted, mut series) = (bisection.wanted(), vec![Series::default(); commands.len()]);
    while bisection.wanted() == wanted {
        let started = Instant::now();
        comparison::round(commands, &mut series, spawner)?;
        let values =
            series.iter().map(|series| latest(series, commands[0].plan)).collect::<Result<Vec<_>, _>>()?;
        bisection.on_round(&values, started.elapsed());
    }
    Ok(())
}

fn latest(series: &Series, plan: &BenchPlan) -> Result<f64, RunnerError> {
    let latest = match &series.benchmarks[..] {
        [] => series.value(plan.metric, series.wall_ns.len().saturating_sub(1)),
        [benchmark] => benchmark.rounds.last().copied(),
        several => {
            let why = format!("the suite has {} benchmarks; choose one with its own filter", several.len());
            return Err(RunnerError::Io("bisect", io::Error::other(why)));
        }
    };
    latest.ok_or(RunnerError::Plan)
}

fn shows_output(plan: &BenchPlan) -> bool {
    plan.contenders.iter().any(|command| command.output == OutputTarget::Inherit)
}

fn in_worktree(command: &BenchCommand, commit: &str, directory: &Path) -> BenchCommand {
    let mut command = command.clone();
    command.directory = Some(command.directory.map_or(directory.into(), |own| directory.join(own)));
    command.variables.insert(0, ("KAON_COMMIT".into(), commit.into()));
    command
}
