//! The most that one user's leases may have at once.

use std::fmt;

use bytesize::ByteSize;

use crate::{Amount, Kind, MilliCpus, MilliItems, Named, Resources};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Limited {
    Cpus,
    Mem,
    Named(Kind),
}

impl Limited {
    fn of(self, resources: &Resources) -> u64 {
        match self {
            Self::Cpus => resources.milli_cpus.0,
            Self::Mem => resources.mem_bytes,
            Self::Named(kind) => resources.named.get(kind).0,
        }
    }
}

/// Limits on some resources. The others have none.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quota(Vec<(Limited, u64)>);

impl Quota {
    /// Builds a quota from its wire form. The error is a hint for the user.
    pub fn new(amounts: &[Amount]) -> Result<Self, &'static str> {
        let mut limits = Vec::new();
        for Amount { name, count } in amounts {
            let limited = match &**name {
                "cpus" => Limited::Cpus,
                "mem" => Limited::Mem,
                other => Limited::Named(other.parse().or(Err("limit cpus, mem, or a resource such as gpu"))?),
            };
            if limits.len() == 10 || limits.iter().any(|(other, _)| *other == limited) {
                return Err("give at most 10 limits, each once");
            }
            let unit = if matches!(limited, Limited::Named(_)) { MilliItems::ONE.0 } else { 1 };
            limits.push((limited, count.saturating_mul(unit)));
        }
        Ok(Self(limits))
    }

    /// Whether it limits nothing.
    pub fn is_unlimited(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether it limits memory.
    pub fn limits_mem(&self) -> bool {
        self.0.iter().any(|&(limited, _)| limited == Limited::Mem)
    }

    /// How many more of `slot` it allows, beside what is `used`.
    pub fn slots_left(&self, used: Resources, slot: Resources) -> u32 {
        let fit = |&(it, most): &(Limited, u64)| most.saturating_sub(it.of(&used)).checked_div(it.of(&slot));
        self.0.iter().filter_map(fit).min().and_then(|slots| slots.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// The part of `used` that exceeds the quota.
    pub fn excess(&self, used: Resources) -> Resources {
        let over = |&(limited, most): &(Limited, u64)| match (limited, limited.of(&used).saturating_sub(most))
        {
            (Limited::Cpus, over) => Resources::new(MilliCpus(over), 0),
            (Limited::Mem, over) => Resources::new(MilliCpus(0), over),
            (Limited::Named(kind), over) => Resources {
                named: Named::new([(kind, MilliItems(over))]).unwrap_or_default(),
                ..Resources::NONE
            },
        };
        self.0.iter().map(over).fold(Resources::NONE, |sum, over| sum + over)
    }
}

/// As `--quota` takes it.
impl fmt::Display for Quota {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = self.0.iter().map(|&(limited, most)| match limited {
            Limited::Cpus => format!("cpus={}", MilliCpus(most)),
            Limited::Mem => format!("mem={}", ByteSize(most).display().iec().to_string().replace(' ', "")),
            Limited::Named(kind) => format!("{}={}", kind.name(), MilliItems(most)),
        });
        out.write_str(&Vec::from_iter(words).join(","))
    }
}
