//! Names, IPv6, several interfaces and ports in use.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use kaon_runtime::Access;

use crate::cluster::hosts::Host;
use crate::harness::*;

/// A master's host, an agent's and a client's: 10.77.0.1 to 3, and fd77::1 to 3.
struct ThreeHosts {
    hosts: [Host; 3],
    scratch: Scratch,
}

const MASTER: usize = 0;
const AGENT: usize = 1;
const CLIENT: usize = 2;

impl ThreeHosts {
    fn new() -> Option<Self> {
        let hosts = (!lacks_root()).then(Host::network::<3>)?;
        for (number, (host, link)) in (1..).zip(hosts.iter().zip(["hub", "eth0", "eth0"])) {
            host.sh(&format!("ip addr add fd77::{number}/64 dev {link} nodad"));
        }
        let hosts = Self { hosts, scratch: Scratch::new() };
        hosts.name("127.0.0.1 localhost");
        fs::write(hosts.scratch.path("nsswitch.conf"), "hosts: files\n").unwrap();
        Some(hosts)
    }

    /// Sets every host's `/etc/hosts`.
    fn name(&self, lines: &str) {
        fs::write(self.scratch.path("hosts"), format!("{lines}\n")).unwrap();
    }

    /// `kaon` on a host, in the scratch directory, with words that are split at spaces.
    fn kaon(&self, host: usize, words: &str) -> Command {
        let script = r#"for it in hosts nsswitch.conf; do mount --bind $it /etc/$it; done; exec "$@""#;
        let mut command = self.hosts[host].command(&["unshare", "--mount", "sh", "-ec", script, "-", KAON]);
        command.args(words.split_whitespace()).current_dir(self.scratch.path(""));
        command.env("XDG_STATE_HOME", self.scratch.path(&host.to_string())).env("RESOLV_MULTI", "on");
        command
    }

    fn master(&self, flags: &str) -> Started {
        let master = self.kaon(MASTER, &format!("master {flags}")).start();
        master.process.wait_for_log("reach it");
        master
    }

    fn agent(&self, flags: &str) -> Started {
        let agent = self.kaon(AGENT, &format!("agent --access 0/kaon/agent.toml {flags}")).start();
        agent.process.wait_for_log(" joined ");
        agent
    }

    fn masters(&self) -> Vec<String> {
        Access::load(&self.scratch.path("0/kaon/access.toml")).unwrap().masters
    }

    /// Runs tasks both through the master and directly.
    #[track_caller]
    fn runs_tasks(&self) {
        for route in ["", "--direct"] {
            let words = format!("run --access 0/kaon/access.toml {route} --count 3 -- echo {{index}}");
            assert_eq!(self.kaon(CLIENT, &words).finish().exits(0).numbers(), [0, 1, 2]);
        }
    }

    fn health(&self, address: &str) -> String {
        let mut socket = self.hosts[CLIENT].within(|| TcpStream::connect(address)).unwrap();
        socket.write_all(b"GET /health HTTP/1.1\r\nHost: kaon\r\n\r\n").unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        answer
    }
}

#[test]
fn the_two_commands_in_the_masters_log_add_a_host() {
    let Some(hosts) = ThreeHosts::new() else { return };
    let master = hosts.master("");
    master.process.wait_for_log("to add a host");
    let log = master.process.log();
    let [_, copy, _, join, _] = Vec::from_iter(log.split('`'))[..] else { panic!("{log}") };
    sh(&copy.replace("scp", "cp").replace("HOST:", &hosts.scratch.file("")));
    let agent = hosts.kaon(AGENT, join.strip_prefix("kaon ").unwrap()).start();
    agent.process.wait_for_log("joined 10.77.0.1:7070");
    hosts.runs_tasks();
}

#[test]
fn a_cluster_works_with_ipv6_alone() {
    let Some(hosts) = ThreeHosts::new() else { return };
    hosts.hosts.iter().for_each(|host| host.sh("ip -4 addr flush scope global"));
    hosts
        .master("--state-dir other --listen 0.0.0.0:0 --http [::1]:0")
        .process
        .wait_for_log("only this host");
    let _master = hosts.master("--listen [::]:7070 --http [fd77::1]:7071 --http-insecure");
    assert_eq!(hosts.masters(), ["[fd77::1]:7070", "[::1]:7070"]);
    let _agent = hosts.agent("--listen [::]:0 --advertise fd77::2 --http [::]:7072 --http-insecure");
    hosts.runs_tasks();
    for address in ["[fd77::1]:7071", "[fd77::2]:7072"] {
        assert!(hosts.health(address).ends_with("ok\n"));
    }
}

