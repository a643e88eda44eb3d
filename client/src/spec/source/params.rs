//! Parameters, and their combinations.

use std::str::FromStr;

use kaon_schema::limits;

use super::{BadJob, InputKind, Inputs, fold, too_large};
use crate::spec::placeholders::is_in_name;

/// A name, and the values that it takes in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    /// Letters, digits, dashes and underscores.
    pub name: String,
    /// With none, the job has no task.
    pub values: Vec<String>,
}

impl FromStr for Param {
    type Err = &'static str;

    /// From `NAME=a,b,c`, where `\,` is a comma in a value.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts = text.split_once('=').filter(|(_, list)| !list.is_empty());
        let (name, list) = parts.ok_or("give a name and its values, such as size=1,2,4")?;
        let mut values: Vec<String> = Vec::new();
        for piece in list.split(',') {
            match values.last_mut().filter(|last| last.ends_with('\\')) {
                Some(last) => last.replace_range(last.len() - 1.., &format!(",{piece}")),
                None => values.push(piece.into()),
            }
        }
        Ok(Self { name: name.trim().into(), values })
    }
}

/// For each parameter, each of its values as a field of a JSON object.
pub(super) struct Grid(Vec<Vec<Vec<u8>>>);

impl Grid {
    pub fn new(params: &[Param]) -> Result<Self, BadJob> {
        if params.len() > limits::COLUMNS {
            return Err(BadJob::TooManyCombinations);
        }
        let (mut grid, mut seen) = (Self(Vec::new()), Vec::new());
        for Param { name, values } in params {
            let refuse = |why: &str| Err(BadJob::Param(name.clone(), why.into()));
            if !name.starts_with(is_in_name) || !name.chars().all(|char| is_in_name(char) || char == '-') {
                return refuse("name it with letters, digits, dashes and underscores");
            }
            if fold(name) == "index" {
                return refuse("{index} is the task's index; choose another name");
            }
            if seen.contains(name) {
                return refuse("it is given twice; list all its values at once");
            }
            if values.iter().any(|value| value.contains('\0')) {
                return refuse("a value holds a NUL byte, which no program can take as an argument");
            }
            seen.push(name.clone());
            let field = |value: &String| {
                let mut field = Vec::new();
                push_field(&mut field, name, value);
                field
            };
            grid.0.push(values.iter().map(field).collect());
            // Beside them there is room for any number.
            if grid.most_bytes() + 32 > limits::INPUT_BYTES {
                return refuse(&too_large());
            }
        }
        Ok(grid)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The most that a combination adds to a row.
    pub fn most_bytes(&self) -> usize {
        self.0.iter().map(|fields| fields.iter().map(Vec::len).max().unwrap_or(0) + 1).sum()
    }

    /// Each of the rows, with each combination.
    pub fn cross(self, mut rows: Inputs, names: &[String]) -> Result<Inputs, BadJob> {
        let combinations =
            self.0.iter().fold(1u64, |product, fields| product.saturating_mul(fields.len() as u64));
        rows.total = rows.total.map(|total| total.saturating_mul(combinations));
        if combinations.max(rows.total.unwrap_or(0)) > limits::COMBINATIONS {
            return Err(BadJob::TooManyCombinations);
        }
        if let InputKind::Row(own) = &mut rows.input_kind {
            if let Some(name) = names.iter().find(|name| own.keys.iter().any(|key| fold(key) == fold(name))) {
                return Err(BadJob::Param(
                    name.clone(),
                    "the inputs have that name too; choose another".into(),
                ));
            }
            own.keys.extend_from_slice(names);
        }
        let (mut source, mut row, mut next) = (rows.source, Vec::new(), combinations);
        rows.source = Box::new(std::iter::from_fn(move || {
            while next == combinations {
                (row, next) = match source.next()? {
                    Ok(row) => (row, 0),
                    Err(error) => return Some(Err(error)),
                };
            }
            next += 1;
            Some(Ok(self.combine(&row, next - 1, combinations)))
        }));
        Ok(rows)
    }

    fn combine(&self, row: &[u8], number: u64, mut period: u64) -> Vec<u8> {
        let mut input = row[..row.len() - 1].trim_ascii_end().to_vec();
        for fields in &self.0 {
            period /= fields.len() as u64;
            if input.len() > 1 {
                input.push(b',');
            }
            input.extend(&fields[(number / period) as usize % fields.len()]);
        }
        input.push(b'}');
        input
    }
}

pub(super) fn push_field(out: &mut Vec<u8>, key: &str, value: &str) {
    push_string(out, key);
    out.push(b':');
    push_string(out, value);
}

pub(super) fn push_string(out: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(out, text).expect("a Vec takes every write");
}
