//! Words that the parser refuses, with a better cause and cure than it gives.

use std::ffi::OsString;

use crate::failure::Failure;

/// `words` lack the task's command, which followed them if there `were_dashes`.
pub fn explain(complaint: String, words: &[OsString], were_dashes: bool) -> Failure {
    if let Some(failure) =
        version(&complaint, words).or_else(|| misplaced(words)).or_else(|| no_command(&complaint, words))
    {
        return failure;
    }
    let complaint = complaint.replace(", pass `--help` for usage information", "");
    let lacks_value = complaint.contains("requires an argument");
    Failure::usage(with_flag(complaint, words)).hint(match verb_with_command(words) {
        Some(verb) if !were_dashes && !lacks_value => {
            format!("put the command after --, as in: kaon {verb} -- echo hello")
        }
        Some("run" | "submit") if words.iter().any(|word| word == "-P" || word == "-k") => {
            "the -P of xargs is -j here, and the -k of parallel is --keep-order".into()
        }
        _ => "add --help to see what this command takes".into(),
    })
}

/// `parents` are the words before it, each after a space.
pub fn unknown_command(word: &str, parents: &str) -> Failure {
    Failure::usage(format!("there is no command `{word}`")).hint(format!("`kaon{parents} --help` lists them"))
}

fn version(complaint: &str, words: &[OsString]) -> Option<Failure> {
    let is_asked = ["`--version`", "`-V`"].iter().any(|flag| complaint.starts_with(flag));
    (is_asked || words == ["version"])
        .then(|| Failure::usage("only kaon itself has a version").hint("write: kaon --version"))
}

/// For a word that stands where a command should.
fn no_command(complaint: &str, words: &[OsString]) -> Option<Failure> {
    if let Some(flag) = words.first()?.to_str().filter(|word| word.starts_with('-')) {
        let failure = Failure::usage(format!("`{flag}` is not expected before a command"));
        return Some(failure.hint("flags follow the command, as in: kaon jobs --access FILE"));
    }
    let (word, _) = complaint.strip_prefix("expected `COMMAND ...`, got `")?.rsplit_once("`. ")?;
    let before = words.iter().take_while(|it| *it != word).map(|it| format!(" {}", it.to_string_lossy()));
    Some(unknown_command(word, &String::from_iter(before)))
}

/// How the words begin, if a task's command follows them.
pub fn verb_with_command(words: &[OsString]) -> Option<&'static str> {
    match words {
        [verb, ..] if verb == "run" => Some("run"),
        [verb, ..] if verb == "submit" => Some("submit"),
        [noun, verb, ..] if noun == "service" && verb == "start" => Some("service start NAME"),
        _ => None,
    }
}

/// For a word that belongs elsewhere, bpaf would suggest a flag that only looks like it.
fn misplaced(words: &[OsString]) -> Option<Failure> {
    let verb = verb_with_command(words)?;
    let words = Vec::from_iter(words.iter().map(|word| word.to_string_lossy()));
    // Without `--`, later words may be the flags of a task's command.
    let is_value = |at: usize| words[at].starts_with('-') || words[at - 1].starts_with('-');
    let start = verb.split(' ').count();
    let end = (start..words.len()).find(|&at| !is_value(at)).map_or(words.len(), |at| at + 1);
    (start..end).find_map(|at| {
        let word = words[at].split('=').next()?;
        let cure: String = match (verb, word) {
            (_, "--gpu" | "--gpus" | "--gres") => "ask for GPUs as in --resource gpu=1".into(),
            ("submit", "--joblog" | "--resume") => {
                "only `kaon run` takes it; the master keeps a submitted job's results, for `kaon results` and `kaon retry`".into()
            }
            ("submit", "--keep-order" | "--tag" | "--direct" | "--local" | "--trace" | "--no-stdin") => "only `kaon run` takes it".into(),
            ("service start NAME", "--count" | "--array" | "--each-agent" | "-j") => "a service has --instances".into(),
            ("service start NAME", "--name") => "its name follows `start`".into(),
            ("service start NAME", "--timeout" | "--retries" | "--max-failures" | "--at-most-once") => {
                "a service is restarted for ever; see --backoff and the --health flags".into()
            }
            ("service start NAME", "--after") => "only `kaon run` and `kaon submit` take it".into(),
            ("run", "--file") => "a graph goes to `kaon submit --file`; for a task on each line, use --lines".into(),
            ("run" | "submit", _) if word.ends_with(".toml") && !is_value(at) => {
                format!("for a graph, write: kaon submit --file {word}")
            }
            _ => return None,
        };
        Some(Failure::usage(format!("`{word}` is not expected here")).hint(cure))
    })
}

/// bpaf quotes a value that it can't parse, and doesn't say whose it is.
fn with_flag(complaint: String, words: &[OsString]) -> String {
    let Some((value, cure)) =
        complaint.strip_prefix("couldn't parse `").and_then(|rest| rest.rsplit_once("`: "))
    else {
        return complaint;
    };
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
    let mut flags =
        words.iter().enumerate().filter(|(_, word)| word.starts_with('-')).filter_map(|(at, word)| {
            let joined = word.strip_suffix(value).filter(|flag| flag.ends_with('=') || flag.len() == 2);
            words.get(at + 1).filter(|next| *next == value).map(|_| &**word).or(joined)
        });
    match (flags.next(), flags.next()) {
        (Some(flag), None) => format!("{} can't be `{value}`: {cure}", flag.trim_end_matches('=')),
        _ => complaint.clone(),
    }
}
