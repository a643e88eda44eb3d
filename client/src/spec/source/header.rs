//! Finds a table's header under whatever title it has, and the delimiter that it uses.

use std::collections::HashSet;
use std::io::{self, BufRead, Read};

use kaon_schema::limits;

use super::csv::CsvParser;
use super::file::error_at;
use super::{RowRequirements, fold};

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How many lines that aren't blank are searched.
const MOST_LINES: usize = 32;
/// The same in a file that has sections.
const MOST_LINES_IN_SECTIONS: usize = 1024;
const MOST_BYTES: usize = 8 * limits::INPUT_BYTES;

/// Where a header starts in the bytes that were read to find it.
pub(super) struct TableHeader {
    pub at: usize,
    pub line: u64,
    pub delimiter: u8,
    /// Whether it is typed as `a, b, c`, so that a space is part of each delimiter.
    pub is_spaced: bool,
    /// Whether a section's name is above it.
    pub is_in_section: bool,
}

/// One line, as one delimiter splits it.
#[derive(Clone, Copy, Default)]
struct Split {
    delimiter: u8,
    /// Cells that a placeholder names.
    mentioned: usize,
    /// How many of the job's names it has.
    names: usize,
    filled: usize,
    cells: usize,
    /// Cells that are a number or a date, and those that could name a column.
    numbers: usize,
    words: usize,
    is_spaced: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    /// No section has begun.
    None,
    /// As `[Data]` or `[BCLConvert_Data]`.
    Data,
    Other,
}

struct HeaderCandidate {
    at: usize,
    number: u64,
    follows_blank: bool,
    /// Whether it is the first line of the file or of a section.
    is_first: bool,
    section: Section,
    /// The likeliest first.
    splits: Vec<Split>,
}

/// The name in a line such as `[Data]`, which a spreadsheet may have quoted and padded.
fn section_name(line: &[u8]) -> Option<&[u8]> {
    let start = line.iter().position(|byte| !b" \"".contains(byte))?;
    let end = line.iter().rposition(|byte| !is_padding(byte))?;
    let name = line.get(start..=end)?.strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii();
    let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b" _-.".contains(byte);
    (!name.first()?.is_ascii_digit() && name.iter().all(is_in_name)).then_some(name)
}

/// In a sheet that has sections, any line whose first cell is like this opens another.
pub(super) fn is_bracketed(cell: &[u8]) -> bool {
    matches!(cell.trim_ascii(), [b'[', .., b']'])
}

/// The name in a line's first cell, if that is [bracketed](is_bracketed).
fn bracketed_name(line: &[u8], delimiter: u8) -> Option<&[u8]> {
    let cell = line.split(|&byte| byte == delimiter).next()?.trim_ascii();
    let cell = cell.strip_prefix(b"\"").and_then(|cell| cell.strip_suffix(b"\"")).unwrap_or(cell);
    Some(cell.strip_prefix(b"[")?.strip_suffix(b"]")?.trim_ascii())
}

fn is_padding(byte: &u8) -> bool {
    b" \"".contains(byte) || DELIMITERS.contains(byte)
}