#[test]
fn the_ipv6_wildcard_serves_peers_that_have_only_ipv4() {
    let Some(hosts) = ThreeHosts::new() else { return };
    hosts.hosts[1..].iter().for_each(|host| host.sh("ip -6 addr flush scope global"));
    let master = hosts.master("--listen [::]:7070 --http [::]:7071 --http-insecure");
    let _agent = hosts.agent("--listen [::]:0");
    hosts.runs_tasks();
    assert!(hosts.health("10.77.0.1:7071").ends_with("ok\n"));
    hosts.hosts[CLIENT].within(|| TcpStream::connect("10.77.0.1:7070")).unwrap().write_all(&[7; 64]).unwrap();
    master.process.wait_for_log("\"10.77.0.3:");
}

#[test]
fn names_are_listened_on_and_advertised_and_resolved_anew_when_a_master_moves() {
    let Some(hosts) = ThreeHosts::new() else { return };
    hosts.name("10.77.0.1 head\nfd77::2 node");
    let master = hosts.master("--listen head:7070 --advertise head --http head:0");
    assert_eq!(hosts.masters(), ["head:7070"]);
    let agent = hosts.agent("--listen node:7072 --advertise node:7072");
    hosts.runs_tasks();

    drop(master);
    hosts.name("fd77::1 head\nfd77::2 node");
    let _master = hosts.master("--listen head:7070 --advertise head");
    kaon_testbed::wait_until("a second join", || {
        agent.process.log().matches("joined head:7070").count() == 2
    });
    hosts.runs_tasks();

    hosts.name("");
    hosts
        .kaon(CLIENT, "agents --access 0/kaon/access.toml")
        .finish()
        .exits(125)
        .says("head:7070: failed to lookup");
}

#[test]
fn addresses_that_stay_silent_cost_little() {
    let Some(hosts) = ThreeHosts::new() else { return };
    for (number, host) in (1..).zip(&hosts.hosts) {
        // Each host gets four more addresses. Packets to another host's are dropped without an answer.
        host.sh(&format!(
            "for last in 1 2 3 4; do ip addr add 10.88.{number}.$last/32 dev lo; done
             ip link add void type veth peer name sink; ip link set void arp off up; ip link set sink up
             ip route add 10.88.0.0/16 dev void"
        ));
    }
    let _master = hosts.master("");
    let masters = hosts.masters();
    assert!(masters[..4].iter().all(|address| address.starts_with("10.88.1.")), "{masters:?}");
    let began = Instant::now();
    let _agent = hosts.agent("");
    hosts.runs_tasks();
    // Trying the addresses one after another would take 12 s for each of these four connections.
    assert!(began.elapsed() < Duration::from_secs(12), "{:?}", began.elapsed());

    hosts.hosts[MASTER].sh("ip link set v2 down");
    hosts
        .kaon(CLIENT, "agents --access 0/kaon/access.toml")
        .finish()
        .exits(125)
        .says("10.88.1.1:7070: Connection timed out");
}

#[test]
fn a_port_in_use_is_refused_with_its_flag_and_the_hint() {
    let (cluster, scratch) = (cluster(&[]), Scratch::new());
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    for taken in [holder.local_addr().unwrap().to_string(), cluster.load_access().masters.remove(0)] {
        for daemon in ["master", "agent"] {
            for (flag, other) in [("--listen", "--http"), ("--http", "--listen")] {
                let words = [daemon, "--state-dir", &scratch.file(""), flag, &taken, other, "127.0.0.1:0"];
                let ran =
                    cluster.kaon(&words).finish().exits(2).says(&format!("{taken}: Address already in use"));
                ran.says(&format!("give {flag} another port"));
            }
        }
    }
}

#[test]
fn a_malformed_address_is_refused_with_the_right_form() {
    for (words, hint) in [
        ("master --listen 7070", "HOST:PORT"),
        ("master --listen ::1", "[::]:7070"),
        ("agent --http :80", "HOST:PORT"),
        ("master --advertise 0.0.0.0", "that other hosts dial"),
        ("master --advertise https://head", "that other hosts dial"),
        ("agent --advertise node:0", "that other hosts dial"),
    ] {
        kaon(&Vec::from_iter(words.split(' '))).finish().exits(2).says(hint);
    }
    let (cluster, scratch) = (cluster(&[]), Scratch::new());
    Access { masters: vec!["::1".into()], ..cluster.load_access() }
        .save(&scratch.path("access"), "")
        .unwrap();
    kaon(&["agents", "--access", &scratch.file("access")]).finish().exits(2).says("[IPV6]:PORT");
}
