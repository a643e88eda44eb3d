//! `kaon completions`: prints a shell's completion script, and answers that script's queries.
//!
//! bpaf finds the candidates. Its own scripts are not used: they pass the line through `eval`, so Tab would run a
//! `$(…)` in a task's command.

use std::ffi::OsString;

use bpaf::{Bpaf, OptionParser, ParseFailure};

use crate::failure::{Failure, status};
use crate::output::sink::print;

/// The hidden subcommand that the scripts call, with the words up to the cursor.
pub const SUBCOMMAND: &str = "internal-complete";
/// bpaf's output format that has a candidate on each line, and its help after a tab.
const PLAIN_LINES: usize = 1;
const SCRIPTS: [(&str, &str); 3] = [
    ("bash", include_str!("kaon.bash")),
    ("zsh", include_str!("kaon.zsh")),
    ("fish", include_str!("kaon.fish")),
];

pub const EXAMPLES: &str = "Examples:
 kaon completions bash > ~/.local/share/bash-completion/completions/kaon
 kaon completions zsh > ~/.zfunc/_kaon
 kaon completions fish > ~/.config/fish/completions/kaon.fish";

#[derive(Bpaf)]
pub struct CompletionsArgs {
    /// bash, zsh or fish
    #[bpaf(positional::<String>("SHELL"), complete(shells), parse(script))]
    script: &'static str,
}

fn shells(prefix: &impl AsRef<str>) -> Vec<(&'static str, Option<&'static str>)> {
    SCRIPTS
        .iter()
        .filter(|(shell, _)| shell.starts_with(prefix.as_ref()))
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

pub fn print_script(args: CompletionsArgs) -> Result<u8, Failure> {
    print(args.script)
}

/// Prints the candidates for the last word. If there are none, the shell offers file names.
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
