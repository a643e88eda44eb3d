//! The commands of one comparison: the reference, and each command with each value of hyperfine's `-L` and `-P`.

use super::args::Definition;
use super::args::values::{MAX_COMMANDS, Parameter};
use super::template::Parameters;
use crate::failure::Failure;

pub struct Variant {
    pub command: String,
    pub name: Option<String>,
    /// Its values of `-L` and `-P`.
    pub parameters: Parameters,
}

impl Variant {
    /// Puts its values into a text. As in hyperfine, they become a part of it, so one may be several words.
    pub fn fill(&self, mut text: &str) -> String {
        let mut filled = String::new();
        while let Some((before, after)) = text.split_once('{') {
            let found =
                after.split_once('}').and_then(|(name, rest)| Some((&**self.parameters.get(name)?, rest)));
            let (value, rest) = found.unwrap_or(("{", after));
            filled.extend([before, value]);
            text = rest;
        }
        filled + text
    }
}

/// The commands vary fastest, and then the first list.
pub fn variants(definition: &Definition, commands: &[String]) -> Result<Vec<Variant>, Failure> {
    let flags = &definition.comparison;
    let mut lists = flags.lists.clone();
    match &flags.scan {
        Some(scan) => {
            let values = scan.values(flags.step.as_deref());
            lists.push(values.map_err(|hint| Failure::usage("can't use that --parameter-scan").hint(hint))?);
        }
        None if flags.step.is_some() => {
            return Err(Failure::usage("-D is the step of -P").hint("add -P NAME MIN MAX"));
        }
        None => {}
    }
    if let Some((name, _)) = lists.iter().find(|list| flags.parameters.iter().any(|it| it.0 == list.0)) {
        return Err(given_twice(name));
    }
    lists.reverse();
    let combinations = combinations(&lists, MAX_COMMANDS / commands.len().max(1), "commands")?;
    let count = combinations.len() * commands.len();
    if flags.names.len() > count {
        return Err(Failure::usage("there are more names than commands")
            .hint("give at most one --command-name for each"));
    }
    if !lists.is_empty() && (2..count).contains(&flags.names.len()) {
        return Err(Failure::usage(format!(
            "the parameters make {count} commands, and there are {} names",
            flags.names.len()
        ))
        .hint("give one --command-name with a placeholder, or one for each"));
    }
    let name = |at: usize| flags.names.get(at).or(flags.names.first().filter(|_| !lists.is_empty())).cloned();
    let all =
        combinations.iter().flat_map(|parameters| commands.iter().map(move |command| (command, parameters)));
    let variants = all.enumerate().map(|(at, (command, parameters))| Variant {
        command: command.clone(),
        name: name(at),
        parameters: parameters.clone(),
    });
    let reference = flags.reference.clone().map(|command| Variant {
        command,
        name: flags.reference_name.clone(),
        parameters: Parameters::new(),
    });
    Ok(reference.into_iter().chain(variants).collect())
}

/// Every combination of values, in which the last list varies fastest. `what` is what each one makes.
pub fn combinations(lists: &[Parameter], most: usize, what: &str) -> Result<Vec<Parameters>, Failure> {
    let mut combinations = vec![Parameters::new()];
    for (name, values) in lists {
        if combinations[0].contains_key(name) {
            return Err(given_twice(name));
        }
        if combinations.len() * values.len() > most {
            return Err(Failure::usage(format!("the parameters make more than {most} {what}"))
                .hint("give fewer values"));
        }
        let with = |others: &Parameters, value: &String| {
            others.clone().into_iter().chain([(name.clone(), value.clone())]).collect()
        };
        combinations =
            combinations.iter().flat_map(|it| values.iter().map(|value| with(it, value))).collect();
    }
    Ok(combinations)
}

fn given_twice(name: &str) -> Failure {
    Failure::usage(format!("the parameter {name} is given twice"))
        .hint(format!("list its values together, as in --param {name}=a,b"))
}
