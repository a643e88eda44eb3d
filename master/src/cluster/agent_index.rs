//! Which claims or services have been on which agents, so that losing an agent doesn't cost a scan of all of them.

use std::collections::BTreeSet;

use kaon_schema::AgentId;

/// A holder stays on an agent's list until one of the two is gone.
#[derive(Default)]
pub(crate) struct AgentIndex<H> {
    by_agent: BTreeSet<(AgentId, H)>,
    by_holder: BTreeSet<(H, AgentId)>,
}

/// The default value of `H` must be its smallest.
impl<H: Copy + Default + Ord> AgentIndex<H> {
    pub fn add(&mut self, agent: AgentId, holder: H) {
        if self.by_agent.insert((agent, holder)) {
            self.by_holder.insert((holder, agent));
        }
    }

    pub fn of(&self, agent: AgentId) -> impl Iterator<Item = H> {
        self.by_agent.range((agent, H::default())..).take_while(move |it| it.0 == agent).map(|it| it.1)
    }

    /// Returns its holders.
    pub fn remove_agent(&mut self, agent: AgentId) -> Vec<H> {
        let holders = Vec::from_iter(self.of(agent));
        for &holder in &holders {
            self.by_agent.remove(&(agent, holder));
            self.by_holder.remove(&(holder, agent));
        }
        holders
    }

    pub fn remove_holder(&mut self, holder: H) {
        for (_, agent) in
            self.by_holder.extract_if((holder, AgentId(0))..=(holder, AgentId(u64::MAX)), |_| true)
        {
            self.by_agent.remove(&(agent, holder));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_of_an_agent_or_a_holder_that_is_gone() {
        let mut holders = AgentIndex::<u8>::default();
        for (agent, holder) in [(1, 0), (1, 7), (1, 7), (2, 7), (2, 8), (3, 0)] {
            holders.add(AgentId(agent), holder);
        }
        holders.remove_holder(8);
        assert_eq!(holders.remove_agent(AgentId(1)), [0, 7]);
        assert_eq!(
            [1, 2, 3].map(|agent| Vec::from_iter(holders.of(AgentId(agent)))),
            [vec![], vec![7], vec![0]]
        );
        [0, 7].into_iter().for_each(|holder| holders.remove_holder(holder));
        assert!(holders.by_agent.is_empty() && holders.by_holder.is_empty());
    }
}
