//! The messages about what has been leased over time.

use crate::pack::{choice, table};

choice! {
    /// What usage is summed by.
    #[allow(missing_docs)]
    UsageKey { User, Agent, Day, }
}

impl UsageKey {
    /// Its name in flags and JSON.
    pub fn word(self) -> &'static str {
        ["user", "agent", "day"][self as usize]
    }
}

impl std::str::FromStr for UsageKey {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        Self::ALL.iter().copied().find(|it| it.word() == word).ok_or("give user, agent or day")
    }
}

table! {
    /// Asks what was leased, in whole days of UTC. Answered by `UsageList`.
    AskUsage, AskUsageArgs {
        by: UsageKey,
        /// It begins with the day that was this long ago. If absent, with the oldest that is kept.
        since_us: Option<u64>,
        /// If not empty, only this user's. It doesn't go with `Agent`.
        user: String,
        /// Asks for the keys that follow this one.
        after: String,
    }
}

table! {
    /// What was leased by one user, on one agent, or in one day.
    UsageRow, UsageRowArgs {
        /// A name, or a date such as 2027-01-31.
        key: String,
        /// Cpus times microseconds.
        cpu_us: u64,
    }
}

table! {
    /// Some usage, by key.
    UsageList, UsageListArgs {
        rows: Vec<UsageRow>,
        last: bool,
    }
}
