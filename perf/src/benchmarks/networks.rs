//! Containers with a network of their own, and what their seccomp filter costs. Each cluster here is in a network namespace
//! that its benchmark has made.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kaon_client::services::{Service, Services};
use kaon_client::{Client, Network, PortMapping, Volume};
use kaon_stats::Samples;
use kaon_testbed::mesos::{Http, JSON, basic};
use kaon_testbed::{WAIT_LIMIT, wait_until};
use rustix::thread::UnshareFlags;
use serde_json::{Value, json};

use super::TRUE;
use super::containers::{IMAGE, MOST, REPEATS, Yard, crowded, one_container_with};
use super::latency::bare_spawns;
use crate::floor::Floor;
use crate::measure::{Subject, fastest, interleave, time};
use crate::report::{BenchmarkReport, Bound, Unit};
use crate::{Settings, crowd};

const HOST: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
const FIRST_PORT: u16 = 10_000;
const STREAM_MIB: usize = 1024;
const ROUND_TRIPS: usize = 2000;

/// A network namespace, which this thread enters.
struct Namespace(File);

impl Namespace {
    fn new() -> Result<Self> {
        #[allow(unsafe_code)]
        // SAFETY: the table of descriptors stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        sh("ip link set lo up")?;
        Ok(Self(File::open("/proc/thread-self/ns/net")?))
    }

    fn enter(&self) -> Result<()> {
        Ok(rustix::thread::move_into_link_name_space(self.0.as_fd(), None)?)
    }
}

fn sh(script: &str) -> Result<()> {
    ensure!(Command::new("sh").args(["-ec", script]).status()?.success(), "{script} failed");
    Ok(())
}

fn mapping(host_port: u16, container_port: u16) -> PortMapping {
    PortMapping {
        host_port: host_port.into(),
        container_port: container_port.into(),
        ..PortMapping::default()
    }
}

pub fn single(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        Namespace::new()?;
        let (yard, floor) = (Yard::new(&settings.kaon)?, Floor::new(TRUE)?);
        let bridged = |label, publish: Vec<PortMapping>| {
            let mut client = yard.cluster.client();
            Subject::timed(label, REPEATS, move || {
                one_container_with(&mut client, |job| {
                    (job.network, job.publish) = (Some(Network::Bridge), publish.clone())
                })
            })
        };
        let mut subjects = vec![
            bridged("kaon, bridged", Vec::new()),
            bridged("kaon, with a published port", vec![mapping(0, 22)]),
        ];
        subjects.extend(bare_spawns(&floor));
        let found =
            crowd::polled(yard.cluster.scraper("a"), |_| interleave(settings.rounds, subjects, report))?;
        for (label, samples) in &found[..2] {
            let ratio = samples.ratio_to(fastest(&found[2..]));
            report.ratio_target(&format!("{label} / the faster floor"), ratio, Bound::AtMost(4.0));
        }
        Ok(())
    })
}

pub fn seccomp(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        let yards = [Yard::new(&settings.kaon)?, Yard::with_flags(&settings.kaon, &[], &["--no-seccomp"])?];
        let source = tempfile::tempdir()?;
        let volume = Volume { source: source.path().into(), target: "/data".into(), read_only: true };
        for (labels, volumes) in [
            (["with the filter", "without it"], Vec::new()),
            (["never built ahead, with the filter", "never built ahead, without it"], vec![volume]),
        ] {
            let subject = |(label, yard): (&'static str, &Yard)| {
                let (mut client, volumes) = (yard.cluster.client(), &volumes);
                Subject::timed(label, REPEATS / 2, move || {
                    one_container_with(&mut client, |job| job.volumes = volumes.clone())
                })
            };
            let found = interleave(
                2 * settings.rounds,
                labels.into_iter().zip(&yards).map(subject).collect(),
                report,
            )?;
            report.ratio_target(
                &format!("{} / without", labels[0]),
                found[0].1.ratio_to(&found[1].1),
                Bound::AtMost(1.05),
            );
        }
        Ok(())
    })
}

/// A cluster, and a connection to its Marathon API.
struct Marathon {
    http: Http,
    authorization: String,
    _yard: Yard,
}

