//! The thread that keeps imported images and jobs' files. It answers the first shard's requests about them, one after another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_image::{Blob, Entry, Library, Manifest};
use kaon_runtime::{ConnId, Post};
use kaon_schema::message::{AskImages, BlobPiece, Denial, Denied, ImageBlob, ImageInfo, ImageList, PutBlob};
use kaon_schema::{InvalidJob, Message, STORE_SHARD, Template, limits};

use crate::blobs::bundles::Bundles;
use crate::shard::{Letter, Mail};
use crate::uploads::{OpenUpload, Uploads};
use crate::users::{UserId, Users};

/// The library's name in a state directory.
pub(crate) const DIR: &str = "images";
const IMAGES_PER_LIST: usize = 128;
/// This often, it deletes what abandoned imports have left.
const TIDY_TIME: Duration = Duration::from_secs(3600);

/// What the first shard wants of the blob service.
pub struct Errand(pub(crate) Work);

pub(crate) enum Work {
    Request {
        conn: ConnId,
        user: UserId,
        request: Box<Message>,
        /// For one that changes the library: the ids of the images that services have, and one's name for each.
        in_use: BTreeMap<String, String>,
    },
    Closed(ConnId),
    /// As they are stored. This comes first, and at each change.
    Users(Arc<Users>),
}

/// Checks that a template's image has a name that a library or a registry could know.
pub(crate) fn check_image(template: &Template) -> Result<(), InvalidJob> {
    let is_valid = template.container.as_ref().is_none_or(|it| kaon_image::canonical_name(&it.image).is_ok());
    if is_valid { Ok(()) } else { Err(InvalidJob::Image) }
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

pub(crate) struct BlobService {
    /// Absent for an embedded cluster whose user has no state directory.
    library: Option<Library>,
    bundles: Bundles,
    uploads: Uploads,
    users: Arc<Users>,
    shards: Post<Mail>,
}

impl BlobService {
    pub fn new(library: Option<Library>, bundles: Bundles, uploads: Uploads, shards: Post<Mail>) -> Self {
        Self { library, bundles, uploads, users: Arc::default(), shards }
    }

    /// Serves until the first shard has stopped.
    pub fn run(mut self, errands: &Receiver<Vec<Errand>>) {
        self.announce();
        // Nothing may be deleted before the users are known.
        let Ok(first) = errands.recv() else { return };
        first.into_iter().for_each(|errand| self.carry_out(errand));
        let (mut collected, mut tidied) = (Instant::now(), Instant::now());
        loop {
            match errands.recv_timeout(self.bundles.interval().saturating_sub(collected.elapsed())) {
                Ok(batch) => batch.into_iter().for_each(|errand| self.carry_out(errand)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if collected.elapsed() >= self.bundles.interval() {
                self.bundles.collect(&self.users);
                collected = Instant::now();
            }
            if tidied.elapsed() >= TIDY_TIME {
                self.tidy();
                tidied = Instant::now();
            }
        }
    }

    fn carry_out(&mut self, Errand(work): Errand) {
        match work {
            Work::Request { conn, user, request, in_use } => self.on_request(conn, user, *request, &in_use),
            Work::Closed(conn) => {
                self.bundles.on_closed(conn);
                self.uploads.open.remove(&conn);
            }
            Work::Users(users) => {
                let earlier = std::mem::replace(&mut self.users, users);
                if let Err(error) = self.delete_uploads_of_the_revoked(&earlier) {
                    tracing::warn!(%error, "can't delete the uploads of a revoked token");
                }
            }
        }
    }

    fn delete_uploads_of_the_revoked(&mut self, earlier: &Users) -> Result<(), kaon_image::Error> {
        let is_revoked = |owner: &u64| self.users.get(UserId(*owner)).is_none();
        self.uploads.open.retain(|_, open| !is_revoked(&open.user.0));
        for owner in self.bundles.library.owners()?.into_iter().filter(is_revoked) {
            self.bundles.collect_of(UserId(owner), &self.users);
        }
        let Some(library) = &self.library else { return Ok(()) };
        // An embedded cluster shares this library with a master whose users it doesn't know.
        let were_known = library.owners()?.into_iter().filter(|&owner| earlier.get(UserId(owner)).is_some());
        were_known.filter(is_revoked).try_for_each(|owner| library.delete_blobs_of(owner, |_| false))
    }

    fn on_request(
        &mut self,
        conn: ConnId,
        user: UserId,
        request: Message,
        in_use: &BTreeMap<String, String>,
    ) {
        let is_change = matches!(request, Message::AddImage(_) | Message::RemoveImage(_));
        let answer = self
            .spare(&request, in_use)
            .and_then(|()| self.answer(conn, user, request))
            .unwrap_or_else(Message::from);
        if is_change {
            self.forget_the_spared(in_use);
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

    fn answer(&mut self, conn: ConnId, user: UserId, request: Message) -> Result<Message, Denied> {
        let is_bundle = match &request {
            Message::PutBlob(put) => put.is_bundle,
            Message::ReadBlob(read) => read.is_bundle,
            _ => false,
        };
        let Some(library) = is_bundle.then_some(&self.bundles.library).or(self.library.as_ref()).cloned()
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
                BlobPiece { offset: self.put(conn, user, put, &library)?, bytes: Vec::new() }.into()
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
    fn put(&mut self, conn: ConnId, user: UserId, put: PutBlob, library: &Library) -> Result<u64, Denied> {
        let (blob, open) = (blob(&put.blob)?, self.uploads.open.remove(&conn));
        let open = open.filter(|open| *open.upload.blob() == blob && open.upload.written() == put.offset);
        if put.is_bundle && open.is_none() {
            self.bundles.admit(conn, &blob)?;
        }
        let mut open = match open {
            Some(open) => open,
            None if put.offset != 0 => {
                return Err(Denied {
                    kind: Denial::Conflict,
                    message: "a blob's bytes must come in order, from 0".into(),
                });
            }
            None if library.has(&blob) => return Ok(blob.bytes),
            None => {
                let upload = library.upload(blob.clone()).map_err(denied)?;
                // Files that no job needs any more are kept only to spare another upload.
                let reserved_bytes = self.find_room(user, &blob, put.is_bundle, library).or_else(|_| {
                    self.bundles.collect_of(user, &self.users);
                    self.find_room(user, &blob, put.is_bundle, library)
                })?;
                OpenUpload { upload, user, reserved_bytes }
            }
        };
        open.check_disk(library, put.bytes.len())?;
        open.upload.append(&put.bytes).map_err(denied)?;
        let written = open.upload.written();
        if written < blob.bytes {
            self.uploads.open.insert(conn, open);
            return Ok(written);
        }
        open.upload.finish().and_then(|()| library.set_owner(&blob.digest, open.user.0)).map_err(denied)?;
        Ok(written)
    }

    /// Returns how much of the disk must stay free meanwhile. An admin's image is the cluster's, and not theirs.
    fn find_room(&self, user: UserId, blob: &Blob, is_bundle: bool, target: &Library) -> Result<u64, Denied> {
        let libraries = Vec::from_iter(self.library.iter().chain([&self.bundles.library]));
        let room = self.uploads.room(user, target, &libraries).map_err(denied)?;
        match !is_bundle && self.users.get(user).is_some_and(|user| user.is_admin()) {
            true => room.check_disk(blob)?,
            false => room.check_user(blob)?,
        }
        Ok(room.reserved_bytes)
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
