//! Reads the TOML tables of services and steps. Values are written as their flags are, with or without quotes, and every
//! error is raised while its key or value is being read, so that it gets the right line number.

use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::time::Duration;

use kaon_schema::Range;
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};

use super::{KEYS, KeyScope, SpecKey, TaskSpec, ValueType, values};

/// Declares values that are parsed from their text.
macro_rules! scalars {
    ($($name:ident($inner:ty) = $parse:expr, takes_fractions: $takes_fractions:literal;)*) => {$(
        pub(crate) struct $name(pub $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                value.deserialize_any(ScalarVisitor { parse: $parse, takes_fractions: $takes_fractions }).map(Self)
            }
        }
    )*};
}

scalars! {
    Count(u32) = values::count, takes_fractions: true;
    Total(u64) = values::count, takes_fractions: true;
    Indexes(Vec<Range>) = values::ranges, takes_fractions: true;
    Port(u16) = values::port, takes_fractions: true;
    Time(Duration) = values::duration, takes_fractions: true;
    Number(String) = Ok, takes_fractions: true;
    // 3.10 would become 3.1.
    Text(String) = Ok, takes_fractions: false;
}

fn bad_value<E: de::Error>(text: &str, hint: &str) -> E {
    E::custom(format!("the value can't be {text:?}: {hint}"))
}

struct ScalarVisitor<F> {
    parse: F,
    takes_fractions: bool,
}

impl<T, F: FnOnce(String) -> Result<T, &'static str>> ScalarVisitor<F> {
    fn take<E: de::Error>(self, value: impl Display) -> Result<T, E> {
        let text = value.to_string();
        (self.parse)(text.clone()).map_err(|hint| bad_value(&text, hint))
    }
}

impl<T, F: FnOnce(String) -> Result<T, &'static str>> Visitor<'_> for ScalarVisitor<F> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.take(text)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.take(number)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        if self.takes_fractions { self.take(number) } else { Err(E::custom("put this number in quotes")) }
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<T, E> {
        self.take(truth)
    }
}

/// A list, or one string that stands for a list of it.
pub(crate) struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        Ok(Self(match OneOrMany::<T>::deserialize(value)? {
            OneOrMany::One(item) => vec![item],
            OneOrMany::Many(items) => items,
        }))
    }
}

enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for OneOrMany<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct ItemsVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for ItemsVisitor<T> {
            type Value = OneOrMany<T>;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a list, or one string")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
                T::deserialize(text.into_deserializer()).map(OneOrMany::One)
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items)).map(OneOrMany::Many)
            }
        }

        value.deserialize_any(ItemsVisitor(PhantomData))
    }
}

/// An array of tables. Its error says how to write one.
pub(crate) struct TableArray<T>(pub Vec<T>);

impl<T> Default for TableArray<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for TableArray<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct TablesVisitor<T>(PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for TablesVisitor<T> {
            type Value = Vec<T>;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("tables with two pairs of brackets, as in [[health]] or [[step]]")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        value.deserialize_any(TablesVisitor(PhantomData)).map(Self)
    }
}

/// The keys that a table has beside `command` and the spec's [`KEYS`]. Derive `Deserialize` for it.
pub(crate) trait OwnKeys {
    /// What an error calls the table.
    const EXPECTING: &str;
    /// Whether the table may have the keys that are only for jobs.
    const IS_JOB: bool;

    /// The spec with this kind of table's defaults.
    fn default_spec() -> TaskSpec;
}

/// A table that describes a task. It does what `#[serde(flatten)]` would, and keeps the line numbers of errors.
pub(crate) struct SpecTable<T> {
    pub own: T,
    spec: TaskSpec,
    command: Option<OneOrMany<Text>>,
}

impl<T> SpecTable<T> {
    /// Takes the spec out, with its command. The error says what to change.
    pub fn take_spec(&mut self) -> Result<TaskSpec, &'static str> {
        let mut spec = std::mem::take(&mut self.spec);
        spec.command = match self.command.take() {
            None if spec.image.is_some() => Vec::new(),
            None => return Err("it has neither a `command` nor an `image`; add one"),
            Some(OneOrMany::Many(words)) => words.into_iter().map(|word| word.0.into()).collect(),
            Some(OneOrMany::One(script)) if spec.shell => vec![script.0.into()],
            Some(OneOrMany::One(_)) => {
                return Err("`command` is one string; make it a list of words, or add `shell = true`");
            }
        };
        Ok(spec)
    }
}

