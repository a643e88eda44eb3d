//! What operators see of running tasks: their time, cpu and memory, their agents' load, and why they keep ending.

use kaon_testbed::{wait_for, wait_until};

use crate::harness::*;

#[test]
fn a_running_task_shows_what_it_has_used_from_its_first_moment() {
    let (cluster, sleep) = (cluster(&[2]), Sleep::new());
    let script =
        "import time\nheld = b'x' * (80 << 20)\nwhile time.process_time() < 0.3: pass\ntime.sleep(600)";
    let busy = submitted(&cluster, "", &["python3", "-IS", "-c", script]);
    let idle = submitted(&cluster, "--count 2 --mem 64MiB --shell", &[&format!("exec {sleep}")]);
    let figures = |words: &str| {
        let task = about(&cluster, &format!("tasks {words} --json")).exits(0).json().pop()?;
        Some([task["run_us"].as_u64()?, task["cpu_us"].as_u64()?, task["rss_bytes"].as_u64()?])
    };
    let [run_us, cpu_us, rss_bytes] =
        wait_for("its work", || figures(&busy).filter(|it| it[1] >= 280_000 && it[2] >= 80 << 20));
    assert!(run_us >= cpu_us - 20_000 && rss_bytes < 120 << 20, "{run_us} {rss_bytes}");
    // Its init has the launcher's memory, which is not the task's.
    let [_, cpu_us, rss_bytes] = wait_for("the sleeper", || figures(&format!("{idle} 0")));
    assert!(cpu_us < 100_000 && (1..4 << 20).contains(&rss_bytes), "{cpu_us} {rss_bytes}");
    assert_eq!(figures(&format!("{idle} 1")), None);
    let table = about(&cluster, &format!("tasks {busy}")).stdout;
    assert!(table.contains("TIME") && table.contains(" 0:00:") && table.contains(" MiB"), "{table}");

    wait_until("a heartbeat", || about(&cluster, "agents --json").json()[0]["load"].is_f64());
    assert!(about(&cluster, "agents").stdout.contains("2 cpus, 64.0 MiB"));
}

#[test]
fn an_agent_logs_crash_loops_and_kills_for_memory() {
    if lacks_root() {
        return;
    }
    let cluster = cluster(&[2]);
    let agent = cluster.agents.values().next().unwrap();
    about(&cluster, "service start flaky --backoff 10ms -- false").exits(0);
    agent.wait_for_log("crash loop: an instance has failed 4 times in a row service=\"flaky\" index=0");
    on(&cluster, "--mem 32MiB", &["python3", "-IS", "-c", "b'x' * (200 << 20)"]).finish().exits(137);
    agent.wait_for_log("killed for memory: a task went over its memory limit of 32.0 MiB");
}
