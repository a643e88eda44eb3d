//! Rollbacks, and dry runs.

use super::*;

#[test]
fn a_rollback_returns_to_the_last_other_definition_even_after_restarts() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    start_noting(&cluster, &scratch, "", "old");
    about(&cluster, "service rollback web").exits(2).says("no earlier definition");
    start_noting(&cluster, &scratch, "--instances 2", "new");
    about(&cluster, "service restart web --wait").exits(0);
    let starts = |word: &str| scratch.lines("events").iter().filter(|it| it.starts_with(word)).count();
    wait_until("the restart", || starts("start new") == 4);
    cluster.restart_master();
    web_when(&cluster, "its instances", |it| it["state"] == "running");
    assert!(about(&cluster, "service status web").stdout.contains("to version 1"));
    user(&cluster, "bob", "").about("service rollback web").exits(125).says("service web");
    for (version, word, count) in [(4, "start old", 3), (5, "start new", 6)] {
        about(&cluster, "service rollback web --wait").exits(0);
        assert_eq!(live(&web(&cluster), "version"), [version, version]);
        wait_until(word, || starts(word) == count);
    }
}

#[test]
fn a_rollback_of_a_halted_update_leaves_the_good_instances_alone() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    start_noting(&cluster, &scratch, "--instances 2", "good");
    start(&cluster, "--wait", "exit 7").finish().exits(1).says("kaon service rollback web");
    about(&cluster, "service rollback web --wait").exits(0).says("runs version 1");
    assert_eq!((live(&web(&cluster), "version"), scratch.lines("events").len()), (vec![json!(1); 2], 2));
    start_noting(&cluster, &scratch, "", "better");
    assert_eq!(live(&web(&cluster), "version"), [3, 3]);
}

#[test]
fn a_rollback_to_a_definition_that_never_ran_halts_and_ends_no_instance() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    start(&cluster, "--backoff 1h", "exit 7").finish().exits(0);
    start_noting(&cluster, &scratch, "", "good");
    about(&cluster, "service rollback web --wait").exits(1).says("code 7");
    cluster.master.wait_for_log("from version 2");
    about(&cluster, "service rollback web --wait").exits(0).says("runs version 2");
    assert_eq!(scratch.lines("events"), ["start good 0"]);
}

#[test]
fn a_dry_run_says_what_would_change_and_changes_nothing() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    scratch.write("word", "one");
    let apply = |keys: &str, flags: &str| {
        let common = "name = 'web'\ncommand = ['sleep', 600]\nsend = 'word'";
        scratch.write("web.toml", format!("{common}\n{keys}"));
        let words = format!("service apply web.toml {flags}");
        scratch.run(cluster.kaon(&Vec::from_iter(words.split_whitespace())))
    };
    let plan = |keys: &str| {
        let plan = apply(keys, "--dry-run --json").exits(0).json().remove(0);
        json!(["action", "new_version", "new_instances", "changes"].map(|key| &plan[key]))
    };
    let first = "env = { KEY = 'hush', SAME = 'a' }";
    assert_eq!(plan(first), json!(["create", 1, 1, []]));
    about(&cluster, "service status web").exits(2);
    apply(first, "").exits(0);
    assert_eq!(plan(first), json!(["none", 1, 1, []]));
    assert_eq!(plan(&format!("{first}\ninstances = 3")), json!(["scale", 1, 3, []]));

    scratch.write("word", "two");
    let second = "cpus = 9\nenv = { KEY = 'quiet', SAME = 'a' }";
    assert_eq!(plan(second), json!(["update", 2, 1, ["send", "cpus", "env.KEY"]]));
    let text = apply(second, "--dry-run").exits(0).stdout;
    assert!(text.contains("1 -> 2") && text.contains("asks for 9 cpus") && !text.contains("quiet"), "{text}");
    let bob = user(&cluster, "bob", "");
    scratch.run(bob.kaon(&["service", "apply", "web.toml", "--dry-run"])).exits(125).says("service web");
    assert_eq!(json!([web(&cluster)["version"], web(&cluster)["instances"]]), json!([1, 1]));
}
