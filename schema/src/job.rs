//! What a job is: a template, a policy and the indexes of its tasks.

use std::io::Write;

use crate::message::{Class, ImageBlob};
use crate::pack::{choice, table};
use crate::{Constraint, Container, Resources, Row, Supervision, limits};

choice! {
    /// The value that goes in a [`Hole`].
    Filler {
        /// The task's index, in decimal.
        Index,
        /// The task's input.
        Input,
        /// The value of a key of the task's input, which is a JSON object.
        Field,
    }
}

choice! {
    /// What of a value goes in a [`Hole`].
    Form {
        /// All of it.
        Whole,
        /// A path without its extension.
        NoExtension,
        /// A path's last part.
        Basename,
        /// A path's directory.
        Dirname,
        /// A path's last part, without its extension.
        Stem,
    }
}

impl Form {
    /// What follows the name in a placeholder, as in GNU parallel.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Whole => "",
            Self::NoExtension => ".",
            Self::Basename => "/",
            Self::Dirname => "//",
            Self::Stem => "/.",
        }
    }

    fn of(self, path: &[u8]) -> &[u8] {
        let after_last =
            |text: &[u8], wanted: u8| text.iter().rposition(|&byte| byte == wanted).map(|at| at + 1);
        let less_slashes =
            |end: usize| path[..end].iter().rposition(|&byte| byte != b'/').map_or(0, |at| at + 1);
        let base = after_last(path, b'/').unwrap_or(0);
        let stem_end = after_last(&path[base..], b'.').map_or(path.len(), |after| base + after - 1);
        match self {
            Self::Whole => path,
            Self::NoExtension => &path[..stem_end],
            Self::Basename => &path[base..],
            Self::Stem => &path[base..stem_end],
            Self::Dirname => {
                match after_last(&path[..less_slashes(path.len())], b'/').map_or(0, less_slashes) {
                    0 if path.starts_with(b"/") => b"/",
                    0 => b".",
                    end => &path[..end],
                }
            }
        }
    }
}

table! {
    /// A place in a [`Word`] where a value of the task goes.
    Hole, HoleArgs {
        /// A byte offset in the text.
        at: u32,
        filler: Filler,
        /// Of a field.
        key: String,
        form: Form,
    }
}

impl std::fmt::Display for Hole {
    /// As a placeholder.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.filler == Filler::Index { "index" } else { &self.key };
        write!(out, "{{{name}{}}}", self.form.suffix())
    }
}

table! {
    /// Text with holes. Placeholders are found once, by the client, so no input is ever taken for one.
    Word, WordArgs {
        text: Vec<u8>,
        holes: Vec<Hole>,
    }
}

impl Word {
    /// A word that is the same for every task.
    pub fn literal(text: impl Into<Vec<u8>>) -> Self {
        Self { text: text.into(), holes: Vec::new() }
    }

    /// Adds a hole at the end.
    pub fn push_hole(&mut self, filler: Filler) {
        self.holes.push(Hole {
            at: u32::try_from(self.text.len()).unwrap_or(u32::MAX),
            filler,
            ..Hole::default()
        });
    }

    /// Appends what the word is for one task. Its template must have passed [`Template::check`].
    pub fn expand(&self, index: u64, input: &[u8], out: &mut Vec<u8>) {
        let (mut done, mut row) = (0, None);
        for hole in &self.holes {
            out.extend_from_slice(&self.text[done..hole.at as usize]);
            done = hole.at as usize;
            match hole.filler {
                Filler::Index => write!(out, "{index}").expect("a Vec takes every write"),
                Filler::Input => out.extend_from_slice(hole.form.of(input)),
                // The client has checked its rows. One that it let through gives nothing, and never a NUL.
                Filler::Field => {
                    let row = row.get_or_insert_with(|| Row::parse(input).ok());
                    let value =
                        row.as_ref().and_then(|row| row.get(&hole.key)).filter(|it| !it.contains('\0'));
                    out.extend_from_slice(hole.form.of(value.unwrap_or_default().as_bytes()));
                }
            }
        }
        out.extend_from_slice(&self.text[done..]);
    }

    fn is_well_formed(&self) -> bool {
        !self.text.contains(&0)
            && self.holes.is_sorted_by_key(|hole| hole.at)
            && self.holes.last().is_none_or(|hole| hole.at as usize <= self.text.len())
    }
}

