//! The leader's part in keeping its library on every master. It stores what the library should hold, and counts a
//! *version* up with each change. Each standby's [mirror](crate::ha) says which version it has copied, and a client waits
//! until all have its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use kaon_image::{ImportedImage, Library};
use kaon_runtime::ConnId;
use kaon_schema::message::{Copies, Denied};

use super::bundles::Bundles;
use crate::store::StoreError;
use crate::store::library::{self, StoredImage, StoredImages};

/// The file in which a leader leaves its marker and its version.
const MARKER_FILE: &str = "leader";
/// A standby that has been silent for this long is not waited for.
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
const NO_STANDBY: &str = "no standby is connected";

struct StandbyCopy {
    version: u64,
    heard_at: Instant,
    failure: String,
}

pub(crate) struct LibraryCopies {
    version: u64,
    marker: String,
    library_dir: PathBuf,
    /// Absent until they have been read.
    images: Option<StoredImages>,
    /// The changes that the store has yet to take.
    unwritten: Vec<StoredImage>,
    /// Whether this master has the blobs of all those images. If not, a standby sends them.
    has_all_blobs: bool,
    standbys: BTreeMap<ConnId, StandbyCopy>,
}

impl LibraryCopies {
    pub fn new(library_dir: &Path) -> Self {
        let mut copies = Self {
            version: 0,
            marker: kaon_runtime::tls::new_token(),
            library_dir: library_dir.into(),
            images: None,
            unwritten: Vec::new(),
            has_all_blobs: false,
            standbys: BTreeMap::new(),
        };
        copies.on_changed();
        copies
    }

    /// Returns the new version.
    pub fn on_changed(&mut self) -> u64 {
        self.version += 1;
        let (dir, draft) = (&self.library_dir, self.library_dir.join(MARKER_FILE).with_extension("new"));
        let written = std::fs::create_dir_all(dir)
            .and_then(|()| std::fs::write(&draft, format!("{} {}", self.marker, self.version)))
            .and_then(|()| std::fs::rename(&draft, dir.join(MARKER_FILE)));
        if let Err(error) = written {
            tracing::warn!("can't write to {}: {error}", dir.display());
        }
        self.version
    }

    /// Brings the library up to what earlier leaders have stored, as far as it has the blobs. Returns whether it has tried.
    pub fn catch_up(&mut self, library: &Library, bundles: &Bundles) -> Result<bool, StoreError> {
        if self.has_all_blobs {
            return Ok(false);
        }
        let is_first = self.images.is_none();
        if is_first {
            self.images = Some(bundles.with_store(StoredImages::read)?);
        }
        self.has_all_blobs = self.images.as_ref().is_some_and(|images| images.apply_to(library));
        if is_first {
            self.store_changes(None, library, bundles)?;
        }
        Ok(true)
    }

    /// Stores how the library differs from `before`, and its images that were never stored. Returns the version.
    pub fn store_changes(
        &mut self,
        before: Option<&[ImportedImage]>,
        library: &Library,
        bundles: &Bundles,
    ) -> Result<u64, StoreError> {
        let (Some(images), Ok(after)) = (&mut self.images, library.list()) else { return Ok(self.version) };
        let removed = before.into_iter().flatten().filter(|old| after.iter().all(|it| it.name != old.name));
        let removed = removed.map(|old| StoredImage {
            manifest: None,
            changed_us: old.imported_us + 1,
            name: old.name.clone(),
        });
        let added = after
            .iter()
            .filter(|it| images.is_behind(it) || before.is_some_and(|before| !before.contains(it)));
        let added = Vec::from_iter(added.cloned().map(StoredImage::of));
        for mut change in removed.chain(added) {
            // The last leader's clock may have been ahead.
            if let Some(last) = images.0.get(&change.name) {
                change.changed_us = change.changed_us.max(last.changed_us + 1);
            }
            images.0.insert(change.name.clone(), change.clone());
            self.unwritten.push(change);
        }
        if !self.unwritten.is_empty() {
            let changes = self.unwritten.clone();
            bundles.with_store(move |store| library::write_images(store, &changes))?;
            self.unwritten.clear();
            self.on_changed();
        }
        Ok(self.version)
    }

    /// Takes a standby's report, or a client's question.
    pub fn answer(&mut self, conn: ConnId, Copies { version, is_standby, warning, .. }: Copies) -> Copies {
        let now = Instant::now();
        if is_standby {
            self.standbys.insert(conn, StandbyCopy { version, heard_at: now, failure: warning });
            return Copies { version: self.version, marker: self.marker.clone(), ..Copies::default() };
        }
        let live = || self.standbys.values().filter(|it| now < it.heard_at + SILENCE_LIMIT);
        let why = match live().find(|it| !it.failure.is_empty()) {
            Some(standby) => &standby.failure,
            None if live().next().is_none() => NO_STANDBY,
            None if live().count() < self.standbys.len() => "a standby doesn't answer",
            None => "",
        };
        let warning = if why.is_empty() {
            String::new()
        } else {
            format!(
                "not every master has a copy yet, so a failover may lose it until the leader returns: {why}"
            )
        };
        let copied = live().map(|it| it.version).min();
        Copies { version: self.version, copied: copied.unwrap_or(u64::MAX), warning, ..Copies::default() }
    }

    /// A standby is alive for as long as it reads.
    pub fn on_heard(&mut self, conn: ConnId) {
        if let Some(standby) = self.standbys.get_mut(&conn) {
            standby.heard_at = Instant::now();
        }
    }

    pub fn on_closed(&mut self, conn: ConnId) {
        self.standbys.remove(&conn);
    }
}

/// The request is sent again, which stores what is left.
pub(super) fn unsettled(error: StoreError) -> Denied {
    Denied { is_unsettled: error.is_transient, ..crate::journal::cant_write(&error) }
}

/// Whether a standby's library is the very directory of the leader that has given this answer. A copy of that directory has
/// the marker too, but falls behind at the next version.
pub(crate) fn is_shared(library_dir: &Path, answer: &Copies) -> bool {
    let text = std::fs::read_to_string(library_dir.join(MARKER_FILE)).unwrap_or_default();
    text.split_once(' ').is_some_and(|(marker, version)| {
        marker == answer.marker && version.parse().is_ok_and(|it: u64| it >= answer.version)
    })
}
