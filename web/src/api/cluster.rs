//! The routes for the cluster's totals, its history and its agents.

use std::sync::{Mutex, PoisonError};

use kaon_client::{RetryingConnection, json};
use kaon_schema::SPANS;
use kaon_schema::message::ListAgents;
use serde_json::json;

use super::ApiResult;
use crate::history::{History, MAX_SECONDS};
use crate::query::{self, Query};
use crate::reply::ApiError;

pub fn totals(master: &mut RetryingConnection) -> ApiResult {
    let totals =
        master.find_agents(&ListAgents { limit: 1, ..ListAgents::default() })?.totals.unwrap_or_default();
    Ok(json!({
        "version": env!("CARGO_PKG_VERSION"), "agents_up": totals.up, "agents_lost": totals.lost,
        "cpus": totals.milli_cpus as f64 / 1000.0, "leased_cpus": totals.leased_milli_cpus as f64 / 1000.0,
        "mem_bytes": totals.mem_bytes, "leased_mem_bytes": totals.leased_mem_bytes,
    }))
}

pub fn history(history: &Mutex<History>, query: Query) -> ApiResult {
    let seconds = query.number("seconds", MAX_SECONDS)?.unwrap_or(60);
    let span = query.choice("stage", &SPANS)?.unwrap_or(SPANS.len() - 1);
    Ok(history.lock().unwrap_or_else(PoisonError::into_inner).to_json(seconds, span))
}

pub fn agents(master: &mut RetryingConnection, query: Query) -> ApiResult {
    let limit = query.limit()?;
    let request = ListAgents {
        limit: limit as u32 + 1,
        first_name: query.get("from").unwrap_or_default(),
        search: query.get("search").unwrap_or_default(),
        skips_up: query.choice("up", &["false"])?.is_some(),
    };
    let found = master.find_agents(&request)?.agents;
    Ok(query::page(found.iter().take(limit).map(json::agent).collect(), found.get(limit).map(|it| &it.name)))
}

pub fn agent(master: &mut RetryingConnection, name: &str) -> ApiResult {
    let request = ListAgents { limit: 1, first_name: name.into(), ..ListAgents::default() };
    let found = master.find_agents(&request)?.agents.pop().filter(|agent| agent.name == name);
    let missing = || ApiError::not_found(format!("no agent is named {name:.200}; `kaon agents` lists them"));
    Ok(json::agent(&found.ok_or_else(missing)?))
}
