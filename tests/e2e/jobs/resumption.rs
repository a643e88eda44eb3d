//! `kaon run` rides through a restart of the master.

use std::io::{Read, Write};
use std::process::Stdio;

use kaon_client::{AgentState, Event, Job};
use kaon_testbed::{Cluster, Process, wait_until};
use rustix::process::Signal;

use crate::harness::*;

/// Tasks that leave a mark and print, and then wait for the file `go`.
fn marking(scratch: &Scratch) -> String {
    let [marks, ends] = ["marks", "ends"].map(|name| scratch.file(name));
    format!(
        "echo {{index}} >> {marks}; echo begins {{index}}; {}; echo >> {ends}; echo ends",
        scratch.gate("go")
    )
}

fn kill_master(cluster: &mut Cluster) {
    cluster.master.signal(Signal::KILL);
    cluster.master.wait();
}

#[test]
fn a_run_kills_no_task_and_repeats_none_whichever_shards_had_it() {
    for (signal, flags, shards) in
        [(Signal::KILL, "--line-buffer", "3"), (Signal::KILL, "--at-most-once", "1"), (Signal::TERM, "", "2")]
    {
        let (mut cluster, scratch) = (Cluster::start(KAON, &["--shards", "2"]), Scratch::new());
        ["a", "b"].into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "2", "--shards", "2"]));
        let joblog = scratch.file("joblog");
        let flags = format!("{flags} --keep-order --joblog {joblog} --count 40 --shell");
        let run = on(&cluster, &flags, &[&marking(&scratch)]).start();
        wait_until("the agents to be full", || scratch.lines("marks").len() == 4);
        cluster.master.signal(signal);
        cluster.master.wait();
        cluster.restart_master_with(&["--shards", shards]);
        cluster.wait_for_agent("a", AgentState::Up);

        // These tasks end while no master is up.
        kill_master(&mut cluster);
        scratch.create("go");
        wait_until("them to end", || scratch.lines("ends").len() == 4);
        cluster.restart_master();
        let ran = run.finish().exits(0).says("a master is back, and the job goes on");
        assert!(!ran.stderr.contains("no agent"), "{}", ran.stderr);
        assert_eq!(ran.stdout, String::from_iter((0..40).map(|index| format!("begins {index}\nends\n"))));
        assert_eq!((scratch.lines("marks").len(), scratch.lines("joblog").len()), (40, 40));
    }
}

#[test]
fn streamed_tasks_each_run_as_often_as_their_retries_allow_across_many_kills() {
    let (mut cluster, scratch) = (cluster(&[2, 2]), Scratch::new());
    let lines = String::from_iter((0..1500).map(|number| format!("{number}\n")));
    scratch.write("lines", &lines);
    let script = format!("echo {{}} >> {}; echo {{}}; [ $(({{}} % 10)) != 3 ]", scratch.file("marks"));
    let flags = format!("--keep-order --retries 2 --lines {} --shell", scratch.file("lines"));
    let run = on(&cluster, &flags, &[&script]).start();
    for kills in 1..=5 {
        wait_until("more to run", || scratch.lines("marks").len() >= 250 * kills);
        kill_master(&mut cluster);
        cluster.restart_master();
    }
    assert_eq!(run.finish().exits(1).stdout, lines);
    let mut marks = Vec::from_iter(scratch.lines("marks").iter().map(|mark| mark.parse::<usize>().unwrap()));
    marks.sort_unstable();
    assert!(
        marks.into_iter().eq((0..1500).flat_map(|number| vec![number; if number % 10 == 3 { 3 } else { 1 }]))
    );
}

#[test]
fn stdin_and_stdout_go_on_where_they_were() {
    let mut cluster = cluster(&[1]);
    let bytes = noise(24 << 20);
    let (from_task, stdout) = std::io::pipe().unwrap();
    let (stdin, mut to_task) = std::io::pipe().unwrap();
    let mut run = Process::spawn(on(&cluster, "", &["cat"]).stdin(stdin).stdout(Stdio::from(stdout)));
    let mut printed = Vec::new();
    std::thread::scope(|scope| {
        let bytes = &bytes;
        scope.spawn(move || to_task.write_all(bytes).unwrap());
        for _ in 0..3 {
            (&from_task).take(3 << 20).read_to_end(&mut printed).unwrap();
            kill_master(&mut cluster);
            cluster.restart_master();
        }
        (&from_task).read_to_end(&mut printed).unwrap();
    });
    assert!(run.wait().success() && printed == bytes, "{} bytes: {}", printed.len(), run.log());
}

#[test]
fn blocks_that_are_under_way_arrive_whole() {
    let (mut cluster, scratch) = (cluster(&[2]), Scratch::new());
    let lines = String::from_iter((0..3_000_000).map(|number| format!("{number}\n")));
    let script = format!(
        "echo >> {}; dd bs=1000 count=1 status=none; {}; cat",
        scratch.file("marks"),
        scratch.gate("go")
    );
    let run =
        on(&cluster, "--pipe --block 6MiB --keep-order --shell", &[&script]).feed(lines.clone()).start();
    wait_until("two to run", || scratch.lines("marks").len() == 2);
    kill_master(&mut cluster);
    scratch.create("go");
    cluster.restart_master();
    assert!(run.finish().exits(0).stdout == lines);
    assert_eq!(scratch.lines("marks").len(), 4);
}

