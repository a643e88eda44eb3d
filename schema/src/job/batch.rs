//! A batch: one input that holds several lines. A NUL ends each, which no other input holds.

/// Whether an input is a batch.
pub fn is_batch(input: &[u8]) -> bool {
    input.last() == Some(&0)
}

/// The lines of a batch. Any other input is one line.
pub fn lines_of_batch(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    input.strip_suffix(b"\0").unwrap_or(input).split(|&byte| byte == 0)
}
