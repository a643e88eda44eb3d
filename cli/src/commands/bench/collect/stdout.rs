//! Parts a runner's stdout into what the commands printed, and the answer after the marker.

#[derive(Default)]
pub struct RunnerStdout {
    /// Before the marker, what may be its start. After it, the answer.
    held: Vec<u8>,
    has_marker: bool,
}

impl RunnerStdout {
    /// Returns the bytes that are now known to be the commands'.
    pub fn take(&mut self, bytes: &[u8], marker: &[u8]) -> Vec<u8> {
        self.held.extend_from_slice(bytes);
        if self.has_marker {
            return Vec::new();
        }
        let may_start = |at: &usize| self.held[*at..].iter().zip(marker).all(|(held, wanted)| held == wanted);
        let start = (0..self.held.len()).find(may_start).unwrap_or(self.held.len());
        let printed = Vec::from_iter(self.held.drain(..start));
        if self.held.len() >= marker.len() {
            self.held.drain(..marker.len());
            self.has_marker = true;
        }
        printed
    }

    pub fn answer(&self) -> Option<&[u8]> {
        self.has_marker.then_some(&self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_parts_are_the_same_however_the_bytes_arrive(printed in "[\0ka]{0,20}", size in 1..9usize) {
            let (all, mut stdout) = (format!("{printed}\0kaon{{}}"), RunnerStdout::default());
            let passed = Vec::from_iter(all.as_bytes().chunks(size).flat_map(|chunk| stdout.take(chunk, b"\0kaon")));
            prop_assert_eq!((&passed[..], stdout.answer()), (printed.as_bytes(), Some(&b"{}"[..])));
        }
    }
}
