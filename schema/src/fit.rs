//! Says why no agent can run something, in the same words for a master and a client.

use std::collections::BTreeSet;

use crate::message::{AgentInfo, AgentState, Obstacle, Reason};
use crate::{Constraint, Resources};

impl AgentInfo {
    /// Least for the agent that comes nearest to these needs.
    pub fn distance(&self, needs: Resources) -> impl Ord {
        ((needs - self.resources).dominant_share(needs), &self.name)
    }

    /// Why no `thing` with these needs can run, if this is the agent that comes nearest.
    pub fn why_unfit(&self, thing: &str, needs: Resources) -> String {
        match self.state == AgentState::Draining && self.resources.covers(needs) {
            true => self.words_for_draining(),
            false => format!("each {thing} asks for {needs}, and {}", self.words_for_largest("")),
        }
    }

    fn words_for_draining(&self) -> String {
        format!("every agent that is large enough is draining, such as {}", self.name)
    }

    fn words_for_largest(&self, which: &str) -> String {
        format!("the largest agent{which}, {}, has {}", self.name, self.resources)
    }
}

impl Reason {
    /// For a `thing` that none of the `agents` in a cluster can run, or that only draining ones can.
    pub fn unfit(thing: &str, needs: Resources, on: &[Constraint], agents: &[&AgentInfo]) -> Self {
        let allowed = || agents.iter().filter(|agent| agent.meets(on));
        match allowed().min_by_key(|agent| agent.distance(needs)) {
            Some(nearest) if nearest.resources.covers(needs) => {
                let cure = format!("`kaon undrain {}`, or start another agent", nearest.name);
                Self::new(Obstacle::Drain, nearest.words_for_draining(), cure)
            }
            Some(own) if on.iter().any(|it| !it.negated && it.label.starts_with("name=")) => {
                let message = format!(
                    "each {thing} asks for {needs}, and its agent, {}, has {}",
                    own.name, own.resources
                );
                Self::new(
                    Obstacle::Resource,
                    message,
                    "restart that agent with more, or cancel and ask for less",
                )
            }
            Some(nearest) => {
                let which = if on.is_empty() { "" } else { " that --on allows" };
                let offered = allowed().flat_map(|agent| agent.resources.named.iter());
                let offered = BTreeSet::from_iter(offered.map(|(kind, _)| kind));
                let lack = match needs.named.iter().find(|(kind, _)| !offered.contains(kind)) {
                    None => nearest.words_for_largest(which),
                    Some((kind, _)) if offered.is_empty() => {
                        format!("no agent{which} offers {}", kind.name())
                    }
                    Some((kind, _)) => {
                        let others = Vec::from_iter(offered.iter().map(|it| it.name())).join(", ");
                        format!("no agent{which} offers {}, only {others:.200}", kind.name())
                    }
                };
                let cure = "start an agent that has that, or cancel and ask for less";
                Self::new(Obstacle::Resource, format!("each {thing} asks for {needs}, and {lack}"), cure)
            }
            None if agents.is_empty() => {
                let message = "no agent is up; start one with `kaon agent`";
                Self::new(Obstacle::Resource, message, "it goes on when one joins")
            }
            None => {
                let on = Vec::from_iter(on.iter().map(Constraint::to_string)).join(" --on ");
                let message =
                    format!("no agent that is up meets --on {on}; `kaon agents` lists their labels");
                let cure =
                    "start an agent with that --label or --name, or cancel and retry with another --on";
                Self::new(Obstacle::Label, message, cure)
            }
        }
    }
}
