//! Images: importing them, and how they reach an agent.

use std::fs;
use std::path::{Path, PathBuf};

use kaon_testbed::images::{Compression, Image, Layer, Server};
use kaon_testbed::{Cluster, wait_until};
use serde_json::json;

use crate::harness::*;

/// An image whose own command prints `greeting`. It takes root to run it.
fn greeter(greeting: &str) -> Option<Image> {
    let base = Layer::busybox().filter(|_| !lacks_root())?;
    Some(
        Image::new()
            .layer(base)
            .layer(Layer::new().file("greeting", greeting))
            .command(&["cat", "/greeting"]),
    )
}

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let files = |entry: fs::DirEntry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
        true => files_under(&entry.path()),
        false => vec![entry.path()],
    };
    entries.flat_map(files).collect()
}

/// The files in the cluster's directory that are named for the image's last layer.
fn copies(cluster: &Cluster, image: &Image) -> Vec<PathBuf> {
    let hex = image.pack().manifest.layers.pop().unwrap().digest.hex();
    files_under(&cluster.state_dir()).into_iter().filter(|file| file.ends_with(&hex)).collect()
}

#[test]
fn images_of_every_form_are_imported_listed_kept_and_removed() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::new());
    let image =
        Image::new().layer(Layer::new().file("large", noise(2_500_000))).compression(Compression::Zstd);
    image.write_layout(&scratch.path("layout"), "saved");
    image.write_oci_tar(&scratch.path("oci"), "saved");
    image.write_docker_tar(&scratch.path("docker"), "saved:1");
    for form in ["layout", "oci", "docker"] {
        let ran = about(&cluster, &format!("image import {} --name {form}", scratch.file(form)));
        assert_eq!(ran.exits(0).says(&format!("imported {form}:latest")).stdout, "");
    }
    cluster.restart_master();
    let listed = about(&cluster, "image list --json").exits(0);
    assert_eq!(listed.column("name"), ["docker:latest", "layout:latest", "oci:latest"]);
    assert_eq!(listed.column("id"), vec![json!(image.id()); 3]);
    assert_eq!(listed.column("bytes")[1], image.pack().manifest.bytes());
    assert!(about(&cluster, "image list").stdout.contains(&image.id().hex()[..12]));
    assert_eq!(copies(&cluster, &image).len(), 1);

    let other = Image::new().layer(Layer::new().file("small", "x"));
    assert_eq!(import(&cluster, &other, "oci:latest").column("id"), [json!(other.id())]);
    about(&cluster, "image remove docker").exits(0);
    about(&cluster, "image remove docker").exits(2).says("docker:latest").says("kaon image list");
    assert_eq!(about(&cluster, "image list --json").column("id"), [json!(image.id()), json!(other.id())]);
}

#[test]
fn a_damaged_archive_is_named_and_leaves_no_image() {
    let (cluster, scratch) = (cluster(&[]), Scratch::new());
    let image = Image::new().layer(Layer::new().file("large", noise(1_500_000)));
    image.write_oci_tar(&scratch.path("oci"), "saved");
    image.write_docker_tar(&scratch.path("docker"), "saved:1");
    let mut bad = vec![("empty".to_owned(), Vec::new()), ("text".into(), b"FROM debian\n".into())];
    for form in ["oci", "docker"] {
        let mut bytes = fs::read(scratch.path(form)).unwrap();
        bad.push((format!("short-{form}"), bytes[..1_000_000].to_vec()));
        bytes[1_200_000] ^= 1;
        bad.push((format!("flipped-{form}"), bytes));
    }
    for (name, bytes) in bad {
        fs::write(scratch.path(&name), bytes).unwrap();
        about(&cluster, &format!("image import {} --name app", scratch.file(&name))).exits(2).says(&name);
    }
    about(&cluster, "image import /nonexistent --name app").exits(2).says("/nonexistent");
    about(&cluster, &format!("image import {} --name App", scratch.file("oci"))).exits(2).says("lower-case");
    assert_eq!(about(&cluster, "image list --json").exits(0).stdout, "");
    assert_eq!(copies(&cluster, &image), [""; 0].map(PathBuf::from));
    import(&cluster, &image, "app");
}

