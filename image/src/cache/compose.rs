//! Writes a composed tree as a directory of hard links. Each call names one new entry in a directory that was
//! just made, so no link is ever followed.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};

use super::{inode, unpack};
use crate::error::{OnDisk, Stop};
use crate::layer::Attributes;
use crate::tree::{DirId, Node, ROOT, Tree};

/// `layers` are the directories of the tree's layers, in order.
pub(super) fn write(tree: &Tree, layers: &[PathBuf], root: &Path) -> Result<(), Stop> {
    let dir = make_dir(CWD, root.as_os_str().as_encoded_bytes()).on_disk(root)?;
    Writer { tree, layers, root }.fill(ROOT, &dir, b"")
}

struct Writer<'a> {
    tree: &'a Tree,
    layers: &'a [PathBuf],
    root: &'a Path,
}

impl Writer<'_> {
    fn fill(&self, id: DirId, dir: &OwnedFd, path: &[u8]) -> Result<(), Stop> {
        for (name, child) in &self.tree.dir(id).children {
            match child.node {
                Node::Dir(below) => {
                    self.fill(below, &make_dir(dir, name).on_disk(self.root)?, &[path, name, b"/"].concat())?;
                }
                Node::File(origin) | Node::Fifo(origin) | Node::Symlink(origin, _) => {
                    let inode = unpack::inode_path(&self.layers[origin.layer], origin.change);
                    fs::linkat(CWD, &inode, dir, &name[..], AtFlags::empty()).on_disk(&inode)?;
                }
                Node::Device => {}
            }
        }
        // Last, because each new child would change the time.
        let implied = Attributes { mode: 0o755, ..Attributes::default() };
        let attributes = self.tree.dir(id).attributes.as_ref().unwrap_or(&implied);
        inode::set_on_open(dir, attributes, true).map_err(|errno| inode::failure(errno, path, self.root))
    }
}

fn make_dir(parent: impl std::os::fd::AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    fs::mkdirat(&parent, name, Mode::RWXU)?;
    fs::openat(&parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}