/// The header is the first line with all the names that the job uses, or else with the most.
pub(super) fn find(
    source: &mut impl BufRead,
    head: &mut Vec<u8>,
    name: &str,
    requirements: &RowRequirements,
) -> io::Result<Option<TableHeader>> {
    let (lines, number) = candidates(source, head, requirements)?;
    if lines.iter().any(|line| line.section != Section::None) {
        return lines.iter().max_by_key(|line| line.rank()).map(|line| line.header(name)).transpose();
    }
    let named = lines.iter().enumerate().filter(|(_, line)| line.splits[0].mentioned > 0);
    if let Some((at, line)) = named.min_by_key(|(_, line)| std::cmp::Reverse(line.splits[0].names)) {
        // One name may be a value in a row. Then all above must look like a title: narrower, or set off by an empty row.
        let best = line.splits[0];
        let is_widest = lines[..at].iter().all(|above| above.by(best.delimiter).filled < best.filled);
        if best.names < 2 && !is_widest && !line.follows_blank {
            let cause = format!(
                "this line has a name that the command uses, and line {} looks like the header\n  \
                 hint: if all above is a title, delete it or leave an empty row under it; if not, check the placeholders",
                lines[0].number
            );
            return Err(error_at(name, line.number, cause));
        }
        return line.header(name).map(Some);
    }
    // With no name to go by, a title is lines of one cell over a table of several columns.
    let wide = lines.iter().position(|line| line.splits[0].filled > 1).filter(|&at| {
        let (delimiter, below) = (lines[at].splits[0].delimiter, &lines[at + 1..]);
        !below.is_empty()
            && below.iter().filter(|line| line.by(delimiter).cells > 1).count() * 2 > below.len()
    });
    if lines.is_empty() && head.len() >= MOST_BYTES {
        return Err(error_at(name, number, "there is no header yet; delete the empty rows above it"));
    }
    let at = wide.unwrap_or(0);
    if let [line, next, ..] = &lines[at..]
        && line.may_be_title_of(next)
    {
        let cause = format!(
            "it is unclear whether this line or line {} is the header\n  \
             hint: if this is a title, delete it; if not, use one of its names in a placeholder, as in --env X={{NAME}}",
            next.number
        );
        return Err(error_at(name, line.number, cause));
    }
    lines.get(at).map(|line| line.header(name)).transpose()
}

/// The lines that could be the header, and the number of the last that was read. It reads no further into `head` than
/// it must, as the source may be a pipe.
fn candidates(
    source: &mut impl BufRead,
    head: &mut Vec<u8>,
    requirements: &RowRequirements,
) -> io::Result<(Vec<HeaderCandidate>, u64)> {
    let (mut lines, mut delimiters) = (Vec::<HeaderCandidate>::new(), DELIMITERS.to_vec());
    let (mut at, mut number, mut most_lines) = (0, 0, MOST_LINES);
    let (mut follows_blank, mut is_first, mut section) = (false, true, Section::None);
    while lines.len() < most_lines && (at < head.len() || read_more(source, head)?) {
        let (start, rest) = (at, &head[at..]);
        let text = rest.split(|byte| b"\r\n".contains(byte)).next().unwrap_or_default();
        at = head.len().min(at + text.len() + 1 + usize::from(rest[text.len()..].starts_with(b"\r\n")));
        number += 1;
        if text.iter().all(is_padding) {
            follows_blank = true;
            continue;
        }
        // Excel's way to name the delimiter.
        if let (1, [b's', b'e', b'p', b'=', delimiter]) = (number, text) {
            delimiters = vec![*delimiter];
            continue;
        }
        let mut splits =
            Vec::from_iter(delimiters.iter().map(|&delimiter| split(rest, delimiter, requirements)));
        splits.sort_by_key(|split| std::cmp::Reverse(split.rank()));
        let best = splits[0];
        let later_section = || bracketed_name(text, best.delimiter).filter(|_| section != Section::None);
        if let Some(name) = section_name(text).or_else(later_section).filter(|_| best.mentioned == 0) {
            let is_data =
                name.to_ascii_lowercase().ends_with(b"data") && !name.eq_ignore_ascii_case(b"metadata");
            section = if is_data { Section::Data } else { Section::Other };
            is_first = true;
            most_lines = MOST_LINES_IN_SECTIONS;
            continue;
        }
        let line = HeaderCandidate { at: start, number, follows_blank, is_first, section, splits };
        let (has_all, opens_data) = (best.names == requirements.names.len(), line.opens_data());
        lines.push(line);
        follows_blank = false;
        is_first = false;
        let first = lines[0].splits[0];
        let is_settled = match section {
            Section::None if requirements.mentions.is_empty() => {
                first.filled > 1 && (first.numbers != 1 || lines.len() > 1)
            }
            Section::None => has_all && best.mentioned > 0,
            _ => has_all && (opens_data || best.names > 1 && best.filled > 2),
        };
        if is_settled {
            break;
        }
    }
    Ok((lines, number))
}

