//! Follows a shell's quotes through a command, a character at a time.

/// What the text so far has opened and not closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Within {
    Single,
    Double,
    Parentheses,
    Backticks,
    Arithmetic,
    Comment,
}

#[derive(Default)]
pub struct Quoting {
    open: Vec<Within>,
    /// Whether the last character was a backslash that quotes the next.
    pub is_escaping: bool,
    last: Option<char>,
}

impl Quoting {
    pub fn within(&self) -> Option<Within> {
        self.open.last().copied()
    }

    pub fn step(&mut self, char: char) {
        use Within::*;
        if std::mem::take(&mut self.is_escaping) {
            self.last = Some('\\');
            return;
        }
        let last = self.last.replace(char);
        match (self.within(), char) {
            (Some(Single), '\'')
            | (Some(Double), '"')
            | (Some(Backticks), '`')
            | (Some(Parentheses | Arithmetic), ')')
            | (Some(Comment), '\n') => _ = self.open.pop(),
            (Some(Single | Comment), _) => {}
            (_, '\\') => self.is_escaping = true,
            (_, '`') => self.open.push(Backticks),
            (Some(Double), '(') if last == Some('$') => self.open.push(Parentheses),
            (Some(Double), _) => {}
            (within, '(') if last == Some('(') || within == Some(Arithmetic) => self.open.push(Arithmetic),
            (_, '(') => self.open.push(Parentheses),
            (_, '\'') => self.open.push(Single),
            (_, '"') => self.open.push(Double),
            (_, '#') if last.is_none_or(char::is_whitespace) => self.open.push(Comment),
            _ => {}
        }
    }
}

/// The first character that only a shell could act on.
pub fn operator(command: &str) -> Option<char> {
    let mut quoting = Quoting::default();
    command.trim().chars().find(|&char| {
        let is_bare = quoting.within().is_none() && !quoting.is_escaping;
        quoting.step(char);
        is_bare && "|&;<>()`\n".contains(char)
    })
}
