//! A call's input or value, as it travels in a task or a report. The last byte says where its bytes are, so that
//! opening it moves none of them.

const HERE: u8 = 0;
const APART: u8 = 1;
const ITEMS: u8 = 2;
const MAY_STAY: u8 = 3;
const VALUES: u8 = 4;
const VALUES_APART: u8 = 5;

/// An input or a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Envelope {
    /// These are its bytes.
    Here(Vec<u8>),
    /// An input is in the blob of this number. A value was sent in pieces, and has this size.
    Apart(u64),
    /// An input that has several [items](Item), each of which is run as a call is. Its value has an item for each.
    Items(Vec<u8>),
    /// An input with these bytes, whose value stays in the agent's store if it is large.
    MayStay(Vec<u8>),
    /// An input or an answer that names values, in the form of the crate `kaon-values`.
    Values(Vec<u8>),
    /// The same, apart from its envelope as in [`Envelope::Apart`].
    ValuesApart(u64),
}

impl Envelope {
    /// The bytes on the wire of [`Envelope::Here`].
    #[inline]
    pub fn seal_here(bytes: &[u8]) -> Vec<u8> {
        if bytes.is_empty() { Vec::new() } else { [bytes, &[HERE]].concat() }
    }

    /// The bytes on the wire of [`Envelope::Apart`].
    pub fn seal_apart(number: u64) -> Vec<u8> {
        [&number.to_le_bytes()[..], &[APART]].concat()
    }

    /// As [`Self::seal_here`], in a buffer that is used again.
    #[inline]
    pub fn seal_here_into(bytes: &[u8], out: &mut Vec<u8>) {
        out.clear();
        if !bytes.is_empty() {
            out.extend_from_slice(bytes);
            out.push(HERE);
        }
    }

    /// The bytes on the wire of [`Envelope::Items`].
    pub fn seal_items(items: &[u8]) -> Vec<u8> {
        [items, &[ITEMS]].concat()
    }

    /// The bytes on the wire of [`Envelope::MayStay`].
    #[inline]
    pub fn seal_may_stay(mut bytes: Vec<u8>) -> Vec<u8> {
        bytes.push(MAY_STAY);
        bytes
    }

    /// The bytes on the wire of [`Envelope::Values`].
    pub fn seal_values(mut bytes: Vec<u8>) -> Vec<u8> {
        bytes.push(VALUES);
        bytes
    }

    /// The bytes on the wire of [`Envelope::ValuesApart`].
    pub fn seal_values_apart(number: u64) -> Vec<u8> {
        [&number.to_le_bytes()[..], &[VALUES_APART]].concat()
    }

    /// Reads those bytes, if they are an envelope.
    #[inline]
    pub fn open(mut bytes: Vec<u8>) -> Option<Self> {
        match bytes.pop() {
            None | Some(HERE) => Some(Self::Here(bytes)),
            Some(APART) => Some(Self::Apart(u64::from_le_bytes(bytes.try_into().ok()?))),
            Some(ITEMS) => Some(Self::Items(bytes)),
            Some(MAY_STAY) => Some(Self::MayStay(bytes)),
            Some(VALUES) => Some(Self::Values(bytes)),
            Some(VALUES_APART) => Some(Self::ValuesApart(u64::from_le_bytes(bytes.try_into().ok()?))),
            Some(_) => None,
        }
    }
}

/// One of the inputs or answers that travel together as one call: a `u32` length, 1 for an error or else 0, and its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Item<'a> {
    pub bytes: &'a [u8],
    pub is_error: bool,
}

impl<'a> Item<'a> {
    /// What each takes beside its bytes.
    pub const HEAD_BYTES: usize = 5;

    /// Appends it to `items`.
    #[inline]
    pub fn write(self, items: &mut Vec<u8>) {
        let [a, b, c, d] = (self.bytes.len() as u32).to_le_bytes();
        items.extend_from_slice(&[a, b, c, d, self.is_error.into()]);
        items.extend_from_slice(self.bytes);
    }

    /// Takes the first of `items`, if there is a whole one.
    #[inline]
    pub fn read(items: &mut &'a [u8]) -> Option<Self> {
        let (&[a, b, c, d, is_error], rest) = items.split_first_chunk()?;
        let (bytes, rest) = rest.split_at_checked(u32::from_le_bytes([a, b, c, d]) as usize)?;
        *items = rest;
        Some(Self { bytes, is_error: is_error != 0 })
    }

    /// Skips up to `count` of `items`, and returns how many it did.
    pub fn skip(items: &mut &'a [u8], count: usize) -> usize {
        std::iter::from_fn(|| Self::read(items)).take(count).count()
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

        #[test]
        fn items_are_read_as_they_were_written_up_to_a_cut(inputs: Vec<(Vec<u8>, bool)>, cut in 0..9usize) {
            let wanted = Vec::from_iter(inputs.iter().map(|(bytes, is_error)| Item { bytes, is_error: *is_error }));
            let mut written = Vec::new();
            for item in &wanted {
                item.write(&mut written);
            }
            let mut rest = &written[..written.len().saturating_sub(cut)];
            let found = Vec::from_iter(std::iter::from_fn(|| Item::read(&mut rest)));
            prop_assert!(wanted.starts_with(&found));
            prop_assert_eq!(found.len() == wanted.len(), cut == 0 || wanted.is_empty());
        }
    }
}
