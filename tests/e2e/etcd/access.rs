//! Connecting to etcd, and authenticating.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use super::*;

/// Writes `ca.pem`, and `NAME.pem` and `NAME.key` for a server at that address and for a client.
fn make_certificates(scratch: &Scratch, host: &str) {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    fs::write(scratch.path("ca.pem"), authority.pem()).unwrap();
    for name in ["server", "client"] {
        let (mut params, key) =
            (CertificateParams::new([host.into()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        fs::write(scratch.path(&format!("{name}.pem")), params.signed_by(&key, &authority).unwrap().pem())
            .unwrap();
        fs::write(scratch.path(&format!("{name}.key")), key.serialize_pem()).unwrap();
    }
}

#[test]
fn certificates_are_shown_and_checked() {
    if lacks_program("etcd") {
        return;
    }
    let (scratch, host) = (Scratch::new(), Etcd::new_host());
    make_certificates(&scratch, &host);
    let [ca, server, server_key, client, client_key] =
        ["ca.pem", "server.pem", "server.key", "client.pem", "client.key"].map(|name| scratch.file(name));
    let flags =
        ["--cert-file", &server, "--key-file", &server_key, "--client-cert-auth", "--trusted-ca-file", &ca];
    let etcd = Etcd::start_on(vec![(host, Vec::new())], &flags);
    let (trust, identity) =
        (format!("--etcd-cacert {ca}"), format!("--etcd-cert {client} --etcd-key {client_key}"));
    let cluster = elected(&etcd, 0, &format!("{trust} {identity}"));
    about(&cluster, &format!("wait {}", submitted(&cluster, "", &["true"]))).exits(0);
    for half in [trust, identity] {
        let mut backup = kaon(&["etcd", "backup", &scratch.file("backup"), "--etcd", &etcd.urls()]);
        backup.args(half.split(' ')).finish().exits(125).says("--etcd-cacert, --etcd-cert and --etcd-key");
    }
}

#[test]
fn a_user_needs_only_the_prefix_and_outlasts_their_token() {
    let Some(mut etcd) = etcd(1, &[]) else { return };
    let scratch = Scratch::new();
    add_prefix_user(&etcd, &scratch);
    fs::write(scratch.path("wrong"), "guess").unwrap();
    let login = |file: &str| format!("--etcd-user kaon --etcd-password-file {}", scratch.file(file));
    for flags in [String::new(), login("wrong"), login("right") + " --etcd-prefix /other"] {
        master(&scratch, &format!("--etcd {} {flags}", etcd.urls())).exits(125).says("--etcd-user");
    }
    let cluster = elected(&etcd, 0, &login("right"));
    etcd.restart(0);
    kaon_testbed::wait_until("a job", || submit(&cluster, "", &["true"]).finish().code == Some(0));
    about(&cluster, "wait last").exits(0);
    assert!(!cluster.master.log().contains("secret"));
}

#[test]
fn flags_that_lead_to_no_etcd_are_refused() {
    let scratch = Scratch::new();
    for (flags, hint) in [
        ("--etcd localhost:2379", "http://HOST:PORT"),
        ("--etcd http://ada:pw@localhost:2379", "may not hold a user"),
        ("--etcd http://localhost:2379 --etcd-compact yes", "auto, always or never"),
        ("--etcd-lease 3s", "name its members"),
        ("--etcd http://localhost:2379 --etcd-lease 1s", "from 2s"),
        ("--etcd http://localhost:2379 --etcd-user ada", "go together"),
        ("--etcd https://localhost:2379 --etcd-cacert /dev/null", "not in PEM"),
    ] {
        master(&scratch, flags).exits(2).says(hint);
    }
}
