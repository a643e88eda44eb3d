//! A job's tasks in the Trace Event format, which Perfetto opens. Each agent is a process, whose threads are lanes of
//! tasks that never overlap. The slowest tasks also get a process that shows every stage.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{SPANS, Trace};
use crate::TaskResult;

/// Beyond this many on one agent, tasks share the lane that has been free for longest.
const MOST_LANES: usize = 4096;
const SLOWEST_PROCESS: usize = 1;

/// Writes each task as it is added.
pub struct Timeline<W: Write> {
    out: W,
    /// Each agent's number, and until when each of its lanes is taken.
    agents: BTreeMap<Arc<str>, (usize, Vec<u64>)>,
}

impl<W: Write> Timeline<W> {
    /// Give it a buffered writer.
    pub fn new(mut out: W) -> io::Result<Self> {
        write!(
            out,
            r#"{{"displayTimeUnit":"ms","traceEvents":[{}"#,
            name("process", SLOWEST_PROCESS, 0, "slowest tasks")
        )?;
        Ok(Self { out, agents: BTreeMap::new() })
    }

    /// Leaves out a task that has no stages.
    pub fn add(&mut self, result: &TaskResult) -> io::Result<()> {
        let report = &result.report;
        let (Some(agent), Some(steps), Some([.., spawned, exited, _])) =
            (&result.agent, report.steps_us(), report.stages_us())
        else {
            return Ok(());
        };
        let next = SLOWEST_PROCESS + 1 + self.agents.len();
        let (process, lanes) = self.agents.entry(agent.clone()).or_insert((next, Vec::new()));
        if lanes.is_empty() {
            write!(self.out, ",\n{}", name("process", *process, 0, agent))?;
        }
        let mut free = lanes.iter().position(|&until| until <= spawned);
        if free.is_none() && lanes.len() < MOST_LANES {
            free = Some(lanes.len());
            lanes.push(0);
            write!(self.out, ",\n{}", name("thread", *process, lanes.len(), "lane"))?;
        }
        let lane = free.or_else(|| (0..lanes.len()).min_by_key(|&lane| lanes[lane])).unwrap_or(0);
        lanes[lane] = exited;
        let (index, state, run_us) = (report.index, result.state().word(), report.run_us);
        let head =
            format_args!(r#""ph":"X","name":"task {index}","cat":"{state}","ts":{spawned},"dur":{run_us}"#);
        write!(
            self.out,
            ",\n{{{head},\"pid\":{process},\"tid\":{},\"args\":{{\"state\":\"{state}\"",
            lane + 1
        )?;
        SPANS
            .iter()
            .zip(&steps[1..])
            .try_for_each(|(stage, us)| write!(self.out, r#","{stage}_us":{us}"#))?;
        self.out.write_all(b"}}")
    }

    /// `trace` has had the same tasks.
    pub fn finish(mut self, trace: &Trace) -> io::Result<()> {
        for (thread, slow) in (1..).zip(trace.slowest()) {
            write!(
                self.out,
                ",\n{}",
                name("thread", SLOWEST_PROCESS, thread, &format!("task {}", slow.index))
            )?;
            let mut at = slow.submitted_us;
            for (stage, us) in SPANS[..6].iter().zip(slow.spans_us) {
                let name = format!("until {stage}");
                write!(
                    self.out,
                    ",\n{}",
                    json!({"ph": "X", "name": name, "ts": at, "dur": us, "pid": SLOWEST_PROCESS, "tid": thread})
                )?;
                at += us;
            }
        }
        self.out.write_all(b"]}\n").and_then(|()| self.out.flush())
    }
}

fn name(kind: &str, process: usize, thread: usize, name: &str) -> Value {
    json!({"ph": "M", "name": format!("{kind}_name"), "pid": process, "tid": thread, "args": {"name": name}})
}
