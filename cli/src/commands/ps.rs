//! `kaon ps`: lists all that holds resources or waits for them.

use std::time::SystemTime;

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_client::work::{Work, WorkFilter, WorkInfo, WorkKind};
use kaon_client::{Stream, json};

use crate::cluster::connect::{ClusterFlags, cluster_flags};
use crate::failure::{Failure, status};
use crate::flags::values;
use crate::output::sink::{Sink, escape_control};
use crate::output::table;

#[derive(Bpaf)]
pub struct PsArgs {
    /// List only this user's work
    #[bpaf(long, argument::<String>("NAME"), parse(values::agent_name), optional)]
    user: Option<String>,
    /// List only one kind: job, run, pool, service or framework
    #[bpaf(long, argument("KIND"))]
    kind: Option<WorkKind>,
    /// List only what holds resources on this agent, and what it holds there
    #[bpaf(long, argument::<String>("NAME"), parse(values::agent_name), optional)]
    agent: Option<String>,
    #[bpaf(external(cluster_flags))]
    common: ClusterFlags,
}

pub fn run(args: PsArgs, sink: &mut Sink) -> Result<u8, Failure> {
    let mut filter = WorkFilter::default();
    filter.user = args.user;
    filter.kind = args.kind;
    filter.agent = args.agent;
    let mut work = Work::from(args.common.connect("a list of work")?);
    let all = work.list(&filter)?;
    if let Some(name) = filter.agent.filter(|_| all.is_empty())
        && work.agents()?.iter().all(|agent| agent.name != name)
    {
        return Err(Failure::usage(format!("no agent is named {name}")).hint("`kaon agents` lists them"));
    }
    if args.common.json {
        for info in &all {
            sink.write(Stream::Stdout, format!("{}\n", json::work(info)).as_bytes())?;
        }
        return Ok(status::SUCCESS);
    }
    let now_us = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros() as u64);
    let header =
        ["ID", "KIND", "USER", "NAME", "CPUS", "MEM", "RUNNING", "WAITING", "CALLS", "AGE", "COMMAND"];
    let text = table::text(&header, all.iter().map(|info| row(info, now_us)));
    sink.write(Stream::Stdout, text.as_bytes()).map(|()| status::SUCCESS)
}

fn row(info: &WorkInfo, now_us: u64) -> Vec<String> {
    let canceled = if info.is_canceled { "(canceled) " } else { "" };
    vec![
        info.id.0.to_string(),
        info.kind.word().into(),
        info.user.clone(),
        shortened(&info.name, 40),
        info.milli_cpus.to_string(),
        if info.mem_bytes == 0 {
            String::new()
        } else {
            ByteSize(info.mem_bytes).display().iec().to_string()
        },
        info.running.to_string(),
        info.waiting.to_string(),
        if info.kind == WorkKind::Pool { info.calls_ended.to_string() } else { String::new() },
        age(now_us.saturating_sub(info.since_us) / 1_000_000),
        format!("{canceled}{}", shortened(&info.command, 60)),
    ]
}

fn shortened(text: &str, chars: usize) -> String {
    let text = escape_control(text);
    format!("{text:.chars$}{}", if text.chars().nth(chars).is_some() { "…" } else { "" })
}

fn age(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
