//! Values, dependencies, actors and calls from calls, through the Rust library.

use std::fs;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::path::Path;
use std::process::Command;

use kaon_client::executor::{Executor, ExecutorError, ValuesAnswer};
use kaon_client::{CallError, CallOptions, Client, Job, Options, Pool, Submitter, Value, ValueBytes};
use kaon_schema::Preamble;
use kaon_testbed::{Cluster, WAIT_LIMIT, wait_until};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal};

use crate::cluster::hosts::Host;
use crate::harness::*;

/// Large enough to stay in a store.
pub const PIECE_BYTES: usize = 100_000;

/// Started by an agent, this is the executor of the other tests. A call is a verb, a space and a word.
#[test]
fn an_executor_of_values_needs_an_agent() {
    let mut executor = match Executor::connect() {
        Ok(executor) => executor,
        Err(error) => return assert!(matches!(error, ExecutorError::NoAgent), "{error}"),
    };
    let mut total = 0;
    while let Some(input) = executor.next_call().unwrap() {
        let (verb, word) = str::from_utf8(&input).unwrap().split_once(' ').unwrap();
        let arguments = executor.take_arguments();
        let number = word.parse::<u64>().unwrap_or_default();
        let sum = arguments.iter().map(number_in).fold(number, u64::wrapping_add);
        let values: Vec<Vec<u8>> = match verb {
            "sum" => (0..executor.returns()).map(|place| piece(sum.wrapping_add(place.into()))).collect(),
            "accumulate" => {
                total += sum;
                vec![total.to_le_bytes().into()]
            }
            "fibonacci" => vec![fibonacci(&executor.submitter().unwrap(), number).to_le_bytes().into()],
            "sh" => {
                assert!(Command::new("sh").args(["-c", word]).status().unwrap().success());
                vec![piece(sum)]
            }
            _ => std::process::exit(3),
        };
        let parts = Vec::from_iter(values.iter().map(|value| [&value[..]]));
        let values = Vec::from_iter(parts.iter().map(|parts| &parts[..]));
        executor.answer_values(ValuesAnswer { values: &values, ..ValuesAnswer::default() }).unwrap();
    }
}

fn fibonacci(pool: &Submitter, number: u64) -> u64 {
    if number < 2 {
        return number;
    }
    let halves = [1, 2].map(|less| pool.submit(format!("fibonacci {}", number - less), &[]).unwrap());
    halves.iter().map(read).sum()
}

fn piece(number: u64) -> Vec<u8> {
    number.to_le_bytes().repeat(PIECE_BYTES / 8)
}

/// It checks that the value is whole.
fn number_in(bytes: &ValueBytes) -> u64 {
    let (numbers, rest) = bytes.as_chunks();
    assert!(rest.is_empty() && numbers.iter().all(|it| *it == numbers[0]));
    u64::from_le_bytes(numbers[0])
}

pub fn read(value: &Value) -> u64 {
    assert!(value.wait_timeout(WAIT_LIMIT));
    number_in(&value.get().unwrap())
}

pub fn job() -> Job {
    let script = r#"exec "$0" --exact cluster::values::an_executor_of_values_needs_an_agent >/dev/null"#;
    Job::new(["sh".into(), "-c".into(), script.into(), std::env::current_exe().unwrap()])
}

fn pool(cluster: &Cluster) -> Pool {
    cluster.client().into_pool(&job()).unwrap()
}

fn descriptors(pid: u32) -> Vec<String> {
    let targets =
        fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|it| fs::read_link(it.path()));
    targets.flatten().map(|target| target.display().to_string()).collect()
}

/// The files of an agent's store, in memory and on disk.
pub fn stored_files(agent_pid: u32, scratch_dir: &Path) -> [usize; 2] {
    let in_memory =
        descriptors(agent_pid).iter().filter(|target| target.contains("memfd:kaon-value")).count();
    let on_disk = Command::new("find").arg(scratch_dir).args(["-path", "*/values/*"]).finish().stdout;
    [in_memory, on_disk.lines().count()]
}

