//! The routes of `/api/v1/`. Each request is passed to the master with its own token.

mod cluster;
mod jobs;
mod results;
mod tasks;

use std::sync::Arc;

use hyper::body::Bytes;
use hyper::{Method, Request};
use kaon_client::detached::{JobRef, Jobs};
use kaon_client::services::Services;
use kaon_client::{JobInfo, RetryingConnection, json};
use kaon_runtime::http::BearerToken;
use kaon_schema::message::Endpoint;
use serde_json::Value;

use crate::query::{self, Query};
use crate::reply::{self, ApiError};
use crate::summary::SummaryCache;

type ApiResult = Result<Value, ApiError>;

pub struct Api {
    endpoint: Endpoint,
    summaries: Arc<SummaryCache>,
    /// The last request's token and connection, which the next request with that token reuses.
    idle: Option<(String, RetryingConnection)>,
}

impl Api {
    pub fn new(endpoint: Endpoint, summaries: Arc<SummaryCache>) -> Self {
        Self { endpoint, summaries, idle: None }
    }

    pub fn answer(&mut self, route: &str, request: &Request<Bytes>) -> ApiResult {
        let BearerToken(token) = request.extensions().get().ok_or_else(ApiError::unauthorized)?;
        let parts = Vec::from_iter(route.split('/').map(query::decode));
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        let query = Query(request.uri().query().unwrap_or_default());
        let changes = matches!(parts[..], ["jobs", _, "cancel" | "retry"]);
        reply::allow(request, if changes { Method::POST } else { Method::GET })?;
        let summaries = self.summaries.clone();
        match parts[..] {
            ["cluster"] => self.with_client(token, cluster::totals),
            ["agents"] => self.with_client(token, |jobs| cluster::agents(jobs, query)),
            ["services"] => self.with_client(token, |services| cluster::services(services, query)),
            ["services", name] => self.with_client(token, |services: &mut Services| {
                Ok(json::service_status(&services.status(name)?))
            }),
            ["jobs"] => self.with_client(token, |jobs| jobs::list(jobs, query)),
            ["jobs", job, ref rest @ ..] => self.with_client(token, |jobs: &mut Jobs| {
                let Ok(job) = job.parse::<JobRef>();
                let info = jobs.status(job)?;
                job_route(jobs, &info, rest, request, &summaries)
            }),
            _ => Err(no_route()),
        }
    }

    /// Calls `ask` with a connection that has this token.
    fn with_client<C: From<RetryingConnection> + Into<RetryingConnection>>(
        &mut self,
        token: &str,
        ask: impl Fn(&mut C) -> ApiResult,
    ) -> ApiResult {
        let idle = self.idle.take().filter(|(last, _)| last == token);
        let is_reused = idle.is_some();
        let mut client = C::from(match idle {
            Some((_, line)) => line,
            None => RetryingConnection::connect_to(self.endpoint.clone(), token.into())?,
        });
        let answer = match ask(&mut client) {
            // The master closes a connection when its token's role changes. Asking again reconnects.
            Err(refusal) if is_reused && refusal.is_unavailable() => ask(&mut client),
            answer => answer,
        };
        self.idle = Some((token.into(), client.into()));
        answer
    }
}

/// The routes under `jobs/JOB/`.
fn job_route(
    jobs: &mut Jobs,
    info: &JobInfo,
    route: &[&str],
    request: &Request<Bytes>,
    summaries: &SummaryCache,
) -> ApiResult {
    let (job, query) = (info.job, Query(request.uri().query().unwrap_or_default()));
    match *route {
        [] => Ok(json::job(info)),
        ["tasks"] => query.page(&jobs.running(Some(job))?, json::task),
        ["steps"] => query.page(&jobs.steps(job)?, json::job),
        // Anyone may list the above. The rest is for the job's owner.
        _ if !info.is_open_to_caller => Err(ApiError::forbidden(format!(
            "job {} is {}'s; only they or an admin may read or change it",
            job.0, info.user
        ))),
        ["cancel"] => Ok(json::job(&jobs.cancel(job)?)),
        ["retry"] => jobs::retry(jobs, job, request.body()),
        ["summary" | "failures" | "results"] if info.steps > 0 => {
            Err(ApiError::invalid(format!("job {} is a graph; ask for those of one of its `steps`", job.0)))
        }
        ["summary"] => summaries.read(jobs, info, |summary| Ok(summary.to_json())),
        ["failures"] => summaries.read(jobs, info, |summary| query.page(summary.failures(), Value::clone)),
        ["results"] => results::page(jobs, job, query),
        ["tasks", index] => tasks::status(jobs, job, index),
        ["tasks", index, "logs"] => tasks::logs(jobs, job, index),
        _ => Err(no_route()),
    }
}

fn no_route() -> ApiError {
    ApiError::not_found("there is no such route; docs/reference/http-api.md lists them")
}
