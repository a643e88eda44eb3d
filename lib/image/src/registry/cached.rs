//! Asks a registry only for what a cache lacks. Docker Hub counts each GET of a manifest against a quota, and no HEAD.

use std::time::Duration;

use super::{Pull, Registry};
use crate::reference::Reference;
use crate::{Cache, Digest, Error, Root};

/// How long a registry's word on what a tag means is taken for true.
const TAG_LIFE: Duration = Duration::from_secs(60);
/// How long a registry is waited for when there is a copy to fall back on.
const PATIENCE_WITH_COPY: Duration = Duration::from_secs(10);

/// The image that a name stands for.
#[derive(Debug)]
pub struct Fetched {
    /// Its files.
    pub root: Root,
    /// Why it is only what the tag meant earlier, if the registry couldn't say.
    pub stale_because: Option<Error>,
}

impl Registry {
    /// Gives the image that `name` has in its registry, from the cache where that has it.
    pub fn fetch(&self, cache: &Cache, name: &str) -> Result<Fetched, Error> {
        let reference = Reference::parse(name)?;
        let copy = recall(cache, name);
        let pinned =
            reference.digest.as_ref().and_then(|digest| recall(cache, &pinned_name(&reference, digest)));
        // What a digest stands for never changes.
        let is_current = |(_, age): &(Root, Duration)| reference.digest.is_some() || *age < TAG_LIFE;
        let copy = match copy.or(pinned) {
            Some(copy) if is_current(&copy) => return Ok(Fetched { root: copy.0, stale_because: None }),
            other => other.map(|(root, _)| root),
        };
        let patience = if copy.is_some() { self.patience.min(PATIENCE_WITH_COPY) } else { self.patience };
        let fetched = match (self.clone().with_patience(patience).look_up(cache, name, &reference), copy) {
            (Ok(Found::Cached(root)), _) => Fetched { root, stale_because: None },
            (Ok(Found::Remote(mut pull)), _) => {
                pull.repository.patience = self.patience;
                let root = cache.prepare(&pull.manifest.clone(), &mut *pull)?;
                cache.remember(&pinned_name(&reference, &pull.digest), &root.id)?;
                Fetched { root, stale_because: None }
            }
            (Err(error), Some(root)) if !error.is_not_found() => Fetched { root, stale_because: Some(error) },
            (Err(error), _) => return Err(error),
        };
        // A stale one too, or each job would wait anew. The image can be used even if the disk has no room for the note.
        let _ = cache.remember(name, &fetched.root.id);
        Ok(fetched)
    }

    fn look_up(&self, cache: &Cache, name: &str, reference: &Reference) -> Result<Found, Error> {
        let mut repository = self.repository(reference)?;
        if let (Some(tag), None) = (&reference.tag, &reference.digest)
            && let Some(digest) = repository.digest_of(tag)?
            && let Some((root, _)) = recall(cache, &pinned_name(reference, &digest))
        {
            return Ok(Found::Cached(root));
        }
        Pull::start(repository, name, reference).map(|pull| Found::Remote(Box::new(pull)))
    }
}

enum Found {
    Cached(Root),
    Remote(Box<Pull>),
}

fn recall(cache: &Cache, name: &str) -> Option<(Root, Duration)> {
    let (id, age) = cache.recall(name)?;
    Some((cache.get(&id).ok()??, age))
}

fn pinned_name(Reference { host, repository, .. }: &Reference, digest: &Digest) -> String {
    format!("{host}/{repository}@{digest}")
}
