//! Resources that have a name, such as GPUs or licenses. They are kept inline, so that [`Resources`] stays `Copy`.
//!
//! [`Resources`]: crate::Resources

use std::fmt;
use std::str::FromStr;

use flatbuffers::{FlatBufferBuilder, ForwardsUOffset, Vector, WIPOffset};

use crate::pack::{Pack, Unpack, table};
use crate::{FrameError, generated, thousandths};

const NAME_BYTES: usize = 16;
const MOST_KINDS: usize = 8;
const NEED_HINT: &str = "give how many each task needs, as a whole number up to 1000000, or as a share of one item from 0.001 to 0.999";

table! {
    /// A quantity of a named resource, such as 2 of gpu.
    Amount, AmountArgs {
        name: String,
        count: u64,
    }
}

/// Thousandths of the items of a named resource.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MilliItems(pub u64);

impl MilliItems {
    /// One item.
    pub const ONE: Self = Self(1000);

    /// How many whole items it has.
    pub fn whole(self) -> u64 {
        self.0 / Self::ONE.0
    }

    /// The part of an item that it has beyond those.
    pub fn share(self) -> Self {
        Self(self.0 % Self::ONE.0)
    }
}

/// That many whole items.
impl From<u32> for MilliItems {
    fn from(count: u32) -> Self {
        Self(u64::from(count) * Self::ONE.0)
    }
}

impl fmt::Display for MilliItems {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        thousandths::write(self.0, out)
    }
}

impl fmt::Debug for MilliItems {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        thousandths::write(self.0, out)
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
pub struct Named([(Kind, MilliItems); MOST_KINDS]);

impl Named {
    /// Nothing of any kind.
    pub const NONE: Self = Self([(Kind([0; NAME_BYTES]), MilliItems(0)); MOST_KINDS]);
    /// The most of one kind that an agent may offer, or a task ask for.
    pub const MOST: u32 = 1_000_000;

    /// Takes whole numbers or [`MilliItems`]. The error is a hint for the user.
    pub fn new(
        amounts: impl IntoIterator<Item = (Kind, impl Into<MilliItems>)>,
    ) -> Result<Self, &'static str> {
        let amounts = amounts.into_iter().take(MOST_KINDS + 1).map(|(kind, count)| (kind, count.into()));
        let mut amounts = Vec::from_iter(amounts);
        amounts.sort_unstable();
        match () {
            () if amounts.len() > MOST_KINDS => Err("give at most 8 kinds of resources"),
            () if amounts.windows(2).any(|pair| pair[0].0 == pair[1].0) => Err("give each resource once"),
            () => Ok(Self::of_sorted(amounts)),
        }
    }

