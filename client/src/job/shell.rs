//! Puts values into a script as data. A value itself never enters the script's text: each hole becomes a reference
//! to a variable. The script is followed only far enough to quote that reference rightly.

use std::ops::Range;

use kaon_schema::{Filler, Form, Hole, Word};

use super::BadJob;

/// Of the variables that hold a field, or a part of a path.
pub(super) const VALUE_PREFIX: &str = "KAON_VALUE_";

/// What the text so far has opened and not closed.
#[derive(Clone, PartialEq, Eq)]
enum Context {
    Single,
    Double,
    Backticks,
    Parentheses,
    Arithmetic,
    Comment,
    HereDocument(HereDocument),
}

#[derive(Clone, PartialEq, Eq)]
struct HereDocument {
    delimiter: Vec<u8>,
    is_quoted: bool,
    strips_tabs: bool,
}

#[derive(Default)]
struct Lexer {
    open: Vec<Context>,
    /// Here-documents that start on the next line.
    announced: Vec<HereDocument>,
    /// Whether the last byte was a backslash that quotes the next.
    is_escaping: bool,
    /// Bytes of a token that has been dealt with already.
    to_skip: usize,
    /// Where the last hole ended. What follows is in the same word.
    hole_end: Option<usize>,
}

/// Copies a script, and puts references to variables in its holes.
pub struct ScriptBinder<'a> {
    script: &'a [u8],
    done: usize,
    lexer: Lexer,
    bound: Word,
}

impl<'a> ScriptBinder<'a> {
    /// Starts at the script's first byte.
    pub fn new(script: &'a [u8]) -> Self {
        Self { script, done: 0, lexer: Lexer::default(), bound: Word::default() }
    }

    /// Replaces these bytes, which follow all earlier holes, with one word that is exactly the variable's value.
    ///
    /// Returns whether it stands in arithmetic, where any value but an integer may run as code.
    pub fn bind(&mut self, hole: Range<usize>, variable: &str) -> Result<bool, BadJob> {
        self.pass(hole);
        self.refer_to(variable)
    }

    /// The whole script.
    pub fn finish(self) -> Vec<u8> {
        self.into_word().text
    }

    fn into_word(mut self) -> Word {
        self.bound.text.extend(&self.script[self.done..]);
        self.bound
    }

    /// Copies what precedes a hole, and leaves the hole out.
    fn pass(&mut self, hole: Range<usize>) {
        (self.done..hole.start).for_each(|at| self.lexer.step(self.script, at));
        self.bound.text.extend(&self.script[self.done..hole.start]);
        (self.done, self.lexer.hole_end) = (hole.end, Some(hole.end));
        if std::mem::take(&mut self.lexer.is_escaping) {
            // Before a brace, a backslash stands for itself in quotes, and for nothing outside them.
            match self.lexer.open.last() {
                Some(Context::Double | Context::HereDocument(_)) => self.bound.text.push(b'\\'),
                _ => _ = self.bound.text.pop(),
            }
        }
    }

