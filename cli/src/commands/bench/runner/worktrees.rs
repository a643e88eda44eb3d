//! Checks out and builds the commits that were sent, in a repository of the runner's own in the scratch directory.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::spawn::{Invocation, Stdout, TimedSpawner};
use super::{RunnerError, SourcePlan};
use crate::commands::bench::git::short;
use crate::output::sink;

/// Through these, git would reach the user's repository, and cargo would put every build in one place.
const WITHHELD: [&str; 11] = [
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_ALTERNATE_OBJECT_DIRECTORIES",
    "GIT_COMMON_DIR",
    "GIT_SHALLOW_FILE",
    "GIT_PREFIX",
    "GIT_NAMESPACE",
    "CARGO_TARGET_DIR",
    "CARGO_BUILD_TARGET_DIR",
];
const SHA_256_DIGITS: usize = 64;

pub struct Worktrees<'a> {
    source: &'a SourcePlan,
    pub commits: Vec<String>,
    scratch: PathBuf,
    /// The folder that the commits came in.
    sent: PathBuf,
    root: TempDir,
    /// For each commit that was tried: where its commands start, or why it doesn't build.
    built: BTreeMap<String, Result<PathBuf, String>>,
    shows_output: bool,
}

impl<'a> Worktrees<'a> {
    pub fn open(
        source: &'a SourcePlan,
        shows_output: bool,
        spawner: &mut TimedSpawner,
    ) -> Result<Self, RunnerError> {
        let unread = |error| RunnerError::Io("unpack the revisions", error);
        for name in WITHHELD {
            spawner.withhold(name);
        }
        let scratch = std::env::current_dir().map_err(unread)?;
        let sent = source.places.iter().map(|place| scratch.join(place)).find(|place| place.is_dir());
        let sent = sent.ok_or_else(|| unread(io::ErrorKind::NotFound.into()))?;
        let listed = fs::read_to_string(sent.join(SourcePlan::COMMITS)).map_err(unread)?;
        let pack = File::open(sent.join(SourcePlan::PACK)).map_err(unread)?;
        let root = TempDir::with_prefix_in("kaon-worktrees-", &scratch).map_err(unread)?;
        let commits = Vec::from_iter(listed.lines().map(String::from));
        let trees = Self { source, commits, scratch, sent, root, built: BTreeMap::new(), shows_output };

        let mut init = trees.git(&["init", "--quiet", "--bare", "--template="]);
        if spawner.locate(&init, "git".as_ref()).is_none() {
            return Err(unread(io::Error::other("`git` is not on the agent's PATH; install it")));
        }
        let is_sha_256 = trees.commits.first().is_some_and(|commit| commit.len() == SHA_256_DIGITS);
        init.set("GIT_DEFAULT_HASH", if is_sha_256 { "sha256" } else { "sha1" });
        spawner.run(&init)?;
        // Their parents weren't sent.
        fs::write(trees.root.path().join("git/shallow"), listed).map_err(unread)?;
        spawner.run(&Invocation { stdin: Some(pack), ..trees.git(&["index-pack", "--stdin"]) })?;
        Ok(trees)
    }

    /// How many commits it has tried to build.
    pub fn builds(&self) -> usize {
        self.built.len()
    }

    /// Builds a commit, unless that was tried already. Gives the directory in which its commands start.
    pub fn build(&mut self, at: usize, spawner: &mut TimedSpawner) -> Result<PathBuf, String> {
        let commit = &self.commits[at];
        if let Some(built) = self.built.get(commit) {
            return built.clone();
        }
        sink::warn(&format!("building {}", short(commit)));
        let built = self.check_out_and_build(commit, spawner).map_err(|error| error.to_string());
        self.built.insert(commit.clone(), built.clone());
        built
    }

    fn check_out_and_build(&self, commit: &str, spawner: &mut TimedSpawner) -> Result<PathBuf, RunnerError> {
        // All these paths have one length, since a path's length can change a program's time.
        let worktree = self.root.path().join(short(commit));
        let mut add = self.git(&["worktree", "add", "--quiet", "--detach"]);
        add.argv.extend([worktree.as_os_str(), commit.as_ref()].map(OsStr::to_owned));
        spawner.run(&add)?;
        let directory = PathBuf::from_iter(worktree.join(&self.source.subdirectory).components());
        let copied =
            fs::create_dir_all(&directory).and_then(|()| self.copy_sent_files(&self.scratch, &directory));
        copied.map_err(|error| RunnerError::Io("copy the sent files into a worktree", error))?;
        if let Some(argv) = &self.source.build {
            let mut build =
                Invocation { directory: Some(directory.clone()), ..Invocation::new("--build", argv) };
            build.set("PWD", &directory);
            build.set("KAON_COMMIT", commit);
            build
                .variables
                .extend(self.source.variables.iter().map(|(name, value)| (name.into(), value.into())));
            build.stdout = if self.shows_output { Stdout::Inherit } else { Stdout::Tail };
            spawner.run(&build)?;
        }
        Ok(directory)
    }

    /// A file of the revision's own goes before one that was sent. With links, every build would write to the same file.
    fn copy_sent_files(&self, from: &Path, to: &Path) -> io::Result<()> {
        for entry in fs::read_dir(from)? {
            let entry = entry?;
            let (source, target) = (entry.path(), to.join(entry.file_name()));
            if source == self.sent || source == self.root.path() {
                continue;
            }
            match target.symlink_metadata() {
                Ok(found) if found.is_dir() && entry.file_type()?.is_dir() => {
                    self.copy_sent_files(&source, &target)?
                }
                Ok(_) => {}
                Err(_) if entry.file_type()?.is_dir() => {
                    fs::create_dir(&target)?;
                    self.copy_sent_files(&source, &target)?;
                }
                Err(_) if source.is_file() => {
                    fs::copy(&source, &target)?;
                    // `make` would take a fresh copy for a finished build.
                    File::open(target)?.set_modified(source.metadata()?.modified()?)?;
                }
                Err(_) => std::os::unix::fs::symlink(source, target)?,
            }
        }
        Ok(())
    }

    fn git(&self, words: &[&str]) -> Invocation {
        let argv = [&["git", "-c", "core.hooksPath=/dev/null"], words].concat();
        let mut git = Invocation::new(format!("`git {}`", words[0]), &argv);
        git.argv.splice(1..1, ["--git-dir".into(), self.root.path().join("git").into()]);
        git
    }
}
