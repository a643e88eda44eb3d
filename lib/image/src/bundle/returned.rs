//! Puts the files that tasks return in a user's directory. Each is written under a temporary name, and all of a task's
//! get their names once its whole tar has been read.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::pack::stays_inside;
use super::unpack::{NO_FILE, NO_FOLDER, write_content};
use crate::error::{OnDisk, PartError};
use crate::layer::{self, ChangeKind, FileContent, LayerChange};
use crate::{ImageError, ImageFault};

/// The files that one job's tasks have returned so far.
pub struct ReturnedFiles {
    /// It has no link in it.
    dir: PathBuf,
    /// The index of the task that returned each.
    tasks: HashMap<PathBuf, u64>,
}

/// One task's files, before they get their names.
#[derive(Default)]
struct StagedFiles {
    /// Where each folder of the tar is, relative to the directory and with no link in it.
    folders: HashMap<PathBuf, PathBuf>,
    files: Vec<(TempPath, PathBuf)>,
}

impl ReturnedFiles {
    /// For this directory, which must exist.
    pub fn new(dir: &Path) -> io::Result<Self> {
        Ok(Self { dir: dir.canonicalize()?, tasks: HashMap::new() })
    }

    /// The directory.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Adds the tar of the task of this index, and returns the paths of its files in the directory. They replace what is
    /// there, unless another task has returned that.
    pub fn add(&mut self, index: u64, tar: impl Read) -> Result<Vec<PathBuf>, ImageError> {
        let mut staged = StagedFiles::default();
        staged.folders.insert(PathBuf::new(), PathBuf::new());
        layer::walk(tar, &mut |change, content| self.stage(&change, content, &mut staged))
            .map_err(|stop| stop.at("its files"))?;
        let mut names = Vec::new();
        for (temporary, name) in staged.files {
            temporary.persist(self.dir.join(&name)).map_err(|failed| failed.error).on_disk(&name)?;
            self.tasks.insert(name.clone(), index);
            names.push(name);
        }
        Ok(names)
    }

    fn stage(
        &self,
        change: &LayerChange,
        content: FileContent<'_>,
        staged: &mut StagedFiles,
    ) -> Result<(), PartError> {
        let refuse = |why: &str| Err(ImageFault::in_entry(&change.path, why).into());
        let name = Path::new(OsStr::from_bytes(&change.path));
        let Some((parent, last)) = name.parent().zip(name.file_name()) else { return Ok(()) };
        let Some(parent) = staged.folders.get(parent) else { return refuse(NO_FOLDER) };
        let (folder, real_name) = (self.dir.join(parent), parent.join(last));
        let path = folder.join(last);
        let found = path.symlink_metadata().ok();
        if matches!(change.kind, ChangeKind::Directory) {
            if !found.is_some_and(|found| found.is_dir()) && !path.is_dir() {
                fs::create_dir(&path)
                    .or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })
                    .on_disk(name)?;
            }
            let real = if path.is_symlink() { path.canonicalize().on_disk(name)? } else { path };
            let Ok(real) = real.strip_prefix(&self.dir) else {
                return refuse(
                    "here it is a link that leads out of this directory; return to another folder",
                );
            };
            staged.folders.insert(name.into(), real.into());
            return Ok(());
        }
        if let Some(other) = self.tasks.get(&real_name) {
            return refuse(&format!(
                "task {other} has returned it too; give each task's file a name of its own"
            ));
        }
        if found.is_some_and(|found| found.is_dir()) {
            return refuse("here it is a folder; remove that, or give the file another name");
        }
        let mut builder = tempfile::Builder::new();
        builder.prefix(".kaon-");
        let temporary = match &change.kind {
            &ChangeKind::File { bytes } => {
                let mode = change.attributes.mode & widest_mode(&path);
                builder.permissions(Permissions::from_mode(mode));
                let file = builder.tempfile_in(&folder).on_disk(name)?;
                write_content(file.as_file(), name, content, bytes)?;
                file.into_temp_path()
            }
            ChangeKind::Symlink { target }
                if stays_inside(&real_name, OsStr::from_bytes(target).as_ref()) =>
            {
                builder
                    .make_in(&folder, |path| symlink(OsStr::from_bytes(target), path))
                    .on_disk(name)?
                    .into_temp_path()
            }
            ChangeKind::Symlink { .. } => return refuse("it is a link that may lead out of this directory"),
            _ => return refuse(NO_FILE),
        };
        staged.files.push((temporary, real_name));
        Ok(())
    }
}

/// The permissions that a file may have in place of the one at this path. Those who may read a plain file may also run it
/// once a task has made it a program.
fn widest_mode(path: &Path) -> u32 {
    let mode = path.metadata().map_or(0o777, |found| found.permissions().mode() & 0o777);
    if mode & 0o100 == 0 { mode | ((mode & 0o444) >> 2) } else { mode }
}

#[cfg(test)]
mod tests {
    use kaon_testbed::images::Layer;

    use super::*;

    fn names(dir: &Path) -> Vec<String> {
        let mut names = Vec::from_iter(
            fs::read_dir(dir).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap()),
        );
        names.sort();
        names
    }

    #[test]
    fn a_bad_tar_leaves_no_file_inside_or_outside() {
        let top = tempfile::tempdir().unwrap();
        let inside = top.path().join("inside");
        fs::create_dir(&inside).unwrap();
        symlink("..", inside.join("up")).unwrap();
        let good = || Layer::new().file("good", "x");
        let cut = good().file("long", "x".repeat(2000)).tar()[..2048].to_vec();
        let behind_link = good().symlink("l", ".").file("l/file", "x").tar();
        for tar in
            [cut, behind_link, good().dir("up").file("up/file", "x").tar(), good().symlink("l", "..").tar()]
        {
            assert!(ReturnedFiles::new(&inside).unwrap().add(0, &tar[..]).is_err());
            assert_eq!([names(top.path()), names(&inside)], [["inside"], ["up"]]);
        }
    }
}
