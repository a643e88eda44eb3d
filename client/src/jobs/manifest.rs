//! The record of a job's sent files, from which a retry tells what has changed, and sends them anew.

use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use kaon_image::Digest;
use kaon_schema::limits;

use crate::BadJob;

const PIECE_BYTES: u64 = 1 << 20;
/// The most that an entry has beside its path.
const ENTRY_BYTES: usize = 104;

/// Encoded, it is the directory, and then three fields for each path. A NUL ends each. The digest of a task's own file
/// comes after the task's index and a colon. An entry with no path says that those files were too many to record.
pub(super) struct SentFilesManifest {
    /// What the paths are relative to.
    pub dir: PathBuf,
    entries: Vec<SentPath>,
    pub lacks_task_files: bool,
}

/// A file or a folder as its user named it.
struct SentPath {
    path: PathBuf,
    /// Present if it is for one task.
    index: Option<u64>,
    digest: String,
    /// When anything in it had last changed, by its file system's clock. What has changed in a folder is newer.
    changed_ns: i128,
}

impl SentFilesManifest {
    /// Of paths in this process's directory, and encoded. It is empty for none.
    pub fn of_job(paths: &[PathBuf], task_files: &[(u64, PathBuf)]) -> Result<Vec<u8>, BadJob> {
        if paths.is_empty() && task_files.is_empty() {
            return Ok(Vec::new());
        }
        let are_absolute =
            paths.iter().chain(task_files.iter().map(|(_, path)| path)).all(|path| path.is_absolute());
        let dir =
            if are_absolute { "/".into() } else { std::env::current_dir().map_err(BadJob::NoDirectory)? };
        Self::of(&dir, paths, task_files)
    }

    /// Reads the files. The result is encoded.
    pub fn of(dir: &Path, paths: &[PathBuf], task_files: &[(u64, PathBuf)]) -> Result<Vec<u8>, BadJob> {
        let mut bytes = [dir.as_os_str().as_bytes(), b"\0"].concat();
        let size = |path: &Path| path.as_os_str().len() + ENTRY_BYTES;
        let all = paths.iter().chain(task_files.iter().map(|(_, path)| path));
        let fits = task_files.is_empty()
            || bytes.len() + all.map(|path| size(path)).sum::<usize>() <= limits::MANIFEST_BYTES;
        if !fits {
            bytes.extend([0, 0, b'0', 0]);
        }
        let own = task_files.iter().filter(|_| fits).map(|(index, path)| (format!("{index}:"), path));
        for (task, path) in paths.iter().map(|path| (String::new(), path)).chain(own) {
            let mut changed_ns = 0;
            let digest = digest(&dir.join(path), |_, found| changed_ns = changed_ns.max(change_time(found)))
                .map_err(|error| {
                    BadJob::Input(io::Error::other(format!("can't read {}: {error}", path.display())))
                })?;
            bytes.extend(path.as_os_str().as_bytes());
            bytes.extend(format!("\0{task}{digest}\0{changed_ns}\0").bytes());
        }
        if bytes.len() > limits::MANIFEST_BYTES {
            return Err(BadJob::Input(io::Error::other(
                "too many paths are sent one by one; send their folder",
            )));
        }
        Ok(bytes)
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let as_path = |bytes: &[u8]| PathBuf::from(OsStr::from_bytes(bytes));
        let fields = Vec::from_iter(bytes.strip_suffix(b"\0")?.split(|&byte| byte == 0));
        let (dir, rest) = fields.split_first()?;
        let entry = |&[path, digest, time]: &[&[u8]; 3]| {
            let (digest, time) = str::from_utf8(digest).ok().zip(str::from_utf8(time).ok())?;
            let (index, digest) =
                digest.split_once(':').map_or((None, digest), |(index, rest)| (index.parse().ok(), rest));
            Some(SentPath {
                path: as_path(path),
                index,
                digest: digest.into(),
                changed_ns: time.parse().ok()?,
            })
        };
        let mut entries: Vec<_> = rest.as_chunks().0.iter().map(entry).collect::<Option<_>>()?;
        let lacks_task_files = entries.extract_if(.., |entry| entry.digest.is_empty()).count() > 0;
        Some(Self { dir: as_path(dir), entries, lacks_task_files })
    }

    /// What all tasks share.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.entries.iter().filter(|entry| entry.index.is_none()).map(|entry| entry.path.clone()).collect()
    }

    /// Each task's own, with its index.
    pub fn task_files(&self) -> Vec<(u64, PathBuf)> {
        self.entries.iter().filter_map(|entry| Some((entry.index?, entry.path.clone()))).collect()
    }

    /// The paths that this process can't see, and so can't compare.
    pub fn missing(&self) -> impl Iterator<Item = PathBuf> {
        self.entries.iter().map(|entry| self.dir.join(&entry.path)).filter(|path| !path.exists())
    }

    /// The files that differ from those that were sent. A folder stands for what was deleted from it.
    pub fn changed(&self) -> Vec<PathBuf> {
        let mut changed = Vec::new();
        for SentPath { path, digest: sent, changed_ns, .. } in &self.entries {
            let (path, mut newer) = (self.dir.join(path), Vec::new());
            let note = |path: &Path, found: &Metadata| {
                if change_time(found) > *changed_ns && !found.is_dir() {
                    newer.push(path.components().collect());
                }
            };
            if path.exists() && !digest(&path, note).is_ok_and(|now| now == *sent) {
                changed.extend(if newer.is_empty() { vec![path.components().collect()] } else { newer });
            }
        }
        changed
    }
}

fn change_time(found: &Metadata) -> i128 {
    i128::from(found.ctime()) * 1_000_000_000 + i128::from(found.ctime_nsec())
}

/// Of all that is sent of a file or a folder: names, kinds, whether files are executable, and their content.
fn digest(top: &Path, mut visit: impl FnMut(&Path, &Metadata)) -> io::Result<String> {
    let (mut waiting, mut digest) = (vec![(top.to_owned(), fs::metadata(top)?)], String::new());
    let mut add = |bytes: &[u8]| digest = Digest::of((Digest::of(bytes).hex() + &digest).as_bytes()).hex();
    let mut piece = Vec::new();
    while let Some((path, found)) = waiting.pop() {
        visit(&path, &found);
        add(path.as_os_str().as_bytes());
        add(&(found.mode() & 0o170_100).to_le_bytes());
        if found.is_symlink() {
            add(fs::read_link(&path)?.as_os_str().as_bytes());
        } else if found.is_dir() {
            let mut children = fs::read_dir(&path)?.collect::<io::Result<Vec<_>>>()?;
            children.sort_by_cached_key(|child| std::cmp::Reverse(child.file_name()));
            for child in children {
                waiting.push((child.path(), child.metadata()?));
            }
        } else if found.is_file() {
            let mut file = File::open(&path)?.take(found.len());
            while file.by_ref().take(PIECE_BYTES).read_to_end(&mut piece)? > 0 {
                add(&piece);
                piece.clear();
            }
        }
    }
    Ok(digest)
}
