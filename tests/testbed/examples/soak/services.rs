//! A service in containers, from its start to its removal.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use fastrand::Rng;
use kaon_testbed::{WAIT_LIMIT, wait_until};
use serde_json::Value;

use crate::soak_cluster::{IMAGE, Running, SoakCluster};

pub fn start_and_remove(soak_cluster: &SoakCluster, rng: &mut Rng) -> u64 {
    let check = if rng.bool() { "--health-http /passwd" } else { "--health-command true" };
    let flags =
        format!("--image {IMAGE} --mem 32MiB --ports 1 {check} --health-interval 500ms --json --shell");
    {
        let _master = soak_cluster.keep_master();
        let mut start = soak_cluster.kaon(&format!("service start web --instances 1 {flags} --"));
        Running::start(start.arg("exec httpd -f -p 127.0.0.1:$PORT0 -h /etc")).succeeds();
    }
    await_serving(soak_cluster, 1);
    let instances = rng.usize(2..5);
    soak_cluster.ask(&format!("service scale web {instances} --json"));
    await_serving(soak_cluster, instances);
    // A fault may halt this update. The old version must then serve.
    soak_cluster.ask("service restart web --json");
    await_serving(soak_cluster, instances);
    soak_cluster.ask("service remove web --json");
    instances as u64
}

fn await_serving(soak_cluster: &SoakCluster, instances: usize) {
    wait_until("every instance to serve", || {
        std::thread::sleep(Duration::from_millis(500));
        let status = soak_cluster.ask("service status web --json").remove(0);
        let members = status["members"].as_array().expect("it is a list").iter();
        let serving = members.filter(|member| member["state"] == "running" && serves(&member["ports"][0]));
        status["state"] != "updating" && serving.count() == instances
    });
}

fn serves(port: &Value) -> bool {
    let mut page = String::new();
    let fetched = TcpStream::connect(format!("127.0.0.1:{port}")).and_then(|mut stream| {
        stream.set_read_timeout(Some(WAIT_LIMIT))?;
        stream.write_all(b"GET /passwd HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page)
    });
    fetched.is_ok() && page.contains("nobody")
}