#[test]
fn files_are_sent_to_the_new_master_and_returned_once() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    scratch.write("shared", "shared");
    (0..6).for_each(|index| scratch.write(&format!("in-{index}"), noise((6 << 20) + index)));
    let script = format!("echo >> {}; cat shared in-{{index}} > out-{{index}}", scratch.file("marks"));
    let mut run =
        on(&cluster, "--count 6 --send shared --send in-{index} --return out-{index} --shell", &[&script]);
    let run = run.current_dir(scratch.path("")).start();
    for kills in 1..=3 {
        wait_until("more to run", || scratch.lines("marks").len() >= kills);
        kill_master(&mut cluster);
        let _ = std::fs::remove_dir_all(cluster.state_dir().join("parcels"));
        cluster.restart_master();
        cluster.add_agent(&format!("new-{kills}"), &["--cpus", "1"]);
    }
    run.finish().exits(0);
    for index in 0..6 {
        let returned = std::fs::read(scratch.path(&format!("out-{index}"))).unwrap();
        assert!(returned == [b"shared", &noise((6 << 20) + index)[..]].concat());
    }
    assert_eq!(scratch.lines("marks").len(), 6);
}

#[test]
fn tasks_of_an_agent_that_is_lost_with_the_master_run_elsewhere_or_end_as_lost() {
    let (mut cluster, sleep) = (cluster(&[2]), Sleep::new());
    let script = format!("[ $KAON_AGENT = b ] || {sleep}");
    let [again, once] = ["", "--at-most-once"]
        .map(|flag| on(&cluster, &format!("{flag} --json --shell"), &[&script]).start());
    sleep.wait_for(2);
    cluster.agents["a"].signal(Signal::STOP);
    cluster.restart_master_with(&["--agent-timeout", "1s"]);
    cluster.add_agent("b", &[]);
    assert_eq!(again.finish().exits(0).column("agent"), ["b"]);
    assert_eq!(once.finish().column("state"), ["lost"]);
    cluster.agents["a"].signal(Signal::CONT);
    sleep.wait_for(0);
}

#[test]
fn a_resumed_runs_tasks_end_with_it() {
    let (mut cluster, sleep) = (cluster(&[2]), Sleep::new());
    let run = on(&cluster, "--count 2 --shell", &[&sleep.to_string()]).start();
    sleep.wait_for(2);
    cluster.restart_master();
    run.process.wait_for_log("the job resumes");
    run.process.signal(Signal::INT);
    run.finish().exits(130);
    sleep.wait_for(0);
}

#[test]
fn a_run_that_is_canceled_with_no_master_says_that_its_tasks_go_on() {
    let (mut cluster, sleep) = (cluster(&[1]), Sleep::new());
    let run = on(&cluster, "--kill-grace 1m --shell", &[&format!("exec {sleep}")]).start();
    sleep.wait_for(1);
    kill_master(&mut cluster);
    run.process.wait_for_log("the job resumes");
    run.process.signal(Signal::INT);
    run.process.wait_for_log("its running tasks may go on");
    cluster.restart_master();
    run.finish().exits(130);
    sleep.wait_for(0);
}

#[test]
fn each_agents_job_moves_to_the_new_master() {
    let (mut cluster, scratch) = (cluster(&[1, 1, 1]), Scratch::new());
    let run = on(&cluster, "--each-agent --shell", &[&marking(&scratch)]).start();
    wait_until("all to run", || scratch.lines("marks").len() == 3);
    cluster.restart_master();
    scratch.create("go");
    assert_eq!(run.finish().exits(0).stdout.matches("ends").count(), 3);
    assert_eq!(scratch.lines("marks").len(), 3);
}

#[test]
fn each_agents_task_starts_at_once_even_if_it_may_run_only_once() {
    let (cluster, scratch) = (cluster(&[1, 1, 1]), Scratch::new());
    let run = on(&cluster, "--each-agent --at-most-once --shell", &[&marking(&scratch)]).start();
    wait_until("all to run", || scratch.lines("marks").len() == 3);
    scratch.create("go");
    assert_eq!(run.finish().exits(0).stdout.matches("ends").count(), 3);
}

#[test]
fn a_librarys_client_runs_its_next_job_on_the_new_master() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    let mut client = cluster.client();
    let script = format!("echo >> {}; {}", scratch.file("marks"), scratch.gate("go"));
    for is_first in [true, false] {
        let mut run = client.run(Job::new(["sh", "-c", &script])).unwrap();
        if is_first {
            scratch.wait_for("marks");
            cluster.restart_master();
            scratch.create("go");
        }
        let events = std::iter::from_fn(|| run.next_event().unwrap());
        assert_eq!(events.filter(|it| matches!(it, Event::Finished(it) if it.report.succeeded())).count(), 1);
    }
    assert_eq!(scratch.lines("marks").len(), 2);
}

#[test]
fn a_run_whose_reader_has_stopped_still_resumes() {
    let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
    let script = format!("echo >> {}; head -c 100000000 /dev/zero", scratch.file("marks"));
    let (mut run, mut stdout) = on(&cluster, "--shell", &[&script]).start_piped();
    stdout.read_exact(&mut [0]).unwrap();
    // The second time, every buffer on the way is full.
    for _ in 0..2 {
        kill_master(&mut cluster);
        cluster.restart_master();
        cluster.master.wait_for_log("a run of an earlier master resumes");
    }
    assert_eq!(std::io::copy(&mut stdout, &mut std::io::sink()).unwrap(), 100_000_000 - 1);
    assert!(run.wait().success() && scratch.lines("marks").len() == 1);
}
