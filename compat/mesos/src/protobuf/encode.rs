//! From JSON to protobuf.
//!
//! Some of the JSON is a framework's or an executor's own, and kaon has read only part of it. Whatever is in it, the
//! result must be a message that its reader accepts. So a value that doesn't fit its field is left out, and a required
//! field that is missing gets its default.

use std::borrow::Cow;
use std::collections::BTreeMap;

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::wire::{write_delimited, write_double, write_varint};
use super::{Definition, Field, FieldKind, Label};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

/// A string that is copied only if it has escapes.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct JsonText<'a>(#[serde(borrow)] Cow<'a, str>);

type Members<'a> = BTreeMap<JsonText<'a>, &'a RawValue>;

/// Appends the message. JSON that is not an object gives one without fields.
pub fn from_json(definition: Definition, json: &[u8], out: &mut Vec<u8>) {
    write_fields(definition, &serde_json::from_slice(json).unwrap_or_default(), out);
}

fn write_fields(definition: Definition, members: &Members<'_>, out: &mut Vec<u8>) {
    for field in definition {
        let json = members.get(&JsonText(field.name.into()));
        if json.and_then(|json| write_field(field, json.get(), out)).is_none()
            && field.label == Label::Required
        {
            write_default(field, out);
        }
    }
}

fn write_field(&Field { number, kind, label, .. }: &Field, json: &str, out: &mut Vec<u8>) -> Option<()> {
    match label {
        Label::Repeated if json.starts_with('[') => {
            for element in parse::<Vec<&RawValue>>(json)? {
                write_value(number, kind, element.get(), out);
            }
        }
        Label::Map => {
            for (key, value) in parse::<Members<'_>>(json)? {
                write_delimited(number, out, |out| {
                    write_text(1, &key.0, out).and_then(|()| write_value(2, kind, value.get(), out))
                });
            }
        }
        // A list of one may come as its element.
        _ => write_value(number, kind, json, out)?,
    }
    Some(())
}

fn write_value(number: u32, kind: FieldKind, json: &str, out: &mut Vec<u8>) -> Option<()> {
    let text = || parse::<JsonText<'_>>(json).map(|it| it.0);
    // A number may come as a string, and a whole one with a fraction of zero.
    let digits = || json.trim_matches('"');
    let whole = || digits().parse::<i128>().ok().or_else(|| Some(digits().parse::<f64>().ok()? as i128));
    match kind {
        FieldKind::Bool => write_varint(number, parse::<bool>(json)?.into(), out),
        FieldKind::Int32 | FieldKind::Int64 => {
            write_varint(number, i64::try_from(whole()?).ok()? as u64, out)
        }
        FieldKind::Uint32 | FieldKind::Uint64 => write_varint(number, whole()?.try_into().ok()?, out),
        FieldKind::Double => write_double(number, digits().parse().ok()?, out),
        FieldKind::Enum(names) => {
            let name = text()?;
            write_varint(number, names.iter().find(|it| it.1 == name)?.0, out);
        }
        FieldKind::Text => write_text(number, &text()?, out)?,
        FieldKind::Bytes => {
            let text = text()?;
            // Some encoders break their lines.
            let text = if text.contains('\n') { text.replace(['\r', '\n'], "").into() } else { text };
            write_delimited(number, out, |out| BASE64.decode_vec(&*text, out).ok())?;
        }
        FieldKind::Message(definition) => write_message(number, definition, &parse(json)?, out)?,
    }
    Some(())
}

fn write_default(&Field { number, kind, .. }: &Field, out: &mut Vec<u8>) {
    match kind {
        FieldKind::Double => write_double(number, 0.0, out),
        FieldKind::Text | FieldKind::Bytes => _ = write_text(number, "", out),
        FieldKind::Enum(names) => write_varint(number, names[0].0, out),
        FieldKind::Message(definition) => _ = write_message(number, definition, &Members::new(), out),
        _ => write_varint(number, 0, out),
    }
}

fn write_message(
    number: u32,
    definition: Definition,
    members: &Members<'_>,
    out: &mut Vec<u8>,
) -> Option<()> {
    write_delimited(number, out, |out| {
        write_fields(definition, members, out);
        Some(())
    })
}

fn write_text(number: u32, text: &str, out: &mut Vec<u8>) -> Option<()> {
    write_delimited(number, out, |out| {
        out.extend_from_slice(text.as_bytes());
        Some(())
    })
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Option<T> {
    serde_json::from_str(json).ok()
}
