//! Asks a registry only for what a cache lacks. Docker Hub counts each GET of a manifest against a quota, and no HEAD.

use std::time::Duration;

use super::{Pull, Registry};
use crate::reference::Reference;
use crate::{Cache, Digest, ImageError, UnpackedImage};

/// How long a tag's resolution is cached.
const TAG_TTL: Duration = Duration::from_secs(60);
/// How long a registry is waited for when there is a copy to fall back on.
const RETRY_TIME_WITH_COPY: Duration = Duration::from_secs(10);

/// The image that a name stands for.
#[derive(Debug)]
pub struct Fetched {
    /// Its files.
    pub root: UnpackedImage,
    /// Why it is only what the tag meant earlier, if the registry couldn't say.
    pub stale_because: Option<ImageError>,
}

impl Registry {
    /// Gives the image that `name` has in its registry, from the cache where that has it.
    pub fn fetch(&self, cache: &Cache, name: &str) -> Result<Fetched, ImageError> {
        self.fetch_within(cache, name, TAG_TTL)
    }

    /// The same, but it asks for a tag even if it has lately.
    pub fn fetch_anew(&self, cache: &Cache, name: &str) -> Result<Fetched, ImageError> {
        self.fetch_within(cache, name, Duration::ZERO)
    }

    fn fetch_within(&self, cache: &Cache, name: &str, tag_ttl: Duration) -> Result<Fetched, ImageError> {
        let reference = Reference::parse(name)?;
        let copy = cached_tag(cache, name);
        let pinned =
            reference.digest.as_ref().and_then(|digest| cached_tag(cache, &pinned_name(&reference, digest)));
        // What a digest stands for never changes.
        let is_current = |(_, age): &(UnpackedImage, Duration)| reference.digest.is_some() || *age < tag_ttl;
        let copy = match copy.or(pinned) {
            Some(copy) if is_current(&copy) => return Ok(Fetched { root: copy.0, stale_because: None }),
            other => other.map(|(root, _)| root),
        };
        let retry_time =
            if copy.is_some() { self.retry_time.min(RETRY_TIME_WITH_COPY) } else { self.retry_time };
        let fetched = match (self.clone().with_retry_time(retry_time).look_up(cache, name, &reference), copy)
        {
            (Ok(TagLookup::Cached(root)), _) => Fetched { root, stale_because: None },
            (Ok(TagLookup::Remote(mut pull)), _) => {
                pull.repository.retry_time = self.retry_time;
                let root = cache.prepare(&pull.manifest.clone(), &mut *pull)?;
                cache.cache_tag(&pinned_name(&reference, &pull.digest), &root.id)?;
                Fetched { root, stale_because: None }
            }
            (Err(error), Some(root)) if !error.is_not_found() => Fetched { root, stale_because: Some(error) },
            (Err(error), _) => return Err(error),
        };
        // A stale tag is remembered too, or each job would wait for the registry again. The image can be used even if the disk has no room for the note.
        let _ = cache.cache_tag(name, &fetched.root.id);
        Ok(fetched)
    }

    fn look_up(&self, cache: &Cache, name: &str, reference: &Reference) -> Result<TagLookup, ImageError> {
        let mut repository = self.repository(reference)?;
        if let (Some(tag), None) = (&reference.tag, &reference.digest)
            && let Some(digest) = repository.digest_of(tag)?
            && let Some((root, _)) = cached_tag(cache, &pinned_name(reference, &digest))
        {
            return Ok(TagLookup::Cached(root));
        }
        Pull::start(repository, name, reference).map(|pull| TagLookup::Remote(Box::new(pull)))
    }
}

enum TagLookup {
    Cached(UnpackedImage),
    Remote(Box<Pull>),
}

fn cached_tag(cache: &Cache, name: &str) -> Option<(UnpackedImage, Duration)> {
    let (id, age) = cache.cached_tag(name)?;
    Some((cache.get(&id).ok()??, age))
}

fn pinned_name(Reference { host, repository, .. }: &Reference, digest: &Digest) -> String {
    format!("{host}/{repository}@{digest}")
}
