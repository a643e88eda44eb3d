//! The routes for services, their instances and their logs.

use kaon_client::services::{InstanceState, ServiceInfo, Services};
use kaon_client::{Denial, Error, Stream, json, limits};
use serde_json::json;

use super::{ApiResult, tasks};
use crate::query::Query;
use crate::reply::ApiError;

const DEFAULT_TAIL_BYTES: u64 = 64 << 10;

pub fn list(services: &mut Services, query: Query) -> ApiResult {
    query.page(&services.list()?, json::service)
}

pub fn status(services: &mut Services, name: &str, query: Query) -> ApiResult {
    let mut info = services.status(name)?;
    if query.get("limit").is_none() {
        return Ok(json::service_status(&info));
    }
    let (start, limit) = (query.start::<usize>()?.unwrap_or(0), query.limit()?);
    let next = Some(start.saturating_add(limit)).filter(|&next| next < info.members.len());
    info.members = info.members.into_iter().skip(start).take(limit).collect();
    let mut answer = json::service_status(&info);
    answer["next"] = json!(next.map(|next| next.to_string()));
    answer["id"] = info.service.0.into();
    Ok(answer)
}

pub fn instance(services: &mut Services, name: &str, index: &str) -> ApiResult {
    Ok(json::service_status(&with_one_member(services, name, index)?)["members"][0].take())
}

pub fn logs(services: &mut Services, name: &str, index: &str, query: Query) -> ApiResult {
    let most_bytes = query.number("tail_bytes", limits::TAIL_BYTES as u64)?.unwrap_or(DEFAULT_TAIL_BYTES);
    let info = with_one_member(services, name, index)?;
    let (member, mut answer) = (&info.members[0], json!({"lacks": null}));
    for stream in [Stream::Stdout, Stream::Stderr] {
        tasks::add_stream(&mut answer, stream, &[], true);
        // An agent that doesn't answer is waited for only once.
        if answer["lacks"].is_null() {
            match services.log_tail(info.service, &member.agent, member.index, stream, most_bytes as usize) {
                Ok(tail) => tasks::add_stream(&mut answer, stream, &tail.bytes, tail.offset > 0),
                Err(Error::Denied { kind: Denial::NotFound, message }) => answer["lacks"] = message.into(),
                Err(other) => return Err(other.into()),
            }
        }
    }
    Ok(answer)
}

/// During an update an index has two members. This keeps the one that isn't ending, or else the newer.
fn with_one_member(services: &mut Services, name: &str, index: &str) -> Result<ServiceInfo, ApiError> {
    let (index, mut info) = (tasks::parse_index(index)?, services.status(name)?);
    let member =
        info.members.drain(..).filter(|it| it.index == index).max_by_key(|it| {
            (!matches!(it.state, InstanceState::Stopping | InstanceState::Stopped), it.version)
        });
    let missing = || ApiError::not_found(format!("service {name} has no instance {index} on any agent"));
    info.members.push(member.ok_or_else(missing)?);
    Ok(info)
}
