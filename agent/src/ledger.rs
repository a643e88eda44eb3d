//! The agent's own account of what it has leased out. Whatever a master asks, it never exceeds what it has.
//! Revocable leases have an account of their own, since they lie over the others.

use kaon_schema::message::{Allot, Class, Freed, Recall, Resize, Slack, Vacant};
use kaon_schema::{LeaseId, Message, MilliCpus, Resources};
use rustc_hash::FxHashMap;

use crate::allotments::Allotments;
use crate::collector::Spare;
use crate::holdings::Holdings;
use crate::tenure::Load;

/// Why an order is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum BadOrder {
    #[error("a lease was ordered for another start of the master or of this agent")]
    Fenced,
    #[error("a lease was ordered for more than this agent has free")]
    TooLarge,
    #[error("a lease was ordered on other terms than it has, or to grow while it shrinks")]
    Inconsistent,
    #[error("a lease was ordered for no user")]
    NoUser,
}

struct Entry {
    user: String,
    holder: u32,
    /// The agent's shard that has it.
    shard: u32,
    class: Class,
    slot: Resources,
    slots: u32,
    recalled: u32,
    /// Whether it is from an earlier stay, and so unknown to the master.
    is_former: bool,
    /// Whether the tasks in its recalled slots have been evicted.
    is_evicted: bool,
}

pub(crate) struct Ledger {
    incarnation: u64,
    total: Resources,
    pub free: Resources,
    /// What revocable leases hold: all of them, and those of earlier stays.
    revocable: Resources,
    former_revocable: Resources,
    /// The cpus of the leases that are neither revocable nor a service's.
    pub batch: MilliCpus,
    pub spare: Spare,
    leases: FxHashMap<LeaseId, Entry>,
    pub bulk: Allotments,
    former: Holdings,
}

impl Ledger {
    pub fn new(incarnation: u64, total: Resources) -> Self {
        let (revocable, former_revocable, batch, spare, leases, bulk, former) = Default::default();
        Self {
            incarnation,
            total,
            free: total,
            revocable,
            former_revocable,
            batch,
            spare,
            leases,
            bulk,
            former,
        }
    }

    /// Books an order from the master of this epoch, for one of the agent's shards.
    pub fn on_resize(&mut self, order: &Resize, epoch: u32, shard: u32) -> Result<(), BadOrder> {
        if (order.epoch, order.incarnation) != (epoch, self.incarnation) {
            return Err(BadOrder::Fenced);
        }
        let Resize { holder, class, slot, .. } = *order;
        // That of the lease's first order counts.
        let user =
            self.leases.get(&order.lease).map(|old| &old.user).or(order.account.as_ref().map(|it| &it.user));
        let user = user.filter(|user| !user.is_empty()).ok_or(BadOrder::NoUser)?.clone();
        let new = Entry {
            user,
            holder,
            shard,
            class,
            slot,
            slots: 0,
            recalled: 0,
            is_former: false,
            is_evicted: false,
        };
        let old = self.leases.get(&order.lease).unwrap_or(&new);
        let growth = order.slots.saturating_sub(old.slots);
        let has_other_terms = (old.holder, old.class, old.slot) != (holder, class, slot) || !slot.is_valid();
        let is_idle =
            order.slots == old.slots && (order.recall == Recall::Finish || old.slots + old.recalled == 0);
        if has_other_terms || old.is_former || (growth > 0 && old.recalled > 0) || is_idle {
            return Err(BadOrder::Inconsistent);
        }
        let (room, more) =
            (if class == Class::Revocable { self.total - self.revocable } else { self.free }, slot * growth);
        if !room.covers(more) {
            return Err(BadOrder::TooLarge);
        }
        match class {
            Class::Revocable => self.revocable += more,
            _ => self.free -= more,
        }
        self.batch.0 += if class == Class::Batch { more.milli_cpus.0 } else { 0 };
        let recalled = old.recalled + old.slots.saturating_sub(order.slots);
        self.leases.insert(order.lease, Entry { slots: order.slots, recalled, ..new });
        Ok(())
    }

    /// The same for a bulk lease. A revocable one lies over all else, and is held to what is spare by eviction alone.
    pub fn on_allot(&mut self, order: &Allot, epoch: u32) -> Result<(), BadOrder> {
        let is_firm = order.class != Class::Revocable;
        match () {
            () if (order.epoch, order.incarnation) != (epoch, self.incarnation) => Err(BadOrder::Fenced),
            () if !if is_firm { self.free } else { self.total }.covers(order.more) => Err(BadOrder::TooLarge),
            () if order.account.user.is_empty() && order.more != Resources::NONE => Err(BadOrder::NoUser),
            () if !self.bulk.change(order) => Err(BadOrder::Inconsistent),
            () => {
                if is_firm {
                    self.free = self.free - order.more + order.less;
                    self.batch.0 = self.batch.0 + order.more.milli_cpus.0 - order.less.milli_cpus.0;
                }
                Ok(())
            }
        }
    }

