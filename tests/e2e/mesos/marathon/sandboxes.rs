//! Fetched files, volumes with relative paths, and `disk`.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use super::*;

/// Answers every request with this script, and returns its address.
fn serve_script(script: &'static str) -> String {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for mut socket in server.incoming().flatten() {
            BufReader::new(&socket).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(
                socket,
                "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{script}",
                script.len()
            );
        }
    });
    address
}

#[test]
fn each_run_starts_in_a_fresh_sandbox_with_its_files_which_goes_with_the_app() {
    let (scratch, sleep) = (Scratch::shared(), Sleep::new());
    let cluster = mesos_cluster(&["--cpus 2 --keep-files 1s"]);
    let marathon = Marathon::of(&cluster, &user(&cluster, "ann", ""));
    scratch.write("site/word", "packed\n");
    sh(&format!("cd {}; tar czf site.tgz site; chmod -R a+rX .", scratch.file("")));
    let url = format!("http://{}/run?key=1", serve_script("#!/bin/sh\necho fetched"));
    let more = json!({
        "disk": "1",
        "fetch": [{"uri": format!("file://{}", scratch.file("site.tgz"))}, {"uri": url, "executable": true, "destPath": "bin/go"}],
        "container": {"type": "MESOS", "volumes": [{"hostPath": scratch.file("site"), "containerPath": "linked"}]},
    });
    let cmd = format!(
        "echo $(ls) $(bin/go) $(cat site/word linked/word); echo $MESOS_SANDBOX; mkdir -p left/over; chmod 500 left; exec {sleep}"
    );
    marathon.send("POST /v2/apps", app("web", &cmd, more), 201);
    let first = printed(&cluster, "web", 2);
    let (listing, sandbox) = first.trim().split_once('\n').unwrap();
    assert_eq!(listing, "bin linked site site.tgz fetched packed packed");
    sleep.wait_for(1);
    marathon.send("DELETE /v2/apps/web/tasks", Value::Null, 200);
    assert_eq!(printed(&cluster, "web", 4), first.repeat(2));
    marathon.send("DELETE /v2/apps/web?force=true", Value::Null, 200);
    wait_until("the sandbox to go", || !fs::exists(sandbox).unwrap());
    assert_eq!(scratch.lines("site/word"), ["packed"]);
}

#[test]
fn a_task_whose_sandbox_cant_be_filled_says_why_and_is_tried_again() {
    let (cluster, scratch) = (mesos_cluster(&ONE_AGENT), Scratch::new());
    let marathon = Marathon::admin(&cluster);
    for (id, more, why) in [
        ("late", json!({"uris": [scratch.file("late")], "backoffSeconds": 0.2}), "can't fetch"),
        ("large", json!({"disk": 1e12, "backoffSeconds": 3600}), "MiB of disk"),
    ] {
        marathon.send("POST /v2/apps", app(id, "cat late; exec sleep 600", more), 201);
        marathon.app_when(id, why, |app| app["lastTaskFailure"].to_string().contains(why));
    }
    scratch.write("draft", "here\n");
    fs::rename(scratch.path("draft"), scratch.path("late")).unwrap();
    assert_eq!(printed(&cluster, "late", 1), "here\n");
}
