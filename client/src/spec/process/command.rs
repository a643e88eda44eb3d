//! Turns a job's command into words with holes.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use kaon_schema::{InvalidJob, Word};

use crate::spec::placeholders::{self, InputKind, is_in_name};
use crate::spec::{BadJob, TaskSpec, shell};

pub(in crate::spec) const INPUT_VARIABLE: &str = "KAON_INPUT";

/// Returns the arguments, and the variables that carry values into a script. `env` has the spec's own variables.
pub(in crate::spec) fn argv(
    spec: &TaskSpec,
    input_kind: &InputKind,
    env: &[Word],
) -> Result<(Vec<Word>, Vec<Word>), BadJob> {
    if spec.command.is_empty() {
        let is_the_images = spec.image.is_some() && !spec.shell;
        return if is_the_images { Ok(Default::default()) } else { Err(InvalidJob::NoCommand.into()) };
    }
    let is_batch = matches!(input_kind, InputKind::Batch);
    if spec.shell {
        let script = script(&spec.command, input_kind, env)?;
        let (script, values) =
            if is_batch { shell::bind_batch(&script)? } else { shell::bind_input(&script)? };
        let program = Word::literal(
            spec.shell_program.as_ref().map_or(&b"/bin/sh"[..], |it| it.as_os_str().as_bytes()),
        );
        let mut argv = vec![program.clone(), Word::literal("-c"), script];
        if is_batch {
            argv.extend([program, placeholders::parse(b"{}", input_kind)?]);
        }
        return Ok((argv, values));
    }
    let words = spec.command.iter().map(|word| placeholders::parse_argument(word.as_bytes(), input_kind));
    let mut argv = words.collect::<Result<Vec<_>, _>>()?;
    if argv.iter().flatten().any(Word::has_value) {
        for script in shell::scripts_in(&as_typed(spec)) {
            let mut word = placeholders::parse(spec.command[script.at].as_bytes(), input_kind)?;
            if is_batch && word.has_value() {
                return Err(BadJob::Conflict(
                    "a word with {} is repeated for each line of a batch, and this one is a script\n  hint: use --shell",
                ));
            }
            word.guarded = shell::guard_after_flag(&word, script.flag_bytes, script.dialect)?;
            argv[script.at] = vec![word];
        }
    } else if input_kind.has_lines() && argv.iter().flatten().all(|word| word.holes.is_empty()) {
        argv.push(placeholders::parse_argument(b"{}", input_kind)?);
    }
    Ok((argv.concat(), Vec::new()))
}

pub(in crate::spec) fn as_typed(spec: &TaskSpec) -> Vec<&[u8]> {
    spec.command.iter().map(|word| word.as_bytes()).collect()
}

/// One simple command that names no input gets the line as its last argument.
fn script(command: &[OsString], input_kind: &InputKind, env: &[Word]) -> Result<Word, BadJob> {
    let is_split = |word: &&OsString| word.is_empty() || word.as_bytes().iter().any(u8::is_ascii_whitespace);
    if let Some(word) = command[1..].iter().find(is_split) {
        return Err(BadJob::ScriptInPieces(word.clone()));
    }
    let mut text = command.join(" ".as_ref()).into_vec();
    let script = placeholders::parse(&text, input_kind)?;
    // A script that is only a value is meant to run, as with `sh -c '{}'`.
    if script.has_value() && script.holes.len() == 1 && script.text.trim_ascii().is_empty() {
        return placeholders::parse(&[b"eval ", text.trim_ascii()].concat(), input_kind);
    }
    // As without a shell, an index among the arguments takes the line's place, and one in a file's name doesn't.
    let is_batch = matches!(input_kind, InputKind::Batch);
    let is_literal =
        |word: &&[u8]| placeholders::parse(word, input_kind).is_ok_and(|word| word.holes.is_empty());
    let names_input = || {
        names_input_variable(&text, env)
            || is_batch
                && ["$@", "$*", "${@", "${*", "$1", "${1", "$#"]
                    .iter()
                    .any(|mark| shell::contains(&text, mark))
    };
    if input_kind.has_lines()
        && !script.has_value()
        && !names_input()
        && let Some(end) =
            shell::simple_command(&text).filter(|it| it.argv.iter().all(is_literal)).map(|it| it.end)
    {
        text.splice(end..end, *b" {}");
        return placeholders::parse(&text, input_kind);
    }
    Ok(script)
}

fn names_input_variable(script: &[u8], env: &[Word]) -> bool {
    let holds_input = |name: &[u8]| {
        let is_named =
            |entry: &Word| entry.text.strip_prefix(name).is_some_and(|rest| rest.starts_with(b"="));
        name == INPUT_VARIABLE.as_bytes() || env.iter().any(|entry| is_named(entry) && entry.has_value())
    };
    script.split(|&byte| !is_in_name(byte.into())).any(holds_input)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use crate::{Inputs, Job, Tasks};

    fn job(command: &[&str], line: &str) -> Job {
        let mut job = Job::new(command);
        job.tasks = Tasks::Inputs(Inputs::list(vec![line.into()]).unwrap());
        job
    }

    fn expanded(job: Job) -> Vec<String> {
        let preview = job.into_previews().unwrap().next().unwrap().unwrap();
        preview.command.into_iter().map(|word| String::from_utf8(word).unwrap()).collect()
    }

    #[test]
    fn a_script_in_the_word_of_its_flag_keeps_a_value_as_data() {
        let words = expanded(job(&["su", "--command=echo '{}'"], "x'; echo ran; '"));
        let output =
            Command::new("sh").args(["-c", words[1].strip_prefix("--command=").unwrap()]).output().unwrap();
        assert_eq!(output.stdout, b"x'; echo ran; '\n");
    }

    #[test]
    fn a_shell_script_that_is_only_a_value_runs_it() {
        let mut job = job(&["{}"], "echo hi");
        job.shell = true;
        let output =
            Command::new("sh").args(&expanded(job)[1..]).env("KAON_INPUT", "echo hi").output().unwrap();
        assert_eq!(output.stdout, b"hi\n");
    }

    #[test]
    fn a_placeholder_in_a_comment_names_no_input() {
        assert_eq!(job(&["bash", "-c", "sha256sum # {}"], "a").warnings().len(), 1);
        assert_eq!(job(&["bash", "-c", "sha256sum {} # {}"], "a").warnings().len(), 0);
    }
}
