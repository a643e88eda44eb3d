//! No layer reaches outside its root.

use std::fs;
use std::os::unix::fs::MetadataExt;

use kaon_testbed::images::Layer;

use crate::harness::{ImageFixture, fails_with, image_of, paths, text};

#[test]
fn a_name_that_leads_outside_is_refused() {
    let fixture = ImageFixture::new();
    for layer in [
        Layer::new().file("../x", ""),
        Layer::new().dir("a/../../x"),
        Layer::new().hard_link("x", "../../version"),
        Layer::new().whiteout("../x"),
        Layer::new().file("x", "").pax("path", "../x"),
    ] {
        image_of([layer.clone()]).write_oci_tar(&fixture.path("app.tar"), "app");
        fails_with(fixture.import("app.tar", "app"), &["app.tar", "layer 1", "outside the root"]);
        fails_with(fixture.prepare(&image_of([layer])), &["layer 1", "outside the root"]);
        fixture.assert_nothing_half_made();
    }
}

#[test]
fn a_symbolic_link_leads_no_change_outside() {
    let fixture = ImageFixture::new();
    let outside = fixture.path("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("file"), "mine").unwrap();
    let state = || {
        let stamps = [&outside, &outside.join("file")].map(|path| fs::metadata(path).unwrap());
        (
            paths(&outside),
            stamps.map(|found| (found.ctime(), found.ctime_nsec(), found.mode(), found.nlink())),
        )
    };
    let (before, absolute) = (state(), outside.to_str().unwrap());
    for target in [absolute, "../../../outside", "../../../../outside"] {
        let links = Layer::new().symlink("out", target).symlink("to", &format!("{target}/file")).owner(7, 7);
        for change in [
            |layer: Layer| layer.file("out/file", "theirs").file("out/new", ""),
            |layer: Layer| layer.file("to", "theirs").mode(0o777),
            |layer: Layer| layer.dir("out").mode(0o777).dir("out/new"),
            |layer: Layer| layer.whiteout("out/file"),
            |layer: Layer| layer.opaque("out"),
            |layer: Layer| layer.hard_link("same", "to").mode(0o777),
        ] {
            fixture.prepare(&image_of([change(links.clone())])).unwrap();
            fixture.prepare(&image_of([links.clone(), change(Layer::new())]).directory("/out/work")).unwrap();
        }
        fails_with(fixture.prepare(&image_of([links.hard_link("x", "out/file")])), &["no file in the image"]);
    }
    assert_eq!(state(), before);
}

#[test]
fn an_absolute_name_or_link_starts_at_the_root() {
    let lower = Layer::new().dir("/usr/lib").symlink("lib", "/usr/lib");
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&image_of([lower, Layer::new().file("lib/f", "here")])).unwrap();
    assert_eq!(text(&root, "usr/lib/f"), "here");
}

#[test]
fn a_user_is_never_looked_up_on_the_host() {
    let image = image_of([Layer::new().symlink("etc", "/etc")]).user("nobody");
    fails_with(ImageFixture::new().prepare(&image), &["\"nobody\" is not in"]);
}

#[test]
fn a_loop_of_links_is_refused() {
    let layer = Layer::new().symlink("a", "b").symlink("b", "a").file("a/f", "");
    fails_with(ImageFixture::new().prepare(&image_of([layer])), &["a/f", "too many symbolic links"]);
}
