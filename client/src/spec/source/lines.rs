//! Inputs from the lines of a file.

use std::io::{self, BufRead, BufReader, Read};

use kaon_schema::limits;

use super::file::{Bytes, InputStream, error_at};

pub(super) const ONLY_CARRIAGE_RETURNS: &str = "it has carriage returns and no line feed, so it is unclear where lines end\n  \
    hint: save it with Unix or Windows line ends";

const READ_BYTES: usize = 64 << 10;
const _: () = assert!(READ_BYTES < limits::INPUT_BYTES);

/// The non-empty lines of a file, without their ends.
pub(super) struct Lines {
    reader: BufReader<Bytes>,
    name: String,
    nul: bool,
    number: u64,
}

impl Lines {
    pub fn new(source: impl Read + Send + 'static, name: String, nul: bool) -> Self {
        Self { reader: BufReader::with_capacity(READ_BYTES, Box::new(source)), name, nul, number: 0 }
    }

    /// What `convert` makes of each line, if anything. Its error gets the line's number.
    pub fn converted(
        mut self,
        mut convert: impl FnMut(Vec<u8>) -> Result<Option<Vec<u8>>, String> + Send + 'static,
    ) -> InputStream {
        Box::new(std::iter::from_fn(move || {
            loop {
                let line = self.next()?;
                let record = line
                    .and_then(|line| convert(line).map_err(|cause| error_at(&self.name, self.number, cause)));
                if let Some(record) = record.transpose() {
                    return Some(record);
                }
            }
        }))
    }

    /// Puts the next line in `line`, and returns whether there is one. Reusing `line` saves an allocation.
    pub fn next_into(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        loop {
            line.clear();
            let has_line = self.read_line(line).map_err(|error| error_at(&self.name, self.number, error))?;
            if !has_line || !line.is_empty() {
                return Ok(has_line);
            }
        }
    }

    /// Passes over the whole lines that have been read ahead, if none of them has a fault.
    pub fn skip_sound_lines(&mut self) {
        let (ahead, end) = (self.reader.buffer(), if self.nul { 0 } else { b'\n' });
        // All of them together are shorter than a line may be.
        let whole = &ahead[..memchr::memrchr(end, ahead).map_or(0, |at| at + 1)];
        if self.nul || memchr::memchr(0, whole).is_none() {
            self.number += memchr::memchr_iter(end, whole).count() as u64;
            self.reader.consume(whole.len());
        }
    }

    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        // Looking for a byte-order mark can block, so it waits for the first line to be wanted.
        if self.number == 0 && !self.nul {
            let source = std::mem::replace(self.reader.get_mut(), Box::new(io::empty()));
            *self.reader.get_mut() = kaon_runtime::text::decoded(source)?;
        }
        self.number += 1;
        let end = if self.nul { 0 } else { b'\n' };
        if self.reader.by_ref().take(limits::INPUT_BYTES as u64 + 2).read_until(end, line)? == 0 {
            return Ok(false);
        }
        let is_ended = line.pop_if(|byte| *byte == end).is_some();
        line.pop_if(|byte| *byte == b'\r' && !self.nul);
        let cause = if line.contains(&0) {
            "it holds a NUL byte\n  hint: for the output of find -print0, add -0; for UTF-16, save the file as UTF-8"
        } else if !self.nul && !is_ended && self.number == 1 && line.contains(&b'\r') {
            ONLY_CARRIAGE_RETURNS
        } else {
            return kaon_schema::check_input(line).map(|()| true).map_err(io::Error::other);
        };
        Err(io::Error::other(cause))
    }
}

impl Iterator for Lines {
    type Item = io::Result<Vec<u8>>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut line = Vec::new();
        self.next_into(&mut line).map(|has_line| has_line.then_some(line)).transpose()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read(bytes: impl Into<Vec<u8>>, nul: bool) -> Result<Vec<Vec<u8>>, String> {
        Lines::new(io::Cursor::new(bytes.into()), "in".into(), nul)
            .collect::<io::Result<_>>()
            .map_err(|it| it.to_string())
    }

    proptest! {
        #[test]
        fn a_file_reads_the_same_however_it_was_saved(lines in prop::collection::vec("[ a-c'\"é€\t]{0,5}", 0..6)) {
            let wanted: Vec<_> = lines.iter().filter(|line| !line.is_empty()).map(|line| line.clone().into_bytes()).collect();
            let windows = format!("\u{feff}{}\r\n", lines.join("\r\n"));
            let little: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = windows.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for saved in [lines.join("\n").into_bytes(), windows.into_bytes(), little, big] {
                prop_assert_eq!(read(saved, false), Ok(wanted.clone()));
            }
        }
    }

    #[test]
    fn nul_separated_inputs_keep_every_other_byte() {
        assert_eq!(read(b"\xFF\xFEa\r\n\0\0b\r", true).unwrap(), [&b"\xFF\xFEa\r\n"[..], b"b\r"]);
    }

    #[test]
    fn the_longest_line_passes_and_one_more_byte_is_refused_by_line_number() {
        let longest = "x".repeat(limits::INPUT_BYTES);
        assert_eq!(read(format!("{longest}\r\nb"), false).unwrap().len(), 2);
        assert!(read(format!("a\n\n{longest}x\n"), false).unwrap_err().starts_with("in, line 3: "));
    }

    #[test]
    fn skipping_passes_no_fault_and_keeps_the_line_numbers() {
        for fault in ["\0".into(), "x".repeat(limits::INPUT_BYTES + 1)] {
            let text = format!("{0}{fault}\n{0}", "a\n".repeat(100_000));
            let mut lines = Lines::new(io::Cursor::new(text), "in".into(), false);
            let mut next = || {
                lines.skip_sound_lines();
                lines.next()
            };
            let error = std::iter::from_fn(&mut next).find_map(Result::err).unwrap();
            assert!(error.to_string().starts_with("in, line 100001: "), "{error}");
        }
    }

    #[test]
    fn unclear_line_ends_are_named() {
        assert!(read("a\rb\r", false).unwrap_err().contains("carriage returns"));
        assert!(read("a\0b\0", false).unwrap_err().contains("-0"));
    }
}
