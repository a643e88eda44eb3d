//! Transcodes between protobuf and Mesos's JSON, by tables that define the messages.
//!
//! Generated types would be a second copy of each message beside the JSON that kaon passes on. A table needs no
//! compiler, and one reader and one writer serve all messages.

mod common;
mod decode;
mod encode;
pub mod executor;
pub mod scheduler;
#[cfg(test)]
mod tests;
mod wire;

pub use self::decode::to_json;
pub use self::encode::from_json;

/// A message's fields. It has at most 64, and doesn't contain itself.
pub type Definition = &'static [Field];

pub struct Field {
    number: u32,
    name: &'static str,
    kind: FieldKind,
    label: Label,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Label {
    Optional,
    /// A reader refuses a message that lacks it.
    Required,
    Repeated,
    /// A JSON object. Each of its members is a message of a key and a value.
    Map,
}

#[derive(Clone, Copy)]
enum FieldKind {
    Bool,
    Int32,
    Int64,
    Uint32,
    Uint64,
    Double,
    Text,
    /// In base64. This is also for a message of which kaon needs to know only whether it is there, to refuse it.
    Bytes,
    Enum(&'static [(u64, &'static str)]),
    Message(Definition),
}

const fn optional(number: u32, name: &'static str, kind: FieldKind) -> Field {
    Field { number, name, kind, label: Label::Optional }
}

const fn required(number: u32, name: &'static str, kind: FieldKind) -> Field {
    Field { number, name, kind, label: Label::Required }
}

const fn repeated(number: u32, name: &'static str, kind: FieldKind) -> Field {
    Field { number, name, kind, label: Label::Repeated }
}

const fn map(number: u32, name: &'static str, value: FieldKind) -> Field {
    Field { number, name, kind: value, label: Label::Map }
}
