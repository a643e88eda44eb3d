//! What is compared and gated.

use serde::{Deserialize, Serialize};

/// The unit of every time.
pub const SECONDS: &str = "s";
pub const BYTES: &str = "bytes";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Metric {
    #[default]
    Time,
    Cpu,
    Memory,
    Instructions,
}

impl Metric {
    pub fn parse(text: String) -> Result<Self, &'static str> {
        let mut all = [Self::Time, Self::Cpu, Self::Memory, Self::Instructions].into_iter();
        all.find(|metric| metric.name() == text).ok_or("give time, cpu, memory or instructions")
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Instructions => "instructions",
        }
    }

    pub fn unit(self) -> &'static str {
        match self {
            Self::Time | Self::Cpu => SECONDS,
            Self::Memory => BYTES,
            Self::Instructions => "instructions",
        }
    }

    /// What a sentence calls it.
    pub fn noun(self) -> &'static str {
        match self {
            Self::Time => "time",
            Self::Cpu => "cpu time",
            Self::Memory => "peak memory",
            Self::Instructions => "instruction count",
        }
    }

    /// A ratio that is closer to 1 than this is no difference. The length of a path changes a count a little, and always
    /// alike, so that no number of rounds would show it to be chance.
    pub fn resolution(self) -> f64 {
        if self == Self::Instructions { 0.0005 } else { 0.0 }
    }

    /// The smallest step that a bisection or a history reports by default. Two builds of the same code may differ by less.
    pub fn least_change(self) -> f64 {
        match self {
            Self::Time | Self::Cpu => 0.01,
            Self::Memory => 0.02,
            Self::Instructions => 0.001,
        }
    }
}
