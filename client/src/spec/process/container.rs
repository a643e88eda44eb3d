//! The container that a job's tasks run in.

use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use kaon_schema::Container;

use crate::spec::{BadJob, TaskSpec};

/// A file or a directory of the agent's host, and where a container sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// On the agent's host. A relative one is from this process's directory.
    pub source: PathBuf,
    /// In the container, from its root.
    pub target: PathBuf,
    /// Whether the container can't change it.
    pub read_only: bool,
}

pub(in crate::spec) fn of(spec: &TaskSpec) -> Result<Option<Container>, BadJob> {
    let Some(image) = &spec.image else {
        return if spec.volumes.is_empty() { Ok(None) } else { Err(BadJob::VolumeWithoutImage) };
    };
    let to_wire = |Volume { source, target, read_only }: &Volume| {
        Ok(kaon_schema::Volume {
            source: std::path::absolute(source).map_err(BadJob::NoDirectory)?.into_os_string().into_vec(),
            target: target.as_os_str().as_bytes().to_vec(),
            read_only: *read_only,
        })
    };
    Ok(Some(Container {
        image: image_name(image)?,
        volumes: spec.volumes.iter().map(to_wire).collect::<Result<_, BadJob>>()?,
        skips_entrypoint: spec.shell || spec.skips_entrypoint,
        ..Container::default()
    }))
}

/// The one spelling by which the cluster knows an image.
pub(crate) fn image_name(text: &str) -> Result<String, BadJob> {
    kaon_image::canonical_name(text).map_err(BadJob::image)
}
