//! Listing tasks, and killing them.

use std::collections::BTreeSet;

use hyper::StatusCode;
use kaon_client::services::marathon::BadApp;
use kaon_client::services::{Instance, InstanceState, ServiceInfo};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, Call, Refusal, check_owner, ok, shown};

/// An app, and those of its tasks that are to end.
type Victims<'a> = (&'a ServiceInfo, Vec<&'a Instance>);

pub(super) fn list_all(call: &mut Call<'_>) -> Answer {
    let states = Vec::from_iter(call.parameters("status").map(|it| format!("TASK_{}", it.to_uppercase())));
    let mut tasks = Vec::from_iter(call.all_apps()?.iter().flat_map(shown::tasks));
    tasks.retain(|task| states.is_empty() || states.iter().any(|state| task["state"] == **state));
    ok(json!({"tasks": tasks}))
}

pub(super) fn kill_all(call: &mut Call<'_>, id: &str) -> Answer {
    let (info, host) = (call.app(id)?, call.parameters("host").find(|host| host != "*"));
    let members = shown::members(&info).filter(|it| host.as_ref().is_none_or(|host| *host == it.agent));
    kill(call, &[(&info, members.collect())], |tasks| json!({"tasks": tasks}))
}

pub(super) fn kill_one(call: &mut Call<'_>, id: &str, task: &str) -> Answer {
    let info = call.app(id)?;
    let member =
        shown::members(&info).find(|it| shown::task_id(&info, it) == task).ok_or_else(|| no_task(task))?;
    kill(call, &[(&info, vec![member])], |tasks| json!({"task": tasks[0]}))
}

pub(super) fn kill_listed(call: &mut Call<'_>) -> Answer {
    #[derive(Deserialize)]
    struct Listed {
        ids: BTreeSet<String>,
    }

    let (Listed { mut ids }, apps) = (call.body()?, call.all_apps()?);
    let listed = |info| {
        (info, Vec::from_iter(shown::members(info).filter(|it| ids.remove(&shown::task_id(info, it)))))
    };
    let victims = Vec::from_iter(apps.iter().map(listed).filter(|(_, members)| !members.is_empty()));
    match ids.first() {
        Some(unknown) => Err(no_task(unknown)),
        None => kill(call, &victims, |tasks| json!({"tasks": tasks})),
    }
}

/// All are checked before any is killed. No task has a volume of its own, so `wipe` has nothing to do.
fn kill(call: &mut Call<'_>, victims: &[Victims<'_>], body: fn(Value) -> Value) -> Answer {
    victims.iter().try_for_each(|(info, _)| check_owner(info))?;
    if call.flag("scale")? == Some(true) {
        let counts = victims.iter().map(|it| call.check_change(it.0).and_then(|()| count_without(it)));
        let mut receipt = body(json!([]));
        for ((info, _), count) in victims.iter().zip(counts.collect::<Result<Vec<_>, _>>()?) {
            receipt = shown::receipt(&call.services.scale(&info.name, count)?);
        }
        return ok(receipt);
    }
    for (info, members) in victims {
        call.services.end_runs(&info.name, members)?;
    }
    ok(body(
        victims.iter().flat_map(|(info, members)| members.iter().map(|it| shown::task(info, it))).collect(),
    ))
}

/// A service scales down from its highest index, which must take no task but these.
fn count_without((info, victims): &Victims<'_>) -> Result<u32, Refusal> {
    let indexes = BTreeSet::from_iter(victims.iter().map(|it| it.index));
    let count = indexes.first().map_or(info.instances, |&lowest| lowest.min(info.instances.into()) as u32);
    let is_spared = |it: &&Instance| it.state != InstanceState::Stopping && !indexes.contains(&it.index);
    match shown::members(info).filter(is_spared).last().filter(|it| it.index >= count.into()) {
        Some(highest) => {
            let task = shown::task_id(info, highest);
            let cure =
                format!("an app scales down from its last task, {task}; kill that one, or don't scale");
            Err(BadApp::at("/scale", cure).into())
        }
        None => Ok(count),
    }
}

fn no_task(id: &str) -> Refusal {
    Refusal::new(StatusCode::NOT_FOUND, format!("no task has the id {id:.400}"))
}
