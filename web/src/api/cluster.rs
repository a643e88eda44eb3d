//! The routes for the cluster's totals, its agents and its services.

use kaon_client::detached::Jobs;
use kaon_client::services::Services;
use kaon_client::{AgentInfo, AgentState, json};
use serde_json::json;

use super::ApiResult;
use crate::query::Query;

pub fn totals(jobs: &mut Jobs) -> ApiResult {
    let (up, lost): (Vec<_>, Vec<_>) =
        jobs.agents()?.into_iter().partition(|it| it.state != AgentState::Lost);
    let sum = |amount: fn(&AgentInfo) -> u64| up.iter().map(amount).fold(0, u64::saturating_add);
    Ok(json!({
        "version": env!("CARGO_PKG_VERSION"), "agents_up": up.len(), "agents_lost": lost.iter().filter(|it| !it.is_awaited).count(),
        "cpus": sum(|it| it.resources.milli_cpus.0) as f64 / 1000.0,
        "leased_cpus": sum(|it| it.leased.milli_cpus.0) as f64 / 1000.0,
        "mem_bytes": sum(|it| it.resources.mem_bytes), "leased_mem_bytes": sum(|it| it.leased.mem_bytes),
    }))
}

pub fn agents(jobs: &mut Jobs, query: Query) -> ApiResult {
    query.page(&jobs.agents()?, json::agent)
}

pub fn services(services: &mut Services, query: Query) -> ApiResult {
    query.page(&services.list()?, json::service)
}
