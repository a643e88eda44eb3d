//! What to tell the user of a job that no agent is large enough for.

use crate::{AgentInfo, Resources};

/// A job's needs, and the agent that comes nearest to them, if there is any.
#[allow(missing_docs)]
pub struct Unfit {
    pub needs: Resources,
    pub nearest: Option<AgentInfo>,
    pub is_embedded: bool,
}

impl Unfit {
    /// Why the job waits, if that is worth saying. It is an error if the wait would never end.
    pub fn advice(&self) -> Result<Option<String>, String> {
        let needs = self.needs;
        match &self.nearest {
            // Its agent is about to join.
            None if self.is_embedded => Ok(None),
            None => Ok(Some("tasks wait, because no agent is up; start one with `kaon agent`".into())),
            Some(AgentInfo { resources, .. }) if self.is_embedded => Err(format!(
                "each task asks for {needs}, and the embedded agent has {resources}; ask for less, or give it more cpus"
            )),
            Some(AgentInfo { name, resources, .. }) => Ok(Some(format!(
                "tasks wait, because each asks for {needs}, and the largest agent, {name}, has {resources}"
            ))),
        }
    }
}
