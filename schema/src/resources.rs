//! Amounts of cpu, memory and the rest, in integers, so that a thousand tasks of 0.02 cpus sum to exactly 20.

use std::fmt;
use std::ops::{Add, AddAssign, Mul, Sub, SubAssign};
use std::str::FromStr;

use bytesize::ByteSize;

use crate::pack::{number, table};
use crate::{Named, thousandths};

number! {
    /// Thousandths of a cpu.
    MilliCpus
}

impl MilliCpus {
    /// The most that one agent may offer, or one task ask for.
    pub const MAX: Self = Self::whole(1_000_000);

    /// That many whole cpus.
    pub const fn whole(cpus: u32) -> Self {
        Self(cpus as u64 * 1000)
    }
}

impl FromStr for MilliCpus {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const HINT: &str =
            "give a number of cpus from 0.001 to 1000000 with at most three decimals, such as 0.5";
        thousandths::parse(text).map(Self).filter(|cpus| (Self(1)..=Self::MAX).contains(cpus)).ok_or(HINT)
    }
}

impl fmt::Display for MilliCpus {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        thousandths::write(self.0, out)
    }
}

table! {
    /// What a task needs, or what an agent has.
    #[derive(Copy, PartialOrd, Ord, Hash)]
    Resources, ResourcesArgs {
        milli_cpus: MilliCpus,
        mem_bytes: u64,
        named: Named,
    }
}

impl Resources {
    /// The most memory that one agent may offer, or one task ask for. Sums over 65,000 agents still fit.
    pub const MAX_MEM_BYTES: u64 = 1 << 48;

    /// Nothing.
    pub const NONE: Self = Self::new(MilliCpus(0), 0);

    /// With no named resource.
    pub const fn new(milli_cpus: MilliCpus, mem_bytes: u64) -> Self {
        Self { milli_cpus, mem_bytes, named: Named::NONE }
    }

    /// The same, with that many cpus fewer.
    #[inline]
    pub fn without_cpus(mut self, less: MilliCpus) -> Self {
        self.milli_cpus.0 = self.milli_cpus.0.saturating_sub(less.0);
        self
    }

    /// Whether a task may ask for this, or an agent offer it.
    pub fn is_valid(self) -> bool {
        (MilliCpus(1)..=MilliCpus::MAX).contains(&self.milli_cpus)
            && self.mem_bytes <= Self::MAX_MEM_BYTES
            && self.named.check().is_ok()
    }

    /// Whether `other` fits in this.
    #[inline]
    pub fn covers(self, other: Self) -> bool {
        other.beside(&self).all(|(need, have)| have >= need)
    }

    /// How many of `slot` fit in this.
    #[inline]
    pub fn slots_of(self, slot: Self) -> u32 {
        let slots = slot.beside(&self).filter_map(|(need, have)| have.checked_div(need)).min();
        slots.and_then(|slots| slots.try_into().ok()).unwrap_or(u32::MAX)
    }

    /// The fewest of `slot` that cover this, in the resources that `slot` has any of.
    pub fn slots_to_cover(self, slot: Self) -> u32 {
        let slots =
            slot.beside(&self).filter(|&(each, _)| each > 0).map(|(each, need)| need.div_ceil(each)).max();
        slots.unwrap_or(0).try_into().unwrap_or(u32::MAX)
    }

    /// The largest part of any resource of `total` that this takes, where all of it is 2^40.
    #[inline]
    pub fn dominant_share(self, total: Self) -> u64 {
        let parts =
            self.beside(&total).filter_map(|(used, all)| (u128::from(used) << 40).checked_div(all.into()));
        parts.max().unwrap_or(0).try_into().unwrap_or(u64::MAX)
    }

    /// The amount of each resource that this may have, and `other`'s of the same.
    #[inline]
    fn beside(&self, other: &Self) -> impl Iterator<Item = (u64, u64)> {
        let named = self.named.iter().map(|(kind, count)| (count.0, other.named.get(kind).0));
        [(self.milli_cpus.0, other.milli_cpus.0), (self.mem_bytes, other.mem_bytes)].into_iter().chain(named)
    }

    /// In place, since most of its bytes are for named resources, which few have.
    #[inline]
    fn combine(&mut self, other: &Self, each: impl Fn(u64, u64) -> u64) {
        self.milli_cpus.0 = each(self.milli_cpus.0, other.milli_cpus.0);
        self.mem_bytes = each(self.mem_bytes, other.mem_bytes);
        if !self.named.is_empty() || !other.named.is_empty() {
            self.named = self.named.zip(&other.named, each);
        }
    }
}

impl Add for Resources {
    type Output = Self;
    #[inline]
    fn add(mut self, other: Self) -> Self {
        self += other;
        self
    }
}

/// What is left of each resource, which is never less than none.
impl Sub for Resources {
    type Output = Self;
    #[inline]
    fn sub(mut self, other: Self) -> Self {
        self -= other;
        self
    }
}

impl Mul<u32> for Resources {
    type Output = Self;
    #[inline]
    fn mul(mut self, slots: u32) -> Self {
        self.combine(&Self::NONE, |amount, _| amount.saturating_mul(slots.into()));
        self
    }
}

impl AddAssign for Resources {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.combine(&other, u64::saturating_add);
    }
}

impl SubAssign for Resources {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.combine(&other, u64::saturating_sub);
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = if self.milli_cpus == MilliCpus::whole(1) { "" } else { "s" };
        write!(out, "{} cpu{plural}", self.milli_cpus)?;
        if self.mem_bytes > 0 {
            write!(out, " and {}", ByteSize(self.mem_bytes).display().iec())?;
        }
        self.named.iter().try_for_each(|(kind, count)| write!(out, " and {count} {}", kind.name()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_fiftieths_are_exactly_twenty_cpus() {
        let task = Resources::new("0.02".parse().unwrap(), 0);
        assert_eq!((task * 1000).milli_cpus, MilliCpus::whole(20));
        assert_eq!((task * 1000).slots_of(task), 1000);
    }

    #[test]
    fn cpus_that_cannot_be_counted_exactly_are_refused() {
        for text in
            ["", ".", "0", "0.0001", "-1", "+1", "1e3", "NaN", "1,5", "1000001", "99999999999999999999"]
        {
            assert!(text.parse::<MilliCpus>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn cpus_read_back_as_they_print() {
        for milli in (1..20_000).chain([100_000, MilliCpus::MAX.0]) {
            assert_eq!(MilliCpus(milli).to_string().parse(), Ok(MilliCpus(milli)));
        }
        assert_eq!(".50".parse(), Ok(MilliCpus(500)));
    }
}