#[test]
fn bad_flags_of_a_container_exit_2_with_a_hint() {
    for (flags, command, hint) in [
        ("--volume /a:/b", &["true"][..], "no image"),
        ("--image app --volume /a", &[], "SRC:DST"),
        ("--image app --volume /a:/b/../..", &[], "`..`"),
        ("--image App", &[], "lower-case"),
        ("--image app --shell", &[], "no command"),
        ("--image app --lines /dev/null", &[], "just {}"),
        ("--ports 65", &["true"], "64 ports"),
        ("--pids 0", &["true"], "limit of 1"),
        ("--revocable --at-most-once", &["true"], "revocable"),
    ] {
        local(flags, command).env("KAON_NO_LOCAL", "1").finish().exits(2).says(hint);
    }
}

#[test]
fn an_import_and_a_run_need_nothing_set_up() {
    let Some(image) = greeter("hello\n") else { return };
    let scratch = Scratch::new();
    image.write_docker_tar(&scratch.path("app.tar"), "saved:1");
    let alone = |words: &str| {
        let mut kaon = kaon(&Vec::from_iter(words.split(' ')));
        kaon.env("XDG_STATE_HOME", scratch.path("state")).current_dir(scratch.path("")).finish().exits(0)
    };
    alone(&format!("image import app.tar --name {APP}"));
    assert_eq!(alone(&format!("run --image {APP}")).stdout, "hello\n");
    assert_eq!(
        alone(&format!("run --image {APP} --volume .:/here:ro -- ls /here")).stdout,
        "app.tar\nstate\n"
    );
    assert_eq!(alone("image list --local --json").json().len(), 1);
    alone(&format!("image remove {APP}"));
    assert_eq!(alone("image list --json").stdout, "");
}

#[test]
fn a_command_goes_to_the_entrypoint_a_script_does_not_and_neither_inherits() {
    let Some(image) = greeter("") else { return };
    let cluster = cluster(&[1]);
    import(&cluster, &image.entrypoint(&["echo", "entry"]).command(&["own"]).directory("/"), APP);
    for (flags, command, wanted) in [
        ("", &[][..], "entry own\n"),
        ("", &["given"], "entry given\n"),
        ("--lines -", &["{}"], "entry line\n"),
        ("--shell --cwd etc --env KEPT", &["echo $(pwd) $KEPT $SECRET"], "/etc kept\n"),
    ] {
        let mut run = on(&cluster, &format!("--image {APP} {flags}"), command);
        let ran = run.envs([("KEPT", "kept"), ("SECRET", "secret")]).feed("line\n").finish();
        assert_eq!(ran.exits(0).stdout, wanted);
    }
}

#[test]
fn the_master_hands_an_image_to_an_agent_once_and_a_new_import_takes_its_place() {
    let Some((first, second)) = greeter("first\n").zip(greeter("second\n")) else { return };
    let mut cluster = cluster(&[2]);
    let greetings =
        |cluster: &Cluster| on(cluster, &format!("--count 3 --image {APP}"), &[]).finish().exits(0).stdout;
    import(&cluster, &first, APP);
    let [stored] = &copies(&cluster, &first)[..] else { panic!("the master has one copy") };
    assert_eq!(greetings(&cluster), "first\n".repeat(3));
    // An agent that fetched it again would find it damaged.
    fs::write(stored, vec![0; fs::read(stored).unwrap().len()]).unwrap();
    assert_eq!(greetings(&cluster), "first\n".repeat(3));
    cluster.add_agent("a", &["--cpus", "2"]);
    assert_eq!(greetings(&cluster), "first\n".repeat(3));
    import(&cluster, &second, APP);
    assert_eq!(greetings(&cluster), "second\n".repeat(3));
}

