//! Executors, values and actors.

use std::time::Instant;

use kaon_client::CallOptions;
use kaon_runtime::Link;
use kaon_schema::message::{CreateValues, Demand, OpenClaim, OpenSession, ReadValues, SealValues};
use kaon_schema::{Message, MilliCpus, Preamble, Resources};
use kaon_testbed::{TestUser, WAIT_LIMIT, wait_until};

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
            let large = "x".repeat(1 << 20);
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
        assert!(kept.iter().all(|value| value.wait_timeout(WAIT_LIMIT)));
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

fn receive(link: &mut Link) -> Message {
    link.receive(Some(Instant::now() + WAIT_LIMIT)).unwrap()
}

/// Opens a session as a user's own client does. Returns its links to the master, the agent and the agent's store.
fn open_session(user: &TestUser) -> [Link; 3] {
    let access = user.load_access();
    let mut master = kaon_runtime::dial(&access.endpoint(), 0, &access.token).unwrap();
    master.send(OpenClaim { slot: Resources::new(MilliCpus(100), 0), ..OpenClaim::default() });
    let granted = loop {
        match receive(&mut master) {
            Message::ClaimOpened(it) => master.send(Demand { claim: it.claim, slots: 1, avoid: Vec::new() }),
            Message::Granted(granted) => break granted,
            _ => {}
        }
    };
    let (installed, secret) = (&granted.installed, kaon_runtime::tls::new_token());
    let mut agent = kaon_runtime::dial(&granted.endpoint, installed.shard, &installed.secret).unwrap();
    agent.send(OpenSession { store_secret: secret.clone(), resume_secret: String::new() });
    agent.drain(None);
    [master, agent, kaon_runtime::dial(&granted.endpoint, Preamble::VALUE_STORE, &secret).unwrap()]
}

#[test]
fn a_session_gets_no_value_of_another_users_before_or_after_a_reload() {
    let mut cluster = Cluster::start(KAON, &["--agent-timeout", "1h"]);
    cluster.stay_local();
    cluster.add_agent("a", &["--cpus", "1"]);
    let [_master, _agent, mut owner] = open_session(&cluster.admin());
    let [_master, _agent, mut other] = open_session(&user(&cluster, "ada", ""));
    let size_of_key = |store: &mut Link| {
        store.send(ReadValues { keys: vec![7] });
        let Message::ValueFiles(answer) = receive(store) else { panic!("the store answers") };
        answer.files[0].size
    };
    owner.send(CreateValues { keys: vec![7], sizes: vec![5] });
    receive(&mut owner);
    // The value is still being written.
    cluster.agents["a"].reload().unwrap();
    owner.send(SealValues { is_abandoned: false });
    for _ in 0..2 {
        assert_eq!([&mut owner, &mut other].map(size_of_key), [5, 0]);
        cluster.agents["a"].reload().unwrap();
    }
}
