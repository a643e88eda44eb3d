//! The routes that list and retry jobs.

use std::num::NonZeroU64;

use kaon_client::detached::{Changes, Jobs};
use kaon_client::{JobId, json, values};
use serde::Deserialize;

use super::ApiResult;
use crate::query::{self, Query};
use crate::reply::ApiError;

/// The flags of `kaon retry`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RetryBody {
    mem: Option<String>,
    timeout: Option<String>,
    max_failures: Option<NonZeroU64>,
}

pub fn list(jobs: &mut Jobs, query: Query) -> ApiResult {
    let limit = query.limit()?;
    let found = jobs.list_before(query.start()?.map(JobId), limit + 1)?;
    let next = (found.len() > limit).then(|| found[limit - 1].job.0);
    Ok(query::page(found.iter().take(limit).map(json::job).collect(), next))
}

pub fn retry(jobs: &mut Jobs, job: JobId, body: &[u8]) -> ApiResult {
    let retry = if body.is_empty() { Ok(RetryBody::default()) } else { serde_json::from_slice(body) };
    let RetryBody { mem, timeout, max_failures } = retry.map_err(|error| {
        ApiError::invalid(format!(r#"{error}; send no body, or one like {{"mem":"1GiB","timeout":"5m"}}"#))
    })?;
    let bad = |name: &'static str| move |hint| ApiError::invalid(format!("`{name}`: {hint}"));
    let mut changes = Changes::default();
    changes.mem_bytes = mem.map(values::size).transpose().map_err(bad("mem"))?;
    changes.timeout = timeout.map(values::duration).transpose().map_err(bad("timeout"))?;
    changes.max_failures = max_failures.map(NonZeroU64::get);
    // The caller's files are not on this host.
    changes.files = kaon_client::detached::Files::AsSent;
    Ok(json::job(&jobs.retry(job, &changes)?))
}
