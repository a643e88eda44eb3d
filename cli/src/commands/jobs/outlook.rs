//! Warns of what will hold up a job that has just been stored.

use std::time::Duration;

use kaon_client::detached::{Graph, Jobs};
use kaon_client::{AgentInfo, AgentState, JobId};
use kaon_schema::message::Reason;

use crate::cluster::enforcement::{self, Ask};
use crate::output::sink::{self, plain};

/// How many steps of a graph are named as unfit.
const MOST_UNFIT: usize = 8;

/// What was submitted.
pub enum Submitted {
    /// A job that comes after others, and is skipped or modest. A script may submit thousands of those.
    Unremarkable,
    /// A job that depends on no other. The master says why it waits, which spares the listing of a large cluster.
    Alone(Ask),
    /// Jobs or steps, by their titles. The master would speak only of the first, or of what it depends on.
    Listed(Vec<(String, Ask)>),
}

impl Submitted {
    pub fn dependent(ask: Ask) -> Self {
        if ask.is_modest() { Self::Unremarkable } else { Self::Listed(vec![("the new job".into(), ask)]) }
    }

    pub fn steps(graph: &Graph) -> Self {
        Self::Listed(graph.steps().map(|it| (format!("step {}", it.name), Ask::of(&it.job))).collect())
    }
}

/// The job is safe by now. So a failure is no matter, and a master that has gone is not waited for.
pub fn warn(mut jobs: Jobs, id: JobId, submitted: Submitted) {
    jobs.set_patience(Duration::ZERO);
    let lines = match submitted {
        Submitted::Unremarkable => Vec::new(),
        Submitted::Alone(ask) => {
            if ask.has_limits() {
                enforcement::warn(&[&ask], &jobs.agents().unwrap_or_default(), false);
            }
            let waiting = jobs.status(id).ok().filter(|it| it.ended_us.is_none() && !it.note.is_empty());
            Vec::from_iter(waiting.map(|info| format!("job {} waits: {}", id.0, plain(&info.note))))
        }
        Submitted::Listed(parts) => {
            let Ok(agents) = jobs.agents() else { return };
            enforcement::warn(&Vec::from_iter(parts.iter().map(|(_, ask)| ask)), &agents, false);
            let agents = Vec::from_iter(agents.iter().filter(|agent| agent.state != AgentState::Lost));
            let mut unfit = parts.iter().filter_map(|(title, ask)| unfit(title, ask, &agents));
            let mut lines = Vec::from_iter(unfit.by_ref().take(MOST_UNFIT));
            lines.extend(unfit.next().map(|_| "more steps wait likewise".into()));
            lines
        }
    };
    if !lines.is_empty() {
        let hint = format!("the job stays queued, and `kaon explain {}` says more", id.0);
        sink::warn(&format!("{}\n  hint: {hint}", lines.join("\n  ")));
    }
}

fn unfit(title: &str, ask: &Ask, agents: &[&AgentInfo]) -> Option<String> {
    let why = || plain(&Reason::unfit("task", ask.needs, &ask.on, agents).message);
    (!agents.iter().any(|agent| ask.fits(agent))).then(|| format!("{title} waits: {}", why()))
}
