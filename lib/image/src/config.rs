//! An image's config.

use serde::Deserialize;

use crate::platform::Platform;
use crate::{Digest, ImageFault};

pub(crate) struct ParsedConfig {
    /// The digests of the layers' plain tars.
    pub diff_ids: Vec<Digest>,
    pub process: ProcessConfig,
}

/// How the image runs. Tools write `null` for any of these.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct ProcessConfig {
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub env: Option<Vec<String>>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
    #[cfg(feature = "cache")]
    pub stop_signal: Option<String>,
}

impl ProcessConfig {
    /// `WorkingDir` as an absolute path. As with Docker, `..` undoes the name before it, which need not exist.
    pub fn directory(&self) -> String {
        let mut parts = Vec::new();
        for part in self.working_dir.as_deref().unwrap_or_default().split('/') {
            match part {
                "" | "." => {}
                ".." => _ = parts.pop(),
                _ => parts.push(part),
            }
        }
        format!("/{}", parts.join("/"))
    }
}

#[derive(Deserialize)]
struct ConfigDocument {
    #[serde(flatten)]
    platform: Platform,
    config: Option<ProcessConfig>,
    rootfs: Option<Rootfs>,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<Digest>>,
}

impl ParsedConfig {
    /// Reads the config of an image that has `layers` layers and is to run on this host.
    pub fn parse(json: &[u8], layers: usize) -> Result<ParsedConfig, ImageFault> {
        let ConfigDocument { platform, config, rootfs } =
            serde_json::from_slice(json).map_err(ImageFault::malformed)?;
        let no_rootfs =
            || ImageFault::Unsupported("it has no rootfs, so this is not a container image".into());
        let diff_ids = rootfs.ok_or_else(no_rootfs)?.diff_ids.unwrap_or_default();
        if !platform.runs_here() {
            return Err(Platform::lacking([&platform]));
        }
        if diff_ids.len() != layers {
            return Err(ImageFault::malformed(format!("{} diff_ids for {layers} layers", diff_ids.len())));
        }
        let process = config.unwrap_or_default();
        let lists = [&process.entrypoint, &process.cmd, &process.env].into_iter().flatten().flatten();
        if lists.chain(&process.user).chain(&process.working_dir).any(|text| text.contains('\0')) {
            let why = "its Entrypoint, Cmd, Env, User or WorkingDir has a NUL byte; build the image again";
            return Err(ImageFault::Unsupported(why.into()));
        }
        Ok(ParsedConfig { diff_ids, process })
    }
}
