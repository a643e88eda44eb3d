//! Generates the Python package's typed keywords from [`KEYS`], and checks that the file in the repository is current.

use super::{KEYS, KeyScope, ValueType};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/python/kaon/_keywords.py");

/// A keyword's annotation, and the function of `kaon._values` that turns its value into the texts of its flag.
fn python_type(value_type: ValueType) -> (&'static str, &'static str) {
    match value_type {
        ValueType::Switch => ("bool", "switch"),
        ValueType::Integer => ("int | None", "integer"),
        ValueType::Number => ("float | str", "text"),
        ValueType::Size => ("int | str | None", "size"),
        ValueType::Time => ("Time | None", "time"),
        ValueType::Text => ("str | None", "text"),
        ValueType::Path => ("Text | None", "path"),
        ValueType::TextList => ("Iterable[str] | str", "paths"),
        ValueType::PathList => ("Iterable[Text] | Text", "paths"),
        ValueType::Counts => ("Resources | None", "counts"),
        ValueType::Variables => ("Environment | None", "variables"),
    }
}

fn generate() -> String {
    let annotations = |scope| {
        let keys = KEYS.iter().filter(|key| key.scope == scope);
        String::from_iter(keys.map(|key| format!("    {}: {}\n", key.name(), python_type(key.value_type).0)))
    };
    let common = annotations(KeyScope::JobsAndServices);
    let for_jobs = annotations(KeyScope::Jobs);
    let converters = String::from_iter(
        KEYS.iter()
            .map(|key| format!("    \"{}\": _values.{},\n", key.name(), python_type(key.value_type).1)),
    );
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
