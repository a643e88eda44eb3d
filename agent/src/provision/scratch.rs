//! Scratch folders: where tasks start, among files that were put there for them. Accounts have to reach them by their
//! paths, so they are not in the state directory.
//!
//! ```text
//! kaon-scratch-RANDOM/   the agent's, and locked while it runs
//!   cache/               what folders are filled from
//!   values/              the values that don't fit in the store's memory
//!   N/lock               locked by each launcher that uses the folder
//!   N/own/               its owner's alone
//!   N/own/files/         the folder
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, lchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_runtime::saved::{As, Descriptor, Same};
use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::ProvisionError;
use super::removal::remove_tree;

const PREFIX: &str = "kaon-scratch-";

/// A user and a group, where a folder is not the agent's own.
pub(super) type FolderOwner = Option<(u32, u32)>;

pub(super) struct ScratchPaths {
    pub files: PathBuf,
    /// A launcher locks this file for as long as it uses the folder.
    pub lock: PathBuf,
}

struct ScratchFolder {
    dir: PathBuf,
    /// When it was last used. Absent until it is filled.
    used: Mutex<Option<Instant>>,
    /// The least time that it is kept after that.
    retention: Duration,
    /// It can be read while `used` is locked, as that is during the filling.
    is_filled: AtomicBool,
}

/// What an agent hands on in a reload. A folder that is still being filled is left out, and is made again.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct SavedScratch {
    #[serde(with = "As::<Option<(Same, Descriptor)>>")]
    base: Option<(OsString, Arc<OwnedFd>)>,
    /// Each has its path and its retention.
    folders: BTreeMap<String, (OsString, Duration)>,
    last_number: u64,
}

/// While this lives, no folder is added or deleted.
pub(crate) struct FrozenScratch<'a>(MutexGuard<'a, ScratchState>);

impl FrozenScratch<'_> {
    pub fn save(&self) -> SavedScratch {
        let filled = self.0.folders.iter().filter(|(_, folder)| folder.is_filled.load(Ordering::Acquire));
        SavedScratch {
            base: self.0.base.clone().map(|(path, lock)| (path.into(), lock)),
            folders: filled.map(|(key, it)| (key.clone(), (it.dir.clone().into(), it.retention))).collect(),
            last_number: self.0.last_number,
        }
    }
}

#[derive(Default)]
struct ScratchState {
    /// Made when it is first needed.
    base: Option<(PathBuf, Arc<OwnedFd>)>,
    folders: BTreeMap<String, Arc<ScratchFolder>>,
    last_number: u64,
    has_swept: bool,
    is_closed: bool,
}

pub(crate) struct ScratchFolders {
    parent: PathBuf,
    state: Mutex<ScratchState>,
}

impl ScratchFolders {
    pub(super) fn new(parent: &Path, SavedScratch { base, folders, last_number }: SavedScratch) -> Self {
        let restore = |(key, (dir, retention)): (String, (OsString, Duration))| {
            let (used, is_filled) = (Mutex::new(Some(Instant::now())), AtomicBool::new(true));
            (key, Arc::new(ScratchFolder { dir: dir.into(), used, retention, is_filled }))
        };
        let (base, folders) =
            (base.map(|(path, lock)| (path.into(), lock)), folders.into_iter().map(restore).collect());
        Self {
            parent: std::path::absolute(parent).unwrap_or_else(|_| parent.into()),
            state: Mutex::new(ScratchState { base, folders, last_number, ..ScratchState::default() }),
        }
    }

