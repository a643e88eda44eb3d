//! Where this host keeps its cgroups, and below which of them this process may make its own. The mount table, which
//! can be huge, is never read: every init system mounts them in one place.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::files::{MOUNT, enable_controllers, read, write};
use super::tree::{CgroupTree, CgroupVersion, Controller, PREFIX};

/// CgroupVersion 2 keeps processes out of a cgroup whose children have limits, so the agent moves here.
const AGENT_LEAF: &str = "kaon-agent";

/// Why an agent has no cgroups.
#[derive(Debug, thiserror::Error)]
pub enum NoCgroups {
    /// This controller is missing.
    #[error("the {0} controller is not mounted under {MOUNT}")]
    Unmounted(&'static str),
    /// It can't write to this cgroup.
    #[error("it may not make cgroups in {}; run it as root, or alone in a unit with Delegate=yes", .0.display())]
    Forbidden(PathBuf),
    /// A trial failed.
    #[error("making one failed: {0}")]
    Unusable(#[from] std::io::Error),
}

/// This process's cgroup for a controller, and those above it.
pub fn ancestry(controller: Controller) -> Vec<PathBuf> {
    ancestry_by_name(controller.name())
}

fn ancestry_by_name(controller: &str) -> Vec<PathBuf> {
    let mut dirs = directories(&fs::read_to_string("/proc/self/cgroup").unwrap_or_default(), controller);
    // In a container, only the end of the path may be mounted.
    dirs.retain(|dir| dir.join("cgroup.procs").exists());
    dirs
}

fn directories(membership: &str, controller: &str) -> Vec<PathBuf> {
    let lines = || membership.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let version_1 = lines().find(|(names, _)| names.split(',').any(|name| name == controller));
    let Some((names, path)) = version_1.or_else(|| lines().find(|(names, _)| names.is_empty())) else {
        return Vec::new();
    };
    Path::new(path.trim_start_matches('/'))
        .ancestors()
        .map(|path| Path::new(MOUNT).join(names).join(path))
        .collect()
}

impl CgroupTree {
    /// Finds a place for a tree, and makes nothing there yet. Call it before any child is started: a process that
    /// `may_move` steps down into a leaf of a version 2 cgroup that it has to itself.
    pub fn find(may_move: bool) -> Result<Self, NoCgroups> {
        let own = |controller: Controller| {
            ancestry(controller).into_iter().next().ok_or(NoCgroups::Unmounted(controller.name()))
        };
        let name = format!("{}{}", PREFIX, kaon_runtime::tls::hex(&kaon_runtime::tls::random::<6>()));
        if Path::new(MOUNT).join("cgroup.controllers").exists() {
            let (base, home) = choose_base(&own(Controller::Memory)?, may_move)?;
            return Ok(Self {
                version: CgroupVersion::Two,
                bases: Controller::ALL.map(|_| base.clone()),
                home,
                cpuset: None,
                name,
            });
        }
        let [cpu, accounting, memory, pids] = Controller::ALL.map(|it| {
            own(it).and_then(|dir| if is_writable(&dir) { Ok(dir) } else { Err(NoCgroups::Forbidden(dir)) })
        });
        let bases = [cpu?, accounting?, memory?, pids?];
        let cpuset = ancestry_by_name("cpuset").into_iter().next();
        Ok(Self { version: CgroupVersion::One, home: bases[0].clone(), bases, cpuset, name })
    }

    /// Makes a tree for this process, which stays where it is, and removes it. Returns whether it had cpu weights.
    pub fn probe() -> Result<bool, NoCgroups> {
        Ok(Self::find(false)?.tried()?.weighs())
    }

    /// Makes the tree once and removes it, to be sure that this works.
    pub fn tried(self) -> Result<Self, NoCgroups> {
        let opened = self.open().map(drop);
        self.sweep();
        Ok(opened.map(|()| self)?)
    }
}

/// The cgroup to make others in, and the one that this process is in afterwards.
fn choose_base(own: &Path, may_move: bool) -> Result<(PathBuf, PathBuf), NoCgroups> {
    let pid = std::process::id().to_string();
    if is_writable(own) && lists_limits(own, "cgroup.controllers") {
        // Only the root takes both processes and such children.
        if enable_controllers(own).is_ok() {
            return Ok((own.to_owned(), own.to_owned()));
        }
        let leaf = own.join(AGENT_LEAF);
        if may_move && read(own, "cgroup.procs").is_some_and(|all| all == pid) {
            let _ = fs::create_dir(&leaf);
            if write(&leaf, "cgroup.procs", &pid).and_then(|()| enable_controllers(own)).is_ok() {
                return Ok((own.to_owned(), leaf));
            }
        }
    }
    // It shares its cgroup, so its tasks go beside that, as long as this frees them of no limit.
    let above = own
        .ancestors()
        .take_while(|dir| *dir != Path::new(MOUNT) && !is_limited(dir))
        .filter_map(Path::parent);
    let mut usable = above.filter(|dir| is_writable(dir) && lists_limits(dir, "cgroup.subtree_control"));
    usable
        .next()
        .map(|base| (base.to_owned(), own.to_owned()))
        .ok_or_else(|| NoCgroups::Forbidden(own.to_owned()))
}

fn is_limited(dir: &Path) -> bool {
    /// Where there is no limit, each is absent, empty, or starts with `max`.
    const LIMITS: [&str; 7] =
        ["memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpuset.cpus", "cpuset.mems", "io.max"];
    // systemd gives most units some limit on pids, and tasks get one of their own.
    read(dir, "pids.max")
        .and_then(|it| it.parse().ok())
        .is_some_and(|pids: u32| pids < kaon_schema::limits::DEFAULT_PIDS)
        || LIMITS.iter().filter_map(|file| read(dir, file)).any(|it| !it.is_empty() && !it.starts_with("max"))
}

fn is_writable(dir: &Path) -> bool {
    [dir.to_owned(), dir.join("cgroup.procs")]
        .iter()
        .all(|path| rustix::fs::access(path, Access::WRITE_OK).is_ok())
}

fn lists_limits(dir: &Path, file: &str) -> bool {
    let listed = read(dir, file).unwrap_or_default();
    ["memory", "pids"].iter().all(|wanted| listed.split(' ').any(|name| name == *wanted))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_controller_is_in_version_2_unless_version_1_has_it() {
        let membership = "3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/c\n";
        let under_mount =
            |paths: &[&str]| Vec::from_iter(paths.iter().map(|path| Path::new(MOUNT).join(path)));
        assert_eq!(
            directories(membership, "cpu"),
            under_mount(&["cpu,cpuacct/a/b", "cpu,cpuacct/a", "cpu,cpuacct"])
        );
        assert_eq!(directories(membership, "memory"), under_mount(&["c", ""]));
    }

    #[test]
    fn tasks_leave_no_cgroup_that_has_a_limit() {
        for (file, none, some) in [
            ("cpu.max", "max 100000", "50000 100000"),
            ("memory.swap.max", "max", "0"),
            ("cpuset.cpus", "", "0-3"),
            ("cpuset.mems", "", "0"),
            ("io.max", "", "8:0 rbps=max wbps=1048576 riops=max wiops=max"),
        ] {
            let dir = tempfile::tempdir().unwrap();
            let seen = [none, some].map(|text| {
                fs::write(dir.path().join(file), format!("{text}\n")).unwrap();
                is_limited(dir.path())
            });
            assert_eq!(seen, [false, true], "{file}");
        }
    }
}