table! {
    /// What all tasks of a job share.
    Template, TemplateArgs {
        argv: Vec<Word>,
        /// `NAME=VALUE` entries, each ended by a NUL.
        inherited_env: Vec<u8>,
        /// `NAME=VALUE` entries whose names are not in `inherited_env`.
        env: Vec<Word>,
        /// The directory that `cwd` is relative to.
        base_dir: Vec<u8>,
        cwd: Word,
        timeout_us: Option<u64>,
        /// Whether output is sent as it is written, not when the task ends.
        live: bool,
        /// Whether the command is an executor, and the tasks are calls to it.
        executor: bool,
        /// With one, `argv` may be empty, `base_dir` is unused, and the image gives what the rest leaves open.
        container: Option<Container>,
        /// How many free ports each task gets, as `PORT0` and so on.
        ports: u32,
        /// The most processes and threads in one task.
        pids: Option<u32>,
        /// Whether the tasks run in what others have to spare, at idle priority, and may be evicted.
        revocable: bool,
        /// How long a task has from SIGTERM to SIGKILL. A second, if absent.
        grace_us: Option<u64>,
        service: Option<Supervision>,
        /// Whether its holder times no stages.
        untraced: bool,
        /// Whether each task gets whole cores to itself.
        exclusive: bool,
        /// What its agents must meet.
        on: Vec<Constraint>,
        /// Whether its tasks are evicted for a user who has less than their share.
        preemptible: bool,
        /// Whether each input is a JSON object.
        has_named_inputs: bool,
        /// A file on the agent, relative to where a task starts, that gets its output in place of its report.
        stdout_path: Option<Word>,
        /// As `stdout_path`.
        stderr_path: Option<Word>,
        /// The files that tasks start among, in place of `base_dir`: an archive among the master's blobs.
        parcel: Option<ImageBlob>,
        /// The file to run, where that isn't the first word. Only an agent sets it, and the next.
        program: Vec<u8>,
        /// A folder that is made within the account's sandboxes, in place of `base_dir`. Output files go straight there.
        sandbox: Vec<u8>,
    }
}

impl Template {
    /// Checks the form and the size.
    pub fn check(&self) -> Result<(), InvalidJob> {
        let is_blank = |program: &Word| program.text.is_empty() && program.holes.is_empty();
        if self.argv.first().map_or(self.container.is_none(), is_blank) {
            return Err(InvalidJob::NoCommand);
        }
        self.container.as_ref().map_or(Ok(()), Container::check)?;
        self.service.as_ref().map_or(Ok(()), |service| service.check(self.ports))?;
        crate::check_constraints(&self.on)?;
        if self.exclusive && self.revocable {
            return Err(InvalidJob::Exclusive);
        }
        if self.ports > limits::PORTS {
            return Err(InvalidJob::Ports(self.ports));
        }
        if self.pids.is_some_and(|pids| !(1..=limits::PIDS).contains(&pids)) {
            return Err(InvalidJob::Pids);
        }
        if self.grace_us.is_some_and(|us| !limits::SERVICE_TIMES_US.contains(&us)) {
            return Err(InvalidJob::ServiceTime);
        }
        if self.may_be_evicted() && (self.executor || self.service.is_some()) {
            return Err(InvalidJob::Revocable);
        }
        let is_unended = self.inherited_env.last().is_some_and(|&byte| byte != 0);
        let has_nul = self.base_dir.contains(&0) || self.program.contains(&0);
        if is_unended || has_nul || !self.sandbox.is_empty() || !self.words().all(Word::is_well_formed) {
            return Err(InvalidJob::Malformed);
        }
        // As the kernel does, count a pointer and a NUL for each word. That also bounds the encoded size.
        let size =
            |word: &Word| word.text.len() + 9 + word.holes.iter().map(|it| it.key.len() + 9).sum::<usize>();
        match self.inherited_env.len() + self.base_dir.len() + self.words().map(size).sum::<usize>() {
            bytes if bytes > limits::TEMPLATE_BYTES => Err(InvalidJob::TemplateTooLarge(bytes)),
            _ => Ok(()),
        }
    }

    /// Checks it as that of a job with this policy, and the policy too.
    pub fn check_for_job(&self, policy: &Policy) -> Result<(), InvalidJob> {
        self.check().and(policy.check())?;
        if self.service.is_some() || !self.program.is_empty() {
            return Err(InvalidJob::Malformed);
        }
        if self.may_be_evicted() && policy.at_most_once { Err(InvalidJob::Revocable) } else { Ok(()) }
    }

