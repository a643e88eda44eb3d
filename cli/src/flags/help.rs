//! Requests for help, where bpaf would miss one or answer the wrong one.

use std::ffi::OsString;

use bpaf::{Doc, OptionParser, ParseFailure};

use crate::failure::Failure;
use crate::flags::errors::unknown_command;

/// Turns `help` into `--help`, where it stands in a command's place.
pub fn make_flag<T>(words: &mut Vec<OsString>, parser: &OptionParser<T>) {
    let is_command = |&at: &usize| lists_commands(&page(&words[..at], parser));
    if let Some(at) = words.iter().take(2).position(|word| word == "help").filter(is_command) {
        words.remove(at);
        words.retain(|word| word != "help");
        words.push("--help".into());
    }
}

/// Asked about a command that it doesn't know, bpaf gives the page of the one above.
pub fn check_commands<T>(words: &[OsString], parser: &OptionParser<T>) -> Result<(), Failure> {
    let mut parents = String::new();
    for (at, word) in words.iter().map(|word| word.to_string_lossy()).enumerate() {
        let above = page(&words[..at], parser);
        if word.starts_with('-') || !lists_commands(&above) {
            break;
        } else if page(&words[..=at], parser) == above {
            return Err(unknown_command(&word, &parents));
        }
        parents = format!("{parents} {word}");
    }
    Ok(())
}

fn page<T>(path: &[OsString], parser: &OptionParser<T>) -> String {
    match parser.run_inner(&[path, &["--help".into()]].concat()[..]) {
        Err(ParseFailure::Stdout(page, _)) => page.to_string(),
        _ => String::new(),
    }
}

fn lists_commands(page: &str) -> bool {
    page.contains("Available commands:")
}

/// A page or an error of bpaf's, with no line wrapped.
pub fn unwrapped(text: &Doc) -> String {
    format!("{text:0$}", usize::from(u16::MAX))
}
