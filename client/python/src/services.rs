//! Services, from the keywords that describe them and as the fields of their status.

use std::path::PathBuf;

use kaon_client::services::{Address, CheckFlags, HEALTH_KEYS, SERVICE_KEYS, Service, ServiceInfo, Services};
use kaon_client::{Options, json};
use pyo3::prelude::*;

use crate::connection::to_python;
use crate::job::{JobKeywords, invalid};
use crate::{interruptibly, to_exception};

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

pub fn address_fields<'py>(py: Python<'py>, addresses: &[Address]) -> PyResult<Bound<'py, PyAny>> {
    to_python(py, &addresses.iter().map(json::service_address).collect())
}

#[pyfunction]
pub fn find_addresses(
    py: Python<'_>,
    access: Option<PathBuf>,
    name: String,
    port_index: usize,
) -> PyResult<Bound<'_, PyAny>> {
    let mut options = Options::default();
    options.access = access;
    let find = move || Services::connect_for_addresses(&options)?.addresses(&name, port_index);
    address_fields(py, &interruptibly(py, find)?.map_err(to_exception)?)
}
