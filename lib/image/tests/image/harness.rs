//! A scratch directory with a cache in it, and ways to look at the outcome.

use std::fmt::Debug;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use kaon_image::{Archive, Cache, ImageError, Registry, UnpackedImage};
use kaon_testbed::images::{Image, Layer};
use tempfile::TempDir;

const CHILD_INPUT: &str = "KAON_TEST_CHILD_INPUT";

pub struct ImageFixture {
    dir: TempDir,
    pub cache: Cache,
}

impl ImageFixture {
    pub fn new() -> ImageFixture {
        let dir = tempfile::tempdir().unwrap();
        ImageFixture { cache: Cache::new(dir.path().join("cache")), dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn prepare(&self, image: &Image) -> Result<UnpackedImage, ImageError> {
        let mut packed = image.pack();
        self.cache.prepare(&packed.manifest.clone(), &mut packed)
    }

    pub fn import(&self, archive: &str, name: &str) -> Result<UnpackedImage, ImageError> {
        let mut archive = Archive::open(&self.path(archive), name)?;
        self.cache.prepare(&archive.manifest().clone(), &mut archive)
    }

    pub fn pull(&self, registry: &Registry, name: &str) -> Result<UnpackedImage, ImageError> {
        let mut pull = registry.pull(name)?;
        self.cache.prepare(&pull.manifest().clone(), &mut pull)
    }

    /// A registry client that has no credentials, whatever the user of this host has, and tries nothing twice.
    pub fn anonymous(&self) -> Registry {
        fs::write(self.path("auth.json"), "{}").unwrap();
        Registry::new(Some(self.path("auth.json"))).with_retry_time(Duration::ZERO)
    }

    /// How many things the cache has in `part`.
    pub fn count(&self, part: &str) -> usize {
        fs::read_dir(self.path("cache").join(part)).map_or(0, Iterator::count)
    }

    #[track_caller]
    pub fn assert_nothing_half_made(&self) {
        assert_eq!(["roots", "records", "work", "scratch"].map(|part| self.count(part)), [0; 4]);
    }
}

pub fn image_of(layers: impl IntoIterator<Item = Layer>) -> Image {
    layers.into_iter().fold(Image::new(), Image::layer)
}

/// An image with a base that all samples share, and `text` in `/own`.
pub fn sample(text: &str) -> Image {
    image_of([Layer::new().file("base", "shared"), Layer::new().file("own", text)])
}

pub fn text(root: &UnpackedImage, path: &str) -> String {
    fs::read_to_string(root.dir.join(path)).unwrap()
}

/// Every path below `dir` in order, with a slash after each directory.
pub fn paths(dir: &Path) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap) {
        let mut name = entry.file_name().into_string().unwrap();
        if entry.file_type().unwrap().is_dir() {
            name.push('/');
            found.extend(paths(&entry.path()).iter().map(|below| format!("{name}{below}")));
        }
        found.push(name);
    }
    found.sort();
    found
}

#[track_caller]
pub fn fails_with(outcome: Result<impl Debug, ImageError>, words: &[&str]) -> ImageError {
    let error = outcome.unwrap_err();
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?} are not all in: {error}");
    error
}

pub fn flip_middle_byte(path: &Path) {
    let mut content = fs::read(path).unwrap();
    let middle = content.len() / 2;
    content[middle] ^= 1;
    fs::write(path, content).unwrap();
}

#[track_caller]
pub fn run(command: &mut Command) {
    assert!(command.status().unwrap().success(), "{command:?}");
}

/// Skips the test unless it runs as root.
pub fn is_root() -> bool {
    let is_root = rustix::process::geteuid().is_root();
    if !is_root {
        kaon_testbed::skip("root");
    }
    is_root
}

/// Runs the current test again in another process, in which [`child_input`] gives `input`.
pub fn child(input: impl AsRef<Path>) -> Command {
    // By this name, a user who can't enter the build directory can run it too.
    let mut command = Command::new("/proc/self/exe");
    command.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD_INPUT, input.as_ref());
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    command
}

pub fn child_input() -> Option<String> {
    std::env::var(CHILD_INPUT).ok()
}

#[track_caller]
pub fn expect_pass(child: Child) {
    let report = String::from_utf8(child.wait_with_output().unwrap().stdout).unwrap();
    assert!(report.contains("ok. 1 passed"), "{report}");
}
