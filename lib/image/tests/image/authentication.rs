//! Passwords and tokens.

use std::fs;
use std::sync::{Arc, mpsc};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use kaon_image::Registry;
use kaon_testbed::images::Server;
use serde_json::json;

use crate::harness::{ImageFixture, fails_with, sample, text};
use crate::web::{header, reply, serve};

/// `ann:secret`.
const ANN: &str = "Basic YW5uOnNlY3JldA==";

/// Signs the tokens that `docker-registry` checks.
struct Issuer(rcgen::CertifiedKey<rcgen::KeyPair>);

impl Issuer {
    fn token(&self, repository: &str, actions: &[&str]) -> String {
        let head = json!({"typ": "JWT", "alg": "ES256", "x5c": [BASE64_STANDARD.encode(self.0.cert.der())]});
        let access = json!([{"type": "repository", "name": repository, "actions": actions}]);
        let claims = json!({"iss": "issuer", "aud": "the registry", "exp": 1u64 << 36, "access": access});
        let signed = [head, claims].map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let (random, key) = (SystemRandom::new(), self.0.signing_key.serialize_der());
        let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &key).unwrap();
        format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(key.sign(&random, signed.as_bytes()).unwrap()))
    }

    /// Anyone may pull `public`, and only ann `private`.
    fn answer(&self, request: &str) -> Vec<u8> {
        let request = percent_encoding::percent_decode_str(request).decode_utf8().unwrap().replace('+', " ");
        let is_ann = match header(&request, "authorization") {
            Some(ANN) => true,
            Some(_) => return reply("401 Unauthorized", "", ""),
            None => request.starts_with("POST") && request.contains("refresh_token=anns"),
        };
        let wants_private = request.contains("scope=repository:private:pull");
        assert!(request.contains("service=the registry"));
        let token = self.token(if is_ann && wants_private { "private" } else { "public" }, &["pull"]);
        let key = if request.starts_with("POST") { "access_token" } else { "token" };
        reply("200 OK", "", json!({key: token}).to_string())
    }
}

fn registry_with_tokens() -> Option<Server> {
    let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
    let cert = rcgen::CertificateParams::default().self_signed(&signing_key).unwrap();
    let issuer = Arc::new(Issuer(rcgen::CertifiedKey { cert, signing_key }));
    let serving = issuer.clone();
    let realm = format!("http://{}/token", serve(move |request| serving.answer(request)));
    let mut server = Server::with_config(|config, dir| {
        let bundle = dir.join("issuer.pem");
        fs::write(&bundle, issuer.0.cert.pem()).unwrap();
        config["auth"]["token"] =
            json!({"realm": realm, "service": "the registry", "issuer": "issuer", "rootcertbundle": bundle});
    })?;
    for repository in ["public", "private"] {
        server.push_with(format!("Bearer {}", issuer.token(repository, &["pull", "push"])));
        server.push(repository, &sample(repository));
    }
    Some(server)
}

#[test]
fn basic_authentication_takes_only_the_right_password() {
    let Some(server) = Server::with_password("ann", "se:cret") else { return };
    let (fixture, name) = (ImageFixture::new(), server.push("app", &sample("a")));
    let registry = Registry::new(Some(server.auth_file()));
    assert_eq!(text(&fixture.pull(&registry, &name).unwrap(), "own"), "a");
    fails_with(fixture.anonymous().pull(&name), &["denies access", "put credentials", "auth.json"]);
    server.log_in("ann", "wrong");
    assert!(fails_with(registry.pull(&name), &["denies access", "the credentials in"]).is_bad_input());
}

