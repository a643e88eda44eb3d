//! Keeps a single task's live stdout from being printed twice. The task may run again because its agent was lost or it
//! was evicted, and then what it repeats is skipped.

use crc32fast::Hasher;

/// How much of the start is kept, so that an attempt with other output is noticed at once.
const HEAD_BYTES: usize = 64 << 10;

/// What to do with a piece of stdout.
#[derive(Debug, PartialEq, Eq)]
pub enum RepeatAction {
    /// Hold it back: so far it may repeat what was printed.
    Hold,
    /// Drop what was held, and print the piece from this offset.
    PrintFrom(usize),
    /// This attempt's output differs. Print what was held, and the piece.
    Differs,
}

#[derive(Default)]
struct Checksum {
    bytes: u64,
    crc: Hasher,
    head: Vec<u8>,
}

impl Checksum {
    fn add(&mut self, piece: &[u8]) {
        self.bytes += piece.len() as u64;
        self.crc.update(piece);
        self.head.extend_from_slice(&piece[..piece.len().min(HEAD_BYTES - self.head.len())]);
    }
}

#[derive(Default)]
pub struct LiveStdout {
    /// The current attempt's output.
    current: Checksum,
    /// What earlier attempts printed, until the current one has got as far.
    printed: Option<Checksum>,
}

impl LiveStdout {
    pub fn on_new_attempt(&mut self) {
        let last = std::mem::take(&mut self.current);
        self.printed = self.printed.take().or((last.bytes > 0).then_some(last));
    }

    /// Whether the current attempt has printed less than an earlier one.
    pub fn is_behind(&self) -> bool {
        self.printed.is_some()
    }

    pub fn on_piece(&mut self, piece: &[u8]) -> RepeatAction {
        let Some(printed) = self.printed.take() else {
            self.current.add(piece);
            return RepeatAction::PrintFrom(0);
        };
        let repeated = (printed.bytes - self.current.bytes).min(piece.len() as u64) as usize;
        self.current.add(&piece[..repeated]);
        let verdict = if !printed.head.starts_with(&self.current.head) {
            RepeatAction::Differs
        } else if self.current.bytes < printed.bytes {
            self.printed = Some(printed);
            RepeatAction::Hold
        } else if self.current.crc.clone().finalize() == printed.crc.finalize() {
            RepeatAction::PrintFrom(repeated)
        } else {
            RepeatAction::Differs
        };
        self.current.add(&piece[repeated..]);
        verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(printed: &[u8]) -> LiveStdout {
        let mut stdout = LiveStdout::default();
        stdout.on_piece(printed);
        stdout.on_new_attempt();
        stdout
    }

    #[test]
    fn a_repeat_is_printed_from_where_the_longest_attempt_stopped() {
        let mut stdout = after(b"abcd");
        assert_eq!(stdout.on_piece(b"ab"), RepeatAction::Hold);
        stdout.on_new_attempt();
        let verdicts = [&b"abc"[..], b"def", b"g"].map(|piece| stdout.on_piece(piece));
        assert_eq!(verdicts, [RepeatAction::Hold, RepeatAction::PrintFrom(1), RepeatAction::PrintFrom(0)]);
    }

    #[test]
    fn different_output_is_noticed_early_or_late() {
        assert_eq!(after(b"abcd").on_piece(b"ax"), RepeatAction::Differs);
        let long = |last| [vec![0; HEAD_BYTES], vec![last]].concat();
        assert_eq!(after(&long(1)).on_piece(&long(2)), RepeatAction::Differs);
    }
}
