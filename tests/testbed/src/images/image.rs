//! Images, and the forms in which tools save them.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Cursor, Read, Write};
use std::path::Path;

use kaon_image::{ARCHITECTURE, Blob, BlobSource, Digest, ImageManifest};
use serde_json::{Value, json};

use super::Layer;

pub(super) const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

/// How a layer is stored.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub enum Compression {
    None,
    #[default]
    Gzip,
    Zstd,
}

impl Compression {
    /// Compresses `plain`.
    pub fn apply(self, plain: &[u8]) -> Vec<u8> {
        match self {
            Compression::None => plain.to_vec(),
            Compression::Zstd => zstd::encode_all(plain, 1).unwrap(),
            Compression::Gzip => {
                let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
                encoder.write_all(plain).unwrap();
                encoder.finish().unwrap()
            }
        }
    }
}

/// An image in memory, for this host's architecture unless it is given another.
#[derive(Clone, Debug)]
pub struct Image {
    tars: Vec<Vec<u8>>,
    config: Value,
    compression: Compression,
}

impl Default for Image {
    fn default() -> Image {
        let rootfs = json!({"type": "layers", "diff_ids": []});
        let config = json!({"os": "linux", "architecture": ARCHITECTURE, "rootfs": rootfs});
        Image { tars: Vec::new(), config, compression: Compression::default() }
    }
}

impl Image {
    /// An image with no layers.
    pub fn new() -> Image {
        Image::default()
    }

    /// Adds a layer on top.
    pub fn layer(self, layer: Layer) -> Image {
        self.tar(layer.tar())
    }

    /// Adds a layer that something else has made.
    pub fn tar(mut self, tar: Vec<u8>) -> Image {
        self.config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(json!(Digest::of(&tar)));
        self.tars.push(tar);
        self
    }

    /// Sets how all layers are stored.
    pub fn compression(self, compression: Compression) -> Image {
        Image { compression, ..self }
    }

    /// Sets `Entrypoint`.
    pub fn entrypoint(self, words: &[&str]) -> Image {
        self.edit(|config| config["config"]["Entrypoint"] = json!(words))
    }

    /// Sets `Cmd`.
    pub fn command(self, words: &[&str]) -> Image {
        self.edit(|config| config["config"]["Cmd"] = json!(words))
    }

    /// Sets `Env`, each as `NAME=value`.
    pub fn env(self, variables: &[&str]) -> Image {
        self.edit(|config| config["config"]["Env"] = json!(variables))
    }

    /// Sets `User`.
    pub fn user(self, user: &str) -> Image {
        self.edit(|config| config["config"]["User"] = json!(user))
    }

    /// Sets `WorkingDir`.
    pub fn directory(self, directory: &str) -> Image {
        self.edit(|config| config["config"]["WorkingDir"] = json!(directory))
    }

    /// Sets the platform, such as `linux` and `s390x`.
    pub fn platform(self, os: &str, architecture: &str) -> Image {
        self.edit(|config| (config["os"], config["architecture"]) = (json!(os), json!(architecture)))
    }

    /// Changes the config in any way.
    pub fn edit(mut self, edit: impl FnOnce(&mut Value)) -> Image {
        edit(&mut self.config);
        self
    }

    /// The config's digest.
    pub fn id(&self) -> Digest {
        Digest::of(self.config.to_string().as_bytes())
    }

