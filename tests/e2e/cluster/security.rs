//! Who may connect, and that a refused peer can't harm anyone else.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use kaon_runtime::{Access, LinkError};
use kaon_schema::message::{ListAgents, Ready, Submit};
use kaon_schema::{Message, Preamble};
use kaon_testbed::Cluster;

use crate::harness::*;

/// Does something to a cluster while a task runs on it, which must come to no harm.
fn while_a_task_runs(mischief: impl FnOnce(&Cluster)) {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let run =
        on(&cluster, "--json --shell", &[&format!("touch {}; {}", scratch.file("in"), scratch.gate("go"))])
            .start();
    scratch.wait_for("in");
    mischief(&cluster);
    scratch.create("go");
    assert_eq!(run.finish().exits(0).column("attempts"), [1]);
    assert!(!cluster.master.log().contains(&cluster.load_access().token));
}

fn is_refused(cluster: &Cluster, access: &Access, told: &str, logged: &str) {
    let scratch = Scratch::new();
    let file = scratch.file("access.toml");
    access.save(file.as_ref(), "").unwrap();
    kaon(&["run", "--access", &file, "--", "true"])
        .finish()
        .exits(125)
        .says(told)
        .says(&file)
        .says("--local");
    kaon(&["agent", "--access", &file, "--state-dir", &scratch.file("")]).finish().exits(125).says(told);
    cluster.master.wait_for_log(logged);
}

#[test]
fn a_wrong_token_is_refused() {
    while_a_task_runs(|cluster| {
        for token in ["", "guess"] {
            let access = Access { token: token.into(), ..cluster.load_access() };
            is_refused(
                cluster,
                &access,
                "the token is not this cluster's",
                "the token is not this cluster's",
            );
        }
    });
}

#[test]
fn a_master_with_another_certificate_is_not_trusted() {
    while_a_task_runs(|cluster| {
        let certificate = kaon_runtime::tls::TlsIdentity::generate().certificate;
        let access = Access { certificate, ..cluster.load_access() };
        is_refused(cluster, &access, "its certificate is not the one", "another cluster's certificate");
    });
}

#[test]
fn the_agents_token_runs_nothing_and_secrets_are_private() {
    let cluster = cluster(&[1]);
    for args in [&["run", "--", "true"][..], &["agents"]] {
        cluster
            .kaon(args)
            .env("KAON_ACCESS", cluster.agent_access())
            .finish()
            .exits(125)
            .says("can only join agents");
    }
    for file in ["access.toml", "agent.toml", "master.toml", "agent-a.toml"] {
        assert_eq!(fs::metadata(cluster.state_dir().join(file)).unwrap().permissions().mode() & 0o777, 0o600);
    }
}

#[test]
fn garbage_and_silence_end_their_own_connections() {
    while_a_task_runs(|cluster| {
        let preamble = Preamble { shard: 0 }.to_bytes();
        let cases = [
            (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "does not speak kaon's protocol"),
            ([&preamble[..], &[0xA5; 64]].concat(), "TLS failed"),
            (Vec::new(), "it stayed silent peer"),
            (preamble.to_vec(), "showed no token"),
        ];
        let sockets = cases.each_ref().map(|(bytes, _)| {
            let mut socket = TcpStream::connect(&cluster.load_access().masters[0]).unwrap();
            socket.write_all(bytes).unwrap();
            socket
        });
        for (mut socket, (_, cause)) in sockets.into_iter().zip(cases) {
            cluster.master.wait_for_log(cause);
            // This returns only once the master has closed it.
            let _ = socket.read_to_end(&mut Vec::new());
        }
    });
}

#[test]
fn a_bad_frame_or_message_ends_its_own_connection_and_is_told_why() {
    while_a_task_runs(|cluster| {
        let access = Access::load(&cluster.state_dir().join(Access::ADMIN_FILE)).unwrap();
        let frame = |message: Message| {
            let mut bytes = Vec::new();
            kaon_schema::Encoder::default().encode(&message, &mut bytes);
            bytes
        };
        for (bytes, cause) in [
            (u32::MAX.to_le_bytes().to_vec(), "oversized frame"),
            ([&8u32.to_le_bytes()[..], &[0xFF; 8]].concat(), "malformed frame"),
            (frame(Ready::default().into()), "unexpected Ready"),
            (frame(Submit::default().into()), "the command is empty"),
        ] {
            // The Unix socket has no TLS, so bytes can be put straight on it.
            let mut link = access.dial(0).unwrap();
            rustix::io::write(&link, &bytes).unwrap();
            assert!(
                matches!(link.receive(Some(std::time::Instant::now() + kaon_testbed::WAIT_LIMIT)), Err(LinkError::Refused(why)) if why.message.contains(cause)),
                "{cause}"
            );
            cluster.master.wait_for_log(cause);
        }
    });
}

#[test]
fn a_client_that_asks_for_lists_and_reads_none_is_dropped() {
    while_a_task_runs(|cluster| {
        let access = cluster.load_access();
        let mut link = kaon_runtime::dial(&access.endpoint(), 0, &access.token).unwrap();
        (0..200_000).for_each(|_| link.send(ListAgents::default()));
        link.drain(None);
        cluster.master.wait_for_log("doesn't read the answers");
    });
}
