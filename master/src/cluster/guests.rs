//! Which claims or services have been on which agents, so that an agent's loss costs no visit to all the others.

use std::collections::BTreeSet;

use kaon_schema::AgentId;

/// A guest stays on an agent's list until one of the two is gone.
#[derive(Default)]
pub(crate) struct Guests<G> {
    by_agent: BTreeSet<(AgentId, G)>,
    by_guest: BTreeSet<(G, AgentId)>,
}

/// A `G`'s default must be its least.
impl<G: Copy + Default + Ord> Guests<G> {
    pub fn add(&mut self, agent: AgentId, guest: G) {
        if self.by_agent.insert((agent, guest)) {
            self.by_guest.insert((guest, agent));
        }
    }

    pub fn of(&self, agent: AgentId) -> impl Iterator<Item = G> {
        self.by_agent.range((agent, G::default())..).take_while(move |it| it.0 == agent).map(|it| it.1)
    }

    /// Returns its guests.
    pub fn remove_agent(&mut self, agent: AgentId) -> Vec<G> {
        let guests = Vec::from_iter(self.of(agent));
        for &guest in &guests {
            self.by_agent.remove(&(agent, guest));
            self.by_guest.remove(&(guest, agent));
        }
        guests
    }

    pub fn remove_guest(&mut self, guest: G) {
        let stays = self.by_guest.extract_if((guest, AgentId(0))..=(guest, AgentId(u64::MAX)), |_| true);
        stays.for_each(|(_, agent)| _ = self.by_agent.remove(&(agent, guest)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_kept_of_an_agent_or_a_guest_that_is_gone() {
        let mut guests = Guests::<u8>::default();
        for (agent, guest) in [(1, 0), (1, 7), (1, 7), (2, 7), (2, 8), (3, 0)] {
            guests.add(AgentId(agent), guest);
        }
        guests.remove_guest(8);
        assert_eq!(guests.remove_agent(AgentId(1)), [0, 7]);
        assert_eq!(
            [1, 2, 3].map(|agent| Vec::from_iter(guests.of(AgentId(agent)))),
            [vec![], vec![7], vec![0]]
        );
        [0, 7].into_iter().for_each(|guest| guests.remove_guest(guest));
        assert!(guests.by_agent.is_empty() && guests.by_guest.is_empty());
    }
}
