//! The forms in which an image can be handed over.

use std::fs;
use std::process::Command;

use kaon_image::{Archive, Blob};
use kaon_testbed::images::{Compression, Image, Layer};
use serde_json::json;

use crate::harness::{ImageFixture, fails_with, image_of, run, sample, text};

#[test]
fn every_form_and_compression_gives_the_same_image() {
    for compression in [Compression::None, Compression::Gzip, Compression::Zstd] {
        for write in [Image::write_layout, Image::write_oci_tar, Image::write_docker_tar] {
            let (fixture, image) = (ImageFixture::new(), sample("hello").compression(compression));
            write(&image, &fixture.path("app"), "app:1");
            let root = fixture.import("app", "renamed").unwrap();
            assert_eq!((&root.id, &*text(&root, "own")), (&image.id(), "hello"));
        }
    }
}

#[test]
fn a_whole_archive_may_be_compressed() {
    for compression in [Compression::Gzip, Compression::Zstd] {
        let fixture = ImageFixture::new();
        sample("a").write_docker_tar(&fixture.path("plain"), "app");
        fs::write(fixture.path("app"), compression.apply(&fs::read(fixture.path("plain")).unwrap())).unwrap();
        assert_eq!(text(&fixture.import("app", "app").unwrap(), "own"), "a");
    }
}

#[test]
fn an_archive_may_come_through_a_pipe() {
    let fixture = ImageFixture::new();
    sample("a").write_oci_tar(&fixture.path("plain"), "app");
    run(Command::new("mkfifo").arg(fixture.path("pipe")));
    let (pipe, tar) = (fixture.path("pipe"), fs::read(fixture.path("plain")).unwrap());
    std::thread::spawn(move || fs::write(pipe, tar));
    assert_eq!(text(&fixture.import("pipe", "app").unwrap(), "own"), "a");
}

#[test]
fn a_layout_may_be_packed_by_tar_from_inside_or_outside() {
    let fixture = ImageFixture::new();
    sample("a").write_layout(&fixture.path("app"), "app");
    for (from, what) in [("app", "."), ("", "app")] {
        run(Command::new("tar")
            .arg("cf")
            .arg(fixture.path("app.tar"))
            .arg(what)
            .current_dir(fixture.path(from)));
        assert_eq!(fixture.import("app.tar", "app").unwrap().id, sample("a").id());
    }
}

#[test]
fn what_docker_25_saves_is_read_with_or_without_a_tag() {
    let image = sample("a").compression(Compression::None);
    let mut packed = image.pack();
    let member = |blob: &Blob| format!("blobs/sha256/{}", blob.digest.hex());
    let layers: Vec<_> = packed.manifest.layers.iter().map(member).collect();
    let listing = json!([{"Config": member(&packed.manifest.config), "RepoTags": null, "Layers": layers}]);
    packed.descriptor["annotations"] = json!({
        "io.containerd.image.name": "docker.io/library/app:1",
        "org.opencontainers.image.ref.name": "1",
    });
    for manifests in [json!([packed.descriptor]), json!(null)] {
        let blobs = packed.blobs.values().map(Vec::as_slice).chain([packed.document.as_bytes()]);
        let tar = (blobs.fold(Layer::new(), |tar, content| tar.file(&member(&Blob::of(content)), content)))
            .file("index.json", json!({"schemaVersion": 2, "manifests": manifests}).to_string())
            .file("manifest.json", listing.to_string());
        let fixture = ImageFixture::new();
        fs::write(fixture.path("app.tar"), tar.tar()).unwrap();
        assert_eq!(fixture.import("app.tar", "app:1").unwrap().id, image.id());
    }
}

#[test]
fn a_layer_that_docker_saved_once_is_applied_twice() {
    let (fixture, first) = (ImageFixture::new(), Layer::new().file("f", "first"));
    image_of([first.clone(), Layer::new().file("f", "second"), first])
        .write_docker_tar(&fixture.path("a"), "a");
    assert_eq!(text(&fixture.import("a", "a").unwrap(), "f"), "first");
}

#[test]
fn the_name_picks_among_several_images() {
    let fixture = ImageFixture::new();
    for (own, label) in [("a", "docker.io/library/app:1"), ("b", "2")] {
        sample(own).write_layout(&fixture.path("both"), label);
    }
    assert_eq!(text(&fixture.import("both", "app:1").unwrap(), "own"), "a");
    assert_eq!(text(&fixture.import("both", "any:2").unwrap(), "own"), "b");
    fails_with(fixture.import("both", "app:3"), &["several images", "library/app:1"]);
}

#[test]
fn only_an_image_for_this_host_is_taken() {
    let fixture = ImageFixture::new();
    sample("foreign").platform("linux", "s390x").write_layout(&fixture.path("app"), "app");
    fails_with(Archive::open(&fixture.path("app"), "app"), &["only for: linux/s390x"]);
    sample("attestation").platform("unknown", "unknown").write_layout(&fixture.path("app"), "app");
    sample("native").write_layout(&fixture.path("app"), "app");
    assert_eq!(text(&fixture.import("app", "app").unwrap(), "own"), "native");
}
