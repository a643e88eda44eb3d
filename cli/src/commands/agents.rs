//! `kaon agents`: lists a cluster's agents, and removes lost ones.

use bpaf::Bpaf;
use bytesize::ByteSize;
use kaon_client::agents::Agents;
use kaon_client::json::{self, agent_state, enforces};
use kaon_client::{AgentInfo, Client, Error, Stream};

use crate::cluster::connect::{ClusterFlags, cluster_flags};
use crate::failure::{Failure, status};
use crate::output::sink::Sink;

#[derive(Bpaf)]
pub enum AgentsCommand {
    /// Forget a lost agent, and its drain
    #[bpaf(command)]
    Remove {
        #[bpaf(external(cluster_flags))]
        common: ClusterFlags,
        /// The agent's name, as `kaon agents` lists it
        #[bpaf(positional("NAME"))]
        name: String,
    },
    List(#[bpaf(external(cluster_flags))] ClusterFlags),
}

pub fn run(command: AgentsCommand, sink: &mut Sink) -> Result<u8, Failure> {
    match command {
        AgentsCommand::List(common) => list(common, sink),
        AgentsCommand::Remove { common, name } => {
            Agents::from(common.connect("an agent")?).remove(&name)?;
            if common.json {
                sink.write(Stream::Stdout, format!("{}\n", serde_json::json!({"name": name})).as_bytes())?;
            }
            Ok(status::SUCCESS)
        }
    }
}

fn list(args: ClusterFlags, sink: &mut Sink) -> Result<u8, Failure> {
    let options = args.options()?;
    if options.access_file().is_none() && !options.is_nested() {
        return Err(Error::NoCluster.into());
    }
    let agents = Client::connect(&options)?.agents().map_err(|error| Failure::of_request(error, &options))?;
    let text = if args.json { agents.iter().map(json_line).collect() } else { table(&agents) };

    sink.write(Stream::Stdout, text.as_bytes())?;
    if agents.is_empty() && !args.json {
        sink.say("no agent has joined; start one with `kaon agent`")?;
    }
    Ok(status::SUCCESS)
}

fn json_line(agent: &AgentInfo) -> String {
    format!("{}\n", json::agent(agent))
}

fn table(agents: &[AgentInfo]) -> String {
    let row = |agent: &AgentInfo| {
        let (cpus, mem) = (agent.resources.milli_cpus, ByteSize(agent.resources.mem_bytes).display().iec());
        let enforces = Some(enforces(agent).join(",")).filter(|list| !list.is_empty()).unwrap_or("-".into());
        vec![
            agent.name.clone(),
            agent_state(agent).into(),
            cpus.to_string(),
            mem.to_string(),
            format!("{} cpus, {}", agent.leased.milli_cpus, ByteSize(agent.leased.mem_bytes).display().iec()),
            agent.milli_load.map_or("-".into(), |load| format!("{:.2}", f64::from(load) / 1000.0)),
            Vec::from_iter(
                agent.resources.named.iter().map(|(kind, count)| format!("{}={count}", kind.name())),
            )
            .join(","),
            enforces,
            agent.http.clone(),
            agent.labels.join(","),
        ]
    };
    crate::output::table::text(
        &["NAME", "STATE", "CPUS", "MEM", "LEASED", "LOAD", "RESOURCES", "ENFORCES", "HTTP", "LABELS"],
        agents.iter().map(row),
    )
}
