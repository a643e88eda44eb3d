//! Services, from the keywords that describe them and as the fields of their status.

use std::time::Duration;

use kaon_client::services::{CheckFlags, Instance, Service, ServiceInfo};
use kaon_client::values;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::job::{JobKeywords, invalid, parse};

/// `kaon._flags.ServiceFlags`.
#[derive(FromPyObject)]
pub struct ServiceFlags {
    name: String,
    launch: JobKeywords,
    instances: Option<u32>,
    health_http: Option<String>,
    health_tcp: bool,
    health_command: Option<String>,
    health_port: Option<u16>,
    health_interval: Option<String>,
    health_timeout: Option<String>,
    health_grace: Option<String>,
    health_failures: Option<u32>,
    backoff: Option<String>,
    max_backoff: Option<String>,

    stop_first: bool,
}

impl ServiceFlags {
    pub fn into_service(self) -> PyResult<Service> {
        let mut service = Service::new(self.name, [""; 0]);
        self.launch.fill(&mut service.spec)?;
        service.instances = self.instances;
        service.stop_first = self.stop_first;
        service.backoff = time("backoff", self.backoff)?.unwrap_or(service.backoff);
        service.max_backoff = time("max_backoff", self.max_backoff)?.unwrap_or(service.max_backoff);

        let checks = CheckFlags {
            http: self.health_http,
            tcp: self.health_tcp,
            command: self.health_command,
            port: self.health_port,
            interval: time("health_interval", self.health_interval)?,
            timeout: time("health_timeout", self.health_timeout)?,
            grace: time("health_grace", self.health_grace)?,
            failures: self.health_failures,
        };
        service.checks = checks.into_checks().map_err(invalid)?;
        Ok(service)
    }
}

fn time(keyword: &str, text: Option<String>) -> PyResult<Option<Duration>> {
    text.map(|text| parse(keyword, text, values::duration)).transpose()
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
