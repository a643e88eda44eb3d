//! Counts instructions with valgrind's cachegrind, on hosts that have no hardware counters.

use std::ffi::OsString;
use std::path::Path;
use std::{fs, io};

pub const PROGRAM: &str = "valgrind";

/// The words that go before a command. Each of its processes writes a file into the folder.
pub fn prefix(folder: &Path) -> Vec<OsString> {
    let words = "--tool=cachegrind --cache-sim=no --branch-sim=no --trace-children=yes --vgdb=no --read-inline-info=no -q";
    let file = |flag: &str, name: &str| OsString::from_iter([flag.as_ref(), folder.join(name).as_os_str()]);
    let files = [file("--cachegrind-out-file=", "counts.%p"), file("--log-file=", "log.%p")];
    [PROGRAM].into_iter().chain(words.split(' ')).map(OsString::from).chain(files).collect()
}

/// The instructions of all those processes.
pub fn total(folder: &Path) -> io::Result<u64> {
    let mut total = 0;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().starts_with(b"counts.") {
            let counts = fs::read(entry.path())?;
            let counts = String::from_utf8_lossy(&counts);
            let summary = counts.lines().rev().find_map(|line| line.strip_prefix("summary:"));
            total += summary.and_then(|it| it.split_whitespace().next()?.parse::<u64>().ok()).unwrap_or(0);
        }
    }
    if total == 0 { Err(io::Error::other("cachegrind wrote no counts")) } else { Ok(total) }
}

/// What valgrind itself has said, such as that it doesn't know an instruction.
pub fn log(folder: &Path) -> String {
    let files = fs::read_dir(folder).into_iter().flatten().flatten();
    let logs = files.filter(|it| it.file_name().as_encoded_bytes().starts_with(b"log."));
    let text = String::from_iter(logs.filter_map(|it| fs::read_to_string(it.path()).ok()));
    // Lines that start with dashes are remarks on the caches, which aren't simulated.
    text.lines().filter(|line| !line.starts_with("--")).take(20).flat_map(|line| [line, "\n"]).collect()
}