    /// What a stay after the first begins with.
    pub fn first_vacant(&mut self) -> Vacant {
        Vacant { resources: self.free, holdings: self.former.take_all() }
    }

    /// Frees what tasks have given back to bulk leases of earlier stays. Returns what the master is to be told.
    pub fn take_vacated(&mut self) -> Option<Vacant> {
        if self.bulk.vacated.is_empty() && !self.former.has_changed() {
            return None;
        }
        let mut resources = Resources::NONE;
        for (user, [firm, revocable]) in self.bulk.vacated.drain(..) {
            self.former.subtract(&user, Class::Batch, firm);
            self.former.subtract(&user, Class::Revocable, revocable);
            resources += firm;
        }
        (self.free, self.batch.0) = (self.free + resources, self.batch.0 - resources.milli_cpus.0);
        Some(Vacant { resources, holdings: self.former.take_changed() })
    }

    /// What is spare, if revocable bulk leases have more than that, and what those have idle and in use.
    pub fn bulk_shortage(&self) -> Option<(Resources, [Resources; 2])> {
        let [idle, used] = Some(&self.bulk).filter(|bulk| !bulk.is_empty())?.sums(Class::Revocable);
        (!self.spare().covers(idle + used + self.bulk.former[1])).then(|| (self.spare(), [idle, used]))
    }

    /// What is leased and not revocable, less what is only offered.
    pub fn used(&self) -> Resources {
        self.total - self.free - self.bulk.sums(Class::Batch)[0]
    }

    /// What a bulk lease only offers is no reason to evict a task.
    fn spare(&self) -> Resources {
        if self.spare.is_pressed {
            Resources::NONE
        } else {
            self.free + self.spare.unused + self.bulk.sums(Class::Batch)[0]
        }
    }

    /// Counts every slot as recalled, and as from an earlier stay.
    pub fn recall_all(&mut self) {
        self.former_revocable = self.revocable;
        let idle = self.bulk.end_stay(&mut self.former);
        (self.free, self.batch.0) = (self.free + idle, self.batch.0 - idle.milli_cpus.0);
        for entry in self.leases.values_mut() {
            if !entry.is_former {
                self.former.add(&entry.user, entry.class, entry.slot * (entry.slots + entry.recalled));
            }
            (entry.recalled, entry.slots, entry.is_former) = (entry.recalled + entry.slots, 0, true);
            entry.is_evicted = false;
        }
    }

    pub fn has(&self, lease: LeaseId) -> bool {
        self.leases.contains_key(&lease)
    }

    /// What is only on offer is no work, but an agent that retires waits for it: a launch may be on its way.
    pub fn load(&self, is_retiring: bool) -> Load {
        let has_bulk_tasks = if is_retiring { !self.bulk.is_empty() } else { self.bulk.is_in_use() };
        match has_bulk_tasks || self.leases.values().any(|entry| entry.class != Class::Service) {
            true => Load::Tasks,
            false if self.leases.is_empty() => Load::None,
            false => Load::Services,
        }
    }

    /// What the master needs to know to lease what is spare, given what it was last `told`.
    pub fn slack(&self, told: &Slack) -> Slack {
        // Each task of a framework's would cost two messages. The first revocable slot brings the truth out.
        let [_, used] = self.bulk.sums(Class::Batch);
        let untold =
            if self.revocable == Resources::NONE { used - told.used_in_bulk } else { Resources::NONE };
        Slack {
            used_in_bulk: used - untold,
            unused: self.spare.unused,
            withheld: if self.spare.is_pressed {
                self.total
            } else {
                self.former_revocable + self.bulk.former[1]
            },
        }
    }

    /// While revocable leases hold more than is spare: those whose recalled slots must come free now, and their shards.
    /// The master hears of the same shortage, and recalls enough.
    pub fn take_evictions(&mut self) -> Vec<(u32, LeaseId)> {
        if self.revocable == Resources::NONE
            || self.spare().covers(self.revocable + self.bulk.sums(Class::Revocable)[1])
        {
            return Vec::new();
        }
        let recalled =
            self.leases.iter_mut().filter(|(_, it)| it.class == Class::Revocable && it.recalled > 0);
        recalled
            .filter_map(|(&id, it)| (!std::mem::replace(&mut it.is_evicted, true)).then_some((it.shard, id)))
            .collect()
    }

    /// Returns what the master is to be told.
    pub fn on_freed(&mut self, freed: &Freed) -> Option<Message> {
        let entry = self.leases.get_mut(&freed.lease)?;
        let slots = freed.slots.min(entry.recalled);
        let (resources, class, is_former) = (entry.slot * slots, entry.class, entry.is_former);
        entry.recalled -= slots;
        if is_former {
            self.former.subtract(&entry.user, class, resources);
        }
        match class {
            Class::Revocable => self.revocable -= resources,
            _ => self.free += resources,
        }
        self.batch.0 -= if class == Class::Batch { resources.milli_cpus.0 } else { 0 };
        if entry.slots + entry.recalled == 0 {
            self.leases.remove(&freed.lease);
        }
        if is_former && class == Class::Revocable {
            self.former_revocable -= resources;
            return None;
        }
        Some(if is_former {
            Vacant { resources, holdings: self.former.take_changed() }.into()
        } else {
            Freed { lease: freed.lease, slots }.into()
        })
    }
}

