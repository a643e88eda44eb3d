//! The images that a launcher has cached or has asked its agent for.
//!
//! An unpacked image is one tree of hard links, so a container's overlay has two lower layers whatever the image has.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kaon_schema::message::{ImageRoot, WantImage};
use kaon_schema::{Container, LeaseId, Template, Word};

use super::ProcessIdentity;
use super::conventions::TaskConventions;
use super::mount_template::MountTemplate;
use crate::sys::descriptors::CountedLock;
use crate::sys::features::why_no_containers;

/// How long an image is cached for the next job, after which the agent is asked again.
const KEEP_TIME: Duration = Duration::from_secs(2);

/// What a job's tasks see as `/`.
#[derive(Clone)]
pub enum TaskRoot {
    /// The host's own root.
    Host,
    /// An image that the agent is fetching.
    Awaited,
    /// An image.
    Image(Rc<OpenImage>),
    /// An image that can't be had, for this reason.
    Missing(String),
}

/// An unpacked image, which is not collected while this lives.
pub struct OpenImage {
    pub(crate) overlay_options: CString,
    pub(crate) identity: ProcessIdentity,
    /// What its process gets in place of SIGTERM.
    pub(crate) stop_signal: i32,
    entrypoint: Vec<String>,
    command: Vec<String>,
    env: Vec<String>,
    directory: String,
    has_directory: bool,
    _lock: CountedLock,
}

impl OpenImage {
    /// Fills in what a template leaves to its image.
    pub(crate) fn complete(&self, template: &mut Template) {
        let words =
            |texts: &[String]| Vec::from_iter(texts.iter().map(|text| Word::literal(text.as_bytes())));
        if template.argv.is_empty() {
            template.argv = words(&self.command);
        } else if self.entrypoint.is_empty() && template.container.as_ref().is_some_and(|it| it.keeps_program)
        {
            template.argv.splice(..0, words(self.command.get(..1).unwrap_or_default()));
        }
        if template.container.as_ref().is_some_and(|container| !container.skips_entrypoint) {
            template.argv.splice(..0, words(&self.entrypoint));
        }
        let is_kept = |entry: &&String| {
            let name = entry.split_inclusive('=').next().unwrap_or_default();
            !name.starts_with("KAON_")
                && !template.env.iter().any(|own| own.text.starts_with(name.as_bytes()))
        };
        template.inherited_env =
            self.env.iter().filter(is_kept).flat_map(|entry| entry.bytes().chain([0])).collect();
        template.base_dir = format!("/{}", self.directory.trim_start_matches('/')).into_bytes();
        if !self.has_directory && template.container.as_ref().is_some_and(|it| it.prefers_sandbox) {
            template.base_dir = TaskConventions::get().sandbox_mount_point.into();
        }
    }
}

pub(crate) struct ImageCache {
    /// The cache's roots. Absent where there can be no containers.
    roots: Option<PathBuf>,
    pub mount_template: Option<MountTemplate>,
    /// By the id that they were pinned to, each with when it expires. A name alone may mean another image at any time.
    cached: BTreeMap<String, (Rc<OpenImage>, Instant)>,
    /// The leases that wait, by name and pinned id.
    wanted: BTreeMap<(String, String), Vec<LeaseId>>,
}

impl ImageCache {
    pub fn new(roots: Option<PathBuf>) -> Self {
        Self { roots, mount_template: None, cached: BTreeMap::new(), wanted: BTreeMap::new() }
    }

    /// Also returns a request for the agent, if one is needed.
    pub fn root_for(&mut self, lease: LeaseId, container: &Container) -> (TaskRoot, Option<WantImage>) {
        if self.roots.is_none() {
            let why = why_no_containers();
            return (TaskRoot::Missing(format!("this agent runs no containers: {why}")), None);
        }
        if let Some((image, _)) = self.cached.get(&container.pinned) {
            return (TaskRoot::Image(image.clone()), None);
        }
        let (name, pinned) = (container.image.clone(), container.pinned.clone());
        let waiting = self.wanted.entry((name.clone(), pinned.clone())).or_default();
        waiting.push(lease);
        let want = WantImage { name, pinned, renews_tag: container.always_pulls };
        (TaskRoot::Awaited, (waiting.len() == 1).then_some(want))
    }

    /// Returns the root, and the leases that waited for it.
    pub fn on_answer(&mut self, answer: ImageRoot, now: Instant) -> (TaskRoot, Vec<LeaseId>) {
        let (name, pinned) = (answer.name.clone(), answer.pinned.clone());
        let root = match self.open(answer).map(Rc::new) {
            Ok(image) => {
                if !pinned.is_empty() {
                    self.cached.insert(pinned.clone(), (image.clone(), now + KEEP_TIME));
                }
                TaskRoot::Image(image)
            }
            Err(why) => TaskRoot::Missing(format!("can't use the image {name}: {why}")),
        };
        (root, self.wanted.remove(&(name, pinned)).unwrap_or_default())
    }

    /// Drops what has been cached for long enough, and returns when more is due.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.cached.retain(|_, &mut (_, until)| now < until);
        self.cached.values().map(|&(_, until)| until).min()
    }

    fn open(&mut self, answer: ImageRoot) -> Result<OpenImage, String> {
        let ImageRoot {
            error,
            root,
            entrypoint,
            command,
            env,
            directory,
            uid,
            gid,
            groups,
            has_directory,
            stop_signal,
            ..
        } = answer;
        let roots = self.roots.as_ref().filter(|_| error.is_empty()).ok_or(error)?;
        let lock = File::open(roots.join(&root)).and_then(|dir| dir.lock_shared().map(|()| dir));
        let lock =
            CountedLock::new(lock.map_err(|error| format!("{}: {error}", roots.join(&root).display()))?);
        let explain = |error| {
            format!("can't make a mount namespace for containers, which needs root and Linux 5.12: {error}")
        };
        if self.mount_template.is_none() {
            self.mount_template = Some(MountTemplate::new(roots).map_err(explain)?);
        }
        let options = format!("lowerdir=/base:/images/{root},upperdir=/own/upper,workdir=/own/work,volatile");
        let overlay_options = CString::new(options).map_err(|error| error.to_string())?;
        Ok(OpenImage {
            overlay_options,
            identity: ProcessIdentity { uid, gid, groups },
            entrypoint,
            command,
            env,
            directory,
            has_directory,
            stop_signal: stop_signal.map_or(libc::SIGTERM, i32::from),
            _lock: lock,
        })
    }
}
