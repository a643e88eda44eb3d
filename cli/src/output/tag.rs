//! `--tag`: starts each line of output with its task's input and a tab, as GNU parallel does.

use kaon_client::Stream;

use crate::failure::Failure;
use crate::output::sink::{Sink, escape_control};

/// Writes the output of one task.
pub struct Tagger {
    tag: String,
    /// For each stream, whether its last line lacks a newline.
    is_mid_line: [bool; 2],
}

impl Tagger {
    /// A task with no input is tagged with its index. In a graph, the step's name comes first.
    pub fn new(step: Option<&str>, index: u64, input: Option<&[u8]>) -> Self {
        let own =
            input.map_or_else(|| index.to_string(), |input| escape_control(&String::from_utf8_lossy(input)));
        let step = step.map(|step| escape_control(step) + " ").unwrap_or_default();
        Self { tag: format!("{step}{own}\t"), is_mid_line: [false; 2] }
    }

    pub fn write(&mut self, stream: Stream, bytes: &[u8], sink: &mut Sink) -> Result<(), Failure> {
        for line in bytes.split_inclusive(|&byte| byte == b'\n') {
            if !std::mem::replace(&mut self.is_mid_line[stream as usize], !line.ends_with(b"\n")) {
                sink.write(stream, self.tag.as_bytes())?;
            }
            sink.write(stream, line)?;
        }
        Ok(())
    }

    /// Finishes the lines that lack a newline, so that the next tag starts a line.
    pub fn end_lines(&mut self, sink: &mut Sink) -> Result<(), Failure> {
        for stream in [Stream::Stdout, Stream::Stderr] {
            if std::mem::take(&mut self.is_mid_line[stream as usize]) {
                sink.write(stream, b"\n")?;
            }
        }
        Ok(())
    }
}

/// Rejects `--tag` together with `--json`.
pub fn check(is_tagged: bool, is_json: bool) -> Result<(), Failure> {
    if is_tagged && is_json {
        return Err(
            Failure::usage("--tag is for plain output, and --json names each task already").hint("give one")
        );
    }
    Ok(())
}
