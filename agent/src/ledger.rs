//! The agent's own account of what it has leased out. Whatever a master asks, it never exceeds what it has.

use kaon_schema::message::{Freed, Resize, Vacant};
use kaon_schema::{LeaseId, Message, Resources};
use rustc_hash::FxHashMap;

/// Why an order is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadOrder {
    #[error("a lease was ordered for another start of the master or of this agent")]
    Fenced,
    #[error("a lease was ordered for more than this agent has free")]
    TooLarge,
    #[error("a lease was ordered on other terms than it has, or to grow while it shrinks")]
    Inconsistent,
}

struct Entry {
    holder: u32,
    slot: Resources,
    slots: u32,
    recalled: u32,
    /// Whether it is from an earlier stay, and so unknown to the master.
    is_former: bool,
}

pub(crate) struct Ledger {
    incarnation: u64,
    pub free: Resources,
    leases: FxHashMap<LeaseId, Entry>,
}

impl Ledger {
    pub fn new(incarnation: u64, total: Resources) -> Self {
        Self { incarnation, free: total, leases: FxHashMap::default() }
    }

    /// Books an order from the master of this epoch.
    pub fn on_resize(&mut self, order: &Resize, epoch: u32) -> Result<(), BadOrder> {
        if (order.epoch, order.incarnation) != (epoch, self.incarnation) {
            return Err(BadOrder::Fenced);
        }
        let new = Entry { holder: order.holder, slot: order.slot, slots: 0, recalled: 0, is_former: false };
        let old = self.leases.get(&order.lease).unwrap_or(&new);
        let growth = order.slots.saturating_sub(old.slots);
        let has_other_terms = (old.holder, old.slot) != (order.holder, order.slot) || !order.slot.is_valid();
        if has_other_terms || old.is_former || (growth > 0 && old.recalled > 0) || order.slots == old.slots {
            return Err(BadOrder::Inconsistent);
        }
        if !self.free.covers(order.slot * growth) {
            return Err(BadOrder::TooLarge);
        }
        self.free -= order.slot * growth;
        let recalled = old.recalled + old.slots.saturating_sub(order.slots);
        self.leases.insert(order.lease, Entry { slots: order.slots, recalled, ..new });
        Ok(())
    }

    /// Counts every slot as recalled, and as from an earlier stay.
    pub fn recall_all(&mut self) {
        for entry in self.leases.values_mut() {
            (entry.recalled, entry.slots, entry.is_former) = (entry.recalled + entry.slots, 0, true);
        }
    }

    /// Returns what the master is to be told.
    pub fn on_freed(&mut self, freed: &Freed) -> Option<Message> {
        let entry = self.leases.get_mut(&freed.lease)?;
        let slots = freed.slots.min(entry.recalled);
        let (resources, is_former) = (entry.slot * slots, entry.is_former);
        entry.recalled -= slots;
        self.free += resources;
        if entry.slots + entry.recalled == 0 {
            self.leases.remove(&freed.lease);
        }
        Some(if is_former { Vacant { resources }.into() } else { Freed { lease: freed.lease, slots }.into() })
    }
}

#[cfg(test)]
mod tests {
    use kaon_schema::MilliCpus;

    use super::*;

    const CPU: Resources = Resources { milli_cpus: MilliCpus(1000), mem_bytes: 0 };

    fn order(lease: u64, slots: u32) -> Resize {
        Resize { lease: LeaseId(lease), epoch: 3, incarnation: 7, slot: CPU, slots, ..Resize::default() }
    }

    #[test]
    fn a_recalled_slot_is_not_leased_again_until_it_is_freed() {
        let mut ledger = Ledger::new(7, CPU * 4);
        assert_eq!(ledger.on_resize(&order(1, 4), 3), Ok(()));
        assert_eq!(ledger.on_resize(&order(1, 2), 3), Ok(()));
        assert_eq!(ledger.on_resize(&order(2, 1), 3), Err(BadOrder::TooLarge));
        assert_eq!(ledger.on_resize(&order(1, 3), 3), Err(BadOrder::Inconsistent));
        ledger.on_freed(&Freed { lease: LeaseId(1), slots: 9 });
        assert_eq!(ledger.on_resize(&order(2, 3), 3), Err(BadOrder::TooLarge));
        assert_eq!(ledger.on_resize(&order(2, 2), 3), Ok(()));
    }

    #[test]
    fn an_order_from_or_for_another_life_is_refused() {
        assert_eq!(Ledger::new(7, CPU).on_resize(&order(1, 1), 4), Err(BadOrder::Fenced));
        assert_eq!(Ledger::new(8, CPU).on_resize(&order(1, 1), 3), Err(BadOrder::Fenced));
    }
}
