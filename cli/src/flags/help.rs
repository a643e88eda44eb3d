//! The `--help` pages: reading them back as data, and the requests for help that bpaf gets wrong.
//!
//! bpaf gives out no list of a parser's commands and flags other than its help. So the manual pages, the reference and the
//! keys of a config file all come from a [`HelpPage`].

use std::ffi::{OsStr, OsString};

use bpaf::{Doc, OptionParser, ParseFailure};

use super::errors::unknown_command;
use crate::failure::Failure;

/// The `--help` of one command.
#[derive(Default)]
pub struct HelpPage {
    pub summary: String,
    /// Such as `kaon drain [--wait] AGENT`.
    pub usage: String,
    pub blocks: Vec<HelpBlock>,
}

pub enum HelpBlock {
    Paragraph(String),
    /// Lines for a shell.
    Examples(Vec<String>),
    /// A group of flags, or the positional arguments.
    Arguments {
        title: String,
        items: Vec<HelpItem>,
    },
    Commands(Vec<HelpItem>),
}

pub struct HelpItem {
    /// Such as `-j, --jobs=N`, `FILE` or `submit`.
    pub term: String,
    pub description: String,
}

impl HelpPage {
    /// The page of `kaon PATH --help`. It is empty if the parser rejects that.
    pub fn of<T>(parser: &OptionParser<T>, path: &[impl AsRef<OsStr>]) -> Self {
        let words = Vec::from_iter(path.iter().map(AsRef::as_ref).chain([OsStr::new("--help")]));
        match parser.run_inner(bpaf::Args::from(&words[..]).set_name("kaon")) {
            Err(ParseFailure::Stdout(page, _)) => Self::parse(&unwrapped(&page)),
            _ => Self::default(),
        }
    }

    fn parse(text: &str) -> Self {
        // bpaf puts no blank line between the paragraphs of a footer.
        let text = text.replace("\nExamples:\n", "\n\nExamples:\n");
        let mut page = Self::default();
        for paragraph in text.split("\n\n").map(str::trim).filter(|paragraph| !paragraph.is_empty()) {
            if let Some(usage) = paragraph.strip_prefix("Usage: ") {
                page.usage = usage.into();
            } else if page.usage.is_empty() {
                page.summary = paragraph.into();
            } else {
                page.blocks.push(HelpBlock::parse(paragraph));
            }
        }
        page
    }

    pub fn subcommands(&self) -> &[HelpItem] {
        let listed = self.blocks.iter().find_map(|block| match block {
            HelpBlock::Commands(items) => Some(&items[..]),
            _ => None,
        });
        listed.unwrap_or_default()
    }

    /// The flags and positional arguments of all groups.
    pub fn arguments(&self) -> impl Iterator<Item = &HelpItem> {
        self.blocks.iter().flat_map(|block| match block {
            HelpBlock::Arguments { items, .. } => &items[..],
            _ => &[],
        })
    }
}

impl HelpBlock {
    fn parse(paragraph: &str) -> Self {
        let Some((title, body)) = paragraph.split_once(":\n") else {
            return Self::Paragraph(paragraph.into());
        };
        let title = match title {
            "Examples" => return Self::Examples(body.lines().map(|line| line.trim().into()).collect()),
            "Available commands" => return Self::Commands(HelpItem::parse_all(body)),
            "Available options" => "Options",
            "Available positional items" => "Arguments",
            other => other,
        };
        Self::Arguments { title: title.into(), items: HelpItem::parse_all(body) }
    }
}

impl HelpItem {
    fn parse_all(lines: &str) -> Vec<Self> {
        // bpaf indents a term by 4 or 8 columns. It puts a default value on a line of its own, further in.
        const CONTINUATION: &str = "         ";
        let mut items: Vec<Self> = Vec::new();
        for line in lines.lines() {
            match items.last_mut() {
                Some(item) if line.starts_with(CONTINUATION) => {
                    item.description += &format!(" {}", line.trim())
                }
                _ => {
                    let (term, description) = line.trim().split_once("  ").unwrap_or((line.trim(), ""));
                    items.push(Self {
                        term: term.replace(['<', '>'], ""),
                        description: description.trim().into(),
                    });
                }
            }
        }
        items
    }
}

/// A page or an error of bpaf's, with no line wrapped.
pub fn unwrapped(text: &Doc) -> String {
    format!("{text:0$}", usize::from(u16::MAX))
}

/// Rewrites `kaon help run` as `kaon run --help`. It leaves `kaon status help` alone, where `help` names a job.
pub fn rewrite_help_command<T>(words: &mut Vec<OsString>, parser: &OptionParser<T>) {
    if let Some(at) = words.iter().take(2).position(|word| word == "help")
        && !HelpPage::of(parser, &words[..at]).subcommands().is_empty()
    {
        words.retain(|word| word != "help");
        words.push("--help".into());
    }
}

/// Rejects `kaon nosuch --help`, which bpaf would answer with the page of `kaon`.
pub fn check_commands<T>(words: &[OsString], parser: &OptionParser<T>) -> Result<(), Failure> {
    for (at, word) in words.iter().enumerate() {
        let (word, parent) = (word.to_string_lossy(), HelpPage::of(parser, &words[..at]));
        if word.starts_with('-') || parent.subcommands().is_empty() {
            break;
        }
        if parent.subcommands().iter().all(|command| command.term != word) {
            return Err(unknown_command(&word, &words[..at]));
        }
    }
    Ok(())
}
