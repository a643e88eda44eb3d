//! Pulls from `docker-registry`, and from registries that misbehave.

use std::fs;
use std::net::TcpListener;
use std::time::Duration;

use kaon_image::Digest;
use kaon_testbed::images::{Compression, Server};
use serde_json::json;

use crate::harness::{
    ImageFixture, child, child_input, expect_pass, fails_with, flip_middle_byte, sample, text,
};
use crate::web::{reply, serve, serve_and_stall};

#[test]
fn an_image_is_pulled_by_tag_or_digest() {
    let Some(server) = Server::open() else { return };
    for compression in [Compression::Gzip, Compression::Zstd] {
        let image = sample("a").compression(compression);
        let pinned = format!("{}/team/app@{}", server.host(), Digest::of(image.pack().document.as_bytes()));
        for name in [server.push("team/app:1", &image), pinned] {
            let fixture = ImageFixture::new();
            assert_eq!(text(&fixture.pull(&fixture.anonymous(), &name).unwrap(), "own"), "a");
        }
    }
}

#[test]
fn an_index_gives_the_image_for_this_host() {
    let Some(server) = Server::open() else { return };
    let (fixture, foreign) = (ImageFixture::new(), sample("foreign").platform("linux", "s390x"));
    let images = [foreign, sample("windows").platform("windows", "amd64"), sample("native")];
    let name = server.push_index("app:all", &images);
    assert_eq!(text(&fixture.pull(&fixture.anonymous(), &name).unwrap(), "own"), "native");
    let name = server.push_index("app:others", &images[..2]);
    fails_with(fixture.pull(&fixture.anonymous(), &name), &["only for: linux/s390x, windows/amd64"]);
}

#[test]
fn dockers_own_media_types_are_pulled() {
    let Some(server) = Server::open() else { return };
    let (fixture, packed) = (ImageFixture::new(), sample("a").pack());
    server.push("app:oci", &sample("a"));
    let manifest_type = "application/vnd.docker.distribution.manifest.v2+json";
    let document = (packed.document.replace("application/vnd.oci.image.manifest.v1+json", manifest_type))
        .replace("oci.image.config.v1+json", "docker.container.image.v1+json")
        .replace("oci.image.layer.v1.tar+gzip", "docker.image.rootfs.diff.tar.gzip");
    let single = server.push_document("app:single", &document);
    let list = json!({
        "schemaVersion": 2,
        "mediaType": "application/vnd.docker.distribution.manifest.list.v2+json",
        "manifests": [{
            "mediaType": manifest_type,
            "digest": Digest::of(document.as_bytes()),
            "size": document.len(),
            "platform": packed.descriptor["platform"],
        }],
    });
    for name in [single, server.push_document("app:list", &list.to_string())] {
        assert_eq!(fixture.anonymous().pull(&name).unwrap().manifest(), &packed.manifest);
    }
}

#[test]
fn a_missing_image_or_damaged_layer_is_named() {
    let Some(server) = Server::open() else { return };
    let (fixture, name) = (ImageFixture::new(), server.push("app:1", &sample("a")));
    let missing = fixture.pull(&fixture.anonymous(), &format!("{}/app:2", server.host()));
    assert!(fails_with(missing, &[server.host(), "has no manifest 2"]).is_not_found());
    flip_middle_byte(&server.blob_file(&sample("a").pack().manifest.layers[1].digest));
    fails_with(fixture.pull(&fixture.anonymous(), &name), &["layer 2", "has digest"]);
    fixture.assert_nothing_half_made();
}

#[test]
fn a_registry_with_tls_must_be_trusted() {
    let fixture = ImageFixture::new();
    if let Some(name) = child_input() {
        // The registry has no image, so this answer shows that the handshake has passed.
        return assert!(fixture.anonymous().pull(&name).unwrap_err().is_not_found());
    }
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (certificate, key) = (fixture.path("certificate.pem"), fixture.path("key.pem"));
    fs::write(&certificate, made.cert.pem()).unwrap();
    fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let tls = json!({"certificate": certificate, "key": key});
    let Some(server) = Server::with_config(|config, _| config["http"]["tls"] = tls) else { return };
    let name = format!("{}/app", server.host());
    fails_with(fixture.anonymous().pull(&name), &["SSL_CERT_FILE"]);
    expect_pass(child(name).env("SSL_CERT_FILE", certificate).spawn().unwrap());
}

#[test]
fn a_manifest_must_have_the_digest_that_was_asked_for() {
    let host = serve(|_| reply("200 OK", "", sample("other").pack().document));
    fails_with(
        ImageFixture::new().anonymous().pull(&format!("{host}/app@{}", Digest::of(b""))),
        &["has digest"],
    );
}

#[test]
fn an_answer_that_is_no_manifest_is_named() {
    for (answer, cause) in [
        (reply("200 OK", "", "<html>"), "damaged"),
        (reply("200 OK", "", vec![b' '; 5 << 20]), "over the limit"),
        (reply("200 OK", "", r#"{"schemaVersion": 1}"#), "schema 1"),
        (reply("429 Too Many Requests", "", ""), "try again later"),
        (reply("307 Temporary Redirect", "location: /again\r\n", ""), "redirects without end"),
        (reply("401 Unauthorized", "www-authenticate: Bearer a=b\r\n", ""), "doesn't say whose"),
        (Vec::new(), "can't reach"),
    ] {
        let host = serve(move |_| answer.clone());
        fails_with(ImageFixture::new().anonymous().pull(&format!("{host}/app")), &[&host, cause]);
    }
}

#[test]
fn a_transfer_that_breaks_off_is_worth_another_try() {
    let (fixture, packed) = (ImageFixture::new(), sample("a").pack());
    let host = serve(move |request| match packed.blobs.iter().find(|(id, _)| request.contains(&id.hex())) {
        None => reply("200 OK", "", &packed.document),
        Some((digest, content)) if digest == packed.manifest.id() => reply("200 OK", "", content),
        Some((_, content)) => reply("200 OK", "", content).split_last_chunk::<9>().unwrap().0.into(),
    });
    let error = fails_with(fixture.pull(&fixture.anonymous(), &format!("{host}/app")), &["can't fetch"]);
    assert!(!error.is_bad_input());
    fixture.assert_nothing_half_made();
}

#[test]
fn a_silent_registry_is_given_up() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let fixture = ImageFixture::new();
    let client = fixture.anonymous().with_timeout(Duration::from_millis(50));
    let half_way = serve_and_stall(|_| b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{".into());
    for host in [listener.local_addr().unwrap().to_string(), half_way] {
        fails_with(client.pull(&format!("{host}/app")), &[&host, "doesn't answer in time"]);
    }
}
