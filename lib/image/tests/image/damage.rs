//! Damaged images are named, and leave nothing half made.

use std::fs;

use kaon_image::{Archive, Digest, limits};
use kaon_testbed::images::{Compression, Image, Layer};
use proptest::prelude::*;
use serde_json::json;

use crate::harness::{ImageFixture, fails_with, flip_middle_byte, image_of, sample, text};

#[test]
fn a_changed_short_or_missing_blob_is_named() {
    let packed = sample("a").pack();
    let document = Digest::of(packed.document.as_bytes());
    for digest in packed.blobs.keys().chain([&document]) {
        let fixture = ImageFixture::new();
        sample("a").write_layout(&fixture.path("broken"), "app");
        let blob = fixture.path(&format!("broken/blobs/sha256/{}", digest.hex()));
        let expect = |cause| fails_with(fixture.import("broken", "app"), &["broken", &digest.hex(), cause]);
        flip_middle_byte(&blob);
        assert!(expect("has digest").is_bad_input());
        fs::write(&blob, "x").unwrap();
        expect("has 1 bytes");
        fs::remove_file(&blob).unwrap();
        expect("missing");
        assert!(!fixture.path("cache").exists());
    }
}

#[test]
fn a_layer_must_unpack_to_its_diff_id() {
    let fixture = ImageFixture::new();
    let image = sample("a").edit(|config| config["rootfs"]["diff_ids"][1] = json!(Digest::of(b"")));
    image.write_docker_tar(&fixture.path("app.tar"), "app");
    fails_with(fixture.import("app.tar", "app"), &["app.tar", "layer 2", "diff_id"]);
    fails_with(fixture.prepare(&image), &["layer 2", "diff_id"]);
    fixture.assert_nothing_half_made();
    assert_eq!(fixture.count("layers"), 1);
}

#[test]
fn a_blob_damaged_on_the_way_spoils_no_later_try() {
    let (fixture, mut packed) = (ImageFixture::new(), sample("a").pack());
    let manifest = packed.manifest.clone();
    packed.blobs.get_mut(&manifest.layers[1].digest).unwrap()[20] ^= 1;
    fails_with(fixture.cache.prepare(&manifest, &mut packed), &["layer 2", "has digest"]);
    fixture.assert_nothing_half_made();
    assert_eq!(text(&fixture.prepare(&sample("a")).unwrap(), "own"), "a");
}

#[test]
fn what_is_no_archive_is_called_so() {
    let fixture = ImageFixture::new();
    assert!(fails_with(fixture.import("absent", "app"), &["absent"]).is_not_found());
    fails_with(fixture.import("", "app"), &["neither an OCI layout"]);
    for content in [vec![], b"text".to_vec(), vec![b'x'; 4096], Layer::new().file("bin/sh", "").tar()] {
        fs::write(fixture.path("odd"), content).unwrap();
        fails_with(fixture.import("odd", "app"), &["odd", "neither an OCI layout"]);
    }
    fs::write(fixture.path("odd"), b"\xfd7zXZ\0....").unwrap();
    fails_with(fixture.import("odd", "app"), &["xz", "use gzip or zstd"]);
}

#[test]
fn an_image_beyond_a_limit_is_refused() {
    let fixture = ImageFixture::new();
    let many = image_of((0..=limits::LAYERS.max).map(|_| Layer::new())).compression(Compression::None);
    fails_with(fixture.prepare(&many), &["limit of 256 layers"]);
    let wordy = Layer::new().file("f", "").pax("comment", vec![b'x'; 2 << 20]);
    fails_with(fixture.prepare(&image_of([wordy])), &["limit of", "headers"]);
    let vast =
        Layer::new().file("f", "").pax("GNU.sparse.map", "0,0").pax("GNU.sparse.size", "9999999999999");
    fails_with(fixture.prepare(&image_of([vast])), &["limit of", "bytes"]);
    fixture.assert_nothing_half_made();
}

proptest! {
    #[test]
    fn a_damaged_archive_gives_the_true_image_or_is_named(
        is_oci: bool,
        compression in prop::sample::select(vec![Compression::None, Compression::Gzip, Compression::Zstd]),
        place: prop::sample::Index,
        byte: Option<u8>,
    ) {
        let (fixture, image) = (ImageFixture::new(), sample("a"));
        let path = fixture.path("app.tar");
        (if is_oci { Image::write_oci_tar } else { Image::write_docker_tar })(&image, &path, "app");
        let mut content = compression.apply(&fs::read(&path).unwrap());
        let place = place.index(content.len());
        match byte {
            Some(byte) => content[place] = byte,
            None => content.truncate(place),
        }
        fs::write(&path, content).unwrap();
        match Archive::open(&path, "app") {
            Ok(archive) => prop_assert_eq!(archive.manifest().id(), &image.id()),
            Err(error) => prop_assert!(error.is_bad_input() && error.to_string().contains("app.tar"), "{error}"),
        }
    }

    #[test]
    fn a_field_of_any_type_gives_an_image_or_a_refusal(
        field in prop::sample::select(vec!["Entrypoint", "Cmd", "Env", "User", "WorkingDir"]),
        text in "[a/.=:é\0]{0,6}",
        shape in 0..4usize,
    ) {
        let fixture = ImageFixture::new();
        let value = [json!(text), json!([text]), json!(null), json!(7)][shape].clone();
        sample("a").edit(|config| config["config"][field] = value).write_oci_tar(&fixture.path("app"), "app");
        if let Err(error) = Archive::open(&fixture.path("app"), "app") {
            prop_assert!(error.is_bad_input() && error.to_string().contains("config"), "{error}");
        }
    }
}
