//! The files that take a task's output. Its first process opens each under a temporary name, and once the task has
//! ended, another child renames it. Both act as the task's account, and neither can hold up the launcher.

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;

use super::failure::{Failure, Step};
use super::{HERE, call, must, text};

/// How a file is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::launcher) enum Manner {
    Drafted,
    /// Under its own name, in a sandbox. With `true` anyone may write there, as an image's user must. The folder above
    /// keeps others out.
    InPlace(bool),
}

struct OutputFile {
    path: CString,
    /// The directories that lead to it.
    way: Vec<CString>,
    draft: CString,
    has_draft: Cell<bool>,
    manner: Manner,
}

/// For stdout and stderr.
pub(in crate::launcher) struct Outputs([Option<OutputFile>; 2]);

impl Outputs {
    /// The paths are absolute.
    pub fn new(paths: [Option<Vec<u8>>; 2], manner: Manner) -> Self {
        let string = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let file = |path: Vec<u8>| {
            let slashes = || (0..path.len().min(libc::PATH_MAX as usize)).filter(|&at| path[at] == b'/');
            let name = format!("/.kaon-{}", kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>()));
            OutputFile {
                way: slashes().skip(1).map(|at| string(&path[..at])).collect(),
                draft: string(&[&path[..slashes().next_back().unwrap_or(0)], name.as_bytes()].concat()),
                path: string(&path),
                has_draft: Cell::new(false),
                manner,
            }
        };
        Self(paths.map(|path| path.map(file)))
    }

    /// Whether anything is left to [settle](Self::settle).
    pub fn has_drafts(&self) -> bool {
        self.files().any(|(_, file)| file.has_draft.get())
    }

    pub(super) fn path(&self, stream: usize) -> &CStr {
        self.0[stream].as_ref().map_or(c"", |file| &file.path)
    }

    /// Makes them this process's stdout and stderr.
    pub(super) fn open(&self) -> Result<(), Failure> {
        let are_one = self.path(0) == self.path(1);
        self.files().try_for_each(|(stream, file)| {
            let step = Step::Output(stream);
            let opened = if stream == 1 && are_one { 1 } else { file.open(step)? };
            must(step, libc::SYS_dup3, [opened, 1 + stream]).map(drop)
        })
    }

    /// Gives them their names, or deletes them.
    pub(super) fn settle(&self, keeps: bool) -> Result<(), Failure> {
        let settle = |(stream, file): (usize, &OutputFile)| {
            let names = [HERE, text(&file.draft), HERE, text(&file.path)];
            let error = if keeps { call(libc::SYS_renameat2, names) } else { 0 };
            if !keeps || error < 0 {
                call(libc::SYS_unlinkat, [HERE, text(&file.draft)]);
            }
            if error < 0 { Err((Step::Output(stream), error)) } else { Ok(()) }
        };
        let mut outcome = Ok(());
        self.files()
            .filter(|(_, file)| file.has_draft.get())
            .for_each(|it| outcome = outcome.and(settle(it)));
        outcome
    }

    fn files(&self) -> impl Iterator<Item = (usize, &OutputFile)> {
        self.0.iter().enumerate().filter_map(|(stream, file)| Some((stream, file.as_ref()?)))
    }
}

impl OutputFile {
    fn open(&self, step: Step) -> Result<usize, Failure> {
        let open = |path: &CStr, how: i32| {
            let flags = libc::O_WRONLY | libc::O_CREAT | libc::O_CLOEXEC | libc::O_NOCTTY | how;
            must(step, libc::SYS_openat, [HERE, text(path), flags as usize, 0o666])
        };
        let make = |path: &CStr, how: i32| {
            open(path, how).or_else(|failure| {
                let makes = self.way.iter().map(|dir| call(libc::SYS_mkdirat, [HERE, text(dir), 0o777]));
                match makes.filter(|&error| error != -libc::EEXIST as isize).find(|&error| error < 0) {
                    Some(error) if failure.1 == -libc::ENOENT as isize => Err((step, error)),
                    _ => open(path, how),
                }
            })
        };
        if let Manner::InPlace(is_open) = self.manner {
            let opened = make(&self.path, libc::O_APPEND);
            self.way
                .last()
                .filter(|_| is_open)
                .inspect(|dir| _ = call(libc::SYS_fchmodat, [HERE, text(dir), 0o777]));
            return opened;
        }
        // A rename would replace /dev/null, and not write to it.
        if self.is_special() {
            return open(&self.path, libc::O_TRUNC);
        }
        self.has_draft.set(true);
        let opened = make(&self.draft, libc::O_EXCL);
        self.has_draft.set(opened.is_ok());
        opened
    }

    /// Whether something other than a file is there.
    fn is_special(&self) -> bool {
        let mut found = MaybeUninit::<libc::stat>::uninit();
        let args = [HERE, text(&self.path), found.as_mut_ptr() as usize, libc::AT_SYMLINK_NOFOLLOW as usize];
        // SAFETY: the kernel has filled it.
        call(libc::SYS_newfstatat, args) == 0
            && unsafe { found.assume_init_ref() }.st_mode & libc::S_IFMT != libc::S_IFREG
    }
}
