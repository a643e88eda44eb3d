//! `kaon agents`.

use std::path::PathBuf;

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_client::{AgentInfo, AgentState, Client, Error, Options, Stream};
use serde_json::json;

use crate::failure::{Failure, status};
use crate::sink::Sink;

#[derive(Bpaf)]
pub struct Args {
    /// The cluster's access file [default: $KAON_ACCESS, else the one in the default state directory]
    #[bpaf(long, argument("FILE"))]
    access: Option<PathBuf>,
    /// Print one JSON object for each agent
    #[bpaf(long)]
    json: bool,
}

pub fn list(args: Args) -> Result<u8, Failure> {
    let mut options = Options::default();
    options.access = args.access;
    options.access_file().ok_or(Error::NoCluster)?;
    let agents = Client::connect(&options)?.agents().map_err(|error| Failure::of_request(error, &options))?;
    let text = if args.json { agents.iter().map(json_line).collect() } else { table(&agents) };
    let mut sink = Sink::new();
    sink.write(Stream::Stdout, text.as_bytes())?;
    if agents.is_empty() && !args.json {
        sink.say("no agent has joined; start one with `kaon agent`")?;
    }
    sink.flush().map(|()| status::SUCCESS)
}

fn state(agent: &AgentInfo) -> &'static str {
    match agent.state {
        AgentState::Up => "up",
        AgentState::Lost => "lost",
    }
}

fn json_line(agent: &AgentInfo) -> String {
    let milli = agent.resources.milli_cpus.0;
    let cpus = if milli.is_multiple_of(1000) { json!(milli / 1000) } else { json!(milli as f64 / 1000.0) };
    let (name, mem_bytes, http) = (&agent.name, agent.resources.mem_bytes, &agent.http);
    format!(
        "{}\n",
        json!({"name": name, "state": state(agent), "cpus": cpus, "mem_bytes": mem_bytes, "http": http})
    )
}

fn table(agents: &[AgentInfo]) -> String {
    let row = |agent: &AgentInfo| {
        let (cpus, mem) = (agent.resources.milli_cpus, ByteSize(agent.resources.mem_bytes).display().iec());
        vec![agent.name.clone(), state(agent).into(), cpus.to_string(), mem.to_string(), agent.http.clone()]
    };
    crate::table::text(&["NAME", "STATE", "CPUS", "MEM", "HTTP"], agents.iter().map(row))
}
