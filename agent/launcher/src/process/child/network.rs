//! Shows a task its own network: its host name, its resolver's files, and its links in `/sys`. The child was born in the
//! network's namespace.

use std::ffi::CStr;

use libc::{MS_BIND, MS_NODEV, MS_NOEXEC, MS_NOSUID, MS_RDONLY};

use super::container::mount;
use super::failure::{ChildFailure, ChildStep};
use super::{CWD_FD, call, must, text};
use crate::network::NameFiles;

const STEP: ChildStep = ChildStep::Network;

/// For a container that is being built in `/root`. Call it once `/own/upper` is there, and before the overlay is.
pub(super) fn write_in_container(names: &NameFiles) -> Result<(), ChildFailure> {
    must(STEP, libc::SYS_mkdirat, [CWD_FD, text(c"/own/upper/etc"), 0o755])?;
    set_names(names, [c"/own/upper/etc/hostname", c"/own/upper/etc/hosts", c"/own/upper/etc/resolv.conf"])
}

/// For the same container, once it has its `/sys`.
pub(super) fn show_links_in_container() -> Result<(), ChildFailure> {
    mount_sysfs(c"/own/sys")?;
    mount(STEP, c"/own/sys/devices/virtual/net", c"/root/sys/devices/virtual/net", MS_BIND, c"")?;
    mount(STEP, c"/own/sys/class/net", c"/root/sys/class/net", MS_BIND, c"")
}

/// For a task that has no container. It gets a copy of the host's mounts, which follows the host's.
pub(super) fn show_on_host(names: &NameFiles) -> Result<(), ChildFailure> {
    must(STEP, libc::SYS_unshare, [(libc::CLONE_NEWNS | libc::CLONE_NEWUTS) as usize])?;
    mount(STEP, c"none", c"/", libc::MS_SLAVE | libc::MS_REC, c"")?;
    // The files need a place, and this directory is covered in the end anyway.
    mount(STEP, c"tmpfs", c"/sys/class/net", MS_NOSUID | MS_NODEV, c"mode=755")?;
    let files = [c"/sys/class/net/hostname", c"/sys/class/net/hosts", c"/sys/class/net/resolv.conf"];
    set_names(names, files)?;
    for (file, place) in files.into_iter().zip([c"/etc/hostname", c"/etc/hosts", c"/etc/resolv.conf"]) {
        match mount(STEP, file, place, MS_BIND, c"") {
            Err((_, error)) if error == -libc::ENOENT as isize => {}
            other => other?,
        }
    }
    mount_sysfs(c"/sys/class/net/sys")?;
    mount(STEP, c"/sys/class/net/sys/devices/virtual/net", c"/sys/devices/virtual/net", MS_BIND, c"")?;
    mount(STEP, c"/sys/class/net/sys/class/net", c"/sys/class/net", MS_BIND, c"")
}

/// A sysfs has the links of the namespace in which it was mounted.
fn mount_sysfs(place: &CStr) -> Result<(), ChildFailure> {
    must(STEP, libc::SYS_mkdirat, [CWD_FD, text(place), 0o755])?;
    mount(STEP, c"sysfs", place, MS_RDONLY | MS_NOSUID | MS_NODEV | MS_NOEXEC, c"")
}

fn set_names(names: &NameFiles, [hostname, hosts, resolv_conf]: [&CStr; 3]) -> Result<(), ChildFailure> {
    must(STEP, libc::SYS_sethostname, [names.hostname.as_ptr() as usize, names.hostname.len()])?;
    write(hostname, &[&names.hostname, "\n"])?;
    write(hosts, &[&names.hosts])?;
    write(resolv_conf, &[&names.resolv_conf])
}

fn write(path: &CStr, parts: &[&str]) -> Result<(), ChildFailure> {
    let flags = (libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL | libc::O_CLOEXEC) as usize;
    let file = must(STEP, libc::SYS_openat, [CWD_FD, text(path), flags])?;
    must(STEP, libc::SYS_fchmod, [file, 0o644])?;
    for part in parts {
        if must(STEP, libc::SYS_write, [file, part.as_ptr() as usize, part.len()])? < part.len() {
            return Err((STEP, -libc::ENOSPC as isize));
        }
    }
    call(libc::SYS_close, [file]);
    Ok(())
}
