//! Finding a service's instances.

use std::net::TcpStream;
use std::sync::mpsc;

use kaon_runtime::Access;
use kaon_schema::Message;
use kaon_schema::message::{AskServices, Denial, ListAgents};

use super::*;

#[test]
fn only_healthy_instances_have_an_address() {
    let (cluster, scratch) = (cluster(&[1]), Scratch::new());
    let script =
        format!("{}; exec {}", scratch.gate("go$KAON_INDEX"), server(&scratch, "127.0.0.1 $PORT0 -"));
    start(&cluster, "--instances 2 --ports 2 --health-tcp --health-grace 1h", &script).finish().exits(0);
    assert_eq!(about(&cluster, "service address web").exits(1).says("no healthy instance").stdout, "");
    scratch.create("go1");
    let ports = web_when(&cluster, "one to run", |it| it["running"] == 1)["members"][1]["ports"].take();
    let address = about(&cluster, "service address web").exits(0).stdout;
    assert_eq!(address, format!("127.0.0.1:{}\n", ports[0]));
    TcpStream::connect(address.trim()).unwrap();
    assert_eq!(
        about(&cluster, "service address web --port-index 1 --json").exits(0).json(),
        [json!({"index": 1, "agent": "a", "host": "127.0.0.1", "port": ports[1], "ports": ports})]
    );
    about(&cluster, "service address web --port-index 2").exits(2).says("no PORT2");
    about(&cluster, "service address other").exits(2).says("no service is named");
}

#[test]
fn a_task_and_an_instance_find_a_service_with_no_access_file_even_after_the_masters_restart() {
    let (mut cluster, scratch) = (cluster(&[2]), Scratch::new());
    start_checked(&cluster, "--ports 1 --wait", Some("true"), "exec sleep 600").finish().exits(0);
    let (address, find) =
        (about(&cluster, "service address web").stdout, format!("{KAON} service address web"));
    assert_eq!(on(&cluster, "--clean-env --shell", &[&find]).finish().exits(0).stdout, address);

    let script = format!("{find}; {}; {find}; exec sleep 600", scratch.gate("again"));
    cluster.admin().shell("service start client", script).finish().exits(0);
    wait_until("its first look", || about(&cluster, "service logs client").stdout == address);
    cluster.restart_master();
    scratch.create("again");
    wait_until("its second look", || about(&cluster, "service logs client").stdout == address.repeat(2));
}

#[test]
fn after_the_masters_restart_the_addresses_wait_for_an_agent_that_is_late() {
    let mut cluster = cluster(&[1, 1]);
    start_checked(&cluster, "--ports 1 --instances 2 --wait", Some("true"), "exec sleep 600")
        .finish()
        .exits(0);
    cluster.agents["b"].signal(Signal::STOP);
    cluster.restart_master_with(&["--agent-timeout", "5m"]);
    web_when(&cluster, "the first report", |it| it["running"] == 1);
    let (mut services, (paused, pauses)) =
        (Services::from(cluster.client().line().unwrap()), mpsc::channel());
    services.on_pause(move |_| paused.send(()).is_ok());
    let lookup = std::thread::spawn(move || services.addresses("web", 0).unwrap());
    let has_waited = pauses.recv().is_ok();
    cluster.agents["b"].signal(Signal::CONT);
    assert_eq!((has_waited, lookup.join().unwrap().len()), (true, 2));
}

#[test]
fn an_instances_token_allows_nothing_else() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let run = format!("XDG_STATE_HOME={} {KAON} run -- printenv KAON_AGENT", scratch.file("state"));
    let script = format!("echo $KAON_LEASE; {run}; exec sleep 600 # hush");
    start_checked(&cluster, "--ports 1 --wait", Some("true"), &script).finish().exits(0);
    let logs = || Some(about(&cluster, "service logs web").stdout).filter(|it| it.lines().count() == 2);
    let logs = wait_for("two lines", logs);
    let (token, agent) = logs.split_once('\n').unwrap();
    assert_ne!(agent, "a\n", "a run in an instance has an embedded cluster");

    let ask = |request: Message| {
        let mut link = Access { token: token.into(), ..cluster.load_access() }.dial(0).unwrap();
        link.send(request);
        link.receive(Some(std::time::Instant::now() + kaon_testbed::WAIT_LIMIT))
    };
    let of =
        |name: &str, only_addresses| AskServices { name: name.into(), only_addresses, ..Default::default() };
    let found = format!("{:?}", ask(of("web", true).into()).unwrap());
    assert!(found.contains("127.0.0.1") && !found.contains("hush"), "{found}");
    for request in [of("web", false), of("", true)] {
        assert!(matches!(ask(request.into()), Ok(Message::Denied(it)) if it.kind == Denial::Forbidden));
    }
    assert!(ask(ListAgents::default().into()).is_err_and(|error| error.to_string().contains("only finds")));
}
