//! What the gateway knows at one moment. Another thread makes the pages for monitoring from it.

use std::sync::Arc;

use http::{Request, Response};
use kaon_schema::message::{AgentInfo, UserInfo};

use crate::notes::{Facts, Framework};
use crate::{Bag, Id, State};

/// Answers what the gateway's port is asked besides the scheduler API. It may block.
pub type Pages = Arc<dyn Fn(&Visit) -> Response<Vec<u8>> + Send + Sync>;

/// A request for one of those.
pub struct Visit {
    pub request: Request<Vec<u8>>,
    /// Who asks, and a token that the master takes as theirs. Only `/version` is asked for without.
    pub caller: Option<(UserInfo, String)>,
    /// It is empty for Marathon's routes.
    pub snapshot: Arc<Snapshot>,
}

/// All times are in seconds since 1970.
#[derive(Clone, Default)]
pub struct Snapshot {
    /// As SUBSCRIBED has it.
    pub master_info: serde_json::Value,
    pub started: f64,
    pub agents: Vec<Agent>,
    pub frameworks: Vec<Activity>,
    /// How many tasks have ended in each state since the start.
    pub ended: Vec<(State, u64)>,
}

#[derive(Clone)]
pub struct Agent {
    pub id: Id,
    /// Its `leased` counts kaon's own jobs and services too, and what is offered.
    pub info: AgentInfo,
    /// Where others reach its HTTP port.
    pub http: String,
    /// With its disk and its ports.
    pub total: Bag,
    pub joined: f64,
}

#[derive(Clone)]
pub struct Activity {
    pub framework: Arc<Framework>,
    pub is_connected: bool,
    /// Whether it was torn down. Only the latest of those are kept.
    pub is_completed: bool,
    pub registered: f64,
    /// Each with its id and its agent's.
    pub offers: Vec<(Id, Id, Bag)>,
    /// Each with its agent's id.
    pub executors: Vec<(Id, Arc<Facts>)>,
    pub tasks: Vec<Task>,
    /// The latest.
    pub completed_tasks: Vec<Task>,
}

#[derive(Clone)]
pub struct Task {
    pub facts: Arc<Facts>,
    pub agent: Id,
    pub state: State,
    /// When it came to be in that.
    pub since: f64,
}