/// Reads a line, and those that a quote in it reaches into. Returns whether there was one.
fn read_more(source: &mut impl BufRead, head: &mut Vec<u8>) -> io::Result<bool> {
    let start = head.len();
    for _ in 0..MOST_LINES {
        source.by_ref().take(MOST_BYTES.saturating_sub(head.len()) as u64).read_until(b'\n', head)?;
        if head[start..].iter().filter(|&&byte| byte == b'"').count().is_multiple_of(2) {
            break;
        }
    }
    Ok(head.len() > start)
}

fn split(text: &[u8], delimiter: u8, requirements: &RowRequirements) -> Split {
    let (mut parser, mut split) =
        (CsvParser::new(text, delimiter, 1), Split { delimiter, ..Split::default() });
    if let Ok(true) = parser.advance() {
        let is_spaced = |(at, cell): (usize, &[u8])| {
            cell.len() - cell.trim_ascii().len() == at.min(1) && !cell.ends_with(b" ")
        };
        split.is_spaced = parser.cells().count() > 1 && parser.cells().enumerate().all(is_spaced);
        let folded = HashSet::<_>::from_iter(parser.cells().map(|cell| fold(&String::from_utf8_lossy(cell))));
        split.names =
            requirements.names.iter().filter(|name| name.iter().any(|it| folded.contains(it))).count();
        for cell in parser.cells().map(String::from_utf8_lossy) {
            split.cells += 1;
            split.filled += usize::from(!cell.trim().is_empty());
            let (cell, has_letter) = (cell.trim(), cell.contains(char::is_alphabetic));
            let is_missing = ["na", "n/a", "nan", "null"].iter().any(|it| it.eq_ignore_ascii_case(cell));
            split.numbers += usize::from(!has_letter && cell.contains(char::is_numeric));
            split.words += usize::from(has_letter && !is_missing);
            split.mentioned += usize::from(requirements.is_mentioned(cell));
        }
    }
    split
}

impl Split {
    fn rank(&self) -> (usize, usize, usize) {
        (self.mentioned, self.filled, self.cells)
    }
}

impl HeaderCandidate {
    fn by(&self, delimiter: u8) -> Split {
        self.splits.iter().copied().find(|split| split.delimiter == delimiter).unwrap_or_default()
    }

    /// Of lines that have as many of the job's names, the header is the one that opens a section, best one of data.
    fn rank(&self) -> impl Ord + use<> {
        let (Split { names, mentioned, filled, .. }, opens_data) = (self.splits[0], self.opens_data());
        (names, opens_data, mentioned > 0, self.is_first, filled, std::cmp::Reverse(self.number))
    }

    fn opens_data(&self) -> bool {
        self.is_first && self.section == Section::Data
    }

    /// As `My study, 2026` over `sample,reads`. A header with several numbers is one of years or doses.
    fn may_be_title_of(&self, next: &Self) -> bool {
        let (own, next) = (self.splits[0], next.splits[0]);
        own.filled > 1 && own.numbers == 1 && next.words == next.filled && next.words >= own.filled
    }

    fn header(&self, name: &str) -> io::Result<TableHeader> {
        if let [one, other, ..] = self.splits[..]
            && one.cells > 1
            && one.rank() == other.rank()
        {
            let [one, other] = [one, other].map(|split| char::from(split.delimiter));
            let cause = format!(
                "it is unclear whether {one:?} or {other:?} separates the columns\n  \
                 hint: add a first line that says which, such as sep={one}"
            );
            return Err(error_at(name, self.number, cause));
        }
        let Split { delimiter, is_spaced, .. } = self.splits[0];
        Ok(TableHeader {
            at: self.at,
            line: self.number,
            delimiter,
            is_spaced,
            is_in_section: self.section != Section::None,
        })
    }
}
