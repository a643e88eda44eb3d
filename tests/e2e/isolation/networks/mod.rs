//! Tasks with a network of their own. Every agent here runs in a network namespace that its test has made.

mod host;
mod tasks;

use std::io::Read;
use std::net::{SocketAddr, TcpStream};

use kaon_testbed::images::{Image, Layer};
use kaon_testbed::{Cluster, WAIT_LIMIT, wait_for, wait_until};
use serde_json::Value;

use crate::cluster::hosts::Host;
use crate::harness::*;

const OUTSIDE: &str = "10.77.0.1";
const HOST: &str = "10.77.0.2";

/// A cluster on a host that is no router, whose resolver is on loopback. The test runs on that host.
struct Site<'a> {
    cluster: Cluster,
    /// The host's default route leads to the first of two others, which have no route to its tasks.
    outside: [&'a Host; 2],
    scratch: Scratch,
    /// What the host's network looked like before it had an agent.
    untouched: String,
}

fn on_site(test: impl FnOnce(&mut Site<'_>) + Send) {
    let Some(busybox) = Layer::busybox().filter(|_| !lacks_root() && !lacks_program("nft")) else { return };
    let [first, host, second] = Host::network::<3>();
    host.within(|| {
        sh(&format!("echo 0 >/proc/sys/net/ipv4/ip_forward; ip route add default via {OUTSIDE}"));
        sh("nft 'add table ip own; add chain ip own input { type filter hook input priority 0; }; add rule ip own input tcp dport 9 drop'");
        let mut site = Site { cluster: cluster(&[]), outside: [&first, &second], scratch: Scratch::shared(), untouched: host_state() };
        site.scratch.write("resolv.conf", "nameserver 127.0.0.53\n");
        site.add_agent("a", "");
        import(&site.cluster, &Image::new().layer(busybox), APP);
        test(&mut site);
    });
}

/// All that a bridge might change. Reading it fails if a link goes meanwhile.
fn host_state() -> String {
    let script =
        "nft list ruleset; ip -4 route list table all | sed 's/ linkdown//'; ip neigh show nud permanent
                  cd /proc/sys/net/ipv4/conf; grep . */forwarding */route_localnet";
    let read = || std::process::Command::new("sh").args(["-ec", script]).finish();
    wait_for("the host's state", || Some(read()).filter(|ran| ran.code == Some(0))).stdout
}

impl Site<'_> {
    fn add_agent(&mut self, name: &str, flags: &str) {
        let script =
            format!(r#"mount --bind {} /etc/resolv.conf; exec "$@""#, self.scratch.file("resolv.conf"));
        let flags =
            Vec::from_iter(["--cpus", "4", "--shards", "1"].into_iter().chain(flags.split_whitespace()));
        self.cluster.add_wrapped_agent(&["unshare", "--mount", "sh", "-ec", &script, "-"], name, &flags);
    }

    /// Starts containers that answer each connection to port 22 with their host name.
    fn serve(&self, name: &str, flags: &str) -> Vec<Value> {
        let words =
            format!("service start {name} --wait --image {APP} --health-tcp --health-timeout 1m {flags} --");
        about(&self.cluster, &format!("{words} nc -ll -p 22 -e hostname")).exits(0);
        self.members(name)
    }

    fn members(&self, name: &str) -> Vec<Value> {
        let status = about(&self.cluster, &format!("service status {name} --json")).exits(0).json().remove(0);
        status["members"].as_array().unwrap().clone()
    }

    #[track_caller]
    fn wait_until_untouched(&self) {
        wait_until("the host to be as it was", || host_state() == self.untouched);
    }
}

/// What a server says before it closes.
fn greeting(host: &str, port: impl ToString) -> std::io::Result<String> {
    let address: SocketAddr = format!("{host}:{}", port.to_string()).parse().unwrap();
    let (mut stream, mut text) = (TcpStream::connect_timeout(&address, WAIT_LIMIT)?, String::new());
    stream.set_read_timeout(Some(WAIT_LIMIT))?;
    stream.read_to_string(&mut text).map(|_| text)
}

fn address(member: &Value) -> &str {
    member["address"].as_str().unwrap()
}

fn host_name(member: &Value) -> String {
    format!("kaon-{}\n", address(member).replace('.', "-"))
}
