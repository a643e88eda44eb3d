//! Frameworks' tasks and executors, through a reload of their agent.

use kaon_testbed::{children_of, wait_until};
use serde_json::json;

use super::executors::executor_task;
use super::*;

#[test]
fn tasks_executors_and_unacknowledged_updates_go_on() {
    let (cluster, sleep) = (mesos_cluster(&["--cpus 4"]), Sleep::new());
    let (agent, mut scheduler) = (&cluster.agents["a"], Scheduler::start(&cluster, json!({})));
    start_sleeper(&mut scheduler, "sleeper", &sleep);
    let offer = scheduler.offer();
    scheduler.launch(&offer, &[executor_task(&offer, "stay", &[])], 0.0);
    let running = scheduler.unacknowledged();
    agent.reload().unwrap();
    scheduler.acknowledge(&running);
    wait_until("both on its pages", || crate::reload::measured(&cluster) == 2);

    let message = json!({"agent_id": offer["agent_id"], "executor_id": {"value": "e"}, "data": "aGk="});
    cluster.while_reloading(|| {
        for number in 0..10 {
            let offer = scheduler.offer();
            let mut task = executor_task(&offer, &format!("task-{number}"), &[]);
            task["data"] = "QUJD".repeat(50_000).into();
            scheduler.launch(&offer, &[task.clone()], 0.0);
            // It has the executor's process and the address that it calls.
            assert_eq!(scheduler.update()["message"], running["message"]);
            assert!(scheduler.update()["data"] == task["data"]);
            scheduler.send("MESSAGE", message.clone());
            assert_eq!(scheduler.next("MESSAGE"), message);
        }
    });
    assert_eq!(sleep.running(), 1);
    for task in ["stay", "sleeper"] {
        scheduler.send("KILL", json!({"task_id": {"value": task}}));
        assert_says(&scheduler.end(), "TASK_KILLED", "");
    }
    scheduler.send("SHUTDOWN", message);
    assert_eq!(scheduler.next("FAILURE")["status"], 0);
    wait_until("the old launchers to end", || children_of(agent.pid()).len() == 1);
    crate::reload::assert_undisturbed(&cluster);
}
