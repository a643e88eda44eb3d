//! Finds NVIDIA's GPUs without its libraries. Their nodes in `/dev` are made only when a program first uses one, so an
//! agent that starts at boot has to ask the kernel. Each function takes the root of the file system.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// Loads the driver and makes its nodes, for any user. It comes with the driver.
const MODPROBE: &str = "usr/bin/nvidia-modprobe";
const DRIVERS_GPUS: &str = "proc/driver/nvidia/gpus";
/// The minor number of `/dev/nvidiactl`.
const CONTROL_MINOR: usize = 255;

/// How many GPUs have nodes, or are known to the driver. Without the driver there is no answer.
pub(super) fn count(root: &Path) -> Option<usize> {
    let with_nodes = root.join("dev/nvidiactl").exists().then(|| minors(root).len());
    let known = has_hosts_devices(root).then(|| entries(&root.join(DRIVERS_GPUS)).count());
    with_nodes.max(known.filter(|&count| count > 0))
}

/// The same, with those whose driver is not loaded yet. It has the missing nodes made, which containers need.
pub(super) fn count_at_boot(root: &Path) -> Option<usize> {
    let count = count(root).max(Some(on_bus(root)).filter(|&count| count > 0))?;
    if minors(root).len() < count || !root.join("dev/nvidia-uvm").exists() {
        let nodes = (0..count).chain([CONTROL_MINOR]).map(|minor| format!("-c={minor}"));
        for args in [nodes.collect(), vec!["-u".to_owned(), "-c=0".to_owned()]] {
            let _ = Command::new(root.join(MODPROBE)).args(args).stdin(Stdio::null()).status();
        }
    }
    Some(count)
}

/// The node of the GPU that has this number or UUID.
pub fn node_of(root: &Path, name: &str) -> Option<PathBuf> {
    let by_uuid = |gpu: PathBuf| {
        let information = fs::read_to_string(gpu.join("information")).ok()?;
        let field = |label| information.lines().find_map(|line| line.strip_prefix(label)).map(str::trim);
        field("GPU UUID:")?.starts_with(name).then_some(field("Device Minor:")?.parse::<u32>().ok()?)
    };
    let minor = match name.parse::<usize>() {
        // CUDA counts from 0 the devices that there are, whatever their own numbers.
        Ok(number) => *minors(root).get(number)?,
        Err(_) => entries(&root.join(DRIVERS_GPUS)).find_map(by_uuid)?,
    };
    Some(root.join(format!("dev/nvidia{minor}")))
}

fn minors(root: &Path) -> Vec<u32> {
    let minor = |path: PathBuf| path.file_name()?.to_str()?.strip_prefix("nvidia")?.parse().ok();
    let mut minors = Vec::from_iter(entries(&root.join("dev")).filter_map(minor));
    minors.sort_unstable();
    minors
}

/// Those that the driver has or will have. One that another driver has is for a desktop or a virtual machine.
fn on_bus(root: &Path) -> usize {
    let is_gpu = |device: &PathBuf| {
        let starts =
            |file, start| fs::read_to_string(device.join(file)).is_ok_and(|it| it.starts_with(start));
        starts("vendor", "0x10de")
            && starts("class", "0x03")
            && match fs::read_link(device.join("driver")) {
                Ok(driver) => driver.ends_with("nvidia"),
                Err(_) => root.join(MODPROBE).exists(),
            }
    };
    if has_hosts_devices(root) {
        entries(&root.join("sys/bus/pci/devices")).filter(is_gpu).count()
    } else {
        0
    }
}

/// In a container, `/proc` and `/sys` also show the GPUs that it was not given. Its `/dev` has no kernel log.
fn has_hosts_devices(root: &Path) -> bool {
    root.join("dev/kmsg").exists()
}

fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        }
        root
    }

    #[test]
    fn a_container_has_only_the_gpus_whose_nodes_it_was_given() {
        let information = "GPU UUID: \t GPU-8932f937-aa\nDevice Minor: \t 5\n";
        let known = ["a", "b", "c"].map(|gpu| format!("{DRIVERS_GPUS}/{gpu}/information"));
        let known = [(&*known[0], information), (&known[1], ""), (&known[2], "")];
        assert_eq!(count_at_boot(host(&known).path()), None);
        assert_eq!(count(host(&[&known[..], &[("dev/kmsg", "")]].concat()).path()), Some(3));
        let nodes = ["dev/nvidiactl", "dev/nvidia5", "dev/nvidia2", "dev/nvidia-uvm"].map(|path| (path, ""));
        let root = host(&[&known[..], &nodes].concat());
        assert_eq!(count(root.path()), Some(2));
        let fifth = Some(root.path().join("dev/nvidia5"));
        assert_eq!(
            ["1", "GPU-8932f937", "2"].map(|name| node_of(root.path(), name)),
            [fifth.clone(), fifth, None]
        );
    }

    #[test]
    fn before_its_driver_is_loaded_a_gpu_counts_if_that_is_installed() {
        let bus = [
            ("dev/kmsg", ""),
            ("sys/bus/pci/devices/gpu/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/gpu/class", "0x030200\n"),
            ("sys/bus/pci/devices/audio/vendor", "0x10de\n"),
            ("sys/bus/pci/devices/audio/class", "0x040300\n"),
        ];
        assert_eq!(count_at_boot(host(&bus).path()), None);
        let root = host(&[&bus[..], &[(MODPROBE, "")]].concat());
        assert_eq!(count_at_boot(root.path()), Some(1));
        std::os::unix::fs::symlink("../vfio-pci", root.path().join("sys/bus/pci/devices/gpu/driver"))
            .unwrap();
        assert_eq!(count_at_boot(root.path()), None);
    }
}