    pub fn freeze(&self) -> FrozenScratch<'_> {
        FrozenScratch(self.state())
    }

    /// Finds or makes the folder of this key. A new one is given to `fill` while nobody else can reach it.
    pub(super) fn provide(
        &self,
        key: String,
        owner: FolderOwner,
        retention: Duration,
        fill: impl FnOnce(&Path) -> Result<(), ProvisionError>,
    ) -> Result<ScratchPaths, ProvisionError> {
        let cant = |cause| {
            format!(
                "can't make a folder in {}: {cause}; give the agent a --scratch-dir",
                self.parent.display()
            )
        };
        let folder = self.folder(key, retention).map_err(cant)?;
        let (own, lock) = (folder.dir.join("own"), folder.dir.join("lock"));
        let (files, mut used) = (own.join("files"), locked(&folder.used));
        if used.is_none() {
            let make = || {
                make_dir(&folder.dir, 0o711).and_then(|()| make_dir(&own, 0o700))?;
                File::options().write(true).create_new(true).mode(0o600).open(&lock)?;
                make_dir(&files, 0o700)
            };
            let give =
                |(uid, gid)| [&files, &own].into_iter().try_for_each(|it| lchown(it, Some(uid), Some(gid)));
            let made = make().map_err(|cause| cant(cause).into()).and_then(|()| fill(&files));
            made.and_then(|()| Ok(owner.map_or(Ok(()), give)?)).inspect_err(|_| remove(&folder.dir))?;
        }
        *used = Some(Instant::now());
        folder.is_filled.store(true, Ordering::Release);
        Ok(ScratchPaths { files, lock })
    }

    /// Where fetched bundles are kept. There is no such place before the first folder is made.
    pub(super) fn cache_dir(&self) -> Option<PathBuf> {
        self.state().base.as_ref().map(|(base, _)| base.join("cache"))
    }

    /// Where the store of values spills. Only the agent can reach it.
    pub fn spill_dir(&self) -> io::Result<PathBuf> {
        let dir = self.base(&mut self.state())?.join("values");
        DirBuilder::new().mode(0o700).recursive(true).create(&dir).map(|()| dir)
    }

    /// Deletes the folders that no launcher has held for that long. The first call also deletes what killed agents left.
    pub(super) fn collect(&self, unused_for: Duration) {
        let is_unused = |_: &String, folder: &mut Arc<ScratchFolder>| {
            // One that is being provided has another holder.
            let Some(ScratchFolder { dir, used, retention, .. }) = Arc::get_mut(folder) else { return false };
            let used = used.get_mut().unwrap_or_else(PoisonError::into_inner);
            if File::open(dir.join("lock")).is_ok_and(|lock| lock.try_lock().is_err()) {
                *used = Some(Instant::now());
            }
            used.is_none_or(|used| used.elapsed() >= unused_for.max(*retention))
        };
        let mut state = self.state();
        let unused = Vec::from_iter(state.folders.extract_if(.., is_unused));
        let has_swept = std::mem::replace(&mut state.has_swept, true);
        drop(state);
        for (_, folder) in unused {
            remove(&folder.dir);
        }
        if !has_swept {
            self.remove_unlisted();
            self.sweep();
        }
    }

    /// Deletes every folder. No task may be running.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        if let Some((base, _)) = state.base.take() {
            remove(&base);
        }
    }

    /// Something that tidies `/tmp` may have deleted the agent's directory, and anyone may then have taken its name.
    fn state(&self) -> MutexGuard<'_, ScratchState> {
        let mut state = locked(&self.state);
        let inode = |found: rustix::fs::Stat| (found.st_dev, found.st_ino);
        let is_gone = |(path, held): &mut (PathBuf, Arc<OwnedFd>)| {
            rustix::fs::lstat(&*path).map(inode).ok() != rustix::fs::fstat(held).map(inode).ok()
        };
        if state.base.take_if(is_gone).is_some() {
            state.folders.clear();
        }
        state
    }

    fn folder(&self, key: String, retention: Duration) -> io::Result<Arc<ScratchFolder>> {
        let state = &mut *self.state();
        let base = self.base(state)?;
        state.last_number += 1;
        let new = || {
            Arc::new(ScratchFolder {
                dir: base.join(state.last_number.to_string()),
                used: Mutex::default(),
                retention,
                is_filled: AtomicBool::new(false),
            })
        };
        Ok(state.folders.entry(key).or_insert_with(new).clone())
    }

    fn base(&self, state: &mut ScratchState) -> io::Result<PathBuf> {
        match &mut state.base {
            _ if state.is_closed => Err(io::Error::other("the agent is stopping")),
            Some((base, _)) => Ok(base.clone()),
            none => Ok(none.insert(self.make_base()?).0.clone()),
        }
    }

    /// It gets its name only once it is locked, so that no other agent's sweep takes it.
    fn make_base(&self) -> io::Result<(PathBuf, Arc<OwnedFd>)> {
        let name = format!("{PREFIX}{}", kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>()));
        let parent = self.safe_parent()?;
        let (draft, base) = (parent.join(format!(".{name}")), parent.join(name));
        make_dir(&draft, 0o711)?;
        let lock = File::open(&draft)?;
        lock.lock()?;
        fs::rename(draft, &base).map(|()| (base, Arc::new(lock.into())))
    }

    /// Root writes and deletes below it by path, so no other account may be able to swap a directory on the way.
    fn safe_parent(&self) -> io::Result<PathBuf> {
        let parent = self.parent.canonicalize()?;
        for dir in parent.ancestors().filter(|_| rustix::process::geteuid().is_root()) {
            let found = dir.metadata()?;
            if found.uid() != 0 || (found.mode() & 0o022 != 0 && found.mode() & libc::S_ISVTX == 0) {
                return Err(io::Error::other(format!(
                    "others than root can rename what is in {}",
                    dir.display()
                )));
            }
        }
        Ok(parent)
    }

    /// Deletes the folders that were being filled or deleted when the agent reloaded.
    fn remove_unlisted(&self) {
        let state = self.state();
        let Some((base, _)) = state.base.clone() else { return };
        let listed = BTreeSet::from_iter(state.folders.values().map(|folder| folder.dir.clone()));
        let last_number = state.last_number;
        drop(state);
        for entry in fs::read_dir(base).into_iter().flatten().flatten() {
            let number = entry.file_name().to_str().and_then(|name| name.parse::<u64>().ok());
            if number.is_some_and(|number| number <= last_number) && !listed.contains(&entry.path()) {
                remove(&entry.path());
            }
        }
    }

    fn sweep(&self) {
        let is_ours = |found: fs::Metadata| {
            found.is_dir()
                && found.uid() == rustix::process::geteuid().as_raw()
                && found.mode() & 0o777 == 0o711
        };
        for entry in self.safe_parent().and_then(fs::read_dir).into_iter().flatten().flatten() {
            if entry.file_name().as_bytes().starts_with(PREFIX.as_bytes())
                && entry.metadata().is_ok_and(is_ours)
                && let Ok(lock) = File::open(entry.path())
                && lock.try_lock().is_ok()
            {
                remove(&entry.path());
            }
        }
    }
}

/// The temporary directory, unless its files would take memory and another's would not.
pub(super) fn default_parent() -> PathBuf {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    let is_in_memory =
        |dir: &Path| rustix::fs::statfs(dir).is_ok_and(|it| matches!(it.f_type as u32, TMPFS | RAMFS));
    let is_usable = |dir: &&Path| !is_in_memory(dir) && rustix::fs::access(*dir, Access::WRITE_OK).is_ok();
    let temporary = std::env::temp_dir();
    if !is_in_memory(&temporary) {
        return temporary;
    }
    ["/var/tmp", "/tmp"].into_iter().map(Path::new).find(is_usable).map_or(temporary, PathBuf::from)
}

/// With this mode, whatever the umask.
fn make_dir(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().mode(mode).create(path)?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn remove(dir: &Path) {
    if let Some(error) = remove_tree(dir).err().filter(|_| dir.exists()) {
        tracing::warn!(%error, "can't delete {}", dir.display());
    }
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
