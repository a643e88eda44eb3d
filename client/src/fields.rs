//! The values in the TOML files of services and graphs.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::marker::PhantomData;
use std::time::Duration;

use kaon_schema::{MilliCpus, Named, Range};
use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, IntoDeserializer, SeqAccess, Visitor};

use crate::{Variable, Volume, values};

/// Declares values that are read as their flags are, with or without quotes. A bad one is an error of its line.
macro_rules! scalars {
    ($($name:ident($inner:ty) = $read:expr, $takes_fractions:literal;)*) => {$(
        pub(crate) struct $name(pub $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
                value.deserialize_any(Scalar { read: $read, takes_fractions: $takes_fractions }).map(Self)
            }
        }
    )*};
}

scalars! {
    Condition(crate::Constraint) = |text| text.parse(), false;
    Count(u32) = values::count, true;
    Total(u64) = values::count, true;
    Priority(i32) = values::priority, true;
    Indexes(Vec<Range>) = values::ranges, true;
    Port(u16) = values::port, true;
    Cpus(MilliCpus) = |text| text.parse(), true;
    Size(u64) = values::size, true;
    Time(Duration) = values::duration, true;
    Mount(Volume) = |text| values::volume(text.into()), true;
    // 3.10 would become 3.1.
    Text(String) = Ok, false;
}

struct Scalar<T> {
    read: fn(String) -> Result<T, &'static str>,
    takes_fractions: bool,
}

impl<T> Scalar<T> {
    fn take<E: de::Error>(self, value: impl Display) -> Result<T, E> {
        let text = value.to_string();
        (self.read)(text.clone()).map_err(|cure| E::custom(format!("the value can't be {text:?}: {cure}")))
    }
}

impl<T> Visitor<'_> for Scalar<T> {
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

pub(crate) enum Command {
    Words(Vec<Text>),
    Script(String),
}

impl<'de> Deserialize<'de> for Command {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct Either;

        impl<'de> Visitor<'de> for Either {
            type Value = Command;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a list of words, or a script")
            }

            fn visit_str<E: de::Error>(self, script: &str) -> Result<Command, E> {
                Ok(Command::Script(script.into()))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, words: A) -> Result<Command, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(words)).map(Command::Words)
            }
        }

        value.deserialize_any(Either)
    }
}

impl Command {
    /// The error is the cure.
    pub fn words(
        command: Option<Self>,
        is_shell: bool,
        has_image: bool,
    ) -> Result<Vec<String>, &'static str> {
        match command {
            None if has_image => Ok(Vec::new()),
            None => Err("it has neither a `command` nor an `image`; add one"),
            Some(Self::Words(words)) => Ok(words.into_iter().map(|word| word.0).collect()),
            Some(Self::Script(script)) if is_shell => Ok(vec![script]),
            Some(Self::Script(_)) => {
                Err("`command` is one string; make it a list of words, or add `shell = true`")
            }
        }
    }
}

/// With `IS_LONE_ALLOWED`, one string stands for a list of it.
pub(crate) struct List<T, const IS_LONE_ALLOWED: bool = true>(pub Vec<T>);

pub(crate) type Tables<T> = List<T, false>;

impl<T, const IS_LONE_ALLOWED: bool> Default for List<T, IS_LONE_ALLOWED> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'de, T: Deserialize<'de>, const IS_LONE_ALLOWED: bool> Deserialize<'de> for List<T, IS_LONE_ALLOWED> {
    fn deserialize<D: Deserializer<'de>>(value: D) -> Result<Self, D::Error> {
        struct Items<T>(bool, PhantomData<T>);

        impl<'de, T: Deserialize<'de>> Visitor<'de> for Items<T> {
            type Value = Vec<T>;

            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str(if self.0 {
                    "a list"
                } else {
                    "tables with two pairs of brackets, as in [[health]] or [[step]]"
                })
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                if !self.0 {
                    return Err(E::invalid_type(de::Unexpected::Str(text), &self));
                }
                Ok(vec![T::deserialize(text.into_deserializer())?])
            }

            fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        value.deserialize_any(Items(IS_LONE_ALLOWED, PhantomData)).map(Self)
    }
}

pub(crate) fn variables(table: BTreeMap<String, Text>) -> Vec<Variable> {
    table
        .into_iter()
        .map(|(name, value)| Variable { name: name.into(), value: Some(value.0.into()) })
        .collect()
}

/// The error is the cure.
pub(crate) fn named(table: &BTreeMap<String, Count>) -> Result<Named, &'static str> {
    let need = |(name, count): (&String, &Count)| Named::parse_need(&format!("{name}={}", count.0));
    Named::new(table.iter().map(need).collect::<Result<Vec<_>, _>>()?)
}
