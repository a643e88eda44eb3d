//! Gets the images that launchers ask for: from the cache, else from the master's imported ones, else from a registry.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use kaon_image::{Blob, Cache, Digest, Manifest, Registry, Root, RunConfig, Source};
use kaon_runtime::{Link, LinkError, Post};
use kaon_schema::message::{AskImages, Denial, ImageBlob, ImageInfo, ImageRoot, ReadBlob, WantImage};
use kaon_schema::{Message, STORE_SHARD};

use crate::dialer::Dial;
use crate::shard::Mail;

/// The most images that are fetched at once.
const MOST_FETCHES: usize = 8;
/// How long a registry's word on what a name means is taken for true.
const TAG_LIFE: Duration = Duration::from_secs(60);
const MASTER_PATIENCE: Duration = Duration::from_secs(60);
/// How long a root is held for the launcher that was told of it to take over.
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

type Fault = Box<dyn std::error::Error>;

pub(crate) struct Depot {
    config: ImageConfig,
    cache: Cache,
    dial: Dial,
    /// The questions that wait for a thread, and how many threads there are.
    waiting: Mutex<(VecDeque<(u32, WantImage)>, usize)>,
    handed_over: Mutex<VecDeque<(Instant, Root)>>,
}

impl Depot {
    pub fn new(config: ImageConfig, dial: Dial) -> Self {
        let (waiting, handed_over) = Default::default();
        Self { cache: Cache::new(&config.cache_dir), config, dial, waiting, handed_over }
    }

    /// Serves for the rest of the process's life. Each question names its shard, which has one open for each image.
    pub fn run(self: Arc<Self>, questions: &Receiver<Vec<(u32, WantImage)>>, mut shards: Post<Mail>) {
        let interval = (self.config.keep / 4).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        let mut next_collection = Instant::now() + interval;
        loop {
            match questions.recv_timeout(next_collection.saturating_duration_since(Instant::now())) {
                Ok(batch) => batch.into_iter().for_each(|question| self.take_up(question, &mut shards)),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if next_collection <= Instant::now() {
                self.collect();
                next_collection = Instant::now() + interval;
            }
        }
    }

    /// An image that is here never waits behind one that is being fetched.
    fn take_up(self: &Arc<Self>, (shard, want): (u32, WantImage), shards: &mut Post<Mail>) {
        if let Some(root) = want.pinned.parse().ok().and_then(|id| self.cache.get(&id).ok()?) {
            return shards.to(shard).send_blocking(self.answer(want, Ok(root)));
        }
        let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting.0.push_back((shard, want));
        if waiting.1 < MOST_FETCHES {
            let (depot, its_shards) = (self.clone(), shards.clone());
            match kaon_runtime::spawn_pinned("fetch".into(), None, move || depot.fetch_all(its_shards)) {
                Ok(_) => waiting.1 += 1,
                Err(error) => waiting.0.pop_back().into_iter().for_each(|(shard, want)| {
                    shards.to(shard).send_blocking(self.answer(want, Err(error.to_string().into())))
                }),
            }
        }
    }

    fn fetch_all(&self, mut shards: Post<Mail>) {
        let next = || {
            let mut waiting = self.waiting.lock().unwrap_or_else(PoisonError::into_inner);
            waiting.1 -= usize::from(waiting.0.is_empty());
            waiting.0.pop_front()
        };
        while let Some((shard, want)) = next() {
            let root = self.fetch(&want);
            shards.to(shard).send_blocking(self.answer(want, root));
        }
        self.collect();
    }

    fn fetch(&self, want: &WantImage) -> Result<Root, Fault> {
        let remembered = || {
            let (id, age) = self.cache.recall(&want.name)?;
            Some((self.cache.get(&id).ok()??, age))
        };
        let imported = match (self.dial)(STORE_SHARD) {
            Ok(link) => self.fetch_imported(want, MasterSource(link))?,
            // Only the master knows whether the name is its own, so no registry is asked in its place.
            Err(error) => Some(remembered().ok_or_else(|| format!("can't reach the master at {error}"))?.0),
        };
        if let Some(root) =
            imported.or_else(|| remembered().filter(|(_, age)| *age < TAG_LIFE).map(|it| it.0))
        {
            return Ok(root);
        }
        match Registry::new(self.config.auth_file.clone()).pull(&want.name) {
            Ok(mut pull) => {
                let root = self.cache.prepare(&pull.manifest().clone(), &mut pull)?;
                self.cache.remember(&want.name, &root.id)?;
                Ok(root)
            }
            Err(error) => {
                let (root, _) = remembered()
                    .filter(|_| !error.is_not_found())
                    .ok_or_else(|| format!("it was not imported, and {error}"))?;
                tracing::warn!(%error, "uses the copy of {} that it has", want.name);
                Ok(root)
            }
        }
    }

    fn fetch_imported(&self, want: &WantImage, mut master: MasterSource) -> Result<Option<Root>, Fault> {
        let mut found = None;
        if !want.pinned.is_empty() {
            found = master.find(AskImages { id: want.pinned.clone(), ..AskImages::default() })?;
        }
        // The master keeps a replaced image for services alone.
        if found.is_none() {
            found = master.find(AskImages { name: want.name.clone(), ..AskImages::default() })?;
        }
        let Some(ImageInfo { config, layers, .. }) = found else {
            // A registry's image of that name would be a stranger's.
            return if want.pinned.is_empty() {
                Ok(None)
            } else {
                Err("it has been removed; import it again".into())
            };
        };
        let blob =
            |blob: &ImageBlob| Ok::<_, Fault>(Blob { digest: blob.digest.parse()?, bytes: blob.bytes });
        let manifest =
            Manifest { config: blob(&config)?, layers: layers.iter().map(blob).collect::<Result<_, _>>()? };
        Ok(Some(self.cache.prepare(&manifest, &mut master)?))
    }

    fn answer(&self, WantImage { name, pinned }: WantImage, root: Result<Root, Fault>) -> Mail {
        let answer = match root {
            Err(error) => ImageRoot { name, pinned, error: error.to_string(), ..ImageRoot::default() },
            Ok(held) => {
                let RunConfig { entrypoint, command, env, directory, uid, gid, groups } = held.config.clone();
                let (root, error) = (held.id.hex(), String::new());
                let mut handed_over = self.handed_over.lock().unwrap_or_else(PoisonError::into_inner);
                handed_over.retain(|(_, earlier)| earlier.id != held.id);
                handed_over.push_back((Instant::now(), held));
                ImageRoot { name, pinned, error, root, entrypoint, command, env, directory, uid, gid, groups }
            }
        };
        Mail::ForLauncher(answer.into())
    }

    fn collect(&self) {
        let handover = HANDOVER.min(self.config.keep.max(Duration::from_secs(1)));
        self.handed_over
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|(since, _)| since.elapsed() < handover);
        if let Err(error) = self.cache.collect(self.config.keep) {
            tracing::warn!(%error, "can't delete unused images");
        }
    }
}

