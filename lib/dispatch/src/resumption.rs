//! Decides what becomes of each unfinished task of an attached job that an earlier master ran. The client says which
//! tasks have no result, and the agents say which they have:
//!
//! | The task | Becomes |
//! |---|---|
//! | Is with an agent, in the attempt that the client expects | Adopted. The agent sends its output and its report again |
//! | Is with none, and the client has seen it start, or knows of a lease that no agent reports | Lost with its agent |
//! | Is with none otherwise | Waiting, at no cost |

use std::collections::{BTreeMap, BTreeSet};

use kaon_schema::message::{Task, TaskRecord};
use kaon_schema::{AgentId, LeaseId};

use crate::History;

/// A lease of an earlier master, with the job's tasks that its agent still has.
#[allow(missing_docs)]
pub struct SurvivingLease {
    pub agent: AgentId,
    pub lease: LeaseId,
    pub tasks: Vec<Task>,
}

#[derive(Clone, Copy)]
pub(crate) struct TaskPlace {
    pub agent: AgentId,
    pub lease: LeaseId,
    pub slot: u32,
}

pub(crate) enum TaskFate {
    Adopted(TaskPlace),
    Lost,
    Waiting,
}

pub(crate) struct Survivors {
    /// By index and attempt.
    tasks: BTreeMap<(u64, u32), Vec<TaskPlace>>,
    leases: BTreeSet<LeaseId>,
    /// The first lease of the last master that ran the job. A task in an earlier lease counts only if the client's record
    /// names that lease. Otherwise that master had given it up, and has started another copy.
    first_undecided: LeaseId,
}

impl Survivors {
    pub fn new(leases: &[SurvivingLease], epoch: u32) -> Self {
        let mut tasks = BTreeMap::<_, Vec<_>>::new();
        for SurvivingLease { agent, lease, tasks: surviving } in leases {
            for task in surviving {
                tasks.entry((task.index, task.attempt)).or_default().push(TaskPlace {
                    agent: *agent,
                    lease: *lease,
                    slot: task.slot,
                });
            }
        }
        let leases = leases.iter().map(|it| it.lease).collect();
        Self { tasks, leases, first_undecided: LeaseId::first_of(epoch) }
    }

    /// The tasks that may have been issued without the client knowing.
    pub fn first_attempts(&self) -> impl Iterator<Item = u64> {
        self.tasks.keys().filter(|(_, attempt)| *attempt == History::FRESH.attempt).map(|&(index, _)| index)
    }

    pub fn fate_of(&self, task: &TaskRecord) -> TaskFate {
        let mut found = self.tasks.get(&(task.index, task.attempt)).into_iter().flatten();
        match found.find(|it| it.lease == task.lease || it.lease >= self.first_undecided) {
            Some(&place) => TaskFate::Adopted(place),
            None if task.has_started => TaskFate::Lost,
            None if task.lease != LeaseId(0) && !self.leases.contains(&task.lease) => TaskFate::Lost,
            None => TaskFate::Waiting,
        }
    }
}
