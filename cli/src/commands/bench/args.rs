//! The flags of `kaon bench`.

use std::path::PathBuf;

use bpaf::Bpaf;
use kaon_client::Constraint;
use kaon_stats::MIN_RUNS;

use super::report::export::{Exports, exports};
use super::shell::Shell;
use super::template;
use crate::failure::Failure;
use crate::flags::values;

const MAX_RUNS: u32 = 100_000;

pub const EXAMPLES: &str = "Examples:
 kaon bench 'gzip -c big.txt' 'zstd -c big.txt'
 kaon bench --param level=1,6,9 'gzip -{level} -c big.txt' --export-svg gzip.svg
 kaon bench --fail-above 5% ./old ./new";

#[derive(Bpaf)]
pub struct BenchArgs {
    #[bpaf(external(method_flags))]
    pub method: MethodFlags,
    #[bpaf(external(placement_flags))]
    pub place: PlacementFlags,
    #[bpaf(external(regression_flags))]
    pub regression: RegressionFlags,
    #[bpaf(external)]
    pub exports: Exports,
    /// A command, quoted as one argument and split by shell rules; each is compared with the first
    #[bpaf(positional("COMMAND"))]
    pub commands: Vec<String>,
}

/// What runs:
#[derive(Bpaf)]
pub struct MethodFlags {
    /// The number of untimed runs of each command [default: 1]
    #[bpaf(short, long, argument::<String>("N"), parse(values::count), fallback(1))]
    pub warmup: u32,
    /// The number of timed runs of each command [default: at least 10, until the ratios are known to 1% or each has run for 5 s]
    #[bpaf(short, long, argument::<String>("N"), parse(runs), optional)]
    pub runs: Option<u32>,
    /// Make a comparison for each value, which replaces {NAME}; repeatable
    #[bpaf(long("param"), argument::<String>("NAME=a,b"), parse(parameter), many)]
    pub parameters: Vec<(String, Vec<String>)>,
    /// A script that runs once before each comparison
    #[bpaf(long, argument("SCRIPT"))]
    pub setup: Option<String>,
    /// A script that runs before every run; give one, or one for each command
    #[bpaf(long, argument("SCRIPT"))]
    pub prepare: Vec<String>,
    /// Run each command as a script in this shell, whose start-up is timed too; --shell alone means sh [default: none]
    #[bpaf(short('S'), long, argument::<String>("SHELL"), parse(Shell::parse), fallback(None))]
    pub shell: Option<Shell>,
    /// A name for each command, in order; repeatable
    #[bpaf(short('n'), long("command-name"), argument("NAME"))]
    pub names: Vec<String>,
}

/// Where it runs:
#[derive(Bpaf)]
pub struct PlacementFlags {
    /// The number of whole cores that each comparison has to itself [default: 1]
    #[bpaf(long, argument::<String>("N"), parse(values::parallelism), fallback(1))]
    pub cpus: u32,
    /// Use only agents that match, such as rack=a, rack!=a or name=NODE; repeatable
    #[bpaf(long, argument("LABEL=VALUE"))]
    pub on: Vec<Constraint>,
    /// Run every comparison on every agent
    #[bpaf(long)]
    pub each_agent: bool,
    /// The cluster's access file [default: $KAON_ACCESS, else access.toml in the default state directory]
    #[bpaf(long, argument("FILE"))]
    pub access: Option<PathBuf>,
    /// Use an embedded cluster on this host, even if a cluster is configured
    #[bpaf(long)]
    pub local: bool,
}

/// Regressions:
#[derive(Bpaf)]
pub struct RegressionFlags {
    /// Exit with 3 if a command is slower by more than this, such as 5%, over its whole 95% interval
    #[bpaf(long, argument::<String>("PERCENT"), parse(percentage), optional)]
    pub fail_above: Option<f64>,
    /// Compare with the JSON of an earlier run, instead of with the first command
    #[bpaf(long, argument("FILE"))]
    pub baseline: Option<PathBuf>,
}

impl BenchArgs {
    /// Refuses flags that don't go together.
    pub fn check(&self) -> Result<(), Failure> {
        let Self { method, regression, commands, .. } = self;
        let refuse = |cause: String, hint: &str| Err(Failure::usage(cause).hint(hint));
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
        if regression.fail_above.is_some() && regression.baseline.is_none() && count == 1 {
            let hint = "give a second command, or --baseline FILE";
            return refuse("--fail-above has nothing to compare the command with".into(), hint);
        }
        if regression.fail_above.is_some() && method.runs.is_some_and(|runs| (runs as usize) < MIN_RUNS) {
            let cause = format!("--fail-above needs a 95% interval, which takes {MIN_RUNS} runs");
            return refuse(cause, "raise --runs, or leave it out");
        }
        let names = Vec::from_iter(method.names.iter().chain(&commands[method.names.len()..]));
        if regression.baseline.is_some() && (1..count).any(|at| names[..at].contains(&names[at])) {
            return refuse(
                "two commands have one name, which is how a baseline is matched".into(),
                "give each its own --command-name",
            );
        }
        self.exports.check(regression.baseline.as_deref())
    }
}

fn runs(text: String) -> Result<u32, String> {
    let valid = values::count(text).ok().filter(|runs| (1..=MAX_RUNS).contains(runs));
    valid.ok_or_else(|| format!("give a number from 1 to {MAX_RUNS}"))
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

/// The `%` is required, since 0.05 could mean 5% or 0.05%.
fn percentage(text: String) -> Result<f64, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let valid = percent.filter(|percent| percent.is_finite() && *percent >= 0.0);
    valid.map(|percent| percent / 100.0).ok_or("give a percentage with its sign, such as 5% or 2.5%")
}
