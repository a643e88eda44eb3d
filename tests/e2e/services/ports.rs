//! Fixed ports in placement, and whose socket a check reaches.

use super::*;

const STRANGER: &str = "no process of this instance";

/// Agents share this host, so its instances share their port by `SO_REUSEPORT`.
#[track_caller]
fn start_on_port(cluster: &Cluster, scratch: &Scratch, name: &str, port: u16, flags: &str) -> Ran {
    let words =
        format!("service start {name} --health-tcp --health-port {port} {FAST_CHECKS} {flags} --shell --");
    let script = format!("exec {}", server(scratch, &format!("127.0.0.1 {port} - shared")));
    cluster.kaon(&Vec::from_iter(words.split_whitespace())).arg(script).finish().exits(0)
}

#[track_caller]
fn service_when(cluster: &Cluster, name: &str, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
    let service = || about(cluster, &format!("service status {name} --json")).exits(0).json().remove(0);
    wait_for(what, || Some(service()).filter(&holds))
}

fn agents(service: &Value) -> String {
    let mut names = Vec::from_iter(live(service, "agent").iter().map(|it| it.as_str().unwrap().to_owned()));
    names.sort();
    names.concat()
}

fn says(service: &Value, words: &str) -> bool {
    let mut texts = live(service, "message");
    texts.push(service["note"].clone());
    texts.iter().any(|text| text.as_str().is_some_and(|text| text.contains(words)))
}

#[test]
fn instances_with_a_fixed_port_never_share_an_agent_through_drains_and_scaling() {
    let (mut cluster, scratch, port) = (cluster(&[1, 1]), Scratch::new(), free_port());
    start_on_port(&cluster, &scratch, "web", port, "--instances 2 --wait");
    about(&cluster, "drain a").exits(0);
    let cause = format!("port {port} is held by another of its instances on b");
    assert_eq!(agents(&web_when(&cluster, "the cause", |it| says(it, &cause))), "ab");
    about(&cluster, "undrain a").exits(0);
    about(&cluster, "service scale web 3").exits(0);
    assert_eq!(
        agents(&web_when(&cluster, "a wait", |it| says(it, "no agent has the port free for 1"))),
        "ab"
    );
    cluster.add_agent("c", &["--cpus", "1"]);
    cluster.add_agent("d", &["--cpus", "1"]);
    web_when(&cluster, "a third", |it| it["running"] == 3);
    about(&cluster, "drain a").exits(0);
    let moved = web_when(&cluster, "the move", |it| it["running"] == 3 && agents(it) == "bcd");
    assert_eq!(live(&moved, "restarts"), [0, 0, 0]);
}

#[test]
fn a_service_keeps_its_port_from_one_that_waits_through_updates_and_a_restart_of_the_master() {
    let (mut cluster, scratch, port) = (cluster(&[1]), Scratch::new(), free_port());
    // The service that will wait for the port has the lower id, so the master handles it first.
    start_on_port(&cluster, &scratch, "other", port, "--instances 0");
    start_on_port(&cluster, &scratch, "web", port, "--wait");
    about(&cluster, "service scale other 1").exits(0);
    let waits = |cluster: &Cluster| {
        let cause = format!("port {port} is held by service web on a");
        assert_eq!(agents(&service_when(cluster, "other", "the cause", |it| says(it, &cause))), "");
    };
    waits(&cluster);
    start_on_port(&cluster, &scratch, "web", port, "--wait --env NEW=1");
    waits(&cluster);

    // If an update to another port halts, the service gets its old port back.
    start(&cluster, &format!("--wait --health-tcp --health-port {}", free_port()), "exit 3")
        .finish()
        .exits(1);
    web_when(&cluster, "the last good version", |it| it["running"] == 1 && live(it, "version") == [2]);
    cluster.restart_master();
    waits(&cluster);
    about(&cluster, "service stop web").exits(0);
    service_when(&cluster, "other", "its turn", |it| it["running"] == 1);
}

#[test]
fn a_removed_service_holds_its_port_until_its_instance_has_stopped() {
    let (mut cluster, scratch, port) = (cluster(&[1]), Scratch::new(), free_port());
    let serve = server(&scratch, &format!("127.0.0.1 {port} -"));
    let script = format!("(trap '' TERM; exec {serve}) & trap '' TERM; {}; kill -9 $!", scratch.gate("go"));
    start(
        &cluster,
        &format!("--wait --kill-grace 1h --health-tcp --health-port {port} {FAST_CHECKS}"),
        &script,
    )
    .finish()
    .exits(0);
    about(&cluster, "service remove web").exits(0);
    start_on_port(&cluster, &scratch, "web", port, "");
    let waits = |it: &Value| says(it, "held by a removed service") && agents(it).is_empty();
    web_when(&cluster, "the cause", waits);
    cluster.restart_master();
    web_when(&cluster, "the cause again", waits);
    scratch.create("go");
    assert_eq!(live(&web_when(&cluster, "its turn", |it| it["running"] == 1), "restarts"), [0]);
}

