//! Java frameworks, through the jar of `kaon java-driver`, and Spark.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};

use kaon_testbed::wait_until;
use rustix::process::Signal;

use super::clients::installed;
use super::*;
use crate::cluster::hosts::Host;

/// For the driver and the tasks alike, since PySpark needs one Python on both.
const PATH: &str = "/usr/bin:/bin";
/// These JVMs do too little to gain from a second compiler.
const QUICK_JVM: &str = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC";
/// Spark's processes find each other by their agents' names.
const AGENTS: [&str; 3] = ["127.0.0.2", "127.0.0.3", "127.0.0.4"];
const SUMS: &str = "('0', 2248500), ('1', 2250000)";

fn write_driver(scratch: &Scratch) -> String {
    kaon(&["java-driver", &scratch.file("driver.jar")]).finish().exits(0);
    scratch.file("driver.jar")
}

/// A standby master, as a scheduler sees it: it first knows of no leader, and then redirects.
fn standby_of(leader: String) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    let redirect = format!("307 Temporary Redirect\r\nLocation: //{leader}/api/v1/scheduler");
    std::thread::spawn(move || {
        for (head, mut peer) in
            ["503 Service Unavailable", &redirect].into_iter().zip(listener.incoming().flatten())
        {
            write!(peer, "HTTP/1.1 {head}\r\nContent-Length: 0\r\n\r\n").unwrap();
            peer.read_to_end(&mut Vec::new()).unwrap();
        }
    });
    address
}

#[test]
fn a_framework_finds_the_leader_and_loses_no_call_to_its_restart() {
    let Some(spark) = installed("spark").filter(|_| !lacks_root()) else { return };
    let ([host], scratch) = (Host::network(), Scratch::shared());
    kaon(&["java-driver", &scratch.file("no/such.jar")]).finish().exits(2).says("can't write");
    let mesos = format!("{spark}/pyspark/jars/mesos-1.4.3-shaded-protobuf.jar");
    let classes = format!("{}:{mesos}:{}", write_driver(&scratch), scratch.file(""));
    scratch.write("Shouter.java", include_str!("clients/Shouter.java"));
    sh(&format!("javac -J-XX:TieredStopAtLevel=1 -cp {classes} {}", scratch.file("Shouter.java")));
    let java = |masters: &str, mode: &str, token: &str| {
        let mut java = Command::new("java");
        java.args(QUICK_JVM.split(' ')).args(["-cp", &classes, "Shouter", masters, mode]);
        java.env("MESOS_SECRET", format!("{token}\n")).start()
    };
    host.within(|| {
        for mode in ["implicit", "explicit"] {
            let mut cluster = mesos_cluster(&["--cpus 1"]);
            let (leader, token) = (cluster.mesos_address(), user(&cluster, "ann", "").load_access().token);
            let framework = java(&format!("127.0.0.1:1,http://{}", standby_of(leader.clone())), mode, &token);
            let hears = |lines: &[&str]| lines.iter().for_each(|line| framework.process.wait_for_log(line));
            hears(&["short TASK_FINISHED", "message HELLO 600000", "holds an offer"]);
            cluster.restart_master_with(&["--mesos", &leader]);
            hears(&[
                "an offer is rescinded\n",
                "disconnected",
                "is back",
                "stay TASK_KILLED",
                "late TASK_LOST",
            ]);
            hears(&["shouter ended with 0", "holds a new offer"]);
            cluster.agents["a"].signal(Signal::KILL);
            let ran = framework.finish().exits(0).says("a new offer is rescinded");
            assert!(ran.stderr.ends_with("lost its agent true\nDRIVER_STOPPED\n"), "{}", ran.stderr);
            cluster.master.wait_for_log("is torn down");
        }
        let cluster = mesos_cluster(&[]);
        for (masters, words) in
            [(&*cluster.mesos_address(), "send a kaon token"), ("zk://127.0.0.1/mesos", "HOST:PORT")]
        {
            java(masters, "implicit", "wrong").finish().says(words).says("DRIVER_ABORTED");
        }
    });
}

