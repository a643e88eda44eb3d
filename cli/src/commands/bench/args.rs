//! The flags of `kaon bench`.

use std::path::PathBuf;

use bpaf::Bpaf;
use kaon_client::Constraint;
use kaon_stats::FEWEST_RUNS;

use super::export::{Exports, exports};
use super::shell::Shell;
use super::template;
use crate::failure::Failure;
use crate::flags::values;

const MOST_RUNS: u32 = 100_000;

pub const EXAMPLES: &str = "Examples:
 kaon bench 'gzip -c big.txt' 'zstd -c big.txt'
 kaon bench --param level=1,6,9 'gzip -{level} -c big.txt' --export-svg gzip.svg
 kaon bench --fail-above 5% ./old ./new";

#[derive(Bpaf)]
pub struct Args {
    #[bpaf(external)]
    pub method: Method,
    #[bpaf(external)]
    pub place: Place,
    #[bpaf(external)]
    pub gate: Gate,
    #[bpaf(external)]
    pub exports: Exports,
    /// Each is one argument, split by shell rules. The others are compared with the first
    #[bpaf(positional("COMMAND"))]
    pub commands: Vec<String>,
}

/// What runs:
#[derive(Bpaf)]
pub struct Method {
    /// Runs of each command that are not timed [default: 1]
    #[bpaf(short, long, argument::<String>("N"), parse(values::count), fallback(1))]
    pub warmup: u32,
    /// Timed runs of each command [default: until ratios are known to 1%, or for 5 s each; at least 10]
    #[bpaf(short, long, argument::<String>("N"), parse(runs), optional)]
    pub runs: Option<u32>,
    /// A comparison for each value, which stands for {NAME}; repeatable
    #[bpaf(long("param"), argument::<String>("NAME=a,b"), parse(parameter), many)]
    pub parameters: Vec<(String, Vec<String>)>,
    /// A script that runs once before each comparison
    #[bpaf(long, argument("SCRIPT"))]
    pub setup: Option<String>,
    /// A script that runs before every run; give one, or one for each command
    #[bpaf(long, argument("SCRIPT"))]
    pub prepare: Vec<String>,
    /// Each command is a script for this shell, whose start is part of its time; --shell alone means sh [default: none]
    #[bpaf(short('S'), long, argument::<String>("SHELL"), parse(Shell::parse), fallback(None))]
    pub shell: Option<Shell>,
    /// What to call each command, in their order; repeatable
    #[bpaf(short('n'), long("command-name"), argument("NAME"))]
    pub names: Vec<String>,
}

/// Where:
#[derive(Bpaf)]
pub struct Place {
    /// The whole cores that each comparison has to itself [default: 1]
    #[bpaf(long, argument::<String>("N"), parse(values::parallelism), fallback(1))]
    pub cpus: u32,
    /// Only on agents that match, as in rack=a, rack!=a or name=NODE; repeatable
    #[bpaf(long, argument("LABEL=VALUE"))]
    pub on: Vec<Constraint>,
    /// Run every comparison on every agent
    #[bpaf(long)]
    pub each_agent: bool,
    /// The cluster's access file [default: $KAON_ACCESS, else the one in the default state directory]
    #[bpaf(long, argument("FILE"))]
    pub access: Option<PathBuf>,
    /// Use an embedded cluster, whatever is configured
    #[bpaf(long)]
    pub local: bool,
}

/// Regressions:
#[derive(Bpaf)]
pub struct Gate {
    /// Exit with 3 if a ratio's whole 95% interval is more than this much slower, such as 5%
    #[bpaf(long, argument::<String>("PERCENT"), parse(percentage), optional)]
    pub fail_above: Option<f64>,
    /// Compare with the JSON of an earlier run, and not with the first command
    #[bpaf(long, argument("FILE"))]
    pub baseline: Option<PathBuf>,
}

impl Args {
    /// Refuses flags that don't go together.
    pub fn check(&self) -> Result<(), Failure> {
        let Self { method, gate, commands, .. } = self;
        let refuse = |cause: String, cure: &str| Err(Failure::usage(cause).hint(cure));
        let count = commands.len();
        if count == 0 {
            return refuse(
                "no command is given".into(),
                "quote each, as in: kaon bench 'sleep 0.01' 'sleep 0.02'",
            );
        }
        if method.names.len() > count {
            return refuse(
                "there are more names than commands".into(),
                "give at most one --command-name for each",
            );
        }
        if ![0, 1, count].contains(&method.prepare.len()) {
            let cause = format!("--prepare is given {} times", method.prepare.len());
            return refuse(cause, "give it once, or once for each command");
        }
        if gate.fail_above.is_some() && gate.baseline.is_none() && count == 1 {
            let cure = "give a second command, or --baseline FILE";
            return refuse("--fail-above has nothing to compare the command with".into(), cure);
        }
        if gate.fail_above.is_some() && method.runs.is_some_and(|runs| (runs as usize) < FEWEST_RUNS) {
            let cause = format!("--fail-above needs a 95% interval, which takes {FEWEST_RUNS} runs");
            return refuse(cause, "raise --runs, or leave it out");
        }
        let names = Vec::from_iter(method.names.iter().chain(&commands[method.names.len()..]));
        if gate.baseline.is_some() && (1..count).any(|at| names[..at].contains(&names[at])) {
            return refuse(
                "two commands have one name, which is how a baseline is matched".into(),
                "give each its own --command-name",
            );
        }
        self.exports.check(gate.baseline.as_deref())
    }
}

fn runs(text: String) -> Result<u32, String> {
    let valid = values::count(text).ok().filter(|runs| (1..=MOST_RUNS).contains(runs));
    valid.ok_or_else(|| format!("give a number from 1 to {MOST_RUNS}"))
}

fn parameter(text: String) -> Result<(String, Vec<String>), &'static str> {
    let (name, values) = text.split_once('=').ok_or("write a name and its values, as in size=1,10,100")?;
    if name.is_empty() || name == "index" || !name.chars().all(template::is_in_name) {
        return Err("use letters, digits and underscores for the name, which can't be `index`");
    }
    if values.is_empty() {
        return Err("give at least one value, as in size=1,10,100");
    }
    Ok((name.into(), values.split(',').map(String::from).collect()))
}

/// The sign is required, since 0.05 could mean either.
fn percentage(text: String) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let valid = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    valid.map(|percent| percent / 100.0).ok_or("give a percentage with its sign, such as 5% or 2.5%")
}