    fn refer_to(&mut self, variable: &str) -> Result<bool, BadJob> {
        // One word, whether it stands bare, in double quotes or in a here-document.
        let whole = format!(r#"${{{variable}+"${variable}"}}"#);
        let context = self.lexer.open.last();
        let reference = match context {
            Some(Context::HereDocument(it)) if it.is_quoted => return Err(BadJob::QuotedHereDocument),
            Some(Context::Single) => format!("'{whole}'"),
            Some(Context::Arithmetic) => format!("${{{variable}}}"),
            _ => whole,
        };
        self.bound.text.extend(reference.as_bytes());
        Ok(context == Some(&Context::Arithmetic))
    }
}

/// The script, and the `NAME=VALUE` entries that it refers to.
pub(super) fn bind_input(script: &Word) -> Result<(Word, Vec<Word>), BadJob> {
    let (mut binder, mut values, mut guards) = (ScriptBinder::new(&script.text), Vec::new(), Vec::new());
    for hole in &script.holes {
        binder.pass(hole.at as usize..hole.at as usize);
        match (hole.filler, binder.lexer.open.last()) {
            (
                Filler::Index,
                Some(Context::Single | Context::HereDocument(HereDocument { is_quoted: true, .. })),
            ) => binder.bound.push_hole(Filler::Index),
            // Digits would become part of a `$NAME` before them, or of a `>` after them.
            (Filler::Index, _) => binder.bound.text.extend(b"${KAON_INDEX}"),
            _ => {
                let variable = variable_of(Hole { at: 0, ..hole.clone() }, &mut values);
                let guard = binder.refer_to(&variable)?.then(|| integers_only(&variable, hole));
                guards.extend(guard.filter(|guard| !guards.contains(guard)));
            }
        }
    }
    let (mut bound, guards) = (binder.into_word(), guards.concat());
    bound.text.splice(..0, guards.bytes());
    bound.holes.iter_mut().for_each(|hole| hole.at += guards.len() as u32);
    let entry = |(at, hole)| {
        let text = format!("{VALUE_PREFIX}{at}=").into_bytes();
        Word { holes: vec![Hole { at: text.len() as u32, ..hole }], ..Word::literal(text) }
    };
    Ok((bound, values.into_iter().enumerate().map(entry).collect()))
}

fn variable_of(hole: Hole, values: &mut Vec<Hole>) -> String {
    if (hole.filler, hole.form) == (Filler::Input, Form::Whole) {
        return "KAON_INPUT".into();
    }
    let at = values.iter().position(|value| *value == hole).unwrap_or(values.len());
    values.extend((at == values.len()).then_some(hole));
    format!("{VALUE_PREFIX}{at}")
}

/// Shells evaluate a value in arithmetic, and bash runs the commands in it.
fn integers_only(variable: &str, hole: &Hole) -> String {
    let shown = hole.to_string().replace(['\'', '\\'], "");
    format!(
        "case ${{{variable}#[+-]}} in ''|*[!0-9]*) \
         echo 'kaon: {shown} is in arithmetic, and the input is not an integer' >&2; exit 2;; esac; "
    )
}

/// The first character of a command that only a shell could act on.
pub fn shell_operator(command: &str) -> Option<char> {
    let (text, mut lexer) = (command.trim().as_bytes(), Lexer::default());
    (0..text.len()).find_map(|at| {
        let is_bare = lexer.open.is_empty() && !lexer.is_escaping;
        lexer.step(text, at);
        // The lexer takes `$(` as one token.
        let byte = if text[at..].starts_with(b"$(") { b'(' } else { text[at] };
        (is_bare && b"|&;<>()`\n".contains(&byte)).then_some(byte.into())
    })
}

impl Lexer {
    fn step(&mut self, text: &[u8], at: usize) {
        if self.to_skip > 0 || std::mem::take(&mut self.is_escaping) {
            self.to_skip = self.to_skip.saturating_sub(1);
            return;
        }
        let rest = &text[at..];
        let starts_word = self.hole_end != Some(at) && (at == 0 || b" \t\n;&|(".contains(&text[at - 1]));
        match (self.open.last(), rest) {
            (Some(Context::Single), [b'\'', ..])
            | (Some(Context::Double), [b'"', ..])
            | (Some(Context::Backticks), [b'`', ..])
            | (Some(Context::Parentheses | Context::Arithmetic), [b')', ..]) => _ = self.open.pop(),
            (Some(Context::Comment), [b'\n', next @ ..]) => {
                self.open.pop();
                self.on_new_line(next);
            }
            (Some(Context::HereDocument(_)), [b'\n', next @ ..]) => self.on_new_line(next),
            (Some(Context::Single | Context::Comment), _) => {}
            (Some(Context::HereDocument(it)), _) if it.is_quoted => {}
            (_, [b'\\', ..]) => self.is_escaping = true,
            (_, [b'`', ..]) => self.open.push(Context::Backticks),
            (_, [b'$', b'(', b'(', ..]) => self.enter(Context::Arithmetic, 1),
            (_, [b'$', b'(', ..]) => self.enter(Context::Parentheses, 1),
            (Some(Context::Arithmetic), [b'(', ..]) => self.open.push(Context::Arithmetic),
            (Some(Context::Double | Context::Arithmetic | Context::HereDocument(_)), _) => {}
            (_, [b'\'', ..]) => self.open.push(Context::Single),
            (_, [b'"', ..]) => self.open.push(Context::Double),
            (_, [b'(', b'(', ..]) => self.open.push(Context::Arithmetic),
            (_, [b'(', ..]) => self.open.push(Context::Parentheses),
            (_, [b'#', ..]) if starts_word => self.open.push(Context::Comment),
            (_, [b'<', b'<', b'<', ..]) => self.to_skip = 2,
            (_, [b'<', b'<', after @ ..]) => self.announced.push(HereDocument::announced_by(after)),
            (_, [b'\n', next @ ..]) => self.on_new_line(next),
            _ => {}
        }
    }

    fn enter(&mut self, context: Context, further_bytes: usize) {
        self.open.push(context);
        self.to_skip = further_bytes;
    }

