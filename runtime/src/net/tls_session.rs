//! One connection's TLS, without its socket. rustls has it, unless the connection has been made ready to be saved.

use std::io::{self, BufRead, Write};
use std::sync::{Arc, Mutex, PoisonError};

use kaon_schema::Inbox;
use rustls::{ClientConnection, Connection, Error, KeyLog, ServerConfig, ServerConnection};
use serde::{Deserialize, Serialize};

use super::tls;
use super::tls_records::{RecordLayer, fill_header};
use super::wire::LinkError;

/// A connection's first traffic secrets: the client's and the server's. They stay in this process.
#[derive(Default)]
struct FirstSecrets(Mutex<[Vec<u8>; 2]>);

impl std::fmt::Debug for FirstSecrets {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("FirstSecrets")
    }
}

impl KeyLog for FirstSecrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        if let Some(side) =
            ["CLIENT_TRAFFIC_SECRET_0", "SERVER_TRAFFIC_SECRET_0"].iter().position(|it| *it == label)
        {
            self.0.lock().unwrap_or_else(PoisonError::into_inner)[side] = secret.into();
        }
    }
}

struct RustlsSession {
    connection: Connection,
    first_secrets: Arc<FirstSecrets>,
    /// A copy of what rustls has of an incomplete record, since it doesn't give that back.
    record: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
enum Implementation {
    /// Saving this fails.
    #[serde(skip)]
    Rustls(Box<RustlsSession>),
    Records(Box<RecordLayer>),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct TlsSession(Implementation);

impl TlsSession {
    /// The client's side of a connection to whoever holds the key of `certificate`.
    pub fn client(certificate: &str) -> Result<Self, Error> {
        let (mut config, first_secrets) = (tls::client_config(certificate)?, Arc::<FirstSecrets>::default());
        config.key_log = first_secrets.clone();
        config.enable_secret_extraction = true;
        Ok(Self::new(ClientConnection::new(Arc::new(config), tls::server_name())?.into(), first_secrets))
    }

    #[cfg_attr(not(feature = "shards"), allow(dead_code))]
    pub fn server(config: &ServerConfig) -> Result<Self, Error> {
        let (mut config, first_secrets) = (config.clone(), Arc::<FirstSecrets>::default());
        config.key_log = first_secrets.clone();
        config.enable_secret_extraction = true;
        Ok(Self::new(ServerConnection::new(Arc::new(config))?.into(), first_secrets))
    }

    fn new(mut connection: Connection, first_secrets: Arc<FirstSecrets>) -> Self {
        // The caller bounds the backlog.
        connection.set_buffer_limit(None);
        Self(Implementation::Rustls(Box::new(RustlsSession {
            connection,
            first_secrets,
            record: Vec::new(),
        })))
    }

    /// Takes bytes that were read from the socket.
    pub fn receive(&mut self, mut bytes: &[u8], inbox: &mut Inbox) -> Result<(), LinkError> {
        let RustlsSession { connection, record, .. } = match &mut self.0 {
            Implementation::Rustls(session) => &mut **session,
            Implementation::Records(records) => return records.receive(bytes, inbox),
        };
        keep_incomplete_record(record, bytes);
        while !bytes.is_empty() && connection.read_tls(&mut bytes)? > 0 {
            let mut plain_bytes = connection.process_new_packets()?.plaintext_bytes_to_read();
            while plain_bytes > 0 {
                let mut reader = connection.reader();
                let plain = reader.fill_buf()?;
                let taken = plain.len();
                inbox.extend(plain);
                reader.consume(taken);
                plain_bytes -= taken;
            }
        }
        Ok(())
    }

    /// Appends what the socket is to get for these bytes, after whatever TLS itself has to send.
    pub fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        match &mut self.0 {
            Implementation::Records(records) => records.seal(plain, out),
            Implementation::Rustls(session) => {
                session.connection.writer().write_all(plain)?;
                while session.connection.wants_write() {
                    session.connection.write_tls(out)?;
                }
            }
        }
        Ok(())
    }

    /// Whether TLS itself has something to send, such as its handshake.
    #[cfg(feature = "shards")]
    pub fn wants_write(&self) -> bool {
        matches!(&self.0, Implementation::Rustls(session) if session.connection.wants_write())
    }

    pub fn is_handshaking(&self) -> bool {
        matches!(&self.0, Implementation::Rustls(session) if session.connection.is_handshaking())
    }

