//! Makes, reads and deletes one task's folder. All of it blocks, and runs on a thread of the pool.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use kaon_image::bundle::{Packer, Unpacker};
use kaon_schema::message::Task;

use super::globs::{self, FileStamps};
use crate::environment::ProcessIdentity;
use crate::process::assignment::Assignment;

pub(super) struct FolderPlan {
    /// It is beside the job's folder.
    pub path: PathBuf,
    /// Absent if the job's folder is empty.
    job_folder: Option<PathBuf>,
    account: Option<ProcessIdentity>,
    /// An image may name any user. The folder above keeps others out.
    folder_mode: u32,
    globs: Vec<Vec<u8>>,
    folders: Vec<Vec<u8>>,
}

impl FolderPlan {
    pub fn new(assignment: &Assignment, task: &Task) -> Self {
        let template = &assignment.template;
        let job_folder = Path::new(OsStr::from_bytes(assignment.scratch_to_copy().unwrap_or_default()));
        let (filling, mut globs) = (template.filling(task.index, &task.input, task.slot), Vec::new());
        for word in &template.returns {
            filling.for_each_line(word, |filling| globs.push(word.expanded_as_glob(filling)));
        }
        let has_files = template.bundle.is_some() || template.earlier_steps.iter().any(|step| !step.by_index);
        let account = assignment.account().map(|account| (**account).clone());
        Self {
            path: job_folder.with_file_name(kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>())),
            job_folder: has_files.then(|| job_folder.into()),
            folder_mode: if template.container.is_some() && account.is_none() { 0o777 } else { 0o755 },
            account,
            globs,
            folders: template.return_folders.iter().map(|word| word.text.clone()).collect(),
        }
    }

    /// Makes the folder, with the job's files and then what the tars hold. Returns what its globs match.
    pub fn make(&self, tars: impl Iterator<Item = impl Read>) -> Result<FileStamps, String> {
        let cant = |error: io::Error| format!("can't make its scratch folder: {error}");
        self.take_rights().and_then(|()| self.make_folder(&self.path)).map_err(cant)?;
        if let Some(job_folder) = &self.job_folder {
            self.copy_files(job_folder).map_err(cant)?;
        }
        for tar in tars {
            let mut unpacker = Unpacker::new(&self.path, None);
            unpacker.folder_mode = self.folder_mode;
            unpacker.add(tar).map_err(|error| format!("can't unpack its files: {error}"))?;
        }
        for folder in &self.folders {
            let mut path = self.path.clone();
            for name in globs::names_of(folder)? {
                path.push(OsStr::from_bytes(name));
                match path.symlink_metadata() {
                    Ok(found) if found.is_dir() => {}
                    Ok(_) => break,
                    Err(_) => self.make_folder(&path).map_err(cant)?,
                }
            }
        }
        globs::stamps(&self.path, &self.globs)
    }

    /// The next piece of the tar of the files that the task returns. Without a packer, it is the first.
    pub fn pack(
        &self,
        packer: Option<Box<Packer>>,
        earlier: &FileStamps,
        most: usize,
    ) -> Result<(Vec<u8>, Box<Packer>), String> {
        self.take_rights().map_err(|error| format!("can't read its files: {error}"))?;
        let mut packer = match packer {
            Some(packer) => packer,
            None => {
                let names = globs::made(&self.path, &self.globs, earlier)?;
                Box::new(Packer::of_made(&self.path, names).map_err(|error| error.to_string())?)
            }
        };
        Ok((packer.next_piece(most).map_err(|error| error.to_string())?, packer))
    }

    pub fn remove(&self) {
        let _ = self.take_rights().and_then(|()| fs::remove_dir_all(&self.path));
    }

    fn make_folder(&self, path: &Path) -> io::Result<()> {
        fs::create_dir(path)?;
        fs::set_permissions(path, Permissions::from_mode(self.folder_mode))
    }

    fn copy_files(&self, job_folder: &Path) -> io::Result<()> {
        let mut waiting = vec![(job_folder.to_owned(), self.path.clone())];
        while let Some((from, to)) = waiting.pop() {
            for entry in fs::read_dir(from)? {
                let entry = entry?;
                let (source, target, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
                if kind.is_dir() {
                    self.make_folder(&target)?;
                    waiting.push((source, target));
                } else if kind.is_symlink() {
                    std::os::unix::fs::symlink(fs::read_link(source)?, target)?;
                } else {
                    copy_file(&source, &target)?;
                }
            }
        }
        Ok(())
    }

    /// Gives this thread the account's rights to files, or else the launcher's own, until it is next called.
    #[allow(unsafe_code)]
    fn take_rights(&self) -> io::Result<()> {
        if !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        let own_gid = rustix::process::getegid().as_raw();
        let (uid, gid) = self.account.as_ref().map_or((0, own_gid), |account| (account.uid, account.gid));
        // SAFETY: the pointer is to that many ids. Unlike the C library's `setgroups`, these change only this thread.
        let has_them = unsafe {
            let has_groups = self.account.as_ref().is_none_or(|ProcessIdentity { groups, .. }| {
                libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) == 0
            });
            // Each returns the id that the thread had before, whether or not it fails.
            libc::setfsgid(gid);
            libc::setfsuid(uid);
            has_groups && (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32) == (uid, gid)
        };
        if has_them { Ok(()) } else { Err(io::Error::other("the agent needs CAP_SETUID and CAP_SETGID")) }
    }
}

/// A hard link would let one task's write reach the others. The kernel shares the blocks where the file system can.
fn copy_file(source: &Path, target: &Path) -> io::Result<()> {
    fs::copy(source, target)?;
    // That time is in the past, so a task's write changes it however coarse the clock is.
    fs::File::open(target)?.set_modified(source.metadata()?.modified()?)
}
