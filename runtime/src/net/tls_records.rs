//! Carries on a TLS 1.3 connection from its traffic secrets, after an agent has reloaded.
//!
//! rustls can't save a connection, but it gives up the keys of one whose handshake is over, as it does for the kernel's
//! TLS. All that is left then is the record protocol of RFC 8446, section 5, and the key updates of section 4.6.3. The
//! peer notices nothing. The ciphers are aws-lc's, as before.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf;
use kaon_schema::Inbox;
use rustls::{ConnectionTrafficSecrets, Error, InvalidMessage};
use serde::{Deserialize, Serialize};

use super::wire::LinkError;

const HEADER_BYTES: usize = 5;
const CONTENT_BYTES: usize = 1 << 14;
const SEALED_BYTES: usize = CONTENT_BYTES + 256;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const CLOSE_NOTIFY: u8 = 0;
const NEW_SESSION_TICKET: u8 = 4;
const KEY_UPDATE: u8 = 24;

/// One key seals fewer records than the 2^24.5 that are safe with AES-GCM.
const RECORDS_PER_KEY: u64 = 1 << 24;
/// How far back a connection's key updates are followed. That many take 2^36 records.
const MAX_KEY_UPDATES: usize = 4096;

/// The length of the record that these bytes begin, once its header is whole.
pub(super) fn record_bytes(start: &[u8]) -> Option<usize> {
    let [.., high, low] = *start.first_chunk::<HEADER_BYTES>()?;
    Some(HEADER_BYTES + usize::from(u16::from_be_bytes([high, low])))
}

/// Moves bytes to the start of a record until that has its header. Returns how many more the record then lacks.
pub(super) fn fill_header(record: &mut Vec<u8>, bytes: &mut &[u8]) -> Option<usize> {
    let (header, rest) = bytes.split_at(HEADER_BYTES.saturating_sub(record.len()).min(bytes.len()));
    record.extend_from_slice(header);
    *bytes = rest;
    Some(record_bytes(record)? - record.len())
}

#[derive(Clone, Copy, Serialize, Deserialize)]
enum Cipher {
    Aes128Gcm,
    Aes256Gcm,
    Chacha20Poly1305,
}

impl Cipher {
    fn algorithms(self) -> (&'static aead::Algorithm, hkdf::Algorithm) {
        match self {
            Self::Aes128Gcm => (&aead::AES_128_GCM, hkdf::HKDF_SHA256),
            Self::Aes256Gcm => (&aead::AES_256_GCM, hkdf::HKDF_SHA384),
            Self::Chacha20Poly1305 => (&aead::CHACHA20_POLY1305, hkdf::HKDF_SHA256),
        }
    }
}

/// Where one direction of a connection stands.
#[derive(Clone, Serialize, Deserialize)]
struct TrafficSecret {
    cipher: Cipher,
    secret: Vec<u8>,
    /// The number of the next record.
    sequence: u64,
}

impl TrafficSecret {
    /// `HKDF-Expand-Label`, with no context.
    fn expand(&self, label: &str, length: usize) -> Vec<u8> {
        struct Length(usize);
        impl hkdf::KeyType for Length {
            fn len(&self) -> usize {
                self.0
            }
        }
        let label = format!("tls13 {label}");
        let info: [&[u8]; 4] = [&(length as u16).to_be_bytes(), &[label.len() as u8], label.as_bytes(), &[0]];
        let (key, mut output) =
            (hkdf::Prk::new_less_safe(self.cipher.algorithms().1, &self.secret), vec![0; length]);
        key.expand(&info, Length(length))
            .and_then(|it| it.fill(&mut output))
            .expect("it is at most one hash long");
        output
    }

    fn updated(&self) -> Self {
        Self { cipher: self.cipher, secret: self.expand("traffic upd", self.secret.len()), sequence: 0 }
    }
}

/// A traffic secret, with what follows from it.
#[derive(Deserialize)]
#[serde(from = "TrafficSecret")]
struct TrafficKey {
    secret: TrafficSecret,
    key: LessSafeKey,
    iv: Vec<u8>,
}

impl Serialize for TrafficKey {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.secret.serialize(out)
    }
}

impl From<TrafficSecret> for TrafficKey {
    fn from(secret: TrafficSecret) -> Self {
        let algorithm = secret.cipher.algorithms().0;
        let key = UnboundKey::new(algorithm, &secret.expand("key", algorithm.key_len()));
        let key = LessSafeKey::new(key.expect("the key has its cipher's length"));
        Self { key, iv: secret.expand("iv", NONCE_LEN), secret }
    }
}

