//! What layers and a config mean.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use kaon_testbed::images::{Image, Layer};

use crate::harness::{
    ImageFixture, child, child_input, expect_pass, fails_with, image_of, is_root, paths, run, sample, text,
};

#[test]
fn a_whiteout_deletes_only_from_lower_layers() {
    let lower = Layer::new().file("gone", "").file("dir/gone", "").file("kept", "");
    let upper = Layer::new().whiteout("gone").whiteout("dir").file("new", "").whiteout("new").whiteout("x/y");
    let fixture = ImageFixture::new();
    assert_eq!(paths(&fixture.prepare(&image_of([lower.clone(), upper])).unwrap().dir), ["kept", "new"]);
    assert_eq!(
        paths(&fixture.prepare(&image_of([lower])).unwrap().dir),
        ["dir/", "dir/gone", "gone", "kept"]
    );
}

#[test]
fn an_opaque_directory_keeps_only_its_own_layer() {
    let lower = Layer::new().file("d/old", "").file("d/sub/old", "").file("other", "");
    let upper = Layer::new().file("d/sub/before", "").opaque("d").file("d/after", "");
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&image_of([lower, upper])).unwrap();
    assert_eq!(paths(&root.dir), ["d/", "d/after", "d/sub/", "d/sub/before", "other"]);
}

#[test]
fn a_hard_link_shares_its_inode_and_outlives_its_target() {
    let lower = Layer::new().file("a", "old").hard_link("b", "a");
    let upper = Layer::new().hard_link("c", "./b").file("a", "new");
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&image_of([lower, upper])).unwrap();
    let inode = |name| fs::metadata(root.dir.join(name)).unwrap().ino();
    assert_eq!(inode("b"), inode("c"));
    assert_eq!([text(&root, "a"), text(&root, "c")], ["new", "old"]);
}

#[test]
fn a_file_may_have_more_links_than_the_file_system_allows() {
    let base = Layer::new().file("a", "shared").mode(0o750).mtime(77).hard_link("b", "a").hard_link("c", "a");
    let fixture = ImageFixture::new();
    let first = fixture.prepare(&image_of([base.clone()])).unwrap();
    // These stand for other images on the same base. Some file systems have no limit in reach.
    let link = |number: &u32| fs::hard_link(first.dir.join("a"), fixture.path(&number.to_string())).is_ok();
    (0..66_000).take_while(link).for_each(drop);
    let second = fixture.prepare(&image_of([base, Layer::new().file("own", "")])).unwrap();
    let [a, c] = ["a", "c"].map(|name| fs::metadata(second.dir.join(name)).unwrap());
    assert_eq!((&*text(&second, "c"), c.mode() & 0o7777, c.mtime(), c.ino()), ("shared", 0o750, 77, a.ino()));
}

#[test]
fn pipes_are_made_and_devices_are_not() {
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&image_of([Layer::new().fifo("pipe").device("disk")])).unwrap();
    assert_eq!(paths(&root.dir), ["pipe"]);
    assert!(fs::metadata(root.dir.join("pipe")).unwrap().file_type().is_fifo());
}

fn owned_by_others() -> Image {
    image_of([(Layer::new().dir("d").owner(5, 6).mode(0o2500).mtime(77))
        .file("d/f", "x")
        .owner(3_000_000, 8)
        .mode(0o4111)
        .mtime(88)
        .symlink("d/s", "f")
        .owner(9, 10)])
}

#[test]
fn owners_modes_and_times_are_kept() {
    if !is_root() {
        return;
    }
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&owned_by_others()).unwrap();
    let seen = ["d", "d/f", "d/s"].map(|path| {
        let found = fs::symlink_metadata(root.dir.join(path)).unwrap();
        (found.uid(), found.gid(), found.mode() & 0o7777, found.mtime())
    });
    assert_eq!(seen, [(5, 6, 0o2500, 77), (3_000_000, 8, 0o4111, 88), (9, 10, 0o777, 1)]);
}

#[test]
fn another_user_than_root_gets_files_that_it_can_read_and_delete() {
    if child_input().is_none() && rustix::process::geteuid().is_root() {
        let home = tempfile::tempdir().unwrap();
        chown(&home, Some(65534), None).unwrap();
        return expect_pass(child("-").env("TMPDIR", home.path()).uid(65534).gid(65534).spawn().unwrap());
    }
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&owned_by_others()).unwrap();
    assert_eq!(text(&root, "d/f"), "x");
    assert_eq!(fs::metadata(root.dir.join("d/f")).unwrap().mode() & 0o7777, 0o511);
    drop(root);
    fixture.cache.collect(Duration::ZERO).unwrap();
    fixture.assert_nothing_half_made();
}

