//! Agents' labels, and the conditions that jobs put on them.

use std::str::FromStr;

use crate::message::AgentInfo;
use crate::pack::table;
use crate::{InvalidJob, limits};

const HINT: &str = "write it as KEY=VALUE, each of 1 to 128 letters, digits, dots, dashes and underscores";

table! {
    /// Requires that an agent has a label, or that it lacks one. An agent's name counts as the label `name=NAME`.
    #[derive(Hash)]
    Constraint, ConstraintArgs {
        /// As `KEY=VALUE`.
        label: String,
        negated: bool,
    }
}

impl FromStr for Constraint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let label = text.replacen("!=", "=", 1);
        let negated = label.len() < text.len();
        if is_label(&label) {
            Ok(Self { label, negated })
        } else {
            Err("write it as rack=a, rack!=a or name=NODE")
        }
    }
}

impl std::fmt::Display for Constraint {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(&self.label.replacen('=', if self.negated { "!=" } else { "=" }, 1))
    }
}

impl AgentInfo {
    /// Whether it meets all of them.
    pub fn meets(&self, constraints: &[Constraint]) -> bool {
        let has =
            |label: &String| self.labels.contains(label) || label.strip_prefix("name=") == Some(&self.name);
        constraints.iter().all(|it| has(&it.label) != it.negated)
    }
}

fn key(label: &str) -> Option<&str> {
    label.split('=').next()
}

fn is_label(text: &str) -> bool {
    text.split_once('=').is_some_and(|(key, value)| crate::is_agent_name(key) && crate::is_agent_name(value))
}

/// Checks one agent's labels. The error is a hint for the user.
pub fn check_labels(labels: &[String]) -> Result<(), &'static str> {
    match () {
        () if labels.len() > limits::LABELS => Err("give at most 64 labels"),
        () if labels.iter().any(|label| label.starts_with("name=")) => Err("set the name with --name"),
        () if (1..labels.len())
            .any(|at| labels[..at].iter().any(|earlier| key(earlier) == key(&labels[at]))) =>
        {
            Err("give each key once")
        }
        () if labels.iter().all(|label| is_label(label)) => Ok(()),
        () => Err(HINT),
    }
}

/// Checks one job's constraints.
pub fn check_constraints(constraints: &[Constraint]) -> Result<(), InvalidJob> {
    let are_sound = constraints.len() <= limits::LABELS && constraints.iter().all(|it| is_label(&it.label));
    if are_sound { Ok(()) } else { Err(InvalidJob::Constraint) }
}
