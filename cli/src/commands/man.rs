//! `kaon man`: a manual page for each command. bpaf renders them all as one, which is cut up here.

use std::fs;
use std::path::PathBuf;

use bpaf::doc::Section;
use bpaf::{Bpaf, OptionParser, ParseFailure};

use crate::failure::{Failure, status};
use crate::output::sink;

const NAME: &str = ".SH NAME\n";
const SYNOPSIS: &str = ".SH SYNOPSIS\n";

#[derive(Bpaf)]
pub struct Args {
    /// Where to write them, such as ~/.local/share/man/man1
    #[bpaf(positional("DIR"))]
    dir: PathBuf,
}

pub fn write<T>(Args { dir }: Args, parser: &OptionParser<T>) -> Result<u8, Failure> {
    let whole = parser.render_manpage("kaon", Section::General, None, None, None);
    let (preamble, _) = whole.split_once(".TH ").unwrap_or_default();
    let commands = Vec::from_iter(whole.split("\n.SH KAON").skip(1).filter_map(Command::parse));
    let written = fs::create_dir_all(&dir).and_then(|()| {
        commands.iter().try_for_each(|command| {
            let page = command.page(&usage(parser, &command.path), &commands);
            fs::write(dir.join(format!("{}.1", command.title())), format!("{preamble}{page}"))
        })
    });
    written.map_err(|error| {
        Failure::usage(format!("can't write the pages in {}: {error}", dir.display()))
            .hint("name a directory that this account may write")
    })?;
    sink::warn(&format!("wrote {} pages in {}", commands.len(), dir.display()));
    Ok(status::SUCCESS)
}

/// One command's part of bpaf's page. Its texts are roff.
struct Command<'a> {
    /// The words after `kaon`.
    path: Vec<String>,
    summary: &'a str,
    details: &'a str,
}

impl<'a> Command<'a> {
    fn parse(part: &'a str) -> Option<Self> {
        let (heading, rest) = part.split_once(NAME)?;
        let (name, rest) = rest.split_once(SYNOPSIS)?;
        let words = heading.split(['\\', ' ', '\n']).filter(|word| !word.is_empty());
        Some(Self {
            path: words.map(str::to_lowercase).collect(),
            summary: name.split_once(" \\- ")?.1.trim_end(),
            details: rest.split_once('\n')?.1.trim_end(),
        })
    }

    fn title(&self) -> String {
        self.path.iter().fold("kaon".into(), |title, word| format!("{title}-{word}"))
    }

    fn page(&self, usage: &str, all: &[Self]) -> String {
        let (title, version, Self { summary, details, .. }) = (self.title(), env!("CARGO_PKG_VERSION"), self);
        let is_parent =
            |upper: &Self, lower: &Self| lower.path.split_last().is_some_and(|it| it.1 == upper.path);
        let related = all.iter().filter(|other| is_parent(other, self) || is_parent(self, other));
        let related = Vec::from_iter(related.map(|other| format!("\\fB{}\\fR(1)", escaped(&other.title()))));
        format!(
            ".TH {} 1 \"\" \"kaon {version}\"\n.nh\n.ad l\n{NAME}{} \\- {summary}\n{SYNOPSIS}{}\n\
             .SH DESCRIPTION\n{details}\n.SH SEE ALSO\n{}\n",
            title.to_uppercase(),
            escaped(&title),
            escaped(usage),
            related.join(",\n"),
        )
    }
}

/// As `--help` has it. bpaf's page would leave out the task's command, which bpaf never sees.
fn usage<T>(parser: &OptionParser<T>, path: &[String]) -> String {
    let words = Vec::from_iter(path.iter().map(String::as_str).chain(["--help"]));
    let Err(ParseFailure::Stdout(help, _)) = parser.run_inner(bpaf::Args::from(&words[..]).set_name("kaon"))
    else {
        return String::new();
    };
    let help = format!("{help:0$}", usize::from(u16::MAX));
    help.lines().find_map(|line| line.strip_prefix("Usage: ")).unwrap_or_default().into()
}

fn escaped(text: &str) -> String {
    text.replace('-', "\\-").replace('\'', "\\(aq")
}
