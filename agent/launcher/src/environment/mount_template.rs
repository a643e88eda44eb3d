//! The mount template: the namespace that containers are copied from. It has a few mounts however many the host has, so a container
//! costs the same on any host, and nothing that is mounted for one can show in the host's table.
//!
//! ```text
//! /images  the cache's roots
//! /base    the layer above every image: mount points, and the host's resolver files
//! /dev     the devices that a container gets
//! /sys     the kernel's, read-only, with places for a container's cgroups
//! /own     where a container mounts its writable layer
//! /root    where it mounts its overlay
//! ```

use std::ffi::CStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{CWD, FileType, Mode, OFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::process::DumpableBehavior;
use rustix::thread::{CapabilitySet, UnshareFlags};

use crate::cgroups::files::MOUNT;

/// Enough to own files, bind low ports and change to another user. Raw sockets would read the host's traffic, and
/// device nodes its disks.
const KEPT_CAPABILITIES: CapabilitySet = CapabilitySet::CHOWN
    .union(CapabilitySet::DAC_OVERRIDE)
    .union(CapabilitySet::FOWNER)
    .union(CapabilitySet::FSETID)
    .union(CapabilitySet::KILL)
    .union(CapabilitySet::SETGID)
    .union(CapabilitySet::SETUID)
    .union(CapabilitySet::SETPCAP)
    .union(CapabilitySet::NET_BIND_SERVICE)
    .union(CapabilitySet::SYS_CHROOT)
    .union(CapabilitySet::AUDIT_WRITE)
    .union(CapabilitySet::SETFCAP);
pub(crate) const DEVICES: [(&CStr, u32, u32); 6] = [
    (c"null", 1, 3),
    (c"zero", 1, 5),
    (c"full", 1, 7),
    (c"random", 1, 8),
    (c"urandom", 1, 9),
    (c"tty", 5, 0),
];
pub(crate) const DEVICE_LINKS: [(&CStr, &CStr); 5] = [
    (c"fd", c"/proc/self/fd"),
    (c"stdin", c"/proc/self/fd/0"),
    (c"stdout", c"/proc/self/fd/1"),
    (c"stderr", c"/proc/self/fd/2"),
    (c"ptmx", c"pts/ptmx"),
];
/// The firmware's tables may hold passwords, and the power meters give away what other processes compute.
const HIDDEN_IN_SYS: [&str; 2] = ["sys/firmware", "sys/devices/virtual/powercap"];
const RESOLVER_FILES: [&str; 3] = ["resolv.conf", "hosts", "hostname"];

pub(crate) struct MountTemplate {
    namespace: File,
    /// Its `/base/etc`, and what the resolver files there hold.
    etc: File,
    resolver: [Option<Vec<u8>>; 3],
    renewed: Option<Instant>,
    /// Those that root keeps in a container, as bits.
    pub capabilities: u64,
    /// The same for a privileged container.
    pub all_capabilities: u64,
}

impl MountTemplate {
    pub fn new(roots: &Path) -> io::Result<Self> {
        // An init shares this memory, and no process of its container may look into it.
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        let built = std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || build(roots)).map(|it| it.join())
        });
        let (namespace, etc) = built?.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        let all_capabilities = rustix::thread::capabilities(None)?.permitted.bits();
        let capabilities = all_capabilities & KEPT_CAPABILITIES.bits();
        Ok(Self {
            namespace,
            etc,
            resolver: Default::default(),
            renewed: None,
            capabilities,
            all_capabilities,
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.namespace.as_raw_fd()
    }

    /// Gives later containers the host's resolver files as they are now, or were a second ago.
    pub fn renew_resolver(&mut self) -> io::Result<()> {
        if self.renewed.is_some_and(|last| last.elapsed() < Duration::from_secs(1)) {
            return Ok(());
        }
        for (name, known) in RESOLVER_FILES.into_iter().zip(&mut self.resolver) {
            let content = fs::read(Path::new("/etc").join(name)).ok();
            if let Some(content) = content.filter(|content| known.as_ref() != Some(content)) {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
                let mut file = File::from(rustix::fs::openat(&self.etc, "../../new", flags, Mode::empty())?);
                file.write_all(&content)
                    .and_then(|()| file.set_permissions(Permissions::from_mode(0o644)))?;
                rustix::fs::renameat(&self.etc, "../../new", &self.etc, name)?;
                *known = Some(content);
            }
        }
        self.renewed = Some(Instant::now());
        Ok(())
    }
}

/// Leaves the calling thread in the new namespace.
fn build(roots: &Path) -> io::Result<(File, File)> {
    #[allow(unsafe_code)]
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let namespace = File::open("/proc/thread-self/ns/mnt")?;
    let images: OwnedFd =
        mount::open_tree(CWD, roots, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    mount::mount("tmpfs", roots, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    std::env::set_current_dir(roots)?;
    rustix::process::umask(Mode::empty());
    for dir in [
        "images",
        "base",
        "base/etc",
        "base/proc",
        "base/dev",
        "base/sys",
        "dev",
        "dev/pts",
        "dev/shm",
        "sys",
        "own",
        "root",
    ] {
        rustix::fs::mkdir(dir, Mode::from_raw_mode(0o755))?;
    }
    let dev = File::open("dev")?;
    for (name, major, minor) in DEVICES {
        let (mode, number) = (Mode::from_raw_mode(0o666), rustix::fs::makedev(major, minor));
        rustix::fs::mknodat(&dev, name, FileType::CharacterDevice, mode, number)?;
    }
    DEVICE_LINKS.into_iter().try_for_each(|(name, target)| rustix::fs::symlinkat(target, &dev, name))?;
    mount_sys()?;
    mount::move_mount(images.as_fd(), "", CWD, "images", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    // Containers share it.
    mount::mount_bind("dev", "dev")?;
    mount::mount_remount("dev", MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID, "")?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    Ok((namespace, File::open("/base/etc")?))
}

fn mount_sys() -> io::Result<()> {
    let read_only = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("sysfs", "sys", "sysfs", read_only, None)?;
    for hidden in HIDDEN_IN_SYS.into_iter().filter(|path| Path::new(path).exists()) {
        mount::mount("tmpfs", hidden, "tmpfs", read_only, c"mode=755")?;
    }
    // CgroupVersion 1 has a directory for each hierarchy, and links for those with several controllers.
    let (hosts, own) = (Path::new(MOUNT), Path::new("sys/fs/cgroup"));
    if own.exists() && !hosts.join("cgroup.controllers").exists() {
        mount::mount("tmpfs", own, "tmpfs", MountFlags::empty(), c"mode=755")?;
        for entry in fs::read_dir(hosts).into_iter().flatten().flatten() {
            match fs::read_link(entry.path()) {
                Ok(target) => symlink(target, own.join(entry.file_name()))?,
                Err(_) => rustix::fs::mkdir(own.join(entry.file_name()), Mode::from_raw_mode(0o755))?,
            }
        }
        mount::mount_remount(own, MountFlags::BIND | read_only, "")?;
    }
    Ok(())
}
