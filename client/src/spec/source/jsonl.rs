//! Inputs from a file with a JSON object on each line.

use std::io;
use std::sync::{Arc, OnceLock};

use kaon_schema::{Row, limits};

use super::{Bytes, InputKind, InputNames, InputStream, Lines, RowRequirements};

/// The first object gives the names. Each later one must have those that the job uses.
pub(super) fn read(
    bytes: Bytes,
    name: &str,
    requirements: Arc<RowRequirements>,
) -> io::Result<(InputStream, InputKind)> {
    let first_keys = Arc::new(OnceLock::new());
    let (keys, mut used) = (first_keys.clone(), None);
    let mut rows = Lines::new(bytes, name.into(), false).converted(move |line| {
        let object = line.trim_ascii();
        if object.is_empty() {
            return Ok(None);
        }
        requirements.check_size(object)?;
        let row = Row::parse(&line).map_err(|error| not_an_object(&error))?;
        let used = used.get_or_insert_with(|| {
            let keys = keys.get_or_init(|| Vec::from_iter(row.keys().map(String::from)));
            Vec::from_iter(keys.iter().filter(|key| requirements.is_mentioned(key)).cloned())
        });
        check(&row, used, &requirements)?;
        Ok(Some(object.to_vec()))
    });
    let first = rows.next().transpose()?;
    let names = InputNames {
        keys: first_keys.get().cloned().unwrap_or_default(),
        place: Some(format!("{name}, first object")),
        are_unknown: first.is_none(),
        item: None,
    };
    Ok((Box::new(first.map(Ok).into_iter().chain(rows)), InputKind::Row(names)))
}

fn check(row: &Row<'_>, used: &[String], requirements: &RowRequirements) -> Result<(), String> {
    if row.keys().count() > limits::COLUMNS {
        return Err(format!("an object may have at most {} keys; nest some", limits::COLUMNS));
    }
    if let Some(key) = requirements.params.iter().find(|param| row.get(param).is_some()) {
        return Err(format!("{key:?} is a parameter's name too; rename one of them"));
    }
    for key in used {
        let cause = match row.get(key) {
            None => "is missing, and a placeholder needs it; add it, with null for nothing",
            Some(value) if value.contains('\0') => "holds a NUL, which no program can take as an argument",
            Some(_) if row.all(key).nth(1).is_some() => "is there twice; keep one",
            Some(_) => continue,
        };
        return Err(format!("{key:?} {cause}"));
    }
    Ok(())
}

fn not_an_object(error: &serde_json::Error) -> String {
    let words = error.to_string();
    let cause = words.rsplit_once(" at line ").map_or(&*words, |(cause, _)| cause);
    format!(
        "it is not one JSON object: {cause:.200}, at column {}\n  \
         hint: put each object on a line of its own; `jq -c '.[]'` does that to an array",
        error.column()
    )
}
