//! A call's input or value, as it travels in a task or a report. The last byte says where its bytes are, so that
//! opening it moves none of them.

const HERE: u8 = 0;
const APART: u8 = 1;

/// An input or a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Envelope {
    /// These are its bytes.
    Here(Vec<u8>),
    /// An input is in the blob of this number. A value was sent in pieces, and has this size.
    Apart(u64),
}

impl Envelope {
    /// The bytes on the wire of [`Envelope::Here`].
    pub fn seal_here(bytes: &[u8]) -> Vec<u8> {
        if bytes.is_empty() { Vec::new() } else { [bytes, &[HERE]].concat() }
    }

    /// The bytes on the wire of [`Envelope::Apart`].
    pub fn seal_apart(number: u64) -> Vec<u8> {
        [&number.to_le_bytes()[..], &[APART]].concat()
    }

    /// Reads those bytes, if they are an envelope.
    pub fn open(mut bytes: Vec<u8>) -> Option<Self> {
        match bytes.pop() {
            None | Some(HERE) => Some(Self::Here(bytes)),
            Some(APART) => Some(Self::Apart(u64::from_le_bytes(bytes.try_into().ok()?))),
            Some(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn an_envelope_opens_as_it_was_sealed(bytes in prop::collection::vec(0..3u8, 0..12), number: u64) {
            prop_assert_eq!(Envelope::open(Envelope::seal_here(&bytes)), Some(Envelope::Here(bytes)));
            prop_assert_eq!(Envelope::open(Envelope::seal_apart(number)), Some(Envelope::Apart(number)));
        }
    }
}
