//! PAX records. The tar crate splits them at line feeds, which a file capability or a name may hold.

use std::io::Read;

use crate::ImageFault;

#[derive(Default)]
pub(super) struct PaxRecords(Vec<(Vec<u8>, Vec<u8>)>);

impl PaxRecords {
    /// Finds the records among the blocks that lead up to an entry's own header.
    pub fn among(blocks: &[u8]) -> Result<PaxRecords, ImageFault> {
        let mut archive = tar::Archive::new(blocks);
        for entry in archive.entries().map_err(ImageFault::malformed)?.raw(true) {
            let mut entry = entry.map_err(ImageFault::malformed)?;
            if entry.header().entry_type().is_pax_local_extensions() {
                let mut text = Vec::new();
                entry.read_to_end(&mut text).map_err(ImageFault::malformed)?;
                return PaxRecords::parse(&text)
                    .ok_or_else(|| ImageFault::malformed("a PAX record is not valid"));
            }
        }
        Ok(PaxRecords::default())
    }

    /// Each is `LENGTH KEY=VALUE\n`, and the length counts all of that.
    fn parse(mut text: &[u8]) -> Option<PaxRecords> {
        let mut records = Vec::new();
        while !text.is_empty() {
            let space = text.iter().position(|byte| *byte == b' ')?;
            let (record, rest) = text.split_at_checked(number(&text[..space])?.try_into().ok()?)?;
            let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
            let equals = pair.iter().position(|byte| *byte == b'=')?;
            records.push((pair[..equals].to_vec(), pair[equals + 1..].to_vec()));
            text = rest;
        }
        Some(PaxRecords(records))
    }

    /// An empty value means that the header's own field applies.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        let (_, value) = self.0.iter().rfind(|(other, _)| other == key.as_bytes())?;
        (!value.is_empty()).then_some(value)
    }

    /// The rest of each key that starts with `prefix`, and its value.
    pub fn with_prefix(&self, prefix: &str) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.0.iter().filter_map(move |(key, value)| Some((key.strip_prefix(prefix.as_bytes())?, &value[..])))
    }
}

pub(super) fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.parse().ok()
}

/// Decimal seconds as whole seconds and the nanoseconds after them.
pub(super) fn time(text: &[u8]) -> Option<(i64, u32)> {
    let text = str::from_utf8(text).ok()?;
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut digits = fraction.chars().chain(std::iter::repeat('0')).take(9);
    let nanos = digits.try_fold(0, |nanos, digit| Some(nanos * 10 + digit.to_digit(10)?))?;
    let seconds: i64 = whole.parse().ok()?;
    if whole.starts_with('-') && nanos > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanos));
    }
    Some((seconds, nanos))
}
