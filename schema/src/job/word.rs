//! Text with holes for a task's index and input, and what it becomes for one task.

use std::cell::OnceCell;
use std::io::Write;

use crate::pack::{choice, table};
use crate::{Range, Row, is_batch, lines_of_batch};

choice! {
    /// The value that goes in a [`Hole`].
    Filler {
        /// The task's index, in decimal.
        Index,
        /// The task's input.
        Input,
        /// The value of a key of the task's input, which is a JSON object.
        Field,
        /// The task's number, from 1.
        Number,
        /// A number from 1 that no other running task of the job has.
        Slot,
    }
}

impl Filler {
    /// Whether it is a part of the task's input. The others are numbers.
    pub fn is_value(self) -> bool {
        matches!(self, Self::Input | Self::Field)
    }
}

choice! {
    /// What of a value goes in a [`Hole`].
    Form {
        /// All of it.
        Whole,
        /// A path without its extension.
        NoExtension,
        /// A path's last part.
        Basename,
        /// A path's directory.
        Dirname,
        /// A path's last part, without its extension.
        Stem,
    }
}

impl Form {
    /// What follows the name in a placeholder, as in GNU parallel.
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Whole => "",
            Self::NoExtension => ".",
            Self::Basename => "/",
            Self::Dirname => "//",
            Self::Stem => "/.",
        }
    }

    fn of(self, path: &[u8]) -> &[u8] {
        if self == Self::Whole {
            return path;
        }
        let after_last =
            |text: &[u8], wanted: u8| text.iter().rposition(|&byte| byte == wanted).map(|at| at + 1);
        let less_slashes =
            |end: usize| path[..end].iter().rposition(|&byte| byte != b'/').map_or(0, |at| at + 1);
        let base = after_last(path, b'/').unwrap_or(0);
        let stem_end = after_last(&path[base..], b'.').map_or(path.len(), |after| base + after - 1);
        match self {
            Self::Whole => path,
            Self::NoExtension => &path[..stem_end],
            Self::Basename => &path[base..],
            Self::Stem => &path[base..stem_end],
            Self::Dirname => {
                match after_last(&path[..less_slashes(path.len())], b'/').map_or(0, less_slashes) {
                    0 if path.starts_with(b"/") => b"/",
                    0 => b".",
                    end => &path[..end],
                }
            }
        }
    }
}

table! {
    /// A placeholder: the place in a [`Word`] at which a task's index, input or field is inserted.
    Hole, HoleArgs {
        /// A byte offset in the text.
        at: u32,
        filler: Filler,
        /// The key, if the hole is filled with a field.
        key: String,
        form: Form,
    }
}

impl std::fmt::Display for Hole {
    /// As a placeholder.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = match self.filler {
            Filler::Index => "index",
            Filler::Number => "#",
            Filler::Slot => "%",
            Filler::Input | Filler::Field => &self.key,
        };
        write!(out, "{{{name}{}}}", self.form.suffix())
    }
}

table! {
    /// Text with holes. Placeholders are found once, by the client, so no input is ever taken for one.
    Word, WordArgs {
        text: Vec<u8>,
        holes: Vec<Hole>,
        /// Set only if the word is a shell script.
        guarded: Option<GuardedScript>,
    }
}

table! {
    /// The shell script to use instead when a value is not [plain](Self::is_plain). Such a value goes in these
    /// holes in single quotes.
    GuardedScript, GuardedScriptArgs {
        text: Vec<u8>,
        holes: Vec<Hole>,
        /// Whether to use this script even when all values are plain.
        is_always_used: bool,
    }
}

impl GuardedScript {
    /// Whether a value has no byte that a shell acts on.
    pub fn is_plain(value: &[u8]) -> bool {
        value
            .iter()
            .all(|byte| byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_-./:,+@%=".contains(byte))
    }
}

/// What one task has for the holes of all its words.
pub struct Filling<'a> {
    index: u64,
    input: &'a [u8],
    slot: u32,
    numbering: &'a [Range],
    row: OnceCell<Option<Row<'a>>>,
}

