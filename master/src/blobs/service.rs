//! The blob service's loop. It answers the first shard's requests one after another, and collects in between.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kaon_blobs::{Blob, BlobError, BlobStore, OwnerId, UploadQuota};
use kaon_image::Library;
use kaon_runtime::{ConnId, ShardSenders};
use kaon_schema::message::{BlobPiece, Copies, Denial, Denied, PutBlob};
use kaon_schema::{Message, STORE_SHARD, limits};

use super::bundles::Bundles;
use super::copies::{LibraryCopies, unsettled};
use super::denials::{denied, no_space};
use super::images::{self, ImagesInUse};
use super::uploads::{OpenUpload, Uploads};
use crate::auth::{UserId, UserTable};
use crate::mailbox::catalog::ImageCatalog;
use crate::mailbox::{MasterMail, ShardEvent};
use crate::store::StoreError;

/// The image library's name in a state directory.
pub(crate) const DIR: &str = "images";
/// That of the bundles.
pub(crate) const BUNDLES_DIR: &str = "parcels";
/// How often the blobs of abandoned imports are deleted.
const IMAGE_COLLECT_INTERVAL: Duration = Duration::from_secs(3600);
const NO_LIBRARY: &str = "there is nowhere to keep images; set HOME or XDG_STATE_HOME";

/// A message from the first shard to the blob service.
pub struct BlobMail(pub(crate) BlobEvent);

pub(crate) enum BlobEvent {
    Request {
        conn: ConnId,
        user: UserId,
        request: Box<Message>,
        /// Filled only for a request that adds or removes an image.
        in_use: ImagesInUse,
    },
    Closed(ConnId),
    /// The stored users. This is the first event, and comes again at each change.
    Users(Arc<UserTable>),
}

pub(crate) struct BlobService {
    /// Absent for an embedded cluster whose user has no state directory.
    library: Option<Library>,
    bundles: Bundles,
    uploads: Uploads,
    /// Present for one of several masters.
    copies: Option<LibraryCopies>,
    /// Whether a part of an image has come since the library last caught up.
    has_new_blobs: bool,
    users: Arc<UserTable>,
    shards: ShardSenders<MasterMail>,
}

impl BlobService {
    pub fn new(
        library: Option<Library>,
        bundles: Bundles,
        uploads: Uploads,
        copies: Option<LibraryCopies>,
        shards: ShardSenders<MasterMail>,
    ) -> Self {
        Self { library, bundles, uploads, copies, has_new_blobs: false, users: Arc::default(), shards }
    }

