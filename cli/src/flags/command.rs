//! Finds the task's command in a command line of `kaon run` or `kaon submit` that has no `--`.

use std::collections::HashMap;
use std::ffi::OsString;

use crate::failure::Failure;

/// Takes the words from the first that is neither a flag nor a flag's value. `help` gives the subcommand's help page.
///
/// It takes none after an unknown flag, which the parser then reports. It is an error if a later word could be a flag of
/// kaon's too.
pub fn take(
    words: &mut Vec<OsString>,
    help: impl FnOnce() -> String,
) -> Result<Option<Vec<OsString>>, Failure> {
    if words[1..].iter().all(|word| word.as_encoded_bytes().starts_with(b"-")) {
        return Ok(None);
    }
    let help = help();
    let (takes_value, mut at) = (flags_in(&help), 1);
    while let Some(word) = words.get(at).and_then(|word| word.to_str()).filter(|word| word.starts_with('-')) {
        let name = if word.starts_with("--") { word.split('=').next() } else { word.get(..2) };
        let Some((name, &has_value)) = name.and_then(|name| takes_value.get_key_value(name)) else {
            return Ok(None);
        };
        // In `-0n 5`, the last letter is the flag with the value.
        let last = format!("-{}", word.chars().next_back().unwrap_or_default());
        let is_group = !has_value && !word.starts_with("--") && takes_value.get(&*last) == Some(&true);
        at += 1 + usize::from((has_value && *name == word) || is_group);
    }
    let Some(program) = words.get(at).filter(|word| !word.as_encoded_bytes().ends_with(b".toml")) else {
        return Ok(None);
    };
    let is_ours = |word: &&str| {
        word.starts_with("--") && word.split('=').next().is_some_and(|it| takes_value.contains_key(it))
    };
    if let Some(flag) = words[at..].iter().filter_map(|word| word.to_str()).find(is_ours) {
        let failure =
            Failure::usage(format!("`{flag}` could be a flag of kaon, or of {}", program.display()));
        return Err(failure.hint(format!(
            "put kaon's flags first, and the command after --, as in: kaon {} -- echo hello",
            words[0].display()
        )));
    }
    Ok(Some(words.split_off(at)))
}

/// The flags of a help page, each with whether it takes a value. They start lines such as `-j, --jobs=N  The most`.
fn flags_in(help: &str) -> HashMap<&str, bool> {
    let mut flags = HashMap::new();
    // The lines that go on with a flag's text are indented further.
    for line in
        help.lines().filter(|line| line.find('-').is_some_and(|at| at <= 8 && line[..at].trim().is_empty()))
    {
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        let (short, long) = first
            .strip_suffix(',')
            .map_or((None, first), |short| (Some(short), words.next().unwrap_or_default()));
        let names = short.into_iter().chain(long.split('=').next());
        flags.extend(names.map(|name| (name, long.contains('='))));
    }
    flags
}
