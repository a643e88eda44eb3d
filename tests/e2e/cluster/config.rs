//! Daemons as a service manager starts them: from a config file, and with a socket to report to.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use kaon_client::AgentState;
use kaon_testbed::WAIT_LIMIT;
use rustix::process::Signal;
use serde_json::json;

use crate::harness::*;

const ON_LOOPBACK: &str = "state-dir = 'state'\nlisten = '127.0.0.1:0'\nhttp = '127.0.0.1:0'\n";

fn write(scratch: &Scratch, content: impl AsRef<[u8]>) -> String {
    fs::write(scratch.path("conf.toml"), content).unwrap();
    scratch.file("conf.toml")
}

#[test]
fn keys_act_as_flags_and_flags_override_them() {
    let (cluster, scratch) = (cluster(&[]), Scratch::new());
    let keys = "name = 'filed'\ncpus = 1.5\nmem = '1GiB'\nlabel = ['rack=a', 'os=b']\nhttp-insecure = true";
    let file = write(&scratch, format!("{ON_LOOPBACK}access = {:?}\n{keys}", cluster.agent_access()));
    let _filed = kaon(&["agent", "--config", &file]).start();
    let _flagged = kaon(&["agent", "--name=flagged", "--config", &file, "--label", "rack=c"]).start();
    ["filed", "flagged"].into_iter().for_each(|name| cluster.wait_for_agent(name, AgentState::Up));
    let agents = about(&cluster, "agents --json").json();
    for (name, labels) in [("filed", json!(["rack=a", "os=b"])), ("flagged", json!(["rack=c"]))] {
        let agent = agents.iter().find(|agent| agent["name"] == name).unwrap();
        assert_eq!((&agent["cpus"], &agent["mem_bytes"]), (&json!(1.5), &json!(1 << 30)));
        assert_eq!(agent["labels"], labels);
    }
    assert!(scratch.path("state/agent-filed.toml").exists(), "a relative path is from the file's directory");
}

#[test]
fn a_config_file_saved_on_windows_reads_like_a_clean_one() {
    let text = format!("\u{feff}{ON_LOOPBACK}log-format = 'json'\n").replace('\n', "\r\n");
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        let scratch = Scratch::new();
        let master = kaon(&["master", "--config", &write(&scratch, bytes)]).start();
        master.process.wait_for_log(r#""message":"master is serving""#);
        assert!(scratch.path("state/access.toml").exists());
    }
}

#[test]
fn a_mistake_in_a_config_file_is_named_with_its_line_and_its_hint() {
    let scratch = Scratch::new();
    for (daemon, line, fault, hint) in [
        ("master", "keep_jobs = '1d'", "unknown key \"keep_jobs\"", "did you mean `keep-jobs`?"),
        ("agent", "labels = ['a=b']", "unknown key", "did you mean `label`?"),
        ("master", "cpus = 2", "unknown key", "the keys are listen, advertise"),
        ("master", "config = 'other.toml'", "unknown key", "hint"),
        ("agent", "[agent]", "unknown key", "no sections"),
        ("master", "agent-timeout = 'soon'", "bad value for `agent-timeout`", "100ms to 24h"),
        ("master", "http-insecure = 'no'", "bad value", "true or false"),
        ("master", "shards = [1, 2]", "bad value", "one value"),
        ("agent", "mem = 512", "bad value for `mem`", "128MiB"),
        ("agent", "label = ['rack']", "bad value for `label`", "="),
        ("agent", "label = { rack = 'a' }", "bad value", "label = \"K=V\""),
        ("agent", "access = '~/agent.toml'", "bad value", "write the path out"),
        ("agent", "name = unquoted", "", "quoted"),
    ] {
        let file = write(&scratch, format!("{ON_LOOPBACK}{line}\n"));
        kaon(&[daemon, "--config", &file])
            .finish()
            .exits(2)
            .says(&file)
            .says(&format!("line 4: {fault}"))
            .says(hint);
    }
    kaon(&["master", "--config", &scratch.file("absent")]).finish().exits(2).says(&scratch.file("absent"));
}

#[test]
fn a_file_of_secrets_is_told_from_a_config_file_and_not_echoed() {
    let cluster = cluster(&[]);
    for (name, kind) in [("access.toml", "is an access file"), ("master.toml", "is a daemon's own state")] {
        let ran =
            kaon(&["agent", "--config"]).arg(cluster.state_dir().join(name)).finish().exits(2).says(kind);
        assert!(!ran.stderr.contains(&cluster.load_access().token) && !ran.stderr.contains("BEGIN"));
    }
}

#[test]
fn daemons_tell_the_service_manager_when_they_serve_and_stop_and_tasks_do_not_learn_its_socket() {
    let scratch = Scratch::new();
    let (file, path, access) =
        (write(&scratch, ON_LOOPBACK), scratch.file("notify"), scratch.file("state/access.toml"));
    let of_master = UnixDatagram::bind(&path).unwrap();
    let of_agent = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&path).unwrap()).unwrap();
    let hear = |socket: &UnixDatagram| {
        let mut bytes = [0; 64];
        socket.set_read_timeout(Some(WAIT_LIMIT)).unwrap();
        let count = socket.recv(&mut bytes).unwrap();
        String::from_utf8_lossy(&bytes[..count]).trim().to_owned()
    };

    let master = kaon(&["master", "--config", &file]).env("NOTIFY_SOCKET", &path).start();
    assert_eq!(hear(&of_master), "READY=1");
    kaon(&["agents", "--access", &access]).finish().exits(0);
    let agent = kaon(&["agent", "--config", &file, "--access", &access])
        .env("NOTIFY_SOCKET", format!("@{path}"))
        .start();
    assert_eq!(hear(&of_agent), "READY=1");
    let task = kaon(&["run", "--access", &access, "--", "env"]).env("NOTIFY_SOCKET", &path).finish().exits(0);
    assert!(task.stdout.contains("KAON_JOB=") && !task.stdout.contains("NOTIFY_SOCKET"));
    for (daemon, socket) in [(agent, of_agent), (master, of_master)] {
        daemon.process.signal(Signal::TERM);
        assert_eq!(hear(&socket), "STOPPING=1");
        daemon.finish().exits(0);
    }
}
