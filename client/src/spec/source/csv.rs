//! Inputs from the rows of a table, as spreadsheets save it.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use csv_core::ReadRecordResult;
use kaon_schema::limits;

use super::file::{Pass, error_at};
use super::header::{self, TableHeader};
use super::params::push_string;
use super::{Bytes, InputKind, InputNames, InputStream, RowRequirements, too_large};

/// A spreadsheet may pad a row with empty cells, up to its own width.
const MOST_CELLS: usize = 16_384;
const UNCLOSED: &str =
    "a quote in this row is never closed\n  hint: close it, and double each quote inside a cell";
const NOT_TEXT: &str = "it is not UTF-8 text\n  hint: in a spreadsheet, save it as \"CSV UTF-8\"";

pub(super) fn read(
    bytes: Bytes,
    name: &str,
    pass: Pass,
    requirements: &RowRequirements,
) -> io::Result<(InputStream, InputKind)> {
    let mut source = BufReader::with_capacity(64 << 10, kaon_runtime::text::decoded(bytes)?);
    let mut head = Vec::new();
    let Some(TableHeader { at, line, delimiter, is_spaced, is_in_section }) =
        header::find(&mut source, &mut head, name, requirements)?
    else {
        return Ok((
            Box::new(std::iter::empty()),
            InputKind::Row(InputNames { are_unknown: true, ..InputNames::default() }),
        ));
    };
    let mut parser = CsvParser::new(Cursor::new(head.split_off(at)).chain(source), delimiter, line);
    parser.spaced_delimiter = is_spaced.then_some(delimiter);
    let columns =
        parser.advance().and_then(|_| columns(&parser)).map_err(|cause| error_at(name, line, cause))?;
    let prefix = |key: &String| {
        let mut prefix = Vec::new();
        push_string(&mut prefix, key);
        prefix.push(b':');
        prefix
    };
    let prefixes = Vec::from_iter(columns.iter().map(|key| (!key.is_empty()).then(|| prefix(key))));
    let frame_bytes = prefixes.iter().flatten().map(|prefix| prefix.len() + 3).sum::<usize>() + 2;
    let keys = columns.into_iter().filter(|key| !key.is_empty()).collect();
    let names = InputNames { keys, place: Some(format!("{name}, line {line}")), ..InputNames::default() };
    let (name, row_bytes) = (name.into(), requirements.row_bytes);
    // Outside a sheet with sections, `[deleted]` is a value.
    let ends_at_section = is_in_section;
    let rows =
        CsvRows { parser, prefixes, name, header_line: line, row_bytes, frame_bytes, pass, ends_at_section };
    Ok((Box::new(rows.fuse()), InputKind::Row(names)))
}

/// The header's names, up to the last. A column with no name, such as a data frame's row numbers, has an empty one.
fn columns(parser: &CsvParser<impl BufRead>) -> Result<Vec<String>, String> {
    let name = |cell| text(cell).map(|name| Vec::from_iter(name.split_whitespace()).join(" "));
    let mut names = parser.cells().map(name).collect::<Result<Vec<_>, _>>()?;
    while names.pop_if(|name| name.is_empty()).is_some() {}
    if names.len() > limits::COLUMNS {
        return Err(format!(
            "a table may have at most {} columns; drop those that no task needs",
            limits::COLUMNS
        ));
    }
    match (0..names.len()).find(|&at| !names[at].is_empty() && names[..at].contains(&names[at])) {
        Some(at) => Err(format!("two columns are named {:?}; rename one", names[at])),
        None => Ok(names),
    }
}

fn text(cell: &[u8]) -> Result<&str, &'static str> {
    str::from_utf8(cell).ok().filter(|_| !cell.contains(&0)).ok_or(NOT_TEXT)
}

struct CsvRows<R> {
    parser: CsvParser<R>,
    /// `"name":` for each column that has one.
    prefixes: Vec<Option<Vec<u8>>>,
    name: String,
    header_line: u64,
    row_bytes: usize,
    /// The most that names and punctuation add to a row.
    frame_bytes: usize,
    pass: Pass,
    ends_at_section: bool,
}

