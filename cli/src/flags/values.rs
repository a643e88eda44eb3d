//! Parsers for the values of flags. Each error says what to give instead, and bpaf adds the value that was given.

use std::path::PathBuf;

pub use kaon_client::values::{count, duration, format_duration, parallelism, positive, ranges, size};
use kaon_runtime::cores::MAX_SHARDS;

pub fn shards(text: String) -> Result<usize, String> {
    let valid = text.parse().ok().filter(|shards| (1..=MAX_SHARDS).contains(shards));
    valid.ok_or_else(|| format!("give a number of shards from 1 to {MAX_SHARDS}"))
}

pub fn agent_name(text: String) -> Result<String, &'static str> {
    let valid = Some(text).filter(|name| kaon_schema::is_agent_name(name));
    valid.ok_or("use 1 to 128 letters, digits, dots, dashes and underscores")
}

pub fn file_to_write(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.as_os_str() == "-" { Err("name a file, or /dev/stdout") } else { Ok(path) }
}