impl Marathon {
    fn new(settings: &Settings) -> Result<Self> {
        let yard = Yard::with_flags(&settings.kaon, &["--mesos", "127.0.0.1:0"], &[])?;
        let (http, authorization) =
            (Http::connect(&yard.cluster.mesos_address()), basic(&yard.cluster.load_access().token));
        Ok(Self { http, authorization, _yard: yard })
    }

    fn ask(&mut self, line: &str, body: &str) -> Result<Value> {
        let reply = self.http.ask(line, &[JSON, &self.authorization], body);
        ensure!(reply.status < 300, "{line}: {}", reply.body);
        Ok(serde_json::from_str(&reply.body)?)
    }

    /// Its containers greet whoever connects to their port 22.
    fn create_app(&mut self, id: &str, instances: usize, host_port: u16) -> Result<()> {
        let ports = json!([{"containerPort": 22, "hostPort": host_port}]);
        let app = json!({
            "id": id, "instances": instances, "cpus": 0.02, "mem": 128, "args": ["nc", "-ll", "-p", "22", "-e", "echo", "SSH"],
            "container": {"type": "DOCKER", "docker": {"image": IMAGE, "network": "BRIDGE", "portMappings": ports}},
        });
        self.ask("POST /v2/apps", &app.to_string()).map(drop)
    }

    /// The time from the request for one more app to its container's first answer.
    fn time_one_app(&mut self, number: u16) -> Result<u64> {
        time(|| {
            self.create_app(&format!("ssh-{number}"), 1, FIRST_PORT + number)?;
            let deadline = Instant::now() + WAIT_LIMIT;
            while !greets(FIRST_PORT + number) {
                ensure!(Instant::now() < deadline, "container {number} doesn't answer");
                std::thread::sleep(Duration::from_micros(200));
            }
            Ok(())
        })
    }

    /// The time from the request for one app of many instances until each has answered.
    fn time_all_at_once(&mut self) -> Result<u64> {
        time(|| {
            self.create_app("ssh", MOST, 0)?;
            let (mut answered, deadline) = (BTreeSet::new(), Instant::now() + WAIT_LIMIT);
            while answered.len() < MOST {
                ensure!(Instant::now() < deadline, "only {} containers answer", answered.len());
                std::thread::sleep(crowd::POLL_INTERVAL);
                let listed = self.ask("GET /v2/apps/ssh/tasks", "")?;
                let tasks = listed["tasks"].as_array().context("it lists tasks")?;
                for port in tasks.iter().filter_map(|task| task["ports"][0].as_u64()) {
                    if !answered.contains(&port) && greets(port as u16) {
                        answered.insert(port);
                    }
                }
            }
            Ok(())
        })
    }
}

fn greets(port: u16) -> bool {
    let mut greeting = [0; 3];
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).and_then(|mut it| it.read_exact(&mut greeting)).is_ok()
        && greeting == *b"SSH"
}

/// One start says little, so the 1,000th stands for the ten up to it.
pub fn density(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    crowded(report, |report| {
        let [mut first, mut last, mut all] = [(); 3].map(|()| Samples::default());
        for _ in 0..settings.rounds.min(5) {
            Namespace::new()?;
            let mut marathon = Marathon::new(settings)?;
            let times =
                (0..MOST as u16).map(|number| marathon.time_one_app(number)).collect::<Result<Vec<_>>>()?;
            first.add_round(times[..10].to_vec());
            last.add_round(times[MOST - 10..].to_vec());
            drop(marathon);
            all.add_round(vec![Marathon::new(settings)?.time_all_at_once()?]);
        }
        for (label, samples) in
            [("1st to 10th", &first), ("991st to 1,000th", &last), ("1,000 at once", &all)]
        {
            report.row(label, Unit::Nanoseconds, samples);
        }
        report.ratio_target("991st to 1,000th / the first ten", last.ratio_to(&first), Bound::AtMost(1.25));
        let slowest = all.percentile(100.0) as f64;
        report.target("all answer, in the slowest round", Unit::Nanoseconds, slowest, Bound::AtMost(10e9));
        Ok(())
    })
}

