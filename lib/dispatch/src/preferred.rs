//! A pool's calls that go ahead of the others, or that are worth keeping for the agent that has their arguments.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use kaon_schema::AgentId;

use crate::backlog::TrackedTask;

/// When and where a call would best run.
#[derive(Clone, Copy, Debug, Default)]
pub struct CallPreference {
    /// Whether it goes ahead of all that wait.
    pub is_first: bool,
    /// It waits this long for a slot on this agent, and then takes any.
    pub agent: Option<(AgentId, Duration)>,
}

/// An agent, and a place in its queue.
type QueuePlace = (AgentId, i64);

#[derive(Default)]
pub(crate) struct PreferredCalls {
    anywhere: VecDeque<TrackedTask>,
    by_agent: BTreeMap<QueuePlace, (Instant, TrackedTask)>,
    deadlines: BTreeSet<(Instant, QueuePlace)>,
    pushed: i64,
}

impl PreferredCalls {
    pub fn count(&self) -> u64 {
        (self.anywhere.len() + self.by_agent.len()) as u64
    }

    pub fn push(&mut self, task: TrackedTask, preference: CallPreference, now: Instant) {
        let Some((agent, time)) = preference.agent else { return self.anywhere.push_front(task) };
        self.pushed += 1;
        let place = (agent, if preference.is_first { -self.pushed } else { self.pushed });
        self.by_agent.insert(place, (now + time, task));
        self.deadlines.insert((now + time, place));
    }

    /// Whether any call waits for this agent.
    pub fn has_for(&self, agent: AgentId) -> bool {
        self.first_place(agent).is_some()
    }

    pub fn take(&mut self, agent: AgentId) -> Option<TrackedTask> {
        match self.first_place(agent) {
            Some(place) => self.remove(place),
            None => self.anywhere.pop_front(),
        }
    }

    /// Lets the calls that have waited long enough go anywhere. Returns when the next will have.
    pub fn expire(&mut self, now: Instant) -> Option<Instant> {
        loop {
            let &(due, place) = self.deadlines.first()?;
            if due > now {
                return Some(due);
            }
            let expired = self.remove(place);
            self.anywhere.extend(expired);
        }
    }

    pub fn retain(&mut self, mut is_kept: impl FnMut(&TrackedTask) -> bool) {
        self.anywhere.retain(&mut is_kept);
        self.by_agent.retain(|&place, (due, task)| is_kept(task) || !self.deadlines.remove(&(*due, place)));
    }

    fn first_place(&self, agent: AgentId) -> Option<QueuePlace> {
        self.by_agent.range((agent, i64::MIN)..=(agent, i64::MAX)).next().map(|(&place, _)| place)
    }

    fn remove(&mut self, place: QueuePlace) -> Option<TrackedTask> {
        let (due, task) = self.by_agent.remove(&place)?;
        self.deadlines.remove(&(due, place));
        Some(task)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::History;

    #[test]
    fn a_call_waits_for_its_agent_until_its_time_is_up() {
        let (mut calls, now, second) = (PreferredCalls::default(), Instant::now(), Duration::from_secs(1));
        for (index, is_first) in [(0, false), (1, false), (2, true)] {
            let preference = CallPreference { is_first, agent: Some((AgentId(1), second)) };
            calls.push(TrackedTask::new(index, Vec::new(), History::FRESH, now), preference, now);
        }
        let take = |calls: &mut PreferredCalls, agent| calls.take(AgentId(agent)).map(|task| task.index);
        assert_eq!((calls.expire(now), take(&mut calls, 2)), (Some(now + second), None));
        assert_eq!(take(&mut calls, 1), Some(2));
        assert_eq!((calls.expire(now + second), take(&mut calls, 2), calls.count()), (None, Some(0), 1));
    }
}
