//! Finds the tasks that were running when the master restarted. The store says which agent has each task, so each waits
//! for its own agent alone:
//!
//! | That agent | The task |
//! |---|---|
//! | Lists it in its `SurvivingTasks` | Is adopted. The agent sends its output and its report again |
//! | Hasn't restarted, and doesn't list it or joins with no tasks | Never began, and waits again at no cost, even with `--at-most-once` |
//! | Has restarted, or stays away for the timeout | Is lost with the agent |
//!
//! Leases are not adopted. An agent revokes those of its previous session, and offers their resources as they come free.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use kaon_schema::message::{Kill, SurvivingTasks};
use kaon_schema::{AgentId, ClaimId, JobId, LeaseId, TaskState};
use rustc_hash::FxHashMap;

use super::JobContext;
use super::loader::TaskLoaders;
use super::records::JobRecords;
use super::recovery_timeout::RecoveryTimeout;
use super::task_states::TaskEntry;
use crate::allocator;
use crate::effects::Effect;
use crate::mailbox::member::JoinedAgent;
use crate::store::rows::{RowKind, StoredAgent};

/// How many sessions and runs of tasks one turn settles. A session is never split over two turns.
const SETTLED_PER_TURN: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum SessionOutcome {
    /// The agent has listed all the tasks that it has.
    Reported,
    /// The agent has restarted, or has stayed away for too long.
    Lost,
}

struct AwaitedSession {
    session: StoredAgent,
    tasks: Vec<(JobId, Range<u64>)>,
}

pub(crate) struct TaskRecovery {
    /// The agents' sessions from before the restart, by their old ids.
    awaited: BTreeMap<AgentId, AwaitedSession>,
    by_name: BTreeSet<(String, AgentId)>,
    /// The claim that each adopted lease is under now.
    pub adopted: FxHashMap<LeaseId, ClaimId>,
    /// The sessions whose outcome is known, and whose tasks have yet to be settled.
    decided: VecDeque<(AgentId, SessionOutcome)>,
    /// The sessions whose agents have joined with no tasks. They are decided once the jobs are loaded.
    without_tasks: Vec<AgentId>,
    timeout: RecoveryTimeout,
}

impl TaskRecovery {
    pub fn new(sessions: BTreeMap<AgentId, StoredAgent>, records: &JobRecords, heartbeat: Duration) -> Self {
        let mut awaited: BTreeMap<_, _> = sessions
            .into_iter()
            .map(|(id, session)| (id, AwaitedSession { session, tasks: Vec::new() }))
            .collect();
        for (&id, job) in records.jobs.iter().filter(|(_, job)| job.decided.job_state.end.is_none()) {
            for (range, entry) in job
                .decided
                .task_states
                .within(0..u64::MAX)
                .filter(|(_, entry)| entry.state == TaskState::Running)
            {
                let unknown = || AwaitedSession {
                    session: StoredAgent { name: String::new(), identity: 0, incarnation: 0 },
                    tasks: Vec::new(),
                };
                awaited.entry(entry.agent).or_insert_with(unknown).tasks.push((id, range));
            }
        }
        let by_name = awaited.iter().map(|(&id, it)| (it.session.name.clone(), id)).collect();
        let timeout = RecoveryTimeout::new(heartbeat);
        Self {
            awaited,
            by_name,
            adopted: FxHashMap::default(),
            decided: VecDeque::new(),
            without_tasks: Vec::new(),
            timeout,
        }
    }

    pub fn name(&self, agent: AgentId) -> Option<&str> {
        self.awaited.get(&agent).map(|awaited| &*awaited.session.name)
    }

    /// Whether some session's outcome is known, and its tasks' states don't show it yet.
    pub fn is_settling(&self) -> bool {
        !self.decided.is_empty()
    }

    /// The names of the agents that have not reported yet.
    pub fn awaited(&self) -> impl Iterator<Item = &str> {
        self.by_name.iter().map(|(name, _)| &**name).filter(|name| !name.is_empty())
    }

    pub fn on_joined(&mut self, joined: &JoinedAgent) {
        let sessions = self.sessions_named(&joined.info.name);
        for (id, goes_on) in
            Vec::from_iter(sessions.map(|(id, it)| (id, joined.has_past && is_same(it, joined))))
        {
            if !goes_on {
                self.decided.push_back((id, SessionOutcome::Lost));
            } else if joined.can_attach_later {
                self.without_tasks.push(id);
            }
        }
    }

