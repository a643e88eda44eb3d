//! Tells gzip and zstd by their first bytes, since media types are often wrong or absent.

use std::io::{self, BufReader, Cursor, Read};

use crate::ImageFault;

pub(crate) const BUFFER_BYTES: usize = 128 << 10;

/// The plain bytes of `source`, and whether they were compressed.
pub(crate) fn decompress<'a>(mut source: impl Read + 'a) -> io::Result<(Box<dyn Read + 'a>, bool)> {
    let mut start = Vec::new();
    source.by_ref().take(10).read_to_end(&mut start)?;
    let whole = BufReader::with_capacity(BUFFER_BYTES, Cursor::new(start.clone()).chain(source));
    let unsupported = |name| {
        io::Error::other(ImageFault::Unsupported(format!(
            "it is compressed with {name}; use gzip or zstd instead"
        )))
    };
    let decoder: Box<dyn Read> = match start[..] {
        [0x1f, 0x8b, 8, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // The second is a skippable frame, which may come first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => return Err(unsupported("xz")),
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => return Err(unsupported("bzip2")),
        _ => return Ok((Box::new(whole), false)),
    };
    Ok((Box::new(BufReader::with_capacity(BUFFER_BYTES, decoder)), true))
}
