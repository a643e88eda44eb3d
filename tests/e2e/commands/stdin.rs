//! A single task reads its client's stdin, and takes no more of it than it reads.

use std::io::{Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use kaon_testbed::Cluster;
use rustix::process::Signal;

use crate::harness::*;

/// `kaon run` with each scheduler, as shell code. The first hands a pipe over, and the others stream it.
fn routes(cluster: &Cluster) -> [String; 4] {
    let remote = format!("{KAON} run --access {}", cluster.access().display());
    [
        format!("{KAON} run --local"),
        format!("{KAON} run --local --retries 1"),
        format!("{remote} --direct"),
        remote,
    ]
}

fn bash(script: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.args(["-ec", script]).stdin(Stdio::null());
    bash
}

#[test]
fn every_byte_of_a_file_or_a_pipe_reaches_the_task() {
    let (cluster, bytes) = (cluster(&[1]), noise(20_000_001));
    for run in routes(&cluster) {
        for source in ["", "cat |"] {
            let ran = bash(&format!("{source} {run} -- cat")).feed(&bytes).finish().exits(0);
            assert!(ran.bytes == bytes, "{source} {run} printed {} bytes", ran.bytes.len());
        }
        assert_eq!(bash(&format!("true | {run} -- wc -c /dev/stdin")).finish().stdout, "0 /dev/stdin\n");
    }
}

#[test]
fn what_a_task_does_not_read_is_left_for_the_next_reader() {
    let cluster = cluster(&[1]);
    for run in routes(&cluster) {
        for source in ["", "cat |"] {
            let each = format!("{run} -- true; {run} --shell -- 'read next; echo {{index}} $next'");
            let script = format!("{source} while read line; do echo $line; {each}; done");
            assert_eq!(
                bash(&script).feed("a\nb\nc\nd\n").finish().exits(0).stdout,
                "a\n0 b\nc\n0 d\n",
                "{script}"
            );

            let script = format!("{source} {{ {run} -- head -c 1234567 >/dev/null; cat; }}");
            let bytes = noise(3_000_000);
            assert!(bash(&script).feed(&bytes).finish().exits(0).bytes == bytes[1_234_567..], "{script}");
        }
    }
}

#[test]
fn a_task_answers_each_line_of_a_pipe_or_a_socket_as_it_comes() {
    let cluster = cluster(&[1]);
    let (pipe, socket) = (std::io::pipe().unwrap(), UnixStream::pair().unwrap());
    for (theirs, ours) in [(OwnedFd::from(pipe.0), OwnedFd::from(pipe.1)), (socket.0.into(), socket.1.into())]
    {
        let (mut run, mut stdout) = on(&cluster, "", &["cat"]).stdin(theirs).start_piped();
        let mut ours = std::fs::File::from(ours);
        for line in ["one", "two"] {
            writeln!(ours, "{line}").unwrap();
            assert_eq!(read_line(&mut stdout), line);
        }
        drop(ours);
        assert_eq!((stdout.read(&mut [0]).unwrap(), run.wait().code()), (0, Some(0)));
    }
}

#[test]
fn a_task_on_this_host_gets_the_file_itself() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    scratch.create("in");
    for run in routes(&cluster) {
        let ran = bash(&format!("{run} -- readlink /proc/self/fd/0 <{}", scratch.file("in"))).finish();
        assert_eq!(ran.exits(0).stdout.trim(), scratch.file("in"));
    }
}

#[test]
fn a_file_is_streamed_into_a_container_and_left_behind_what_was_read() {
    let Some(cluster) = with_busybox("", |image| image) else { return };
    let (mut file, bytes) = (tempfile::tempfile().unwrap(), noise(2_000_000));
    file.write_all(&bytes).unwrap();
    file.seek(std::io::SeekFrom::Start(7)).unwrap();
    let flags = format!("--image {APP} --shell");
    let script = "dd bs=1000 count=1000 iflag=fullblock 2>/dev/null";
    let ran = on(&cluster, &flags, &[script]).stdin(file.try_clone().unwrap()).finish().exits(0);
    assert!(ran.bytes == bytes[7..1_000_007]);
    assert_eq!(file.stream_position().unwrap(), 1_000_007);
}

#[test]
fn a_retry_gets_the_whole_input_again() {
    let cluster = cluster(&[1]);
    let task = "'[ $KAON_ATTEMPT = 3 ] || { read a; exit 1; }; read a; read b; echo $a $b'";
    for run in routes(&cluster) {
        let run = run.replace(" --retries 1", "");
        for source in ["", "cat |"] {
            let script = format!("{source} {{ {run} --retries 2 --shell -- {task}; cat; }}");
            assert_eq!(bash(&script).feed("1\n2\n3\n").finish().exits(0).stdout, "1 2\n3\n", "{script}");
        }
    }
}

#[test]
fn a_task_that_has_read_more_of_a_pipe_than_is_kept_does_not_run_again() {
    let cluster = cluster(&[1]);
    for run in &routes(&cluster)[2..] {
        let script = format!("head -c 20000000 /dev/zero | {run} --retries 3 --shell -- 'wc -c; exit 7'");
        let ran = bash(&script).finish().exits(7).says("not run again");
        assert_eq!(ran.stdout, "20000000\n");
    }
}

#[test]
fn a_task_whose_agent_is_lost_runs_again_only_with_all_of_its_input() {
    for (length, code, stdout) in [(1000, 0, "1000\n"), (20_000_000, 1, "")] {
        let (mut cluster, scratch) = (cluster(&[1]), Scratch::new());
        let run = &routes(&cluster)[3];
        let task = format!(
            "'n=$(wc -c); [ $KAON_AGENT = b ] || {{ touch {}; sleep 600; }}; echo $n'",
            scratch.file("read")
        );
        let started = bash(&format!("head -c {length} /dev/zero | {run} --shell -- {task}")).start();
        scratch.wait_for("read");
        cluster.add_agent("b", &[]);
        cluster.agents["a"].signal(Signal::KILL);
        assert_eq!(started.finish().exits(code).stdout, stdout);
    }
}

#[test]
fn a_filter_whose_agent_is_lost_prints_each_byte_once() {
    let (mut cluster, bytes) = (cluster(&[1]), noise(1_000_000));
    let task = "head -c 300000; [ $KAON_AGENT = b ] || sleep 600; cat";
    let started = on(&cluster, "--shell", &[task]).feed(&bytes).start();
    kaon_testbed::wait_until("the first part", || started.printed_bytes() == 300_000);
    cluster.add_agent("b", &[]);
    cluster.agents["a"].signal(Signal::KILL);
    assert!(started.finish().exits(0).says("runs again").bytes == bytes);
}

#[test]
fn several_tasks_and_no_stdin_leave_it_unread() {
    for flags in ["--count 2", "--no-stdin"] {
        let script = format!("{KAON} run --local {flags} -- cat; echo rest; cat");
        assert_eq!(bash(&script).feed("mine\n").finish().exits(0).stdout, "rest\nmine\n");
    }
}
