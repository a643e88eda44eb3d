//! One setting as users write it: a flag, a key in a TOML file, and a keyword in Python.

use std::ffi::OsStr;

use super::TaskSpec;

/// Parses one value into a `T`. The error says what to give instead.
type Setter<T> = fn(&mut T, &OsStr) -> Result<(), &'static str>;

/// What a key holds. It decides the key's type in TOML and in Python, and whether its flag can be repeated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueType {
    /// On or off. Its flag takes no value, and its setter is called only to turn it on.
    Switch,
    /// A whole number.
    Integer,
    /// A number that may have a fraction.
    Number,
    /// Bytes, such as `128MiB`.
    Size,
    /// A duration, such as `5s`.
    Time,
    /// Tasks' indexes, such as `1-100:2,200`.
    Indexes,
    /// A whole number, or `auto`.
    IntegerOrAuto,
    /// Any text.
    Text,
    /// A path.
    Path,
    /// Any number of texts.
    TextList,
    /// Any number of paths.
    PathList,
    /// Any number of ports, each a number or a text such as `8080:80`.
    PortList,
    /// Any number of `NAME=N`, or a table of them.
    Counts,
    /// Any number of `NAME=VALUE` or `NAME`, or a table of them.
    Variables,
}

impl ValueType {
    /// Whether the key takes several values. Its setter is then called for each.
    pub fn is_repeatable(self) -> bool {
        matches!(self, Self::TextList | Self::PathList | Self::PortList | Self::Counts | Self::Variables)
    }
}

/// What a key may describe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyScope {
    /// The tasks of a job, and the instances of a service.
    JobsAndServices,
    /// Only the tasks of a job.
    Jobs,
}

/// One setting of a `T`: an entry of [`KEYS`](super::KEYS), or of a table like it.
#[derive(Debug)]
#[non_exhaustive]
pub struct SpecKey<T = TaskSpec> {
    /// The long flag, without its two dashes.
    pub flag: &'static str,
    /// The short flag, if there is one.
    pub short: Option<char>,
    /// What stands for the value in `--help`, such as `SIZE`.
    pub metavar: &'static str,
    /// The flag's line in `--help`.
    pub help: &'static str,
    /// What the key holds.
    pub value_type: ValueType,
    /// What the key may describe.
    pub scope: KeyScope,
    plural: Option<&'static str>,
    setter: Setter<T>,
}

impl<T> SpecKey<T> {
    pub(crate) const fn new(
        flag: &'static str,
        value_type: ValueType,
        metavar: &'static str,
        help: &'static str,
        setter: Setter<T>,
    ) -> Self {
        let scope = KeyScope::JobsAndServices;
        Self { flag, short: None, metavar, help, value_type, scope, plural: None, setter }
    }

    pub(crate) const fn switch(flag: &'static str, help: &'static str, setter: Setter<T>) -> Self {
        Self::new(flag, ValueType::Switch, "", help, setter)
    }

    pub(crate) const fn jobs_only(self) -> Self {
        Self { scope: KeyScope::Jobs, ..self }
    }

    pub(crate) const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    /// Gives the key another name in TOML and Python, where it holds all its values at once.
    pub(crate) const fn plural(self, name: &'static str) -> Self {
        Self { plural: Some(name), ..self }
    }

    /// The key's name in TOML and Python, such as `kill_grace`.
    pub fn name(&self) -> String {
        self.plural.unwrap_or(self.flag).replace('-', "_")
    }

    /// Whether this is its [name](Self::name), or the singular of that.
    pub fn is_named(&self, name: &str) -> bool {
        self.plural == Some(name) || self.flag.replace('-', "_") == name
    }

    /// Sets the key, or adds a value to a repeatable key. The error says what to give instead.
    pub fn set(&self, target: &mut T, value: &OsStr) -> Result<(), &'static str> {
        (self.setter)(target, value)
    }
}

pub(crate) fn text(value: &OsStr) -> String {
    value.to_string_lossy().into_owned()
}

pub(crate) fn set<T>(field: &mut T, value: T) -> Result<(), &'static str> {
    *field = value;
    Ok(())
}

pub(crate) fn push<T>(field: &mut Vec<T>, value: T) -> Result<(), &'static str> {
    field.push(value);
    Ok(())
}
