//! What one check found, and how it is printed.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    Ok,
    /// kaon works, with less speed or without a feature.
    Warning,
    /// kaon doesn't work.
    Error,
}

impl Level {
    fn word(self) -> &'static str {
        ["ok", "warning", "error"][self as usize]
    }
}

#[derive(Debug)]
pub struct Finding {
    pub check: &'static str,
    pub level: Level,
    pub message: String,
    pub cure: Option<String>,
}

/// A check, by its name.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    pub fn ok(self, message: impl Display) -> Finding {
        // A cause may come on lines of its own.
        let message = Vec::from_iter(message.to_string().lines().map(str::trim)).join(": ");
        Finding { check: self.0, level: Level::Ok, message, cure: None }
    }

    pub fn warning(self, message: impl Display, cure: impl Display) -> Finding {
        Finding { level: Level::Warning, cure: Some(cure.to_string()), ..self.ok(message) }
    }

    pub fn error(self, message: impl Display, cure: impl Display) -> Finding {
        Finding { level: Level::Error, ..self.warning(message, cure) }
    }
}

impl Finding {
    pub fn json_line(&self) -> String {
        let Self { check, level, message, cure } = self;
        format!(
            "{}\n",
            serde_json::json!({"check": check, "level": level.word(), "message": message, "cure": cure})
        )
    }
}

impl Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:<9}{:<16}{}", self.level.word(), self.check, self.message)?;
        self.cure.iter().try_for_each(|cure| writeln!(out, "{:<25}hint: {cure}", ""))
    }
}