#[test]
fn a_capability_is_kept_and_an_overlay_attribute_is_not() {
    if !is_root() {
        return;
    }
    // Revision 2 with two capabilities, whose bits make a line feed.
    let capability = [1, 0, 0, 2, b'\n', 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
    let hidden = ["trusted.overlay.redirect", "user.overlay.redirect"];
    let layer = Layer::new().file("f", "").owner(1, 1).xattr("security.capability", capability);
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&image_of([layer.xattr(hidden[0], "/").xattr(hidden[1], "/")])).unwrap();
    let get = |name| {
        let mut value = [0; 64];
        rustix::fs::getxattr(root.dir.join("f"), name, &mut value).ok().map(|count| value[..count].to_vec())
    };
    assert_eq!(get("security.capability").unwrap(), capability);
    assert_eq!(hidden.map(get), [None, None]);
}

#[test]
fn long_names_and_holes_survive_each_format_of_gnu_tar() {
    let (fixture, name) = (ImageFixture::new(), "é\n".repeat(60));
    let file = File::create(fixture.path(&name)).unwrap();
    file.write_all_at(b"middle", 100_000).unwrap();
    file.set_len(300_000).unwrap();
    for format in ["--format=gnu", "--sparse-version=0.0", "--sparse-version=0.1", "--sparse-version=1.0"] {
        let options = ["--format=pax", format, "--sparse", "-cf", "layer.tar", &name];
        run(Command::new("tar").args(options).current_dir(fixture.path("")));
        let root = fixture.prepare(&Image::new().tar(fs::read(fixture.path("layer.tar")).unwrap())).unwrap();
        assert!(
            fs::read(root.dir.join(&name)).unwrap() == fs::read(fixture.path(&name)).unwrap(),
            "{format}"
        );
    }
}

#[test]
fn a_tar_may_end_after_its_last_file_but_not_inside_it() {
    let (fixture, tar) = (ImageFixture::new(), Layer::new().file("f", "12345").tar());
    fails_with(fixture.prepare(&Image::new().tar(tar[..516].into())), &["ends inside a file"]);
    assert_eq!(text(&fixture.prepare(&Image::new().tar(tar[..517].into())).unwrap(), "f"), "12345");
}

#[test]
fn the_config_says_how_the_image_runs() {
    let accounts = (Layer::new().file("lib/passwd", "ann:x:1000:100::/home/ann:/bin/sh\n"))
        .symlink("etc/passwd", "/lib/passwd")
        .file("etc/group", "video:x:44:ann\n");
    let image = image_of([accounts]).entrypoint(&["run", "-v"]).command(&["it"]).env(&["A=b=c", "PATH=/x"]);
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&image.user("ann").directory("absent/../srv/app/")).unwrap();
    let config = &root.config;
    assert_eq!(config.entrypoint, ["run", "-v"]);
    assert_eq!(config.command, ["it"]);
    assert_eq!(config.env, ["A=b=c", "PATH=/x", "HOME=/home/ann"]);
    assert_eq!((config.uid, config.gid, &config.groups[..]), (1000, 100, &[100, 44][..]));
    assert_eq!(config.directory, "/srv/app");
    assert!(root.dir.join("srv/app").is_dir());
}

#[test]
fn a_user_or_directory_that_cannot_be_is_named() {
    let fixture = ImageFixture::new();
    fails_with(fixture.prepare(&sample("a").user("bob")), &["\"bob\"", "/etc/passwd"]);
    fails_with(fixture.prepare(&sample("a").directory("/own/x")), &["WorkingDir", "a file is in its way"]);
    fixture.assert_nothing_half_made();
}

#[test]
fn a_program_runs_in_an_unpacked_root() {
    let Some(busybox) = Layer::busybox().filter(|_| is_root()) else { return };
    let fixture = ImageFixture::new();
    let root = fixture.prepare(&sample("hello").layer(busybox)).unwrap();
    let output =
        Command::new("/bin/busybox").arg("chroot").arg(&root.dir).args(["/bin/cat", "/own"]).output();
    assert_eq!(output.unwrap().stdout, b"hello");
}
