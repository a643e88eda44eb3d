//! Protobuf's encoding, below the level of any definition.

const VARINT: u64 = 0;
const FIXED64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED32: u64 = 5;

#[derive(Clone, Copy)]
pub(super) enum WireValue<'a> {
    Varint(u64),
    Fixed64([u8; 8]),
    Delimited(&'a [u8]),
    /// No field of Mesos's has this type.
    Fixed32,
}

/// A message's fields, each with its number. It must not be read on after an error.
#[derive(Clone)]
pub(super) struct WireFields<'a>(pub &'a [u8]);

impl<'a> Iterator for WireFields<'a> {
    type Item = Result<(u64, WireValue<'a>), &'static str>;

    fn next(&mut self) -> Option<Self::Item> {
        (!self.0.is_empty()).then(|| self.field())
    }
}

impl<'a> WireFields<'a> {
    fn field(&mut self) -> Result<(u64, WireValue<'a>), &'static str> {
        let tag = self.varint()?;
        let value = match tag & 7 {
            _ if tag >> 3 == 0 => return Err("a field has the number 0"),
            VARINT => WireValue::Varint(self.varint()?),
            FIXED64 => WireValue::Fixed64(self.take(8)?.try_into().expect("that many were taken")),
            DELIMITED => {
                let length = self.varint()?;
                WireValue::Delimited(self.take(length)?)
            }
            FIXED32 => self.take(4).map(|_| WireValue::Fixed32)?,
            _ => return Err("a field has an unknown wire type"),
        };
        Ok((tag >> 3, value))
    }

    pub fn varint(&mut self) -> Result<u64, &'static str> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err("a number has over ten bytes")
    }

    fn take(&mut self, count: u64) -> Result<&'a [u8], &'static str> {
        let taken = usize::try_from(count).ok().and_then(|count| self.0.split_off(..count));
        taken.ok_or("it ends within a field")
    }
}

pub(super) fn write_varint(number: u32, value: u64, out: &mut Vec<u8>) {
    push_varint(u64::from(number) << 3 | VARINT, out);
    push_varint(value, out);
}

pub(super) fn write_double(number: u32, value: f64, out: &mut Vec<u8>) {
    push_varint(u64::from(number) << 3 | FIXED64, out);
    out.extend(value.to_le_bytes());
}

/// Writes a field whose bytes `write` appends. If that fails, nothing is written.
pub(super) fn write_delimited(
    number: u32,
    out: &mut Vec<u8>,
    write: impl FnOnce(&mut Vec<u8>) -> Option<()>,
) -> Option<()> {
    let start = out.len();
    if write(out).is_none() {
        out.truncate(start);
        return None;
    }
    let end = out.len();
    push_varint(u64::from(number) << 3 | DELIMITED, out);
    push_varint((end - start) as u64, out);
    let head = out.len() - end;
    out[start..].rotate_right(head);
    Some(())
}

fn push_varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}
