//! Finds the Unix account that a user's tasks run as. A lookup may go over the network, and take any time.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use kaon_schema::message::{Account, Login};
use nix::unistd::{User, getgrouplist};

/// Returns `None` if the tasks run as the agent's own account. The error is for the user.
pub(super) fn look_up(account: &Account, private: &[PathBuf]) -> Result<Option<Login>, String> {
    let Account { user, unix_user: name, is_admin, .. } = account;
    let hint = format!("have an admin run `kaon token update {user} --unix-user ACCOUNT`");
    if !rustix::process::geteuid().is_root() || (name.is_empty() && *is_admin) {
        return Ok(None);
    }
    if name.is_empty() {
        return Err(format!(
            "root runs this agent, and {user}'s token names no Unix account to run as; {hint}"
        ));
    }
    let failed = |cause| format!("can't look up the Unix account {name}: {cause}");
    let found = User::from_name(name).map_err(failed)?;
    let found =
        found.ok_or_else(|| format!("this host has no Unix account {name}; add it there, or {hint}"))?;
    if found.uid.is_root() {
        let refusal = format!("the Unix account {name} is root, which only an admin's tasks may be; {hint}");
        return if *is_admin { Ok(None) } else { Err(refusal) };
    }
    let groups = getgrouplist(&CString::new(&**name).unwrap_or_default(), found.gid).map_err(failed)?;
    let login = Login {
        name: found.name,
        home: found.dir.into_os_string().into_vec(),
        uid: found.uid.as_raw(),
        gid: found.gid.as_raw(),
        groups: groups.into_iter().map(|group| group.as_raw()).collect(),
    };
    if let Some(path) = private.iter().find(|path| !deny_access(path, &login)) {
        let path = path.display();
        return Err(format!("the agent's {path} is open to {name}; give it to root, and `chmod go= {path}`"));
    }
    // A child changes its account while it shares the launcher's memory, which the kernel then closes to that account.
    if fs::read("/proc/sys/fs/suid_dumpable").is_ok_and(|mode| mode.starts_with(b"1")) {
        return Err("with fs.suid_dumpable=1, any account could debug the agent; set it to 0 or 2".into());
    }
    Ok(Some(login))
}

/// Returns whether the account is kept out of the path. A copy of a secret file often loses its mode, so that is
/// repaired. A directory may be shared, and only must not be writable: the agent's files in it have their own modes.
fn deny_access(path: &Path, login: &Login) -> bool {
    let Ok(found) = path.metadata() else { return true };
    let class = if login.groups.contains(&found.gid()) { 0o070 } else { 0o007 };
    let forbidden = if found.is_dir() { 0o022 } else { 0o066 };
    match found.mode() & class & forbidden {
        _ if found.uid() == login.uid => false,
        0 => true,
        _ if found.is_dir() => false,
        _ => {
            tracing::warn!("{} was open to other accounts, and is being closed to them", path.display());
            fs::set_permissions(path, Permissions::from_mode(found.mode() & 0o770 & !class)).is_ok()
        }
    }
}
