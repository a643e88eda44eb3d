//! Turns the flags into a plan for each combination of parameters.

use crate::commands::bench::runner::{BenchCommand, BenchPlan, VERSION};

use super::BenchArgs;
use super::template::{Combination, Parameters};
use crate::failure::Failure;

const MAX_COMPARISONS: usize = 10_000;

pub struct Comparison {
    pub parameters: Parameters,
    /// Each command as it was typed, with the parameters filled in.
    pub command_lines: Vec<String>,
    pub plan: BenchPlan,
}

pub fn comparisons(args: &BenchArgs) -> Result<Vec<Comparison>, Failure> {
    let mut combinations = vec![Parameters::new()];
    for (name, values) in &args.method.parameters {
        if combinations[0].contains_key(name) {
            return Err(Failure::usage(format!("--param {name} is given twice"))
                .hint(format!("list its values together, as in {name}=a,b")));
        }
        if combinations.len() * values.len() > MAX_COMPARISONS {
            return Err(Failure::usage(format!(
                "the parameters make more than {MAX_COMPARISONS} comparisons"
            ))
            .hint("give fewer values"));
        }
        let with = |others: &Parameters, value: &String| {
            others.clone().into_iter().chain([(name.clone(), value.clone())]).collect()
        };
        combinations =
            combinations.iter().flat_map(|it| values.iter().map(|value| with(it, value))).collect();
    }
    let combinations = combinations.iter().enumerate();
    combinations.map(|(index, parameters)| comparison(args, &Combination { index, parameters })).collect()
}

fn comparison(args: &BenchArgs, values: &Combination<'_>) -> Result<Comparison, Failure> {
    let (method, mut contenders) = (&args.method, Vec::new());
    let shell = method.shell.clone().unwrap_or_default();
    for (at, command) in args.commands.iter().enumerate() {
        let argv =
            if method.shell.is_some() { values.script(command, &shell)? } else { values.words(command)? };
        if argv.is_empty() || command.trim().is_empty() {
            return Err(Failure::usage(format!("command {} is empty", at + 1)).hint("name a program to run"));
        }
        let prepare =
            method.prepare.get(at).or(method.prepare.first()).map(|script| values.script(script, &shell));
        let name = values.text(method.names.get(at).unwrap_or(command))?;
        contenders.push(BenchCommand { name, argv, prepare: prepare.transpose()? });
    }
    let plan = BenchPlan {
        version: VERSION,
        contenders,
        setup: method.setup.as_deref().map(|script| values.script(script, &shell)).transpose()?,
        variables: values.variables(),
        warmup: method.warmup,
        runs: method.runs,
        profile: args.exports.flamegraph.is_some(),
    };
    let command_lines = args.commands.iter().map(|command| values.text(command)).collect::<Result<_, _>>()?;
    Ok(Comparison { parameters: values.parameters.clone(), command_lines, plan })
}
