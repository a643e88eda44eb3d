//! Reads the TOML tables of services and steps. Values are written as their flags are, with or without quotes, and every
//! error is raised while its key or value is being read, so that it gets the right line number.

use std::fmt;
use std::marker::PhantomData;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};

use super::{KEYS, KeyScope, SpecKey, TaskSpec, ValueType};

/// Text, a whole number or a boolean, as text. A fraction is refused, because 3.10 would become 3.1.
pub(crate) struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        value.deserialize_any(ScalarVisitor { takes_fractions: false }).map(Self)
    }
}

struct ScalarVisitor {
    takes_fractions: bool,
}

impl Visitor<'_> for ScalarVisitor {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("text or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<String, E> {
        Ok(text.into())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<String, E> {
        Ok(number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<String, E> {
        if self.takes_fractions {
            Ok(number.to_string())
        } else {
            Err(E::custom("put this number in quotes"))
        }
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<String, E> {
        Ok(truth.to_string())
    }
}

/// A list, or one value that stands for a list of it.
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

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Self::Value, E> {
                T::deserialize(number.into_deserializer()).map(OneOrMany::One)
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
    /// What the keys of [`Self::keys`] fill.
    type Settings: Default + 'static;
    /// What an error calls the table.
    const EXPECTING: &str;
    /// Whether the table may have the keys that are only for jobs.
    const IS_JOB: bool;

    /// The table's further keys that are flags too.
    fn keys() -> &'static [SpecKey<Self::Settings>];

    /// Whether these settings give the command.
    fn names_commands(_: &Self::Settings) -> bool {
        false
    }

    /// The spec with this kind of table's defaults.
    fn default_spec() -> TaskSpec;
}

/// A table that describes a task. It does what `#[serde(flatten)]` would, and keeps the line numbers of errors.
pub(crate) struct SpecTable<T: OwnKeys> {
    pub own: T,
    pub settings: T::Settings,
    spec: TaskSpec,
    command: Option<OneOrMany<Text>>,
}

impl<T: OwnKeys> SpecTable<T> {
    /// Takes the spec out, with its command. The error says what to change.
    pub fn take_spec(&mut self) -> Result<TaskSpec, &'static str> {
        let mut spec = std::mem::take(&mut self.spec);
        spec.command = match self.command.take() {
            None if spec.image.is_some() || T::names_commands(&self.settings) => Vec::new(),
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
                let known = KnownKeys { own: &[], settings: T::keys(), is_job: T::IS_JOB };
                let mut filter = SpecKeyFilter {
                    table,
                    known,
                    settings: T::Settings::default(),
                    spec: T::default_spec(),
                    command: None,
                };
                let own = T::deserialize(&mut filter)?;
                Ok(SpecTable { own, settings: filter.settings, spec: filter.spec, command: filter.command })
            }
        }

        value.deserialize_map(TableVisitor(PhantomData))
    }
}

/// Reads the spec's keys out of a table, and passes the others on to a derived `Deserialize`.
struct SpecKeyFilter<A, S: 'static> {
    table: A,
    known: KnownKeys<S>,
    settings: S,
    spec: TaskSpec,
    command: Option<OneOrMany<Text>>,
}

impl<'de, A: MapAccess<'de>, S> Deserializer<'de> for &mut SpecKeyFilter<A, S> {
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

impl<'de, A: MapAccess<'de>, S> MapAccess<'de> for SpecKeyFilter<A, S> {
    type Error = A::Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, A::Error> {
        loop {
            match self.table.next_key_seed(&self.known)? {
                Some(TableKey::Own(name)) => return seed.deserialize(name.into_deserializer()).map(Some),
                Some(TableKey::Command) => self.command = Some(self.table.next_value()?),
                Some(TableKey::Spec(key)) => {
                    self.table.next_value_seed(KeyValue { key, target: &mut self.spec })?
                }
                Some(TableKey::Setting(key)) => {
                    self.table.next_value_seed(KeyValue { key, target: &mut self.settings })?
                }
                None => return Ok(None),
            }
        }
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, A::Error> {
        self.table.next_value_seed(seed)
    }
}

enum TableKey<S: 'static> {
    Own(String),
    Command,
    Spec(&'static SpecKey),
    Setting(&'static SpecKey<S>),
}

/// Reads a key's name, and refuses one that the table can't have.
struct KnownKeys<S: 'static> {
    own: &'static [&'static str],
    settings: &'static [SpecKey<S>],
    is_job: bool,
}

