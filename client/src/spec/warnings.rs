//! Finds what is well formed in a job, and still can't be what its user means.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use kaon_schema::{Template, Word};

use super::process::command::{self, INPUT_VARIABLE};
use super::process::environment;
use super::{BadJob, InputKind, Job, placeholders, shell};

fn outputs(template: &Template) -> impl Iterator<Item = (&'static str, &Word)> {
    let paths = [("stdout", &template.stdout_path), ("stderr", &template.stderr_path)];
    paths.into_iter().filter_map(|(stream, path)| Some((stream, path.as_ref()?)))
}

fn as_path(word: &Word) -> &Path {
    OsStr::from_bytes(&word.text).as_ref()
}

/// Whether the path is known to be relative, whatever its placeholders give.
fn is_relative(word: &Word) -> bool {
    as_path(word).is_relative()
        && word.holes.first().is_none_or(|hole| hole.at > 0 || !hole.filler.is_value())
}

pub(super) fn check_output_paths(template: &Template, tasks: Option<u64>) -> Result<(), BadJob> {
    for (stream, word) in outputs(template) {
        let path = as_path(word);
        if word.text.ends_with(b"/") && word.holes.iter().all(|hole| (hole.at as usize) < word.text.len()) {
            return Err(BadJob::OutputFolder(stream, path.display().to_string()));
        }
        let is_shared = word.holes.is_empty() && (path.is_absolute() || template.cwd.holes.is_empty());
        let is_stream = || {
            path.starts_with("/dev") && !path.starts_with("/dev/shm")
                || as_path(&template.cwd).join(path).metadata().is_ok_and(|it| !it.is_file() && !it.is_dir())
        };
        if is_shared && tasks.is_none_or(|tasks| tasks > 1) && !is_stream() {
            return Err(BadJob::SharedOutput(stream, path.display().to_string()));
        }
    }
    Ok(())
}

impl Job {
    /// Warnings about what is allowed but is likely a mistake, each with a hint.
    pub fn warnings(&self) -> Vec<String> {
        let input_kind = self.tasks.input_kind();
        let has_scratch = !self.send.is_empty() || !self.returns.is_empty();
        let mut warnings = Vec::from_iter(self.lacks_shell(input_kind));
        if !has_scratch && matches!(input_kind, InputKind::Nothing) {
            return warnings;
        }
        let Ok(template) = self.template(input_kind) else { return warnings };
        warnings.extend(self.unfilled_placeholder(input_kind));
        if has_scratch && self.returns.is_empty() && is_relative(&template.cwd) {
            warnings.extend(outputs(&template).filter(|(_, path)| is_relative(path)).map(|(stream, _)| {
                format!(
                    "--{stream} is relative, so its files are deleted with the scratch folder of --send\n  \
                     hint: give an absolute path to keep them, or name them with --return"
                )
            }));
        }
        let program = self.command.first().and_then(|word| word.to_str()?.split_whitespace().next());
        let is_sent =
            |name: &&str| self.send.iter().any(|it| it.file_name() == Some(name.as_ref()) && it.is_file());
        if let Some(name) = program.filter(is_sent) {
            warnings.push(format!(
                "{name} is looked for on the PATH, not among the files that are sent\n  hint: write ./{name}"
            ));
        }
        if !matches!(input_kind, InputKind::Nothing | InputKind::Block)
            && !template.has_task_files
            && self.tasks.total() != Some(0)
            && !self.names_input(&template, input_kind)
        {
            warnings.push(self.unused_input(input_kind));
        }
        warnings
    }

    /// GNU parallel runs every command in a shell, and so its users expect one.
    fn lacks_shell(&self, input_kind: &InputKind) -> Option<String> {
        let program = self.command.first()?.to_str()?.split_whitespace().next()?;
        let is_on_path = || {
            std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
                .any(|dir| dir.join(program).is_file())
        };
        if self.shell_program.is_none() && environment::is_exported_function(program) && !is_on_path() {
            return Some(format!(
                "{program} is a function of bash, which the tasks don't run in\n  hint: add --shell-program bash"
            ));
        }
        if self.shell || !matches!(input_kind, InputKind::Arguments(_)) || matches!(program, "ssh" | "watch")
        {
            return None;
        }
        // A first argument, a last one and a flag's value are often such text, as in `grep '>' {}` or `tr , '|'`.
        let words = command::as_typed(self);
        let is_operator = |&at: &usize| match words[at] {
            _ if words[at - 1].starts_with(b"-") => false,
            b"|" | b"||" | b"&&" | b">" | b">>" | b"<" => at + 1 < words.len(),
            word => word.starts_with(b">{"),
        };
        let operator = String::from_utf8_lossy(words[(2..words.len()).find(is_operator)?]);
        Some(format!(
            "{operator} is passed to {program} as an argument\n  hint: for a pipe or a redirection, add --shell"
        ))
    }

