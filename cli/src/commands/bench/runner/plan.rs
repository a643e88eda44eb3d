//! What a runner is asked to measure.

use serde::{Deserialize, Serialize};

/// One comparison: commands that take turns on the same cores. It travels as JSON, so its field names are fixed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BenchPlan {
    /// The client's [`VERSION`](super::VERSION).
    pub version: u32,
    /// The first is the one that the others are compared with.
    pub contenders: Vec<BenchCommand>,
    /// The arguments of a command that runs once, before all else.
    pub setup: Option<Vec<String>>,
    /// Further variables for every command.
    pub variables: Vec<(String, String)>,
    /// The number of untimed rounds.
    pub warmup: u32,
    /// The number of timed rounds. With `None`, the runner decides by the noise.
    pub runs: Option<u32>,
    /// Whether each command runs once more, under `perf`.
    pub profile: bool,
}

/// One command of a comparison.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BenchCommand {
    /// What reports call it.
    pub name: String,
    /// The program and its arguments.
    pub argv: Vec<String>,
    /// The arguments of a command that runs before each run of this one.
    pub prepare: Option<Vec<String>>,
}
