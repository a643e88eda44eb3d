//! Composes layers in memory. Every path and link is resolved here and never by the kernel, so no layer can
//! reach outside its root.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::error::quoted;
use crate::layer::{ChangeKind, EntryBudget, FileAttributes, LayerChange, clean};
use crate::{ImageFault, limits};

/// The kernel's own limit on the links in one path.
const MOST_LINKS: usize = 40;
const MOST_STEPS: usize = 1024;

/// A directory's index in a tree.
pub(crate) type DirId = usize;
pub(crate) const ROOT: DirId = 0;

pub(crate) struct FileTree {
    /// Deleted directories remain in this list, but are unreachable.
    dirs: Vec<Dir>,
    /// How many layers have been begun, which is the number of the one being applied.
    layers: usize,
    budget: EntryBudget,
}

#[derive(Default)]
pub(crate) struct Dir {
    /// Absent if the directory has no entry of its own, and is only implied by a path below it.
    pub attributes: Option<FileAttributes>,
    /// No name is empty, `.` or `..`, and none has a slash.
    pub children: BTreeMap<Vec<u8>, DirChild>,
    /// The last layer that made this directory opaque, hiding what lower layers had in it.
    cleared_by: usize,
}

pub(crate) struct DirChild {
    pub node: TreeNode,
    /// The last layer that put something at or below it. That layer's whiteouts spare it.
    touched_by: usize,
}

#[derive(Clone)]
#[cfg_attr(not(feature = "cache"), allow(dead_code))]
pub(crate) enum TreeNode {
    Dir(DirId),
    File(Origin),
    Fifo(Origin),
    Symlink(Origin, std::rc::Rc<[u8]>),
    Device,
}

/// The change that made an inode. Both numbers start at zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Origin {
    pub layer: usize,
    pub change: usize,
}

/// A path without links: each name, and the directory that it is, if it is one.
type ResolvedPath = Vec<(Vec<u8>, Option<DirId>)>;

impl Default for FileTree {
    fn default() -> FileTree {
        FileTree { dirs: vec![Dir::default()], layers: 0, budget: EntryBudget::default() }
    }
}

impl FileTree {
    /// Puts a layer on top.
    pub fn apply(&mut self, changes: &[LayerChange]) -> Result<(), ImageFault> {
        self.layers += 1;
        for (place, change) in changes.iter().enumerate() {
            self.budget.charge(change)?;
            self.change(change, Origin { layer: self.layers - 1, change: place }).map_err(
                |fault| match fault {
                    ImageFault::Unsupported(why) => ImageFault::in_entry(&change.path, why),
                    fault => fault,
                },
            )?;
        }
        Ok(())
    }

    /// Makes the directory in which the image's process starts, if no layer has.
    pub fn make_working_dir(&mut self, path: &str) -> Result<(), ImageFault> {
        let mut make = || {
            let trail = self.resolve(path.as_bytes())?;
            match trail.iter().position(|(_, dir)| dir.is_none()) {
                Some(end) if self.node_at(&trail[..=end]).is_some() => Err(refusal("a file is in its way")),
                _ => self.make_dirs(trail),
            }
        };
        let unusable = |fault| ImageFault::Unsupported(format!("its WorkingDir {}: {fault}", quoted(path)));
        make().map(drop).map_err(unusable)
    }

    #[cfg(feature = "cache")]
    pub fn dir(&self, id: DirId) -> &Dir {
        &self.dirs[id]
    }

    /// The regular file that `path` leads to.
    #[cfg(feature = "cache")]
    pub fn file(&self, path: &str) -> Option<Origin> {
        match self.node_at(&self.resolve(path.as_bytes()).ok()?)? {
            TreeNode::File(origin) => Some(*origin),
            _ => None,
        }
    }

    fn change(&mut self, change: &LayerChange, origin: Origin) -> Result<(), ImageFault> {
        let (parent, name) = split(&change.path);
        let node = match &change.kind {
            ChangeKind::Opaque => {
                if let Some(dir) = end_of(&self.resolve(&change.path)?) {
                    self.clear(dir);
                }
                return Ok(());
            }
            ChangeKind::Whiteout => {
                if let Some(dir) = end_of(&self.resolve(parent)?) {
                    self.hide(dir, name);
                }
                return Ok(());
            }
            ChangeKind::Directory => {
                let trail = self.resolve(parent)?;
                limits::PATH_DEPTH.check(trail.len() + 1)?;
                let parent = self.make_dirs(trail)?;
                let dir = if name.is_empty() { ROOT } else { self.keep_dir(parent, name.into())? };
                self.dirs[dir].attributes = Some(change.attributes.clone());
                return Ok(());
            }
            ChangeKind::File { .. } => TreeNode::File(origin),
            ChangeKind::Fifo => TreeNode::Fifo(origin),
            ChangeKind::Device => TreeNode::Device,
            ChangeKind::Symlink { target } => TreeNode::Symlink(origin, target[..].into()),
            ChangeKind::HardLink { target } => {
                let (parent, name) = split(target);
                match end_of(&self.resolve(parent)?).and_then(|dir| self.dirs[dir].children.get(name)) {
                    Some(DirChild { node: TreeNode::Dir(_), .. }) | None => {
                        return Err(refusal(&format!(
                            "it links to {}, which is no file in the image",
                            quoted(target)
                        )));
                    }
                    Some(child) => child.node.clone(),
                }
            }
        };
        if name.is_empty() {
            return Err(refusal("the root can only be a directory"));
        }
        let dir = self.make_dirs(self.resolve(parent)?)?;
        self.dirs[dir].children.insert(name.into(), DirChild { node, touched_by: self.layers });
        Ok(())
    }

