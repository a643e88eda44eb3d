//! Checks that no two tasks would write their output to the same file.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use kaon_schema::{Filler, Template, Word, limits};
use rustc_hash::FxHashMap;

use super::{BadJob, Job, Tasks};

/// Up to this many tasks, each file is looked at even if only the index varies, since it may be a link to another.
const ALWAYS_LISTED: u64 = 100_000;
/// The most indexes of one job whose files are listed.
const MOST_LISTED: u64 = 1_000_000;
const MOST_FOLDERS_KEPT: usize = 1024;
/// As in the kernel.
const MOST_LINKS: usize = 40;
/// Stands for any index in a pattern. No path has it.
const INDEX: u8 = 0;

/// The output files of tasks that belong together. Paths are compared as this host resolves them.
///
/// [`Client::run`](crate::Client::run), a submission and a graph check their own. This is for a caller who splits
/// one piece of work into several jobs.
#[derive(Default)]
pub struct OutputFiles {
    /// By two hashes of the path, which take less room than it does.
    writers: FxHashMap<[u64; 2], WritingTask>,
    hashers: [RandomState; 2],
    /// The files of jobs that are too large to list.
    patterns: Vec<(Vec<u8>, usize)>,
    /// What each job is called.
    labels: Vec<String>,
    real_folders: HashMap<PathBuf, PathBuf>,
}

#[derive(Clone, Copy)]
struct WritingTask {
    label: usize,
    index: u64,
}

/// Where one job's output goes.
struct OutputPaths {
    template: Template,
    has_scratch: bool,
    label: usize,
}

/// The files of a job whose inputs come while it runs.
pub(crate) struct StreamedOutputs(OutputFiles, OutputPaths);

impl StreamedOutputs {
    /// An error if the task would write a file of an earlier one.
    pub fn add(&mut self, index: u64, input: &[u8]) -> Result<(), BadJob> {
        self.0.add_task(&self.1, index, input)
    }
}

impl Job {
    /// Refuses it if two of its tasks would write one file. Inputs that aren't known yet are checked as they come.
    pub(crate) fn check_outputs(&mut self) -> Result<(), BadJob> {
        let mut files = OutputFiles::default();
        if self.tasks.total().is_some() {
            return files.add(self, "");
        }
        if let Some(destination) = files.destination(self, "")?
            && !files.add_patterns(&destination)
            && let Tasks::Inputs(inputs) = &mut self.tasks
        {
            inputs.outputs = Some(Box::new(StreamedOutputs(files, destination)));
        }
        Ok(())
    }
}

impl OutputFiles {
    /// Adds a job's files, or refuses it if two tasks would write one. That may read all its inputs into memory.
    /// `label` tells it from the others in a message, as `step a` does.
    pub fn add(&mut self, job: &mut Job, label: &str) -> Result<(), BadJob> {
        let Some(destination) = self.destination(job, label)? else { return Ok(()) };
        let total = job.tasks.total();
        if total.is_none_or(|total| total > ALWAYS_LISTED) && self.add_patterns(&destination) {
            return Ok(());
        }
        let indexes = job.tasks.indexes().into_iter().flatten();
        // Blocks are too large to hold, and only their indexes are in their paths.
        if destination.template.has_blocks {
            return indexes
                .take(ALWAYS_LISTED as usize)
                .try_for_each(|index| self.add_task(&destination, index, b""));
        }
        let Tasks::Inputs(inputs) = &mut job.tasks else {
            indexes
                .take(MOST_LISTED as usize)
                .try_for_each(|index| self.add_task(&destination, index, b""))?;
            return if total > Some(MOST_LISTED) { Err(BadJob::UnclearOutputs) } else { Ok(()) };
        };
        let list: Vec<_> = inputs.source.by_ref().collect::<Result<_, _>>().map_err(BadJob::Input)?;
        indexes.zip(&list).try_for_each(|(index, input)| self.add_task(&destination, index, input))?;
        list.iter().try_for_each(|input| destination.template.check_input(input))?;
        inputs.total = Some(list.len() as u64);
        inputs.source = Box::new(list.into_iter().map(Ok));
        inputs.is_finite = true;
        Ok(())
    }

    /// Adds the files of tasks that an earlier run of this job has finished, given their indexes and inputs.
    pub fn add_finished<'a>(
        &mut self,
        job: &Job,
        tasks: impl IntoIterator<Item = (u64, &'a [u8])>,
    ) -> Result<(), BadJob> {
        let Some(destination) = self.destination(job, "an earlier run")? else { return Ok(()) };
        for (index, input) in tasks {
            // It is too late to refuse finished tasks that wrote one file.
            let _ = self.add_task(&destination, index, input);
        }
        Ok(())
    }

    fn destination(&mut self, job: &Job, label: &str) -> Result<Option<OutputPaths>, BadJob> {
        if job.stdout.is_none() && job.stderr.is_none() {
            return Ok(None);
        }
        let template = std::sync::Arc::unwrap_or_clone(job.to_submit()?.template);
        self.labels.push(label.into());
        Ok(Some(OutputPaths {
            template,
            has_scratch: !job.send.is_empty() || !job.returns.is_empty(),
            label: self.labels.len() - 1,
        }))
    }

