//! A named input: one JSON object, whose keys are a table's columns or a job's parameters.

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// The fields of a named input, in its order.
pub struct Row<'a> {
    fields: Vec<(Text<'a>, &'a RawValue)>,
    /// Their places, in the order of their keys. A command may name each of a thousand.
    by_key: Vec<usize>,
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Row<'a> {
    /// Reads an object, and nothing else.
    pub fn parse(input: &'a [u8]) -> Result<Self, serde_json::Error> {
        serde_json::from_slice(input)
    }

    /// Its keys.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.fields.iter().map(|(key, _)| &*key.0)
    }

    /// Its keys, each with its [value](Self::get).
    pub fn fields(&self) -> impl Iterator<Item = (&str, Cow<'a, str>)> {
        self.fields.iter().map(|(key, value)| (&*key.0, text(value)))
    }

    /// A value as a task gets it: a string's own text, nothing for null, and all else as it is written, so that no
    /// number is rounded.
    pub fn get(&self, key: &str) -> Option<Cow<'a, str>> {
        self.all(key).next()
    }

    /// Each value that a key has. JSON allows several.
    pub fn all(&self, key: &str) -> impl Iterator<Item = Cow<'a, str>> {
        let first = self.by_key.partition_point(|&at| *self.fields[at].0.0 < *key);
        let fields = self.by_key[first..].iter().map(|&at| &self.fields[at]);
        fields.take_while(move |(other, _)| other.0 == key).map(|(_, value)| text(value))
    }
}

fn text(value: &RawValue) -> Cow<'_, str> {
    match value.get() {
        "null" => "".into(),
        json if json.starts_with('"') => {
            serde_json::from_str::<Text<'_>>(json).map_or(json.into(), |it| it.0)
        }
        json => json.into(),
    }
}

impl<'a> Deserialize<'a> for Row<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Row { fields: Vec::new(), by_key: Vec::new() })
    }
}

impl<'a> Visitor<'a> for Row<'a> {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Self, M::Error> {
        while let Some(field) = map.next_entry()? {
            self.fields.push(field);
        }
        self.by_key.extend(0..self.fields.len());
        self.by_key.sort_by_key(|&at| &self.fields[at].0.0);
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_as_they_were_written() {
        let row = Row::parse(
            br#"{"s": "a\n\u00e9", "n": 1.10, "\u0062": 12345678901234567890123, "z": null, "l": [1, "x"]}"#,
        );
        let row = row.unwrap();
        let wanted =
            [("s", "a\né"), ("n", "1.10"), ("b", "12345678901234567890123"), ("z", ""), ("l", r#"[1, "x"]"#)];
        assert_eq!(Vec::from_iter(row.fields()), wanted.map(|(key, value)| (key, value.into())));
        wanted.iter().for_each(|&(key, value)| assert_eq!(row.get(key).unwrap(), value));
        assert!(Row::parse(br#"{"b": 2, "a": 0, "b": 1}"#).unwrap().all("b").eq(["2", "1"]));
        assert!(row.get("x").is_none() && Row::parse(b"[1]").is_err() && Row::parse(b"{} x").is_err());
    }
}
