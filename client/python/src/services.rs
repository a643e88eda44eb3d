//! Services, from the keywords that describe them and as the fields of their status.

use kaon_client::services::{CheckFlags, HEALTH_KEYS, Instance, SERVICE_KEYS, Service, ServiceInfo};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::job::{JobKeywords, invalid};

pub fn from_keywords(name: String, keywords: &JobKeywords) -> PyResult<Service> {
    let (mut service, mut checks) = (Service::new(name, [""; 0]), CheckFlags::default());
    keywords.fill(&mut service.spec)?;
    keywords.set_keys(SERVICE_KEYS, &mut service)?;
    keywords.set_keys(HEALTH_KEYS, &mut checks)?;
    service.checks = checks.into_checks().map_err(invalid)?;
    Ok(service)
}

pub fn fields<'py>(py: Python<'py>, info: &ServiceInfo) -> PyResult<Bound<'py, PyDict>> {
    let (fields, members) = (PyDict::new(py), info.members.iter().map(|it| member(py, it)));
    fields.set_item("name", &info.name)?;
    fields.set_item("state", info.state.word())?;
    fields.set_item("version", info.version)?;
    fields.set_item("instances", info.instances)?;
    fields.set_item("running", info.running)?;
    fields.set_item("cpus", info.needs.milli_cpus.0 as f64 / 1000.0)?;
    fields.set_item("mem_bytes", info.needs.mem_bytes)?;
    fields.set_item("image", text(&info.image))?;
    fields.set_item("command", &info.command)?;
    fields.set_item("user", &info.user)?;
    fields.set_item("note", text(&info.note))?;
    fields.set_item("members", members.collect::<PyResult<Vec<_>>>()?)?;
    Ok(fields)
}

fn member<'py>(py: Python<'py>, instance: &Instance) -> PyResult<Bound<'py, PyDict>> {
    let fields = PyDict::new(py);
    fields.set_item("index", instance.index)?;
    fields.set_item("version", instance.version)?;
    fields.set_item("agent", &instance.agent)?;
    fields.set_item("state", instance.state.word())?;
    fields.set_item("ports", &instance.ports)?;
    fields.set_item("health", instance.health.word())?;
    fields.set_item("restarts", instance.restarts)?;
    fields.set_item("message", text(&instance.message))?;
    Ok(fields)
}

fn text(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