#[test]
fn a_token_is_fetched_anonymously_by_password_or_by_identity_token() {
    let Some(server) = registry_with_tokens() else { return };
    let registry = Registry::new(Some(server.auth_file()));
    let pull = |repository| {
        let fixture = ImageFixture::new();
        fixture.pull(&registry, &format!("{}/{repository}", server.host())).map(|root| text(&root, "own"))
    };
    assert_eq!(pull("public").unwrap(), "public");
    fails_with(pull("private"), &["denies access to private", "put credentials"]);
    server.log_in("ann", "wrong");
    fails_with(pull("private"), &["denies access to private", "the credentials in"]);
    server.log_in("ann", "secret");
    assert_eq!(pull("private").unwrap(), "private");
    let auths = json!({"auths": {server.host(): {"identitytoken": "anns"}}});
    fs::write(server.auth_file(), auths.to_string()).unwrap();
    assert_eq!(pull("private").unwrap(), "private");
}

#[test]
fn a_redirect_to_another_server_carries_no_credentials() {
    let (fixture, (sender, requests)) = (ImageFixture::new(), mpsc::channel());
    let storage = serve(move |request| {
        sender.send(request.to_owned()).unwrap();
        reply("200 OK", "", sample("a").pack().document)
    });
    let host = serve(move |request| match header(request, "authorization") {
        Some(ANN) => reply("307 Temporary Redirect", &format!("location: http://{storage}/it\r\n"), ""),
        _ => reply("401 Unauthorized", "www-authenticate: Basic realm=\"r\"\r\n", ""),
    });
    let auths = json!({"auths": {&host: {"username": "ann", "password": "secret"}}});
    fs::write(fixture.path("auth.json"), auths.to_string()).unwrap();
    Registry::new(Some(fixture.path("auth.json"))).pull(&format!("{host}/app")).unwrap();
    assert_eq!(header(&requests.recv().unwrap(), "authorization"), None);
}

#[test]
fn a_bad_auth_file_is_named_and_never_quoted() {
    let host = serve(|_| reply("401 Unauthorized", "www-authenticate: Basic realm=\"r\"\r\n", ""));
    let fixture = ImageFixture::new();
    let pull = || Registry::new(Some(fixture.path("auth.json"))).pull(&format!("{host}/app"));
    fails_with(pull(), &["auth.json", "No such file"]);
    fs::write(fixture.path("auth.json"), "{\"auths\": {},}").unwrap();
    fails_with(pull(), &["auth.json", "trailing comma at line 1"]);
    fs::write(fixture.path("auth.json"), "\u{feff}{}\r\n").unwrap();
    fails_with(pull(), &["denies access"]);
    for (content, cause) in [
        (json!({"auths": "secret"}), "line 1"),
        (json!({"auths": {&host: {"auth": "ann:secret"}}}), "base64"),
        (json!({"auths": {&host: {}}, "credsStore": "secret"}), "no credential helper"),
    ] {
        fs::write(fixture.path("auth.json"), content.to_string()).unwrap();
        assert!(!fails_with(pull(), &["auth.json", cause]).to_string().contains("secret"));
    }
}

#[test]
fn a_token_is_asked_for_with_the_scope_of_the_challenge() {
    let host = serve(|request| {
        let request = percent_encoding::percent_decode_str(request).decode_utf8().unwrap();
        if request.contains(" /token") {
            let is_enough = request.contains("scope=repository:mirror/app:pull");
            reply("200 OK", "", json!({"token": if is_enough { "enough" } else { "empty" }}).to_string())
        } else if header(&request, "authorization") == Some("Bearer enough") {
            reply("200 OK", "", sample("a").pack().document)
        } else {
            let challenge = r#"Bearer realm="/token",scope="repository:mirror/app:pull""#;
            reply("401 Unauthorized", &format!("www-authenticate: {challenge}\r\n"), "")
        }
    });
    let fixture = ImageFixture::new();
    for login in [json!({}), json!({"identitytoken": "anns"})] {
        fs::write(fixture.path("logins"), json!({"auths": {&host: login}}).to_string()).unwrap();
        let pull = Registry::new(Some(fixture.path("logins"))).pull(&format!("{host}/app")).unwrap();
        assert_eq!(pull.manifest(), &sample("a").pack().manifest);
    }
}
