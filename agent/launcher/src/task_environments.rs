//! The task environments that a launcher has at hand or has asked its agent for: whom a job's tasks run as, and their scratch
//! folder.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;
use std::time::{Duration, Instant};

use kaon_schema::message::{self, Account, Assign, Login, WantTaskEnvironment};
use kaon_schema::{JobId, LeaseId, Template, Volume};

use super::child::Identity;
use super::descriptors::HeldLock;

/// How long a task environment is kept at hand for the next lease, after which the agent is asked again.
const KEPT: Duration = Duration::from_secs(2);
/// The most of one user's that are asked for at once.
const MOST_WANTED: usize = 1024;
/// Where a container sees the scratch folder.
const MOUNT_POINT: &[u8] = b"/scratch";
pub(crate) const SANDBOX_MOUNT_POINT: &[u8] = b"/mnt/mesos/sandbox";

/// Where a job stands with its task environment.
#[derive(Clone)]
pub(crate) enum Place {
    /// It needs none: its tasks run as the agent does, where the job says.
    Plain,
    Awaited(Rc<WantTaskEnvironment>),
    Ready(Rc<TaskEnvironment>),
    /// It can't have one, for this reason.
    Refused(String),
}

pub(crate) struct TaskEnvironment {
    /// Absent where tasks run as the agent does.
    pub account: Option<Rc<Identity>>,
    /// As `NAME=VALUE`, in place of any that are inherited.
    variables: Vec<Vec<u8>>,
    /// Its path on the host, and the lock that keeps it.
    scratch: Option<(Vec<u8>, HeldLock)>,
}

impl TaskEnvironment {
    pub fn scratch(&self) -> Option<&[u8]> {
        self.scratch.as_ref().map(|(path, _)| &path[..])
    }

    /// Moves a template here.
    pub fn complete(&self, template: &mut Template) {
        let mut variables = self.variables.clone();
        if let Some(scratch) = self.scratch() {
            let (mut folder, mut mount_point, mut name) =
                (scratch.to_vec(), MOUNT_POINT, &b"KAON_SCRATCH="[..]);
            if !template.sandbox.is_empty() {
                (folder, mount_point, name) =
                    ([scratch, &template.sandbox].join(&b'/'), SANDBOX_MOUNT_POINT, b"MESOS_SANDBOX=");
                variables.push([b"MESOS_DIRECTORY=", &folder[..]].concat());
                let files = template.stdout_path.iter_mut().chain(&mut template.stderr_path);
                files.for_each(|file| file.text = [&folder[..], &file.text].join(&b'/'));
            }
            let seen_as = if template.container.is_some() { mount_point } else { &folder }.to_vec();
            // With a sandbox, the image has said where a container starts.
            if template.container.is_none() || template.sandbox.is_empty() {
                template.base_dir.clone_from(&seen_as);
            }
            if let Some(container) = &mut template.container {
                container.volumes.push(Volume {
                    source: folder,
                    target: mount_point.into(),
                    read_only: false,
                });
            }
            variables.extend([[name, &seen_as].concat(), [b"PWD=", &template.base_dir[..]].concat()]);
        }
        let inherited = template.inherited_env.split(|&byte| byte == 0);
        let kept = inherited.filter(|entry| !entry.is_empty() && !is_among(entry, &variables));
        let is_added = |entry: &&[u8]| !is_among(entry, template.env.iter().map(|own| &own.text));
        let entries = kept.chain(variables.iter().map(Vec::as_slice).filter(is_added));
        template.inherited_env = entries.flat_map(|entry| entry.iter().copied().chain([0])).collect();
    }

