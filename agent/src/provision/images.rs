//! Gets the images that launchers ask for: from the cache, else from the master's imported ones, else from a registry.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use kaon_image::{Blob, Cache, Fetched, ImageManifest, Registry, UnpackedImage};
use kaon_runtime::{BlockingPool, ShardSenders};
use kaon_schema::message::{AskImages, ImageBlob, ImageInfo, ImageRoot, WantImage};

use super::blobs::MasterSource;
use super::{Dial, ProvisionError, new_pool, serve_requests};
use crate::mailbox::AgentEvent;

/// How long an unpacked image is held after a launcher was told of it, so that the launcher can take its own hold.
const HANDOVER: Duration = Duration::from_secs(10);

/// Where an agent keeps images, and how it gets them.
#[derive(Clone)]
pub struct ImageConfig {
    /// Agents on one host may share it.
    pub cache_dir: PathBuf,
    /// How long an unused image is kept.
    pub keep: Duration,
    /// Credentials for registries, as Docker's `config.json` has them.
    pub auth_file: Option<PathBuf>,
}

impl ImageConfig {
    /// The cache's name in a state directory.
    pub const DIR: &str = "unpacked";
    /// The default for `keep`.
    pub const KEEP: Duration = Duration::from_secs(7 * 86_400);
}

pub(crate) struct ImageFetcher {
    config: ImageConfig,
    cache: Cache,
    dial: Dial,
    pool: BlockingPool,
    handed_over: Mutex<VecDeque<(Instant, UnpackedImage)>>,
}

impl ImageFetcher {
    pub fn new(config: ImageConfig, dial: Dial) -> Self {
        Self {
            cache: Cache::new(&config.cache_dir),
            config,
            dial,
            pool: new_pool(),
            handed_over: Mutex::default(),
        }
    }

    /// Serves for the rest of the process's life. Each request names its shard, which asks for an image once at a time.
    pub fn run(
        self: Arc<Self>,
        requests: &Receiver<Vec<(u32, WantImage)>>,
        mut shards: ShardSenders<AgentEvent>,
    ) {
        serve_requests(
            requests,
            self.config.keep,
            |request| self.on_request(request, &mut shards),
            || self.collect(false),
        );
    }

    /// An image that is here never waits behind one that is being fetched.
    fn on_request(self: &Arc<Self>, (shard, want): (u32, WantImage), shards: &mut ShardSenders<AgentEvent>) {
        if let Some(root) = want.pinned.parse().ok().and_then(|id| self.cache.get(&id).ok()?) {
            return shards.to(shard).send_blocking(self.answer(want, Ok(root)));
        }
        let (fetcher, mut sender, wanted) = (self.clone(), shards.to(shard).clone(), want.clone());
        let queued = self.pool.spawn(move || {
            // That makes room, if the disk is short.
            fetcher.collect(false);
            let mut root = fetcher.fetch(&wanted);
            // An image's unpacked size isn't known ahead.
            if root.as_ref().is_err_and(is_of_full_disk) {
                fetcher.collect(true);
                root = fetcher.fetch(&wanted);
            }
            sender.send_blocking(fetcher.answer(wanted, root));
            fetcher.collect(false);
        });
        if let Err(error) = queued {
            shards.to(shard).send_blocking(self.answer(want, Err(error.into())));
        }
    }

    fn fetch(&self, want: &WantImage) -> Result<UnpackedImage, ProvisionError> {
        let remembered = || self.cache.get(&self.cache.cached_tag(&want.name)?.0).ok()?;
        // A stalled master is waited for, unless there is a copy to go on with.
        let imported = match MasterSource::of_images(&self.dial, remembered().is_none()) {
            Ok(master) => self.fetch_imported(want, master)?,
            // Only the master knows whether the name is its own, so no registry is asked in its place.
            Err(error) => Some(remembered().ok_or_else(|| format!("can't reach the master at {error}"))?),
        };
        if let Some(root) = imported {
            return Ok(root);
        }
        let fetch = if want.renews_tag { Registry::fetch_anew } else { Registry::fetch };
        let fetched = fetch(&Registry::new(self.config.auth_file.clone()), &self.cache, &want.name);
        let Fetched { root, stale_because } =
            fetched.map_err(|error| format!("it was not imported, and {error}"))?;
        if let Some(error) = stale_because {
            tracing::warn!(%error, "uses the copy of {} that it has", want.name);
        }
        Ok(root)
    }

