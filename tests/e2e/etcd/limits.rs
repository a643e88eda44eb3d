//! etcd's limits on a request, on a transaction and on its size.

use std::fs;

use kaon_testbed::wait_until;
use rustix::process::Signal;

use super::*;

#[test]
fn what_is_too_large_for_one_request_is_stored_whole() {
    let Some(etcd) = etcd(1, &[]) else { return };
    let (mut cluster, scratch) = (elected(&etcd, 1, ""), Scratch::new());
    // A thousand rows in one commit, a row of about a megabyte, and 20 MB of inputs.
    let step = |number| format!("[[step]]\nname = 's{number}'\ncommand = ['true']\non = ['name=b']\n");
    fs::write(scratch.path("graph.toml"), String::from_iter((0..300).map(step))).unwrap();
    about(&cluster, &format!("submit --name graph --file {}", scratch.file("graph.toml"))).exits(0);
    let words = vec!["x".repeat(100_000); 9];
    let command =
        [&["sh", "-c", "echo \"$*\" | wc -c", "-"][..], &Vec::from_iter(words.iter().map(|it| &**it))]
            .concat();
    let wide = submitted(&cluster, "--clean-env --on name=b", &command);
    let lines = String::from_iter((0..200).map(|number| format!("{number}{}\n", "y".repeat(100_000))));
    let long = submit(&cluster, "--lines - --on name=b --shell", &["echo ${#KAON_INPUT}"])
        .feed(lines)
        .finish()
        .exits(0)
        .stdout;

    cluster.master.signal(Signal::TERM);
    wait_for_lead(&cluster.standbys[0]);
    cluster.add_agent("b", &["--cpus", "4"]);
    about(&cluster, "wait graph").exits(0);
    assert_eq!(about(&cluster, &format!("logs {wide} --follow")).exits(0).stdout, "900009\n");
    let sizes = about(&cluster, &format!("logs {} --follow", long.trim())).exits(0).numbers();
    assert_eq!((sizes.len(), sizes[0], sizes[199]), (200, 100_001, 100_003));
    about(&cluster, "forget graph").exits(0);
}

#[test]
fn history_and_output_stay_under_the_quota_and_jobs_are_refused_before_it() {
    let Some(etcd) = etcd(1, &["--quota-backend-bytes", &(64 << 20).to_string()]) else { return };
    let cluster = elected(&etcd, 0, "--etcd-quota 64MiB");
    let loud = submitted(&cluster, "--count 40 --shell", &["head -c 3000000 /dev/zero"]);
    about(&cluster, &format!("wait {loud}")).exits(0);
    about(&cluster, &format!("logs {loud} 0")).exits(1).says("is gone");
    assert_eq!(about(&cluster, &format!("logs {loud} 39")).exits(0).stdout.len(), 3_000_000);

    let inputs = format!("{}\n", "x".repeat(100_000)).repeat(10);
    let submit = || submit(&cluster, "--lines - --on name=none", &["true"]).feed(&inputs).finish();
    let refused = std::iter::repeat_with(submit).find(|ran| ran.code != Some(0)).unwrap();
    refused.exits(125).says("75% of its quota").says("`kaon forget`");
    for job in about(&cluster, "jobs --json").column("job") {
        about(&cluster, &format!("cancel {job}")).exits(0);
        about(&cluster, &format!("forget {job}")).exits(0);
    }
    wait_until("room", || submit().code == Some(0));
    assert_eq!(etcd.ctl(&["alarm", "list"]).stdout, b"");
}
