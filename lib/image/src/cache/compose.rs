//! Writes a composed tree as a directory of hard links. Each call names one new entry in a directory that was
//! just made, so no link is ever followed.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use super::{inode, unpack};
use crate::error::{OnDisk, PartError};
use crate::layer::FileAttributes;
use crate::tree::{DirId, FileTree, Origin, ROOT, TreeNode};

/// `layers` are the directories of the tree's layers, in order. Scratch files are left beside `root`.
pub(super) fn write(tree: &FileTree, layers: &[PathBuf], root: &Path) -> Result<(), PartError> {
    let dir = make_dir(CWD, root.as_os_str().as_encoded_bytes()).on_disk(root)?;
    RootWriter { tree, layers, root, copies_by_origin: HashMap::new(), copies: 0 }.fill(ROOT, &dir, b"")
}

struct RootWriter<'a> {
    tree: &'a FileTree,
    layers: &'a [PathBuf],
    root: &'a Path,
    /// Copies of the inodes that can take no more links.
    copies_by_origin: HashMap<Origin, PathBuf>,
    copies: usize,
}

impl RootWriter<'_> {
    fn fill(&mut self, id: DirId, dir: &OwnedFd, path: &[u8]) -> Result<(), PartError> {
        for (name, child) in &self.tree.dir(id).children {
            match child.node {
                TreeNode::Dir(below) => {
                    self.fill(below, &make_dir(dir, name).on_disk(self.root)?, &[path, name, b"/"].concat())?;
                }
                TreeNode::File(origin) | TreeNode::Fifo(origin) | TreeNode::Symlink(origin, _) => {
                    self.link(origin, dir, name)?;
                }
                TreeNode::Device => {}
            }
        }
        // Last, because each new child would change the time.
        let implied = FileAttributes { mode: 0o755, ..FileAttributes::default() };
        let attributes = self.tree.dir(id).attributes.as_ref().unwrap_or(&implied);
        inode::set_on_open(dir, attributes, true).map_err(|errno| inode::failure(errno, path, self.root))
    }

    /// ext4 allows an inode 65,000 links, and each root over a BusyBox takes some 400 of one.
    fn link(&mut self, origin: Origin, dir: &OwnedFd, name: &[u8]) -> Result<(), PartError> {
        let layer = &self.layers[origin.layer];
        let own = unpack::inode_path(layer, origin.change);
        let link = |inode: &Path| fs::linkat(CWD, inode, dir, name, AtFlags::empty());
        match link(self.copies_by_origin.get(&origin).unwrap_or(&own)) {
            Err(Errno::MLINK) => {}
            outcome => return Ok(outcome.on_disk(&own)?),
        }
        self.copies += 1;
        let copy = self.root.with_extension(self.copies.to_string());
        unpack::duplicate(layer, origin.change, &copy)?;
        link(&copy).on_disk(&copy)?;
        self.copies_by_origin.insert(origin, copy);
        Ok(())
    }
}

fn make_dir(parent: impl std::os::fd::AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    fs::mkdirat(&parent, name, Mode::RWXU)?;
    fs::openat(&parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
