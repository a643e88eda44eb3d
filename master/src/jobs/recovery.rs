//! Accounts for the tasks that an earlier start of the master sent out. The store says which agent has each, so each
//! waits for that agent alone:
//!
//! - If the agent has it, running or finished, it is adopted.
//! - If the same start of the agent doesn't have it, it never began, and waits again at no cost.
//! - If the agent has restarted, or stays away for the timeout, it is lost with that agent.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use kaon_schema::message::{Kill, Leftovers};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, TaskState};
use rustc_hash::FxHashMap;

use super::feeds::Feeds;
use super::marks::Mark;
use super::patience::Patience;
use super::records::Records;
use crate::cluster::agent_table::{AgentTable, Member};
use crate::holders::dispatchers::{Effect, Jobs};
use crate::journal::Held;
use crate::store::Write;
use crate::store::rows::{Kind, Stay};

/// How many stays and runs of their tasks are settled in one turn, before the next stay has to wait.
const SETTLED_PER_TURN: usize = 1024;

struct Awaited {
    stay: Stay,
    tasks: Vec<(JobId, Range<u64>)>,
}

pub(crate) struct Recovery {
    /// By the ids that they had.
    awaited: BTreeMap<AgentId, Awaited>,
    by_name: BTreeSet<(String, AgentId)>,
    /// The claim that each adopted lease is under now.
    pub adopted: FxHashMap<LeaseId, ClaimId>,
    /// Stays whose fate is known, and whether that is loss.
    decided: VecDeque<(AgentId, bool)>,
    patience: Patience,
}

impl Recovery {
    pub fn new(stays: BTreeMap<AgentId, Stay>, records: &Records, heartbeat: Duration) -> Self {
        let mut awaited: BTreeMap<_, _> =
            stays.into_iter().map(|(id, stay)| (id, Awaited { stay, tasks: Vec::new() })).collect();
        for (&id, job) in records.jobs.iter().filter(|(_, job)| job.decided.standing.end.is_none()) {
            for (range, mark) in
                job.decided.marks.within(0..u64::MAX).filter(|(_, mark)| mark.state == TaskState::Running)
            {
                let unknown = || Awaited {
                    stay: Stay { name: String::new(), identity: 0, incarnation: 0 },
                    tasks: Vec::new(),
                };
                awaited.entry(mark.agent).or_insert_with(unknown).tasks.push((id, range));
            }
        }
        let by_name = awaited.iter().map(|(&id, it)| (it.stay.name.clone(), id)).collect();
        let patience = Patience::new(heartbeat);
        Self { awaited, by_name, adopted: FxHashMap::default(), decided: VecDeque::new(), patience }
    }

    pub fn name(&self, agent: AgentId) -> Option<&str> {
        self.awaited.get(&agent).map(|awaited| &*awaited.stay.name)
    }

    /// Whether some stay's fate is known, and its tasks have yet to be marked so.
    pub fn is_settling(&self) -> bool {
        !self.decided.is_empty()
    }

    /// The names of the agents that have not reported yet.
    pub fn awaited(&self) -> impl Iterator<Item = &str> {
        self.by_name.iter().map(|(name, _)| &**name).filter(|name| !name.is_empty())
    }

    pub fn on_joined(&mut self, member: &Member) {
        let is_gone = |(_, stay): &(AgentId, &Stay)| !(member.has_past && is_same(stay, member));
        let gone =
            Vec::from_iter(self.stays_named(&member.info.name).filter(is_gone).map(|(id, _)| (id, true)));
        self.decided.extend(gone);
    }

