//! Keeps a standby's library like the leader's. The store says which images and large bundles there are, and their bytes
//! move with the requests that clients and agents use.
//!
//! It copies in both directions: a leader that was away when something was uploaded gets it from the standby.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use kaon_blobs::{Blob, BlobStore};
use kaon_image::Library;
use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{AddImage, Copies, Denial, Endpoint, ImageBlob, Masters, PutBlob, ReadBlob};
use kaon_schema::{Message, STORE_SHARD, limits};

use super::keyspace::EtcdKeyspace;
use super::{EtcdConfig, POLL_INTERVAL};
use crate::ServeError;
use crate::blobs::copies;
use crate::blobs::image_info;
use crate::blobs::service::{BUNDLES_DIR, DIR};
use crate::daemon::state_dir::Secrets;
use crate::store::FencedStore;
use crate::store::library::{self, StoredImages};

/// How often it asks the leader for its version. An import waits for that.
const ASK_INTERVAL: Duration = Duration::from_millis(50);
/// How soon it tries again after a failure.
const RETRY_PAUSE: Duration = Duration::from_secs(2);
/// How often it copies though the version is the same. That deletes the bundles that nothing needs any more.
const REVIEW_INTERVAL: Duration = Duration::from_secs(600);

/// The leader to copy from, or `None` once this master no longer stands by. Names are changed only under its lock.
type SharedLeader = Arc<Mutex<Option<Masters>>>;

/// Its thread ends with it, and changes no name from then on.
pub(super) struct LibraryMirror(SharedLeader);

impl LibraryMirror {
    pub fn start(etcd: &EtcdConfig, secrets: &Secrets, library_dir: &Path) -> Result<Self, ServeError> {
        let leader = Arc::new(Mutex::new(Some(Masters::default())));
        let mirror = MirrorThread {
            leader: leader.clone(),
            rows: FencedStore::new(EtcdKeyspace::new(etcd)?, 0),
            certificate: secrets.tls.certificate.clone(),
            token: secrets.tokens.admin.clone(),
            library: Library::new(library_dir.join(DIR)),
            bundles: BlobStore::new(library_dir.join(BUNDLES_DIR)),
            dir: library_dir.into(),
        };
        kaon_runtime::spawn_pinned("mirror".into(), None, move || mirror.run())
            .map_err(kaon_runtime::StartError::Thread)?;
        Ok(Self(leader))
    }

    /// The election must not wait for the disk, so this does nothing while names are being changed.
    pub fn follow(&self, masters: &Masters) {
        if let Ok(mut leader) = self.0.try_lock() {
            *leader = Some(masters.clone());
        }
    }
}

impl Drop for LibraryMirror {
    fn drop(&mut self) {
        *lock(&self.0) = None;
    }
}

fn lock(leader: &SharedLeader) -> MutexGuard<'_, Option<Masters>> {
    leader.lock().unwrap_or_else(PoisonError::into_inner)
}

struct MirrorThread {
    leader: SharedLeader,
    rows: FencedStore<EtcdKeyspace>,
    certificate: String,
    token: String,
    library: Library,
    bundles: BlobStore,
    dir: PathBuf,
}

impl MirrorThread {
    fn run(mut self) {
        loop {
            let Some(Masters { epoch, leader: addresses, .. }) = lock(&self.leader).clone() else { return };
            let endpoint =
                Endpoint { addresses, certificate: self.certificate.clone(), ..Endpoint::default() };
            if !endpoint.addresses.is_empty()
                && let Ok(link) = kaon_runtime::dial(&endpoint, STORE_SHARD, &self.token)
                && link.masters().is_some_and(|it| it.is_leader && it.epoch == epoch)
            {
                // It ends with the connection, or with the leader.
                let _ = self.follow(LeaderLink { link, epoch, leader: self.leader.clone() });
            }
            std::thread::sleep(ASK_INTERVAL);
        }
    }

    fn follow(&mut self, mut leader: LeaderLink) -> Result<(), LinkError> {
        let mut report = Copies { is_standby: true, ..Copies::default() };
        let mut due = Instant::now();
        loop {
            let Message::Copies(answer @ Copies { version, .. }) = leader.ask(report.clone())? else {
                return Err(LinkError::Unexpected("answer"));
            };
            if version == report.version && Instant::now() < due {
                std::thread::sleep(ASK_INTERVAL);
                continue;
            }
            let is_shared = copies::is_shared(&self.dir, &answer);
            let outcome = if is_shared { Ok(()) } else { self.copy(&mut leader) };
            let failure = match outcome.map_err(|error| error.downcast::<LinkError>()) {
                Ok(()) => String::new(),
                Err(Ok(cause)) => return Err(*cause),
                Err(Err(error)) => format!("a standby can't copy images and sent files: {error}"),
            };
            if !failure.is_empty() && failure != report.warning {
                tracing::warn!("{failure}");
            }
            due = Instant::now() + if failure.is_empty() { REVIEW_INTERVAL } else { RETRY_PAUSE };
            (report.version, report.warning) = (version, failure);
        }
    }

