//! What this program is when a framework launches it.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use kaon_testbed::mesos::{Http, JSON, call};
use rustix::time::{ClockId, clock_gettime};
use serde_json::{Value, json};

/// The argument that makes it a task which tells when it ends. The next is the path of a socket.
pub const STAMPER: &str = "--mesos-stamper";
/// The one that makes it an executor whose tasks do nothing. Each one's name lists the states to report. Each
/// status's message is how many nanoseconds the executor itself took to begin its answer to the task before.
pub const EXECUTOR: &str = "--mesos-executor";

/// The same in all processes.
pub fn clock_ns() -> u64 {
    let now = clock_gettime(ClockId::Monotonic);
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}

/// Waits for a byte, then for all others to fall asleep, and sends the time as its last act.
pub fn stamp() -> Result<()> {
    let mut socket = UnixStream::connect(std::env::args_os().nth(2).context("the socket is not named")?)?;
    socket.read_exact(&mut [0])?;
    std::thread::sleep(Duration::from_millis(1));
    socket.write_all(&clock_ns().to_le_bytes())?;
    #[allow(unsafe_code)]
    // SAFETY: nothing is left to flush or to drop.
    unsafe {
        libc::_exit(0)
    }
}

pub fn execute() -> Result<()> {
    let [address, framework, executor] =
        ["AGENT_ENDPOINT", "FRAMEWORK_ID", "EXECUTOR_ID"].map(|name| std::env::var(format!("MESOS_{name}")));
    let (address, framework, executor) = (address?, framework?, executor?);
    let send = |http: &mut Http, name, body: Value| {
        let mut call = call(name, body);
        (call["framework_id"], call["executor_id"]) =
            (json!({"value": framework}), json!({"value": executor}));
        let reply = http.ask("POST /api/v1/executor", &[JSON], &call.to_string());
        ensure!(reply.status < 300, "{reply:?}");
        Ok(())
    };
    let (mut events, mut calls, mut updates) = (Http::connect(&address), Http::connect(&address), 0_u64);
    send(&mut events, "SUBSCRIBE", json!({}))?;
    let mut held = Duration::ZERO;
    while let Some(event) = events.event().filter(|event| event["type"] != "SHUTDOWN") {
        let (task, message) = (&event["launch"]["task"], held.as_nanos().to_string());
        for (at, state) in task["name"].as_str().unwrap_or_default().split_whitespace().enumerate() {
            updates += 1;
            // Digits are base64 too.
            let uuid = format!("{updates:021}A==");
            let status = json!({
                "task_id": task["task_id"], "state": state, "source": "SOURCE_EXECUTOR", "uuid": uuid,
                "message": message,
            });
            send(&mut calls, "UPDATE", json!({"status": status}))?;
            held = if at == 0 { calls.last_used - events.last_used } else { held };
        }
    }
    Ok(())
}
