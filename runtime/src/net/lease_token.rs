//! The two variables with which a task reaches the master: a signed [`Credential`], and the master's endpoint.
//!
//! The master derives a key for each user, and sends it with each of their leases. The launcher signs with that key, so
//! the master checks a token without having stored anything, even after a restart.

use aws_lc_rs::hmac::{self, HMAC_SHA256, Key};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use kaon_schema::Message;
use kaon_schema::message::{Credential, Endpoint};

/// The variable that holds the token.
pub const TOKEN_VARIABLE: &str = "KAON_LEASE";
/// The variable that holds the master's endpoint.
pub const MASTER_VARIABLE: &str = "KAON_LEASE_MASTER";

const PREFIX: &str = "lease.";
/// A `Hello` takes at most 4 KiB.
const MAX_TOKEN_BYTES: usize = 3900;
const PEM_BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const PEM_END: &str = "-----END CERTIFICATE-----";

/// The key for the user who is described by `identity`. It reveals neither that nor the master's `secret`.
pub fn derive_key(secret: &str, identity: &str) -> String {
    URL_SAFE_NO_PAD.encode(hmac::sign(&hmac_key(secret), identity.as_bytes()))
}

/// Makes a token. Volumes that make it too long are left out, which only confines the task's work more. There is none
/// if it is still too long.
pub fn sign(mut credential: Credential, key: &str) -> Option<String> {
    loop {
        let content = kaon_schema::encode(&credential.clone().into());
        let tag = hmac::sign(&hmac_key(key), &content);
        let token = format!("{PREFIX}{}.{}", URL_SAFE_NO_PAD.encode(content), URL_SAFE_NO_PAD.encode(tag));
        if token.len() <= MAX_TOKEN_BYTES {
            return Some(token);
        }
        credential.container.as_mut()?.volumes.pop()?;
    }
}

/// A token whose signature has not been checked.
pub struct LeaseToken {
    /// What it claims.
    pub credential: Credential,
    content: Vec<u8>,
    tag: Vec<u8>,
}

impl LeaseToken {
    /// `None` for any other token, such as a user's.
    pub fn parse(token: &str) -> Option<Self> {
        let (content, tag) = token.strip_prefix(PREFIX)?.split_once('.')?;
        let (content, tag) = (URL_SAFE_NO_PAD.decode(content).ok()?, URL_SAFE_NO_PAD.decode(tag).ok()?);
        match kaon_schema::decode(&content) {
            Ok(Message::Credential(credential)) => Some(Self { credential, content, tag }),
            _ => None,
        }
    }

    /// It takes the same time wherever a signature is wrong.
    pub fn is_signed_with(&self, key: &str) -> bool {
        hmac::verify(&hmac_key(key), &self.content, &self.tag).is_ok()
    }
}

/// An endpoint on one line: its uid, socket, addresses and certificate, with a semicolon between them.
pub fn format_endpoint(Endpoint { addresses, certificate, socket, uid }: &Endpoint) -> String {
    let lines = certificate.lines().map(str::trim).skip_while(|&line| line != PEM_BEGIN).skip(1);
    let certificate = String::from_iter(lines.take_while(|&line| line != PEM_END));
    format!("{uid};{socket};{};{certificate}", addresses.join(","))
}

/// The reverse of [`format_endpoint`].
pub fn parse_endpoint(text: &str) -> Option<Endpoint> {
    let [uid, socket, addresses, certificate] = *Vec::from_iter(text.split(';')) else { return None };
    Some(Endpoint {
        addresses: addresses.split(',').filter(|it| !it.is_empty()).map(String::from).collect(),
        certificate: format!("{PEM_BEGIN}\n{certificate}\n{PEM_END}\n"),
        socket: socket.into(),
        uid: uid.parse().ok()?,
    })
}

fn hmac_key(key: &str) -> Key {
    Key::new(HMAC_SHA256, key.as_bytes())
}

#[cfg(test)]
mod tests {
    use kaon_schema::{Container, Volume};

    use super::*;
    use crate::tls::{TlsIdentity, parse_certificate};

    #[test]
    fn a_signature_holds_only_for_its_key_and_its_content() {
        let token = |mem_bytes| sign(Credential { mem_bytes, ..Credential::default() }, "key").unwrap();
        let parsed = LeaseToken::parse(&token(1)).unwrap();
        assert_eq!(parsed.credential.mem_bytes, 1);
        assert!(parsed.is_signed_with("key") && !parsed.is_signed_with("other"));
        let changed = LeaseToken { tag: parsed.tag, ..LeaseToken::parse(&token(2)).unwrap() };
        assert!(!changed.is_signed_with("key"));
        assert!(
            ["", "lease.", "lease..", "lease.AAAA.AAAA"].iter().all(|it| LeaseToken::parse(it).is_none())
        );
    }

    #[test]
    fn a_token_loses_the_volumes_that_would_not_fit_in_a_hello() {
        let volumes = vec![Volume { source: vec![b'a'; 1000], ..Volume::default() }; 8];
        let container = Some(Container { volumes, ..Container::default() });
        let token = sign(Credential { container, ..Credential::default() }, "key").unwrap();
        assert_eq!(LeaseToken::parse(&token).unwrap().credential.container.unwrap().volumes.len(), 2);
    }

    #[test]
    fn an_endpoint_reads_back_from_one_line() {
        let certificate = TlsIdentity::generate().certificate;
        let endpoint =
            Endpoint { addresses: vec!["a:1".into(), "[::1]:2".into()], certificate, ..Endpoint::default() };
        let read = parse_endpoint(&format_endpoint(&endpoint)).unwrap();
        assert_eq!(parse_certificate(&read.certificate), parse_certificate(&endpoint.certificate));
        assert_eq!((read.addresses, read.socket), (endpoint.addresses, endpoint.socket));
    }
}
