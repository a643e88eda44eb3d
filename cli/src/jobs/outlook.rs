//! Warns of what will hold up a job that has just been stored.

use std::time::Duration;

use kaon_client::detached::Jobs;
use kaon_client::{AgentInfo, AgentState, JobId};
use kaon_schema::message::Reason;

use crate::enforcement::{self, Ask};
use crate::failure::Failure;
use crate::sink::{Sink, plain};

/// How many steps of a graph are named as unfit.
const MOST_UNFIT: usize = 8;

/// What was submitted.
pub enum Submitted {
    /// A job that depends on no other. The master says why it waits, which spares the listing of a large cluster.
    Alone(Ask),
    /// Jobs or steps, by their titles. Of these the master would say only what they depend on.
    Dependent(Vec<String>, Vec<Ask>),
}

/// The job is safe by now. So a failure is no matter, and a master that has gone is not waited for.
pub fn warn(mut jobs: Jobs, id: JobId, submitted: Submitted, sink: &mut Sink) -> Result<(), Failure> {
    jobs.set_patience(Duration::ZERO);
    let lines = match submitted {
        Submitted::Alone(ask) => {
            if ask.has_limits() {
                enforcement::warn(&[ask], &jobs.agents().unwrap_or_default(), false);
            }
            let waiting = jobs.status(id).ok().filter(|it| it.ended_us.is_none() && !it.note.is_empty());
            Vec::from_iter(waiting.map(|info| format!("job {} waits: {}", id.0, plain(&info.note))))
        }
        Submitted::Dependent(titles, asks) => {
            let Ok(agents) = jobs.agents() else { return Ok(()) };
            enforcement::warn(&asks, &agents, false);
            let agents = Vec::from_iter(agents.iter().filter(|agent| agent.state != AgentState::Lost));
            let mut unfit = titles.iter().zip(&asks).filter_map(|(title, ask)| unfit(title, ask, &agents));
            let mut lines = Vec::from_iter(unfit.by_ref().take(MOST_UNFIT));
            lines.extend(unfit.next().map(|_| "more steps wait likewise".into()));
            lines
        }
    };
    if lines.is_empty() {
        return Ok(());
    }
    sink.say(&format!(
        "{}\n  hint: the job stays queued, and `kaon explain {}` says more",
        lines.join("\n  "),
        id.0
    ))
}

fn unfit(title: &str, Ask { needs, on, .. }: &Ask, agents: &[&AgentInfo]) -> Option<String> {
    let fits = |it: &&AgentInfo| it.state == AgentState::Up && it.resources.covers(*needs) && it.meets(on);
    (!agents.iter().any(fits))
        .then(|| format!("{title} waits: {}", plain(&Reason::unfit("task", *needs, on, agents).message)))
}