impl<R: BufRead> CsvRows<R> {
    fn read_row(&mut self) -> Result<Option<Vec<u8>>, String> {
        let is_blank = |cell: &[u8]| cell.trim_ascii().is_empty();
        loop {
            if !self.parser.advance()? {
                return Ok(None);
            }
            if !self.parser.cells().all(is_blank) {
                break;
            }
        }
        if self.ends_at_section && self.parser.cells().next().is_some_and(header::is_bracketed) {
            return Ok(None);
        }
        let (cells, columns) = (self.parser.cells, self.prefixes.len());
        if cells < columns || !self.parser.cells().skip(columns).all(is_blank) {
            let hint = match cells < columns {
                true => "give each column a cell, even an empty one",
                false => "quote a cell that holds the delimiter, or name every column",
            };
            let (line, plural) = (self.header_line, if cells == 1 { "" } else { "s" });
            return Err(format!(
                "the row has {cells} cell{plural}, and the header on line {line} has {columns}\n  hint: {hint}"
            ));
        }
        let bytes = self.parser.bytes();
        // Most rows need no escape. This has no early exit, so that it is vectorized.
        let is_plain = |byte: u8| (b' '..=b'~').contains(&byte) & (byte != b'"') & (byte != b'\\');
        let is_plain = bytes.iter().fold(true, |all, &byte| all & is_plain(byte));
        let plain_bytes = bytes.len() + self.frame_bytes;
        if self.pass == Pass::Check && is_plain && plain_bytes <= self.row_bytes {
            return Ok(Some(Vec::new()));
        }
        let mut row = Vec::with_capacity(plain_bytes);
        for (cell, prefix) in self.parser.cells().zip(&self.prefixes) {
            let Some(prefix) = prefix else { continue };
            row.push(if row.is_empty() { b'{' } else { b',' });
            row.extend_from_slice(prefix);
            if is_plain {
                row.push(b'"');
                row.extend_from_slice(cell);
                row.push(b'"');
            } else if cell.contains(&b'\r') {
                push_string(&mut row, &text(cell)?.replace("\r\n", "\n").replace('\r', "\n"));
            } else {
                push_string(&mut row, text(cell)?);
            }
        }
        row.extend_from_slice(if row.is_empty() { b"{}" } else { b"}" });
        if row.len() > self.row_bytes { Err(too_large()) } else { Ok(Some(row)) }
    }
}

impl<R: BufRead> Iterator for CsvRows<R> {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        self.read_row().map_err(|cause| error_at(&self.name, self.parser.first_line, cause)).transpose()
    }
}

/// Splits records into cells. Unlike `csv::Reader`, it bounds a record's size, notices a quote that is never closed,
/// and counts lines as an editor does.
pub(super) struct CsvParser<R> {
    source: R,
    core: csv_core::Reader,
    /// The delimiter, if one space after it is to be dropped.
    spaced_delimiter: Option<u8>,
    bytes: Vec<u8>,
    ends: Vec<usize>,
    cells: usize,
    /// The line that the last record began on.
    first_line: u64,
    line: u64,
    last_byte: u8,
}

impl<R: BufRead> CsvParser<R> {
    pub fn new(source: R, delimiter: u8, line: u64) -> Self {
        let core = csv_core::ReaderBuilder::new().delimiter(delimiter).build();
        let (bytes, ends) = (vec![0; limits::INPUT_BYTES], vec![0; MOST_CELLS]);
        Self {
            source,
            core,
            spaced_delimiter: None,
            bytes,
            ends,
            cells: 0,
            first_line: line,
            line,
            last_byte: 0,
        }
    }

    /// Reads the next record, and says whether there was one.
    pub fn advance(&mut self) -> Result<bool, String> {
        let (mut written, mut has_begun, mut drops_space) = (0, false, false);
        self.cells = 0;
        loop {
            let input = self.source.fill_buf().map_err(|error| error.to_string())?;
            let is_at_end = input.is_empty();
            if is_at_end && !has_begun {
                return Ok(false);
            }
            if std::mem::take(&mut drops_space) && input.starts_with(b" ") {
                self.source.consume(1);
                continue;
            }
            let cell_end = self.spaced_delimiter.and_then(|it| input.iter().position(|&byte| byte == it));
            // A line's end finishes the last record, unless that is in a quote.
            let input = if is_at_end { b"\n" } else { cell_end.map_or(input, |end| &input[..=end]) };
            let (outcome, read, bytes, cells) =
                self.core.read_record(input, &mut self.bytes[written..], &mut self.ends[self.cells..]);
            written += bytes;
            self.cells += cells;
            drops_space = cell_end.is_some() && cells > 0;
            for &byte in &input[..read] {
                if byte == b'\r' || byte == b'\n' {
                    self.line += u64::from(byte == b'\r' || self.last_byte != b'\r');
                } else if !has_begun {
                    self.first_line = self.line;
                    has_begun = true;
                }
                self.last_byte = byte;
            }
            self.source.consume(if is_at_end { 0 } else { read });
            match outcome {
                ReadRecordResult::Record => return Ok(true),
                ReadRecordResult::OutputFull => return Err(too_large() + ", or close a quote that is open"),
                ReadRecordResult::OutputEndsFull => {
                    return Err(format!("the row has over {MOST_CELLS} cells"));
                }
                _ if is_at_end => return Err(UNCLOSED.into()),
                _ => {}
            }
        }
    }

    /// All cells, with nothing between them.
    fn bytes(&self) -> &[u8] {
        &self.bytes[..self.ends[..self.cells].last().map_or(0, |&end| end)]
    }

    pub fn cells(&self) -> impl Iterator<Item = &[u8]> {
        let ends = self.ends[..self.cells].iter();
        ends.scan(0, |start, &end| Some(&self.bytes[std::mem::replace(start, end)..end]))
    }
}