    /// One blob that fails holds up no other. The error is the last.
    fn copy(&mut self, leader: &mut LeaderLink) -> Result<(), Box<dyn Error>> {
        let (images, bundles) =
            (StoredImages::read(&mut self.rows)?, library::large_bundles(&mut self.rows)?);
        let mut outcome = Ok(());
        let unstored = Vec::from_iter(self.library.list()?.into_iter().filter(|it| images.is_behind(it)));
        let manifests =
            images.0.values().flat_map(|it| &it.manifest).chain(unstored.iter().map(|it| &it.manifest));
        let of_images = manifests.flat_map(|it| it.blobs()).map(|blob| (blob, self.library.blobs(), false));
        for (blob, store, is_bundle) in
            of_images.chain(bundles.iter().map(|blob| (blob, &self.bundles, true)))
        {
            match leader.reconcile(blob, store, is_bundle) {
                Err(error) if error.is::<LinkError>() => return Err(error),
                other => outcome = other.and(outcome),
            }
        }
        for image in unstored {
            if let Message::Denied(denied) = leader.ask(AddImage { image: image_info(image) })? {
                outcome = Err(denied.message.into());
            }
        }
        for bundle in &bundles {
            self.bundles.renew_pin(&bundle.digest)?;
        }
        self.bundles.collect_unused(REVIEW_INTERVAL)?;
        let stands_by = lock(&self.leader);
        if stands_by.is_some() {
            images.apply_to(&self.library);
        }
        outcome
    }
}

struct LeaderLink {
    link: Link,
    epoch: u32,
    leader: SharedLeader,
}

impl LeaderLink {
    fn ask(&mut self, request: impl Into<Message>) -> Result<Message, LinkError> {
        self.link.send(request);
        loop {
            if lock(&self.leader).as_ref().is_none_or(|it| it.epoch != self.epoch) {
                return Err(LinkError::Closed);
            }
            match self.link.receive(Some(Instant::now() + POLL_INTERVAL)) {
                Err(LinkError::Silent) => {}
                answer => return answer,
            }
        }
    }

    /// Copies a blob to whichever of the two masters lacks it. If both do, a third may have it.
    fn reconcile(&mut self, blob: &Blob, store: &BlobStore, is_bundle: bool) -> Result<(), Box<dyn Error>> {
        let is_here = store.open(&blob.digest).is_ok();
        match (is_here, self.read(blob, 0, 1, is_bundle)?.is_some()) {
            (true, false) => self.upload(blob, store, is_bundle),
            (false, true) => self.download(blob, store, is_bundle),
            (true, true) => Ok(()),
            (false, false) => Err(format!("the leader lacks {} too", blob.digest).into()),
        }
    }

    /// Absent if the leader doesn't have the blob.
    fn read(
        &mut self,
        blob: &Blob,
        offset: u64,
        most_bytes: u32,
        is_bundle: bool,
    ) -> Result<Option<Vec<u8>>, Box<dyn Error>> {
        match self.ask(ReadBlob { digest: blob.digest.to_string(), offset, is_bundle, most_bytes })? {
            Message::BlobPiece(piece) => Ok(Some(piece.bytes)),
            Message::Denied(denied) if denied.kind == Denial::NotFound => Ok(None),
            Message::Denied(denied) => Err(denied.message.into()),
            other => Err(LinkError::Unexpected(other.name()).into()),
        }
    }

    fn download(&mut self, blob: &Blob, store: &BlobStore, is_bundle: bool) -> Result<(), Box<dyn Error>> {
        let mut upload = store.upload(blob.clone())?;
        while upload.written() < blob.bytes
            && let Some(piece) = self.read(blob, upload.written(), 0, is_bundle)?.filter(|it| !it.is_empty())
        {
            upload.append(&piece)?;
        }
        Ok(upload.finish()?)
    }

    fn upload(&mut self, blob: &Blob, store: &BlobStore, is_bundle: bool) -> Result<(), Box<dyn Error>> {
        let wire_blob = ImageBlob { digest: blob.digest.to_string(), bytes: blob.bytes };
        let (mut offset, mut bytes) = (0, Vec::new());
        loop {
            // The store knows of the bundle already.
            match self.ask(PutBlob {
                blob: wire_blob.clone(),
                offset,
                bytes,
                is_bundle,
                is_transient: is_bundle,
            })? {
                Message::BlobPiece(piece) if piece.offset >= blob.bytes => return Ok(()),
                Message::BlobPiece(piece) => offset = piece.offset,
                Message::Denied(denied) => return Err(denied.message.into()),
                other => return Err(LinkError::Unexpected(other.name()).into()),
            }
            bytes = store.read(&blob.digest, offset, limits::BATCH_BYTES)?;
            if bytes.is_empty() {
                return Err(format!("its copy of {} is too short", blob.digest).into());
            }
        }
    }
}