impl TrafficKey {
    /// rustls gives a direction's first secret and its present key. This follows the updates from one to the other.
    fn find(
        first_secret: Vec<u8>,
        (sequence, present): (u64, ConnectionTrafficSecrets),
    ) -> Result<Self, Error> {
        let (cipher, iv) = match &present {
            ConnectionTrafficSecrets::Aes128Gcm { iv, .. } => (Cipher::Aes128Gcm, iv),
            ConnectionTrafficSecrets::Aes256Gcm { iv, .. } => (Cipher::Aes256Gcm, iv),
            ConnectionTrafficSecrets::Chacha20Poly1305 { iv, .. } => (Cipher::Chacha20Poly1305, iv),
            _ => return Err(Error::General("its cipher can't be carried on".into())),
        };
        let first = TrafficSecret { cipher, secret: first_secret, sequence: 0 };
        let mut secrets = std::iter::successors(Some(first), |it| Some(it.updated())).take(MAX_KEY_UPDATES);
        let found = secrets.find(|it| it.expand("iv", NONCE_LEN) == iv.as_ref());
        let found = found.ok_or_else(|| Error::General("its keys have been updated too often".into()))?;
        Ok(TrafficSecret { sequence, ..found }.into())
    }

    fn next_nonce(&mut self) -> Nonce {
        let mut nonce = [0; NONCE_LEN];
        nonce[NONCE_LEN - 8..].copy_from_slice(&self.secret.sequence.to_be_bytes());
        self.secret.sequence += 1;
        Nonce::assume_unique_for_key(std::array::from_fn(|at| nonce[at] ^ self.iv[at]))
    }

    fn seal(&mut self, content_type: u8, content: &[u8], out: &mut Vec<u8>) {
        let [high, low] = ((content.len() + 1 + self.key.algorithm().tag_len()) as u16).to_be_bytes();
        let (header, start, nonce) = ([APPLICATION_DATA, 3, 3, high, low], out.len(), self.next_nonce());
        out.extend_from_slice(&header);
        out.extend_from_slice(content);
        out.push(content_type);
        let tag =
            self.key.seal_in_place_separate_tag(nonce, Aad::from(header), &mut out[start + HEADER_BYTES..]);
        out.extend_from_slice(tag.expect("a record is far below the cipher's limit").as_ref());
    }

    /// Returns the record's type and its content.
    fn open<'a>(&mut self, record: &'a mut [u8]) -> Result<(u8, &'a [u8]), Error> {
        let ((header, sealed), nonce) = (record.split_at_mut(HEADER_BYTES), self.next_nonce());
        let padded =
            self.key.open_in_place(nonce, Aad::from(header), sealed).map_err(|_| Error::DecryptError)?;
        let end = padded.iter().rposition(|&byte| byte != 0).ok_or(InvalidMessage::InvalidContentType)?;
        Ok((padded[end], &padded[..end]))
    }
}

/// Both directions of a connection.
#[derive(Serialize, Deserialize)]
pub(super) struct RecordLayer {
    sending: TrafficKey,
    receiving: TrafficKey,
    /// The start of a record whose end has yet to come.
    #[serde(with = "serde_bytes")]
    record: Vec<u8>,
    /// Whether the peer has asked for a new sending key.
    owes_key_update: bool,
}

impl RecordLayer {
    /// `first_secrets` are for sending and for receiving. `record` is what rustls has been given of the next record.
    pub fn take_over(
        connection: rustls::Connection,
        [sending, receiving]: [Vec<u8>; 2],
        record: Vec<u8>,
    ) -> Result<Self, Error> {
        let present = connection.dangerous_extract_secrets()?;
        Ok(Self {
            sending: TrafficKey::find(sending, present.tx)?,
            receiving: TrafficKey::find(receiving, present.rx)?,
            record,
            owes_key_update: false,
        })
    }

    pub fn seal(&mut self, plain: &[u8], out: &mut Vec<u8>) {
        for content in plain.chunks(CONTENT_BYTES) {
            if std::mem::take(&mut self.owes_key_update) || self.sending.secret.sequence >= RECORDS_PER_KEY {
                self.sending.seal(HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, 0], out);
                self.sending = self.sending.secret.updated().into();
            }
            self.sending.seal(APPLICATION_DATA, content, out);
        }
    }

    pub fn receive(&mut self, mut bytes: &[u8], inbox: &mut Inbox) -> Result<(), LinkError> {
        while let Some(missing) = fill_header(&mut self.record, &mut bytes) {
            if self.record.len() + missing > HEADER_BYTES + SEALED_BYTES {
                return Err(Error::PeerSentOversizedRecord.into());
            }
            let (part, rest) = bytes.split_at(missing.min(bytes.len()));
            self.record.extend_from_slice(part);
            bytes = rest;
            if part.len() < missing {
                break;
            }
            self.open_record(inbox)?;
            self.record.clear();
        }
        Ok(())
    }

    fn open_record(&mut self, inbox: &mut Inbox) -> Result<(), LinkError> {
        match self.receiving.open(&mut self.record)? {
            (APPLICATION_DATA, content) => inbox.extend(content),
            (HANDSHAKE, &[KEY_UPDATE, 0, 0, 1, is_requested @ (0 | 1)]) => {
                self.owes_key_update |= is_requested == 1;
                self.receiving = self.receiving.secret.updated().into();
            }
            (HANDSHAKE, [NEW_SESSION_TICKET, ..]) => {}
            (ALERT, [_, CLOSE_NOTIFY]) => return Err(LinkError::Closed),
            (ALERT, &[_, description]) => return Err(Error::AlertReceived(description.into()).into()),
            _ => return Err(Error::from(InvalidMessage::InvalidContentType).into()),
        }
        Ok(())
    }
}
