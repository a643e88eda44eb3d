//! The runner: the task that times one comparison's commands on an agent. It reads a [`BenchPlan`], and returns a
//! [`BenchRecord`] of raw measurements. It changes signal dispositions and reaps children, so it needs a process to itself.

mod counters;
mod host;
mod output;
mod plan;
mod record;
mod spawn;

use std::ffi::OsString;
use std::io;
use std::time::Instant;

use self::counters::Counters;
pub use self::host::describe as describe_host;
pub use self::plan::{BenchCommand, BenchPlan};
pub use self::record::{BenchEnvironment, BenchRecord, Series};
use self::spawn::{Program, RunUsage, TimedSpawner};
use kaon_stats::flame::Profile;
use kaon_stats::{SeriesSummary, StoppingRule};

/// The hidden subcommand of `kaon` that is the runner. Its argument is a plan in JSON.
pub const SUBCOMMAND: &str = "internal-bench";
/// The version of plans and records. The client and the agent must have the same one.
pub const VERSION: u32 = 1;
/// About how many samples a profile should have.
const PROFILE_SAMPLES: f64 = 5000.0;

/// Why a comparison has no record.
#[derive(Debug, thiserror::Error)]
pub enum RunnerError {
    #[error("this agent's kaon can't read the client's plan; run the same version of kaon on both")]
    Plan,
    #[error("{what} {how}{}{output}", if output.is_empty() { "" } else { ", after it wrote:\n" })]
    Command { what: String, how: String, output: String },
    #[error("can't profile: {0}")]
    Profile(io::Error),
    #[error("can't make a pipe and a thread, or open /dev/null, for the commands' output: {0}")]
    Output(io::Error),
}

/// One command of the plan, ready to start.
struct ReadyCommand {
    program: Program,
    prepare: Option<Program>,
}

impl ReadyCommand {
    fn prepare(&self, spawner: &mut TimedSpawner) -> Result<(), RunnerError> {
        if let Some(prepare) = &self.prepare {
            spawner.run(prepare)?;
        }
        Ok(())
    }

    fn warm_up(&self, spawner: &mut TimedSpawner) -> Result<(), RunnerError> {
        self.prepare(spawner)?;
        spawner.run(&self.program)
    }

    fn measure(&self, spawner: &mut TimedSpawner) -> Result<RunUsage, RunnerError> {
        self.prepare(spawner)?;
        spawner.measure(&self.program)
    }
}

/// Measures what a plan in JSON asks for. The first command that fails ends it.
pub fn run(plan: &str) -> Result<BenchRecord, RunnerError> {
    let plan = serde_json::from_str::<BenchPlan>(plan)
        .ok()
        .filter(|it| it.version == VERSION)
        .ok_or(RunnerError::Plan)?;
    let profile = plan.profile.then(Profile::new).transpose().map_err(RunnerError::Profile)?;
    let mut spawner = TimedSpawner::new(&plan.variables).map_err(RunnerError::Output)?;
    let mut environment = host::describe();
    if let Some(setup) = &plan.setup {
        spawner.run(&Program::new("--setup".into(), setup)?)?;
    }
    let mut commands = Vec::new();
    for contender in &plan.contenders {
        let what = format!("`{}`", contender.name);
        let prepare = contender.prepare.as_ref().map(|it| Program::new(format!("--prepare for {what}"), it));
        commands.push(ReadyCommand {
            prepare: prepare.transpose()?,
            program: Program::new(what, &contender.argv)?,
        });
    }
    for _ in 0..plan.warmup {
        for command in &commands {
            command.warm_up(&mut spawner)?;
        }
    }

    let (started, before) = (Instant::now(), host::CpuTimes::on(&environment.cpus));
    let mut series = time(&commands, plan.runs, &mut spawner)?;
    environment.elapsed_seconds = started.elapsed().as_secs_f64();
    if let Some((before, after)) = before.zip(host::CpuTimes::on(&environment.cpus)) {
        let others = environment.elapsed_seconds - (after.explained - before.explained);
        environment.others_seconds = Some(others.max(0.0));
        environment.steal_seconds = Some(after.stolen - before.stolen);
    }
    environment.memory_floor_bytes = host::own_peak_bytes();

    // Counters and profiles slow a process down, so they get runs of their own.
    for ((command, series), contender) in commands.iter().zip(&mut series).zip(&plan.contenders) {
        if Counters::hardware().is_some() {
            command.prepare(&mut spawner)?;
            let counters = Counters::hardware();
            spawner.measure(&command.program)?;
            series.counters = counters.map(Counters::read).unwrap_or_default();
        }
        if let Some(profile) = &profile {
            let hertz =
                (PROFILE_SAMPLES * 1e9 / SeriesSummary::of(&series.wall_ns).median()).clamp(19.0, 19_997.0);
            let mut argv = profile.recorder(hertz as u32);
            argv.extend(contender.argv.iter().map(OsString::from));
            command.prepare(&mut spawner)?;
            spawner.measure(&Program::new(format!("`perf record` of `{}`", contender.name), &argv)?)?;
            series.stacks = profile.stacks().map_err(RunnerError::Profile)?;
        }
    }
    Ok(BenchRecord { version: VERSION, series, environment })
}

/// Runs the timed rounds. Each round runs every command once, in a new random order.
fn time(
    commands: &[ReadyCommand],
    runs: Option<u32>,
    spawner: &mut TimedSpawner,
) -> Result<Vec<Series>, RunnerError> {
    let (mut series, mut order) =
        (vec![Series::default(); commands.len()], Vec::from_iter(0..commands.len()));
    let (started, mut stopping, mut rounds) = (Instant::now(), StoppingRule::default(), 0);
    loop {
        fastrand::shuffle(&mut order);
        for &at in &order {
            let (usage, series) = (commands[at].measure(spawner)?, &mut series[at]);
            series.wall_ns.push(usage.wall_ns);
            series.user_ns.push(usage.user_ns);
            series.system_ns.push(usage.system_ns);
            series.max_rss_bytes.push(usage.max_rss_bytes);
            series.runs_that_left_a_process += u32::from(usage.left_a_process);
        }
        rounds += 1;
        let times: Vec<&[u64]> = series.iter().map(|series| &series.wall_ns[..]).collect();
        if runs.map_or_else(|| stopping.is_done(&times, started.elapsed()), |runs| rounds >= runs) {
            return Ok(series);
        }
    }
}
