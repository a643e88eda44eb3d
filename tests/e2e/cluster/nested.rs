//! Work that tasks and calls start: the token of a lease, and the lending of a waiting task's cpus.

use std::time::Instant;

use kaon_client::executor::{Executor, ExecutorError};
use kaon_client::{Client, Job, Options};
use kaon_runtime::{Access, LinkError};
use kaon_schema::message::{OpenClaim, Submit};
use kaon_schema::{MilliCpus, Policy, Range, Resources, Template, Word};
use kaon_testbed::{Cluster, WAIT_LIMIT, wait_until};

use super::calls::text;
use crate::harness::*;

/// A task that runs until it is dropped, and an access file's content with its token.
pub fn task_with_access(cluster: &Cluster, flags: &str) -> (impl Sized + use<>, Access) {
    let (task, mut stdout) = on(cluster, flags, &["sh", "-c", "echo $KAON_LEASE; sleep 600"]).start_piped();
    let access = Access { token: read_line(&mut stdout), ..cluster.load_access() };
    ((task, stdout), access)
}

fn recursion() -> Job {
    let script = r#"exec "$0" --exact cluster::nested::outside_a_task_there_is_no_lease >/dev/null"#;
    Job::new(["sh".into(), "-c".into(), script.into(), std::env::current_exe().unwrap()])
}

/// Started by an agent, this is an executor. It answers a number with the same, by a call for the number below it.
#[test]
fn outside_a_task_there_is_no_lease() {
    let mut executor = match Executor::connect() {
        Ok(executor) => executor,
        Err(error) => {
            assert!(matches!(error, ExecutorError::NoAgent), "{error}");
            return assert!(matches!(Client::connect_nested(), Err(kaon_client::Error::NoLease)));
        }
    };
    while let Some(input) = executor.next_call().unwrap() {
        let mut depth: u32 = str::from_utf8(&input).unwrap().parse().unwrap();
        if depth > 0 {
            let mut lender = Client::connect(&Options::default()).unwrap();
            lender.lend(1);
            let pool = lender.another().unwrap().into_pool(&recursion()).unwrap();
            depth = 1 + text(pool.call((depth - 1).to_string())).parse::<u32>().unwrap();
            lender.lend(0);
        }
        executor.answer(Ok(depth.to_string().as_bytes())).unwrap();
    }
}

#[test]
fn calls_that_wait_for_calls_need_only_one_cpu_and_count_once() {
    let mut cluster = Cluster::start(KAON, &["--shards", "2"]);
    cluster.add_agent("a", &["--cpus", "2"]);
    about(&cluster, "token update admin --quota cpus=1").exits(0);
    let mut options = Options::default();
    options.local = true;
    options.local_cpus = Some(1);
    options.program = Some(KAON.into());
    for client in [cluster.client(), Client::connect(&options).unwrap()] {
        assert_eq!(text(client.into_pool(&recursion()).unwrap().call("3")), "3");
    }
    wait_until("every lease to end", || !cluster.client().agents().unwrap()[0].is_busy());
}

#[test]
fn a_run_in_a_task_uses_the_same_cluster_and_says_when_it_waits_for_its_ancestor() {
    let cluster = cluster(&[2]);
    let inner = |flags| [KAON, "run", flags, "--", "sh", "-c", "echo $KAON_AGENT $KAON_JOB"];
    let beside = on(&cluster, "", &inner("--no-stdin")).finish().exits(0);
    assert_eq!((&*beside.stdout, &*beside.stderr), ("a 2\n", ""));
    let runs = [on(&cluster, "--cpus 2", &inner("--direct")), local("-j 1", &inner("--no-stdin"))];
    for run in runs.map(|mut run| run.start()) {
        assert!(!run.finish().exits(0).says("its own ancestor").says("lends its cpus").stdout.is_empty());
    }
    on(&cluster, "", &[KAON, "submit", "--", "true"])
        .env("XDG_STATE_HOME", "/nonexistent")
        .finish()
        .exits(125)
        .says("only runs attached jobs");
    assert_eq!(
        on(&cluster, "--env KAON_LEASE= --shell", &["echo $KAON_LEASE$KAON_LEASE_MASTER"]).finish().stdout,
        "\n"
    );
}