    /// Parses a task's `NAME=N`. The error is a hint for the user.
    pub fn parse_need(text: &str) -> Result<(Kind, MilliItems), &'static str> {
        let (name, count) = text.split_once('=').ok_or("write it as NAME=N, such as gpu=1")?;
        let need = (name.trim().parse()?, thousandths::parse(count.trim()).map(MilliItems).ok_or(NEED_HINT)?);
        Self::of_sorted([need]).check().map(|()| need)
    }

    /// Checks that a task may ask for this. The error is a hint for the user.
    pub fn check(&self) -> Result<(), &'static str> {
        let is_valid =
            |count: MilliItems| count <= Self::MOST.into() && (count.whole() == 0 || count.share().0 == 0);
        match () {
            () if !self.iter().all(|(_, count)| is_valid(count)) => Err(NEED_HINT),
            () if self.iter().filter(|(_, count)| count.whole() == 0).count() > 1 => {
                Err("ask for a share of only one resource, and for whole items of the others")
            }
            () => Ok(()),
        }
    }

    /// Each kind that there is any of.
    pub fn iter(&self) -> impl Iterator<Item = (Kind, MilliItems)> + Clone {
        self.0.iter().copied().take_while(|&(_, count)| count.0 > 0)
    }

    /// Whether there is nothing of any kind.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0[0].1.0 == 0
    }

    /// How many there are of one kind.
    pub fn get(&self, kind: Kind) -> MilliItems {
        self.iter().find(|it| it.0 == kind).map_or(MilliItems(0), |it| it.1)
    }

    /// Of what one task needs: the kind of which it has less than one item, and how much.
    pub fn share(&self) -> Option<(Kind, MilliItems)> {
        self.iter().find(|(_, count)| count.whole() == 0)
    }

    /// Changes the amount of each kind.
    pub fn map(&self, change: impl Fn(Kind, MilliItems) -> MilliItems) -> Self {
        Self::of_sorted(self.iter().map(|(kind, count)| (kind, change(kind, count))))
    }

    /// Combines the counts of each kind. Only a sum over several agents can have more kinds than fit, and then the
    /// last kinds are dropped.
    #[inline(never)]
    pub(crate) fn zip(&self, other: &Self, each: impl Fn(u64, u64) -> u64) -> Self {
        let mut kinds = Vec::from_iter(self.iter().chain(other.iter()).map(|(kind, _)| kind));
        kinds.sort_unstable();
        kinds.dedup();
        Self::of_sorted(
            kinds.into_iter().map(|kind| (kind, MilliItems(each(self.get(kind).0, other.get(kind).0)))),
        )
    }

    fn of_sorted(amounts: impl IntoIterator<Item = (Kind, MilliItems)>) -> Self {
        let mut amounts = amounts.into_iter().filter(|&(_, count)| count.0 > 0).fuse();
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
        let amounts = Vec::from_iter(self.iter().map(|(kind, count)| {
            let name = Some(builder.create_string(kind.name()));
            let args =
                generated::AmountArgs { name, count: count.whole(), thousandths: count.share().0 as u16 };
            generated::Amount::create(builder, &args)
        }));
        (!amounts.is_empty()).then(|| builder.create_vector(&amounts))
    }
}

impl Unpack<Option<Amounts<'_>>> for Named {
    fn unpack(raw: Option<Amounts<'_>>) -> Result<Self, FrameError> {
        let read = |it: generated::Amount<'_>| {
            let whole = MilliItems::from(u32::try_from(it.count()).unwrap_or(u32::MAX));
            Ok((it.name().unwrap_or_default().parse()?, MilliItems(whole.0 + u64::from(it.thousandths()))))
        };
        let amounts: Result<Vec<_>, _> = raw.into_iter().flatten().take(MOST_KINDS + 1).map(read).collect();
        amounts.and_then(Self::new).map_err(FrameError::Invalid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::OpenClaim;
    use crate::{Message, Resources};

    #[test]
    fn a_need_is_whole_items_or_an_exact_share_of_one() {
        let need = |count| Named::parse_need(&format!("gpu={count}")).map(|(_, count)| count.0).ok();
        assert_eq!(["0", "2", "2.0", "0.25", ".001"].map(need), [0, 2000, 2000, 250, 1].map(Some));
        assert_eq!(["", ".", "1.5", "0.0001", "-1", "1e3", "1000001"].map(need), [None; 7]);
        let two_shares = ["gpu=0.5", "fpga=0.5"].map(|text| Named::parse_need(text).unwrap());
        assert!(Named::new(two_shares).unwrap().check().is_err());
    }

    #[test]
    fn a_sum_of_shares_crosses_the_wire_exactly() {
        let named = Named::new([Named::parse_need("gpu=0.333").unwrap()]).unwrap();
        let slot = Resources { named, ..Resources::NONE } * 7;
        let message = Message::from(OpenClaim { slot, ..OpenClaim::default() });
        assert_eq!(crate::decode(&crate::encode(&message)).unwrap(), message);
        assert_eq!(slot.to_string(), "0 cpus and 2.331 gpu");
    }
}
