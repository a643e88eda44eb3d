//! Where a job's tasks come from: numbers, lines, rows and parameters.

mod csv;
mod file;
mod header;
mod jsonl;
mod lines;
mod params;

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use kaon_schema::{Range, limits};

use self::file::{Bytes, InputStream};
use self::lines::Lines;
pub use self::params::Param;
use self::params::{Grid, push_field};
use super::ValueType::{Indexes, Integer, Path};
use super::key::{set, text};
use super::placeholders::{self, ITEM, InputKind, InputNames, ItemKind, fold};
use super::{BadJob, Inputs, Job, SpecKey, Tasks, values};

/// Which tasks a job has, as a user describes them. [`Job::read_tasks`] takes it. With nothing set, there is one task.
/// At most one of `count`, `array`, `lines`, `csv`, `jsonl`, `inputs` and `rows` may be set. A path of `-` is stdin.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Source {
    /// That many, indexed from 0.
    pub count: Option<u64>,
    /// One for each of these indexes.
    pub array: Option<Vec<Range>>,
    /// One for each non-empty line of this file.
    pub lines: Option<PathBuf>,
    /// Whether a NUL ends each of `lines`.
    pub nul: bool,
    /// One for each row under this file's header.
    pub csv: Option<PathBuf>,
    /// One for each line of this file, which is a JSON object.
    pub jsonl: Option<PathBuf>,
    /// One for each of these, as for a line.
    pub inputs: Option<Vec<Vec<u8>>>,
    /// One for each line of this text, as for `jsonl`.
    pub rows: Option<Vec<u8>>,
    /// One for each combination of their values, and of whatever else is set. The last changes fastest.
    pub params: Vec<Param>,
}

/// The settings of a [`Source`] that a flag, a step's table or a Python keyword can give. Each of the three has its own
/// way to write `params`.
#[rustfmt::skip]
pub static SOURCE_KEYS: &[SpecKey<Source>] = &[
    SpecKey::new("count", Integer, "N", "N tasks, with indexes from 0",
        |source, value| set(&mut source.count, Some(values::count(text(value))?))),
    SpecKey::new("array", Indexes, "LIST", "Tasks with these indexes, such as 1-100:2,200",
        |source, value| set(&mut source.array, Some(values::ranges(text(value))?))),
    SpecKey::new("lines", Path, "FILE", "A task for each non-empty line; - is stdin",
        |source, value| set(&mut source.lines, Some(value.into()))),
    SpecKey::<Source>::switch("null", "Split --lines on NUL, as find -print0 writes",
        |source, _| set(&mut source.nul, true)).short('0'),
    SpecKey::new("csv", Path, "FILE", "A task for each row under the header, with {COLUMN} as a placeholder",
        |source, value| set(&mut source.csv, Some(value.into()))),
    SpecKey::new("jsonl", Path, "FILE", "A task for each JSON object, one on each line, with {KEY} as a placeholder",
        |source, value| set(&mut source.jsonl, Some(value.into()))),
];

/// What a reader of rows has to know of its job.
struct RowRequirements {
    /// The folded names that the job's placeholders may mean.
    mentions: Vec<String>,
    /// For each name that it uses, the two folded spellings that a column may have: without a path form and with it.
    names: Vec<[String; 2]>,
    /// The names of its parameters, which no row may have.
    params: Vec<String>,
    /// What the parameters leave of an input's size.
    row_bytes: usize,
}

impl Source {
    /// Whether nothing is set.
    pub fn is_bare(&self) -> bool {
        self.kinds() == 0 && self.params.is_empty()
    }

    /// The file that it reads, if any.
    pub fn file(&mut self) -> Option<&mut PathBuf> {
        self.lines.as_mut().or(self.csv.as_mut()).or(self.jsonl.as_mut())
    }

    fn kinds(&self) -> usize {
        let files = [&self.lines, &self.csv, &self.jsonl].map(Option::is_some);
        let others = [self.count.is_some(), self.array.is_some(), self.inputs.is_some(), self.rows.is_some()];
        files.into_iter().chain(others).filter(|&is_set| is_set).count()
    }

