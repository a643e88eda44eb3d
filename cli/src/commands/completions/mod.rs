//! `kaon completions`, and the answers that its scripts ask for.
//!
//! bpaf finds the candidates. Its own scripts pass the line through `eval`, so that Tab would run a `$(…)` in a task's
//! command. These pass words, and read lines.

use std::ffi::OsString;

use bpaf::{Bpaf, OptionParser, ParseFailure};
use kaon_client::Stream;

use crate::failure::{Failure, status};
use crate::output::sink::Sink;

/// What the scripts call, with the words up to the cursor.
pub const SUBCOMMAND: &str = "internal-complete";
/// bpaf's form with a candidate on each line, and its help after a tab.
const PLAIN_LINES: usize = 1;
const SCRIPTS: [(&str, &str); 3] = [
    ("bash", include_str!("kaon.bash")),
    ("zsh", include_str!("kaon.zsh")),
    ("fish", include_str!("kaon.fish")),
];

pub const EXAMPLES: &str = "\
kaon completions bash > ~/.local/share/bash-completion/completions/kaon
 kaon completions zsh > ~/.zfunc/_kaon
 kaon completions fish > ~/.config/fish/completions/kaon.fish";

#[derive(Bpaf)]
pub struct Args {
    /// bash, zsh or fish
    #[bpaf(positional::<String>("SHELL"), complete(shells), parse(script))]
    script: &'static str,
}

fn shells(begun: &impl AsRef<str>) -> Vec<(&'static str, Option<&'static str>)> {
    SCRIPTS
        .iter()
        .filter(|(shell, _)| shell.starts_with(begun.as_ref()))
        .map(|(shell, _)| (*shell, None))
        .collect()
}

fn script(name: String) -> Result<&'static str, &'static str> {
    SCRIPTS
        .iter()
        .find(|(shell, _)| *shell == name)
        .map(|(_, script)| *script)
        .ok_or("give bash, zsh or fish")
}

pub fn print_script(args: Args) -> Result<u8, Failure> {
    print(args.script)
}

/// Prints what the last word may become. Where that is nothing, the shell offers files.
pub fn answer<T>(parser: &OptionParser<T>) -> Result<u8, Failure> {
    let words: Vec<OsString> = std::env::args_os().skip(2).collect();
    let is_tasks_command = words.iter().rev().skip(1).any(|word| word == "--");
    match parser.run_inner(bpaf::Args::from(&words[..]).set_comp(PLAIN_LINES)) {
        Err(ParseFailure::Completion(lines)) if !is_tasks_command => {
            // A line with no candidate describes a value that is expected.
            let is_candidate = |line: &&str| !line.starts_with(['\t', '\n']);
            print(&lines.split_inclusive('\n').filter(is_candidate).collect::<String>())
        }
        _ => Ok(status::SUCCESS),
    }
}

fn print(text: &str) -> Result<u8, Failure> {
    Sink::with(|sink| sink.write(Stream::Stdout, text.as_bytes())).map(|()| status::SUCCESS)
}
