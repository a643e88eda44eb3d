//! Resources that have a name, such as GPUs or licenses. They are kept inline, so that [`Resources`] stays `Copy`.
//!
//! [`Resources`]: crate::Resources

use std::fmt;
use std::str::FromStr;

use flatbuffers::{FlatBufferBuilder, ForwardsUOffset, Vector, WIPOffset};

use crate::pack::{Pack, Unpack, table};
use crate::{FrameError, generated};

const NAME_BYTES: usize = 16;
const MOST_KINDS: usize = 8;

table! {
    /// A quantity of a named resource, such as 2 of gpu.
    Amount, AmountArgs {
        name: String,
        count: u64,
    }
}

/// A resource's name.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind([u8; NAME_BYTES]);

impl Kind {
    /// As it was given.
    pub fn name(&self) -> &str {
        str::from_utf8(&self.0).expect("it is ASCII").trim_end_matches('\0')
    }
}

impl FromStr for Kind {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        if ["cpu", "cpus", "mem", "memory"].contains(&name) {
            return Err("cpus and memory have flags of their own: --cpus and --mem");
        }
        let is_allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'_';
        if !(1..=NAME_BYTES).contains(&name.len()) || !name.bytes().all(is_allowed) {
            return Err("a resource's name has 1 to 16 small letters, digits and underscores");
        }
        Ok(Self(std::array::from_fn(|at| name.as_bytes().get(at).copied().unwrap_or(0))))
    }
}

impl fmt::Debug for Kind {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())
    }
}

/// How many there are of each of up to 8 kinds. They are in order of their names, and none has a count of 0.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Named([(Kind, u32); MOST_KINDS]);

impl Named {
    /// Nothing of any kind.
    pub const NONE: Self = Self([(Kind([0; NAME_BYTES]), 0); MOST_KINDS]);
    /// The most of one kind that an agent may offer, or a task ask for.
    pub const MOST: u32 = 1_000_000;

    /// Checks the amounts that a user gave. The error is a hint for the user.
    pub fn new(amounts: impl IntoIterator<Item = (Kind, u32)>) -> Result<Self, &'static str> {
        let mut amounts = Vec::from_iter(amounts.into_iter().take(MOST_KINDS + 1));
        amounts.sort_unstable();
        match () {
            () if amounts.len() > MOST_KINDS => Err("give at most 8 kinds of resources"),
            () if amounts.windows(2).any(|pair| pair[0].0 == pair[1].0) => Err("give each resource once"),
            () => Ok(Self::of_sorted(amounts)),
        }
    }

    /// Parses a task's `NAME=N`. The error is a hint for the user.
    pub fn parse_need(text: &str) -> Result<(Kind, u32), &'static str> {
        let (name, count) = text.split_once('=').ok_or("write it as NAME=N, such as gpu=1")?;
        let count = count.trim().parse().ok().filter(|&count| count <= Self::MOST);
        Ok((
            name.trim().parse()?,
            count.ok_or("give how many each task needs, as a whole number up to 1000000")?,
        ))
    }

    /// Each kind that there is any of.
    pub fn iter(&self) -> impl Iterator<Item = (Kind, u32)> + Clone {
        self.0.iter().copied().take_while(|&(_, count)| count > 0)
    }

    /// Whether there is nothing of any kind.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0[0].1 == 0
    }

    /// How many there are of one kind.
    pub fn get(&self, kind: Kind) -> u32 {
        self.iter().find(|it| it.0 == kind).map_or(0, |it| it.1)
    }

    /// Combines the counts of each kind. Only a sum over several agents can have more kinds than fit, and then the
    /// last kinds are dropped.
    #[inline(never)]
    pub(crate) fn zip(&self, other: &Self, each: impl Fn(u64, u64) -> u64) -> Self {
        let mut kinds = Vec::from_iter(self.iter().chain(other.iter()).map(|(kind, _)| kind));
        kinds.sort_unstable();
        kinds.dedup();
        let count = |kind| each(self.get(kind).into(), other.get(kind).into()).try_into().unwrap_or(u32::MAX);
        Self::of_sorted(kinds.into_iter().map(|kind| (kind, count(kind))))
    }

    fn of_sorted(amounts: impl IntoIterator<Item = (Kind, u32)>) -> Self {
        let mut amounts = amounts.into_iter().filter(|&(_, count)| count > 0).fuse();
        Self(std::array::from_fn(|_| amounts.next().unwrap_or_default()))
    }
}

impl fmt::Debug for Named {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_map().entries(self.iter()).finish()
    }
}

type Amounts<'a> = Vector<'a, ForwardsUOffset<generated::Amount<'a>>>;

impl<'b> Pack<'b, Option<WIPOffset<Amounts<'b>>>> for Named {
    fn pack(&self, builder: &mut FlatBufferBuilder<'b>) -> Option<WIPOffset<Amounts<'b>>> {
        let amount = |(kind, count): (Kind, u32)| Amount { name: kind.name().into(), count: count.into() };
        Vec::from_iter(self.iter().map(amount)).pack(builder)
    }
}

impl Unpack<Option<Amounts<'_>>> for Named {
    fn unpack(raw: Option<Amounts<'_>>) -> Result<Self, FrameError> {
        let read = |it: generated::Amount<'_>| {
            Ok((it.name().unwrap_or_default().parse()?, it.count().try_into().unwrap_or(u32::MAX)))
        };
        let amounts: Result<Vec<_>, _> = raw.into_iter().flatten().take(MOST_KINDS + 1).map(read).collect();
        amounts.and_then(Self::new).map_err(FrameError::Invalid)
    }
}
