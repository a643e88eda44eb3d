//! Text with holes for a task's index and input, and what it becomes for one task.

use std::cell::OnceCell;
use std::io::Write;

use crate::Row;
use crate::pack::{choice, table};

choice! {
    /// The value that goes in a [`Hole`].
    Filler {
        /// The task's index, in decimal.
        Index,
        /// The task's input.
        Input,
        /// The value of a key of the task's input, which is a JSON object.
        Field,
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
    /// A place in a [`Word`] where a value of the task goes.
    Hole, HoleArgs {
        /// A byte offset in the text.
        at: u32,
        filler: Filler,
        /// Of a field.
        key: String,
        form: Form,
    }
}

impl std::fmt::Display for Hole {
    /// As a placeholder.
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let name = if self.filler == Filler::Index { "index" } else { &self.key };
        write!(out, "{{{name}{}}}", self.form.suffix())
    }
}

table! {
    /// Text with holes. Placeholders are found once, by the client, so no input is ever taken for one.
    Word, WordArgs {
        text: Vec<u8>,
        holes: Vec<Hole>,
    }
}

/// What one task has for the holes of all its words.
pub struct Filling<'a> {
    index: u64,
    input: &'a [u8],
    row: OnceCell<Option<Row<'a>>>,
}

impl<'a> Filling<'a> {
    /// For the task of this index and input.
    pub fn new(index: u64, input: &'a [u8]) -> Self {
        Self { index, input, row: OnceCell::new() }
    }
}

impl Word {
    /// A word that is the same for every task.
    pub fn literal(text: impl Into<Vec<u8>>) -> Self {
        Self { text: text.into(), holes: Vec::new() }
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
    pub fn expand(&self, Filling { index, input, row }: &Filling<'_>, out: &mut Vec<u8>) {
        let mut done = 0;
        for hole in &self.holes {
            out.extend_from_slice(&self.text[done..hole.at as usize]);
            done = hole.at as usize;
            match hole.filler {
                Filler::Index => write!(out, "{index}").expect("a Vec takes every write"),
                Filler::Input => out.extend_from_slice(hole.form.of(input)),
                // The client has checked its rows. One that it let through gives nothing, and never a NUL.
                Filler::Field => {
                    let row = row.get_or_init(|| Row::parse(input).ok());
                    let value =
                        row.as_ref().and_then(|row| row.get(&hole.key)).filter(|it| !it.contains('\0'));
                    out.extend_from_slice(hole.form.of(value.unwrap_or_default().as_bytes()));
                }
            }
        }
        out.extend_from_slice(&self.text[done..]);
    }

    pub(super) fn is_well_formed(&self) -> bool {
        !self.text.contains(&0)
            && self.holes.is_sorted_by_key(|hole| hole.at)
            && self.holes.last().is_none_or(|hole| hole.at as usize <= self.text.len())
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
        let word = Word { text: b"<>".to_vec(), holes: vec![hole] };
        for (input, wanted) in
            [(r#"{"a":"x"}"#, "<x>"), (r#"{"a":"\u0000"}"#, "<>"), ("{}", "<>"), ("{", "<>")]
        {
            let mut out = Vec::new();
            word.expand(&Filling::new(0, input.as_bytes()), &mut out);
            assert_eq!(out, wanted.as_bytes());
        }
    }
}