#[test]
fn a_check_passes_by_any_process_of_the_instance_on_either_loopback_and_by_no_other() {
    let (mut cluster, scratch) = (cluster(&[]), Scratch::shared());
    cluster.add_agent("confining", &["--cpus", "1"]);
    cluster.add_agent("plain", &["--cpus", "1", "--isolation", "none"]);
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    let cases = [
        ("127.0.0.1", "", "exec SERVE"),
        ("0.0.0.0", "", "sh -c 'SERVE; true' & wait"),
        ("127.0.0.1", "", "(setsid SERVE &); exec sleep 600"),
        ("::1", "", "exec SERVE"),
        ("::", "", "exec SERVE"),
        ("::", "v6only", "exec SERVE"),
    ];
    for (at, (address, option, script)) in cases.into_iter().enumerate().filter(|it| has_ipv6 || it.0 < 3) {
        let script = script.replace("SERVE", &server(&scratch, &format!("{address} $PORT0 - {option}")));
        let flags = ["--on name=plain", "--on name=confining --mem 64MiB"][at % 2];
        start(
            &cluster,
            &format!("--wait --ports 1 --health-tcp --health-http /ready {FAST_CHECKS} {flags}"),
            &script,
        )
        .finish()
        .exits(0);
    }
    about(&cluster, "service remove web").exits(0);

    let port = free_port();
    let serve = format!("exec {}", server(&scratch, &format!("127.0.0.1 {port} -")));
    let _foreign = kaon_testbed::Process::spawn(Command::new("sh").args(["-c", &serve]));
    for check in ["--health-tcp", "--health-http /ready"] {
        let flags = format!("{check} --health-port {port} {FAST_CHECKS}");
        start(&cluster, &flags, "exec sleep 600").finish().exits(0);
        assert_eq!(live(&web_when(&cluster, "a failure", |it| says(it, STRANGER)), "health"), ["unknown"]);
        about(&cluster, "service remove web").exits(0);
    }
}

#[test]
fn of_listeners_that_share_a_port_a_check_reaches_only_the_instances_own() {
    let (cluster, scratch, port) = (cluster(&[1, 1]), Scratch::new(), free_port());
    fs::write(scratch.path("status-1"), "500").unwrap();
    let serve = server(&scratch, &format!("127.0.0.1 {port} {}$KAON_INDEX shared", scratch.file("status-")));
    let count = format!("[ $KAON_INDEX = 1 ] || echo >> {}", scratch.file("rounds"));
    let flags = format!(
        "--instances 2 --health-http /ready --health-port {port} --health-failures 1 --health-grace 1h"
    );
    start_checked(&cluster, &flags, Some(&count), &format!("exec {serve}")).finish().exits(0);
    web_when(&cluster, "both verdicts", |it| it["running"] == 1 && says(it, "status 500"));
    let before = scratch.lines("rounds").len();
    wait_until("many more checks", || scratch.lines("rounds").len() > before + 20);
    let service = web(&cluster);
    assert_eq!(
        json!([live(&service, "health"), live(&service, "restarts")]),
        json!([["healthy", "unknown"], [0, 0]])
    );
}

#[test]
fn a_check_tells_whose_a_socket_is_under_any_account_even_if_the_agent_cant_look_into_the_instance() {
    if lacks_root() || lacks_program("setpriv") {
        return;
    }
    let (mut cluster, scratch) = (cluster(&[]), Scratch::shared());
    let foreign = TcpListener::bind("127.0.0.1:0").unwrap();
    cluster.add_agent("root", &["--cpus", "1"]);
    // Like an agent without root, this one can't see the descriptors of a process that isn't dumpable.
    cluster.add_wrapped_agent(&["setpriv", "--bounding-set", "-sys_ptrace"], "blind", &["--cpus", "1"]);
    let ada = user(&cluster, "ada", "");
    for agent in ["root", "blind"] {
        let start = |flags: &str| {
            let words = format!(
                "service start {agent} --on name={agent} --ports 1 --health-tcp {FAST_CHECKS} {flags} --shell --"
            );
            let script = format!("exec {}", server(&scratch, "127.0.0.1 $PORT0 - hidden"));
            ada.kaon(&Vec::from_iter(words.split_whitespace())).arg(script).finish().exits(0);
        };
        start("--wait");
        start(&format!("--health-port {}", foreign.local_addr().unwrap().port()));
        service_when(&cluster, agent, "a failure", |it| says(it, STRANGER));
    }
}