    fn open(answer: message::TaskEnvironment) -> Result<Self, String> {
        let message::TaskEnvironment { error, login, scratch, lock, .. } = answer;
        if !error.is_empty() {
            return Err(error);
        }
        let hold = || {
            let lock = File::open(OsStr::from_bytes(&lock)).and_then(|it| it.lock_shared().map(|()| it));
            lock.map(HeldLock::new).map_err(|error| format!("can't keep the scratch folder: {error}"))
        };
        let lock = (!scratch.is_empty()).then(hold).transpose()?;
        let variables = login.iter().flat_map(|Login { name, home, .. }| {
            [("HOME=", &home[..]), ("USER=", name.as_bytes()), ("LOGNAME=", name.as_bytes())]
        });
        Ok(Self {
            variables: variables.map(|(name, value)| [name.as_bytes(), value].concat()).collect(),
            account: login.map(|Login { uid, gid, groups, .. }| Rc::new(Identity { uid, gid, groups })),
            scratch: lock.map(|lock| (scratch, lock)),
        })
    }
}

/// Whether one of the others sets the same variable.
fn is_among<'a>(entry: &[u8], others: impl IntoIterator<Item = &'a Vec<u8>>) -> bool {
    let name = entry.split_inclusive(|&byte| byte == b'=').next().unwrap_or_default();
    others.into_iter().any(|other| other.starts_with(name))
}

pub(crate) struct TaskEnvironments {
    is_root: bool,
    /// And until when.
    at_hand: Vec<(WantTaskEnvironment, Rc<TaskEnvironment>, Instant)>,
    /// With the leases that wait for each.
    wanted: Vec<(WantTaskEnvironment, BTreeSet<LeaseId>)>,
}

impl TaskEnvironments {
    pub fn new() -> Self {
        Self { is_root: rustix::process::geteuid().is_root(), at_hand: Vec::new(), wanted: Vec::new() }
    }

    /// For a job in a lease of this account. Also gives the question for the agent, if one is needed.
    pub fn place_for(&mut self, assign: &Assign, account: &Account) -> (Place, Option<WantTaskEnvironment>) {
        let (template, has_bundle) = (&assign.template, assign.template.bundle.is_some());
        let is_agents_own = !self.is_root || (account.is_admin && account.unix_user.is_empty());
        let is_for_sandboxes = !template.sandbox.is_empty();
        if is_agents_own && !has_bundle && !is_for_sandboxes {
            return (Place::Plain, None);
        }
        let want = WantTaskEnvironment {
            account: account.clone(),
            bundle: template.bundle.clone(),
            is_for_sandboxes,
            job: if has_bundle || is_for_sandboxes { assign.job } else { JobId::default() },
            is_for_containers: has_bundle && template.container.is_some(),
        };
        if let Some((_, task_environment, _)) = self.at_hand.iter().find(|it| it.0 == want) {
            return (Place::Ready(task_environment.clone()), None);
        }
        if self.wanted.iter().filter(|it| it.0.account.user == account.user).count() >= MOST_WANTED {
            let why =
                format!("{MOST_WANTED} of your jobs wait for their files on this agent; send fewer at once");
            return (Place::Refused(why), None);
        }
        let waiting = self.wanted.iter_mut().find(|it| it.0 == want);
        let is_new = waiting.map(|(_, leases)| _ = leases.insert(assign.lease)).is_none();
        self.wanted.extend(is_new.then(|| (want.clone(), [assign.lease].into())));
        (Place::Awaited(Rc::new(want.clone())), is_new.then_some(want))
    }

    /// Returns the place, and the leases that waited for it.
    pub fn on_answer(&mut self, answer: message::TaskEnvironment, now: Instant) -> (Place, Vec<LeaseId>) {
        let want = answer.want.clone();
        let leases = self.wanted.extract_if(.., |it| it.0 == want).flat_map(|it| it.1).collect();
        let opened = TaskEnvironment::open(answer).map(Rc::new);
        self.at_hand.extend(opened.iter().map(|it| (want.clone(), it.clone(), now + KEPT)));
        (opened.map_or_else(Place::Refused, Place::Ready), leases)
    }

    /// Says when it next has to.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        self.at_hand.retain(|&(.., until)| now < until);
        self.at_hand.first().map(|&(.., until)| until)
    }
}