#[test]
fn an_image_that_was_not_imported_is_pulled_from_its_registry_once() {
    let Some((image, registry)) = greeter("pulled\n").zip(Server::open()) else { return };
    let (cluster, name) = (cluster(&[2]), registry.push("team/app:1", &image));
    for _ in 0..2 {
        let ran = on(&cluster, &format!("--count 3 --image {name}"), &[]).finish();
        assert_eq!(ran.exits(0).stdout, "pulled\n".repeat(3));
    }
    let missing = format!("{}/team/missing:1", registry.host());
    let ran = on(&cluster, &format!("--json --image {missing}"), &[]).finish().exits(126);
    assert_eq!(ran.column("reason"), ["bad_container"]);
    assert!(ran.json()[0]["message"].as_str().unwrap().contains("team/missing"), "{}", ran.stdout);
    wait_until("the last request", || registry.requests().contains("team/missing"));
    let fetch = format!("GET /v2/team/app/blobs/{}", image.pack().manifest.layers[0].digest);
    assert_eq!(registry.requests().matches(&fetch).count(), 1);
}

#[test]
fn a_service_runs_an_image_and_its_check_runs_in_its_container() {
    let Some(image) = greeter("") else { return };
    let cluster = cluster(&[1]);
    import(&cluster, &image.command(&["sh", "-c", "echo up; touch /ready; exec sleep 600"]), APP);
    let mut start = cluster.kaon(&["service", "start", "web", "--image", APP, "--wait", "--json"]);
    let ran = start.args(["--health-command", "test -e /ready", "--health-interval", "20ms"]).finish();
    assert_eq!(ran.exits(0).column("image"), [format!("{APP}:latest")]);
    wait_until("its line", || about(&cluster, "service logs web").stdout == "up\n");
}

#[test]
fn a_service_keeps_its_image_over_an_import_and_a_removal() {
    let Some((first, second)) = greeter("first\n").zip(greeter("second\n")) else { return };
    let mut cluster = cluster(&[]);
    let images = |cluster: &Cluster| about(cluster, "image list --json").json().len();
    import(&cluster, &first, APP);
    cluster
        .kaon(&["service", "start", "web", "--image", APP, "--shell", "--", "cat /greeting; sleep 600"])
        .finish()
        .exits(0);
    about(&cluster, &format!("image remove {APP}")).exits(2).says("service web");
    import(&cluster, &second, APP);
    cluster.add_agent("bare", &["--cpus", "8", "--isolation", "none"]);
    cluster.add_agent("a", &["--cpus", "1"]);
    wait_until("the first", || about(&cluster, "service logs web").stdout == "first\n");
    about(&cluster, "service restart web --wait").exits(0);
    assert_eq!((about(&cluster, "service logs web").stdout, images(&cluster)), ("first\nsecond\n".into(), 2));
    import(&cluster, &second, APP);
    about(&cluster, "service rollback web --wait").exits(0);
    assert_eq!(about(&cluster, "service logs web").stdout, "first\nsecond\nfirst\n");
    about(&cluster, "service remove web").exits(0);
    import(&cluster, &second, APP);
    assert_eq!(images(&cluster), 1);
}

#[test]
fn a_limit_that_an_agent_cant_enforce_gets_one_warning() {
    let mut cluster = cluster(&[]);
    cluster.add_agent("bare", &["--isolation", "none"]);
    assert_eq!(about(&cluster, "agents --json").column("enforces"), [json!([])]);
    let ran = on(&cluster, "--count 3 --mem 64MiB", &["true"]).finish().exits(0);
    assert_eq!(ran.stderr.matches("--mem is not enforced on bare").count(), 1, "{}", ran.stderr);
    about(&cluster, "service start web --mem 64MiB -- sleep 600")
        .exits(0)
        .says("--mem is not enforced on bare");
    assert_eq!(on(&cluster, "--count 3", &["true"]).finish().exits(0).stderr, "");
}
