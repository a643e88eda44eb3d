//! What `--cores` gains: a shard that polls, beside servers that do nothing else.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;

use anyhow::{Result, bail, ensure};
use io_uring::squeue::Flags;
use io_uring::types::Fd;
use io_uring::{IoUring, opcode};
use kaon_runtime::Link;
use kaon_runtime::cores::CpuList;
use kaon_schema::message::{Heartbeat, Join, StreamCredit};
use kaon_schema::{Message, MilliCpus, Resources};
use kaon_testbed::Cluster;

use super::latency::{REPEATS, bare_spawns, one_task};
use super::scale::on_cpu;
use crate::Settings;
use crate::floor::Floor;
use crate::measure::{Subject, fastest, interleave, time};
use crate::report::{BenchmarkReport, Bound};

const ROUND_TRIPS: usize = 2000;
const MESSAGE_BYTES: usize = 64;

pub fn all(settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let [first, second, ..] = CpuList::allowed()?.0[..] else {
        report.notes.push("skipped: it needs two cpus".into());
        return Ok(());
    };
    round_trips([first, second], settings, report)?;
    one_command(first, settings, report)
}

/// Every server is on the first cpu, and every client polls on the second.
fn round_trips(cpus: [usize; 2], settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let owning = Cluster::start(&settings.kaon, &["--cores", &CpuList(cpus.into()).to_string()]);
    let sharing = Cluster::start(&settings.kaon, &["--shards", "1"]);
    let shard = |label, cluster: &Cluster| -> Result<_> {
        let mut link = join(cluster)?;
        let mut round = move || (0..ROUND_TRIPS).map(|_| time(|| ask(&mut link))).collect();
        Ok(Subject::new(label, move || on_cpu(cpus[1], &mut round)))
    };
    let subjects = vec![
        shard("a shard that owns its core, over TLS", &owning)?,
        shard("a shard that shares its core, over TLS", &sharing)?,
        Subject::new("floor, polling a ring", || floor(cpus, echo_on_ring)),
        Subject::new("floor, polling a socket", || floor(cpus, echo_on_socket)),
    ];
    let has_uring = kaon_runtime::probe_uring().is_ok();
    let subjects = (0..).zip(subjects).filter(|(at, _)| has_uring || *at != 2).map(|it| it.1).collect();
    let found = interleave(settings.rounds, subjects, report)?;
    let ratio = found[0].1.ratio_to(fastest(&found[2..]));
    report.ratio_target("a message and its answer / the faster floor", ratio, Bound::AtMost(2.0));
    Ok(())
}

fn one_command(cpu: usize, settings: &Settings, report: &mut BenchmarkReport) -> Result<()> {
    let mut cluster = Cluster::start(&settings.kaon, &[]);
    cluster.stay_local();
    cluster.add_agent("a", &["--cores", &cpu.to_string()]);
    let (floor, mut client) = (Floor::new(super::TRUE)?, cluster.client());
    let kaon = Subject::timed("one command, on an agent that owns a core", REPEATS, || one_task(&mut client));
    let found = interleave(settings.rounds, [kaon].into_iter().chain(bare_spawns(&floor)).collect(), report)?;
    let ratio = found[0].1.ratio_to(fastest(&found[1..]));
    report.notes.push(format!("one command / the faster floor: {:.3}×", ratio.value));
    Ok(())
}

/// As an agent that is too small for any task.
fn join(cluster: &Cluster) -> Result<Link> {
    let mut link = cluster.load_access().dial(0)?;
    link.send(Join { name: "probe".into(), resources: Resources::new(MilliCpus(1), 0), ..Join::default() });
    link.receive(None)?;
    Ok(link)
}

/// A heartbeat alone keeps no shard awake, so credit for a job that doesn't exist goes with it.
fn ask(link: &mut Link) -> Result<()> {
    link.send(StreamCredit::default());
    link.send(Heartbeat::default());
    ensure!(!link.flush(), "the master has stopped reading");
    loop {
        link.fill()?;
        if let Some(Message::Heartbeat(_)) = link.pop()? {
            return Ok(());
        }
    }
}

fn floor(cpus: [usize; 2], echo: fn(&TcpStream) -> Result<()>) -> Result<Vec<u64>> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let (client, (server, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
    for socket in [&client, &server] {
        socket.set_nodelay(true).and(socket.set_nonblocking(true))?;
    }
    std::thread::scope(|scope| {
        scope.spawn(move || on_cpu(cpus[0], || echo(&server)));
        let round_trip = move || {
            (&client).write_all(&[0; MESSAGE_BYTES])?;
            poll_for_message(&client).map(drop)
        };
        on_cpu(cpus[1], move || (0..ROUND_TRIPS).map(|_| time(&round_trip)).collect())
    })
}

fn poll_for_message(mut socket: &TcpStream) -> Result<[u8; MESSAGE_BYTES]> {
    let mut message = [0; MESSAGE_BYTES];
    loop {
        match socket.read(&mut message) {
            Ok(MESSAGE_BYTES) => return Ok(message),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            other => bail!("the peer has gone: {other:?}"),
        }
    }
}

fn echo_on_socket(mut socket: &TcpStream) -> Result<()> {
    (0..ROUND_TRIPS).try_for_each(|_| Ok(socket.write_all(&poll_for_message(socket)?)?))
}

/// It watches its ring's flags, and makes no system call until a message has come.
#[allow(unsafe_code)]
fn echo_on_ring(socket: &TcpStream) -> Result<()> {
    static ANSWER: [u8; MESSAGE_BYTES] = [0; MESSAGE_BYTES];
    let (fd, mut message) = (Fd(socket.as_raw_fd()), [0; MESSAGE_BYTES]);
    let mut ring: IoUring =
        IoUring::builder().setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag().build(4)?;
    let receive = opcode::Recv::new(fd, message.as_mut_ptr(), MESSAGE_BYTES as u32).build();
    let send =
        opcode::Send::new(fd, ANSWER.as_ptr(), MESSAGE_BYTES as u32).build().flags(Flags::SKIP_SUCCESS);
    for _ in 0..ROUND_TRIPS {
        // SAFETY: the ring works only while it is entered, and the buffer outlives it.
        unsafe { ring.submission().push(&receive) }?;
        ring.submit()?;
        while ring.completion().next().is_none() {
            if ring.submission().taskrun() {
                ring.submit()?;
            }
        }
        // SAFETY: the bytes are static.
        unsafe { ring.submission().push(&send) }?;
    }
    ring.submit()?;
    Ok(())
}
