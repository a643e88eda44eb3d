//! `kaon image`: imports, lists and removes container images.

use std::path::PathBuf;

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_client::images::{ImageInfo, Images, Import, stored_bytes};
use kaon_client::json::time;
use kaon_client::{Client, Denial, Error, Stream};
use serde_json::json;

use crate::cluster::connect::{self, ClusterFlags, cluster_flags};
use crate::failure::{Failure, status};
use crate::output::sink::{Sink, escape_control};
use crate::output::table;

#[derive(Bpaf)]
pub enum ImageCommand {
    /// Upload an image to the master, which serves it to the agents
    #[bpaf(command)]
    Import {
        /// The name for --image, such as app:1.0; it replaces any image of that name
        #[bpaf(long, argument("REF"))]
        name: String,
        #[bpaf(external(image_store_flags))]
        cluster: ImageStoreFlags,
        /// An OCI layout, as a directory or a tar, or an archive from `docker save`
        #[bpaf(positional("FILE"))]
        file: PathBuf,
    },
    /// List the imported images
    #[bpaf(command)]
    List(#[bpaf(external(image_store_flags))] ImageStoreFlags),
    /// Delete an imported image
    #[bpaf(command)]
    Remove {
        #[bpaf(external(image_store_flags))]
        cluster: ImageStoreFlags,
        /// The image's name
        #[bpaf(positional("REF"))]
        name: String,
    },
}

#[derive(Bpaf)]
pub struct ImageStoreFlags {
    #[bpaf(external(cluster_flags))]
    common: ClusterFlags,
    /// Use the images of this host's embedded clusters, even if a cluster is configured
    #[bpaf(long)]
    local: bool,
}

impl ImageStoreFlags {
    fn request<T>(&self, request: impl FnOnce(&mut Images) -> Result<T, Error>) -> Result<T, Failure> {
        let options = connect::options(self.common.access.clone(), self.local)?;
        let client = Client::connect(&options)?;
        request(&mut connect::warn_when_disconnected(client.line()?).into()).map_err(|error| match error {
            Error::Denied { kind: Denial::NotFound, .. } => {
                Failure::usage(error).hint("`kaon image list` lists the images")
            }
            other => Failure::of_request(other, &options),
        })
    }
}

pub fn run(command: ImageCommand, sink: &mut Sink) -> Result<u8, Failure> {
    match command {
        ImageCommand::Import { name, cluster, file } => {
            let import =
                Import::open(if file.as_os_str() == "-" { "/dev/stdin".as_ref() } else { &file }, &name)?;
            let (image, warning) =
                cluster.request(|images| Ok((images.import(import)?, images.take_warning())))?;
            if let Some(warning) = warning {
                crate::output::sink::warn(&warning);
            }
            if cluster.common.json {
                sink.write(Stream::Stdout, json_line(&image).as_bytes())?;
            } else {
                sink.say(&format!(
                    "imported {}: {}, {}",
                    escape_control(&image.name),
                    short_id(&image),
                    size(&image)
                ))?;
            }
        }
        ImageCommand::List(cluster) => {
            let images = cluster.request(Images::list)?;
            let text =
                if cluster.common.json { images.iter().map(json_line).collect() } else { table(&images) };
            sink.write(Stream::Stdout, text.as_bytes())?;
        }
        ImageCommand::Remove { cluster, name } => {
            cluster.request(|images| images.remove(&name))?;
            sink.say(&format!("removed {}", escape_control(&name)))?;
        }
    }
    Ok(status::SUCCESS)
}

fn json_line(image: &ImageInfo) -> String {
    let line = json!({
        "name": image.name, "id": image.config.digest, "layers": image.layers.len(), "bytes": stored_bytes(image),
        "imported": time(image.imported_us),
    });
    format!("{line}\n")
}

fn table(images: &[ImageInfo]) -> String {
    let row = |image: &ImageInfo| {
        vec![
            escape_control(&image.name),
            short_id(image),
            image.layers.len().to_string(),
            size(image),
            time(image.imported_us),
        ]
    };
    table::text(&["NAME", "ID", "LAYERS", "SIZE", "IMPORTED"], images.iter().map(row))
}

/// The first 12 digits of its digest, as Docker shows it.
fn short_id(image: &ImageInfo) -> String {
    format!("{:.12}", escape_control(image.config.digest.trim_start_matches("sha256:")))
}

fn size(image: &ImageInfo) -> String {
    ByteSize(stored_bytes(image)).display().iec().to_string()
}
