//! Ids, and the ways in which Mesos's JSON differs from what serde expects.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;

/// JSON that is passed on unchanged.
pub type Raw = Box<RawValue>;

pub fn raw(value: &impl Serialize) -> Raw {
    serde_json::value::to_raw_value(value).expect("messages are plain data")
}

/// The id of a framework, an agent, an offer, a task or an executor.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MesosId {
    pub value: Arc<str>,
}

impl MesosId {
    pub fn new(value: impl Into<Arc<str>>) -> Self {
        Self { value: value.into() }
    }

    /// Checks that the id is safe as a directory name. `what` is the field that it came in.
    pub fn check(&self, what: &str) -> Result<(), String> {
        let is_bad = |it: char| it == '/' || it == '\\' || it.is_control();
        if !(1..=255).contains(&self.value.len())
            || [".", ".."].contains(&&*self.value)
            || self.value.contains(is_bad)
        {
            return Err(format!(
                "{what} must have 1 to 255 bytes and no slash or control character, and not be . or .."
            ));
        }
        Ok(())
    }
}

impl Borrow<str> for MesosId {
    fn borrow(&self) -> &str {
        &self.value
    }
}

impl fmt::Display for MesosId {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:.255}", self.value)
    }
}

/// A `null` counts as absent.
pub(crate) fn nullable<'de, T: Deserialize<'de> + Default, D: Deserializer<'de>>(
    value: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(value)?.unwrap_or_default())
}

/// A list of one string may come as that string, as Toil's `roles` does.
pub(crate) fn strings<'de, D: Deserializer<'de>>(value: D) -> Result<Vec<String>, D::Error> {
    use serde_json::Value;
    match Value::deserialize(value)? {
        Value::Null => Ok(Vec::new()),
        Value::String(one) => Ok(vec![one]),
        list => serde_json::from_value(list).map_err(serde::de::Error::custom),
    }
}

/// A 64-bit integer may come as a string.
pub(crate) fn integer<'de, D: Deserializer<'de>>(value: D) -> Result<u64, D::Error> {
    let value = serde_json::Value::deserialize(value)?;
    let whole = || value.as_f64().filter(|it| *it >= 0.0 && it.fract() == 0.0).map(|it| it as u64);
    let number = value.as_u64().or_else(whole).or_else(|| value.as_str()?.parse().ok());
    number.ok_or_else(|| serde::de::Error::custom("expected a whole number that is not negative"))
}

/// Like [`integer`], but it may be negative.
pub(crate) fn signed<'de, D: Deserializer<'de>>(value: D) -> Result<i64, D::Error> {
    let value = serde_json::Value::deserialize(value)?;
    let whole = || value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64);
    let number = value.as_i64().or_else(whole).or_else(|| value.as_str()?.parse().ok());
    number.ok_or_else(|| serde::de::Error::custom("expected a whole number"))
}

/// Whether a field that kaon doesn't support is set to anything but an empty value.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Given(pub bool);

impl<'de> Deserialize<'de> for Given {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        use serde_json::Value;
        Ok(Self(match Value::deserialize(value)? {
            Value::Null | Value::Bool(false) => false,
            Value::String(text) => !text.is_empty(),
            Value::Array(list) => !list.is_empty(),
            Value::Object(map) => !map.is_empty(),
            _ => true,
        }))
    }
}

impl Serialize for Given {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.0.then_some(true).serialize(out)
    }
}

/// Fails for the first of these fields that is set. Each comes with its name, and a hint on what to do instead.
pub(crate) fn refuse_any<const N: usize>(fields: [(Given, &str, &str); N]) -> Result<(), String> {
    let given = fields.into_iter().find(|field| field.0.0);
    given.map_or(Ok(()), |(_, name, hint)| Err(format!("kaon does not support {name}; {hint}")))
}
