//! Parsers for the values of flags. Each error says what to give instead, and bpaf adds the value that was given.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use kaon_client::Variable;
pub use kaon_client::values::{count, duration, port, priority, ranges, size, volume};
use kaon_runtime::cores::MOST_SHARDS;

pub fn positive(text: String) -> Result<u64, &'static str> {
    count(text).ok().filter(|&count| count > 0).ok_or("give a whole number of at least 1")
}

/// A number of tasks at once. It also sets an embedded agent's cpus, so it has the same upper limit.
pub fn parallelism(text: String) -> Result<u32, &'static str> {
    text.parse().ok().filter(|tasks| (1..=1_000_000).contains(tasks)).ok_or("give a number from 1 to 1000000")
}

pub fn shards(text: String) -> Result<usize, String> {
    let valid = text.parse().ok().filter(|shards| (1..=MOST_SHARDS).contains(shards));
    valid.ok_or_else(|| format!("give a number of shards from 1 to {MOST_SHARDS}"))
}

pub fn agent_name(text: String) -> Result<String, &'static str> {
    let valid = Some(text).filter(|name| kaon_schema::is_agent_name(name));
    valid.ok_or("use 1 to 128 letters, digits, dots, dashes and underscores")
}

pub fn variable(text: OsString) -> Variable {
    let mut parts =
        text.as_bytes().splitn(2, |&byte| byte == b'=').map(|part| OsStr::from_bytes(part).to_owned());
    Variable { name: parts.next().unwrap_or_default(), value: parts.next() }
}

pub fn file_to_write(path: PathBuf) -> Result<PathBuf, &'static str> {
    if path.as_os_str() == "-" { Err("name a file, or /dev/stdout") } else { Ok(path) }
}

pub fn need(text: String) -> Result<(kaon_client::Kind, u32), &'static str> {
    kaon_client::Named::parse_need(&text)
}