impl<'a> Filling<'a> {
    /// For the task of this index and input.
    pub fn new(index: u64, input: &'a [u8]) -> Self {
        Self { index, input, slot: 1, numbering: &[], row: OnceCell::new() }
    }

    pub(super) fn in_job(self, numbering: &'a [Range], slot: u32) -> Self {
        Self { numbering, slot, ..self }
    }

    /// Calls `expand` for each line of a batch if the word has a place for one, and otherwise once.
    pub fn for_each_line(&self, word: &Word, mut expand: impl FnMut(&Filling<'_>)) {
        if !is_batch(self.input) || !word.has_value() {
            return expand(self);
        }
        for input in lines_of_batch(self.input) {
            expand(&Filling { input, row: OnceCell::new(), ..*self });
        }
    }

    fn number(&self) -> u64 {
        let mut before = 0u64;
        for &Range { first, step, count } in self.numbering {
            let offset = self.index.checked_sub(first).filter(|offset| offset.is_multiple_of(step));
            if let Some(place) = offset.and_then(|offset| offset.checked_div(step)).filter(|&it| it < count) {
                return before.saturating_add(place + 1);
            }
            before = before.saturating_add(count);
        }
        self.index.saturating_add(1)
    }

    fn write(&self, hole: &Hole, out: &mut Vec<u8>) {
        match hole.filler {
            Filler::Index => write!(out, "{}", self.index).expect("a Vec takes every write"),
            Filler::Number => write!(out, "{}", self.number()).expect("a Vec takes every write"),
            Filler::Slot => write!(out, "{}", self.slot).expect("a Vec takes every write"),
            Filler::Input => out.extend_from_slice(hole.form.of(self.input)),
            // The client has checked its rows. One that it let through gives nothing, and never a NUL.
            Filler::Field => {
                let row = self.row.get_or_init(|| Row::parse(self.input).ok());
                let value = row.as_ref().and_then(|row| row.get(&hole.key)).filter(|it| !it.contains('\0'));
                out.extend_from_slice(hole.form.of(value.unwrap_or_default().as_bytes()));
            }
        }
    }

    /// Appends the text with its values. `after_value` gets the output, and where the value starts in it.
    fn fill(
        &self,
        text: &[u8],
        holes: &[Hole],
        out: &mut Vec<u8>,
        mut after_value: impl FnMut(&mut Vec<u8>, usize),
    ) {
        let mut done = 0;
        for hole in holes {
            out.extend_from_slice(&text[done..hole.at as usize]);
            done = hole.at as usize;
            let start = out.len();
            self.write(hole, out);
            after_value(out, start);
        }
        out.extend_from_slice(&text[done..]);
    }
}

impl Word {
    /// A word that is the same for every task.
    pub fn literal(text: impl Into<Vec<u8>>) -> Self {
        Self { text: text.into(), holes: Vec::new(), guarded: None }
    }

    /// Adds a hole at the end.
    pub fn push_hole(&mut self, filler: Filler) {
        self.holes.push(Hole {
            at: u32::try_from(self.text.len()).unwrap_or(u32::MAX),
            filler,
            ..Hole::default()
        });
    }

    /// Appends what the word is for one task. Its template must have passed [its check](super::Template::check).
    pub fn expand(&self, filling: &Filling<'_>, out: &mut Vec<u8>) {
        let Some(guarded) = &self.guarded else {
            return filling.fill(&self.text, &self.holes, out, |_, _| {});
        };
        let (start, mut are_plain) = (out.len(), true);
        filling
            .fill(&self.text, &self.holes, out, |out, at| are_plain &= GuardedScript::is_plain(&out[at..]));
        if guarded.is_always_used || !are_plain {
            out.truncate(start);
            filling.fill(&guarded.text, &guarded.holes, out, quote_unless_plain);
        }
    }

