//! The thread that keeps imported images and jobs' files. It answers the first shard's requests about them, one after another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_image::{Blob, Entry, Library, Manifest, Upload};
use kaon_runtime::{ConnId, Post};
use kaon_schema::message::{AskImages, BlobPiece, Denial, Denied, ImageBlob, ImageInfo, ImageList, PutBlob};
use kaon_schema::{Message, STORE_SHARD, Template, limits};

use crate::parcels::Parcels;
use crate::shard::{Letter, Mail};

/// The library's name in a state directory.
pub(crate) const DIR: &str = "images";
const IMAGES_PER_LIST: usize = 128;
/// This often, it deletes what abandoned imports have left.
const TIDY_TIME: Duration = Duration::from_secs(3600);

/// What the first shard wants of the librarian.
pub struct Errand {
    pub(crate) conn: ConnId,
    /// With none, the connection has ended.
    pub(crate) request: Option<Message>,
    /// For a request that changes the library: the ids of the images that services have, and one's name for each.
    pub(crate) in_use: BTreeMap<String, String>,
}

/// The id of each imported image, by name.
#[derive(Clone, Default)]
pub(crate) struct Catalog(Arc<BTreeMap<String, String>>);

impl Catalog {
    /// Ties a template to the image that its name means now. An agent that has that one then asks nobody.
    pub fn pin(&self, template: &mut Arc<Template>) {
        if template.container.is_some()
            && let Some(container) = &mut Arc::make_mut(template).container
        {
            container.pinned = self.0.get(&container.image).cloned().unwrap_or_default();
        }
    }
}

pub(crate) struct Librarian {
    /// Absent for an embedded cluster whose user has no state directory.
    library: Option<Library>,
    parcels: Parcels,
    uploads: BTreeMap<ConnId, Upload>,
    shards: Post<Mail>,
}

impl Librarian {
    pub fn new(library: Option<Library>, parcels: Parcels, shards: Post<Mail>) -> Self {
        Self { library, parcels, uploads: BTreeMap::new(), shards }
    }