    /// The start of the command, with its placeholders.
    pub fn shown(&self) -> String {
        const SHOWN_CHARS: usize = 200;
        let mut text = Vec::new();
        for word in self.argv.iter().take(SHOWN_CHARS) {
            let mut done = 0;
            for hole in &word.holes {
                text.extend(&word.text[std::mem::replace(&mut done, hole.at as usize)..done]);
                text.extend(hole.to_string().bytes());
            }
            text.extend(word.text[done..].iter().chain(b" "));
        }
        String::from_utf8_lossy(text.trim_ascii_end()).chars().take(SHOWN_CHARS).collect()
    }

    fn words(&self) -> impl Iterator<Item = &Word> {
        self.argv.iter().chain(&self.env).chain([&self.cwd]).chain(&self.stdout_path).chain(&self.stderr_path)
    }

    fn may_be_evicted(&self) -> bool {
        self.revocable || self.preemptible
    }

    /// The kind of lease that its tasks run in.
    pub fn class(&self) -> Class {
        match (&self.service, self.revocable) {
            (Some(_), _) => Class::Service,
            (None, true) => Class::Revocable,
            (None, false) => Class::Batch,
        }
    }

    /// How many times a task's input, or a part of it, goes into its words.
    pub fn input_holes(&self) -> usize {
        let holes = self.words().flat_map(|word| &word.holes);
        holes.filter(|hole| hole.filler != Filler::Index).count()
    }

    /// Whether all tasks run one program in one directory, so that if one can't start, none can.
    pub fn starts_alike(&self) -> bool {
        let varies = |word: &Word| !word.holes.is_empty();
        let varying_path = self.env.iter().any(|entry| entry.text.starts_with(b"PATH=") && varies(entry));
        !(self.argv.first().is_some_and(varies)
            || varies(&self.cwd)
            || varying_path
            || self.stdout_path.iter().chain(&self.stderr_path).any(varies))
    }
}

table! {
    /// How a job's tasks are scheduled.
    Policy, PolicyArgs {
        /// What each task needs.
        needs: Resources,
        /// Further attempts after a failed one.
        retries: u32,
        /// After this many final failures, no more tasks start.
        max_failures: Option<u64>,
        /// The most tasks at once.
        max_running: Option<u32>,
        /// Whether a task whose agent is lost ends so, and never runs again.
        at_most_once: bool,
        /// Of one user's jobs, those with the highest go first.
        priority: i32,
    }
}

impl Policy {
    /// Checks that every number is in its range.
    pub fn check(&self) -> Result<(), InvalidJob> {
        if !self.needs.is_valid() {
            Err(InvalidJob::Needs)
        } else if self.retries > limits::RETRIES {
            Err(InvalidJob::Retries)
        } else if self.at_most_once && self.retries > 0 {
            Err(InvalidJob::RetriesAtMostOnce)
        } else if self.max_failures == Some(0) || self.max_running == Some(0) {
            Err(InvalidJob::ZeroLimit)
        } else {
            Ok(())
        }
    }
}

table! {
    /// The indexes `first`, `first + step` and so on: `count` of them.
    #[derive(Copy)]
    Range, RangeArgs {
        first: u64,
        step: u64,
        count: u64,
    }
}

impl Range {
    /// The indexes from 0 to below `count`.
    pub fn upto(count: u64) -> Self {
        Self { first: 0, step: 1, count }
    }

    fn last_index(self) -> Option<u64> {
        self.step.checked_mul(self.count.saturating_sub(1))?.checked_add(self.first)
    }

    /// The lowest index in both. The ranges are not empty, and their indexes are within the limit.
    fn first_shared(self, other: Self) -> Option<u64> {
        let (low, high) = (self.first.max(other.first), self.last_index()?.min(other.last_index()?));
        if low > high {
            return None;
        }
        // Solves first + step * k = other.first modulo other.step, by Euclid's extended algorithm.
        let (step, modulus) = (i128::from(self.step), i128::from(other.step));
        let (mut gcd, mut rest, mut inverse, mut next) = (step, modulus, 1, 0);
        while rest != 0 {
            (gcd, rest, inverse, next) = (rest, gcd % rest, next, inverse - gcd / rest * next);
        }
        let gap = i128::from(other.first) - i128::from(self.first);
        if gap % gcd != 0 {
            return None;
        }
        let shared = i128::from(self.first) + step * (gap / gcd * inverse).rem_euclid(modulus / gcd);
        let lowest = i128::from(low) + (shared - i128::from(low)).rem_euclid(step / gcd * modulus);
        u64::try_from(lowest).ok().filter(|&index| index <= high)
    }
}

impl Iterator for Range {
    type Item = u64;

    fn next(&mut self) -> Option<u64> {
        self.nth(0)
    }