/// `shuffle.py`, with these further flags of `spark-submit`.
fn spark_submit(home: &str, scratch: &Scratch, flags: &[&str]) -> Command {
    scratch.write("shuffle.py", include_str!("clients/shuffle.py"));
    let mut submit = Command::new(format!("{home}/pyspark/bin/spark-submit"));
    submit
        .env_clear()
        .env("PATH", PATH)
        .env("SPARK_LOCAL_IP", "127.0.0.1")
        .env("JAVA_TOOL_OPTIONS", QUICK_JVM);
    for setting in [
        "spark.ui.enabled=false".into(),
        "spark.executor.memory=512m".into(),
        "spark.log.level=WARN".into(),
        format!("spark.local.dir={}", scratch.file("")),
        format!("spark.executorEnv.JAVA_TOOL_OPTIONS={QUICK_JVM}"),
    ] {
        submit.args(["--conf", &setting]);
    }
    submit.args(flags).arg("shuffle.py").current_dir(scratch.path("")).stdin(Stdio::null());
    submit
}

fn shuffled_on_all_agents() -> String {
    format!("[{SUMS}, {}]\n", AGENTS.map(|name| format!("('{name}', 1000)")).join(", "))
}

#[test]
fn pyspark_shuffles_on_three_agents_and_outlasts_a_master_and_an_agent() {
    let Some(spark) = installed("spark").filter(|_| !lacks_root()) else { return };
    let ([host], scratch) = (Host::network(), Scratch::shared());
    host.within(|| {
        let (mut cluster, flags) = (mesos_cluster(&[]), ["--cpus", "1", "--mem", "1G"]);
        AGENTS.into_iter().for_each(|name| cluster.add_agent(name, &flags));
        let (master, jar) = (format!("mesos://{}", cluster.mesos_address()), write_driver(&scratch));
        let mut submit = spark_submit(&spark, &scratch, &["--master", &master, "--driver-class-path", &jar]);
        submit.env("SPARK_MESOS_PRINCIPAL", "anyone").env("SPARK_MESOS_SECRET", cluster.load_access().token);
        let driver = submit.arg("again").start();
        cluster.master.wait_for_log("has subscribed");
        scratch.wait_for("started");
        scratch.wait_for("shuffled");

        cluster.restart_master_with(&["--mesos", &cluster.mesos_address()]);
        cluster.master.wait_for_log("has subscribed");
        // This kills the agent, with its executor and that one's part of the shuffle.
        cluster.add_agent(AGENTS[0], &flags);
        scratch.wait_for("replaced");
        assert_eq!(driver.finish().exits(0).stdout, format!("{}[{SUMS}]\n", shuffled_on_all_agents()));
        cluster.master.wait_for_log("is torn down");
    });
}

#[test]
#[ignore = "takes a minute, and needs `tests/mesos-clients spark4`"]
fn the_service_file_runs_the_workers_of_spark_4() {
    let Some(spark) = installed("spark4").filter(|_| !lacks_root()) else { return };
    let ([host], scratch) = (Host::network(), Scratch::shared());
    let (home, master) = (format!("{spark}/pyspark"), "spark://127.0.0.1:7077");
    let more = format!(
        "[env]\nSPARK_LOCAL_IP = '127.0.0.1'\nJAVA_TOOL_OPTIONS = '{QUICK_JVM}'\nTMPDIR = '{}'",
        scratch.file("")
    );
    let service = include_str!("../../../examples/spark-workers.toml").replace("[env]", &more);
    scratch.write(
        "workers.toml",
        service.replace("/opt/spark", &home).replace("spark://spark-master:7077", master),
    );
    host.within(|| {
        let mut cluster = cluster(&[]);
        AGENTS.into_iter().for_each(|name| cluster.add_agent(name, &["--cpus", "1", "--mem", "2GiB"]));
        let mut leader = Command::new(format!("{home}/bin/spark-class"));
        leader.args(["org.apache.spark.deploy.master.Master", "--host", "127.0.0.1"]);
        let leader = leader.env_clear().env("PATH", PATH).env("JAVA_TOOL_OPTIONS", QUICK_JVM).start();
        leader.process.wait_for_log("elected leader");
        about(&cluster, &format!("service apply {} --wait", scratch.file("workers.toml"))).exits(0);
        wait_until("three workers", || leader.process.log().matches("Registering worker").count() >= 3);
        let driver = spark_submit(&spark, &scratch, &["--master", master]).start();
        scratch.wait_for("started");
        assert_eq!(driver.finish().exits(0).stdout, shuffled_on_all_agents());
    });
}
