//! Text files as editors save them.

use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

const BYTE_ORDER_MARKS: [&[u8]; 3] = [b"\xEF\xBB\xBF", b"\xFF\xFE", b"\xFE\xFF"];

/// Drops a byte-order mark, and turns UTF-16 that has one into UTF-8. All other bytes pass as they are.
pub fn decoded<'a>(mut source: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    // Reads no further than a mark could reach, so that a short first line on a pipe isn't held back.
    let mut start = Vec::new();
    while BYTE_ORDER_MARKS.iter().any(|mark| mark.len() > start.len() && mark.starts_with(&start)) {
        if source.by_ref().take(1).read_to_end(&mut start)? == 0 {
            break;
        }
    }
    Ok(match BYTE_ORDER_MARKS.iter().position(|mark| *mark == start) {
        None => Box::new(Cursor::new(start).chain(source)),
        Some(0) => Box::new(source),
        Some(_) => Box::new(DecodeReaderBytesBuilder::new().build(Cursor::new(start).chain(source))),
    })
}
