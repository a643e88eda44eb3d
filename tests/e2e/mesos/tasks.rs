//! Command tasks: their updates, sandboxes, files and containers.

use std::io::{BufRead, BufReader, Write};

use kaon_testbed::images::{Image, Layer};
use kaon_testbed::mesos::*;
use serde_json::json;

use super::*;

/// The last status of a script's task, with these fields in place of its own.
fn end_of(scheduler: &mut Scheduler, fields: Value) -> Value {
    let offer = scheduler.offer();
    let mut task = script(&offer, "t", "true");
    fields.as_object().unwrap().iter().for_each(|(key, value)| task[key] = value.clone());
    scheduler.launch(&offer, &[task], 0.0);
    scheduler.end()
}

#[test]
fn an_update_waits_behind_the_last_and_comes_again_until_it_is_acknowledged() {
    let cluster = mesos_cluster(&["--cpus 1"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let offer = scheduler.offer();
    scheduler.launch(&offer, &[script(&offer, "t", "exit 3")], 0.0);
    let running = scheduler.unacknowledged();
    assert_eq!((&running["state"], &running["source"]), (&json!("TASK_RUNNING"), &json!("SOURCE_EXECUTOR")));
    scheduler.offer();
    scheduler.send("RECONCILE", json!({}));
    let known = scheduler.unacknowledged();
    assert!(known["state"] == "TASK_FAILED" && known["uuid"].is_null(), "{known}");
    assert_eq!(scheduler.update(), running);
    assert_says(&scheduler.update(), "TASK_FAILED", "exited with status 3");
    scheduler.send("RECONCILE", json!({"tasks": [{"task_id": {"value": "t"}}]}));
    assert_says(&scheduler.update(), "TASK_LOST REASON_RECONCILIATION", "unknown");
}

#[test]
fn a_command_runs_in_a_sandbox_that_has_its_output_and_its_files() {
    let (cluster, scratch) = (mesos_cluster(&["--cpus 1"]), Scratch::new());
    sh(&format!(
        "cd {}; echo 'echo tool' > tool; echo packed > inner; tar -czf all.tgz inner",
        scratch.file("")
    ));
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/served?secret=1", server.local_addr().unwrap());
    std::thread::spawn(move || {
        for (status, mut peer) in ["200 OK", "404 Not Found"].into_iter().zip(server.incoming().flatten()) {
            BufReader::new(&peer)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .for_each(drop);
            write!(peer, "HTTP/1.1 {status}\r\nContent-Length: 4\r\n\r\nweb\n").unwrap();
        }
    });
    let uris = json!([
        {"value": scratch.file("tool"), "executable": true, "output_file": "bin/it"},
        {"value": format!("file://{}", scratch.file("all.tgz"))},
        {"value": url},
    ]);
    let code = format!(
        "bin/it; cat inner served; echo $0 $A $MESOS_TASK_ID >&2; [ $PWD = $MESOS_SANDBOX ] && pwd > {}",
        scratch.file("where")
    );
    let environment = json!({"variables": [{"name": "A", "value": "{index}"}]});
    let command = json!({"shell": false, "value": "sh", "arguments": ["named", "-c", code], "uris": uris, "environment": environment});
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    assert_says(&end_of(&mut scheduler, json!({"command": command})), "TASK_FINISHED", "");
    let written = ["stdout", "stderr"]
        .map(|name| std::fs::read_to_string(format!("{}/{name}", scratch.lines("where")[0])).unwrap());
    assert_eq!(written, ["tool\npacked\nweb\n", "named {index} t\n"]);

    let failed = end_of(&mut scheduler, json!({"command": {"value": "true", "uris": [{"value": url}]}}));
    assert_says(&failed, "TASK_FAILED REASON_CONTAINER_LAUNCH_FAILED", "404");
    assert!(!failed.to_string().contains("secret"));
    let missing = json!({"command": {"shell": false, "value": "/no/such"}});
    assert_says(&end_of(&mut scheduler, missing), "TASK_FAILED REASON_CONTAINER_LAUNCH_FAILED", "/no/such");
}

#[test]
fn a_bad_task_or_a_field_that_is_not_honoured_is_an_error_that_says_which() {
    let cluster = mesos_cluster(&["--cpus 1"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    for (fields, words) in [
        (json!({"resources": resources(&[("cpus", 1.5)])}), "the offer has"),
        (json!({"resources": []}), "no resources"),
        (json!({"task_id": {"value": "../t"}}), "task_id"),
        (json!({"agent_id": {"value": "other"}}), "agent_id"),
        (json!({"command": null}), "exactly one"),
        (json!({"health_check": {"type": "TCP"}}), "health_check"),
        (json!({"command": {"value": "true", "uris": [{"value": "hdfs://x/y"}]}}), "hdfs://x/y"),
        (
            json!({"command": {"value": "true", "uris": [{"value": "/a", "output_file": "../b"}]}}),
            "output_file",
        ),
        (json!({"container": {"type": "DOCKER", "docker": {"image": "a", "network": "USER"}}}), "network"),
    ] {
        assert_says(&end_of(&mut scheduler, fields), "TASK_ERROR REASON_TASK_INVALID", words);
    }
}

#[test]
fn a_kill_asks_first_and_leaves_nothing() {
    let (cluster, sleep, scratch) = (mesos_cluster(&["--cpus 2"]), Sleep::new(), Scratch::new());
    let mut scheduler = Scheduler::start(&cluster, json!({"capabilities": [{"type": "TASK_KILLING_STATE"}]}));
    let offer = scheduler.offer();
    let mut stubborn = script(
        &offer,
        "t",
        &format!("trap 'touch {}' TERM; setsid {sleep} & while :; do wait; done", scratch.file("asked")),
    );
    stubborn["kill_policy"] = json!({"grace_period": {"nanoseconds": "3600000000000"}});
    scheduler.launch(&offer, &[stubborn.clone(), stubborn], 0.0);
    assert_says(&scheduler.update(), "TASK_ERROR", "in use");
    assert_says(&scheduler.update(), "TASK_RUNNING", "");
    sleep.wait_for(1);
    scheduler.send("KILL", json!({"task_id": {"value": "t"}}));
    assert_says(&scheduler.update(), "TASK_KILLING", "");
    scratch.wait_for("asked");
    scheduler.send(
        "KILL",
        json!({"task_id": {"value": "t"}, "kill_policy": {"grace_period": {"nanoseconds": 0}}}),
    );
    assert_says(&scheduler.update(), "TASK_KILLED", "");
    assert_eq!(sleep.running(), 0);
    scheduler.send("KILL", json!({"task_id": {"value": "t"}}));
    assert_says(&scheduler.update(), "TASK_LOST REASON_RECONCILIATION", "");
}

#[test]
fn both_kinds_of_container_see_their_image_their_volumes_and_their_sandbox() {
    let Some(base) = Layer::busybox().filter(|_| !lacks_root()) else { return };
    let (cluster, scratch) = (mesos_cluster(&["--cpus 1"]), Scratch::new());
    import(&cluster, &Image::new().layer(base), APP);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let volumes = json!([{"host_path": scratch.file(""), "container_path": "/out", "mode": "RW"}]);
    for (name, container) in [
        ("docker", json!({"type": "DOCKER", "docker": {"image": APP}, "volumes": volumes})),
        (
            "mesos",
            json!({"type": "MESOS", "mesos": {"image": {"type": "DOCKER", "docker": {"name": APP}}}, "volumes": volumes}),
        ),
    ] {
        let command = json!({"value": format!("[ ! -e /usr/bin/env ] || [ ! -e /usr/lib ] && echo $PWD && cp $MESOS_SANDBOX/stdout /out/{name}")});
        assert_says(
            &end_of(&mut scheduler, json!({"container": container, "command": command})),
            "TASK_FINISHED",
            "",
        );
        assert_eq!(scratch.lines(name), [if name == "docker" { "/" } else { "/mnt/mesos/sandbox" }]);
    }
    let greedy = json!({"command": {"value": "dd if=/dev/zero of=/dev/null bs=200M count=1"}});
    assert_says(
        &end_of(&mut scheduler, greedy),
        "TASK_FAILED REASON_CONTAINER_LIMITATION_MEMORY Memory limit exceeded:",
        "",
    );
}

/// Images whose programs append their name, their arguments and their directory to `/out/seen`.
fn import_reporters(cluster: &Cluster, base: Layer) {
    let report = "#!/bin/sh\necho $(basename $0) $* in $(pwd) >> /out/seen\n";
    let programs = ["entry", "default", "own"].into_iter();
    let programs =
        programs.fold(Layer::new(), |it, name| it.file(&format!("bin/{name}"), report).mode(0o755));
    let image = Image::new().layer(base).layer(programs).command(&["default", "x"]);
    import(cluster, &image.clone().entrypoint(&["entry"]).directory("/work"), &format!("{APP}:entry"));
    import(cluster, &image.clone().directory("/"), &format!("{APP}:root"));
    import(cluster, &image.env(&["OWN=image", "KEPT=image"]), &format!("{APP}:plain"));
}

fn container(kind: &str, tag: &str, scratch: &Scratch) -> Value {
    let image = format!("{APP}:{tag}");
    let mut container = match kind {
        "DOCKER" => json!({"type": kind, "docker": {"image": image}}),
        _ => json!({"type": kind, "mesos": {"image": {"type": "DOCKER", "docker": {"name": image}}}}),
    };
    container["volumes"] = json!([{"host_path": scratch.file(""), "container_path": "/out", "mode": "RW"}]);
    container
}

#[test]
fn a_command_and_its_image_combine_as_under_each_of_mesoss_containerizers() {
    let Some(base) = Layer::busybox().filter(|_| !lacks_root()) else { return };
    let (cluster, scratch) = (mesos_cluster(&["--cpus 1"]), Scratch::new());
    import_reporters(&cluster, base);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    let (script, bare) = (json!({"value": "own a"}), json!({"shell": false}));
    let program = json!({"shell": false, "value": "own", "arguments": ["a", "b"]});
    let arguments = json!({"shell": false, "arguments": ["own", "b"]});
    for (tag, command, under_docker, under_mesos) in [
        ("entry", &script, "own a in /work", "own a in /work"),
        ("entry", &bare, "entry default x in /work", "entry default x in /work"),
        ("entry", &program, "entry own a b in /work", "own b in /work"),
        ("entry", &arguments, "entry own b in /work", "entry own b in /work"),
        ("plain", &program, "own a b in /", "own b in /mnt/mesos/sandbox"),
        ("plain", &arguments, "own b in /", "default own b in /mnt/mesos/sandbox"),
        ("root", &bare, "default x in /", "default x in /"),
    ] {
        for (kind, wanted) in [("DOCKER", under_docker), ("MESOS", under_mesos)] {
            let fields = json!({"container": container(kind, tag, &scratch), "command": command});
            assert_says(&end_of(&mut scheduler, fields), "TASK_FINISHED", "");
            assert_eq!(scratch.lines("seen").pop().unwrap(), wanted, "{kind} {tag} {command}");
        }
    }
}

#[test]
fn a_task_or_an_executor_in_a_container_has_mesoss_variables() {
    let Some(base) = Layer::busybox().filter(|_| !lacks_root()) else { return };
    let (cluster, scratch) = (mesos_cluster(&["--cpus 1"]), Scratch::new());
    import_reporters(&cluster, base);
    let mut scheduler = Scheduler::start(&cluster, json!({"role": "web"}));
    let variables = ["first", "last"].map(|value| json!({"name": "OWN", "value": value}));
    let command = json!({"value": "tr '\\0' '\\n' < /proc/$$/environ > /out/env; true", "environment": {"variables": variables}});
    for (kind, is_executor) in [("DOCKER", false), ("MESOS", false), ("DOCKER", true), ("MESOS", true)] {
        let (offer, id) = (scheduler.offer(), format!("{kind}-{is_executor}"));
        let mut task = task(&offer, &id, &[("cpus", 0.5)]);
        let launch = if is_executor { &mut task["executor"] } else { &mut task };
        (launch["command"], launch["container"]) = (command.clone(), container(kind, "plain", &scratch));
        if is_executor {
            launch["executor_id"] = json!({"value": id});
        }
        scheduler.launch(&offer, &[task], 0.0);
        scheduler.end();
        let (env, agent) = (scratch.lines("env"), offer["agent_id"]["value"].as_str().unwrap());
        let count = |start: &str| env.iter().filter(|entry| entry.starts_with(start)).count();
        let own = if is_executor { "MESOS_AGENT_ENDPOINT=127.0.0.1:" } else { "MESOS_TASK_ID=" };
        let ids = [format!("MESOS_EXECUTOR_ID={id}"), format!("MESOS_SLAVE_ID={agent}")];
        let more =
            ["MESOS_SANDBOX=/mnt/mesos/sandbox", "MESOS_ALLOCATION_ROLE=web", "MESOS_FRAMEWORK_ID=", own];
        for start in ids.iter().map(|it| &**it).chain(more).chain(["OWN=", "OWN=last", "KEPT=image"]) {
            assert_eq!(count(start), 1, "{start} in {env:?}");
        }
        assert_eq!(count("MESOS_CONTAINER_NAME=mesos-"), usize::from(kind == "DOCKER"));
    }
}

#[test]
fn a_max_completion_time_kills_at_once_and_zero_is_no_limit() {
    let cluster = mesos_cluster(&["--cpus 1"]);
    let mut scheduler = Scheduler::start(&cluster, json!({}));
    for (nanoseconds, script, verdict) in [
        (0, "sleep 0.1", "TASK_FINISHED"),
        (100_000_000, "trap '' TERM; sleep 600", "TASK_FAILED REASON_MAX_COMPLETION_TIME_REACHED"),
        (i64::MAX, "true", "TASK_FINISHED"),
        (-1, "true", "TASK_ERROR REASON_TASK_INVALID `max_completion_time`"),
    ] {
        let fields = json!({
            "command": {"value": script},
            "max_completion_time": {"nanoseconds": nanoseconds},
            "kill_policy": {"grace_period": {"nanoseconds": 600_000_000_000u64}},
        });
        assert_says(&end_of(&mut scheduler, fields), verdict, "");
    }
}

#[test]
fn a_task_has_its_agents_variables_unless_it_sets_them_and_its_status_says_where_it_runs() {
    kaon(&["agent", "--mesos-env", "PATH"]).finish().exits(2).says("NAME=VALUE");
    let flags =
        "--cpus 1 --mesos-env A=first --mesos-env A=last --mesos-env B=agent --mesos-env PATH=/bin:/x";
    let (cluster, scratch) = (mesos_cluster(&[flags]), Scratch::new());
    cluster.agents["a"].reload().unwrap();
    let command = json!({
        "value": format!("printf '%s\\n' \"$A $B $PATH\" $$ $PPID > {}", scratch.file("seen")),
        "environment": {"variables": [{"name": "B", "value": "own"}]},
    });
    let end = end_of(&mut Scheduler::start(&cluster, json!({})), json!({"command": command}));
    let container = &end["container_status"];
    let seen = scratch.lines("seen");
    assert_eq!(seen[0], "last own /bin:/x");
    // A task in a cgroup has an init for its parent.
    assert!(seen[1..].contains(&container["executor_pid"].to_string()), "{seen:?} {container}");
    let address = json!({"protocol": "IPv4", "ip_address": "127.0.0.1"});
    assert_eq!(container["network_infos"], json!([{"ip_addresses": [address]}]));
}
