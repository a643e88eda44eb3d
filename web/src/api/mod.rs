//! The routes of `/api/v1/`, and one thread's connection to the master.

mod cluster;
mod jobs;
mod results;
mod tasks;

use std::sync::Arc;

use hyper::body::Bytes;
use hyper::{Method, Request};
use kaon_client::Line;
use kaon_client::detached::{JobRef, Jobs};
use kaon_client::services::Services;
use kaon_runtime::http::Bearer;
use kaon_schema::message::Endpoint;
use serde_json::Value;

use crate::query::{self, Query};
use crate::reply::{self, Refusal};
use crate::summary::Summaries;

type Answer = Result<Value, Refusal>;

pub struct Api {
    endpoint: Endpoint,
    summaries: Arc<Summaries>,
    /// The last request's token and connection, for the next with the same token.
    idle: Option<(String, Line)>,
}

impl Api {
    pub fn new(endpoint: Endpoint, summaries: Arc<Summaries>) -> Self {
        Self { endpoint, summaries, idle: None }
    }

    pub fn answer(&mut self, route: &str, request: &Request<Bytes>) -> Answer {
        let Bearer(token) = request.extensions().get().ok_or_else(Refusal::unauthorized)?;
        let parts = Vec::from_iter(route.split('/').map(query::decode));
        let parts = Vec::from_iter(parts.iter().map(String::as_str));
        let query = Query(request.uri().query().unwrap_or_default());
        let changes = matches!(parts[..], ["jobs", _, "cancel" | "retry"]);
        reply::allow(request, if changes { Method::POST } else { Method::GET })?;
        let summaries = self.summaries.clone();
        match parts[..] {
            ["cluster"] => self.with(token, cluster::totals),
            ["agents"] => self.with(token, |jobs| cluster::agents(jobs, query)),
            ["services"] => self.with(token, |services| cluster::services(services, query)),
            ["services", name] => self.with(token, |services: &mut Services| {
                Ok(kaon_client::json::service_status(&services.status(name)?))
            }),
            ["jobs"] => self.with(token, |jobs| jobs::list(jobs, query)),
            ["jobs", job, ref rest @ ..] => {
                self.with(token, |jobs: &mut Jobs| {
                    let Ok(job) = job.parse::<JobRef>();
                    let info = jobs.status(job)?;
                    match *rest {
                        [] => Ok(kaon_client::json::job(&info)),
                        ["tasks"] => query.page(&jobs.running(Some(info.job))?, kaon_client::json::task),
                        ["steps"] => query.page(&jobs.steps(info.job)?, kaon_client::json::job),
                        _ if !info.is_open_to_caller => Err(Refusal::forbidden(format!(
                            "job {} is {}'s; only they or an admin may read or change it",
                            info.job.0, info.user
                        ))),
                        ["cancel"] => Ok(kaon_client::json::job(&jobs.cancel(info.job)?)),
                        ["retry"] => jobs::retry(jobs, info.job, request.body()),
                        ["summary" | "failures" | "results"] if info.steps > 0 => Err(Refusal::invalid(
                            format!("job {} is a graph; ask for those of one of its `steps`", info.job.0),
                        )),
                        ["summary"] => summaries.read(jobs, &info, |summary| Ok(summary.to_json())),
                        ["failures"] => summaries
                            .read(jobs, &info, |summary| query.page(summary.failures(), Value::clone)),
                        ["results"] => results::page(jobs, info.job, query),
                        ["tasks", index] => tasks::status(jobs, info.job, index),
                        ["tasks", index, "logs"] => tasks::logs(jobs, info.job, index),
                        _ => Err(no_route()),
                    }
                })
            }
            _ => Err(no_route()),
        }
    }

    fn with<C: From<Line> + Into<Line>>(&mut self, token: &str, ask: impl Fn(&mut C) -> Answer) -> Answer {
        let idle = self.idle.take().filter(|(last, _)| last == token);
        let is_old = idle.is_some();
        let mut client = C::from(match idle {
            Some((_, line)) => line,
            None => Line::connect_to(self.endpoint.clone(), token.into())?,
        });
        let answer = match ask(&mut client) {
            // The master ends a connection whose token gets another role. The client then dials anew.
            Err(refusal) if is_old && refusal.is_unavailable() => ask(&mut client),
            answer => answer,
        };
        self.idle = Some((token.into(), client.into()));
        answer
    }
}

fn no_route() -> Refusal {
    Refusal::not_found("there is no such route; docs/dashboard.md lists them")
}
