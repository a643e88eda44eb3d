//! Builds a container around its minder, out of the [stage](crate::launcher::stage).

use std::cell::Cell;
use std::ffi::{CStr, CString};
use std::os::fd::RawFd;
use std::rc::Rc;

use kaon_schema::Volume;
use libc::{MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, c_ulong};

use super::failure::{Failure, Step};
use super::identity::{Identity, acting_as};
use super::{HERE, address, call, must, text};
use crate::launcher::images::Image;

const NAMESPACES: usize = (libc::CLONE_NEWNS | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS) as usize;
/// What root may do to the whole host through /proc, with no capability at all.
const READ_ONLY_IN_PROC: [&CStr; 7] = [
    c"/proc/sys",
    c"/proc/sysrq-trigger",
    c"/proc/irq",
    c"/proc/bus",
    c"/proc/fs",
    c"/proc/acpi",
    c"/proc/scsi",
];
const OPEN_TREE_CLONE: usize = 1;
const MOVE_MOUNT_F_EMPTY_PATH: usize = 0x04;
const MOVE_MOUNT_T_SYMLINKS: usize = 0x10;
const MOVE_MOUNT_T_EMPTY_PATH: usize = 0x40;

/// The mount namespace that a child starts from.
#[derive(Clone, Copy)]
pub(in crate::launcher) enum Door {
    /// The stage's, to build a new container.
    Stage(RawFd),
    /// That of the minder with this pidfd, to join its container.
    Beside(RawFd),
}

struct Mount {
    source: CString,
    target: CString,
    /// The directories that lead to the target.
    way: Vec<CString>,
    is_read_only: bool,
    /// A copy of the source that is mounted nowhere yet.
    tree: Cell<usize>,
}

pub(in crate::launcher) struct Container {
    pub door: Door,
    /// The door's, in the child.
    descriptor: Cell<RawFd>,
    image: Rc<Image>,
    /// Each after those that it lies in.
    volumes: Vec<Mount>,
    /// The capabilities that root keeps, as bits.
    capabilities: u64,
}

impl Container {
    /// The volumes must have been checked.
    pub fn new(door: Door, image: Rc<Image>, volumes: &[Volume], capabilities: u64) -> Self {
        let path = |bytes: &[u8]| CString::new(bytes).unwrap_or_default();
        let mount = |volume: &Volume| {
            let steps = volume.target.split(|&byte| byte == b'/').filter(|step| !matches!(*step, b"" | b"."));
            let lengthen = |so_far: &mut Vec<u8>, step: &[u8]| {
                so_far.extend(b"/".iter().chain(step));
                Some(path(so_far))
            };
            let mut way = Vec::from_iter(steps.scan(Vec::new(), lengthen));
            let (source, target) = (path(&volume.source), way.pop().unwrap_or_default());
            Mount { source, target, way, is_read_only: volume.read_only, tree: Cell::new(0) }
        };
        let mut volumes = Vec::from_iter(volumes.iter().map(mount));
        volumes.sort_by_key(|volume| volume.way.len());
        let (Door::Stage(fd) | Door::Beside(fd)) = door;
        Self { door, descriptor: Cell::new(fd), image, volumes, capabilities }
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.descriptor.get()
    }

    /// Makes the door the minder's fourth descriptor. Returns the first that it then has no use for.
    pub(super) fn lower_door(&self) -> Result<usize, Failure> {
        match self.descriptor.replace(3) {
            3 => Ok(4),
            door => {
                must(Step::SetUp, libc::SYS_dup3, [door as usize, 3, libc::O_CLOEXEC as usize]).map(|_| 4)
            }
        }
    }

    pub(super) fn volume_name(&self, at: usize) -> String {
        let name = |it: &Mount| format!("{}:{}", it.source.to_string_lossy(), it.target.to_string_lossy());
        self.volumes.get(at).map(name).unwrap_or_default()
    }

    /// In the minder, which has its pid namespace already.
    pub(super) fn enter(&self, account: Option<&Identity>) -> Result<(), Failure> {
        let (step, door) = (Step::Container("make namespaces"), self.descriptor() as usize);
        match self.door {
            Door::Beside(_) => {
                must(step, libc::SYS_setns, [door, NAMESPACES])?;
                // An account can't harm the host's, and may have put anything at that path.
                account.map_or_else(renew_stdin, |_| Ok(()))?;
            }
            Door::Stage(_) => {
                for (at, volume) in self.volumes.iter().enumerate() {
                    let source = find(Step::Source(at), &volume.source, account)?;
                    volume.tree.set(copy(Step::Source(at), source, volume.is_read_only)?);
                }
                must(step, libc::SYS_setns, [door, libc::CLONE_NEWNS as usize])?;
                must(step, libc::SYS_unshare, [NAMESPACES])?;
                call(libc::SYS_umask, [0]);
                self.make_root()?;
                renew_stdin()?;
                // From here on, a link in the image leads nowhere but into the image, until there is a /proc.
                self.attach_volumes(account)?;
                mount_proc()?;
            }
        }
        call(libc::SYS_umask, [0o022]);
        Ok(())
    }

    /// For an account, targets are made before any volume is there, so that root makes nothing in one.
    fn attach_volumes(&self, account: Option<&Identity>) -> Result<(), Failure> {
        self.volumes.iter().filter(|_| account.is_some()).for_each(Mount::make_target);
        self.volumes.iter().enumerate().try_for_each(|(at, volume)| {
            if account.is_none() {
                volume.make_target();
            }
            place(Step::Volume(at), volume.tree.get(), find(Step::Volume(at), &volume.target, account)?)
        })
    }

