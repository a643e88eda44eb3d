//! The images that a launcher has at hand or has asked its agent for, and the stage that containers of them start from.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::File;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kaon_schema::message::{ImageRoot, WantImage};
use kaon_schema::{Container, LeaseId, Template, Word};

use super::child::Identity;
use super::command::Root;
use super::descriptors::HeldLock;
use super::stage::Stage;
use super::task_environments::SANDBOX_MOUNT_POINT;

/// How long an image is kept at hand for the next job, after which the agent is asked again.
const KEPT: Duration = Duration::from_secs(2);

/// An unpacked image, which is not collected while this lives.
pub struct Image {
    pub(crate) overlay_options: CString,
    pub(crate) identity: Identity,
    /// What its process gets in place of SIGTERM.
    pub(crate) stop_signal: i32,
    entrypoint: Vec<String>,
    command: Vec<String>,
    env: Vec<String>,
    directory: String,
    has_directory: bool,
    _lock: HeldLock,
}

impl Image {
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
            template.base_dir = SANDBOX_MOUNT_POINT.into();
        }
    }
}

pub(crate) struct Images {
    /// The cache's roots. Absent where there can be no containers.
    roots: Option<PathBuf>,
    pub stage: Option<Stage>,
    /// By the id that they were pinned to, and until when. A name alone may mean another image at any time.
    at_hand: BTreeMap<String, (Rc<Image>, Instant)>,
    /// The leases that wait, by name and pinned id.
    wanted: BTreeMap<(String, String), Vec<LeaseId>>,
}

impl Images {
    pub fn new(roots: Option<PathBuf>) -> Self {
        Self { roots, stage: None, at_hand: BTreeMap::new(), wanted: BTreeMap::new() }
    }

    /// Also gives the question for the agent, if one is needed.
    pub fn root_for(&mut self, lease: LeaseId, container: &Container) -> (Root, Option<WantImage>) {
        if self.roots.is_none() {
            let why = super::check_containers().err().map(|why| why.to_string());
            let why =
                why.as_deref().unwrap_or("that takes a state directory, and an --isolation other than none");
            return (Root::Missing(format!("this agent runs no containers: {why}")), None);
        }
        if let Some((image, _)) = self.at_hand.get(&container.pinned) {
            return (Root::Image(image.clone()), None);
        }
        let (name, pinned) = (container.image.clone(), container.pinned.clone());
        let waiting = self.wanted.entry((name.clone(), pinned.clone())).or_default();
        waiting.push(lease);
        (Root::Awaited, (waiting.len() == 1).then_some(WantImage { name, pinned }))
    }

    /// Returns the root, and the leases that waited for it.
    pub fn on_answer(&mut self, answer: ImageRoot, now: Instant) -> (Root, Vec<LeaseId>) {
        let (name, pinned) = (answer.name.clone(), answer.pinned.clone());
        let root = match self.open(answer).map(Rc::new) {
            Ok(image) => {
                self.at_hand
                    .extend((!pinned.is_empty()).then(|| (pinned.clone(), (image.clone(), now + KEPT))));
                Root::Image(image)
            }
            Err(why) => Root::Missing(format!("can't use the image {name}: {why}")),
        };
        (root, self.wanted.remove(&(name, pinned)).unwrap_or_default())
    }

    /// Says when it next has to.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.at_hand.retain(|_, &mut (_, until)| now < until);
        self.at_hand.values().map(|&(_, until)| until).min()
    }

    fn open(&mut self, answer: ImageRoot) -> Result<Image, String> {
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
        let lock = HeldLock::new(lock.map_err(|error| format!("{}: {error}", roots.join(&root).display()))?);
        let cant_stage = |error| {
            format!("can't make a mount namespace for containers, which needs root and Linux 5.12: {error}")
        };
        let stage = self.stage.take().map_or_else(|| Stage::new(roots), Ok).map_err(cant_stage)?;
        self.stage = Some(stage);
        let options = format!("lowerdir=/base:/images/{root},upperdir=/own/upper,workdir=/own/work,volatile");
        let overlay_options = CString::new(options).map_err(|error| error.to_string())?;
        Ok(Image {
            overlay_options,
            identity: Identity { uid, gid, groups },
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
