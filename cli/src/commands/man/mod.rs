//! The documentation that is generated from the parser: `kaon man` writes a manual page for each command, and a hidden
//! subcommand prints `docs/reference/cli.md`. Both render the commands' `--help`.

mod markdown;
mod roff;

use std::path::{Path, PathBuf};
use std::{fs, io};

use bpaf::{Bpaf, OptionParser};

use crate::failure::{Failure, status};
use crate::flags::help::HelpPage;
use crate::output::sink;

/// The hidden subcommand that `docs/generate` runs.
pub const REFERENCE_SUBCOMMAND: &str = "internal-reference";

#[derive(Bpaf)]
pub struct ManArgs {
    /// The directory to write the pages in, such as ~/.local/share/man/man1
    #[bpaf(positional("DIR"))]
    dir: PathBuf,
}

/// One command and its help.
struct CommandHelp {
    /// The words after `kaon`.
    path: Vec<String>,
    help: HelpPage,
}

impl CommandHelp {
    /// The command at `path`, followed by all the commands below it.
    fn tree<T>(parser: &OptionParser<T>, path: Vec<String>) -> Vec<Self> {
        let help = HelpPage::of(parser, &path);
        let mut below = Vec::new();
        for subcommand in help.subcommands() {
            below.extend(Self::tree(parser, [&path[..], std::slice::from_ref(&subcommand.term)].concat()));
        }
        below.insert(0, Self { path, help });
        below
    }
}

/// Such as `kaon-service-start`, which names a manual page, and a section of the reference.
fn page_name(path: &[String]) -> String {
    path.iter().fold("kaon".into(), |name, word| format!("{name}-{word}"))
}

pub fn write<T>(ManArgs { dir }: ManArgs, parser: &OptionParser<T>) -> Result<u8, Failure> {
    let commands = CommandHelp::tree(parser, Vec::new());
    write_pages(&commands, &dir).map_err(|error| {
        Failure::usage(format!("can't write the pages in {}: {error}", dir.display()))
            .hint("name a directory that you can write to")
    })?;
    sink::warn(&format!("wrote {} pages in {}", commands.len(), dir.display()));
    Ok(status::SUCCESS)
}

fn write_pages(commands: &[CommandHelp], dir: &Path) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    for command in commands {
        fs::write(dir.join(format!("{}.1", page_name(&command.path))), roff::render(command))?;
    }
    Ok(())
}

/// The text of `docs/reference/cli.md`.
pub fn reference<T>(parser: &OptionParser<T>) -> String {
    markdown::render(&CommandHelp::tree(parser, Vec::new()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reference_of_flags_is_up_to_date() {
        let written = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference/cli.md"));
        assert!(
            written.is_ok_and(|written| written == reference(&crate::commands::cli_command())),
            "docs/reference/cli.md is out of date; renew it with `docs/generate cli`"
        );
    }
}
