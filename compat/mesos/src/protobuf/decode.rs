//! From protobuf to JSON.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::wire::{WireFields, WireValue};
use super::{Definition, Field, FieldKind, Label};

/// JSON has no infinity.
const LARGEST_DOUBLE: f64 = 1e308;
/// The most fields of one call that are unknown or overridden. They cost time, and give no JSON to be bounded by.
const MOST_SKIPPED_FIELDS: usize = 1 << 20;

/// Fields that aren't defined are left out. The error names the field that is at fault.
pub fn to_json(definition: Definition, message: &[u8], max_bytes: usize) -> Result<Vec<u8>, String> {
    let mut writer =
        JsonWriter { out: Vec::with_capacity(message.len() / 2 * 3 + 256), max_bytes, skipped_fields: 0 };
    writer.message(definition, message)?;
    Ok(writer.out)
}

struct JsonWriter {
    out: Vec<u8>,
    max_bytes: usize,
    skipped_fields: usize,
}

impl JsonWriter {
    /// Fields may come in any order, so the message is read once for each that it has. That needs no memory.
    fn message(&mut self, definition: Definition, message: &[u8]) -> Result<(), String> {
        let mut present = 0u64;
        for field in WireFields(message) {
            let (number, _) = field?;
            let is_list = |index: usize| matches!(definition[index].label, Label::Repeated | Label::Map);
            match definition.iter().position(|it| u64::from(it.number) == number) {
                Some(index) if present >> index & 1 == 0 || is_list(index) => present |= 1 << index,
                _ => self.skipped_fields += 1,
            }
            if self.skipped_fields > MOST_SKIPPED_FIELDS {
                return Err(format!(
                    "the call has over {MOST_SKIPPED_FIELDS} fields that are unknown or given twice"
                ));
            }
        }
        self.out.push(b'{');
        for (_, field) in definition.iter().enumerate().filter(|(index, _)| present >> index & 1 == 1) {
            self.field(field, message).map_err(|why| format!("{}: {why}", field.name))?;
        }
        self.close(b'}');
        Ok(())
    }

    fn field(&mut self, field: &Field, message: &[u8]) -> Result<(), String> {
        self.key(field.name);
        let values = values_of(field.number, message);
        match field.label {
            Label::Optional | Label::Required => return self.single(field.kind, values),
            Label::Repeated => {
                self.out.push(b'[');
                for value in values {
                    self.elements(field.kind, value)?;
                }
                self.close(b']');
            }
            Label::Map => {
                self.out.push(b'{');
                for entry in values {
                    let entry = delimited(entry)?;
                    WireFields(entry).try_for_each(|field| field.map(drop))?;
                    self.key(text(values_of(1, entry).last().unwrap_or(WireValue::Delimited(&[])))?);
                    self.single(field.kind, values_of(2, entry))?;
                }
                self.close(b'}');
            }
        }
        self.out.push(b',');
        Ok(())
    }

    /// Of several values for one field the last counts, but messages are merged.
    fn single<'a>(
        &mut self,
        kind: FieldKind,
        values: impl Iterator<Item = WireValue<'a>>,
    ) -> Result<(), String> {
        let FieldKind::Message(definition) = kind else {
            return self.value(kind, values.last().unwrap_or(WireValue::Delimited(&[])));
        };
        let mut merged = Cow::Borrowed(&[][..]);
        for value in values {
            match delimited(value)? {
                first if merged.is_empty() => merged = first.into(),
                more => merged.to_mut().extend(more),
            }
        }
        self.value(FieldKind::Message(definition), WireValue::Delimited(&merged))
    }

    /// Numbers may be packed into one value.
    fn elements(&mut self, kind: FieldKind, value: WireValue<'_>) -> Result<(), String> {
        let (FieldKind::Uint32, WireValue::Delimited(packed)) = (kind, value) else {
            return self.value(kind, value);
        };
        let mut packed = WireFields(packed);
        while !packed.0.is_empty() {
            self.value(kind, WireValue::Varint(packed.varint()?))?;
        }
        Ok(())
    }

    /// A comma follows it.
    fn value(&mut self, kind: FieldKind, value: WireValue<'_>) -> Result<(), String> {
        match (kind, value) {
            (FieldKind::Bool, WireValue::Varint(number)) => self.json(number != 0),
            (FieldKind::Int32, WireValue::Varint(number)) => self.json(number as i32),
            (FieldKind::Int64, WireValue::Varint(number)) => self.json(number as i64),
            (FieldKind::Uint32, WireValue::Varint(number)) => self.json(number as u32),
            (FieldKind::Uint64, WireValue::Varint(number)) => self.json(number),
            // A number of a later release reads as the one named UNKNOWN, or else as absent.
            (FieldKind::Enum(names), WireValue::Varint(number)) => {
                let named =
                    names.iter().find(|it| it.0 == number).or(names.iter().find(|it| it.1 == "UNKNOWN"));
                self.json(named.map(|it| it.1));
            }
            (FieldKind::Double, WireValue::Fixed64(bytes)) => {
                self.json(f64::from_le_bytes(bytes).clamp(-LARGEST_DOUBLE, LARGEST_DOUBLE))
            }
            (FieldKind::Text, _) => self.json(text(value)?),
            (FieldKind::Bytes, WireValue::Delimited(bytes)) => {
                self.out.push(b'"');
                self.out.extend_from_slice(BASE64_STANDARD.encode(bytes).as_bytes());
                self.out.push(b'"');
            }
            (FieldKind::Message(definition), WireValue::Delimited(bytes)) => {
                self.message(definition, bytes)?
            }
            _ => return Err(WRONG_TYPE.into()),
        }
        if self.out.len() > self.max_bytes {
            return Err(format!("as JSON, the call would have over {} MiB", self.max_bytes >> 20));
        }
        self.out.push(b',');
        Ok(())
    }

    fn key(&mut self, name: &str) {
        self.json(name);
        self.out.push(b':');
    }

    fn json(&mut self, value: impl Serialize) {
        serde_json::to_writer(&mut self.out, &value).expect("it is plain data");
    }

    fn close(&mut self, bracket: u8) {
        self.out.pop_if(|last| *last == b',');
        self.out.push(bracket);
    }
}

const WRONG_TYPE: &str = "it has the wrong wire type";

/// The message must have been found well-formed.
fn values_of(number: u32, message: &[u8]) -> impl Iterator<Item = WireValue<'_>> {
    WireFields(message).map_while(Result::ok).filter(move |it| it.0 == u64::from(number)).map(|it| it.1)
}

fn delimited(value: WireValue<'_>) -> Result<&[u8], &'static str> {
    if let WireValue::Delimited(bytes) = value { Ok(bytes) } else { Err(WRONG_TYPE) }
}

fn text(value: WireValue<'_>) -> Result<&str, &'static str> {
    str::from_utf8(delimited(value)?).map_err(|_| "it is not UTF-8")
}