impl<'de, T: OwnKeys + Deserialize<'de>> Deserialize<'de> for SpecTable<T> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct TableVisitor<T>(PhantomData<T>);

        impl<'de, T: OwnKeys + Deserialize<'de>> Visitor<'de> for TableVisitor<T> {
            type Value = SpecTable<T>;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(T::EXPECTING)
            }

            fn visit_map<A: MapAccess<'de>>(self, table: A) -> Result<Self::Value, A::Error> {
                let known = KnownKeys { own: &[], is_job: T::IS_JOB };
                let mut filter = SpecKeyFilter { table, known, spec: T::default_spec(), command: None };
                let own = T::deserialize(&mut filter)?;
                Ok(SpecTable { own, spec: filter.spec, command: filter.command })
            }
        }

        value.deserialize_map(TableVisitor(PhantomData))
    }
}

/// Reads the spec's keys out of a table, and passes the others on to a derived `Deserialize`.
struct SpecKeyFilter<A> {
    table: A,
    known: KnownKeys,
    spec: TaskSpec,
    command: Option<OneOrMany<Text>>,
}

impl<'de, A: MapAccess<'de>> Deserializer<'de> for &mut SpecKeyFilter<A> {
    type Error = A::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, A::Error> {
        visitor.visit_map(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, A::Error> {
        self.known.own = fields;
        visitor.visit_map(self)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

impl<'de, A: MapAccess<'de>> MapAccess<'de> for SpecKeyFilter<A> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        loop {
            match self.table.next_key_seed(self.known)? {
                Some(TableKey::Own(name)) => return seed.deserialize(name.into_deserializer()).map(Some),
                Some(TableKey::Command) => self.command = Some(self.table.next_value()?),
                Some(TableKey::Spec(key)) => {
                    self.table.next_value_seed(SpecValue { key, spec: &mut self.spec })?
                }
                None => return Ok(None),
            }
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.table.next_value_seed(seed)
    }
}

enum TableKey {
    Own(String),
    Command,
    Spec(&'static SpecKey),
}

/// Reads a key's name, and refuses one that the table can't have.
#[derive(Clone, Copy)]
struct KnownKeys {
    own: &'static [&'static str],
    is_job: bool,
}

impl<'de> DeserializeSeed<'de> for KnownKeys {
    type Value = TableKey;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<TableKey, D::Error> {
        let name = String::deserialize(name)?;
        let spec_keys = KEYS.iter().filter(|key| self.is_job || key.scope == KeyScope::JobsAndServices);
        if name == "command" {
            Ok(TableKey::Command)
        } else if self.own.contains(&name.as_str()) {
            Ok(TableKey::Own(name))
        } else if let Some(key) = spec_keys.clone().find(|key| key.is_named(&name)) {
            Ok(TableKey::Spec(key))
        } else {
            let own = self.own.iter().chain(&["command"]).map(ToString::to_string);
            let known = Vec::from_iter(own.chain(spec_keys.map(SpecKey::name))).join("`, `");
            Err(de::Error::custom(format!("unknown field `{name}`, expected one of `{known}`")))
        }
    }
}

/// Reads the value of one of the spec's keys into the spec.
struct SpecValue<'a> {
    key: &'static SpecKey,
    spec: &'a mut TaskSpec,
}

impl SpecValue<'_> {
    fn set<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.key.set(self.spec, text.as_ref()).map_err(|hint| bad_value(text, hint))
    }
}

impl<'de> DeserializeSeed<'de> for SpecValue<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(mut self, value: D) -> Result<(), D::Error> {
        match self.key.value_type {
            ValueType::Switch => {
                if bool::deserialize(value)? {
                    self.set("")
                } else {
                    Ok(())
                }
            }
            ValueType::Integer | ValueType::Number | ValueType::Size | ValueType::Time => {
                self.set(&Number::deserialize(value)?.0)
            }
            ValueType::Text | ValueType::Path => self.set(&String::deserialize(value)?),
            ValueType::TextList | ValueType::PathList => {
                List::<String>::deserialize(value)?.0.iter().try_for_each(|text| self.set(text))
            }
            ValueType::Counts | ValueType::Variables => value.deserialize_map(self),
        }
    }
}

/// Each entry of a table such as `[env]` is set as its flag's `NAME=VALUE`.
impl<'de> Visitor<'de> for SpecValue<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a table, as in {} = {{ NAME = VALUE }}", self.key.name())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<(), A::Error> {
        while let Some((name, Text(value))) = table.next_entry::<String, _>()? {
            if name.contains('=') {
                return Err(de::Error::custom(format!("{name:?} can't be a name; leave out the `=`")));
            }
            self.set(&format!("{name}={value}"))?;
        }
        Ok(())
    }
}
