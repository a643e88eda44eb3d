//! Rewrites the forms of flags that the parser doesn't know: those with an optional value, or with several.

use std::ffi::{OsStr, OsString};

use super::values::ANY_FAILURE;
use crate::commands::bench::shell::AfterShellFlag;
use crate::failure::Failure;
use crate::output::sink::escape_control;

/// The flags that came from hyperfine with no meaning of kaon's to keep. A command line with one of them is read as
/// hyperfine would read it.
const HYPERFINE_LETTERS: &str = "mMispCcLPDNu";
const HYPERFINE_FLAGS: &str = "min-runs max-runs min-benchmarking-time ignore-failure conclude cleanup reference \
    parameter-list parameter-scan style sort time-unit input output show-output export-asciidoc export-orgmode";

/// Takes the words from `bench` on.
pub fn normalize(words: &mut Vec<OsString>) -> Result<(), Failure> {
    let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
    let verb = words.get(1).filter(|word| *word == "history" || *word == "bisect").cloned();
    if verb.is_none() && words[..end].iter().any(|word| word == "--help" || word == "-h") {
        // A command would be taken for a subcommand that doesn't exist.
        words.splice(1.., ["--help".into()]);
        return Ok(());
    }
    if verb.as_ref().is_some_and(|verb| verb == "history") {
        return Ok(());
    }
    let rest = words.split_off(end);
    join_values(words);
    let is_hyperfines = words.iter().any(|word| is_hyperfine_flag(word));
    fill_bare_flags(words, is_hyperfines)?;
    if is_hyperfines {
        words.insert(1 + usize::from(verb.is_some()), "--as-hyperfine".into());
    }
    words.extend(rest);
    Ok(())
}

/// Parts `-Ni` into its switches, and joins `-L n 1,2` into one word. Its values may start with a dash.
fn join_values(words: &mut Vec<OsString>) {
    let mut at = 0;
    while let Some(word) = words.get(at).map(|word| word.to_string_lossy().into_owned()) {
        let (flag, count) = match word.as_bytes() {
            [b'-', b'N' | b'i', next, ..] if next.is_ascii_alphabetic() => {
                words.splice(at..=at, [word[..2].into(), format!("-{}", &word[2..]).into()]);
                continue;
            }
            b"-L" | b"--parameter-list" => ("--parameter-list=", 2),
            b"-P" | b"--parameter-scan" => ("--parameter-scan=", 3),
            _ => ("", 0),
        };
        if count > 0 && at + count < words.len() {
            let values = Vec::from_iter(words.drain(at + 1..=at + count)).join(OsStr::new(" "));
            words[at] = OsString::from_iter([flag.as_ref(), values.as_os_str()]);
        }
        at += 1;
    }
}

fn is_hyperfine_flag(word: &OsStr) -> bool {
    let word = word.to_string_lossy();
    match word.strip_prefix("--") {
        Some(long) => HYPERFINE_FLAGS.split_whitespace().any(|flag| long.split('=').next() == Some(flag)),
        None => {
            word.strip_prefix('-').is_some_and(|short| short.starts_with(|it| HYPERFINE_LETTERS.contains(it)))
        }
    }
}

/// Gives a bare `--shell` or `-i` its value, so that the parser doesn't take the next command for that.
pub fn fill_bare_flags(words: &mut [OsString], is_hyperfines: bool) -> Result<(), Failure> {
    for at in 0..words.len() {
        if words[at] == "-i" || words[at] == "--ignore-failure" {
            words[at] = format!("--ignore-failure={ANY_FAILURE}").into();
        }
        if words[at] != "--shell" {
            continue;
        }
        let next = words.get(at + 1).map(|word| word.to_string_lossy().into_owned()).unwrap_or_default();
        match AfterShellFlag::of(&next) {
            AfterShellFlag::Command => words[at].push("=default"),
            AfterShellFlag::Either if !is_hyperfines => {
                let next = escape_control(&next);
                return Err(Failure::usage(format!(
                    "`{next}` after --shell could be the shell, or a command to time"
                ))
                .hint(format!(
                    "write --shell='{next}' to use it as the shell, or --shell=default to time it"
                )));
            }
            AfterShellFlag::Shell | AfterShellFlag::Either => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_rewritten_up_to_the_dashes() {
        for (given, expected) in [
            ("-r 3 --shell a", "-r|3|--shell=default|a"),
            ("-Niw2 a -- -i", "--as-hyperfine|-N|--ignore-failure=all-non-zero|-w2|a|--|-i"),
            ("-L o -O1,-i -P n -1 1 a", "--as-hyperfine|--parameter-list=o -O1,-i|--parameter-scan=n -1 1|a"),
            ("bisect a b -i=1 c", "bisect|--as-hyperfine|a|b|-i=1|c"),
            ("true --help", "--help"),
            ("-L n", "--as-hyperfine|-L|n"),
        ] {
            let mut words = Vec::from_iter(["bench"].into_iter().chain(given.split(' ')).map(OsString::from));
            assert!(normalize(&mut words).is_ok());
            assert_eq!(words[1..].join(OsStr::new("|")), expected);
        }
    }
}