    /// Serves until the first shard has stopped.
    pub fn run(mut self, mailbox: &Receiver<Vec<BlobMail>>) {
        log_catching_up(self.catch_up());
        self.broadcast_catalog();
        // Nothing may be collected before the users are known.
        let Ok(first) = mailbox.recv() else { return };
        self.on_batch(first);
        let mut bundles_due = Instant::now() + self.bundles.collect_interval();
        let mut images_due = Instant::now() + IMAGE_COLLECT_INTERVAL;
        loop {
            match mailbox.recv_timeout(bundles_due.saturating_duration_since(Instant::now())) {
                Ok(batch) => self.on_batch(batch),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if bundles_due <= Instant::now() {
                log_collection(self.bundles.collect(&self.users));
                log_catching_up(self.catch_up());
                bundles_due = Instant::now() + self.bundles.collect_interval();
            }
            if let Some(library) = &self.library
                && images_due <= Instant::now()
            {
                log_collection(library.blobs().collect());
                images_due = Instant::now() + IMAGE_COLLECT_INTERVAL;
            }
        }
    }

    fn on_batch(&mut self, batch: Vec<BlobMail>) {
        for BlobMail(event) in batch {
            match event {
                BlobEvent::Request { conn, user, request, in_use } => {
                    self.on_request(conn, user, *request, &in_use)
                }
                BlobEvent::Closed(conn) => {
                    self.bundles.on_closed(conn);
                    self.uploads.on_closed(conn);
                    if let Some(copies) = &mut self.copies {
                        copies.on_closed(conn);
                    }
                }
                BlobEvent::Users(users) => {
                    let previous = std::mem::replace(&mut self.users, users);
                    log_collection(self.delete_blobs_of_revoked_users(&previous));
                }
            }
        }
    }

    fn delete_blobs_of_revoked_users(&mut self, previous: &UserTable) -> Result<(), BlobError> {
        let is_revoked = |owner: OwnerId| self.users.get(UserId(owner.0)).is_none();
        self.uploads.abandon_those_of(is_revoked);
        for owner in self.bundles.store.owners()? {
            if is_revoked(owner) {
                log_collection(self.bundles.collect_of(owner, &self.users));
            }
        }
        let Some(library) = &self.library else { return Ok(()) };
        for owner in library.blobs().owners()? {
            // An embedded cluster shares this library with a master whose users it doesn't know.
            if is_revoked(owner) && previous.get(UserId(owner.0)).is_some() {
                library.blobs().delete_blobs_of(owner, |_| false)?;
            }
        }
        Ok(())
    }

    fn on_request(&mut self, conn: ConnId, user: UserId, request: Message, in_use: &ImagesInUse) {
        if let Some(copies) = &mut self.copies {
            copies.on_heard(conn);
        }
        let answer = match request {
            Message::AddImage(_) | Message::RemoveImage(_) => self.change_images(conn, user, request, in_use),
            // A standby reports when it has sent what this master lacked.
            Message::Copies(Copies { is_standby: true, version, .. })
                if version > 0 && self.has_new_blobs =>
            {
                log_catching_up(self.catch_up());
                self.answer(conn, user, request, in_use)
            }
            _ => self.answer(conn, user, request, in_use),
        };
        let answer = answer.unwrap_or_else(Message::from);
        self.shards.to(STORE_SHARD).send_blocking(ShardEvent::Answer(conn, answer).into());
    }

    fn change_images(
        &mut self,
        conn: ConnId,
        user: UserId,
        request: Message,
        in_use: &ImagesInUse,
    ) -> Result<Message, Denied> {
        self.catch_up().map_err(unsettled)?;
        let before = self.library.as_ref().filter(|_| self.copies.is_some()).and_then(|it| it.list().ok());
        let mut answer = self.answer(conn, user, request, in_use);
        let Some(library) = self.library.clone() else { return answer };
        images::remove_replaced(&library, in_use);
        self.broadcast_catalog();
        if let Some(copies) = &mut self.copies {
            let version =
                copies.store_changes(before.as_deref(), &library, &self.bundles).map_err(unsettled)?;
            if let Ok(Message::ImageList(list)) = &mut answer {
                list.copies_version = version;
            }
        }
        answer
    }

    /// Gives the library the images of earlier leaders.
    fn catch_up(&mut self) -> Result<(), StoreError> {
        self.has_new_blobs = false;
        if let (Some(copies), Some(library)) = (&mut self.copies, &self.library)
            && copies.catch_up(library, &self.bundles)?
        {
            self.broadcast_catalog();
        }
        Ok(())
    }

    fn answer(
        &mut self,
        conn: ConnId,
        user: UserId,
        request: Message,
        in_use: &ImagesInUse,
    ) -> Result<Message, Denied> {
        Ok(match request {
            Message::PutBlob(put) => {
                let mut piece = BlobPiece { offset: self.put(conn, user, &put)?, ..BlobPiece::default() };
                let is_lasting_bundle = piece.offset == put.blob.bytes && put.is_bundle && !put.is_transient;
                if let Some(copies) = self.copies.as_mut().filter(|_| is_lasting_bundle) {
                    match self.bundles.copy_to_store(&images::parse_blob(&put.blob)?, &self.users) {
                        Ok(true) => {}
                        Ok(false) => piece.copies_version = copies.on_changed(),
                        Err(why) => {
                            piece.warning = format!(
                                "only the leading master has the files that were sent, so a failover would lose them: {why}"
                            );
                            tracing::warn!("{}", piece.warning);
                        }
                    }
                }
                piece.into()
            }
            Message::Copies(mut report) => {
                report.is_standby &= self.users.get(user).is_some_and(|user| user.is_admin());
                match &mut self.copies {
                    Some(copies) => copies.answer(conn, report).into(),
                    None => Copies { copied: u64::MAX, ..Copies::default() }.into(),
                }
            }
            Message::ReadBlob(read) => {
                let digest = read.digest.parse().map_err(denied)?;
                let most =
                    Some(read.most_bytes as usize).filter(|most| (1..limits::BATCH_BYTES).contains(most));
                let store = self.store(read.is_bundle)?;
                let read_piece = || store.read(&digest, read.offset, most.unwrap_or(limits::BATCH_BYTES));
                let mut bytes = read_piece();
                if read.is_bundle && matches!(bytes, Err(BlobError::NotFound(_))) {
                    self.bundles.restore(&digest).map_err(|error| Denied::new(Denial::Store, error))?;
                    bytes = read_piece();
                }
                BlobPiece { offset: read.offset, bytes: bytes.map_err(denied)?, ..BlobPiece::default() }
                    .into()
            }
            Message::AskImages(ask) => images::list(self.library(Denial::NotFound)?, ask)?.into(),
            Message::AddImage(add) => images::add(self.library(Denial::Invalid)?, &add.image, in_use)?.into(),
            Message::RemoveImage(remove) => {
                images::remove(self.library(Denial::Invalid)?, &remove.name, in_use)?.into()
            }
            other => return Err(Denied::new(Denial::Invalid, format!("{} is no request", other.name()))),
        })
    }

    /// Takes one piece of a blob. Returns how many of the blob's bytes the master has.
    fn put(&mut self, conn: ConnId, user: UserId, put: &PutBlob) -> Result<u64, Denied> {
        let blob = images::parse_blob(&put.blob)?;
        let store = self.store(put.is_bundle)?.clone();
        self.has_new_blobs |= !put.is_bundle;
        if let Some(open) = self.uploads.resume(conn, &blob, put.offset) {
            return self.uploads.append(conn, open, &put.bytes);
        }
        if put.is_bundle {
            self.bundles.admit(conn, &blob)?;
        }
        if put.offset != 0 {
            return Err(Denied::new(Denial::Conflict, "a blob's bytes must come in order, from 0"));
        }
        if store.pin_if_present(&blob) {
            return Ok(blob.bytes);
        }
        let upload = store.upload(blob.clone()).map_err(denied)?;
        let owner = OwnerId(user.0);
        // An admin's image belongs to the cluster, so only the disk limits it.
        let is_exempt = !put.is_bundle && self.users.get(user).is_some_and(|user| user.is_admin());
        let quota = self.check_quota(owner, &blob, &store, is_exempt).or_else(|_| {
            // Unused bundles are kept only to save another upload, so they give way.
            log_collection(self.bundles.collect_of(owner, &self.users));
            self.check_quota(owner, &blob, &store, is_exempt)
        })?;
        self.uploads.append(conn, OpenUpload { store, upload, owner, quota }, &put.bytes)
    }

    fn check_quota(
        &self,
        owner: OwnerId,
        blob: &Blob,
        target: &BlobStore,
        is_exempt: bool,
    ) -> Result<UploadQuota, Denied> {
        let stores = self.library.iter().map(Library::blobs).chain([&self.bundles.store]);
        let quota = self.uploads.quota(owner, target, stores).map_err(denied)?;
        let checked = if is_exempt { quota.check_disk(blob) } else { quota.check_owner(blob) };
        checked.map_err(|error| no_space(error, blob))?;
        Ok(quota)
    }

    fn store(&self, is_bundle: bool) -> Result<&BlobStore, Denied> {
        if is_bundle { Ok(&self.bundles.store) } else { self.library(Denial::Invalid).map(Library::blobs) }
    }

    fn library(&self, if_absent: Denial) -> Result<&Library, Denied> {
        self.library.as_ref().ok_or_else(|| Denied::new(if_absent, NO_LIBRARY))
    }

    fn broadcast_catalog(&mut self) {
        let images = self.library.as_ref().map_or(Ok(Vec::new()), Library::list).unwrap_or_else(|error| {
            tracing::error!(%error, "can't list the imported images");
            Vec::new()
        });
        let catalog =
            ImageCatalog::new(images.into_iter().map(|it| (it.name, it.manifest.id().to_string())).collect());
        self.shards.broadcast(|| ShardEvent::Catalog(catalog.clone()).into());
        self.shards.flush_blocking();
    }
}

fn log_catching_up(outcome: Result<(), StoreError>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "can't bring the imported images up to date");
    }
}

fn log_collection(outcome: Result<(), BlobError>) {
    if let Err(error) = outcome {
        tracing::warn!(%error, "can't delete unused blobs");
    }
}