#[test]
fn a_run_that_cannot_fit_beside_its_ancestor_fails() {
    let mut cluster = cluster(&[]);
    cluster.add_agent("a", &["--cpus", "4", "--resource", "gpu=0"]);
    for flag in ["--no-stdin", "--direct"] {
        let inner = [KAON, "run", flag, "--resource", "gpu=1", "--", "true"];
        on(&cluster, "--resource gpu=1", &inner).finish().exits(2).says("not their memory or devices");
    }
}

#[test]
fn a_token_ends_with_its_lease_and_not_with_the_master() {
    let (mut cluster, scratch) = (cluster(&[2]), Scratch::new());
    let script = format!("echo $KAON_LEASE > {}; {}", scratch.file("token"), scratch.gate("end"));
    submitted(&cluster, "--shell", &[&script]);
    wait_until("the task's token", || !scratch.lines("token").is_empty());
    let access = Access { token: scratch.lines("token").remove(0), ..cluster.load_access() };
    access.dial(0).unwrap();
    cluster.restart_master();
    wait_until("the agent to report the lease", || match access.dial(0) {
        Ok(_) => true,
        Err(error) if error.is_delay() => false,
        Err(error) => panic!("{error}"),
    });
    let mut link = access.dial(0).unwrap();
    scratch.create("end");
    let end = link.receive(Some(Instant::now() + WAIT_LIMIT));
    assert!(matches!(&end, Err(LinkError::Refused(why)) if why.message.contains("has ended")), "{end:?}");
    assert!(access.dial(0).is_err_and(|error| error.is_refusal()));
}

#[test]
fn the_master_refuses_work_that_is_less_confined_than_its_task() {
    let cluster = cluster(&[2]);
    let (_task, access) = task_with_access(&cluster, "--mem 64MiB --pids 50");
    let needs = |mem_bytes| Resources::new(MilliCpus(1000), mem_bytes);
    let template = Template { argv: vec![Word::literal("true")], ..Template::default() };
    let policy = Policy { needs: needs(1 << 20), ..Policy::default() };
    let submit =
        Submit { template: template.into(), policy, ranges: vec![Range::upto(1)], ..Submit::default() };
    let claim = OpenClaim { slot: needs(0), ..OpenClaim::default() };
    for (request, refusal) in
        [(kaon_schema::Message::from(submit), "more processes"), (claim.into(), "more memory")]
    {
        let mut link = access.dial(0).unwrap();
        link.send(request);
        let answer = link.receive(Some(Instant::now() + WAIT_LIMIT));
        assert!(
            matches!(&answer, Err(LinkError::Refused(why)) if why.message.contains(refusal)),
            "{answer:?}"
        );
    }
}

#[test]
fn the_work_of_a_task_in_a_container_runs_in_the_same_image() {
    let Some(cluster) = with_busybox("--cpus 2", |image| image) else { return };
    let script = "echo $KAON_LEASE; echo $KAON_LEASE_MASTER; sleep 600";
    let (_task, mut stdout) = on(&cluster, &format!("--image {APP} --shell"), &[script]).start_piped();
    let variables = ["KAON_LEASE", "KAON_LEASE_MASTER"].map(|name| (name, read_line(&mut stdout)));
    let inner = |flags: &str| {
        let mut run = kaon(&["run", "--shell", "--no-stdin"]);
        run.args(flags.split_whitespace())
            .args(["--", "test ! -e /etc/debian_version && test -e /bin/busybox && echo $OWN"]);
        run.env_clear().envs(variables.clone()).env("OWN", "kept").finish()
    };
    for flags in ["", "--direct"] {
        assert_eq!(inner(flags).exits(0).stdout, "kept\n");
        inner(&format!("{flags} --image {APP} --volume /:/host")).exits(125).says("only volumes that it has");
    }
}
