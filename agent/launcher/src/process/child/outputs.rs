//! The files that take a task's output. Its first process opens each under a temporary name, and once the task has
//! ended, another child renames it. Both act as the task's account, and neither can hold up the launcher.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;

use super::failure::{ChildFailure, ChildStep};
use super::{CWD_FD, call, must, text};

/// How a file is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum WriteMode {
    /// Under a temporary name, until the task has ended.
    TemporaryName,
    /// Under its own name, in a sandbox. A container's sandbox is world-writable, for its image's user. The folder above
    /// keeps others out.
    InPlace { is_world_writable: bool },
}

pub(crate) struct OutputLocation {
    /// It is absolute.
    pub path: Vec<u8>,
    /// Where a directory ends in it that an image or an archive fills. No link is followed below that.
    pub untrusted_from: Option<usize>,
}

struct OutputFile {
    path: CString,
    /// The directories that lead to it or to its untrusted part, by their whole paths.
    parents: Vec<CString>,
    /// The directories of the untrusted part, by their names.
    untrusted_parents: Option<Vec<CString>>,
    name: CString,
    temporary_name: CString,
    has_temporary: Cell<bool>,
    mode: WriteMode,
}

/// For stdout and stderr.
pub(crate) struct ChildOutputs([Option<OutputFile>; 2]);

impl ChildOutputs {
    pub fn new(locations: [Option<OutputLocation>; 2], mode: WriteMode) -> Self {
        let string = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let file = |OutputLocation { path, untrusted_from }| {
            let last_slash = path.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
            let (dir, name) = (&path[..last_slash], &path[last_slash + 1..]);
            let (open, untrusted) = dir.split_at(untrusted_from.unwrap_or(dir.len()));
            let slashes = (1..open.len().min(libc::PATH_MAX as usize)).filter(|&at| open[at] == b'/');
            let names = untrusted.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
            OutputFile {
                parents: slashes.chain([open.len()]).map(|at| string(&path[..at.max(1)])).collect(),
                untrusted_parents: untrusted_from.map(|_| names.map(string).collect()),
                name: string(if name.is_empty() { b"." } else { name }),
                temporary_name: string(
                    format!(".kaon-{}", kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>())).as_bytes(),
                ),
                path: string(&path),
                has_temporary: Cell::new(false),
                mode,
            }
        };
        Self(locations.map(|location| location.map(file)))
    }

    /// Whether anything is left to [settle](Self::settle).
    pub fn has_temporary_files(&self) -> bool {
        self.files().any(|(_, file)| file.has_temporary.get())
    }

    pub(super) fn path(&self, stream: usize) -> &CStr {
        self.0[stream].as_ref().map_or(c"", |file| &file.path)
    }

    /// Makes them this process's stdout and stderr.
    pub(super) fn open(&self) -> Result<(), ChildFailure> {
        let are_one = self.path(0) == self.path(1);
        self.files().try_for_each(|(stream, file)| {
            let step = ChildStep::Output(stream);
            let opened = if stream == 1 && are_one { 1 } else { file.open(step)? };
            must(step, libc::SYS_dup3, [opened, 1 + stream]).map(drop)
        })
    }

    /// Gives them their names, or deletes them.
    pub(super) fn settle(&self, keeps: bool) -> Result<(), ChildFailure> {
        let settle = |(stream, file): (usize, &OutputFile)| {
            let dir = match file.directory(ChildStep::Output(stream), false) {
                Err(_) if !keeps => return Ok(()),
                found => found?,
            };
            let error = if keeps {
                call(libc::SYS_renameat2, [dir, text(&file.temporary_name), dir, text(&file.name)])
            } else {
                0
            };
            if !keeps || error < 0 {
                call(libc::SYS_unlinkat, [dir, text(&file.temporary_name)]);
            }
            if error < 0 { Err((ChildStep::Output(stream), error)) } else { Ok(()) }
        };
        let mut outcome = Ok(());
        for file in self.files().filter(|(_, file)| file.has_temporary.get()) {
            outcome = outcome.and(settle(file));
        }
        outcome
    }

    fn files(&self) -> impl Iterator<Item = (usize, &OutputFile)> {
        self.0.iter().enumerate().filter_map(|(stream, file)| Some((stream, file.as_ref()?)))
    }
}

impl OutputFile {
    fn open(&self, step: ChildStep) -> Result<usize, ChildFailure> {
        let dir = self.directory(step, true)?;
        let open = |name: &CStr, how: i32| {
            let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_CLOEXEC | libc::O_NOCTTY | how;
            must(step, libc::SYS_openat, [dir, text(name), flags as usize, 0o666])
        };
        if let WriteMode::InPlace { is_world_writable } = self.mode {
            if is_world_writable {
                call(libc::SYS_fchmodat, [dir, text(c"."), 0o777]);
            }
            return open(&self.name, libc::O_APPEND | libc::O_NOFOLLOW);
        }
        // A rename would replace /dev/null, and not write to it.
        if self.untrusted_parents.is_none() && self.is_special(dir) {
            return open(&self.name, libc::O_TRUNC);
        }
        self.has_temporary.set(true);
        let opened = open(&self.temporary_name, libc::O_EXCL);
        self.has_temporary.set(opened.is_ok());
        opened
    }

    /// A descriptor of the directory that it is in, which closes with this process or its `execve`.
    fn directory(&self, step: ChildStep, makes: bool) -> Result<usize, ChildFailure> {
        let open = |from: usize, path: &CStr, how: i32| {
            let flags = libc::O_PATH | libc::O_DIRECTORY | libc::O_CLOEXEC | how;
            must(step, libc::SYS_openat, [from, text(path), flags as usize])
        };
        let make = |from: usize, path: &CStr| match call(libc::SYS_mkdirat, [from, text(path), 0o777]) {
            error if error < 0 && error != -libc::EEXIST as isize => Err((step, error)),
            _ => Ok(()),
        };
        let enter = |from: usize, parents: &[CString], how: i32| {
            let last = parents.last().map_or(c"/", |it| it);
            match open(from, last, how) {
                Err((_, error)) if makes && error == -libc::ENOENT as isize => {
                    parents.iter().try_for_each(|dir| make(from, dir)).and_then(|()| open(from, last, how))
                }
                found => found,
            }
        };
        self.untrusted_parents.iter().flatten().try_fold(enter(CWD_FD, &self.parents, 0)?, |above, name| {
            let below = enter(above, std::slice::from_ref(name), libc::O_NOFOLLOW);
            call(libc::SYS_close, [above]);
            below
        })
    }

    /// Whether something other than a file is there.
    fn is_special(&self, dir: usize) -> bool {
        let mut found = MaybeUninit::<libc::stat>::uninit();
        let args = [dir, text(&self.name), found.as_mut_ptr() as usize, libc::AT_SYMLINK_NOFOLLOW as usize];
        // SAFETY: the kernel has filled it.
        call(libc::SYS_newfstatat, args) == 0
            && unsafe { found.assume_init_ref() }.st_mode & libc::S_IFMT != libc::S_IFREG
    }
}