    /// Adopts what is still wanted, and has the rest killed.
    pub fn on_surviving_tasks(
        &mut self,
        agent: AgentId,
        surviving: SurvivingTasks,
        records: &mut JobRecords,
        loaders: &mut TaskLoaders,
        cx: &mut JobContext<'_>,
    ) {
        let Some(joined) = cx.shard.agents.get(agent) else { return };
        let now = cx.shard.now;
        let SurvivingTasks { lease, job: id, tasks, last, .. } = surviving;
        let sessions = Vec::from_iter(
            self.sessions_named(&joined.info.name)
                .filter(|(_, session)| is_same(session, joined))
                .map(|(id, _)| id),
        );
        let (mut adopted, mut superseded, mut seen) = (Vec::new(), Vec::new(), BTreeSet::new());
        for task in tasks {
            let found = || {
                let (job, claim) = (records.jobs.get(&id)?, loaders.all.get(&id)?.claim?);
                let position = job.positions.of(task.index)?;
                let entry = job.decided.task_states.get(position);
                let is_its_own = entry.state == TaskState::Running
                    && sessions.contains(&entry.agent)
                    && entry.history.attempt == task.attempt;
                let is_free = cx.dispatchers.dispatcher(claim)?.may_adopt(lease, joined.id)
                    && self.adopted.get(&lease).is_none_or(|&it| it == claim);
                (is_its_own && is_free).then_some((claim, position, entry))
            };
            let Some((claim, position, entry)) = found().filter(|found| seen.insert(found.1)) else {
                superseded.push(task.index);
                continue;
            };
            self.adopted.insert(lease, claim);
            cx.dispatchers.with_claim_on(joined.id, claim, |dispatcher| {
                dispatcher.adopt(joined.id, lease, task, entry.history, now)
            });
            adopted.push((position..position + 1, TaskEntry { agent: joined.id, ..entry }));
        }
        let is_canceled = records.jobs.get(&id).is_some_and(|job| job.decided.job_state.is_canceled);
        // A kill doesn't name an attempt, so it must spare an index of which another attempt was adopted.
        superseded.retain(|&index| {
            records.jobs.get(&id).and_then(|job| job.positions.of(index)).is_none_or(|at| !seen.contains(&at))
        });
        let kills = if is_canceled { vec![None] } else { superseded.into_iter().map(Some).collect() };
        for index in kills {
            cx.journal.hold(Effect::Lease(agent, Kill { lease, gently: is_canceled, index }.into()));
        }
        if let Some(loader) = loaders.all.get_mut(&id).filter(|_| !adopted.is_empty()) {
            loader.expected.unaccounted -= adopted.len() as u64;
            loaders.changed.insert(id);
            records.set_entries(id, adopted);
        }
        if last {
            self.decided.extend(sessions.into_iter().map(|session| (session, SessionOutcome::Reported)));
        }
    }

    /// Settles the tasks of some sessions whose outcome is known. Returns when it next needs a turn.
    pub fn step(
        &mut self,
        records: &mut JobRecords,
        loaders: &mut TaskLoaders,
        cx: &mut JobContext<'_>,
    ) -> Option<Instant> {
        let now = cx.shard.now;
        if self.awaited.is_empty() {
            self.decided.clear();
            return None;
        }
        if !self.without_tasks.is_empty() && loaders.can_adopt() {
            self.decided.extend(self.without_tasks.drain(..).map(|id| (id, SessionOutcome::Reported)));
        }
        if self.timeout.runs_out(self.awaited.len(), now) {
            // An agent that has reconnected is about to report its tasks.
            let here: BTreeSet<_> = cx.shard.agents.members().map(|joined| &joined.info.name).collect();
            let away = self.awaited.iter().filter(|(_, it)| !here.contains(&it.session.name));
            self.decided.extend(away.map(|(&id, _)| (id, SessionOutcome::Lost)));
        }
        let mut settled = 0;
        while settled < SETTLED_PER_TURN
            && let Some((agent, outcome)) = self.decided.pop_front()
        {
            let Some(awaited) = self.awaited.remove(&agent) else { continue };
            settled += 1 + awaited.tasks.len();
            self.by_name.remove(&(awaited.session.name.clone(), agent));
            for (id, range) in awaited.tasks {
                settle(id, range, (agent, &awaited.session.name), outcome, records, loaders, cx);
            }
            if self.awaited.is_empty() {
                if std::mem::take(&mut cx.shard.awaits_agents) {
                    cx.shard.effects.tell_allocator(allocator::AllocatorMail::Recovered);
                }
                loaders.wake_all();
            }
            cx.journal.write_row(RowKind::Agent.delete(&[agent.0]));
        }
        if self.decided.is_empty() { self.timeout.next_sweep } else { Some(now) }
    }

    fn sessions_named(&self, name: &str) -> impl Iterator<Item = (AgentId, &StoredAgent)> {
        let named = self.by_name.range((name.to_owned(), AgentId(0))..=(name.to_owned(), AgentId(u64::MAX)));
        named.map(|&(_, id)| (id, &self.awaited[&id].session))
    }
}

fn is_same(session: &StoredAgent, joined: &JoinedAgent) -> bool {
    (session.identity, session.incarnation) == (joined.identity, joined.incarnation)
}

/// Requeues or fails the tasks in a range that were not adopted from the agent.
fn settle(
    id: JobId,
    range: Range<u64>,
    (agent, name): (AgentId, &str),
    outcome: SessionOutcome,
    records: &mut JobRecords,
    loaders: &mut TaskLoaders,
    cx: &mut JobContext<'_>,
) {
    let (Some(job), Some(loader)) = (records.jobs.get(&id), loaders.all.get_mut(&id)) else { return };
    let (policy, mut waiting, mut lost) = (job.decided.job_state.policy(), Vec::new(), Vec::new());
    // If the job's template couldn't be read, nothing was adopted, and the agent was told to kill the tasks.
    let is_lost = outcome == SessionOutcome::Lost || loader.claim.is_none();
    for (run, entry) in job
        .decided
        .task_states
        .within(range)
        .filter(|(_, entry)| entry.state == TaskState::Running && entry.agent == agent)
    {
        loader.expected.unaccounted -= run.end - run.start;
        let next_attempt = if is_lost { entry.history.after_loss(0, &policy) } else { Ok(entry.history) };
        match next_attempt {
            Ok(history) => {
                loader.add_waiting(run.clone());
                waiting.push((run, TaskEntry::waiting(history)));
            }
            Err(report) => lost.extend(
                run.map(|at| kaon_schema::Report { index: job.positions.index(at), ..*report.clone() }),
            ),
        }
    }
    if let Some(claim) = loader.claim {
        cx.dispatchers.with_claim(claim, |dispatcher, _| dispatcher.on_failures(lost.len() as u64));
    }
    loaders.changed.insert(id);
    records.set_entries(id, waiting);
    records.add_results(id, name, lost, cx.journal);
}
