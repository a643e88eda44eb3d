//! What the master knows of one detached job, step or graph.

use kaon_schema::message::{Denial, Denied, Dependency, JobInfo, JobState};
use kaon_schema::{JobId, Outcome, TaskState};

use super::positions::TaskPositions;
use super::task_states::TaskStateMap;
use crate::store::rows::{self, JobDescription, StoredJobState};

const DEPENDENCIES_SHOWN: usize = 16;

/// How many tasks are in each state.
pub(crate) type CountsByState = [u64; TaskState::ALL.len()];

/// The part of a job that changes as it runs.
#[derive(Clone)]
pub(crate) struct DetachedJobState {
    pub job_state: StoredJobState,
    pub task_states: TaskStateMap,
}

impl DetachedJobState {
    /// The state that clients are shown for a task. Once the job has ended, a task with no result has the job's `rest`.
    pub fn of(&self, entry: TaskState) -> TaskState {
        self.rest().filter(|_| !entry.is_final()).map_or(entry, TaskState::after)
    }

    /// The outcome of the tasks that never got a result. `None` until the job has ended.
    pub fn rest(&self) -> Option<Outcome> {
        self.job_state.end.as_ref().map(|end| rows::outcome(end.rest))
    }

    /// `None` until the job has ended. A graph has no tasks, so its `rest` tells.
    pub fn success(&self) -> Option<bool> {
        let (rest, tasks) = (self.rest()?, self.task_states.counts.iter().sum::<u64>());
        Some(match tasks {
            0 => !matches!(rest, Outcome::Blocked | Outcome::Canceled),
            _ => self.task_states.count(TaskState::Succeeded) == tasks,
        })
    }

    /// `None` until the job has ended.
    pub fn final_state(&self) -> Option<JobState> {
        Some(match self.success()? {
            true => JobState::Succeeded,
            false if self.job_state.is_canceled => JobState::Canceled,
            false => JobState::Failed,
        })
    }

    pub fn counts(&self) -> CountsByState {
        let mut counts = CountsByState::default();
        for &state in TaskState::ALL {
            counts[self.of(state) as usize] += self.task_states.count(state);
        }
        counts
    }
}

pub(crate) struct DetachedJob {
    pub description: JobDescription,
    pub positions: TaskPositions,
    pub decided: DetachedJobState,
    /// What the store has. `None` until the job's first commit.
    pub stored: Option<DetachedJobState>,
    pub version: u64,
    /// A graph's steps, each after those that it depends on.
    pub steps: Vec<JobId>,
    /// How many of them have not ended.
    pub open_steps: usize,
}

impl DetachedJob {
    pub fn new(description: JobDescription, positions: TaskPositions, decided: DetachedJobState) -> Self {
        Self { description, positions, decided, stored: None, version: 0, steps: Vec::new(), open_steps: 0 }
    }

    /// The graph that this job is a step of.
    pub fn graph(&self) -> Option<JobId> {
        self.description.graph.map(JobId)
    }

    /// What messages call it, such as `job 7` or `step 7/build`.
    pub fn title(&self, id: JobId) -> String {
        match self.graph() {
            Some(graph) => format!("step {}/{}", graph.0, self.description.name),
            None => format!("job {}", id.0),
        }
    }

    /// The error for an index that the job doesn't have.
    pub fn no_task(&self, JobId(id): JobId, index: u64) -> Denied {
        let message = match self.steps.is_empty() {
            true => format!("job {id} has no task {index}; `kaon results {id}` lists those that have ended"),
            false => format!(
                "job {id} is a graph, and its tasks are in its steps\n  \
                 hint: write {id}/STEP {index}; `kaon status {id}` lists the steps"
            ),
        };
        Denied::new(Denial::NotFound, message)
    }

    /// The job must be stored.
    pub fn info(&self, job: JobId, counts: CountsByState) -> JobInfo {
        let JobDescription { name, command, submitted_us, owner, after, after_any, .. } = &self.description;
        let stored = self.stored.as_ref().expect("clients know only of jobs that are stored");
        let StoredJobState { round, end, priority, .. } = &stored.job_state;
        let state = match stored.final_state() {
            None if counts[TaskState::Waiting as usize] == counts.iter().sum::<u64>() => JobState::Waiting,
            None => JobState::Running,
            Some(state) => state,
        };
        let dependency = |it: &rows::StoredDependency| Dependency {
            job: JobId(it.job),
            step: 0,
            by_index: it.by_index,
            is_any_end: after_any.contains(&it.job),
        };
        JobInfo {
            job,
            name: name.clone(),
            command: command.clone(),
            state,
            counts: counts.into(),
            round: *round,
            version: self.version,
            submitted_us: *submitted_us,
            ended_us: end.as_ref().map(|end| end.at_us),
            note: end.as_ref().map(|end| end.message.clone()).unwrap_or_default(),
            only_index: (self.positions.count == 1).then(|| self.positions.index(0)),
            user: owner.0.clone(),
            priority: *priority,
            is_open_to_caller: false,
            steps: self.steps.len() as u32,
            graph: self.graph().unwrap_or_default(),
            after: after.iter().take(DEPENDENCIES_SHOWN).map(dependency).collect(),
            sent: Vec::new(),
        }
    }
}
