//! Copies a cluster's state between etcd and a single master's directory, which is also the form of a backup.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use kaon_runtime::Access;
use kaon_runtime::state::{self, FileFault};

use super::keyspace::EtcdKeyspace;
use super::lease::EtcdLease;
use super::registry::{MasterRegistry, TIMEOUTS};
use super::{EtcdConfig, POLL_INTERVAL};
use crate::ServeError;
use crate::daemon::state_dir::{self, MasterFile, MemberFile};
use crate::store::rows::RowKind;
use crate::store::{
    DirectorySegmentStore, FencedStore, RedbStore, RowSegmentStore, SegmentStore, Store, StoreChange,
    StoreError,
};

/// What is copied at a time. It is one of etcd's transactions.
const BATCH_ROWS: usize = 120;
const BATCH_BYTES: usize = 768 << 10;
/// How long history is held for a backup that has died.
const BACKUP_LEASE: Duration = Duration::from_secs(30);
/// How long a backup waits for a moment between two commits.
const BACKUP_TIMEOUT: Duration = Duration::from_secs(60);

/// What was copied.
#[derive(Default)]
#[allow(missing_docs)]
pub struct CopiedBytes {
    /// Of jobs, services and tokens.
    pub row_bytes: u64,
    pub output_bytes: u64,
    /// The oldest, for which there was no room.
    pub output_bytes_left: u64,
}

/// Copies a single master's state into an etcd that has no cluster. The directory keeps it, but no longer serves it.
pub fn import(dir: &Path, etcd: &EtcdConfig) -> Result<CopiedBytes, ServeError> {
    let no_state = || {
        let hint = "name the --state-dir of a single master, or what `kaon etcd backup` made";
        refusal(format!("{} has no {}", dir.display(), state_dir::FILE), hint)
    };
    let MasterFile { epoch, secrets } = MasterFile::read(dir)?.ok_or_else(no_state)?;
    let _lock = state::lock(dir, state_dir::LOCK_FILE).map_err(|error| match error.cause {
        FileFault::Locked => {
            refusal(format!("a master is running on {}", dir.display()), "stop it first; its tasks go on")
        }
        _ => error.into(),
    })?;
    if MemberFile::read(dir)?.is_some() {
        let cause = format!("{} has moved into etcd already, so its own state is out of date", dir.display());
        return Err(refusal(cause, "import a backup, or delete its seat.toml to go back to that state"));
    }
    let mut source = RedbStore::open(&dir.join(state_dir::STORE_FILE), false)?;
    let (mut registry, mut bytes) = (MasterRegistry::new(etcd)?, 0);
    source.scan(&[], &[u8::MAX], &mut |key, value| {
        bytes += (key.len() + value.len()) as u64;
        Ok(true)
    })?;
    if bytes > etcd.quota_bytes / 2 {
        let cause = format!("its jobs take {} MiB, which is over half of etcd's quota", bytes >> 20);
        return Err(refusal(
            cause,
            "`kaon forget` some, or raise etcd's --quota-backend-bytes and give --etcd-quota",
        ));
    }
    let view = registry.read_snapshot().map_err(|error| etcd.failure(&error))?;
    let epoch = epoch.max(crate::store::last_epoch(&mut source)?).max(view.epoch.map_or(0, |it| it + 1));
    let check_free = |is_free: Result<bool, _>| match is_free.map_err(|error| etcd.failure(&error))? {
        true => Ok(()),
        false => Err(refusal(
            format!("{} has a cluster under {} already", etcd.name(), etcd.prefix),
            "give another --etcd-prefix, or stop its masters and delete its keys with `etcdctl del --prefix`",
        )),
    };
    check_free(registry.begin_import(&view, epoch))?;
    let mut target = FencedStore::new(EtcdKeyspace::new(etcd)?, epoch);
    let row_bytes = copy_rows(&mut source, &mut target).map_err(copy_failed)?;
    let mut output = DirectorySegmentStore(dir.join(state_dir::OUTPUT_DIR));
    let moved = copy_output(&mut output, &mut RowSegmentStore::new(target), etcd.max_output_bytes())
        .map_err(copy_failed)?;
    check_free(registry.end_import(&secrets, epoch))?;
    // Otherwise its master could start again, and lead beside the others. A backup has no access file.
    if dir.join(Access::ADMIN_FILE).exists() {
        MemberFile::take(dir, &secrets)?;
    }
    Ok(CopiedBytes { row_bytes, ..moved })
}

/// Makes a new directory of what etcd has at one moment. The cluster goes on meanwhile.
pub fn back_up(dir: &Path, etcd: &EtcdConfig) -> Result<CopiedBytes, ServeError> {
    if dir.symlink_metadata().is_ok() {
        return Err(refusal(format!("{} exists", dir.display()), "name a new directory"));
    }
    let (mut registry, lease) = (MasterRegistry::new(etcd)?, EtcdLease::keep(etcd, BACKUP_LEASE)?);
    let backup =
        snapshot(etcd, &mut registry, &lease).and_then(|(stored, store)| write_backup(dir, &stored, store));
    lease.revoke(&mut registry);
    backup
}

