//! Executors, values and actors.

use kaon_client::CallOptions;
use kaon_testbed::wait_until;

use super::*;
use crate::cluster::{calls, values};

#[test]
fn an_executor_keeps_its_process_and_answers_each_call_once() {
    for cluster in both_routes("--cpus 1") {
        let (pool, scratch) = (cluster.client().into_pool(&calls::job()).unwrap(), Scratch::new());
        let pid = calls::text(pool.call("pid "));
        let held =
            pool.call(format!("sh touch {}; {}; echo held", scratch.file("begun"), scratch.gate("go")));
        scratch.wait_for("begun");
        let marks = Vec::from_iter((0..2000).map(|_| pool.call(format!("mark {}", scratch.file("marks")))));
        cluster.agents["a"].reload().unwrap();
        scratch.create("go");
        cluster.while_reloading(|| {
            assert_eq!(calls::text(held), "held\n");
            assert!(marks.into_iter().all(|call| calls::text(call).is_empty()));
            let large = "x".repeat(3 << 20);
            assert!(calls::text(pool.call(format!("echo {large}"))) == large);
            assert!(
                (0..500).all(|number| calls::text(pool.call(format!("echo {number}"))) == number.to_string())
            );
        });
        assert_eq!((scratch.lines("marks")[0].len(), calls::text(pool.call("pid "))), (2000, pid));
        assert_undisturbed(&cluster);
    }
}

#[test]
fn values_actors_and_calls_from_calls_go_on() {
    let scratch = Scratch::new();
    let flags = format!("--cpus 3 --store-size 1MiB --scratch-dir {}", scratch.file(""));
    for mut cluster in both_routes(&flags) {
        cluster.add_agent("b", &Vec::from_iter(flags.split(' ')));
        let (pool, marks) = (cluster.client().into_pool(&values::job()).unwrap(), Scratch::new());
        let actor = pool.options(CallOptions::default()).actor("accumulate 0", &[]).unwrap();
        // More than fits in memory. One that was lost would be made again, and leave another mark.
        let kept = Vec::from_iter(
            (0..30).map(|_| pool.submit(format!("sh echo >> {}", marks.file("made")), &[]).unwrap()),
        );
        assert!(kept.iter().all(|value| value.wait_timeout(kaon_testbed::WAIT_LIMIT)));
        cluster.while_reloading(|| {
            let mut sum = pool.submit("sum 0", &[]).unwrap();
            for (count, value) in (1..).zip(kept.iter().cycle().take(90)) {
                sum = pool.submit("sum 1", &[&sum, value]).unwrap();
                assert_eq!(values::read(&actor.call("accumulate 1", &[]).unwrap()), count);
                assert_eq!(values::read(&sum), count);
            }
            assert_eq!(values::read(&pool.submit("fibonacci 5", &[]).unwrap()), 5);
        });
        assert_eq!(marks.lines("made").len(), 30);
        drop((kept, actor, pool));
        let is_empty = |agent: &Process| values::stored_files(agent.pid(), &scratch.path("")) == [0, 0];
        wait_until("the stores to empty", || cluster.agents.values().all(is_empty));
        assert_undisturbed(&cluster);
    }
}