    /// Follows every link in `path`, as a process would if this tree were its root.
    fn resolve(&self, path: &[u8]) -> Result<ResolvedPath, ImageFault> {
        let (mut trail, mut links) = (ResolvedPath::new(), 0);
        let mut ahead: Vec<&[u8]> = path.rsplit(|byte| *byte == b'/').collect();
        for _ in 0..MOST_STEPS {
            match ahead.pop() {
                None => return Ok(trail),
                Some(b"" | b".") => {}
                Some(b"..") => _ = trail.pop(),
                Some(name) => match end_of(&trail).and_then(|dir| self.dirs[dir].children.get(name)) {
                    Some(DirChild { node: TreeNode::Symlink(..), .. }) if links == MOST_LINKS => break,
                    Some(DirChild { node: TreeNode::Symlink(_, target), .. }) => {
                        links += 1;
                        if target.starts_with(b"/") {
                            trail.clear();
                        }
                        ahead.extend(target.rsplit(|byte| *byte == b'/'));
                    }
                    Some(DirChild { node: TreeNode::Dir(dir), .. }) => trail.push((name.into(), Some(*dir))),
                    _ => trail.push((clean(name).map_err(refusal)?, None)),
                },
            }
        }
        Err(refusal("its path has too many symbolic links"))
    }

    fn node_at(&self, trail: &[(Vec<u8>, Option<DirId>)]) -> Option<&TreeNode> {
        let ((name, _), above) = trail.split_last()?;
        Some(&self.dirs[end_of(above)?].children.get(name)?.node)
    }

    /// Creates the missing directories of `trail`. As in an overlay, a directory covers a lower layer's file.
    fn make_dirs(&mut self, trail: ResolvedPath) -> Result<DirId, ImageFault> {
        limits::PATH_DEPTH.check(trail.len())?;
        trail.into_iter().try_fold(ROOT, |parent, (name, existing)| {
            let child = self.dirs[parent].children.get(&name);
            if existing.is_none() && child.is_some_and(|child| child.touched_by == self.layers) {
                return Err(refusal(&format!("{} is not a directory", quoted(name))));
            }
            self.keep_dir(parent, name)
        })
    }

    /// The directory `name`, which replaces anything else of that name.
    fn keep_dir(&mut self, parent: DirId, name: Vec<u8>) -> Result<DirId, ImageFault> {
        let dir = match self.dirs[parent].children.get(&name) {
            Some(DirChild { node: TreeNode::Dir(dir), .. }) => *dir,
            _ => {
                limits::ENTRIES.check(self.dirs.len())?;
                self.dirs.push(Dir::default());
                self.dirs.len() - 1
            }
        };
        self.dirs[parent]
            .children
            .insert(name, DirChild { node: TreeNode::Dir(dir), touched_by: self.layers });
        Ok(dir)
    }

    /// Deletes what lower layers have at and below `name`.
    fn hide(&mut self, dir: DirId, name: &[u8]) {
        match self.dirs[dir].children.get(name) {
            Some(child) if child.touched_by < self.layers => _ = self.dirs[dir].children.remove(name),
            Some(DirChild { node: TreeNode::Dir(below), .. }) => self.clear(*below),
            _ => {}
        }
    }

    fn clear(&mut self, dir: DirId) {
        // Once is enough, and a layer of many whiteouts must not take quadratic time.
        if std::mem::replace(&mut self.dirs[dir].cleared_by, self.layers) < self.layers {
            let names: Vec<_> = self.dirs[dir].children.keys().cloned().collect();
            for name in &names {
                self.hide(dir, name);
            }
        }
    }
}

fn end_of(trail: &[(Vec<u8>, Option<DirId>)]) -> Option<DirId> {
    trail.last().map_or(Some(ROOT), |(_, dir)| *dir)
}

fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.iter()
        .rposition(|byte| *byte == b'/')
        .map_or((b"", path), |slash| (&path[..slash], &path[slash + 1..]))
}

fn refusal(why: &str) -> ImageFault {
    ImageFault::Unsupported(why.into())
}
