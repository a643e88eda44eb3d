//! Tells a user whose limits would go unenforced, or whose needs no agent meets.

use std::time::{Duration, Instant};

use kaon_client::{AgentInfo, AgentState, Client, Constraint, Error, Line};
use kaon_runtime::GREETING_TIMEOUT;
use kaon_schema::{MilliCpus, Resources};

use crate::failure::Failure;
use crate::sink::Sink;

/// Says so if some agent of the cluster would not enforce a job's limits.
pub fn warn_if_lacking(client: &mut Client, needs: Resources, pids: Option<u32>) -> Result<(), Error> {
    let is_embedded = client.is_embedded();
    warn_of_limits(needs, pids, is_embedded, || joined(client))
}

/// A job with no limit costs no request.
fn warn_of_limits(
    needs: Resources,
    pids: Option<u32>,
    is_embedded: bool,
    agents: impl FnOnce() -> Result<Vec<AgentInfo>, Error>,
) -> Result<(), Error> {
    let flags = match (needs.mem_bytes > 0, pids.is_some()) {
        (false, false) => return Ok(()),
        (true, false) => "--mem is",
        (false, true) => "--pids is",
        (true, true) => "--mem and --pids are",
    };
    let lacks =
        |agent: &AgentInfo| agent.state == AgentState::Up && !agent.isolation.unwrap_or_default().limits;
    let lacking = Vec::from_iter(agents()?.into_iter().filter(lacks));
    let place = match &lacking[..] {
        [] => return Ok(()),
        _ if is_embedded => "here, for lack of cgroups".into(),
        [agent] => format!("on {}, which has no cgroups", agent.name),
        [agent, others @ ..] => format!("on {} and {} more, which have no cgroups", agent.name, others.len()),
    };
    let cure = "kaon has them when it runs as root, or in a delegated cgroup";
    let _ = Sink::with(|sink| sink.say(&format!("{flags} not enforced {place}\n  hint: {cure}")));
    Ok(())
}

/// The same for what the master has stored. It is done by then, so a failure here is no matter.
pub fn warn_afterwards(line: &mut Line, needs: Resources, pids: Option<u32>) {
    let _ = warn_of_limits(needs, pids, false, || line.agents());
}

/// Each is a title, and what its tasks ask for. If all ask for no more than the default, it costs no request.
pub fn warn_if_unfit(line: &mut Line, mut jobs: Vec<(String, Resources, Vec<Constraint>)>) {
    jobs.retain(|(_, needs, on)| !on.is_empty() || !Resources::new(MilliCpus::whole(1), 0).covers(*needs));
    if jobs.is_empty() {
        return;
    }
    let mut agents = line.agents().unwrap_or_default();
    agents.retain(|agent| agent.state != AgentState::Lost);
    let unfit = jobs.iter().filter(|_| !agents.is_empty()).find_map(|(title, needs, on)| {
        let allowed = Vec::from_iter(agents.iter().filter(|agent| agent.meets(on)));
        let why = match allowed.iter().min_by_key(|it| (*needs - it.resources).dominant_share(*needs)) {
            _ if allowed.iter().any(|it| it.resources.covers(*needs)) => return None,
            Some(nearest) => nearest.why_too_small("task", *needs, &allowed, !on.is_empty()),
            None => "no agent that is up meets its --on".into(),
        };
        Some(format!("{title} waits: {why}\n  hint: `kaon agents` lists what there is; the job stays queued"))
    });
    let _ = unfit.map(|words| Sink::with(|sink| sink.say(&words)));
}

/// No other agent will ever join an embedded cluster.
pub fn check_embedded(client: &mut Client, on: &[Constraint]) -> Result<(), Failure> {
    if on.is_empty() || !client.is_embedded() || joined(client)?.iter().any(|agent| agent.meets(on)) {
        return Ok(());
    }
    Err(Failure::usage("the embedded agent doesn't meet --on")
        .hint("it has this host's name, and no label; drop --on, or use a cluster"))
}

/// An embedded cluster answers before its agent has joined.
pub fn joined(client: &mut Client) -> Result<Vec<AgentInfo>, Error> {
    let deadline = Instant::now() + GREETING_TIMEOUT;
    loop {
        let agents = client.agents()?;
        if !agents.is_empty() || !client.is_embedded() || Instant::now() >= deadline {
            return Ok(agents);
        }
        std::thread::sleep(Duration::from_micros(200));
    }
}