/// Breaks every TCP connection that an agent has accepted, as a firewall's reset does.
pub fn break_connections(agent_pid: u32, master_port: u16) {
    let agent =
        rustix::process::pidfd_open(Pid::from_raw(agent_pid as i32).unwrap(), PidfdFlags::empty()).unwrap();
    for entry in fs::read_dir(format!("/proc/{agent_pid}/fd")).unwrap().flatten() {
        let number = entry.file_name().to_str().unwrap().parse().unwrap();
        let copy = rustix::process::pidfd_getfd(agent.as_fd(), number, PidfdGetfdFlags::empty());
        if let Ok(socket) = copy.map(TcpStream::from)
            && socket.peer_addr().is_ok_and(|peer| peer.port() != master_port)
        {
            _ = socket.shutdown(std::net::Shutdown::Both);
        }
    }
}

pub fn master_port(cluster: &Cluster) -> u16 {
    cluster.master.logged("listen").rsplit(':').next().unwrap().parse().unwrap()
}

#[test]
fn a_shuffle_over_three_hosts_is_right_though_an_agent_is_killed_and_leaves_nothing() {
    const WIDTH: u32 = 12;
    if lacks_root() {
        return;
    }
    let (scratch, [master, hosts @ ..]) = (Scratch::new(), Host::network::<4>());
    let state = scratch.file("master");
    let serving = master.command(&[KAON, "master", "--state-dir", &state]).start();
    serving.process.wait_for_log("master is serving");
    let mut agents = Vec::from_iter(hosts.iter().zip(["a", "b", "c"]).map(|(host, name)| {
        let dir = scratch.file(name);
        fs::create_dir(&dir).unwrap();
        let flags =
            format!("--access {state}/agent.toml --state-dir {dir} --scratch-dir {dir} --name {name}");
        let mut agent = host.command(&[KAON, "agent", "--cpus", "1", "--store-size", "2MiB"]);
        let agent = agent.args(flags.split(' ')).start();
        agent.process.wait_for_log("joined 10.77.0.1:7070");
        agent
    }));
    let sockets = |pid| descriptors(pid).iter().filter(|target| target.starts_with("socket:")).count();
    let sockets_before = Vec::from_iter(agents.iter().map(|agent| sockets(agent.process.pid())));
    let files_of = |agent: &Started, name| stored_files(agent.process.pid(), scratch.file(name).as_ref());
    let mut options = Options::default();
    options.access = Some(format!("{state}/access.toml").into());
    master.within(|| {
        let pool = Client::connect(&options).unwrap().into_pool(&job()).unwrap();
        // Each agent makes a third of the rows, and is the only one that has them.
        let barrier =
            format!("sh echo >>{0}; until [ $(wc -l <{0}) -ge 3 ]; do sleep 0.01; done", scratch.file("in"));
        let seeds = [(); 3].map(|()| pool.submit(&*barrier, &[]).unwrap());
        let splitter = pool.options(CallOptions::default().returns(WIDTH).unwrap());
        let rows = Vec::from_iter(
            (0..WIDTH as usize)
                .map(|row| splitter.submit_many(format!("sum {}", row * 1000), &[&seeds[row % 3]]).unwrap()),
        );
        assert!(rows.iter().all(|row| row[0].wait_timeout(WAIT_LIMIT)));
        let files =
            Vec::from_iter(agents.iter().zip(["a", "b", "c"]).map(|(agent, name)| files_of(agent, name)));
        assert!(
            files.iter().all(|[in_memory, _]| *in_memory > 0)
                && files.iter().any(|[_, on_disk]| *on_disk > 0)
        );
        let columns = Vec::from_iter((0..WIDTH as usize).map(|column| {
            pool.submit("sum 0", &Vec::from_iter(rows.iter().map(|row| &row[column]))).unwrap()
        }));
        agents.pop().unwrap().process.signal(Signal::KILL);
        drop((seeds, rows));
        for (column, value) in (0..).zip(&columns) {
            assert_eq!(read(value), (0..u64::from(WIDTH)).map(|row| row * 1000 + column).sum::<u64>());
        }
    });
    for ((agent, before), name) in agents.iter().zip(sockets_before).zip(["a", "b"]) {
        let pid = agent.process.pid();
        wait_until("the agent to hold nothing", || files_of(agent, name) == [0, 0] && sockets(pid) <= before);
    }
}

