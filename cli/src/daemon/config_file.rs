//! A daemon's `--config` file. Each key becomes a flag for the daemon's own parser, so keys and flags can't drift
//! apart.

use std::ffi::OsString;
use std::path::Path;

use bpaf::{OptionParser, ParseFailure, Parser};
use kaon_runtime::state::{self, TomlEntry};
use toml::Value;

use crate::failure::Failure;
use crate::flags::help::{self, HelpPage};

/// Parses the command line again, with the file's keys in place of the flags that it lacks.
pub fn merge_with_flags<T: 'static>(file: &Path, parser: impl Parser<T> + 'static) -> Result<T, Failure> {
    merge(file, &parser.to_options()).map(|(merged, _)| merged)
}

/// The same. It also returns the words that it has parsed.
pub fn merge<T>(file: &Path, parser: &OptionParser<T>) -> Result<(T, Vec<OsString>), Failure> {
    let entries = state::read_entries(file)
        .map_err(|error| Failure::usage(format!("can't use the config file {error}")))?;
    reject_daemon_files(file, &entries)?;
    let (flags, given) = (LongFlag::all_of(parser), Vec::from_iter(std::env::args_os().skip(2)));
    let mut words = given.clone();
    for TomlEntry { line, key, value } in &entries {
        let at_line = |fault: String| Failure::usage(format!("{}, line {line}: {fault}", file.display()));
        let Some(flag) = flags.iter().find(|flag| flag.name == *key) else {
            return Err(
                at_line(format!("unknown key {key:?}")).hint(hint_for_unknown_key(key, value, &flags))
            );
        };
        let bad_value = |hint| at_line(format!("bad value for `{key}`")).hint(hint);
        let own = flag.words(value, file).map_err(bad_value)?;
        // Every flag has a default, so each can be tried alone.
        parse(parser, &own).map_err(|message| bad_value(hint_in(&message)))?;
        if !given.iter().any(|word| flag.is_set_by(word)) {
            words.extend(own);
        }
    }
    let merged =
        parse(parser, &words).map_err(|message| Failure::usage(format!("{}: {message}", file.display())))?;
    Ok((merged, words))
}

/// Rejects access files and state files. They are TOML too, and are easily mistaken for a config file.
fn reject_daemon_files(file: &Path, entries: &[TomlEntry]) -> Result<(), Failure> {
    let has = |keys: &[&str]| entries.iter().any(|entry| keys.contains(&&*entry.key));
    let (kind, hint) = if has(&["masters", "certificate"]) {
        ("an access file", "give it to an agent with --access, or name it in a config file as `access`")
    } else if has(&["tls"]) {
        ("a daemon's own state", "give its directory as --state-dir")
    } else {
        return Ok(());
    };
    Err(Failure::usage(format!("{} is {kind}, and not a config file", file.display())).hint(hint))
}

pub fn parse<T>(parser: &OptionParser<T>, words: &[OsString]) -> Result<T, String> {
    parser.run_inner(words).map_err(|failure| match failure {
        ParseFailure::Stdout(text, _) | ParseFailure::Stderr(text) => help::unwrapped(&text),
        ParseFailure::Completion(text) => text,
    })
}

/// The part of bpaf's message that follows the bad value.
fn hint_in(message: &str) -> String {
    match message.rsplit_once("`: ") {
        Some((_, hint)) => hint.trim_end().into(),
        None if message.contains("multiple times") => "give one value, and not a list".into(),
        None => message.trim_end().into(),
    }
}

fn hint_for_unknown_key(key: &str, value: &Value, flags: &[LongFlag]) -> String {
    let scored = flags.iter().map(|flag| (strsim::jaro_winkler(&key.to_lowercase(), &flag.name), &flag.name));
    match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        _ if value.is_table() => "a config file has no sections: put every key at the top".into(),
        Some((0.8.., name)) => format!("did you mean `{name}`?"),
        _ => format!("the keys are {}", Vec::from_iter(flags.iter().map(|flag| &*flag.name)).join(", ")),
    }
}

/// A long flag.
struct LongFlag {
    name: String,
    /// The name of its value in the help, such as `FILE`. A switch has none.
    metavar: Option<String>,
}

impl LongFlag {
    /// The flags that a config file may set.
    fn all_of<T>(parser: &OptionParser<T>) -> Vec<Self> {
        let help = HelpPage::of(parser, &[""; 0]);
        let flags = help.arguments().filter_map(|item| {
            let (_, long) = item.term.split_once("--")?;
            Some(match long.split_once('=') {
                Some((name, metavar)) => Self { name: name.into(), metavar: Some(metavar.into()) },
                None => Self { name: long.into(), metavar: None },
            })
        });
        flags.filter(|flag| !["help", "config"].contains(&&*flag.name)).collect()
    }

    fn is_set_by(&self, word: &OsString) -> bool {
        word.to_string_lossy().strip_prefix("--").and_then(|rest| rest.split('=').next()) == Some(&self.name)
    }

    /// The command-line words that set this flag to `value`. The error is a hint.
    fn words(&self, value: &Value, file: &Path) -> Result<Vec<OsString>, String> {
        match (&self.metavar, value) {
            (None, Value::Boolean(true)) => Ok(vec![format!("--{}", self.name).into()]),
            (None, Value::Boolean(false)) => Ok(Vec::new()),
            (None, _) => Err("give true or false, without quotes".into()),
            (Some(metavar), Value::Array(values)) => {
                values.iter().map(|value| self.word(metavar, value, file)).collect()
            }
            (Some(metavar), value) => Ok(vec![self.word(metavar, value, file)?]),
        }
    }

    fn word(&self, metavar: &str, value: &Value, file: &Path) -> Result<OsString, String> {
        let text = match value {
            Value::String(text) if !text.is_empty() => text.clone(),
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => number.to_string(),
            _ => return Err(format!("write it as {} = \"{metavar}\"", self.name)),
        };
        let mut word = OsString::from(format!("--{}=", self.name));
        match metavar {
            "FILE" | "DIR" if text.starts_with('~') => {
                return Err("write the path out: only a shell expands ~".into());
            }
            "FILE" | "DIR" => word.push(file.with_file_name("").join(text)),
            _ => word.push(text),
        }
        Ok(word)
    }
}
