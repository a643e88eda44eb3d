//! Reads the host's files of the Container CdiDevice Interface, in which a vendor says what a container needs to use a
//! device.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

/// A later directory overrides an earlier one.
pub(crate) const DIRECTORIES: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

/// One file.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CdiSpec {
    /// As `vendor.com/class`.
    kind: String,
    devices: Vec<CdiDevice>,
    /// For a container that has any of its devices.
    pub container_edits: Option<CdiEdits>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CdiDevice {
    name: String,
    pub container_edits: Option<CdiEdits>,
}

/// Tools write `null` for any of these.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CdiEdits {
    pub env: Option<Vec<String>>,
    pub device_nodes: Option<Vec<CdiNode>>,
    pub mounts: Option<Vec<CdiMount>>,
    pub hooks: Option<Vec<CdiHook>>,
}

/// What is left out is as the host's node has it.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CdiNode {
    pub path: String,
    pub host_path: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<String>,
    pub major: Option<u32>,
    pub minor: Option<u32>,
    pub file_mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CdiMount {
    pub host_path: String,
    pub container_path: String,
    pub options: Option<Vec<String>>,
}

#[derive(Deserialize)]
pub(crate) struct CdiHook {
    args: Option<Vec<String>>,
}

impl CdiSpec {
    pub fn device(&self, name: &str) -> Option<&CdiDevice> {
        self.devices.iter().find(|device| device.name == name)
    }
}

impl CdiHook {
    /// The links that NVIDIA's `create-symlinks` would make, each as its target and its path.
    pub fn links(&self) -> impl Iterator<Item = (&str, &str)> {
        let args = self.args.iter().flatten().skip_while(|arg| *arg != "create-symlinks");
        args.filter_map(|arg| arg.strip_prefix("--link=").unwrap_or(arg).split_once("::"))
    }
}

/// Those for devices of this class, such as `gpu`, from any vendor. The one that counts most is first. An error is for
/// the user.
pub(crate) fn specs(directories: &[impl AsRef<Path>], class: &str) -> Result<Vec<CdiSpec>, String> {
    let (mut specs, suffix) = (Vec::new(), format!("/{class}"));
    for directory in directories.iter().rev() {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        let mut paths: Vec<PathBuf> = entries.map(|entry| entry.path()).collect();
        paths.sort();
        for path in paths {
            let parse: fn(&str) -> Result<CdiSpec, String> = match path.extension().and_then(|it| it.to_str())
            {
                Some("json") => |text| serde_json::from_str(text).map_err(|error| error.to_string()),
                Some("yaml") => |text| serde_norway::from_str(text).map_err(|error| error.to_string()),
                _ => continue,
            };
            // A fault in another class's file is no reason to fail.
            let Some(text) = fs::read_to_string(&path).ok().filter(|text| text.contains(&suffix)) else {
                continue;
            };
            let bad = |why| format!("the CDI file {} is invalid: {why}; generate it again", path.display());
            let spec = parse(&text).map_err(bad)?;
            if spec.kind.ends_with(&suffix) {
                specs.push(spec);
            }
        }
    }
    Ok(specs)
}