    /// Compresses the layers.
    pub fn pack(&self) -> Packed {
        let mut blobs = BTreeMap::new();
        let mut keep = |content: Vec<u8>| {
            let blob = Blob::of(&content);
            blobs.insert(blob.digest.clone(), content);
            blob
        };
        let config = keep(self.config.to_string().into());
        let layers = self.tars.iter().map(|tar| keep(self.compression.apply(tar))).collect();
        let manifest = ImageManifest { config, layers };
        let suffix = ["", "+gzip", "+zstd"][self.compression as usize];
        let layer_type = format!("application/vnd.oci.image.layer.v1.tar{suffix}");
        let document = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": describe(&manifest.config, "application/vnd.oci.image.config.v1+json"),
            "layers": manifest.layers.iter().map(|layer| describe(layer, &layer_type)).collect::<Value>(),
        });
        let document = document.to_string();
        let mut descriptor = describe(&Blob::of(document.as_bytes()), MANIFEST_TYPE);
        descriptor["platform"] =
            json!({"os": self.config["os"], "architecture": self.config["architecture"]});
        Packed { manifest, blobs, document, descriptor, opened: Vec::new() }
    }

    /// Writes an OCI layout, or adds the image to the one in `dir`.
    pub fn write_layout(&self, dir: &Path, name: &str) {
        let index = fs::read(dir.join("index.json")).map(|index| serde_json::from_slice(&index).unwrap());
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        for (path, content) in self.layout(name, index.ok()) {
            fs::write(dir.join(path), content).unwrap();
        }
    }

    /// Writes an OCI layout as one tar.
    pub fn write_oci_tar(&self, path: &Path, name: &str) {
        let files = self.layout(name, None).into_iter();
        fs::write(path, files.fold(Layer::new(), |tar, (path, content)| tar.file(&path, content)).tar())
            .unwrap();
    }

    /// Writes what `docker save` wrote before Docker 25: plain layers, and a symbolic link for a repeated one.
    pub fn write_docker_tar(&self, path: &Path, name: &str) {
        let config = format!("{}.json", self.id().hex());
        let mut archive = Layer::new().file(&config, self.config.to_string());
        let paths: Vec<_> = (0..self.tars.len()).map(|place| format!("{place:064x}/layer.tar")).collect();
        for (place, tar) in self.tars.iter().enumerate() {
            archive = match self.tars[..place].iter().position(|earlier| earlier == tar) {
                Some(earlier) => archive.symlink(&paths[place], &format!("../{}", paths[earlier])),
                None => archive.file(&paths[place], tar),
            };
        }
        let listing = json!([{"Config": config, "RepoTags": [name], "Layers": paths}]);
        fs::write(path, archive.file("manifest.json", listing.to_string()).tar()).unwrap();
    }

    fn layout(&self, name: &str, index: Option<Value>) -> Vec<(String, Vec<u8>)> {
        let Packed { mut blobs, document, mut descriptor, .. } = self.pack();
        blobs.insert(Digest::of(document.as_bytes()), document.into());
        descriptor["annotations"] = json!({"org.opencontainers.image.ref.name": name});
        let mut index = index.unwrap_or_else(|| json!({"schemaVersion": 2, "manifests": []}));
        index["manifests"].as_array_mut().unwrap().push(descriptor);
        let blobs =
            blobs.into_iter().map(|(digest, content)| (format!("blobs/sha256/{}", digest.hex()), content));
        let marker = ("oci-layout".into(), br#"{"imageLayoutVersion":"1.0.0"}"#.into());
        blobs.chain([marker, ("index.json".into(), index.to_string().into())]).collect()
    }
}

/// An image's blobs in memory, as a [`BlobSource`].
#[derive(Clone, Debug)]
pub struct Packed {
    /// Lists the blobs.
    pub manifest: ImageManifest,
    /// The content of the config and the layers.
    pub blobs: BTreeMap<Digest, Vec<u8>>,
    /// The OCI manifest.
    pub document: String,
    /// What an index says of the OCI manifest.
    pub descriptor: Value,
    /// Every blob that was opened, in order.
    pub opened: Vec<Digest>,
}

impl BlobSource for Packed {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        self.opened.push(blob.digest.clone());
        Ok(Box::new(Cursor::new(self.blobs.get(&blob.digest).ok_or(io::ErrorKind::NotFound)?)))
    }
}

fn describe(blob: &Blob, media_type: &str) -> Value {
    json!({"mediaType": media_type, "digest": blob.digest, "size": blob.bytes})
}
