//! Listing, making, changing and removing apps.

use hyper::header::{HeaderValue, LOCATION};
use hyper::{Method, StatusCode};
use kaon_client::services::marathon::{BadApp, service_name};
use kaon_client::services::{Service, ServiceInfo, ServiceVersion};
use serde_json::{Map, Value, json};

use super::{Answer, Call, Refusal, check_owner, json_response, ok, shown};

/// Two ways to say one thing. An update that gives either drops both.
const ALTERNATIVES: [[&str; 2]; 2] = [["cmd", "args"], ["ports", "portDefinitions"]];

pub(super) fn list(call: &mut Call<'_>) -> Answer {
    let embeds_tasks = call.parameters("embed").any(|it| matches!(&*it, "apps.tasks" | "app.tasks"));
    let mut apps = Vec::from_iter(call.all_apps()?.iter().map(|info| shown::app(info, embeds_tasks)));
    for key in ["id", "cmd"] {
        for part in call.parameters(key).map(|it| it.to_lowercase()) {
            apps.retain(|app| app[key].as_str().is_some_and(|text| text.to_lowercase().contains(&part)));
        }
    }
    for selectors in call.parameters("label") {
        if selectors.contains('(') {
            return Err(
                BadApp::at("/label", "select by KEY, KEY==VALUE or KEY!=VALUE, with commas between").into()
            );
        }
        apps.retain(|app| selectors.split(',').all(|selector| selects(selector, &app["labels"])));
    }
    ok(json!({"apps": apps}))
}

fn selects(selector: &str, labels: &Value) -> bool {
    let label = |key: &str| labels.get(key.trim());
    match (selector.split_once("=="), selector.split_once("!=")) {
        (Some((key, value)), _) => label(key).is_some_and(|it| it == value.trim()),
        (_, Some((key, value))) => label(key).is_some_and(|it| it != value.trim()),
        _ => label(selector).is_some(),
    }
}

pub(super) fn create(call: &mut Call<'_>) -> Answer {
    let app: Map<_, _> = call.body()?;
    let id = app.get("id").and_then(Value::as_str).unwrap_or_default().to_owned();
    let service = Service::from_app(app)?;
    if call.find(&id)?.is_some() {
        let message = format!("an app has the id {id} already; change it with PUT, or choose another");
        return Err(Refusal::new(StatusCode::CONFLICT, message));
    }
    let info = call.services.start(&service)?;
    let mut response = json_response(StatusCode::CREATED, &shown::app(&info, true));
    let location = HeaderValue::try_from(format!("/v2/apps{}", shown::id(&info)));
    response.headers_mut().extend(location.map(|it| (LOCATION, it)));
    Ok(response)
}

pub(super) fn update(call: &mut Call<'_>, id: &str) -> Answer {
    let (service, status) = updated(call, id, call.body()?)?;
    Ok(json_response(status, &shown::receipt(&call.services.start(&service)?)))
}

/// All are checked before any is changed.
pub(super) fn update_many(call: &mut Call<'_>) -> Answer {
    let mut services = Vec::new();
    for change in call.body::<Vec<Map<_, _>>>()? {
        let id = change.get("id").and_then(Value::as_str).unwrap_or_default().to_owned();
        services.push(updated(call, &id, change)?.0);
    }
    let infos = services.iter().map(|it| call.services.start(it)).collect::<Result<Vec<_>, _>>()?;
    ok(shown::receipt(infos.last().ok_or_else(|| BadApp::at("/", "list at least one app"))?))
}

pub(super) fn restart(call: &mut Call<'_>, id: &str) -> Answer {
    let info = call.app(id)?;
    call.check_change(&info)?;
    ok(shown::receipt(&call.services.restart(&info.name)?))
}

pub(super) fn delete(call: &mut Call<'_>, id: &str) -> Answer {
    let info = call.app(id)?;
    call.check_change(&info)?;
    call.services.remove(&info.name)?;
    ok(shown::receipt(&ServiceInfo { instances: 0, ..info }))
}

pub(super) fn version_named<'a>(info: &'a ServiceInfo, name: &str) -> Result<&'a ServiceVersion, Refusal> {
    info.versions.iter().find(|it| shown::version(it) == name).ok_or_else(|| {
        let id = shown::id(info);
        let message =
            format!("app {id} has no version {name:.40}; kaon keeps only the newest and the last good one");
        Refusal::new(StatusCode::NOT_FOUND, message)
    })
}

/// What to start for a change, and the status that says whether it is new.
fn updated(
    call: &mut Call<'_>,
    id: &str,
    mut change: Map<String, Value>,
) -> Result<(Service, StatusCode), Refusal> {
    let name = service_name(id)?;
    change.retain(|_, value| !value.is_null());
    if change.remove("id").is_some_and(|it| it.as_str().map(service_name) != Some(Ok(name.clone()))) {
        return Err(BadApp::at("/id", "it differs from the id in the path; leave it out").into());
    }
    let whole = |mut app: Map<_, _>| {
        app.insert("id".into(), id.into());
        Service::from_app(app)
    };
    let info = match call.find(id)? {
        Some(info) => info,
        None if call.request.method() == Method::PATCH => return Err(Refusal::no_app(id)),
        None => return Ok((whole(change)?, StatusCode::CREATED)),
    };
    check_owner(&info)?;
    let only = |key| change.get(key).filter(|_| change.len() == 1);
    let service = if call.flag("partialUpdate")? == Some(false) {
        whole(change)?
    } else if let Some(count) = only("instances").and_then(|it| it.as_u64()?.try_into().ok()) {
        let mut scaled = Service::new(name, [""; 0]);
        scaled.instances = Some(count);
        scaled
    } else if let Some(version) = only("version").and_then(Value::as_str) {
        whole(stored(Some(version_named(&info, version)?))?)?
    } else {
        whole(merged(stored(info.versions.last())?, change))?
    };
    call.check_change(&info).map(|()| (service, StatusCode::OK))
}

fn stored(version: Option<&ServiceVersion>) -> Result<Map<String, Value>, Refusal> {
    let cure = "this service was not made from an app; send only `instances`, or a whole app with ?partialUpdate=false";
    version.and_then(shown::stored).ok_or_else(|| Refusal::new(StatusCode::CONFLICT, cure))
}

fn merged(mut app: Map<String, Value>, mut change: Map<String, Value>) -> Map<String, Value> {
    for keys in ALTERNATIVES {
        // A client that sends every field has empty lists for those that it wasn't given.
        change.retain(|key, value| !keys.contains(&&**key) || *value != json!([]));
        if keys.iter().any(|key| change.contains_key(*key)) {
            app.retain(|key, _| !keys.contains(&&**key));
        }
    }
    app.extend(change);
    app
}