/// A host with two servers in containers, and another host at the other end of its link. A bridge turns on connection
/// tracking for its whole host, so each kind of network has hosts of its own.
struct ServerHost {
    host: Namespace,
    peer: Namespace,
    _yard: Yard,
}

impl ServerHost {
    const STREAM_PORT: u16 = FIRST_PORT;
    const ECHO_PORT: u16 = FIRST_PORT + 1;

    fn new(settings: &Settings, network: Network) -> Result<Self> {
        let (peer, host) = (Namespace::new()?, Namespace::new()?);
        let peer_path = format!("/proc/{}/fd/{}", std::process::id(), peer.0.as_raw_fd());
        sh(&format!(
            "ip link add eth0 type veth peer name eth0 netns {peer_path}; ip addr add {HOST}/24 dev eth0; ip link set eth0 up
             nsenter --net={peer_path} sh -ec 'ip addr add 10.77.0.2/24 dev eth0; ip link set eth0 up'"
        ))?;
        let yard = Yard::new(&settings.kaon)?;
        let stream = format!("dd if=/dev/zero bs=1M count={STREAM_MIB} status=none");
        for (port, program) in [(Self::STREAM_PORT, &*stream), (Self::ECHO_PORT, "dd bs=1 status=none")] {
            Self::serve(&mut yard.cluster.client(), network, port, program)?;
        }
        Ok(Self { host, peer, _yard: yard })
    }

    fn serve(client: &mut Client, network: Network, port: u16, program: &str) -> Result<()> {
        let mut service =
            Service::new(format!("port-{port}"), format!("nc -ll -p {port} -e {program}").split(' '));
        (service.image, service.network) = (Some(IMAGE.into()), Some(network));
        service.publish.extend((network == Network::Bridge).then(|| mapping(port, port)));
        Services::from(client.line()?).start(&service)?;
        wait_until("a server", || TcpStream::connect((Ipv4Addr::LOCALHOST, port)).is_ok());
        Ok(())
    }

    fn connect(&self, is_remote: bool, port: u16) -> Result<TcpStream> {
        let (namespace, address) =
            if is_remote { (&self.peer, HOST) } else { (&self.host, Ipv4Addr::LOCALHOST) };
        namespace.enter()?;
        Ok(TcpStream::connect((address, port))?)
    }

    fn time_stream(&self, is_remote: bool) -> Result<Vec<u64>> {
        let (mut stream, mut buffer) = (self.connect(is_remote, Self::STREAM_PORT)?, vec![0; 1 << 20]);
        Ok(vec![time(|| Ok((0..STREAM_MIB).try_for_each(|_| stream.read_exact(&mut buffer))?))?])
    }

    fn time_round_trips(&self, is_remote: bool) -> Result<Vec<u64>> {
        let mut stream = self.connect(is_remote, Self::ECHO_PORT)?;
        (0..ROUND_TRIPS)
            .map(|_| time(|| Ok(stream.write_all(b"?").and_then(|()| stream.read_exact(&mut [0]))?)))
            .collect()
    }
}

pub fn traffic(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    type Measure = fn(&ServerHost, bool) -> Result<Vec<u64>>;
    const KINDS: [([&str; 2], Measure, bool); 3] = [
        (
            ["1 GiB to another host, published", "1 GiB to another host, host's network"],
            ServerHost::time_stream,
            true,
        ),
        (
            ["1 GiB to 127.0.0.1, published", "1 GiB to 127.0.0.1, host's network"],
            ServerHost::time_stream,
            false,
        ),
        (["a round trip, published", "a round trip, host's network"], ServerHost::time_round_trips, true),
    ];
    crowded(report, |report| {
        let hosts = [ServerHost::new(settings, Network::Bridge)?, ServerHost::new(settings, Network::Host)?];
        for (labels, measure, is_remote) in KINDS {
            let subjects = labels
                .into_iter()
                .zip(&hosts)
                .map(|(label, host)| Subject::new(label, move || measure(host, is_remote)));
            let found = interleave(settings.rounds, subjects.collect(), report)?;
            let speed = found[1].1.ratio_to(&found[0].1);
            report.ratio_target(
                &format!("the speed of {} / the host's network", labels[0]),
                speed,
                Bound::AtLeast(0.8),
            );
        }
        Ok(())
    })
}