    /// An argument that GNU parallel would replace, where kaon appends the line because the command has no placeholder.
    fn unfilled_placeholder(&self, input_kind: &InputKind) -> Option<String> {
        let has_holes =
            |word: &&[u8]| placeholders::parse(word, input_kind).is_ok_and(|it| !it.holes.is_empty());
        let words = command::as_typed(self);
        if !matches!(input_kind, InputKind::Line | InputKind::Batch) || words.iter().any(has_holes) {
            return None;
        }
        let mut arguments = words
            .iter()
            .filter_map(|word| str::from_utf8(word).ok())
            .flat_map(|word| word.split(|char| self.shell && char == ' '));
        let word = arguments.find(|word| {
            let is_parallels = |[name, inside]: &[String; 2]| {
                inside.len() + 2 == word.len()
                    && (placeholders::is_list_number(name) || placeholders::is_only_parallels(inside))
            };
            placeholders::mentions(word.as_bytes()).iter().any(is_parallels)
        })?;
        Some(format!(
            "{word} stays as it is here\n  hint: write {{}} for the line; in a script of --shell, a batch's lines are $1, $2 and so on"
        ))
    }

    fn names_input(&self, Template { argv, env, cwd, .. }: &Template, input_kind: &InputKind) -> bool {
        // The lines are always among such a script's arguments, and its `{}` has become `"$@"`.
        if self.shell && matches!(input_kind, InputKind::Batch) {
            let has = |mark: &str| argv.iter().any(|it| shell::contains(&it.text, mark));
            return ["$@", "$*", "${@", "${*", "${!", "argv", "getopts", "for "].into_iter().any(has)
                || (1..=9).any(|number| has(&format!("${number}")) || has(&format!("${{{number}")));
        }
        if env.iter().chain([cwd]).any(Word::has_value)
            || argv.iter().any(|it| shell::contains(&it.text, INPUT_VARIABLE))
        {
            return true;
        }
        // A line that is appended after a shell's script is one of that script's parameters, from `$0` on.
        let has_appended_line = !self.shell && argv.len() > self.command.len();
        let scripts = if self.shell { Vec::new() } else { shell::scripts_in(&command::as_typed(self)) };
        let Some(at) = scripts.last().filter(|_| has_appended_line).map(|script| script.at) else {
            let is_script = |at| scripts.iter().any(|script| script.at == at);
            return argv.iter().enumerate().any(|(at, word)| {
                if is_script(at) { shell::has_value_outside_comments(word) } else { word.has_value() }
            });
        };
        let number = self.command.len() - at - 1;
        let has = |mark: &str| shell::contains(&argv[at].text, mark);
        has(&format!("${number}"))
            || has(&format!("${{{number}"))
            || has("argv")
            || number > 0 && ["$@", "$*", "${@", "${*", "shift", "for "].into_iter().any(has)
    }

    fn unused_input(&self, input_kind: &InputKind) -> String {
        let has_braces = self.command.iter().any(|word| shell::contains(word.as_bytes(), "{}"));
        let example = match input_kind {
            InputKind::Row(names) if names.item.is_none() => {
                let first = names.keys.first().map_or("NAME", |key| key);
                if has_braces {
                    return format!(
                        "{{}} stays as it is, because these inputs have names: {}\n  hint: write one, as in {{{first}}}",
                        names.list()
                    );
                }
                first
            }
            InputKind::Batch => {
                return "the command names none of its inputs\n  hint: write {} where the lines go".into();
            }
            _ => "",
        };
        format!(
            "the command names none of its inputs\n  \
             hint: write {{{example}}} where a value goes, unless the program reads ${INPUT_VARIABLE}"
        )
    }
}