impl<'de, S> DeserializeSeed<'de> for &KnownKeys<S> {
    type Value = TableKey<S>;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<TableKey<S>, D::Error> {
        let name = String::deserialize(name)?;
        let spec_keys = KEYS.iter().filter(|key| self.is_job || key.scope == KeyScope::JobsAndServices);
        if name == "command" {
            Ok(TableKey::Command)
        } else if self.own.contains(&name.as_str()) {
            Ok(TableKey::Own(name))
        } else if let Some(key) = spec_keys.clone().find(|key| key.is_named(&name)) {
            Ok(TableKey::Spec(key))
        } else if let Some(key) = self.settings.iter().find(|key| key.is_named(&name)) {
            Ok(TableKey::Setting(key))
        } else {
            let own = self.own.iter().chain(&["command"]).map(ToString::to_string);
            let settings = self.settings.iter().map(SpecKey::name);
            Err(unknown_key(&name, own.chain(settings).chain(spec_keys.map(SpecKey::name))))
        }
    }
}

fn unknown_key<E: de::Error>(name: &str, known: impl Iterator<Item = String>) -> E {
    E::custom(format!("unknown field `{name}`, expected one of `{}`", Vec::from_iter(known).join("`, `")))
}

/// Reads a table that has only these keys, each without the prefix that its flag has.
pub(crate) struct PrefixedKeys<T: 'static> {
    pub keys: &'static [SpecKey<T>],
    pub prefix: &'static str,
    /// What an error calls the table.
    pub expecting: &'static str,
}

impl<'de, T: Default> Visitor<'de> for PrefixedKeys<T> {
    type Value = T;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.expecting)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut table: A) -> Result<T, A::Error> {
        let mut target = T::default();
        while let Some(key) = table.next_key_seed(&self)? {
            table.next_value_seed(KeyValue { key, target: &mut target })?;
        }
        Ok(target)
    }
}

impl<'de, T> DeserializeSeed<'de> for &PrefixedKeys<T> {
    type Value = &'static SpecKey<T>;

    fn deserialize<D: Deserializer<'de>>(self, name: D) -> Result<Self::Value, D::Error> {
        let name = String::deserialize(name)?;
        let name_of = |key: &SpecKey<T>| key.name().trim_start_matches(self.prefix).to_owned();
        let found = self.keys.iter().find(|key| name_of(key) == name);
        found.ok_or_else(|| unknown_key(&name, self.keys.iter().map(name_of)))
    }
}

/// Reads the value of one key into its target.
struct KeyValue<'a, T: 'static> {
    key: &'static SpecKey<T>,
    target: &'a mut T,
}

impl<'de> DeserializeSeed<'de> for ScalarVisitor {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<String, D::Error> {
        value.deserialize_any(self)
    }
}

impl<T> KeyValue<'_, T> {
    fn set<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.key
            .set(self.target, text.as_ref())
            .map_err(|hint| E::custom(format!("the value can't be {text:?}: {hint}")))
    }
}

impl<'de, T> DeserializeSeed<'de> for KeyValue<'_, T> {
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
            ValueType::Integer
            | ValueType::IntegerOrAuto
            | ValueType::Number
            | ValueType::Size
            | ValueType::Time
            | ValueType::Indexes => {
                self.set(&value.deserialize_any(ScalarVisitor { takes_fractions: true })?)
            }
            ValueType::Text | ValueType::Path => self.set(&String::deserialize(value)?),
            ValueType::PortList => {
                List::<Text>::deserialize(value)?.0.iter().try_for_each(|port| self.set(&port.0))
            }
            ValueType::TextList | ValueType::PathList => {
                List::<String>::deserialize(value)?.0.iter().try_for_each(|text| self.set(text))
            }
            ValueType::Counts | ValueType::Variables => value.deserialize_map(self),
        }
    }
}

/// Each entry of a table such as `[env]` is set as its flag's `NAME=VALUE`.
impl<'de, T> Visitor<'de> for KeyValue<'_, T> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "a table, as in {} = {{ NAME = VALUE }}", self.key.name())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut table: A) -> Result<(), A::Error> {
        let takes_fractions = matches!(self.key.value_type, ValueType::Counts);
        while let Some(name) = table.next_key::<String>()? {
            let value = table.next_value_seed(ScalarVisitor { takes_fractions })?;
            if name.contains('=') {
                return Err(de::Error::custom(format!("{name:?} can't be a name; leave out the `=`")));
            }
            self.set(&format!("{name}={value}"))?;
        }
        Ok(())
    }
}
