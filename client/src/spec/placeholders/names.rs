//! The names in a job's named inputs, and which of them a placeholder means.

use crate::spec::BadJob;

/// The key of the line or the number that parameters are crossed with.
pub(crate) const ITEM: &str = "item";
const MOST_LISTED: usize = 20;

/// What is under [`ITEM`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ItemKind {
    Line,
    Number,
}

#[derive(Clone, Default)]
pub(crate) struct InputNames {
    pub(crate) keys: Vec<String>,
    /// Where they were read, such as `in.csv, line 1`.
    pub(crate) place: Option<String>,
    pub(crate) item: Option<ItemKind>,
    /// Whether the input is empty, so that no name can be called wrong.
    pub(crate) are_unknown: bool,
}

impl InputNames {
    /// The key of exactly this name, or else the only one that is [alike](fold).
    pub(crate) fn find(&self, name: &str) -> Result<Option<&str>, BadJob> {
        if let Some(key) = self.keys.iter().find(|key| *key == name) {
            return Ok(Some(key));
        }
        // `{ ls }` is the shell's.
        let folded = Some(name).filter(|name| name.trim() == *name).map(fold);
        let mut alike = self.keys.iter().filter(|key| folded.as_ref().is_some_and(|it| *it == fold(key)));
        match (alike.next(), alike.next()) {
            (Some(one), Some(other)) => Err(BadJob::AmbiguousName(name.into(), one.clone(), other.clone())),
            (key, _) => Ok(key.map(String::as_str)),
        }
    }

    /// The same, and an error for what looks like a name and is none.
    pub(crate) fn require<'a>(&'a self, name: &'a str) -> Result<Option<&'a str>, BadJob> {
        if let Some(key) = self.find(name)? {
            return Ok(Some(key));
        }
        let is_made_with =
            |joiners: &str| name.chars().all(|char| is_in_name(char) || joiners.contains(char));
        let (folded, is_one_word) = (fold(name), name.starts_with(is_in_name) && is_made_with("-"));
        let keys = self.keys.iter().filter(|key| could_misspell(name, key));
        let distances = keys.map(|key| (strsim::osa_distance(&folded, &fold(key)), key));
        let nearest = distances.min().filter(|(distance, _)| *distance <= (name.len() / 3).max(1));
        let path = name.split_once(['.', '[']).filter(|(_, rest)| rest.starts_with(is_in_name));
        let outer = path.filter(|_| is_made_with("-.[]")).and_then(|(outer, _)| self.find(outer).ok()?);
        let hint = match (outer, nearest) {
            _ if self.are_unknown => return Ok(is_one_word.then_some(name)),
            (Some(key), _) => format!(
                "{{{key}}} gives the whole value, and no placeholder reaches into one; \
                 flatten the input, or write {{{{{name}}}}} for the text itself"
            ),
            (_, Some((_, key))) => format!("did you mean {{{}}}?", key.escape_debug()),
            _ if is_one_word => format!("use one of those, or write {{{{{name}}}}} for the text itself"),
            _ => return Ok(None),
        };
        Err(BadJob::UnknownName { name: name.into(), known: self.list(), hint })
    }

    pub(crate) fn list(&self) -> String {
        let mut known = Vec::from_iter(self.keys.iter().take(MOST_LISTED).map(|key| format!("{key:?}")));
        if self.keys.len() > MOST_LISTED {
            known.push("…".into());
        }
        known.join(", ") + &self.place.as_ref().map(|place| format!(" ({place})")).unwrap_or_default()
    }
}

/// Punctuation that the key lacks marks code, such as `{a,b}` or `{count++}`.
fn could_misspell(name: &str, key: &str) -> bool {
    name.starts_with(|char| is_in_name(char) || key.starts_with(char))
        && name.chars().all(|char| is_in_name(char) || " -.()[]".contains(char) || key.contains(char))
        && !name.contains("..")
}

pub(crate) fn is_in_name(char: char) -> bool {
    char.is_alphanumeric() || char == '_'
}

/// One spelling for names that differ only in letter case, or in the spaces, dashes and underscores between words.
pub fn fold(name: &str) -> String {
    let words = name.split(|char: char| char.is_whitespace() || "_-".contains(char));
    Vec::from_iter(words.filter(|word| !word.is_empty())).join("_").to_lowercase()
}
