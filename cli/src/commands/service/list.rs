//! Services and their instances, as tables and as JSON.

use kaon_client::json;
use kaon_client::services::{Instance, ServiceInfo};

use crate::output::sink::escape_control;
use crate::output::table;

pub fn services(all: &[ServiceInfo], is_json: bool) -> String {
    if is_json {
        return all.iter().map(|info| format!("{}\n", json::service(info))).collect();
    }
    let row = |info: &ServiceInfo| {
        let (state, running) = (info.state.word().into(), format!("{}/{}", info.running, info.instances));
        let (image, command) = (
            escape_control(text(&info.image).unwrap_or("-")),
            format!("{:.60}", escape_control(&info.command)),
        );
        vec![escape_control(&info.name), state, running, info.version.to_string(), image, command]
    };
    table::text(&["NAME", "STATE", "RUNNING", "VERSION", "IMAGE", "COMMAND"], all.iter().map(row))
}

pub fn status(info: &ServiceInfo, is_json: bool) -> String {
    if is_json {
        return format!("{}\n", json::service_status(info));
    }
    let fields = table::fields([
        ("name", Some(info.name.clone())),
        ("state", Some(info.state.word().into())),
        ("running", Some(format!("{} of {}", info.running, info.instances))),
        ("version", Some(info.version.to_string())),
        ("rollback", info.rollback_version.map(|version| format!("to version {version}"))),
        ("needs", Some(info.needs.to_string())),
        ("image", text(&info.image).map(Into::into)),
        ("command", text(&info.command).map(Into::into)),
        ("note", text(&info.note).map(Into::into)),
    ]);
    let row = |it: &Instance| {
        let ports = Vec::from_iter(it.ports.iter().map(u32::to_string)).join(",");
        let (index, version, restarts) =
            (it.index.to_string(), it.version.to_string(), it.restarts.to_string());
        let ports = text(&ports).unwrap_or("-");
        let cells =
            [&index, &version, &it.agent, it.state.word(), ports, it.health.word(), &restarts, &it.message];
        cells.map(escape_control).into()
    };
    let header = ["INDEX", "VERSION", "AGENT", "STATE", "PORTS", "HEALTH", "RESTARTS", "MESSAGE"];
    if info.members.is_empty() {
        fields
    } else {
        fields + "\n" + &table::text(&header, info.members.iter().map(row))
    }
}

fn text(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
