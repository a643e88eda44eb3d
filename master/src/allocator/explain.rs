//! Why a claim doesn't get the slots that it wants, in words.

use std::cmp::Reverse;

use kaon_schema::ClaimId;
use kaon_schema::message::{Class, Obstacle, Reason};

use super::ClaimTerms;
use super::long_waits::EXTRA_CPUS;
use super::quotas::{allowance, fits_quota};
use super::reclaim::is_outranked;
use super::state::TierState;
use crate::auth::UserId;

const USERS_NAMED: usize = 5;

pub(super) fn claim(tier: &TierState, id: ClaimId) -> Option<Reason> {
    let claim = tier.claims.get(&id).filter(|claim| claim.unmet() > 0)?;
    let ClaimTerms { user, slot, class, priority, .. } = claim.terms;
    if let Some(reason) = super::lending::explain(tier, id).filter(|_| tier.fits_an_agent(id)) {
        return Some(reason);
    }
    let name = |user: UserId| tier.users.get(user).map_or("a revoked user", |it| &it.info.name);
    if let Some(quota) = tier.quota(user).filter(|_| allowance(tier, id) == 0) {
        let (name, held) = (name(user), tier.usage(user).held);
        if tier.is_recovering {
            let message =
                format!("the master has restarted, and not all agents have said what {name} has of a quota");
            return Some(Reason::new(Obstacle::Master, message, "it goes on within --agent-timeout"));
        }
        if tier.without_mem.contains(&id) {
            let hint = match tier.users.get(user).is_some_and(|it| it.with_default_mem(slot) != slot) {
                true => "it goes on with the default once its running tasks have ended".into(),
                false => format!(
                    "start it again with --mem, or have an admin run `kaon token update {name} --default-mem SIZE`"
                ),
            };
            let message = format!("{name} has a quota of {quota}, and its tasks ask for no memory");
            return Some(Reason::new(Obstacle::Quota, message, hint));
        }
        let wait = match fits_quota(tier, id) {
            true => format!("it goes on as {name}'s tasks end"),
            false => "no such task fits in it".into(),
        };
        return Some(Reason::new(
            Obstacle::Quota,
            format!("{name} has {held} of a quota of {quota}, and each task asks for {slot}"),
            format!(
                "{wait}; an admin can run `kaon token update {name} --quota {quota}` with a higher number"
            ),
        ));
    }
    if !tier.fits_an_agent(id) {
        let (message, hint) = match class {
            Class::Revocable => ("no agent has that much to spare", "wait, or submit it without --revocable"),
            _ => (
                "services have that on every agent that is large enough, or actors do",
                "stop or scale a service, or start another agent",
            ),
        };
        return Some(Reason::new(
            Obstacle::Resource,
            format!("each task asks for {slot}, and {message}"),
            hint,
        ));
    }
    if is_outranked(tier, id) {
        let message =
            format!("a job of {}'s with a higher priority than {priority} is waiting too", name(user));
        return Some(Reason::new(
            Obstacle::Turn,
            message,
            "wait for that, cancel it, or submit with a higher --priority",
        ));
    }
    let mut holders = Vec::from_iter(tier.holders());
    holders.sort_by_key(|&(user, held)| (Reverse(held.dominant_share(tier.shares.total())), user));
    let mut own = tier.shares.holding_of(user).chain(tier.shares.waiting_of(user));
    let helps = [
        Some("more agents"),
        own.any(|other| other != id).then_some("a higher --priority"),
        holders.iter().any(|&(other, _)| other != user).then_some("a greater weight"),
    ];
    let helps = Vec::from_iter(helps.into_iter().flatten()).join(" or ");
    let is_kept_out = tier.kept_out.contains_key(&user) && slot.milli_cpus <= EXTRA_CPUS;
    let extra = if is_kept_out { ", or on an extra cpu after a minute with none" } else { "" };
    let holding = |&(user, held)| format!("{} has {held} (weight {})", name(user), tier.shares.weight(user));
    let holders = Vec::from_iter(holders.iter().take(USERS_NAMED).map(holding)).join(", ");
    let reserved_agent = claim.reserved_agents.first().map(|agent| &tier.agents[agent].info.name);
    Some(Reason::new(
        Obstacle::Turn,
        match reserved_agent {
            Some(agent) => format!("it is next on {agent}, once tasks there have ended; {holders}"),
            None => format!("no agent has {slot} free; {holders}"),
        },
        format!("it goes on as tasks end{extra}; {helps} would give it more"),
    ))
}