    fn on_new_line(&mut self, text: &[u8]) {
        if !matches!(self.open.last(), Some(Context::HereDocument(_))) && !self.announced.is_empty() {
            self.open.push(Context::HereDocument(self.announced.remove(0)));
        }
        let Some(Context::HereDocument(document)) = self.open.last() else { return };
        let line = text.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let tabs = line.iter().take_while(|&&byte| document.strips_tabs && byte == b'\t').count();
        if line[tabs..] == document.delimiter {
            self.open.pop();
            self.to_skip = line.len();
        }
    }
}

impl HereDocument {
    /// Reads what follows `<<`.
    fn announced_by(text: &[u8]) -> Self {
        let strips_tabs = text.starts_with(b"-");
        let word = text[strips_tabs.into()..]
            .trim_ascii_start()
            .iter()
            .take_while(|byte| !b" \t\n;&|<>()".contains(byte));
        let (quotes, delimiter): (Vec<u8>, Vec<u8>) = word.partition(|byte| b"'\"\\".contains(byte));
        Self { delimiter, is_quoted: !quotes.is_empty(), strips_tabs }
    }
}

#[cfg(test)]
mod tests {
    use std::process::{Command, Output};

    use super::*;
    use crate::job::placeholders::{self, Scope};

    const HOSTILE: &str = r#"a  'b" * $(echo x) `echo y` \n $HOME; #"#;

    fn run(shell: &str, script: &str, input: &str) -> Output {
        let (script, entries) =
            bind_input(&placeholders::parse(script.as_bytes(), &Scope::Line).unwrap()).unwrap();
        let text = |word: &Word| {
            let mut text = Vec::new();
            word.expand(&kaon_schema::Filling::new(3, input.as_bytes()), &mut text);
            String::from_utf8(text).unwrap()
        };
        let entries = Vec::from_iter(entries.iter().map(text));
        Command::new(shell)
            .arg("-c")
            .arg(text(&script))
            .envs(entries.iter().filter_map(|entry| entry.split_once('=')))
            .envs([("KAON_INPUT", input), ("KAON_INDEX", "3")])
            .output()
            .unwrap()
    }

    #[test]
    fn a_placeholder_yields_exactly_its_value_wherever_it_stands() {
        for script in [
            "printf '[%s]' {}",
            "printf '[%s]' \"{}\"",
            "printf '[%s]' '{}'",
            "printf %s \"[{}\"']'",
            "printf %s \"$(printf '[%s]' {})\"",
            "printf %s \"$(printf %s '[{}]')\"",
            "x=`printf %s '[{}]'`; printf %s \"$x\"",
            "printf %s \"`printf '[%s]' {}`\"",
            ": \"it's\" \\' '\\'; printf '[%s]' {}",
            "# it's {}\nprintf '[%s]' {}",
            ": $((1 << (2))) a#'b'; printf '[%s]' '{}'",
            ": {}#; printf '[%s]' '{}'",
            "case a in a) (printf '[%s]' '{}');; esac",
            "tr -d '\\n' <<END\n[{}]\nEND",
            ": <<'A' <<-B\nit's\nA\n\t\"\n\tB\nprintf '[%s]' '{}'",
        ] {
            for (shell, script) in [("sh", script), ("bash", script), ("sh", &script.replace("{}", "{/}"))] {
                let printed = String::from_utf8(run(shell, script, HOSTILE).stdout).unwrap();
                assert_eq!(printed, format!("[{HOSTILE}]"), "{shell}: {script}");
            }
        }
        assert_eq!(run("sh", r#"printf %s "\{}" \{} '\{}'"#, "a").stdout, br"\aa\a");
    }

    #[test]
    fn an_index_joins_nothing_beside_it() {
        assert_eq!(
            run("sh", "P=a; echo $P{index} \"$P{index}\" '{index}' {index}>&1", "").stdout,
            b"a3 a3 3 3\n"
        );
    }

    #[test]
    fn arithmetic_takes_integers_and_runs_nothing_else() {
        for shell in ["sh", "bash"] {
            assert_eq!(run(shell, "echo $(( ({} + 1) * {index} ))", "-5").stdout, b"-12\n");
            let refused = run(shell, "echo $(( {//} + {/} ))", "1/a[$(echo ran >&2)]");
            assert_eq!(refused.status.code(), Some(2));
            assert!(!String::from_utf8(refused.stderr).unwrap().contains("ran"));
        }
    }

    #[test]
    fn a_quoted_here_document_is_refused() {
        let script = placeholders::parse(b"cat <<'END'\n{}\nEND", &Scope::Line).unwrap();
        assert!(matches!(bind_input(&script), Err(BadJob::QuotedHereDocument)));
    }
}
