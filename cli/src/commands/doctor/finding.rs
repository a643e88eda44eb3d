//! What one check found, and how it is printed.

use std::fmt::{self, Display};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Ok,
    /// kaon works, with less speed or without a feature.
    Warning,
    /// kaon doesn't work.
    Error,
}

impl Severity {
    fn word(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Warning => "warning",
            Self::Error => "error",
        }
    }
}

#[derive(Debug)]
pub struct DoctorFinding {
    pub check: &'static str,
    pub level: Severity,
    pub message: String,
    pub hint: Option<String>,
}

/// A check, by its name.
#[derive(Clone, Copy)]
pub struct DoctorCheck(pub &'static str);

impl DoctorCheck {
    pub fn ok(self, message: impl Display) -> DoctorFinding {
        // A finding is one line, and an error's message may have several.
        let message = Vec::from_iter(message.to_string().lines().map(str::trim)).join(": ");
        DoctorFinding { check: self.0, level: Severity::Ok, message, hint: None }
    }

    pub fn warning(self, message: impl Display, hint: impl Display) -> DoctorFinding {
        DoctorFinding { level: Severity::Warning, hint: Some(hint.to_string()), ..self.ok(message) }
    }

    pub fn error(self, message: impl Display, hint: impl Display) -> DoctorFinding {
        DoctorFinding { level: Severity::Error, ..self.warning(message, hint) }
    }
}

impl DoctorFinding {
    pub fn json_line(&self) -> String {
        let Self { check, level, message, hint } = self;
        format!(
            "{}\n",
            serde_json::json!({"check": check, "level": level.word(), "message": message, "cure": hint})
        )
    }
}

impl Display for DoctorFinding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:<9}{:<16}{}", self.level.word(), self.check, self.message)?;
        if let Some(hint) = &self.hint {
            writeln!(out, "{:<25}hint: {hint}", "")?;
        }
        Ok(())
    }
}