/// The master's imported images.
struct MasterSource(Link);

impl MasterSource {
    fn exchange(&mut self, request: impl Into<Message>) -> io::Result<Message> {
        self.0.send(request);
        let answer = self.0.receive(Some(Instant::now() + MASTER_PATIENCE));
        answer.map_err(|error| io::Error::other(format!("the master: {error}")))
    }

    fn find(&mut self, ask: AskImages) -> io::Result<Option<ImageInfo>> {
        match self.exchange(ask)? {
            Message::ImageList(mut list) => Ok(list.images.pop()),
            Message::Denied(denied) if denied.kind == Denial::NotFound => Ok(None),
            other => Err(refusal(other)),
        }
    }
}

fn refusal(answer: Message) -> io::Error {
    match answer {
        Message::Denied(denied) => io::Error::other(denied.message),
        other => io::Error::other(LinkError::Unexpected(other.name())),
    }
}

impl Source for MasterSource {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        Ok(Box::new(BlobReader {
            master: self,
            digest: blob.digest.clone(),
            offset: 0,
            piece: io::Cursor::default(),
        }))
    }
}

struct BlobReader<'a> {
    master: &'a mut MasterSource,
    digest: Digest,
    /// Of the next piece.
    offset: u64,
    piece: io::Cursor<Vec<u8>>,
}

impl Read for BlobReader<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.piece.position() == self.piece.get_ref().len() as u64 {
            match self.master.exchange(ReadBlob { digest: self.digest.to_string(), offset: self.offset })? {
                Message::BlobPiece(piece) => {
                    self.offset += piece.bytes.len() as u64;
                    self.piece = io::Cursor::new(piece.bytes);
                }
                other => return Err(refusal(other)),
            }
        }
        self.piece.read(out)
    }
}