fn snapshot(
    etcd: &EtcdConfig,
    registry: &mut MasterRegistry,
    lease: &EtcdLease,
) -> Result<(MasterFile, FencedStore<EtcdKeyspace>), ServeError> {
    let (began, mut is_held) = (Instant::now(), false);
    loop {
        let view = registry.read_snapshot().map_err(|error| etcd.failure(&error))?;
        let Some((secrets, epoch)) = view.secrets.zip(view.epoch) else {
            return Err(refusal(
                format!("{} has no cluster under {}", etcd.name(), etcd.prefix),
                "check --etcd and --etcd-prefix",
            ));
        };
        // An etcd that is full grants no lease. Its history then stays as it is, and a backup is most needed.
        if is_held || began.elapsed() > TIMEOUTS.total {
            let mut keys = EtcdKeyspace::new(etcd)?;
            keys.revision = view.revision;
            let mut store = FencedStore::new(keys, epoch);
            if !store.has_unfinished_commit().map_err(copy_failed)? {
                return Ok((MasterFile { epoch, secrets }, store));
            } else if began.elapsed() > BACKUP_TIMEOUT {
                return Err(ServeError::Etcd(
                    "a large commit is unfinished".into(),
                    "start a master, which finishes it",
                ));
            }
        }
        match lease.id().filter(|_| !is_held) {
            Some(lease) => is_held = registry.hold_history(lease).is_ok(),
            None => std::thread::sleep(POLL_INTERVAL / 10),
        }
    }
}

/// The directory gets its name only once it is complete.
fn write_backup(
    dir: &Path,
    stored: &MasterFile,
    mut source: FencedStore<EtcdKeyspace>,
) -> Result<CopiedBytes, ServeError> {
    let parent = dir.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let cant_write = |error| {
        refusal(
            format!("can't make {}: {error}", dir.display()),
            "name a new directory in one that you may write",
        )
    };
    let draft = tempfile::Builder::new()
        .prefix(".kaon-")
        .permissions(Permissions::from_mode(0o700))
        .tempdir_in(parent);
    let draft = draft.map_err(cant_write)?;
    let copy = || {
        let row_bytes =
            copy_rows(&mut source, &mut RedbStore::open(&draft.path().join(state_dir::STORE_FILE), true)?)?;
        let mut output = DirectorySegmentStore(draft.path().join(state_dir::OUTPUT_DIR));
        // That makes its directory.
        output.list()?;
        Ok(CopiedBytes {
            row_bytes,
            ..copy_output(&mut RowSegmentStore::new(source), &mut output, u64::MAX)?
        })
    };
    let moved = copy().map_err(copy_failed)?;
    stored.write(draft.path())?;
    fs::rename(draft.path(), dir).and_then(|()| File::open(parent)?.sync_all()).map_err(cant_write)?;
    Ok(moved)
}

fn copy_rows(source: &mut dyn Store, target: &mut dyn Store) -> Result<u64, StoreError> {
    let (mut batch, mut bytes, mut total) = (Vec::new(), 0, 0);
    source.scan(&[], &RowKind::Piece.key(&[]), &mut |key, value| {
        if batch.len() == BATCH_ROWS || bytes + value.len() > BATCH_BYTES {
            target.commit(&std::mem::take(&mut batch))?;
            bytes = 0;
        }
        bytes += value.len();
        total += value.len() as u64;
        batch.push(StoreChange::Put(key.into(), value.into()));
        Ok(true)
    })?;
    target.commit(&batch).map(|()| total)
}

/// Copies the newest segments that fit.
fn copy_output(
    source: &mut dyn SegmentStore,
    target: &mut dyn SegmentStore,
    max_bytes: u64,
) -> Result<CopiedBytes, StoreError> {
    let (mut segments, mut moved) = (source.list()?, CopiedBytes::default());
    segments.sort_unstable();
    for (segment, size) in segments.into_iter().rev() {
        if moved.output_bytes_left > 0 || size > max_bytes - moved.output_bytes {
            moved.output_bytes_left += size;
            continue;
        }
        for offset in (0..size).step_by(BATCH_BYTES) {
            target.write(
                segment,
                offset,
                &source.read(segment, offset, BATCH_BYTES.min((size - offset) as usize))?,
            )?;
        }
        moved.output_bytes += size;
    }
    Ok(moved)
}

fn refusal(cause: String, hint: &str) -> ServeError {
    ServeError::Unfit(cause, hint.into())
}

fn copy_failed(error: StoreError) -> ServeError {
    ServeError::Etcd(format!("the copy was cut short, and can be made again: {error}"), error.hint)
}