    /// What the word is for one task.
    pub fn expanded(&self, filling: &Filling<'_>) -> Vec<u8> {
        let mut out = Vec::new();
        self.expand(filling, &mut out);
        out
    }

    /// The same for a glob. A backslash comes before each byte of a value that would mean something there.
    pub fn expanded_as_glob(&self, filling: &Filling<'_>) -> Vec<u8> {
        let mut glob = Vec::new();
        filling.fill(&self.text, &self.holes, &mut glob, |out, start| {
            for byte in out.split_off(start) {
                out.extend(b"\\*?[".contains(&byte).then_some(b'\\').into_iter().chain([byte]));
            }
        });
        glob
    }

    /// Whether a part of the input goes into it.
    pub fn has_value(&self) -> bool {
        self.holes.iter().any(|hole| hole.filler.is_value())
    }

    pub(super) fn is_well_formed(&self) -> bool {
        self.versions().all(|(text, holes)| {
            !text.contains(&0)
                && holes.is_sorted_by_key(|hole| hole.at)
                && holes.last().is_none_or(|hole| hole.at as usize <= text.len())
        })
    }

    /// As the kernel does, it counts a pointer and a NUL. That also bounds the encoded size.
    pub(super) fn size(&self) -> usize {
        let of_holes = |holes: &[Hole]| holes.iter().map(|hole| hole.key.len() + 9).sum::<usize>();
        self.versions().map(|(text, holes)| text.len() + 9 + of_holes(holes)).sum()
    }

    /// Every hole that one expansion may fill.
    pub(super) fn most_holes(&self) -> impl Iterator<Item = &Hole> {
        self.versions().flat_map(|(_, holes)| holes)
    }

    fn versions(&self) -> impl Iterator<Item = (&[u8], &[Hole])> {
        let guarded = self.guarded.iter().map(|it| (&it.text[..], &it.holes[..]));
        std::iter::once((&self.text[..], &self.holes[..])).chain(guarded)
    }
}

fn quote_unless_plain(out: &mut Vec<u8>, start: usize) {
    if !GuardedScript::is_plain(&out[start..]) {
        let value = out.split_off(start);
        out.push(b'\'');
        out.extend(Vec::from_iter(value.split(|&byte| byte == b'\'')).join(&br"'\''"[..]));
        out.push(b'\'');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_forms_are_those_of_gnu_parallel() {
        for (path, wanted) in [
            ("a/b.c/d.tar.gz", ["a/b.c/d.tar", "d.tar.gz", "a/b.c", "d.tar"]),
            ("a.b/c", ["a.b/c", "c", "a.b", "c"]),
            ("c.txt", ["c", "c.txt", ".", "c"]),
            ("/c", ["/c", "c", "/", "c"]),
            ("a//b/", ["a//b/", "", "a", ""]),
            ("a/.rc", ["a/", ".rc", "a", ""]),
            ("/", ["/", "", "/", ""]),
            ("", ["", "", ".", ""]),
        ] {
            let forms = [Form::NoExtension, Form::Basename, Form::Dirname, Form::Stem];
            assert_eq!(forms.map(|form| form.of(path.as_bytes())), wanted.map(str::as_bytes), "{path}");
        }
    }

    #[test]
    fn a_field_that_a_row_lacks_or_spoils_is_empty() {
        let hole = Hole { at: 1, filler: Filler::Field, key: "a".into(), form: Form::Whole };
        let word = Word { holes: vec![hole], ..Word::literal("<>") };
        for (input, wanted) in
            [(r#"{"a":"x"}"#, "<x>"), (r#"{"a":"\u0000"}"#, "<>"), ("{}", "<>"), ("{", "<>")]
        {
            let mut out = Vec::new();
            word.expand(&Filling::new(0, input.as_bytes()), &mut out);
            assert_eq!(out, wanted.as_bytes());
        }
    }
}