    fn open(self, placeholders: Vec<[String; 2]>) -> Result<Tasks, BadJob> {
        if self.kinds() > 1 {
            return Err(BadJob::SeveralSources);
        }
        if self.nul && self.lines.is_none() {
            return Err(BadJob::NulWithoutLines);
        }
        let grid = Grid::new(&self.params)?;
        let params = Vec::from_iter(self.params.into_iter().map(|param| param.name));
        let requirements =
            RowRequirements::new(placeholders, params, limits::INPUT_BYTES - grid.most_bytes());
        let (requirements, is_crossed) = (std::sync::Arc::new(requirements), !grid.is_empty());
        let jsonl = |bytes: Bytes, name: &str| jsonl::read(bytes, name, requirements.clone());
        let inputs = if let Some(path) = self.csv {
            file::read(&path, |bytes, name, pass| csv::read(bytes, name, pass, &requirements))?
        } else if let Some(path) = self.jsonl {
            file::read(&path, |bytes, name, _| jsonl(bytes, name))?
        } else if let Some(text) = self.rows {
            let (rows, input_kind) =
                jsonl(Box::new(io::Cursor::new(text)), "the rows").map_err(BadJob::Input)?;
            Inputs { input_kind, ..Inputs::list(rows.collect::<io::Result<_>>().map_err(BadJob::Input)?)? }
        } else if let Some(path) = self.lines {
            file::read(&path, |bytes, name, _| {
                let (lines, requirements) = (Lines::new(bytes, name.into(), self.nul), requirements.clone());
                Ok(match is_crossed {
                    true => (
                        lines.converted(move |line| requirements.row_of(&line).map(Some)),
                        items(ItemKind::Line),
                    ),
                    false => (Box::new(lines) as InputStream, InputKind::Line),
                })
            })?
        } else if let Some(list) = self.inputs {
            if !is_crossed {
                return Inputs::list(list).map(Tasks::Inputs);
            }
            let rows: Result<_, _> = list.iter().map(|input| requirements.row_of(input)).collect();
            let rows = rows.map_err(|cause| BadJob::Input(io::Error::other(format!("an input: {cause}"))))?;
            Inputs { input_kind: items(ItemKind::Line), ..Inputs::list(rows)? }
        } else {
            match self.array.or(self.count.map(|count| vec![Range::upto(count)])) {
                ranges if !is_crossed => return Ok(ranges.map_or(Tasks::count(1), Tasks::Ranges)),
                Some(ranges) => {
                    let total = Some(kaon_schema::count_tasks(&ranges)?);
                    let rows =
                        ranges.into_iter().flatten().map(|it| Ok(format!("{{\"{ITEM}\":{it}}}").into()));
                    Inputs { input_kind: items(ItemKind::Number), total, ..Inputs::finite(rows) }
                }
                None => Inputs {
                    input_kind: InputKind::Row(InputNames::default()),
                    ..Inputs::list(vec![b"{}".into()])?
                },
            }
        };
        if is_crossed { grid.cross(inputs, &requirements.params) } else { Ok(inputs) }.map(Tasks::Inputs)
    }
}

fn items(item: ItemKind) -> InputKind {
    InputKind::Row(InputNames { keys: vec![ITEM.into()], item: Some(item), ..InputNames::default() })
}

impl RowRequirements {
    fn new(placeholders: Vec<[String; 2]>, params: Vec<String>, row_bytes: usize) -> Self {
        let (mut mentions, mut names) = (Vec::new(), Vec::<[String; 2]>::new());
        for spellings in placeholders {
            let folded = spellings.each_ref().map(|name| fold(name));
            if params.iter().any(|param| fold(param) == folded[0]) {
                continue;
            }
            mentions.extend(folded.clone());
            // As in `{print $1}` or `{a,b}`.
            let is_code = spellings[0].starts_with(' ') || spellings[0].contains(['$', '"', ',', ';']);
            if spellings[0] != "index" && !is_code && !names.iter().any(|name| name[0] == folded[0]) {
                names.push(folded);
            }
        }
        Self { mentions, names, params, row_bytes }
    }

    /// A line as a named input.
    fn row_of(&self, line: &[u8]) -> Result<Vec<u8>, String> {
        kaon_schema::check_input(line).map_err(|error| error.to_string())?;
        let text = str::from_utf8(line).or(Err("it is not UTF-8, which it must be beside parameters"))?;
        let mut row = b"{".to_vec();
        push_field(&mut row, ITEM, text);
        row.push(b'}');
        self.check_size(&row).map(|()| row)
    }

    fn check_size(&self, row: &[u8]) -> Result<(), String> {
        if row.len() <= self.row_bytes { Ok(()) } else { Err(too_large()) }
    }

    fn is_mentioned(&self, name: &str) -> bool {
        self.mentions.contains(&fold(name))
    }
}

fn too_large() -> String {
    let most = limits::INPUT_BYTES;
    format!("a row may be at most {most} bytes, with its names and parameters; pass large data in a file")
}

impl Job {
    /// Sets its tasks, and says how many they are if that can be known. A regular file is checked whole here, and of a
    /// pipe only a table's start is read.
    ///
    /// Call it once the command and all else that has placeholders are set: they tell a header from a title.
    pub fn read_tasks(&mut self, source: Source) -> Result<Option<u64>, BadJob> {
        let paths =
            [&self.cwd, &self.stdout, &self.stderr].into_iter().flatten().map(|path| path.as_os_str());
        let values = self.env.iter().filter_map(|variable| variable.value.as_deref());
        let words = self.command.iter().map(|word| &**word).chain(values).chain(paths);
        let mentions = words.flat_map(|word| placeholders::mentions(word.as_bytes()));
        self.tasks = source.open(mentions.collect())?;
        Ok(match &self.tasks {
            Tasks::Ranges(ranges) => Some(kaon_schema::count_tasks(ranges)?),
            Tasks::Inputs(inputs) => inputs.total,
        })
    }
}

#[cfg(test)]
mod tests;
