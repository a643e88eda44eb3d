//! Gets the task environments that launchers ask for: the Unix account that a job's tasks run as, and their scratch folder.

mod account;
mod removal;
mod scratch;

use std::fmt::Display;
use std::fs::Permissions;
use std::io::{self, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use kaon_image::{Blob, Library, Source};
use kaon_runtime::Post;
use kaon_schema::limits;
use kaon_schema::message::{TaskEnvironment, WantTaskEnvironment};

use self::scratch::{Owner, Scratches};
use crate::blobs::{self, MasterSource};
use crate::crew::{Crew, serve};
use crate::dialer::Dial;
use crate::shard::Mail;

/// How long a scratch folder outlasts its job's last lease here, at most and at least. The least is for the launcher
/// that was told of it to take over.
const LONGEST_REST: Duration = Duration::from_secs(60);
const SHORTEST_REST: Duration = Duration::from_secs(2);

type Fault = Box<dyn std::error::Error>;

/// Where an agent keeps jobs' files, and what it keeps from their accounts.
#[derive(Clone)]
pub struct TaskEnvironmentConfig {
    /// The agent makes a directory of its own in this.
    pub scratch_dir: PathBuf,
    /// How long an unused bundle is kept, and a sandbox.
    pub keep: Duration,
    /// Files that no account may read, and directories that none may write.
    pub private: Vec<PathBuf>,
}

impl TaskEnvironmentConfig {
    /// The default for `keep`.
    pub const KEEP: Duration = Duration::from_secs(3600);
}

impl Default for TaskEnvironmentConfig {
    fn default() -> Self {
        Self { scratch_dir: scratch::default_parent(), keep: Self::KEEP, private: Vec::new() }
    }
}

pub(crate) struct Provisioner {
    config: TaskEnvironmentConfig,
    dial: Dial,
    pub scratches: Scratches,
    /// Apart, so that no lookup waits behind a large bundle.
    lookups: Crew,
    fetches: Crew,
    /// By a digest's first digit, so that two jobs with one bundle fetch it once.
    turns: [Mutex<()>; 16],
}

impl Provisioner {
    pub fn new(config: TaskEnvironmentConfig, dial: Dial) -> Self {
        let (lookups, fetches, turns) = Default::default();
        Self { scratches: Scratches::new(&config.scratch_dir), config, dial, lookups, fetches, turns }
    }

    /// Serves for the rest of the process's life. Each question names its shard.
    pub fn run(
        self: Arc<Self>,
        questions: &Receiver<Vec<(u32, WantTaskEnvironment)>>,
        mut shards: Post<Mail>,
    ) {
        let rest = self.config.keep.clamp(SHORTEST_REST, LONGEST_REST);
        let take_up = |(shard, want): (u32, WantTaskEnvironment)| {
            let (provisioner, mut shard) = (self.clone(), shards.to(shard).clone());
            let crew = if want.bundle.is_some() { &self.fetches } else { &self.lookups };
            crew.take_up(move || {
                let failed =
                    |error: Fault| TaskEnvironment { error: error.to_string(), ..TaskEnvironment::default() };
                let answer = provisioner.prepare(&want).unwrap_or_else(failed);
                shard.send_blocking(Mail::ForLauncher(TaskEnvironment { want, ..answer }.into()));
            });
        };
        serve(questions, rest, take_up, || self.collect(rest));
    }

    fn prepare(&self, want: &WantTaskEnvironment) -> Result<TaskEnvironment, Fault> {
        let login = account::look_up(&want.account, &self.config.private)?;
        let owner = login.as_ref().map(|login| (login.uid, login.gid));
        let key = |content: &dyn Display| format!("{} {owner:?} {content} {}", want.job.0, want.account.user);
        let [scratch, lock] = match &want.bundle {
            Some(bundle) => {
                let blob = Blob { digest: bundle.digest.parse()?, bytes: bundle.bytes };
                let fill = |dir: &Path| {
                    self.unpack(&blob, dir, owner)?;
                    // An image may name any user. The folder above this keeps others out.
                    let is_open = want.is_for_containers && owner.is_none();
                    Ok(std::fs::set_permissions(
                        dir,
                        Permissions::from_mode(if is_open { 0o777 } else { 0o755 }),
                    )?)
                };
                let folder = self.scratches.provide(key(&blob.digest), owner, Duration::ZERO, fill);
                folder.map_err(|error| format!("can't get the files that were sent: {error}"))?
            }
            None if want.is_for_sandboxes => {
                self.scratches.provide(key(&"sandboxes"), owner, self.config.keep, |_| Ok(()))?
            }
            None => return Ok(TaskEnvironment { login, ..TaskEnvironment::default() }),
        };
        let [scratch, lock] = [scratch, lock].map(|path| path.into_os_string().into_vec());
        Ok(TaskEnvironment { login, scratch, lock, ..TaskEnvironment::default() })
    }

    fn unpack(&self, blob: &Blob, dir: &Path, owner: Owner) -> Result<(), Fault> {
        let cache = Library::new(self.scratches.cache_dir().ok_or("the agent is stopping")?);
        let digit = usize::from_str_radix(&blob.digest.hex()[..1], 16)?;
        let turn = self.turns[digit].lock().unwrap_or_else(PoisonError::into_inner);
        if !cache.has(blob) {
            self.fetch(blob, &cache)?;
        }
        let archive = cache.open(&blob.digest)?;
        drop(turn);
        Ok(kaon_image::bundle::unpack(archive, blob, dir, owner)?)
    }

    fn fetch(&self, blob: &Blob, cache: &Library) -> Result<(), Fault> {
        let link =
            blobs::connect(&self.dial).map_err(|error| format!("can't reach the master at {error}"))?;
        let (mut master, mut upload) =
            (MasterSource { link, is_for_bundles: true }, cache.upload(blob.clone())?);
        let (mut content, mut piece) = (master.open(blob)?, vec![0; limits::BATCH_BYTES]);
        loop {
            match content.read(&mut piece) {
                Ok(0) => break,
                Ok(count) => upload.append(&piece[..count])?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    return Err(
                        "the master no longer has them; send the job, or start the service, again".into()
                    );
                }
                Err(error) => return Err(error.into()),
            }
        }
        upload.finish()?;
        tracing::info!(bytes = blob.bytes, "fetched a job's files");
        Ok(())
    }

    fn collect(&self, rest: Duration) {
        self.scratches.collect(rest);
        let cache = self.scratches.cache_dir().map(Library::new);
        if let Some(Err(error)) = cache.map(|cache| cache.collect_unused(self.config.keep.max(rest))) {
            tracing::warn!(%error, "can't delete unused files");
        }
    }
}
