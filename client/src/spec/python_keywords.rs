//! Generates the Python package's typed keywords from the tables of keys, and checks that the file in the repository is current.

use super::{KEYS, KeyScope, SOURCE_KEYS, SpecKey, ValueType};
use crate::services::{HEALTH_KEYS, SERVICE_KEYS};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/python/kaon/_keywords.py");

/// A keyword's annotation, and the function of `kaon._values` that turns its value into the texts of its flag.
fn python_type(value_type: ValueType) -> (&'static str, &'static str) {
    match value_type {
        ValueType::Switch => ("bool", "switch"),
        ValueType::Integer => ("int | None", "integer"),
        ValueType::Number => ("float | str", "text"),
        ValueType::Size => ("int | str | None", "size"),
        ValueType::Time => ("Time | None", "time"),
        ValueType::Indexes => ("str | range | None", "indexes"),
        ValueType::IntegerOrAuto => ("int | str | None", "text"),
        ValueType::Text => ("str | None", "text"),
        ValueType::Path => ("Text | None", "path"),
        ValueType::TextList => ("Iterable[str] | str", "paths"),
        ValueType::PathList => ("Iterable[Text] | Text", "paths"),
        ValueType::PortList => ("Iterable[int | str] | int | str", "ports"),
        ValueType::Counts => ("Resources | None", "counts"),
        ValueType::Variables => ("Environment | None", "variables"),
    }
}

/// Returns the keys' annotations, and adds their entries to `converters`.
fn declare<'a, T: 'a>(keys: impl IntoIterator<Item = &'a SpecKey<T>>, converters: &mut String) -> String {
    let mut annotations = String::new();
    for key in keys {
        let (name, (annotation, converter)) = (key.name(), python_type(key.value_type));
        annotations += &format!(
            "    {name}: {annotation}
"
        );
        *converters += &format!(
            "    \"{name}\": _values.{converter},
"
        );
    }
    annotations
}

fn generate() -> String {
    let mut converters = String::new();
    let [common, for_jobs] = [KeyScope::JobsAndServices, KeyScope::Jobs]
        .map(|scope| declare(KEYS.iter().filter(|key| key.scope == scope), &mut converters));
    let for_sources = declare(SOURCE_KEYS, &mut converters);
    let for_services = declare(SERVICE_KEYS, &mut converters) + &declare(HEALTH_KEYS, &mut converters);
    format!(
        r#""""The keywords that describe a task. Generated from client/src/spec/task.rs, which says how."""

from collections.abc import Iterable
from typing import TypedDict

from kaon import _values
from kaon._values import Converter, Environment, Resources, Text, Time


class CommonFlags(TypedDict, total=False):
    """The flags that `kaon submit` and `kaon service start` share."""

{common}

class JobFlags(CommonFlags, total=False):
    """Those, and the flags that only a job has."""

{for_jobs}

class SourceFlags(JobFlags, total=False):
    """Those, and the flags that say which tasks there are."""

{for_sources}

class ServiceFlags(CommonFlags, total=False):
    """The flags of `kaon service start`."""

{for_services}

CONVERTERS: dict[str, Converter] = {{
{converters}}}
"#
    )
}

#[test]
fn the_generated_file_is_current() {
    if std::env::var_os("KAON_REGENERATE").is_some() {
        std::fs::write(PATH, generate()).unwrap();
    }
    let is_current = std::fs::read_to_string(PATH).unwrap() == generate();
    assert!(is_current, "{PATH} is out of date; run this test with KAON_REGENERATE=1");
}