#[cfg(test)]
mod tests {
    use kaon_schema::MilliCpus;
    use kaon_schema::message::{Account, Holding};

    use super::*;

    const CPU: Resources = Resources::new(MilliCpus(1000), 0);

    fn order(lease: u64, slots: u32) -> Resize {
        let account = Some(Account { user: "ada".into(), ..Account::default() });
        Resize {
            lease: LeaseId(lease),
            epoch: 3,
            incarnation: 7,
            slot: CPU,
            slots,
            account,
            ..Resize::default()
        }
    }

    #[test]
    fn a_lease_for_no_user_is_refused() {
        let mut ledger = Ledger::new(7, CPU);
        for account in [None, Some(Account { is_admin: true, ..Account::default() })] {
            assert_eq!(ledger.on_resize(&Resize { account, ..order(1, 1) }, 3, 0), Err(BadOrder::NoUser));
        }
        let allot = Allot { epoch: 3, incarnation: 7, more: CPU, ..Allot::default() };
        assert_eq!(ledger.on_allot(&allot, 3), Err(BadOrder::NoUser));
    }

    #[test]
    fn each_new_master_hears_what_a_user_still_has_of_earlier_stays() {
        let mut ledger = Ledger::new(7, CPU * 9);
        let vacant = |free, held| Vacant {
            resources: CPU * free,
            holdings: vec![Holding { user: "ada".into(), class: Class::Batch, resources: CPU * held }],
        };
        ledger.on_resize(&order(1, 2), 3, 0).unwrap();
        let account = order(1, 1).account.unwrap();
        ledger
            .on_allot(&Allot { epoch: 3, incarnation: 7, account, more: CPU * 3, ..Allot::default() }, 3)
            .unwrap();
        let ticket = ledger.bulk.take(Default::default(), [CPU, Resources::NONE]).unwrap();
        for _ in 0..2 {
            ledger.recall_all();
            assert_eq!(ledger.first_vacant(), vacant(6, 3));
        }
        assert_eq!(ledger.on_freed(&Freed { lease: LeaseId(1), slots: 2 }), Some(vacant(2, 1).into()));
        ledger.bulk.give_back(ticket);
        assert_eq!([ledger.take_vacated(), ledger.take_vacated()], [Some(vacant(1, 0)), None]);
    }

    #[test]
    fn a_recalled_slot_is_not_leased_again_until_it_is_freed() {
        let mut ledger = Ledger::new(7, CPU * 4);
        assert_eq!(ledger.on_resize(&order(1, 4), 3, 0), Ok(()));
        assert_eq!(ledger.on_resize(&order(1, 2), 3, 0), Ok(()));
        assert_eq!(ledger.on_resize(&order(2, 1), 3, 0), Err(BadOrder::TooLarge));
        assert_eq!(ledger.on_resize(&order(1, 3), 3, 0), Err(BadOrder::Inconsistent));
        ledger.on_freed(&Freed { lease: LeaseId(1), slots: 9 });
        assert_eq!(ledger.on_resize(&order(2, 3), 3, 0), Err(BadOrder::TooLarge));
        assert_eq!(ledger.on_resize(&order(2, 2), 3, 0), Ok(()));
    }

    #[test]
    fn recalled_revocable_slots_are_evicted_only_while_too_little_is_spare() {
        let (mut ledger, revocable) =
            (Ledger::new(7, CPU * 4), |slots| Resize { class: Class::Revocable, ..order(2, slots) });
        ledger.spare.unused = CPU * 3;
        for order in [Resize { class: Class::Service, ..order(1, 4) }, revocable(3), revocable(2)] {
            assert_eq!(ledger.on_resize(&order, 3, 0), Ok(()));
        }
        assert_eq!(ledger.take_evictions(), []);
        ledger.spare.unused = CPU * 2;
        assert_eq!([ledger.take_evictions(), ledger.take_evictions()], [vec![(0, LeaseId(2))], vec![]]);
        ledger.recall_all();
        assert_eq!(ledger.on_freed(&Freed { lease: LeaseId(2), slots: 1 }), None);
        assert_eq!((ledger.slack(&Slack::default()).withheld, ledger.take_evictions()), (CPU * 2, vec![]));
        ledger.spare.is_pressed = true;
        assert_eq!((ledger.slack(&Slack::default()).withheld, ledger.take_evictions().len()), (CPU * 4, 1));
    }

    #[test]
    fn an_order_from_or_for_another_life_is_refused() {
        assert_eq!(Ledger::new(7, CPU).on_resize(&order(1, 1), 4, 0), Err(BadOrder::Fenced));
        assert_eq!(Ledger::new(8, CPU).on_resize(&order(1, 1), 3, 0), Err(BadOrder::Fenced));
    }
}
