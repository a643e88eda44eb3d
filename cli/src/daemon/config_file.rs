//! A daemon's `--config` file. Its keys become flags for the daemon's own parser, which alone knows what there is.

use std::ffi::OsString;
use std::path::Path;

use bpaf::{OptionParser, ParseFailure, Parser};
use kaon_runtime::state::{self, Entry};
use toml::Value;

use crate::failure::Failure;

/// Wide enough for bpaf to break no line.
const WIDTH: usize = u16::MAX as usize;

/// Parses this process's flags again, with the file's keys for those that are absent.
pub fn beneath_flags<T: 'static>(file: &Path, parser: impl Parser<T> + 'static) -> Result<T, Failure> {
    let parser = parser.to_options();
    let entries = state::read_entries(file)
        .map_err(|error| Failure::usage(format!("can't use the config file {error}")))?;
    refuse_secrets(file, &entries)?;
    let (flags, given) = (Flag::all_of(&parser), Vec::from_iter(std::env::args_os().skip(2)));
    let mut words = given.clone();
    for Entry { line, key, value } in &entries {
        let at_line = |fault: String| Failure::usage(format!("{}, line {line}: {fault}", file.display()));
        let Some(flag) = flags.iter().find(|flag| flag.name == *key) else {
            return Err(at_line(format!("unknown key {key:?}")).hint(nearest(key, value, &flags)));
        };
        let bad_value = |cure| at_line(format!("bad value for `{key}`")).hint(cure);
        let own = flag.words(value, file).map_err(bad_value)?;
        // Every flag has a default, so each can be tried alone.
        parse(&parser, &own).map_err(|complaint| bad_value(cure_in(&complaint)))?;
        if !given.iter().any(|word| flag.is_set_by(word)) {
            words.extend(own);
        }
    }
    parse(&parser, &words).map_err(|complaint| Failure::usage(format!("{}: {complaint}", file.display())))
}

/// The files that daemons write are TOML too, and have similar names.
fn refuse_secrets(file: &Path, entries: &[Entry]) -> Result<(), Failure> {
    let has = |keys: &[&str]| entries.iter().any(|entry| keys.contains(&&*entry.key));
    let (kind, cure) = if has(&["masters", "certificate"]) {
        ("an access file", "give it to an agent with --access, or name it in a config file as `access`")
    } else if has(&["tls"]) {
        ("a daemon's own state", "give its directory as --state-dir")
    } else {
        return Ok(());
    };
    Err(Failure::usage(format!("{} is {kind}, and not a config file", file.display())).hint(cure))
}

fn parse<T>(parser: &OptionParser<T>, words: &[OsString]) -> Result<T, String> {
    parser.run_inner(words).map_err(|failure| match failure {
        ParseFailure::Stdout(text, _) | ParseFailure::Stderr(text) => format!("{text:WIDTH$}"),
        ParseFailure::Completion(text) => text,
    })
}

/// What bpaf's complaint says beyond the value.
fn cure_in(complaint: &str) -> String {
    match complaint.rsplit_once("`: ") {
        Some((_, cure)) => cure.trim_end().into(),
        None if complaint.contains("multiple times") => "give one value, and not a list".into(),
        None => complaint.trim_end().into(),
    }
}

fn nearest(key: &str, value: &Value, flags: &[Flag]) -> String {
    let scored = flags.iter().map(|flag| (strsim::jaro_winkler(&key.to_lowercase(), &flag.name), &flag.name));
    match scored.max_by(|one, other| one.0.total_cmp(&other.0)) {
        _ if value.is_table() => "a config file has no sections: put every key at the top".into(),
        Some((0.8.., name)) => format!("did you mean `{name}`?"),
        _ => format!("the keys are {}", Vec::from_iter(flags.iter().map(|flag| &*flag.name)).join(", ")),
    }
}

/// A long flag.
struct Flag {
    name: String,
    /// What the help calls its value. A switch has none.
    metavar: Option<String>,
}

impl Flag {
    /// The help is the only list of a parser's flags that bpaf gives out.
    fn all_of<T>(parser: &OptionParser<T>) -> Vec<Self> {
        let help = parse(parser, &["--help".into()]).err().unwrap_or_default();
        let flags = help.lines().filter(|line| line.trim_start().starts_with('-')).filter_map(|line| {
            let usage = line.split_whitespace().find_map(|word| word.strip_prefix("--"))?;
            let (name, metavar) = usage.split_once('=').map_or((usage, None), |(name, it)| (name, Some(it)));
            Some(Self { name: name.into(), metavar: metavar.map(|it| it.trim_matches(['<', '>']).into()) })
        });
        flags.filter(|flag| !["help", "config"].contains(&&*flag.name)).collect()
    }

    fn is_set_by(&self, word: &OsString) -> bool {
        word.to_string_lossy().strip_prefix("--").and_then(|rest| rest.split('=').next()) == Some(&self.name)
    }

    /// The words that give it this value. The error is the cure.
    fn words(&self, value: &Value, file: &Path) -> Result<Vec<OsString>, String> {
        match (&self.metavar, value) {
            (None, Value::Boolean(is_on)) => {
                Ok(Vec::from_iter(is_on.then(|| format!("--{}", self.name).into())))
            }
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
                return Err("write the path out: ~ is a shell's".into());
            }
            "FILE" | "DIR" => word.push(file.with_file_name("").join(text)),
            _ => word.push(text),
        }
        Ok(word)
    }
}
