//! Follows a script's quotes, substitutions and here-documents, one byte at a time.

pub(super) const QUOTES: &[u8] = b"'\"\\";

/// What the text so far has opened and not closed.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum ShellContext {
    Single,
    /// bash's `$'…'`, in which a backslash escapes.
    DollarSingle,
    Double,
    Backticks,
    Parentheses,
    /// A `case` in parentheses, which those after its patterns don't close.
    Case,
    Arithmetic,
    Comment,
    HereDocument(HereDocument),
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct HereDocument {
    pub delimiter: Vec<u8>,
    pub is_quoted: bool,
    strips_tabs: bool,
    /// How many bytes after `<<` name it.
    pub announced_bytes: usize,
}

#[derive(Default)]
pub(super) struct Lexer {
    pub open: Vec<ShellContext>,
    /// Here-documents that start on the next line.
    pub announced: Vec<HereDocument>,
    /// Whether the last byte was a backslash that quotes the next.
    pub is_escaping: bool,
    /// Bytes of a token that has been dealt with already.
    pub to_skip: usize,
    /// Where the last hole ended. What follows is in the same word.
    pub hole_end: Option<usize>,
    /// For the script and for each of `open`: where its current word starts.
    word_starts: Vec<usize>,
}

impl ShellContext {
    fn holds_commands(&self) -> bool {
        matches!(self, Self::Parentheses | Self::Case | Self::Backticks)
    }
}

impl Lexer {
    pub fn step(&mut self, text: &[u8], at: usize) {
        let ends_word = !self.is_escaping && self.is_in_command() && text[at].is_ascii_whitespace();
        self.follow(text, at);
        self.word_starts.resize(self.open.len() + 1, at);
        if ends_word {
            self.word_starts[self.open.len()] = at + 1;
        }
    }

    /// Whether the next byte is outside all quotes and substitutions.
    pub fn is_at_top(&self) -> bool {
        self.open.is_empty() && !self.is_escaping && self.to_skip == 0
    }

    /// Whether the next byte is a bare part of a command, perhaps in a substitution.
    pub fn is_in_command(&self) -> bool {
        self.open.last().is_none_or(ShellContext::holds_commands)
    }

    /// Where the current word starts, and each word that it is a part of.
    pub fn word_starts(&self) -> impl Iterator<Item = usize> {
        let holds_words = self.open.iter().map(ShellContext::holds_commands);
        let starts = [true].into_iter().chain(holds_words).zip(&self.word_starts);
        starts.filter_map(|(holds_words, &start)| holds_words.then_some(start))
    }

    fn follow(&mut self, text: &[u8], at: usize) {
        if self.to_skip > 0 || std::mem::take(&mut self.is_escaping) {
            self.to_skip = self.to_skip.saturating_sub(1);
            return;
        }
        let rest = &text[at..];
        let starts_word = self.hole_end != Some(at) && (at == 0 || b" \t\n;&|(".contains(&text[at - 1]));
        match (self.open.last(), rest) {
            (Some(ShellContext::Single | ShellContext::DollarSingle), [b'\'', ..])
            | (Some(ShellContext::Double), [b'"', ..])
            | (Some(ShellContext::Backticks), [b'`', ..])
            | (Some(ShellContext::Parentheses | ShellContext::Arithmetic), [b')', ..]) => _ = self.open.pop(),
            (Some(ShellContext::Comment), [b'\n', next @ ..]) => {
                self.open.pop();
                self.on_new_line(next);
            }
            (Some(ShellContext::HereDocument(_)), [b'\n', next @ ..]) => self.on_new_line(next),
            (Some(ShellContext::Single | ShellContext::Comment), _) => {}
            (Some(ShellContext::HereDocument(it)), _) if it.is_quoted => {}
            (_, [b'\\', ..]) => self.is_escaping = true,
            (Some(ShellContext::DollarSingle), _) => {}
            (_, [b'`', ..]) => self.open.push(ShellContext::Backticks),
            (_, [b'$', b'(', b'(', ..]) => self.enter(ShellContext::Arithmetic, 1),
            (_, [b'$', b'(', ..]) => self.enter(ShellContext::Parentheses, 1),
            (Some(ShellContext::Arithmetic), [b'(', ..]) => self.open.push(ShellContext::Arithmetic),
            (Some(ShellContext::Double | ShellContext::Arithmetic | ShellContext::HereDocument(_)), _) => {}
            (_, [b'$', b'\'', ..]) => self.enter(ShellContext::DollarSingle, 1),
            (_, [b'\'', ..]) => self.open.push(ShellContext::Single),
            (_, [b'"', ..]) => self.open.push(ShellContext::Double),
            (_, [b'(', b'(', ..]) => self.open.push(ShellContext::Arithmetic),
            (_, [b'(', ..]) => self.open.push(ShellContext::Parentheses),
            (Some(ShellContext::Parentheses | ShellContext::Case), _) if is_keyword(text, at, b"case") => {
                self.open.push(ShellContext::Case)
            }
            (Some(ShellContext::Case), _) if is_keyword(text, at, b"esac") => _ = self.open.pop(),
            (_, [b'#', ..]) if starts_word => self.open.push(ShellContext::Comment),
            (_, [b'<', b'<', b'<', ..]) => self.to_skip = 2,
            (_, [b'<', b'<', after @ ..]) => self.announced.push(HereDocument::announced_by(after)),
            (_, [b'\n', next @ ..]) => self.on_new_line(next),
            _ => {}
        }
    }

    fn enter(&mut self, context: ShellContext, further_bytes: usize) {
        self.open.push(context);
        self.to_skip = further_bytes;
    }

    fn on_new_line(&mut self, text: &[u8]) {
        if !matches!(self.open.last(), Some(ShellContext::HereDocument(_))) && !self.announced.is_empty() {
            self.open.push(ShellContext::HereDocument(self.announced.remove(0)));
        }
        let Some(ShellContext::HereDocument(document)) = self.open.last() else { return };
        let line = text.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let tabs = line.iter().take_while(|&&byte| document.strips_tabs && byte == b'\t').count();
        if line[tabs..] == document.delimiter {
            self.open.pop();
            self.to_skip = line.len();
        }
    }
}

/// Whether this word is there, where a command starts.
fn is_keyword(text: &[u8], at: usize, keyword: &[u8]) -> bool {
    let is_first = || {
        let command = text[..at].rsplit(|byte| b"\n;&|(){".contains(byte)).next().unwrap_or_default();
        matches!(command.trim_ascii_start(), b"" | b"do " | b"then " | b"else ")
    };
    let ends = |rest: &[u8]| rest.first().is_none_or(|byte| b" \t\n;&|)".contains(byte));
    text[at..].strip_prefix(keyword).is_some_and(ends) && is_first()
}

impl HereDocument {
    /// Reads what follows `<<`.
    fn announced_by(text: &[u8]) -> Self {
        let strips_tabs = text.starts_with(b"-");
        let rest = text[strips_tabs.into()..].trim_ascii_start();
        let word = rest.iter().take_while(|byte| !b" \t\n;&|<>()".contains(byte));
        let (quotes, delimiter): (Vec<u8>, Vec<u8>) = word.partition(|byte| QUOTES.contains(byte));
        let announced_bytes = text.len() - rest.len() + quotes.len() + delimiter.len();
        Self { delimiter, is_quoted: !quotes.is_empty(), strips_tabs, announced_bytes }
    }
}
