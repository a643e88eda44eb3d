//! Deletes a tree that tasks have written, however deep they made it, and whatever they are still doing in it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// Nobody else may be able to write to `top` itself. Each folder is moved up to there before it is read, so no path
/// leads through anything that could be swapped for a link.
pub(super) fn remove_tree(top: &Path) -> io::Result<()> {
    let is_root = rustix::process::geteuid().is_root();
    let mut waiting = top.read_dir()?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    let (stem, mut moved) = (kaon_runtime::tls::hex(&kaon_runtime::tls::random::<8>()), 0u64);
    // Root needs no rights, and could be led to give them to something else.
    let open_up = |path: &Path| match !is_root && path.symlink_metadata()?.is_dir() {
        true => fs::set_permissions(path, Permissions::from_mode(0o700)),
        false => Ok(()),
    };
    while let Some(path) = waiting.pop() {
        if !path.symlink_metadata()?.is_dir() {
            fs::remove_file(path)?;
            continue;
        }
        open_up(&path)?;
        for entry in path.read_dir()? {
            let inner = entry?.path();
            if fs::remove_file(&inner).is_err() {
                moved += 1;
                let lifted = top.join(format!("{stem}-{moved}"));
                open_up(&inner).and_then(|()| fs::rename(&inner, &lifted))?;
                waiting.push(lifted);
            }
        }
        fs::remove_dir(path)?;
    }
    fs::remove_dir(top)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_goes_whatever_its_depth_and_modes_and_what_it_links_to_stays() {
        let dir = tempfile::tempdir().unwrap();
        let path = |name: &str| dir.path().join(name);
        fs::create_dir_all(path("top/tree")).and(fs::create_dir_all(path("other/kept"))).unwrap();
        std::os::unix::fs::symlink(path("other"), path("top/tree/link")).unwrap();
        for _ in 0..3000 {
            fs::create_dir(path("top/new")).unwrap();
            fs::rename(path("top/tree"), path("top/new/deeper")).unwrap();
            fs::set_permissions(path("top/new/deeper"), Permissions::from_mode(0o500)).unwrap();
            fs::rename(path("top/new"), path("top/tree")).unwrap();
        }
        remove_tree(&path("top")).unwrap();
        assert!(!path("top").exists() && path("other/kept").exists());
    }
}