    fn make_root(&self) -> Result<(), Failure> {
        let step = Step::Container("mount the root");
        mount(step, c"tmpfs", c"/own", MS_NOSUID | MS_NODEV, c"")?;
        for (dir, mode) in [(c"/own/upper", 0o755), (c"/own/work", 0o700), (c"/own/shm", 0o1777)] {
            must(step, libc::SYS_mkdirat, [HERE, text(dir), mode])?;
        }
        mount(step, c"overlay", c"/root", MS_NODEV, &self.image.overlay_options)?;
        let devices = Step::Container("mount /dev");
        mount(devices, c"/dev", c"/root/dev", MS_BIND, c"")?;
        mount(devices, c"/own/shm", c"/root/dev/shm", MS_BIND, c"")?;
        mount(devices, c"devpts", c"/root/dev/pts", MS_NOSUID | MS_NOEXEC, c"ptmxmode=0666,mode=0620,gid=5")?;
        // Covering the stage for good is as tight as `pivot_root`, whose unmount would wait for every cpu.
        must(step, libc::SYS_chdir, [text(c"/root")])?;
        mount(step, c".", c"/", libc::MS_MOVE, c"")?;
        must(step, libc::SYS_chroot, [text(c".")]).map(drop)
    }

    /// In the task's own process. An account takes the place of the image's user.
    pub(super) fn drop_privileges(&self, account: Option<&Identity>) -> Result<(), Failure> {
        let step = Step::Container("drop privileges");
        for capability in (0..64).filter(|capability| self.capabilities & 1 << capability == 0) {
            match call(libc::SYS_prctl, [libc::PR_CAPBSET_DROP as usize, capability]) {
                0 => {}
                // The kernel knows no more.
                error if error == -libc::EINVAL as isize => break,
                error => return Err((step, error)),
            }
        }
        account.unwrap_or(&self.image.identity).assume(self.capabilities)
    }
}

impl Mount {
    fn make_target(&self) {
        let is_directory = call(libc::SYS_faccessat, [self.tree.get(), text(c".")]) == 0;
        // What can't be made is either there already, or is named by the mount's error.
        self.way.iter().for_each(|dir| _ = call(libc::SYS_mkdirat, [HERE, text(dir), 0o755]));
        match is_directory {
            true => call(libc::SYS_mkdirat, [HERE, text(&self.target), 0o755]),
            false => call(libc::SYS_mknodat, [HERE, text(&self.target), (libc::S_IFREG | 0o644) as usize]),
        };
    }
}

/// A place, as the `*at` calls take it.
#[derive(Clone, Copy)]
struct Spot<'a>(usize, &'a CStr);

/// With an account, the path is followed with its rights, and through none of the links in /proc.
fn find<'a>(step: Step, path: &'a CStr, account: Option<&Identity>) -> Result<Spot<'a>, Failure> {
    if account.is_none() {
        return Ok(Spot(HERE, path));
    }
    // As `struct open_how`.
    let how = [(libc::O_PATH | libc::O_CLOEXEC) as u64, 0, libc::RESOLVE_NO_MAGICLINKS];
    let open = || must(step, libc::SYS_openat2, [HERE, text(path), address(&how), size_of_val(&how)]);
    acting_as(account, open).map(|fd| Spot(fd, c""))
}

/// Unless its client streams one, it has inherited the host's `/dev/null`, whose owner and mode root could change.
fn renew_stdin() -> Result<(), Failure> {
    if super::identity::is_pipe(0) {
        return Ok(());
    }
    let step = Step::Container("open /dev/null");
    let null = must(
        step,
        libc::SYS_openat,
        [HERE, text(c"/dev/null"), (libc::O_RDONLY | libc::O_CLOEXEC) as usize],
    )?;
    must(step, libc::SYS_dup3, [null, 0]).map(drop)
}

fn mount_proc() -> Result<(), Failure> {
    let step = Step::Container("mount /proc");
    mount(step, c"proc", c"/proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, c"")?;
    READ_ONLY_IN_PROC.into_iter().try_for_each(|path| match copy(step, Spot(HERE, path), true) {
        Err((_, error)) if error == -libc::ENOENT as isize => Ok(()),
        tree => place(step, tree?, Spot(HERE, path)),
    })
}

/// `source` is also the kind of file system, where one is needed.
fn mount(step: Step, source: &CStr, target: &CStr, flags: c_ulong, options: &CStr) -> Result<(), Failure> {
    let options = if options.is_empty() { 0 } else { text(options) };
    must(step, libc::SYS_mount, [text(source), text(target), text(source), flags as usize, options]).map(drop)
}

/// Copies the mounts at and below a path. Nothing that is mounted on the copy ever shows on the original.
fn copy(step: Step, Spot(dir, path): Spot<'_>, is_read_only: bool) -> Result<usize, Failure> {
    let all = libc::AT_RECURSIVE as usize;
    let tree = must(
        step,
        libc::SYS_open_tree,
        [dir, text(path), OPEN_TREE_CLONE | (libc::O_CLOEXEC | libc::AT_EMPTY_PATH) as usize | all],
    )?;
    // As `struct mount_attr`, whose first bit makes it read-only.
    let attributes: [u64; 4] = [is_read_only.into(), 0, libc::MS_PRIVATE, 0];
    let args =
        [tree, text(c""), libc::AT_EMPTY_PATH as usize | all, address(&attributes), size_of_val(&attributes)];
    must(step, libc::SYS_mount_setattr, args).map(|_| tree)
}

fn place(step: Step, tree: usize, Spot(dir, target): Spot<'_>) -> Result<(), Failure> {
    let flags = MOVE_MOUNT_F_EMPTY_PATH | MOVE_MOUNT_T_SYMLINKS | MOVE_MOUNT_T_EMPTY_PATH;
    must(step, libc::SYS_move_mount, [tree, text(c""), dir, text(target), flags]).map(drop)
}
