//! Unpacking once, collecting, and sharing the cache.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use kaon_image::{Blob, BlobSource, Cache};
use kaon_testbed::images::Packed;

use crate::harness::{ImageFixture, child, child_input, expect_pass, fails_with, sample, text};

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
    let (fixture, mut packed) = (ImageFixture::new(), sample("b").pack());
    let (first, manifest) = (fixture.prepare(&sample("a")).unwrap(), packed.manifest.clone());
    fixture.cache.prepare(&manifest, &mut packed).unwrap();
    let second = fixture.cache.prepare(&manifest, &mut packed).unwrap();
    assert_eq!(packed.opened, [manifest.id().clone(), manifest.layers[1].digest.clone()]);
    let [one, other] = [first, second].map(|root| fs::metadata(root.dir.join("base")).unwrap().ino());
    assert_eq!(one, other);
}

#[test]
fn only_what_is_neither_held_nor_recent_is_collected() {
    let fixture = ImageFixture::new();
    let held = fixture.prepare(&sample("held")).unwrap();
    fixture.prepare(&sample("idle")).unwrap();
    let counts_after = |unused_for| {
        fixture.cache.collect(unused_for).unwrap();
        (fixture.count("roots"), fixture.count("layers"))
    };
    assert_eq!(counts_after(DAY), (2, 3));
    assert_eq!(counts_after(Duration::ZERO), (1, 2));
    assert!(fixture.cache.get(&sample("idle").id()).unwrap().is_none());
    assert_eq!(text(&held, "base"), "shared");
    drop(held);
    assert_eq!(counts_after(Duration::ZERO), (0, 0));
    fixture.assert_nothing_half_made();
}

#[test]
fn a_collection_spares_the_layers_of_a_root_in_the_making() {
    let (fixture, packed) = (ImageFixture::new(), sample("a").pack());
    let mut source = Watched(packed.clone(), |_: &Blob| fixture.cache.collect(Duration::ZERO).unwrap());
    assert_eq!(text(&fixture.cache.prepare(&packed.manifest, &mut source).unwrap(), "base"), "shared");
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
    let fixture = ImageFixture::new();
    let mut children: Vec<_> = (0..6).map(|_| child(fixture.path("")).spawn().unwrap()).collect();
    for (child, own) in children.iter_mut().zip([b"a", b"b"].iter().cycle()) {
        child.stdin.take().unwrap().write_all(*own).unwrap();
    }
    children.into_iter().for_each(expect_pass);
    assert_eq!(fs::read(fixture.path("log")).unwrap().len(), 5, "two configs and three layers");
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
    let fixture = ImageFixture::new();
    let children: Vec<_> = (0..3).map(|_| child(fixture.path("cache")).spawn().unwrap()).collect();
    children.into_iter().for_each(expect_pass);
    fixture.cache.collect(Duration::ZERO).unwrap();
    fixture.assert_nothing_half_made();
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
        let fixture = ImageFixture::new();
        let mut child = child(fixture.path("cache")).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains("half way")));
        child.kill().unwrap();
        child.wait().unwrap();
        assert_eq!((fixture.count("work"), fixture.count("roots")), (2, 0));
        if is_wanted_again {
            assert_eq!(text(&fixture.prepare(&sample("a")).unwrap(), "own"), "a");
        }
        fixture.cache.collect(Duration::ZERO).unwrap();
        fixture.assert_nothing_half_made();
        assert_eq!(fixture.count("layers"), 0);
    }
}

#[test]
fn a_name_recalls_the_image_that_it_last_meant() {
    let fixture = ImageFixture::new();
    assert!(fixture.cache.cached_tag("app:1").is_none());
    for own in ["a", "b"] {
        fixture.cache.cache_tag("app:1", &sample(own).id()).unwrap();
        assert_eq!(fixture.cache.cached_tag("app:1").unwrap().0, sample(own).id());
    }
}

#[test]
fn a_cache_of_a_newer_format_is_left_alone() {
    let fixture = ImageFixture::new();
    fixture.prepare(&sample("a")).unwrap();
    assert_eq!(fs::read_to_string(fixture.path("cache/version")).unwrap(), "1");
    fs::write(fixture.path("cache/version"), "2").unwrap();
    fails_with(fixture.prepare(&sample("a")), &["version 2", "upgrade kaon"]);
    fails_with(fixture.cache.collect(Duration::ZERO), &["version 2"]);
    assert_eq!(fixture.count("roots"), 1);
}
