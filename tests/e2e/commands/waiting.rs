//! A run that gets no slot says what it waits for.

use kaon_testbed::wait_until;

use crate::harness::*;

#[test]
fn a_run_on_a_full_cluster_says_what_it_waits_for_as_explain_does() {
    let (cluster, sleep) = (cluster(&[1]), Sleep::new());
    let blocker = submitted(&cluster, "--shell", &[&sleep.to_string()]);
    sleep.wait_for(1);
    let runs = ["", "--direct"].map(|flags| on(&cluster, flags, &["echo", "ran"]).start());
    for run in &runs {
        wait_until("the reason", || run.process.log().contains("waits, because"));
        let said = run.process.log();
        assert!(said.contains("admin has 1 cpu") && said.contains("it goes on as tasks end"), "{said}");
    }
    about(&cluster, &format!("cancel {blocker}")).exits(0);
    for run in runs {
        let ran = run.finish().exits(0);
        assert_eq!((ran.stdout.as_str(), ran.stderr.lines().count()), ("ran\n", 1));
    }
}
