//! Services, from the keywords that describe them and as the fields of their status.

use kaon_client::json;
use kaon_client::services::{CheckFlags, HEALTH_KEYS, SERVICE_KEYS, Service, ServiceInfo};
use pyo3::prelude::*;

use crate::connection::to_python;
use crate::job::{JobKeywords, invalid};

pub fn from_keywords(name: String, keywords: &JobKeywords) -> PyResult<Service> {
    let (mut service, mut checks) = (Service::new(name, [""; 0]), CheckFlags::default());
    keywords.fill(&mut service.spec)?;
    keywords.set_keys(SERVICE_KEYS, &mut service)?;
    keywords.set_keys(HEALTH_KEYS, &mut checks)?;
    service.checks = checks.into_checks().map_err(invalid)?;
    Ok(service)
}

pub fn fields<'py>(py: Python<'py>, info: &ServiceInfo) -> PyResult<Bound<'py, PyAny>> {
    let mut status = json::service_status(info);
    // JSON has whole cpus as an integer.
    status["cpus"] = status["cpus"].as_f64().into();
    to_python(py, &status)
}
