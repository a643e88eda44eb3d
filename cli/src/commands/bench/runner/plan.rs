//! What a runner is asked to measure.

use serde::{Deserialize, Serialize};

/// One comparison: commands that take turns on the same cores.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The client's [`VERSION`](super::VERSION).
    pub version: u32,
    /// The first is the one that the others are compared with.
    pub contenders: Vec<Contender>,
    /// The arguments of a command that runs once, before all else.
    pub setup: Option<Vec<String>>,
    /// Further variables for every command.
    pub variables: Vec<(String, String)>,
    /// Rounds that are not timed.
    pub warmup: u32,
    /// Rounds that are. Without a number, as many as the noise calls for.
    pub runs: Option<u32>,
    /// Whether each command runs once more, under `perf`.
    pub profile: bool,
}

/// One command of a comparison.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Contender {
    /// What reports call it.
    pub name: String,
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// Those of a command that runs before each of its runs.
    pub prepare: Option<Vec<String>>,
}
