//! Which instances to start and which to stop: a pure function of what a service is meant to be, and of what it has.

use std::collections::BTreeMap;

use kaon_schema::message::{Instance, InstanceState};
use kaon_schema::{AgentId, LeaseId};

use crate::store::rows::Course;

/// An index and a lease.
pub(super) type Key = (u64, LeaseId);

/// An instance that has not stopped.
pub(super) struct Placed {
    pub agent: AgentId,
    pub info: Instance,
}

impl Placed {
    pub fn is_running(&self) -> bool {
        self.info.state == InstanceState::Running
    }

    pub fn is_stopping(&self) -> bool {
        self.info.state == InstanceState::Stopping
    }
}

impl Course {
    pub(super) fn wanted(&self) -> u64 {
        if self.is_stopped { 0 } else { self.instances.into() }
    }

    /// The version that new instances get.
    pub(super) fn current(&self) -> u32 {
        self.stable.filter(|_| self.halt.is_some()).unwrap_or(self.target)
    }

    pub(super) fn is_updating(&self) -> bool {
        self.halt.is_none() && self.stable.is_some_and(|stable| stable != self.target)
    }
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Plan {
    pub stop: Vec<Key>,
    /// The indexes that need an instance of the current version.
    pub start: Vec<u64>,
    /// The old instances of those, which would give them room.
    pub in_the_way: Vec<Key>,
    /// Those that must stop before their successors start on another agent, once there is a slot for that.
    pub stop_for_move: Vec<Key>,
    /// Whether it stops an old instance that has no successor yet.
    pub opens_gap: bool,
}

/// An index with no instance holds an update up, unless it `ignores_gaps`. An instance on an agent that it
/// `must_leave` is replaced as an old one is.
pub(super) fn plan(
    course: &Course,
    members: &BTreeMap<Key, Placed>,
    stops_first: bool,
    ignores_gaps: bool,
    must_leave: impl Fn(AgentId) -> bool,
) -> Plan {
    let (mut plan, current, is_halted) = (Plan::default(), course.current(), course.halt.is_some());
    let surplus = members.range((course.wanted(), LeaseId(0))..).filter(|(_, member)| !member.is_stopping());
    plan.stop.extend(surplus.map(|(&key, _)| key));
    let (mut outdated, mut under_way, mut has_proof) = (Vec::new(), 0, false);
    for index in 0..course.wanted() {
        let all = || members.range((index, LeaseId(0))..=(index, LeaseId(u64::MAX)));
        let live = || all().filter(|(_, member)| !member.is_stopping());
        // Of equals, the one in the older lease stays.
        let best = |is_current: bool| {
            let of_kind = live()
                .rev()
                .filter(|(_, it)| (it.info.version == current && !must_leave(it.agent)) == is_current);
            of_kind
                .max_by_key(|(_, member)| member.is_running())
                .map(|(&key, member)| (key, member.is_running()))
        };
        let (new, mut old) = (best(true), best(false));
        // An old one stays for as long as it serves in a new one's place, or until its turn comes.
        old.take_if(|&mut (_, runs)| new.map_or(is_halted && !runs, |(_, new_runs)| new_runs || !runs));
        let is_kept = |key: &Key| [new, old].iter().flatten().any(|kept| kept.0 == *key);
        plan.stop.extend(live().map(|(&key, _)| key).filter(|key| !is_kept(key)));
        // Two of one index never share a lease.
        let must_wait = all()
            .any(|(_, it)| !is_kept(&(index, it.info.lease)) && (stops_first || it.info.version == current));
        match (new, old) {
            (Some((_, true)), _) => has_proof = true,
            (Some(_), _) => under_way += 1,
            (None, None) => {
                under_way += usize::from(!ignores_gaps);
                plan.start.extend((!must_wait).then_some(index));
            }
            (None, Some((key, runs))) => outdated
                .extend((!is_halted || must_leave(members[&key].agent)).then_some((runs, key, must_wait))),
        }
    }
    let width = match course.stable {
        None => usize::MAX,
        Some(_) if has_proof => (course.wanted() as usize / 4).max(1),
        Some(_) => 1,
    };
    outdated.sort_unstable();
    for (runs, key, must_wait) in outdated.into_iter().take(width.saturating_sub(under_way)) {
        if (stops_first || !runs) && must_leave(members[&key].agent) {
            plan.stop_for_move.push(key);
        } else if stops_first || !runs {
            plan.stop.push(key);
            plan.opens_gap = true;
        } else if !must_wait {
            plan.start.push(key.0);
            plan.in_the_way.extend((!must_leave(members[&key].agent)).then_some(key));
        }
    }
    plan
}