    /// Adopts what is still wanted, and has the rest killed.
    pub fn on_leftovers(
        &mut self,
        member: &Member,
        leftovers: Leftovers,
        records: &mut Records,
        feeds: &mut Feeds,
        jobs: &mut Jobs,
        now: Instant,
    ) {
        let Leftovers { lease, job: id, tasks, last } = leftovers;
        let stays = Vec::from_iter(
            self.stays_named(&member.info.name).filter(|(_, stay)| is_same(stay, member)).map(|(id, _)| id),
        );
        let (mut adopted, mut superseded, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
        for task in tasks {
            let found = || {
                let (job, claim) = (records.jobs.get(&id)?, feeds.all.get(&id)?.claim?);
                let position = job.positions.of(task.index)?;
                let mark = job.decided.marks.get(position);
                let is_its_own = mark.state == TaskState::Running
                    && stays.contains(&mark.agent)
                    && mark.history.attempt == task.attempt;
                let is_free = jobs.dispatcher(claim)?.may_adopt(lease, member.id)
                    && self.adopted.get(&lease).is_none_or(|&it| it == claim);
                (is_its_own && is_free).then_some((claim, position, mark))
            };
            let Some((claim, position, mark)) = found().filter(|found| seen.insert(found.1)) else {
                superseded.push(task.index);
                continue;
            };
            self.adopted.insert(lease, claim);
            jobs.with_claim_on(member.id, claim, |dispatcher| {
                dispatcher.adopt(member.id, lease, task, mark.history, now)
            });
            adopted.push((position..position + 1, Mark { agent: member.id, ..mark }));
        }
        let is_canceled = records.jobs.get(&id).is_some_and(|job| job.decided.standing.is_canceled);
        // A kill names no attempt, so an index that was adopted under another is spared.
        superseded.retain(|&index| {
            records.jobs.get(&id).and_then(|job| job.positions.of(index)).is_none_or(|at| !seen.contains(&at))
        });
        let kills = if is_canceled { vec![None] } else { superseded.into_iter().map(Some).collect() };
        for index in kills {
            records.journal.hold(Held::Effect(Effect::Agent(
                member.id,
                Kill { lease, gently: is_canceled, index }.into(),
            )));
        }
        if let Some(feed) = feeds.all.get_mut(&id).filter(|_| !adopted.is_empty()) {
            feed.expected.unaccounted -= adopted.len() as u64;
            feeds.changed.insert(id);
            records.mark(id, adopted);
        }
        self.decided.extend(stays.into_iter().filter(|_| last).map(|stay| (stay, false)));
    }

    /// Settles the tasks of some stays whose fate is known, and says when it next has to.
    pub fn step(
        &mut self,
        records: &mut Records,
        feeds: &mut Feeds,
        jobs: &mut Jobs,
        agent_table: &AgentTable,
        now: Instant,
    ) -> Option<Instant> {
        if self.awaited.is_empty() {
            self.decided.clear();
            return None;
        }
        if self.patience.runs_out(self.awaited.len(), now) {
            // One that is here is about to report.
            let here: BTreeSet<_> = agent_table.members().map(|member| &member.info.name).collect();
            let away = self.awaited.iter().filter(|(_, it)| !here.contains(&it.stay.name));
            self.decided.extend(away.map(|(&id, _)| (id, true)));
        }
        let mut settled = 0;
        while settled < SETTLED_PER_TURN
            && let Some((agent, is_lost)) = self.decided.pop_front()
        {
            let Some(awaited) = self.awaited.remove(&agent) else { continue };
            settled += 1 + awaited.tasks.len();
            self.by_name.remove(&(awaited.stay.name.clone(), agent));
            for (id, range) in awaited.tasks {
                settle(id, range, (agent, &awaited.stay.name), is_lost, records, feeds, jobs);
            }
            if self.awaited.is_empty() {
                feeds.awaits_agents = false;
                feeds.changed.extend(feeds.all.keys());
            }
            records.journal.write(Write::Row(None, Kind::Stay.delete(&[agent.0])));
        }
        if self.decided.is_empty() { self.patience.next_sweep } else { Some(now) }
    }

    fn stays_named(&self, name: &str) -> impl Iterator<Item = (AgentId, &Stay)> {
        let named = self.by_name.range((name.to_owned(), AgentId(0))..=(name.to_owned(), AgentId(u64::MAX)));
        named.map(|&(_, id)| (id, &self.awaited[&id].stay))
    }
}

fn is_same(stay: &Stay, member: &Member) -> bool {
    (stay.identity, stay.incarnation) == (member.identity, member.incarnation)
}

/// For the tasks in a range that were not adopted from the agent.
fn settle(
    id: JobId,
    range: Range<u64>,
    (agent, name): (AgentId, &str),
    is_lost: bool,
    records: &mut Records,
    feeds: &mut Feeds,
    jobs: &mut Jobs,
) {
    let (Some(job), Some(feed)) = (records.jobs.get(&id), feeds.all.get_mut(&id)) else { return };
    let (policy, mut waiting, mut lost) = (job.decided.standing.policy(), Vec::new(), Vec::new());
    // A job whose template could not be read has adopted nothing, so whatever its agent had has been killed.
    let is_lost = is_lost || feed.claim.is_none();
    for (run, mark) in job
        .decided
        .marks
        .within(range)
        .filter(|(_, mark)| mark.state == TaskState::Running && mark.agent == agent)
    {
        feed.expected.unaccounted -= run.end - run.start;
        match if is_lost { mark.history.after_loss(0, &policy) } else { Ok(mark.history) } {
            Ok(history) => {
                feed.add_waiting(run.clone());
                waiting.push((run, Mark::waiting(history)));
            }
            Err(report) => lost.extend(
                run.map(|at| kaon_schema::Report { index: job.positions.index(at), ..*report.clone() }),
            ),
        }
    }
    feed.claim
        .and_then(|claim| jobs.with_claim(claim, |dispatcher, _| dispatcher.on_failures(lost.len() as u64)));
    feeds.changed.insert(id);
    records.mark(id, waiting);
    records.add_results(id, name, lost);
}
