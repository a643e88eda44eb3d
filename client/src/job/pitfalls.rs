//! What is well formed in a job, and still can't be what its user means.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use kaon_schema::{Filler, Template, Word};

use super::{BadJob, Inputs, Job, Scope, Tasks};

fn outputs(template: &Template) -> impl Iterator<Item = (&'static str, &Word)> {
    let paths = [("stdout", &template.stdout_path), ("stderr", &template.stderr_path)];
    paths.into_iter().filter_map(|(stream, path)| Some((stream, path.as_ref()?)))
}

fn as_path(word: &Word) -> &Path {
    OsStr::from_bytes(&word.text).as_ref()
}

/// Whether it is known to be, whatever its placeholders give.
fn is_relative(word: &Word) -> bool {
    as_path(word).is_relative()
        && word.holes.first().is_none_or(|hole| hole.at > 0 || hole.filler == Filler::Index)
}

pub(super) fn check_outputs(template: &Template, tasks: Option<u64>) -> Result<(), BadJob> {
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
    /// What is allowed in it and is likely a mistake, each with its cure.
    pub fn warnings(&self) -> Vec<String> {
        let scope = match &self.tasks {
            Tasks::Inputs(Inputs { scope, .. }) => scope,
            Tasks::Ranges(_) => &Scope::Nothing,
        };
        if self.send.is_empty() && !matches!(scope, Scope::Row(_)) {
            return Vec::new();
        }
        let (Ok(template), mut warnings) = (self.template(scope), Vec::new()) else { return Vec::new() };
        if !self.send.is_empty() && is_relative(&template.cwd) {
            warnings.extend(outputs(&template).filter(|(_, path)| is_relative(path)).map(|(stream, _)| {
                format!(
                    "--{stream} is relative, so its files are deleted with the scratch folder of --send\n  \
                     hint: give an absolute path to keep them"
                )
            }));
        }
        let program = self.command.first().and_then(|word| word.to_str()?.split_whitespace().next());
        let is_sent =
            |name: &&str| self.send.iter().any(|it| it.file_name() == Some(name.as_ref()) && it.is_file());
        warnings.extend(program.filter(is_sent).map(|name| {
            format!(
                "{name} is looked for on the PATH, not among the files that are sent\n  hint: write ./{name}"
            )
        }));
        let has_braces =
            |word: &[u8]| word.windows(2).any(|it| it == b"{}") && !word.windows(4).any(|it| it == b"{{}}");
        if let Scope::Row(names) = scope
            && let (None, Some(first)) = (names.item, names.keys.first())
            && self.command.iter().any(|word| has_braces(word.as_bytes()))
            && template
                .argv
                .iter()
                .chain(&template.env)
                .flat_map(|it| &it.holes)
                .all(|it| it.filler != Filler::Field)
        {
            warnings.push(format!(
                "{{}} stays as it is, because these inputs have names: {}\n  \
                 hint: write one, as in {{{first}}}, or {{{{}}}} for the braces themselves",
                names.list()
            ));
        }
        warnings
    }
}
