//! Checks that the configured cluster answers, and that it has agents.

use std::path::PathBuf;

use kaon_client::{AgentState, Client, Error, Options};
use kaon_runtime::{Access, LinkError};

use super::finding::{DoctorCheck, DoctorFinding};
use super::master_checks;

enum ClusterProbe {
    Unconfigured,
    Failed(Error),
    /// With the access file, and the state of each agent unless the file's token may not list them.
    Connected(PathBuf, Option<Vec<AgentState>>),
}

pub fn check_all(access: Option<PathBuf>) -> Vec<DoctorFinding> {
    let answer = probe(access);
    let masters = match &answer {
        ClusterProbe::Connected(file, _) => master_checks::check(file),
        _ => None,
    };
    [check_answer(answer)].into_iter().chain(masters).collect()
}

fn probe(access: Option<PathBuf>) -> ClusterProbe {
    // An agent's host may have only the agents' file.
    let Some(file) = access.or_else(|| Access::locate(&[Access::ADMIN_FILE, Access::AGENT_FILE])) else {
        return ClusterProbe::Unconfigured;
    };
    let mut options = Options::default();
    options.access = Some(file.clone());
    match Client::connect(&options).map(|mut client| client.agents()) {
        Ok(Ok(agents)) => ClusterProbe::Connected(
            file,
            Some(agents.iter().filter(|agent| !agent.is_awaited).map(|agent| agent.state).collect()),
        ),
        Ok(Err(Error::Link(LinkError::Refused(_)))) => ClusterProbe::Connected(file, None),
        Ok(Err(error)) | Err(error) => ClusterProbe::Failed(error),
    }
}

fn check_answer(answer: ClusterProbe) -> DoctorFinding {
    let check = DoctorCheck("cluster");
    let (file, agents) = match answer {
        ClusterProbe::Unconfigured => {
            return check.ok("none is configured, so `kaon run` starts one of its own");
        }
        ClusterProbe::Failed(error) => return check.error(&error, hint(&error)),
        ClusterProbe::Connected(file, agents) => (file, agents),
    };
    let answers = format!("the master that {} names answers", file.display());
    let Some(agents) = agents else { return check.ok(format!("{answers}; that file can only join agents")) };
    let count = |wanted| agents.iter().filter(|state| **state == wanted).count();
    let [up, draining, lost] = [AgentState::Up, AgentState::Draining, AgentState::Lost].map(count);
    let counts = format!("{answers}; agents: {up} up, {lost} lost, {draining} draining");
    match (up, lost) {
        (0, _) => check.warning(
            format!("{counts}; no agent is up, so tasks wait"),
            if draining > 0 {
                "`kaon undrain` one"
            } else {
                "start `kaon agent` with the master's agent.toml"
            },
        ),
        (_, 0) => check.ok(counts),
        _ => check.warning(counts, "`kaon agents` names the lost ones; start them again"),
    }
}

fn hint(error: &Error) -> &'static str {
    match error {
        Error::Access(_) => "name a readable copy of the master's access.toml or agent.toml with --access",
        Error::Unreachable { cause, .. } if cause.is_refusal() => "use an access file that this master wrote",
        _ => "start its master, and check that no firewall blocks it",
    }
}