    fn fetch_imported(
        &self,
        want: &WantImage,
        mut master: MasterSource,
    ) -> Result<Option<UnpackedImage>, ProvisionError> {
        let mut found = None;
        if !want.pinned.is_empty() {
            found = master.find(AskImages { id: want.pinned.clone(), ..AskImages::default() })?;
        }
        // The master keeps a replaced image only for services, so others get the one that now has the name.
        if found.is_none() {
            found = master.find(AskImages { name: want.name.clone(), ..AskImages::default() })?;
        }
        let Some(ImageInfo { config, layers, .. }) = found else {
            // A pinned image was imported, and a registry's image of the same name is an unrelated one.
            return if want.pinned.is_empty() {
                Ok(None)
            } else {
                Err("it has been removed; import it again".into())
            };
        };
        let blob = |blob: &ImageBlob| {
            Ok::<_, ProvisionError>(Blob { digest: blob.digest.parse()?, bytes: blob.bytes })
        };
        let manifest = ImageManifest {
            config: blob(&config)?,
            layers: layers.iter().map(blob).collect::<Result<_, _>>()?,
        };
        Ok(Some(self.cache.prepare(&manifest, &mut master)?))
    }

    fn answer(
        &self,
        WantImage { name, pinned, .. }: WantImage,
        root: Result<UnpackedImage, ProvisionError>,
    ) -> AgentEvent {
        let answer = match root {
            Err(error) => ImageRoot { name, pinned, error: error.to_string(), ..ImageRoot::default() },
            Ok(held) => {
                let config = held.config.clone();
                let root = held.id.hex();
                let mut handed_over = self.handed_over.lock().unwrap_or_else(PoisonError::into_inner);
                handed_over.retain(|(_, earlier)| earlier.id != held.id);
                handed_over.push_back((Instant::now(), held));
                ImageRoot {
                    name,
                    pinned,
                    error: String::new(),
                    root,
                    entrypoint: config.entrypoint,
                    command: config.command,
                    env: config.env,
                    has_directory: config.has_directory || config.directory != "/",
                    directory: config.directory,
                    uid: config.uid,
                    gid: config.gid,
                    groups: config.groups,
                    stop_signal: signal_number(&config.stop_signal),
                }
            }
        };
        AgentEvent::ForLauncher(answer.into())
    }

    fn collect(&self, needs_room: bool) {
        let handover = HANDOVER.min(self.config.keep.max(Duration::from_secs(1)));
        self.handed_over
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|(since, _)| since.elapsed() < handover);
        let keep = if needs_room || super::is_disk_short(&self.config.cache_dir, 0) {
            handover
        } else {
            self.config.keep
        };
        if let Err(error) = self.cache.collect(keep) {
            tracing::warn!(%error, "can't delete unused images");
        }
    }
}

/// The error has been worded on its way here.
fn is_of_full_disk(error: &ProvisionError) -> bool {
    error.to_string().contains(&std::io::Error::from_raw_os_error(libc::ENOSPC).to_string())
}

/// For an image's `StopSignal`: a number, or a name such as `SIGQUIT`, `quit` or `SIGRTMIN+3`.
fn signal_number(text: &str) -> Option<u8> {
    /// As in glibc, which keeps the first two for itself.
    const REALTIME: RangeInclusive<u8> = 34..=64;
    let text = text.to_ascii_uppercase();
    let name = text.strip_prefix("SIG").unwrap_or(&text);
    let offset = |base: &str, sign: char| match name.strip_prefix(base)? {
        "" => Some(0),
        retention => retention.strip_prefix(sign)?.parse::<u8>().ok(),
    };
    let number = if let Some(offset) = offset("RTMIN", '+') {
        REALTIME.start().checked_add(offset)
    } else if let Some(offset) = offset("RTMAX", '-') {
        REALTIME.end().checked_sub(offset)
    } else if name == "PWR" {
        Some(libc::SIGPWR as u8)
    } else {
        let is_named = |&number: &u8| kaon_schema::signal_name(number).strip_prefix("SIG") == Some(name);
        name.parse().ok().or_else(|| (1..*REALTIME.start()).find(is_named))
    };
    number.filter(|number| (1..=*REALTIME.end()).contains(number))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_signal_has_any_of_dockers_spellings() {
        let known = ["SIGQUIT", "quit", "3", "SIGWINCH", "SIGPWR", "SIGRTMIN+3", "RTMAX-1", "SIGRTMIN"];
        assert_eq!(known.map(signal_number), [3, 3, 3, 28, 30, 37, 63, 34].map(Some));
        assert_eq!(["", "0", "65", "SIGNONE", "RTMIN+255", "RTMAX+1"].map(signal_number), [None; 6]);
    }
}