    fn add_task(&mut self, destination: &OutputPaths, index: u64, input: &[u8]) -> Result<(), BadJob> {
        if input.len() > destination.template.most_input_bytes() {
            return Ok(());
        }
        let (filling, writer) =
            (destination.template.filling(index, input, 1), WritingTask { label: destination.label, index });
        let files = self.files(destination, |word| word.expanded(&filling))?;
        let keys =
            Vec::from_iter(files.iter().map(|file| self.hashers.each_ref().map(|it| it.hash_one(file))));
        for (file, key) in files.iter().zip(&keys) {
            let listed = self.writers.get(key).map(|&other| self.name(other));
            let matching = || self.patterns.iter().find(|(pattern, _)| may_meet(pattern, file));
            if let Some(other) =
                listed.or_else(|| matching().map(|&(_, label)| self.labelled("a task", label)))
            {
                return Err(BadJob::SameOutput(other, self.name(writer), shown(file)));
            }
        }
        self.writers.extend(keys.into_iter().map(|key| (key, writer)));
        Ok(())
    }

    /// Adds a job's files without listing them, if the index alone tells them apart, and from all others.
    fn add_patterns(&mut self, destination: &OutputPaths) -> bool {
        let Template { cwd, stdout_path, stderr_path, .. } = &destination.template;
        let mut holes = stdout_path.iter().chain(stderr_path).chain([cwd]).flat_map(|word| &word.holes);
        let has_values = holes.any(|hole| !matches!(hole.filler, Filler::Index | Filler::Number));
        if has_values || !self.writers.is_empty() {
            return false;
        }
        let pattern = |word: &Word| {
            let mut text = word.text.clone();
            for hole in word.holes.iter().rev() {
                text.insert(hole.at as usize, INDEX);
            }
            text
        };
        let Ok(own) = self.files(destination, pattern) else { return false };
        let is_apart = |(at, pattern): (usize, &Vec<u8>)| {
            let mut others = self.patterns.iter().map(|(other, _)| other).chain(&own[..at]);
            pattern.contains(&INDEX) && !others.any(|other| may_meet(pattern, other))
        };
        let are_apart = own.iter().enumerate().all(is_apart);
        if are_apart {
            self.patterns.extend(own.into_iter().map(|pattern| (pattern, destination.label)));
        }
        are_apart
    }

    /// One task's files, each once. Those that many may write, such as `/dev/null`, are left out.
    fn files(
        &mut self,
        destination: &OutputPaths,
        fill: impl Fn(&Word) -> Vec<u8>,
    ) -> Result<Vec<Vec<u8>>, BadJob> {
        let Template { base_dir, cwd, container, stdout_path, stderr_path, .. } = &destination.template;
        let as_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let base = as_path(if destination.has_scratch { b"" } else { base_dir });
        let cwd = if container.is_some() { Vec::new() } else { fill(cwd) };
        let dir = if cwd.is_empty() { base } else { base.join(as_path(&cwd)) };
        let mut paths =
            Vec::from_iter(stdout_path.iter().chain(stderr_path).map(|it| dir.join(as_path(&fill(it)))));
        // An agent opens a file once for both streams only if they spell it alike.
        paths.dedup_by(|one, other| one.as_os_str() == other.as_os_str());
        let real = paths.iter().filter_map(|path| self.real_file(path, destination.label));
        let files = Vec::from_iter(real.map(|path| path.into_os_string().into_vec()));
        match &files[..] {
            [stdout, stderr] if stdout == stderr => Err(BadJob::OutputSpeltTwice(shown(stdout))),
            _ => Ok(files),
        }
    }

    /// A relative path is in the job's scratch folder. There is none where no regular file would be written.
    fn real_file(&mut self, path: &Path, label: usize) -> Option<PathBuf> {
        if path.as_os_str().len() >= limits::PATH_BYTES {
            return None;
        }
        if path.is_relative() {
            return Some(self.real_folder(&Path::new(&format!("(scratch folder {label})")).join(path)));
        }
        let mut path = path.to_owned();
        for _ in 0..MOST_LINKS {
            if path.starts_with("/proc") || path.starts_with("/dev") && !path.starts_with("/dev/shm") {
                return None;
            }
            let folder = self.real_folder(path.parent()?);
            let file = folder.join(path.file_name()?);
            match file.symlink_metadata() {
                Ok(found) if found.is_symlink() => path = folder.join(file.read_link().ok()?),
                Ok(found) if !found.is_file() => return None,
                _ => return Some(file),
            }
        }
        None
    }

    /// Unlike `canonicalize`, it takes folders that have yet to be made.
    fn real_folder(&mut self, path: &Path) -> PathBuf {
        if let Some(real) = self.real_folders.get(path) {
            return real.clone();
        }
        let mut real = PathBuf::new();
        for part in path.components() {
            match part {
                Component::ParentDir => _ = real.pop(),
                part => real.push(part),
            }
            if real.is_absolute() && real.is_symlink() {
                real = real.canonicalize().unwrap_or(real);
            }
        }
        if self.real_folders.len() == MOST_FOLDERS_KEPT {
            self.real_folders.clear();
        }
        self.real_folders.insert(path.into(), real.clone());
        real
    }

