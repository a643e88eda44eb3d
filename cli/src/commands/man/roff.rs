//! Renders one command's help as a manual page.

use super::{CommandHelp, page_name};
use crate::flags::help::{HelpBlock, HelpItem};

pub fn render(CommandHelp { path, help }: &CommandHelp) -> String {
    let (name, version) = (page_name(path), env!("CARGO_PKG_VERSION"));
    // Hyphenation and justification would break flags apart.
    let mut page = format!(".TH {} 1 \"\" \"kaon {version}\"\n.nh\n.ad l\n", name.to_uppercase());
    page += &format!(".SH NAME\n{}\n", escape(&format!("{name} - {}", help.summary)));
    page += &format!(".SH SYNOPSIS\n{}\n.SH DESCRIPTION\n", escape(&help.usage));
    for block in &help.blocks {
        page += &match block {
            HelpBlock::Paragraph(text) => format!(".PP\n{}\n", escape(text)),
            HelpBlock::Examples(lines) => format!(".SS Examples\n.nf\n{}\n.fi\n", escape(&lines.join("\n"))),
            HelpBlock::Arguments { title, items } => list(title, items),
            HelpBlock::Commands(items) => list("Commands", items),
        };
    }
    let mut related = Vec::new();
    if let Some((_, parent)) = path.split_last() {
        related.push(page_name(parent));
    }
    related.extend(help.subcommands().iter().map(|command| format!("{name}-{}", command.term)));
    let related = Vec::from_iter(related.iter().map(|name| format!("\\fB{}\\fR(1)", escape(name))));
    page + &format!(".SH SEE ALSO\n{}\n", related.join(",\n"))
}

fn list(title: &str, items: &[HelpItem]) -> String {
    let mut text = format!(".SS {}\n", escape(title));
    for HelpItem { term, description } in items {
        text += &format!(".TP\n\\fB{}\\fR\n{}\n", escape(term), escape(description));
    }
    text
}

fn escape(text: &str) -> String {
    let text = text.replace('\\', "\\e").replace('-', "\\-").replace('\'', "\\(aq").replace('`', "\\(ga");
    // A line that starts with a dot would be read as a request.
    let lines =
        text.lines().map(|line| if line.starts_with('.') { format!("\\&{line}") } else { line.into() });
    Vec::from_iter(lines).join("\n")
}