    fn nth(&mut self, skipped: usize) -> Option<u64> {
        let left = self.count.checked_sub(skipped as u64 + 1);
        self.count = left.unwrap_or(0);
        let index = left.map(|_| self.first + self.step * skipped as u64)?;
        self.first = index.saturating_add(self.step);
        Some(index)
    }
}

/// How many tasks the ranges hold, if they are within the limits and name no index twice.
pub fn count_tasks(ranges: &[Range]) -> Result<u64, InvalidJob> {
    /// Ranges that span one another are compared in pairs, so there may be only so many.
    const MOST_INTERLEAVED: usize = 16;

    let count = ranges.iter().fold(0u64, |sum, range| sum.saturating_add(range.count));
    if count > limits::TASKS {
        return Err(InvalidJob::TooManyTasks);
    }
    let in_bounds = |range: &Range| {
        (1..=limits::INDEX).contains(&range.step)
            && range.last_index().is_some_and(|last| last <= limits::INDEX)
    };
    if !ranges.iter().all(in_bounds) {
        return Err(InvalidJob::Index);
    }
    if ranges.len() > limits::RANGES {
        return Err(InvalidJob::TooManyRanges);
    }
    let mut sorted: Vec<Range> = ranges.iter().copied().filter(|range| range.count > 0).collect();
    sorted.sort_by_key(|range| range.first);
    let mut open: Vec<Range> = Vec::new();
    for range in sorted {
        open.retain(|earlier| earlier.last_index() >= Some(range.first));
        if let Some(index) = open.iter().find_map(|earlier| earlier.first_shared(range)) {
            return Err(InvalidJob::RepeatedIndex(index));
        }
        open.push(range);
        if open.len() > MOST_INTERLEAVED {
            return Err(InvalidJob::TooManyRanges);
        }
    }
    Ok(count)
}

/// Checks that a job's name can't be taken for another way to name a job.
pub fn check_job_name(name: &str) -> Result<(), InvalidJob> {
    let is_taken = name == "last" || name.bytes().all(|byte| byte.is_ascii_digit());
    let is_bad = is_taken || name.len() > limits::NAME_BYTES || name.contains(char::is_control);
    if is_bad { Err(InvalidJob::Name) } else { Ok(()) }
}

/// Checks that a step can be named as `JOB/STEP`.
pub fn check_step_name(name: &str) -> Result<(), InvalidJob> {
    let is_bad = name.is_empty()
        || name.len() > limits::NAME_BYTES
        || name.contains(|it: char| it == '/' || it.is_control());
    if is_bad { Err(InvalidJob::StepName) } else { Ok(()) }
}

/// Checks that an input can be passed to a program.
pub fn check_input(input: &[u8]) -> Result<(), InvalidJob> {
    if input.len() > limits::INPUT_BYTES {
        Err(InvalidJob::InputTooLarge)
    } else if input.contains(&0) {
        Err(InvalidJob::InputHasNul)
    } else {
        Ok(())
    }
}