    /// Serves until the first shard has stopped.
    pub fn run(mut self, errands: &Receiver<Vec<Errand>>) {
        self.announce();
        let mut tidied = Instant::now();
        loop {
            match errands.recv_timeout(self.parcels.interval()) {
                Ok(batch) => batch.into_iter().for_each(|errand| self.carry_out(errand)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            self.parcels.collect();
            if tidied.elapsed() >= TIDY_TIME {
                self.tidy();
                tidied = Instant::now();
            }
        }
    }

    fn carry_out(&mut self, Errand { conn, request, in_use }: Errand) {
        let Some(request) = request else {
            self.parcels.on_closed(conn);
            return drop(self.uploads.remove(&conn));
        };
        let is_change = matches!(request, Message::AddImage(_) | Message::RemoveImage(_));
        let answer = self
            .spare(&request, &in_use)
            .and_then(|()| self.answer(conn, request))
            .unwrap_or_else(Message::from);
        if is_change {
            self.forget_the_spared(&in_use);
            self.announce();
        }
        self.shards.to(STORE_SHARD).send_blocking(Letter::Answer(conn, answer).into());
    }

    /// Sees to it that a request costs no service its image. One that is replaced stays, as `NAME@ID`.
    fn spare(&self, request: &Message, in_use: &BTreeMap<String, String>) -> Result<(), Denied> {
        let (name, successor) = match request {
            Message::AddImage(add) => (&add.image.name, Some(&add.image.config.digest)),
            Message::RemoveImage(remove) => (&remove.name, None),
            _ => return Ok(()),
        };
        let Some((library, old)) = self.library.as_ref().and_then(|it| Some((it, it.get(name).ok()?))) else {
            return Ok(());
        };
        let id = old.manifest.id().to_string();
        match (in_use.get(&id), successor) {
            (Some(service), None) => Err(Denied::new(
                Denial::Conflict,
                format!("service {service} has the image {name}; update or remove that first"),
            )),
            (Some(_), Some(new)) if *new != id => {
                let untagged = old.name.split('@').next().unwrap_or_default();
                library.put(&format!("{untagged}@{id}"), &old.manifest).map(drop).map_err(denied)
            }
            _ => Ok(()),
        }
    }

    fn forget_the_spared(&self, in_use: &BTreeMap<String, String>) {
        let Some(library) = &self.library else { return };
        for Entry { name, manifest, .. } in library.list().unwrap_or_default() {
            let id = manifest.id().to_string();
            if name.ends_with(&id) && !in_use.contains_key(&id) {
                let _ = library.remove(&name);
            }
        }
    }

    fn answer(&mut self, conn: ConnId, request: Message) -> Result<Message, Denied> {
        let is_parcel = match &request {
            Message::PutBlob(put) => put.is_parcel,
            Message::ReadBlob(read) => read.is_parcel,
            _ => false,
        };
        let Some(library) = is_parcel.then_some(&self.parcels.library).or(self.library.as_ref()).cloned()
        else {
            let kind =
                if matches!(request, Message::AskImages(_)) { Denial::NotFound } else { Denial::Invalid };
            return Err(Denied {
                kind,
                message: "there is nowhere to keep images; set HOME or XDG_STATE_HOME".into(),
            });
        };
        let one = |entry| ImageList { images: vec![info(entry)], last: true }.into();
        Ok(match request {
            Message::AskImages(AskImages { name, id, .. }) if !name.is_empty() && id.is_empty() => {
                one(library.get(&name).map_err(denied)?)
            }
            Message::AskImages(AskImages { id, after, .. }) => {
                let is_wanted = |it: &Entry| {
                    if id.is_empty() { it.name > after } else { it.manifest.id().to_string() == id }
                };
                let entries = library.list().map_err(denied)?.into_iter().filter(is_wanted);
                let images = Vec::from_iter(entries.take(IMAGES_PER_LIST).map(info));
                ImageList { last: images.len() < IMAGES_PER_LIST, images }.into()
            }
            Message::PutBlob(put) => {
                BlobPiece { offset: self.put(conn, put, &library)?, bytes: Vec::new() }.into()
            }
            Message::ReadBlob(read) => {
                let bytes =
                    library.read(&read.digest.parse().map_err(denied)?, read.offset, limits::BATCH_BYTES);
                BlobPiece { offset: read.offset, bytes: bytes.map_err(denied)? }.into()
            }
            Message::AddImage(add) => {
                let layers = add.image.layers.iter().map(blob).collect::<Result<_, _>>()?;
                one(library
                    .put(&add.image.name, &Manifest { config: blob(&add.image.config)?, layers })
                    .map_err(denied)?)
            }
            Message::RemoveImage(remove) => one(library.remove(&remove.name).map_err(denied)?),
            other => return Err(Denied::new(Denial::Invalid, format!("{} is no request", other.name()))),
        })
    }

    /// Returns how many of the blob's bytes are here.
    fn put(&mut self, conn: ConnId, put: PutBlob, library: &Library) -> Result<u64, Denied> {
        let (blob, open) = (blob(&put.blob)?, self.uploads.remove(&conn));
        let open = open.filter(|open| *open.blob() == blob && open.written() == put.offset);
        if put.is_parcel && open.is_none() {
            self.parcels.admit(conn, &blob)?;
        }
        let mut upload = match open {
            Some(open) => open,
            None if put.offset != 0 => {
                return Err(Denied {
                    kind: Denial::Conflict,
                    message: "a blob's bytes must come in order, from 0".into(),
                });
            }
            None if library.has(&blob) => return Ok(blob.bytes),
            None => library.upload(blob.clone()).map_err(denied)?,
        };
        upload.append(&put.bytes).map_err(denied)?;
        let written = upload.written();
        match written == blob.bytes {
            true => upload.finish().map_err(denied)?,
            false => _ = self.uploads.insert(conn, upload),
        }
        Ok(written)
    }

    fn announce(&mut self) {
        let entries = self.library.as_ref().map_or(Ok(Vec::new()), Library::list);
        let entries = entries
            .inspect_err(|error| tracing::error!(%error, "can't list the imported images"))
            .unwrap_or_default();
        let catalog = Catalog(Arc::new(
            entries.into_iter().map(|it| (it.name, it.manifest.id().to_string())).collect(),
        ));
        self.shards.broadcast(|| Letter::Catalog(catalog.clone()).into());
        self.shards.flush_blocking();
    }

    fn tidy(&self) {
        if let Some(Err(error)) = self.library.as_ref().map(Library::collect) {
            tracing::warn!(%error, "can't delete unused blobs");
        }
    }
}

fn blob(blob: &ImageBlob) -> Result<Blob, Denied> {
    Ok(Blob { digest: blob.digest.parse().map_err(denied)?, bytes: blob.bytes })
}

fn info(Entry { name, manifest, imported_us }: Entry) -> ImageInfo {
    let shown = |blob: &Blob| ImageBlob { digest: blob.digest.to_string(), bytes: blob.bytes };
    ImageInfo {
        name,
        config: shown(&manifest.config),
        layers: manifest.layers.iter().map(shown).collect(),
        imported_us,
    }
}

fn denied(error: kaon_image::Error) -> Denied {
    let kind = match &error {
        error if error.is_not_found() => Denial::NotFound,
        error if error.is_bad_input() => Denial::Invalid,
        _ => Denial::Store,
    };
    Denied { kind, message: error.to_string() }
}
