//! What the master knows of one detached job, step or graph.

use kaon_schema::message::{Denial, Denied, Dependency, JobInfo, JobState};
use kaon_schema::{JobId, Outcome, TaskState};

use super::marks::Marks;
use super::positions::Positions;
use crate::store::rows::{self, Description, Standing};

const DEPENDENCIES_SHOWN: usize = 16;

/// By state.
pub(crate) type Counts = [u64; TaskState::ALL.len()];

/// What changes of a job.
#[derive(Clone)]
pub(crate) struct State {
    pub standing: Standing,
    pub marks: Marks,
}

impl State {
    /// The state of a task with this mark. One that has no result when its job ends shares the rest's.
    pub fn of(&self, mark: TaskState) -> TaskState {
        self.rest().filter(|_| !mark.is_final()).map_or(mark, TaskState::after)
    }

    /// Present once the job has ended.
    pub fn rest(&self) -> Option<Outcome> {
        self.standing.end.as_ref().map(|end| rows::outcome(end.rest))
    }

    /// Present once the job has ended. Of a graph, which has no tasks, the rest's outcome tells.
    pub fn success(&self) -> Option<bool> {
        let (rest, tasks) = (self.rest()?, self.marks.counts.iter().sum::<u64>());
        Some(match tasks {
            0 => !matches!(rest, Outcome::Blocked | Outcome::Canceled),
            _ => self.marks.count(TaskState::Succeeded) == tasks,
        })
    }

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        TaskState::ALL.iter().for_each(|&state| counts[self.of(state) as usize] += self.marks.count(state));
        counts
    }
}

pub(crate) struct Job {
    pub description: Description,
    pub positions: Positions,
    pub decided: State,
    /// Absent until the job's first commit.
    pub shown: Option<State>,
    pub version: u64,
    /// Of a graph: its steps, each after those that it depends on, and how many have not ended.
    pub steps: Vec<JobId>,
    pub open_steps: usize,
}

impl Job {
    pub fn new(description: Description, positions: Positions, decided: State) -> Self {
        Self { description, positions, decided, shown: None, version: 0, steps: Vec::new(), open_steps: 0 }
    }

    /// Of a step.
    pub fn graph(&self) -> Option<JobId> {
        self.description.graph.map(JobId)
    }

    /// What a sentence calls it.
    pub fn title(&self, id: JobId) -> String {
        match self.graph() {
            Some(graph) => format!("step {}/{}", graph.0, self.description.name),
            None => format!("job {}", id.0),
        }
    }

    /// The answer to an index that it doesn't have.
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

    /// The job must be shown.
    pub fn info(&self, job: JobId, counts: Counts) -> JobInfo {
        let Description { name, command, submitted_us, owner, after, .. } = &self.description;
        let shown = self.shown.as_ref().expect("clients know only of jobs that are stored");
        let Standing { round, is_canceled, end, priority, .. } = &shown.standing;
        let state = match shown.success() {
            None if counts[TaskState::Waiting as usize] == counts.iter().sum::<u64>() => JobState::Waiting,
            None => JobState::Running,
            Some(true) => JobState::Succeeded,
            Some(false) if *is_canceled => JobState::Canceled,
            Some(false) => JobState::Failed,
        };
        let dependency = |it: &rows::After| Dependency { job: JobId(it.job), step: 0, by_index: it.by_index };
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