    fn name(&self, WritingTask { label, index }: WritingTask) -> String {
        self.labelled(&format!("task {index}"), label)
    }

    fn labelled(&self, task: &str, label: usize) -> String {
        match &*self.labels[label] {
            "" => task.into(),
            label => format!("{task} of {label}"),
        }
    }
}

fn shown(file: &[u8]) -> String {
    format!("{:.300}", String::from_utf8_lossy(file).escape_debug().to_string())
}

/// Whether some path fits both patterns, if each [`INDEX`] in them may be any digits.
fn may_meet(one: &[u8], other: &[u8]) -> bool {
    let (mut places, mut seen) = (vec![(0, 0)], HashSet::new());
    while let Some((at, other_at)) = places.pop() {
        let (Some(&byte), Some(&other_byte)) = (one.get(at), other.get(other_at)) else {
            if (at, other_at) == (one.len(), other.len()) {
                return true;
            }
            continue;
        };
        let is_digit = |byte: u8| byte == INDEX || byte.is_ascii_digit();
        if byte == other_byte || [byte, other_byte].contains(&INDEX) && is_digit(byte) && is_digit(other_byte)
        {
            places.push((at + 1, other_at + 1));
            let longer = [(byte == INDEX, (at, other_at + 1)), (other_byte == INDEX, (at + 1, other_at))];
            places.extend(longer.into_iter().filter(|&(may, next)| may && seen.insert(next)).map(|it| it.1));
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Inputs, TaskSpec};

    fn check(dir: &Path, tasks: Tasks, [cwd, stdout, stderr]: [&str; 3]) -> Result<(), String> {
        let [stdout, stderr] = [stdout, stderr].map(|path| (!path.is_empty()).then(|| path.into()));
        let spec = TaskSpec { cwd: Some(dir.join(cwd)), stdout, stderr, ..TaskSpec::new(["true"]) };
        let mut job = Job::from_spec(spec, tasks);
        job.check_outputs().map_err(|error| error.to_string())
    }

    fn lines(text: &str) -> Tasks {
        Tasks::Inputs(Inputs::list(text.split(' ').map(Vec::from).collect()).unwrap())
    }

    #[test]
    fn one_file_is_recognized_however_it_is_reached() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("real/sub")).unwrap();
        for (link, target) in [("link", "real/sub"), ("alias", "x"), ("null", "/dev/null")] {
            std::os::unix::fs::symlink(target, dir.path().join(link)).unwrap();
        }
        for (inputs, paths, is_allowed) in [
            ("x y", ["", "{}", "{}"], true),
            ("x x", ["", "{}", ""], false),
            ("x x", ["", "{}.{index}", ""], true),
            ("a/x b/x", ["", "{/}", ""], false),
            ("x ./x", ["", "{}", ""], false),
            ("x new/../x", ["", "", "{}"], false),
            ("real/x link/../x", ["", "{}", ""], false),
            ("x link/../x", ["", "{}", ""], true),
            ("x alias", ["", "{}", ""], false),
            ("null null /dev/stdout /dev/stdout", ["", "{}", ""], true),
            ("x x.err", ["", "{}", "{}.err"], false),
            ("x", ["", "{}", "./{}"], false),
            ("a b", ["{}", "out", ""], true),
            ("a b", ["{}", "../out", ""], false),
            ("a a/", ["{}", "out", ""], false),
        ] {
            let outcome = check(dir.path(), lines(inputs), paths);
            assert_eq!(outcome.is_ok(), is_allowed, "{inputs} {paths:?}: {outcome:?}");
        }
    }

    #[test]
    fn a_vast_job_is_judged_by_its_patterns() {
        let vast = |paths| check(Path::new("/nonexistent"), Tasks::count(limits::TASKS), paths);
        assert_eq!(vast(["", "o/{index}.1", "o/{index}.2"]), Ok(()));
        assert_eq!(vast(["{index}", "log", "log"]), Ok(()));
        assert!(vast(["", "o/{index}", "o/1{index}"]).unwrap_err().starts_with("task 0 and task 10 "));
        assert!(vast(["", "o/{index}/../x", ""]).unwrap_err().starts_with("task 0 and task 1 "));
    }

    proptest! {
        #[test]
        fn patterns_that_give_one_path_may_meet(patterns in ["[a1#]{0,4}", "[a1#]{0,4}"]) {
            let paths = patterns.each_ref().map(|it| HashSet::<_>::from_iter((0..120).map(|n| it.replace('#', &n.to_string()))));
            let [one, other] = patterns.each_ref().map(|it| it.replace('#', "\0"));
            prop_assert!(paths[0].is_disjoint(&paths[1]) || may_meet(one.as_bytes(), other.as_bytes()));
        }
    }
}
