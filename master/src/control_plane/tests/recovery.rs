//! What becomes of a running task when the master restarts.

use kaon_schema::limits;
use kaon_schema::message::{JobState, SurvivingTasks, Task};

use super::*;

const NEW_SESSION: AgentId = AgentId(2);

fn restart_with_running_task() -> (PlaneFixture, JobId) {
    let mut master = PlaneFixture::new();
    let job = master.run_job();
    let master = master.restart();
    assert!(master.shard.awaits_agents);
    (master, job)
}

fn surviving(job: JobId, attempt: u32) -> DurableMessage {
    let tasks = vec![Task { index: 0, attempt, input: Vec::new(), slot: 0 }];
    DurableMessage::SurvivingTasks(SurvivingTasks { lease: LEASE, job, tasks, last: true, run_key: 0 })
}

#[test]
fn a_task_that_its_agent_still_has_is_adopted() {
    let (mut master, job) = restart_with_running_task();
    master.join(NEW_SESSION, 1);
    assert!(!master.hear(NEW_SESSION, surviving(job, 1)).has_kill());
    assert!(!master.shard.awaits_agents);
    master.report(NEW_SESSION, exit(0, 0));
    assert_eq!(master.info(job).unwrap().state, JobState::Succeeded);
}

#[test]
fn another_attempt_is_killed_and_the_task_that_never_began_runs_as_its_first() {
    let (mut master, job) = restart_with_running_task();
    master.join(NEW_SESSION, 1);
    assert!(master.hear(NEW_SESSION, surviving(job, 5)).has_kill());
    master.lease(NEW_SESSION);
    assert_eq!(master.settle().tasks(), [(0, 1)]);
}

#[test]
fn an_agent_that_joins_with_no_tasks_is_not_awaited_and_its_task_runs_as_its_first_attempt() {
    let (mut master, _) = restart_with_running_task();
    let mut joined = agent(NEW_SESSION, 1);
    Arc::get_mut(&mut joined).unwrap().can_attach_later = true;
    master.announce(joined);
    master.settle();
    assert!(!master.shard.awaits_agents);
    master.lease(NEW_SESSION);
    assert_eq!(master.settle().tasks(), [(0, 1)]);
}

#[test]
fn a_task_is_lost_with_an_agent_that_has_restarted() {
    let (mut master, _) = restart_with_running_task();
    master.join(NEW_SESSION, 2);
    master.settle();
    master.lease(NEW_SESSION);
    assert_eq!(master.settle().tasks(), [(0, 2)]);
}

#[test]
fn an_agent_that_stays_away_is_awaited_for_the_timeout() {
    let (mut master, job) = restart_with_running_task();
    for _ in 0..=limits::MISSED_HEARTBEATS {
        assert_eq!(master.info(job).unwrap().state, JobState::Running);
        master.shard.now += HEARTBEAT;
        master.settle();
    }
    assert_eq!(master.info(job).unwrap().state, JobState::Waiting);
}