#[test]
fn a_broken_connection_costs_no_call_no_value_and_no_actor() {
    let (cluster, scratch) = (cluster(&[2]), Scratch::new());
    let pool = pool(&cluster);
    let only_copy = pool.options(CallOptions::default().recompute(false)).submit("sum 7", &[]).unwrap();
    let actor = pool.actor("accumulate 0", &[]).unwrap();
    let script = format!("sh echo >>{}; {}", scratch.file("runs"), scratch.gate("go"));
    let running = pool.submit(script, &[&only_copy]).unwrap();
    scratch.wait_for("runs");
    for round in 0..5 {
        let totals = Vec::from_iter((0..500).map(|_| actor.call("accumulate 1", &[]).unwrap()));
        assert_eq!(read(&totals[0]), round * 500 + 1);
        break_connections(cluster.agents["a"].pid(), master_port(&cluster));
        assert!(totals.iter().map(read).eq(round * 500 + 1..=round * 500 + 500));
    }
    scratch.create("go");
    assert_eq!((read(&running), read(&only_copy), scratch.lines("runs").len()), (7, 7, 1));
}

#[test]
fn restarts_of_the_master_cost_no_actor_and_its_slot_still_comes_back() {
    let mut cluster = cluster(&[3]);
    let pool = pool(&cluster);
    let [ended, drained] = [(); 2].map(|()| pool.actor("accumulate 0", &[]).unwrap());
    let value = pool.put(piece(10)).unwrap();
    for round in 1..=3 {
        for actor in [&ended, &drained] {
            assert_eq!(read(&actor.call("accumulate 0", &[&value]).unwrap()), 10 * round);
        }
        cluster.master.signal(rustix::process::Signal::KILL);
        cluster.restart_master();
        on(&cluster, "", &["true"]).finish().exits(0);
    }
    drop(ended);
    on(&cluster, "--cpus 2", &["true"]).finish().exits(0);
    assert_eq!(read(&drained.call("accumulate 0", &[]).unwrap()), 30);
    about(&cluster, "drain a --wait").exits(0);
    assert!(matches!(drained.call("accumulate 0", &[]).unwrap().get(), Err(CallError::ActorLost(..))));
}

#[test]
fn an_actor_that_is_lost_says_so_and_what_depends_on_it_fails() {
    let cluster = cluster(&[2]);
    let pool = pool(&cluster);
    let actor = pool.actor("accumulate 5", &[]).unwrap();
    assert_eq!(read(&actor.call("accumulate 1", &[&pool.put(piece(10)).unwrap()]).unwrap()), 16);
    let [_, later] = ["exit 0", "accumulate 1"].map(|input| actor.call(input, &[]).unwrap());
    for value in [pool.submit("sum 0", &[&later]).unwrap(), later] {
        assert!(matches!(value.get(), Err(CallError::ActorLost(..))));
    }
}

#[test]
fn calls_make_calls_on_a_cluster_of_one_cpu() {
    let cluster = cluster(&[1]);
    assert_eq!(read(&pool(&cluster).submit("fibonacci 5", &[]).unwrap()), 5);
}

#[test]
fn no_token_of_a_user_or_an_admin_opens_a_store() {
    let cluster = cluster(&[1]);
    let pool = pool(&cluster);
    let value = pool.submit("sum 1", &[]).unwrap();
    assert!(value.wait_timeout(WAIT_LIMIT));
    let mut master = cluster.load_access().dial(0).unwrap();
    master.send(kaon_schema::message::OpenClaim {
        slot: kaon_schema::Resources::new(kaon_schema::MilliCpus(1000), 0),
        ..Default::default()
    });
    let endpoint = loop {
        match master.receive(None).unwrap() {
            kaon_schema::Message::ClaimOpened(opened) => {
                master.send(kaon_schema::message::Demand { claim: opened.claim, slots: 1, avoid: Vec::new() })
            }
            kaon_schema::Message::Granted(granted) => break granted.endpoint,
            _ => {}
        }
    };
    let other = cluster.add_user("other", &["--role", "user"]).load_access().token;
    for token in [other, cluster.load_access().token] {
        let refusal = kaon_runtime::dial(&endpoint, Preamble::VALUE_STORE, &token).err().unwrap();
        assert!(refusal.to_string().contains("not that of a session"), "{refusal}");
    }
    assert_eq!(read(&value), 1);
}
