//! Unpacking once, collecting, and sharing the cache.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use kaon_image::{Blob, BlobSource, Cache};
use kaon_testbed::images::Packed;

use crate::harness::{HttpRoutes, child, child_input, expect_pass, fails_with, sample, text};

const DAY: Duration = Duration::from_secs(86400);

/// Calls its function before it opens a blob.
struct Watched<F>(Packed, F);

impl<F: FnMut(&Blob)> BlobSource for Watched<F> {
    fn open(&mut self, blob: &Blob) -> io::Result<Box<dyn Read + '_>> {
        (self.1)(blob);
        self.0.open(blob)
    }
}

#[test]
fn a_shared_layer_is_fetched_and_stored_once() {
    let (site, mut packed) = (HttpRoutes::new(), sample("b").pack());
    let (first, manifest) = (site.prepare(&sample("a")).unwrap(), packed.manifest.clone());
    site.cache.prepare(&manifest, &mut packed).unwrap();
    let second = site.cache.prepare(&manifest, &mut packed).unwrap();
    assert_eq!(packed.opened, [manifest.id().clone(), manifest.layers[1].digest.clone()]);
    let [one, other] = [first, second].map(|root| fs::metadata(root.dir.join("base")).unwrap().ino());
    assert_eq!(one, other);
}

#[test]
fn only_what_is_neither_held_nor_recent_is_collected() {
    let site = HttpRoutes::new();
    let held = site.prepare(&sample("held")).unwrap();
    site.prepare(&sample("idle")).unwrap();
    let counts_after = |unused_for| {
        site.cache.collect(unused_for).unwrap();
        (site.count("roots"), site.count("layers"))
    };
    assert_eq!(counts_after(DAY), (2, 3));
    assert_eq!(counts_after(Duration::ZERO), (1, 2));
    assert!(site.cache.get(&sample("idle").id()).unwrap().is_none());
    assert_eq!(text(&held, "base"), "shared");
    drop(held);
    assert_eq!(counts_after(Duration::ZERO), (0, 0));
    site.assert_nothing_half_made();
}

#[test]
fn a_collection_spares_the_layers_of_a_root_in_the_making() {
    let (site, packed) = (HttpRoutes::new(), sample("a").pack());
    let mut source = Watched(packed.clone(), |_: &Blob| site.cache.collect(Duration::ZERO).unwrap());
    assert_eq!(text(&site.cache.prepare(&packed.manifest, &mut source).unwrap(), "base"), "shared");
}

#[test]
fn processes_that_want_the_same_layers_fetch_each_once() {
    if let Some(dir) = child_input() {
        let mut log = File::options().create(true).append(true).open(Path::new(&dir).join("log")).unwrap();
        let own = io::read_to_string(io::stdin()).unwrap();
        let packed = sample(&own).pack();
        let mut source = Watched(packed.clone(), |_: &Blob| log.write_all(b"+").unwrap());
        let root = Cache::new(Path::new(&dir).join("cache")).prepare(&packed.manifest, &mut source).unwrap();
        return assert_eq!(text(&root, "own"), own);
    }
    let site = HttpRoutes::new();
    let mut children: Vec<_> = (0..6).map(|_| child(site.path("")).spawn().unwrap()).collect();
    for (child, own) in children.iter_mut().zip([b"a", b"b"].iter().cycle()) {
        child.stdin.take().unwrap().write_all(*own).unwrap();
    }
    children.into_iter().for_each(expect_pass);
    assert_eq!(fs::read(site.path("log")).unwrap().len(), 5, "two configs and three layers");
}

#[test]
fn processes_may_prepare_and_collect_at_once() {
    if let Some(dir) = child_input() {
        let cache = Cache::new(dir);
        for own in ["a", "b"].repeat(4) {
            let mut packed = sample(own).pack();
            let root = cache.prepare(&packed.manifest.clone(), &mut packed).unwrap();
            cache.collect(Duration::ZERO).unwrap();
            assert_eq!([text(&root, "base"), text(&root, "own")], ["shared", own]);
        }
        return;
    }
    let site = HttpRoutes::new();
    let children: Vec<_> = (0..3).map(|_| child(site.path("cache")).spawn().unwrap()).collect();
    children.into_iter().for_each(expect_pass);
    site.cache.collect(Duration::ZERO).unwrap();
    site.assert_nothing_half_made();
}

#[test]
fn what_a_killed_process_left_is_collected_or_taken_over() {
    let packed = sample("a").pack();
    if let Some(dir) = child_input() {
        let mut source = Watched(packed.clone(), |blob: &Blob| {
            if *blob == packed.manifest.layers[1] {
                io::stdout().write_all(b"half way\n").unwrap();
                io::read_to_string(io::stdin()).unwrap();
            }
        });
        Cache::new(dir).prepare(&packed.manifest, &mut source).unwrap();
        return;
    }
    for is_wanted_again in [false, true] {
        let site = HttpRoutes::new();
        let mut child = child(site.path("cache")).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("half way")));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!((site.count("work"), site.count("roots")), (2, 0));
        if is_wanted_again {
            assert_eq!(text(&site.prepare(&sample("a")).unwrap(), "own"), "a");
        }
        site.cache.collect(Duration::ZERO).unwrap();
        site.assert_nothing_half_made();
        assert_eq!(site.count("layers"), 0);
    }
}

#[test]
fn a_name_recalls_the_image_that_it_last_meant() {
    let site = HttpRoutes::new();
    assert!(site.cache.cached_tag("app:1").is_none());
    for own in ["a", "b"] {
        site.cache.cache_tag("app:1", &sample(own).id()).unwrap();
        assert_eq!(site.cache.cached_tag("app:1").unwrap().0, sample(own).id());
    }
}

#[test]
fn a_cache_of_a_newer_format_is_left_alone() {
    let site = HttpRoutes::new();
    site.prepare(&sample("a")).unwrap();
    assert_eq!(fs::read_to_string(site.path("cache/version")).unwrap(), "1");
    fs::write(site.path("cache/version"), "2").unwrap();
    fails_with(site.prepare(&sample("a")), &["version 2", "upgrade kaon"]);
    fails_with(site.cache.collect(Duration::ZERO), &["version 2"]);
    assert_eq!(site.count("roots"), 1);
}
