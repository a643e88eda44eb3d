//! The items of one agent, such as GPUs, that leases have shares of.
//!
//! A share must lie within one item, and a task that asks for whole items must have them alone. So the sum of what is
//! left says too little: two GPUs that each hold a share of 0.6 have room for neither a third nor 0.8.

use std::collections::BTreeMap;

use kaon_schema::{Kind, MilliItems, Named, SharedItemId};

/// How much of each item is taken. An item that no lease has a share of is not listed.
#[derive(Default)]
pub(in crate::allocator) struct SharedItems(BTreeMap<SharedItemId, (Kind, u64)>);

impl SharedItems {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Replaces `old` slots of this size on an item with `new` ones. It does nothing for a slot with no share.
    pub fn change(&mut self, item: SharedItemId, slot: &Named, old: u32, new: u32) {
        let Some((kind, share)) = slot.share() else { return };
        let taken = self.0.remove(&item).map_or(0, |(_, taken)| taken);
        let taken = taken.saturating_sub(share.0 * u64::from(old)) + share.0 * u64::from(new);
        if taken > 0 {
            self.0.insert(item, (kind, taken));
        }
    }

    /// Of what no lease holds: the whole items, and the most room on any one shared item. One slot fits exactly if
    /// this covers it.
    pub fn usable(&self, unleased: &Named) -> Named {
        unleased.map(|kind, amount| {
            let rooms = || self.rooms(kind).map(|(room, _)| room);
            let unshared = MilliItems(amount.0.saturating_sub(rooms().sum()));
            amount.min(MilliItems(unshared.0 - unshared.share().0 + rooms().max().unwrap_or(0)))
        })
    }

    /// The fullest item that has room for a share, or else `new`, and how many such shares fit there.
    pub fn place(&self, kind: Kind, share: MilliItems, new: SharedItemId) -> (SharedItemId, u32) {
        let fullest = self.rooms(kind).filter(|&(room, _)| room >= share.0).min();
        let (room, item) = fullest.unwrap_or((MilliItems::ONE.0, new));
        (item, (room / share.0) as u32)
    }

    fn rooms(&self, kind: Kind) -> impl Iterator<Item = (u64, SharedItemId)> {
        let of_kind = self.0.iter().filter(move |(_, (its_kind, _))| *its_kind == kind);
        of_kind.map(|(&item, &(_, taken))| (MilliItems::ONE.0.saturating_sub(taken), item))
    }
}