/// Why a job, or one of its inputs, is refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum InvalidJob {
    #[error("the command is empty; name a program to run")]
    NoCommand,
    #[error("the command, its environment or its directory holds a NUL byte or a misplaced placeholder")]
    Malformed,
    #[error(
        "the command and its environment take {0} bytes, and the limit is {limit}; pass large data in a file",
        limit = limits::TEMPLATE_BYTES
    )]
    TemplateTooLarge(usize),
    #[error("a task may ask for 0.001 to 1000000 cpus, and up to 256 TiB of memory")]
    Needs,
    #[error("a task may have at most {} retries", limits::RETRIES)]
    Retries,
    #[error("a task that runs at most once can't have retries; drop one of the two")]
    RetriesAtMostOnce,
    #[error(
        "a job's name has 1 to {} bytes and no control character, and is neither a number nor `last`",
        limits::NAME_BYTES
    )]
    Name,
    #[error(
        "a step's name has 1 to {} bytes, and neither a slash nor a control character",
        limits::NAME_BYTES
    )]
    StepName,
    #[error("a limit on failures or on running tasks must be at least 1")]
    ZeroLimit,
    #[error("a job may have at most {} tasks; split it", limits::TASKS)]
    TooManyTasks,
    #[error(
        "a job may have at most {} ranges, and 16 that interleave; list its tasks as lines",
        limits::RANGES
    )]
    TooManyRanges,
    #[error("an index may be at most {}, and a step must be at least 1", limits::INDEX)]
    Index,
    #[error("index {0} is named twice; name each index once")]
    RepeatedIndex(u64),
    #[error("an input may be at most {} bytes; pass large data in a file", limits::INPUT_BYTES)]
    InputTooLarge,
    #[error("an input can't hold a NUL byte, which no program can take as an argument")]
    InputHasNul,
    #[error("an image's name has 1 to {} bytes, and no control character", limits::IMAGE_NAME_BYTES)]
    Image,
    #[error(
        "a container may have {} volumes, each from an absolute path to one below / that has no `..` in it",
        limits::VOLUMES
    )]
    Volume,
    #[error("`ports` is how many free ones a task gets: up to {most} ports, and not {0}", most = limits::PORTS)]
    Ports(u32),
    #[error("`pids` must be a limit of 1 to {} processes", limits::PIDS)]
    Pids,
    #[error("give up to {} conditions on agents, each as KEY=VALUE or KEY!=VALUE", limits::LABELS)]
    Constraint,
    #[error("a task can't both have cores to itself and be revocable")]
    Exclusive,
    #[error(
        "an evicted task runs again, so only commands that may run more than once can be revocable or preemptible"
    )]
    Revocable,
    #[error(
        "a service's name has 1 to 128 letters, digits, dots, dashes and underscores, and starts with a letter or digit"
    )]
    ServiceName,
    #[error("a grace, a backoff or a time of a health check must be from 10ms to 24h")]
    ServiceTime,
    #[error("a health check is wrong: {0}")]
    Check(&'static str),
    #[error("a service may have at most {} instances", limits::INSTANCES)]
    Instances,
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn ranges_are_refused_exactly_when_an_index_repeats(
            triples in prop::collection::vec((0..60u64, 1..14u64, 0..9u64), 0..5),
        ) {
            let ranges: Vec<_> = triples.iter().map(|&(first, step, count)| Range { first, step, count }).collect();
            let all: Vec<u64> = ranges.iter().copied().flatten().collect();
            match count_tasks(&ranges) {
                Ok(count) => prop_assert_eq!(count as usize, BTreeSet::from_iter(&all).len()),
                Err(InvalidJob::RepeatedIndex(index)) => {
                    prop_assert!(all.iter().filter(|&&other| other == index).count() > 1);
                }
                Err(other) => prop_assert!(false, "{other}"),
            }
        }

        #[test]
        fn no_range_overflows(triples in prop::collection::vec((0..1u64 << 54, 0..1u64 << 54, 0..4u64), 0..4)) {
            let ranges: Vec<_> = triples.iter().map(|&(first, step, count)| Range { first, step, count }).collect();
            if count_tasks(&ranges).is_ok() {
                prop_assert!(ranges.into_iter().flatten().all(|index| index <= limits::INDEX));
            }
        }
    }

    #[test]
    fn path_forms_are_those_of_gnu_parallel() {
        for (path, wanted) in [
            ("a/b.c/d.tar.gz", ["a/b.c/d.tar", "d.tar.gz", "a/b.c", "d.tar"]),
            ("a.b/c", ["a.b/c", "c", "a.b", "c"]),
            ("c.txt", ["c", "c.txt", ".", "c"]),
            ("/c", ["/c", "c", "/", "c"]),
            ("a//b/", ["a//b/", "", "a", ""]),
            ("a/.rc", ["a/", ".rc", "a", ""]),
            ("/", ["/", "", "/", ""]),
            ("", ["", "", ".", ""]),
        ] {
            let forms = [Form::NoExtension, Form::Basename, Form::Dirname, Form::Stem];
            assert_eq!(forms.map(|form| form.of(path.as_bytes())), wanted.map(str::as_bytes), "{path}");
        }
    }

    #[test]
    fn a_field_that_a_row_lacks_or_spoils_is_empty() {
        let hole = Hole { at: 1, filler: Filler::Field, key: "a".into(), form: Form::Whole };
        let word = Word { text: b"<>".to_vec(), holes: vec![hole] };
        for (input, wanted) in
            [(r#"{"a":"x"}"#, "<x>"), (r#"{"a":"\u0000"}"#, "<>"), ("{}", "<>"), ("{", "<>")]
        {
            let mut out = Vec::new();
            word.expand(0, input.as_bytes(), &mut out);
            assert_eq!(out, wanted.as_bytes());
        }
    }

    #[test]
    fn a_hole_outside_its_text_is_refused() {
        let word = Word { text: b"ab".to_vec(), holes: vec![Hole { at: 3, ..Hole::default() }] };
        assert_eq!(Template { argv: vec![word], ..Template::default() }.check(), Err(InvalidJob::Malformed));
    }
}