    /// Takes the connection from rustls, whose last bytes are appended to `out`. It fails during the handshake.
    pub fn into_savable(self, out: &mut Vec<u8>) -> Result<Self, LinkError> {
        let Implementation::Rustls(session) = self.0 else { return Ok(self) };
        let RustlsSession { mut connection, first_secrets, record } = *session;
        // rustls holds back its answer to a key update until the next write.
        let _ = connection.writer().write(&[])?;
        while connection.wants_write() {
            connection.write_tls(out)?;
        }
        let mut secrets =
            std::mem::take(&mut *first_secrets.0.lock().unwrap_or_else(PoisonError::into_inner));
        if matches!(connection, Connection::Server(_)) {
            secrets.reverse();
        }
        Ok(Self(Implementation::Records(Box::new(RecordLayer::take_over(connection, secrets, record)?))))
    }
}

/// Given the next bytes of the stream, leaves in `record` what has come of the last record, unless that is all of it.
fn keep_incomplete_record(record: &mut Vec<u8>, mut bytes: &[u8]) {
    while let Some(missing) = fill_header(record, &mut bytes) {
        let Some(rest) = bytes.get(missing..) else { return record.extend_from_slice(bytes) };
        bytes = rest;
        record.clear();
        // An idle connection keeps no large buffer.
        record.shrink_to(8);
    }
}

#[cfg(test)]
#[cfg(feature = "shards")]
mod tests {
    use proptest::prelude::*;
    use rustls::crypto::aws_lc_rs::{self, cipher_suite};

    use super::*;
    use crate::saved;
    use crate::tls::TlsIdentity;

    /// One side, with what it has sent and the other has yet to read.
    struct Side {
        session: TlsSession,
        in_flight: Vec<u8>,
        sent: Vec<u8>,
        inbox: Inbox,
    }

    impl Side {
        fn new(session: TlsSession) -> Self {
            Self { session, in_flight: Vec::new(), sent: Vec::new(), inbox: Inbox::default() }
        }

        fn send(&mut self, count: usize) {
            let plain = Vec::from_iter((self.sent.len()..).take(count).map(|at| (at % 251) as u8));
            self.session.seal(&plain, &mut self.in_flight).unwrap();
            self.sent.extend(plain);
        }

        fn read_from(&mut self, other: &mut Self, most: usize) -> Result<(), LinkError> {
            let bytes = Vec::from_iter(other.in_flight.drain(..most.min(other.in_flight.len())));
            self.session.receive(&bytes, &mut self.inbox)
        }

        fn reloaded(mut self) -> Self {
            let session = self.session.into_savable(&mut self.in_flight).unwrap();
            Self { session: saved::decode(&saved::encode(&session).unwrap()).unwrap(), ..self }
        }
    }

    fn connect(suite: usize) -> [Side; 2] {
        let suites = [
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ];
        let identity = TlsIdentity::generate();
        let provider = rustls::crypto::CryptoProvider {
            cipher_suites: vec![suites[suite]],
            ..aws_lc_rs::default_provider()
        };
        let builder =
            ServerConfig::builder_with_provider(Arc::new(provider)).with_safe_default_protocol_versions();
        let resolver = identity.server().unwrap().cert_resolver.clone();
        let config = builder.unwrap().with_no_client_auth().with_cert_resolver(resolver);
        let sessions = [TlsSession::client(&identity.certificate), TlsSession::server(&config)];
        let [mut client, mut server] = sessions.map(|it| Side::new(it.unwrap()));
        while server.session.is_handshaking() {
            client.send(0);
            server.read_from(&mut client, usize::MAX).unwrap();
            server.send(0);
            client.read_from(&mut server, usize::MAX).unwrap();
        }
        [client, server]
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(60))]

        #[test]
        fn a_peer_on_rustls_notices_no_reload_at_any_byte_or_key_update(
            suite in 0..3usize,
            is_server_reloaded: bool,
            steps in prop::collection::vec((0..7u8, 0..40_000usize), 0..40),
        ) {
            let mut sides = connect(suite);
            if is_server_reloaded {
                sides.reverse();
            }
            let [mut agent, mut peer] = sides;
            for (step, count) in steps {
                match (step, &mut peer.session.0) {
                    (0, _) => agent.send(count),
                    (1, _) => peer.send(count),
                    (2, _) => agent.read_from(&mut peer, count).unwrap(),
                    (3, _) => agent.read_from(&mut peer, count % 7).unwrap(),
                    (4, _) => peer.read_from(&mut agent, count).unwrap(),
                    (5, Implementation::Rustls(session)) => {
                        session.connection.refresh_traffic_keys().unwrap();
                        peer.send(0);
                    }
                    _ => agent = agent.reloaded(),
                }
            }
            peer.send(1);
            agent.read_from(&mut peer, usize::MAX).unwrap();
            agent.send(1);
            peer.read_from(&mut agent, usize::MAX).unwrap();
            prop_assert!(agent.inbox.waiting() == peer.sent && peer.inbox.waiting() == agent.sent);
        }
    }

    #[test]
    fn a_changed_or_repeated_record_is_refused_after_a_reload() {
        for at in 0..=23 {
            let [agent, mut peer] = connect(1);
            let mut agent = agent.reloaded();
            peer.send(1);
            match peer.in_flight.get_mut(at) {
                Some(byte) => *byte ^= 1,
                None => peer.in_flight.extend_from_within(..),
            }
            peer.send(1000);
            assert!(agent.read_from(&mut peer, usize::MAX).is_err(), "byte {at}");
        }
    }

    #[test]
    fn a_connection_in_its_handshake_cannot_be_saved() {
        let session = TlsSession::client(&TlsIdentity::generate().certificate).unwrap();
        assert!(saved::encode(&session).is_err());
        assert!(session.into_savable(&mut Vec::new()).is_err());
    }
}
