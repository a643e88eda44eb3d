//! The master's store of imported images.

use std::fs::{self, File};
use std::time::UNIX_EPOCH;

use kaon_image::{Blob, ImageManifest, Library};
use kaon_testbed::images::Image;

use crate::harness::{ImageFixture, fails_with, paths, sample};

fn upload(library: &Library, image: &Image) -> ImageManifest {
    let packed = image.pack();
    for blob in packed.manifest.blobs().filter(|blob| !library.blobs().pin_if_present(blob)) {
        let mut upload = library.blobs().upload(blob.clone()).unwrap();
        packed.blobs[&blob.digest].chunks(50).for_each(|piece| upload.append(piece).unwrap());
        upload.finish().unwrap();
    }
    packed.manifest
}

fn blobs(fixture: &ImageFixture) -> usize {
    paths(&fixture.path("library/blobs")).len()
}

#[test]
fn an_image_is_read_back_after_a_restart() {
    let fixture = ImageFixture::new();
    let library = Library::new(fixture.path("library"));
    let entry = library.put("app", &upload(&library, &sample("a"))).unwrap();
    let library = Library::new(fixture.path("library"));
    assert_eq!(library.get("app:latest").unwrap(), entry);
    assert_eq!(library.list().unwrap(), [entry]);
    for (digest, content) in sample("a").pack().blobs {
        assert_eq!(library.blobs().read(&digest, 3, usize::MAX).unwrap(), content[3..]);
        assert!(library.blobs().read(&digest, u64::MAX, 9).unwrap().is_empty());
    }
}

#[test]
fn a_blob_goes_with_the_last_name_that_needs_it() {
    let fixture = ImageFixture::new();
    let library = Library::new(fixture.path("library"));
    for (name, own) in [("one", "a"), ("two", "b"), ("two", "c")] {
        library.put(name, &upload(&library, &sample(own))).unwrap();
    }
    assert_eq!(blobs(&fixture), 5);
    library.remove("one").unwrap();
    assert_eq!(blobs(&fixture), 3);
    assert!(library.remove("one").unwrap_err().is_not_found());
}

#[test]
fn a_removal_spares_what_an_import_relies_on() {
    let fixture = ImageFixture::new();
    let library = Library::new(fixture.path("library"));
    library.put("one", &upload(&library, &sample("a"))).unwrap();
    let manifest = upload(&library, &sample("b"));
    library.remove("one").unwrap();
    library.put("two", &manifest).unwrap();
}

#[test]
fn a_wrong_or_dropped_upload_leaves_nothing() {
    let fixture = ImageFixture::new();
    let library = Library::new(fixture.path("library"));
    let send = |content: &[u8]| {
        let mut upload = library.blobs().upload(Blob::of(b"right"))?;
        upload.append(content).map(|()| upload)
    };
    drop(send(b"ri"));
    for (content, cause) in [("wrong", "has digest"), ("ri", "has 2 bytes"), ("righter", "more than its 5")] {
        fails_with(send(content.as_bytes()).and_then(|upload| upload.finish()).map_err(Into::into), &[cause]);
    }
    fails_with(library.put("app", &sample("a").pack().manifest), &["not in the library"]);
    assert_eq!(
        paths(&fixture.path("library")),
        ["blobs/", "claims/", "lock", "names/", "scratch/", "version"]
    );
}

#[test]
fn an_import_that_never_got_its_name_is_collected_once_it_is_old() {
    let fixture = ImageFixture::new();
    let library = Library::new(fixture.path("library"));
    upload(&library, &sample("a"));
    library.blobs().collect().unwrap();
    assert_eq!(blobs(&fixture), 3);
    for claim in fs::read_dir(fixture.path("library/claims")).unwrap() {
        File::open(claim.unwrap().path()).unwrap().set_modified(UNIX_EPOCH).unwrap();
    }
    library.blobs().collect().unwrap();
    assert_eq!(blobs(&fixture), 0);
}

#[test]
fn a_library_of_a_newer_format_is_left_alone() {
    let fixture = ImageFixture::new();
    let library = Library::new(fixture.path("library"));
    library.put("app", &upload(&library, &sample("a"))).unwrap();
    fs::write(fixture.path("library/version"), "2").unwrap();
    fails_with(library.list(), &["version 2", "upgrade kaon"]);
    fails_with(library.remove("app"), &["version 2"]);
    assert_eq!(blobs(&fixture), 3);
}
