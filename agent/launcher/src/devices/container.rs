//! What a container needs to use its task's devices: device nodes, and a driver's files and variables.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use kaon_schema::Volume;

use super::cdi::{self, CdiEdits, CdiNode};
use super::nvidia;
use super::pool::DeviceGrant;

/// Where a container has links to the driver's libraries, under the names that programs ask for. A library that is
/// only mounted is in no cache of the image's, and so would not be found.
pub(crate) const LIBRARY_DIRECTORY: &str = "/dev/.libraries";

/// Why a container can't have its devices, for the user.
#[derive(Debug, thiserror::Error)]
#[error("can't give the container its devices: {0}")]
pub(crate) struct NoDevice(String);

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct DeviceFile {
    /// In the container, below `/dev`.
    pub path: String,
    /// With its type.
    pub mode: u32,
    pub number: u64,
    /// Where absent, those of the task.
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct DeviceLink {
    pub path: String,
    pub target: String,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct ContainerDevices {
    pub nodes: Vec<DeviceFile>,
    pub mounts: Vec<Volume>,
    pub links: Vec<DeviceLink>,
    /// As `NAME=VALUE`. Of those with one name, the last counts.
    pub env: Vec<String>,
    /// Whether it has its own GPUs and no others, which their runtime then numbers from 0.
    pub renumbers_gpus: bool,
}

impl ContainerDevices {
    /// There are none for a container that has the whole of a `/dev` as a volume.
    pub fn find(grants: &[DeviceGrant], volumes: &[Volume]) -> Result<Option<Self>, NoDevice> {
        let mut devices = Self::default();
        if !volumes.iter().any(covers_dev) {
            for grant in grants.iter().filter(|grant| !grant.names.is_empty()) {
                let specs = cdi::specs(&cdi::DIRECTORIES, &grant.kind).map_err(NoDevice)?;
                devices.add_grant(grant, &specs).map_err(NoDevice)?;
            }
        }
        Ok((devices != Self::default()).then_some(devices))
    }

    pub fn has_libraries(&self) -> bool {
        self.links.iter().any(|link| link.path.starts_with(LIBRARY_DIRECTORY))
    }

    fn add_grant(&mut self, grant: &DeviceGrant, specs: &[cdi::CdiSpec]) -> Result<(), String> {
        for name in &grant.names {
            if let Some((spec, device)) = specs.iter().find_map(|spec| Some((spec, spec.device(name)?))) {
                for edits in spec.container_edits.iter().chain(&device.container_edits) {
                    self.apply(edits)?;
                }
                self.renumbers_gpus |= grant.are_gpus;
            } else if name.starts_with("/dev/") && !Path::new(name).is_dir() {
                self.add_host_node(Path::new(name))?;
            } else if grant.are_gpus {
                self.add_gpu(name)?;
            }
        }
        Ok(())
    }

    /// Without a CDI file. A host with no GPU at all gives none, as to a task outside a container.
    fn add_gpu(&mut self, name: &str) -> Result<(), String> {
        let root = Path::new("/");
        let nodes: Vec<PathBuf> = if Path::new("/dev/nvidiactl").exists() {
            let unknown = || {
                format!(
                    "no CDI file has the GPU {name}, and it has no node in /dev; run `nvidia-ctk cdi generate`"
                )
            };
            self.add_host_node(&nvidia::node_of(root, name).ok_or_else(unknown)?)?;
            self.renumbers_gpus = true;
            ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"].map(PathBuf::from).into()
        } else if Path::new("/dev/kfd").exists() {
            // AMD's numbers don't follow from the nodes' names, so the variable has to choose among all.
            let renderers =
                fs::read_dir("/dev/dri").into_iter().flatten().flatten().map(|entry| entry.path());
            let renderers = renderers.filter(|path| path.to_string_lossy().contains("renderD"));
            renderers.chain(["/dev/kfd".into()]).collect()
        } else {
            Vec::new()
        };
        nodes.iter().filter(|path| path.exists()).try_for_each(|path| self.add_host_node(path))
    }

    fn apply(&mut self, edits: &CdiEdits) -> Result<(), String> {
        self.env.extend(edits.env.iter().flatten().cloned());
        edits.device_nodes.iter().flatten().try_for_each(|node| self.add_node(node))?;
        for mount in edits.mounts.iter().flatten() {
            let is_read_only = mount.options.iter().flatten().any(|option| option == "ro");
            self.add_mount(&mount.host_path, &mount.container_path, is_read_only)?;
            for name in library_names(Path::new(&mount.host_path)) {
                self.add_link(format!("{LIBRARY_DIRECTORY}/{name}"), &mount.container_path);
            }
        }
        for (target, path) in edits.hooks.iter().flatten().flat_map(cdi::CdiHook::links) {
            self.add_link(path.into(), target);
            if let Some((_, name)) = path.rsplit_once('/').filter(|(_, name)| is_library(name)) {
                self.add_link(format!("{LIBRARY_DIRECTORY}/{name}"), path);
            }
        }
        Ok(())
    }

    fn add_host_node(&mut self, path: &Path) -> Result<(), String> {
        self.add_node(&CdiNode { path: path.to_string_lossy().into(), ..CdiNode::default() })
    }

    fn add_node(&mut self, node: &CdiNode) -> Result<(), String> {
        let source = node.host_path.as_deref().filter(|path| !path.is_empty()).unwrap_or(&node.path);
        // No node works on a container's root.
        if !node.path.starts_with("/dev/") {
            return self.add_mount(source, &node.path, false);
        }
        let stated_type = match node.kind.as_deref() {
            Some("c" | "u") => Some(libc::S_IFCHR),
            Some("b") => Some(libc::S_IFBLK),
            _ => None,
        };
        let stated = stated_type.zip(node.major.filter(|&major| major > 0));
        let (mode, number) = match (stated, fs::metadata(source)) {
            (Some((kind, major)), _) => (kind | 0o666, rustix::fs::makedev(major, node.minor.unwrap_or(0))),
            (None, Ok(found)) if matches!(found.mode() & libc::S_IFMT, libc::S_IFCHR | libc::S_IFBLK) => {
                (found.mode(), found.rdev())
            }
            (None, Ok(_)) => return self.add_mount(source, &node.path, false),
            (None, Err(error)) => return Err(format!("{source}: {error}; is its driver loaded?")),
        };
        let mode = mode & libc::S_IFMT | node.file_mode.unwrap_or(mode) & 0o777;
        self.nodes.retain(|earlier| earlier.path != node.path);
        self.nodes.push(DeviceFile { path: node.path.clone(), mode, number, uid: node.uid, gid: node.gid });
        Ok(())
    }

    fn add_mount(&mut self, source: &str, target: &str, read_only: bool) -> Result<(), String> {
        if let Err(error) = fs::metadata(source) {
            return Err(format!("{source}, which a CDI file names: {error}; generate that file again"));
        }
        self.mounts.retain(|earlier| earlier.target != target.as_bytes());
        self.mounts.push(Volume { source: source.into(), target: target.into(), read_only });
        Ok(())
    }

    fn add_link(&mut self, path: String, target: &str) {
        if self.links.iter().all(|earlier| earlier.path != path) {
            self.links.push(DeviceLink { path, target: target.into() });
        }
    }
}

/// Whether its target is `/dev` itself.
pub(crate) fn covers_dev(volume: &Volume) -> bool {
    volume.target.split(|&byte| byte == b'/').filter(|step| !matches!(*step, b"" | b".")).eq([b"dev"])
}

fn is_library(name: &str) -> bool {
    name.starts_with("lib") && (name.ends_with(".so") || name.contains(".so."))
}

/// A library's own name, and those such as `libcuda.so.1` that the host's `ldconfig` has linked to it.
fn library_names(path: &Path) -> Vec<String> {
    let Some(name) = path.file_name().and_then(|it| it.to_str()).filter(|name| is_library(name)) else {
        return Vec::new();
    };
    let inode = |path: &Path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
    let (stem, own) = (name.split_once(".so").map_or(name, |(stem, _)| stem), inode(path));
    let aliases = (0..10).map(|major| format!("{stem}.so.{major}"));
    aliases.filter(|alias| inode(&path.with_file_name(alias)) == own).chain([name.into()]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(files: &[(&str, &str)], item: &str) -> Result<ContainerDevices, String> {
        let dir = tempfile::tempdir().unwrap();
        let directories = ["etc", "run"].map(|name| dir.path().join(name));
        for directory in &directories {
            fs::create_dir(directory).unwrap();
        }
        for (path, text) in files {
            fs::write(dir.path().join(path), text).unwrap();
        }
        let mut devices = ContainerDevices::default();
        devices
            .add_grant(&DeviceGrant::of("fpga", item), &cdi::specs(&directories, "fpga")?)
            .map(|()| devices)
    }

    #[test]
    fn a_generated_file_counts_before_an_installed_one_and_another_classs_fault_not_at_all() {
        let spec = |major| {
            format!(
                "kind: a.com/fpga\ndevices:\n- name: 0\n  containerEdits:\n    deviceNodes:\n    - {{path: /dev/x, type: c, major: {major}}}\n"
            )
        };
        let files =
            [("etc/a.yaml", &*spec(7)), ("run/a.yaml", &spec(8)), ("run/b.json", "{\"kind\": \"b/nic\"")];
        assert_eq!(found(&files, "0").unwrap().nodes[0].number, rustix::fs::makedev(8, 0));
        assert_eq!(found(&files, "1").unwrap(), ContainerDevices::default());
    }

    #[test]
    fn a_file_that_is_broken_or_out_of_date_is_named() {
        assert!(found(&[("etc/a.json", "{\"kind\": \"a/fpga\"")], "0").unwrap_err().contains("etc/a.json"));
        let gone = r#"{"kind": "a/fpga", "devices": [{"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/nonesuch"}]}}]}"#;
        assert!(found(&[("etc/a.json", gone)], "0").unwrap_err().contains("/dev/nonesuch"));
    }
}
