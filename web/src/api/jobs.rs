//! The routes that list, explain and retry jobs.

use std::num::NonZeroU64;

use kaon_client::detached::{Blockers, Changes, JobFilter, Jobs};
use kaon_client::{JobId, JobInfo, json, values};
use serde::Deserialize;
use serde_json::json;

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
    let mut filter = JobFilter::default();
    filter.user = query.get("user");
    filter.search = query.get("search").unwrap_or_default();
    filter.states =
        query.parse("state", |text| text.split(',').map(str::parse).collect())?.unwrap_or_default();
    filter.since = query.parse("since", values::duration)?;
    let limit = query.limit()?;
    let found = jobs.find(&filter, query.start()?.map(JobId), limit + 1)?;
    let next = (found.len() > limit).then(|| found[limit - 1].job.0);
    Ok(query::page(found.iter().take(limit).map(json::job).collect(), next))
}

pub fn explain(jobs: &mut Jobs, info: &JobInfo) -> ApiResult {
    let reasons = if info.ended_us.is_some() { Vec::new() } else { jobs.explain(info.job)? };
    let (mut answer, blockers) = (json::explanation(info, &reasons), Blockers::of(jobs, info)?);
    answer["is_open_to_caller"] = info.is_open_to_caller.into();
    answer["hint"] = json!(blockers.why_still_skipped(info).map(|(_, hint)| hint));
    answer["skipped_for"] = json!(blockers.failed.map(|first| first.job.0));
    Ok(answer)
}

pub fn retry(jobs: &mut Jobs, before: &JobInfo, body: &[u8]) -> ApiResult {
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
    let (blockers, info) = (Blockers::of(jobs, before)?, jobs.retry(before.job, &changes)?);
    let mut answer = json::job(&info);
    if let Some((what, hint)) = blockers.why_still_skipped(&info).or(blockers.warning_of_forgotten(&info)) {
        answer["warning"] = format!("{what}\n  hint: {hint}").into();
    }
    Ok(answer)
}
