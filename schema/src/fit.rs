//! Says why no agent can run something, in the same words for a master and a client.

use std::collections::BTreeSet;

use crate::message::{AgentInfo, Obstacle, Reason, Unfit};
use crate::{Constraint, Resources};

impl AgentInfo {
    /// How far an agent is from these needs. The nearest agent has the lowest value.
    pub fn distance(&self, needs: Resources) -> impl Ord {
        ((needs - self.resources).dominant_share(needs), &self.name)
    }
}

impl Unfit {
    /// The part that matters to a user, who is told again only when it changes, and not each time a similar agent leaves.
    pub fn cause_key(&self) -> (Obstacle, Option<Resources>) {
        (self.reason.obstacle, self.nearest.as_ref().map(|agent| agent.resources))
    }
}

impl Reason {
    /// For a `thing` that none of the `agents` in a cluster can run, or that only draining ones can.
    pub fn unfit(thing: &str, needs: Resources, on: &[Constraint], agents: &[&AgentInfo]) -> Self {
        let allowed = || agents.iter().filter(|agent| agent.meets(on));
        let is_named = on.iter().any(|it| !it.negated && it.label.starts_with("name="));
        let which = if on.is_empty() { "" } else { " that --on allows" };
        match allowed().min_by_key(|agent| agent.distance(needs)) {
            Some(AgentInfo { name, resources, .. }) if resources.covers(needs) => {
                let message = match is_named {
                    true => format!("its agent, {name}, is draining"),
                    false => format!("every agent that could run it is draining, such as {name}"),
                };
                Self::new(Obstacle::Drain, message, format!("`kaon undrain {name}`, or start another agent"))
            }
            Some(AgentInfo { name, resources, .. }) => {
                let offered = allowed().flat_map(|agent| agent.resources.named.iter());
                let offered = BTreeSet::from_iter(offered.map(|(kind, _)| kind));
                let lack = match needs.named.iter().find(|(kind, _)| !offered.contains(kind)) {
                    None if is_named => format!("its agent, {name}, has {resources}"),
                    None => format!("the largest agent{which}, {name}, has {resources}"),
                    Some((kind, _)) if is_named => format!("its agent, {name}, offers no {}", kind.name()),
                    Some((kind, _)) if offered.is_empty() => {
                        format!("no agent{which} offers {}", kind.name())
                    }
                    Some((kind, _)) => {
                        let others = Vec::from_iter(offered.iter().map(|it| it.name())).join(", ");
                        format!("no agent{which} offers {}, only {others:.200}", kind.name())
                    }
                };
                let hint = match is_named {
                    true => "restart that agent with more, or cancel and ask for less",
                    false => "start an agent that has that, or cancel and ask for less",
                };
                Self::new(Obstacle::Resource, format!("each {thing} asks for {needs}, and {lack}"), hint)
            }
            None if agents.is_empty() => {
                let message = "no agent is up; start one with `kaon agent`";
                Self::new(Obstacle::Resource, message, "it goes on when one joins")
            }
            None => {
                let on = Vec::from_iter(on.iter().map(Constraint::to_string)).join(" --on ");
                let message =
                    format!("no agent that is up meets --on {on}; `kaon agents` lists their labels");
                let hint =
                    "start an agent with that --label or --name, or cancel and retry with another --on";
                Self::new(Obstacle::Label, message, hint)
            }
        }
    }
}
