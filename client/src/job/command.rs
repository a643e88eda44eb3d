//! Turns a job's command into words with holes.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use kaon_schema::{Filler, Hole, InvalidJob, Word};

use super::names::is_in_name;
use super::placeholders::{self, Scope};
use super::{BadJob, Job, shell};

pub(super) const INPUT_VARIABLE: &str = "KAON_INPUT";

/// Also the variables that a script refers to. `env` has the job's own.
pub(super) fn argv(job: &Job, scope: &Scope, env: &[Word]) -> Result<(Vec<Word>, Vec<Word>), BadJob> {
    if job.command.is_empty() {
        let is_the_images = job.image.is_some() && !job.shell;
        return if is_the_images { Ok(Default::default()) } else { Err(InvalidJob::NoCommand.into()) };
    }
    if job.shell {
        let (script, values) = shell::bind_input(&script(&job.command, scope, env)?)?;
        return Ok((vec![Word::literal("/bin/sh"), Word::literal("-c"), script], values));
    }
    let words = job.command.iter().map(|word| placeholders::parse(word.as_bytes(), scope));
    let mut argv = words.collect::<Result<Vec<_>, _>>()?;
    if argv.iter().any(has_value) {
        for (at, dialect) in shell::scripts_in(&as_typed(job)) {
            argv[at].guarded = shell::guard(&argv[at], dialect)?;
        }
    } else if scope.has_lines() && argv.iter().all(|word| word.holes.is_empty()) {
        argv.push(placeholders::parse(b"{}", scope)?);
    }
    Ok((argv, Vec::new()))
}

pub(super) fn as_typed(job: &Job) -> Vec<&[u8]> {
    job.command.iter().map(|word| word.as_bytes()).collect()
}

/// Whether a part of the input goes into it.
pub(super) fn has_value(word: &Word) -> bool {
    word.holes.iter().any(|hole| hole.filler != Filler::Index)
}

/// One simple command that names no input gets the line as its last argument.
fn script(command: &[OsString], scope: &Scope, env: &[Word]) -> Result<Word, BadJob> {
    let is_split = |word: &&OsString| word.is_empty() || word.as_bytes().iter().any(u8::is_ascii_whitespace);
    if let Some(word) = command[1..].iter().find(is_split) {
        return Err(BadJob::ScriptInPieces(word.clone()));
    }
    let mut script = placeholders::parse(command.join(" ".as_ref()).as_bytes(), scope)?;
    if scope.has_lines()
        && script.holes.is_empty()
        && !names_input_variable(&script.text, env)
        && let Some(end) = shell::simple_command_end(&script.text)
    {
        script.text.insert(end, b' ');
        let line = placeholders::parse(b"{}", scope)?.holes;
        script.holes.extend(line.into_iter().map(|hole| Hole { at: end as u32 + 1, ..hole }));
    }
    Ok(script)
}

fn names_input_variable(script: &[u8], env: &[Word]) -> bool {
    let holds_input = |name: &[u8]| {
        let is_named =
            |entry: &Word| entry.text.strip_prefix(name).is_some_and(|rest| rest.starts_with(b"="));
        name == INPUT_VARIABLE.as_bytes() || env.iter().any(|entry| is_named(entry) && has_value(entry))
    };
    script.split(|&byte| !is_in_name(byte.into())).any(holds_input)
}
