//! The flags that describe a service.

use std::ffi::OsString;
use std::time::Duration;

use bpaf::Bpaf;
use kaon_client::services::{CheckFlags, Service};

use crate::failure::Failure;
use crate::flags::spec::{SpecFlags, common_flags};
use crate::flags::values;

#[derive(Bpaf)]
pub struct ServiceArgs {
    /// How many to keep running [default: 1, or as many as it has]
    #[bpaf(long, argument::<String>("N"), parse(values::count), optional)]
    instances: Option<u32>,
    #[bpaf(external(common_flags))]
    spec: SpecFlags,
    #[bpaf(external(health_flags))]
    health: HealthFlags,
    #[bpaf(external(restart_flags))]
    restarts: RestartFlags,
}

/// Health checks, which must all pass:
#[derive(Bpaf)]
struct HealthFlags {
    /// GET this path from the instance's own socket on loopback, and pass on a status from 200 to 399
    #[bpaf(long("health-http"), argument("PATH"))]
    http: Option<String>,
    /// Connect to the instance's own socket on loopback
    #[bpaf(long("health-tcp"))]
    tcp: bool,
    /// Run this sh script in the instance's container and environment
    #[bpaf(long("health-command"), argument("SCRIPT"))]
    command: Option<String>,
    /// A fixed port to check, which no other instance on its agent may have [default: the instance's $PORT0]
    #[bpaf(long("health-port"), argument::<String>("N"), parse(values::port), optional)]
    port: Option<u16>,
    /// The time between two checks [default: 5s]
    #[bpaf(long("health-interval"), argument::<String>("TIME"), parse(values::duration), optional)]
    interval: Option<Duration>,
    /// The longest that a check may take [default: 5s]
    #[bpaf(long("health-timeout"), argument::<String>("TIME"), parse(values::duration), optional)]
    timeout: Option<Duration>,
    /// How long a new instance may fail before it first passes [default: 30s]
    #[bpaf(long("health-grace"), argument::<String>("TIME"), parse(values::duration), optional)]
    grace: Option<Duration>,
    /// Restart an instance after N failures in a row [default: 3]
    #[bpaf(long("health-failures"), argument::<String>("N"), parse(values::count), optional)]
    failures: Option<u32>,
}

/// Restarts and updates:
#[derive(Bpaf)]
struct RestartFlags {
    /// The pause before a restart; it doubles with each failure in a row [default: 1s]
    #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
    backoff: Option<Duration>,
    /// The longest pause before a restart [default: 5m]
    #[bpaf(long, argument::<String>("TIME"), parse(values::duration), optional)]
    max_backoff: Option<Duration>,

    /// In an update, stop each old instance before its new one starts, as a fixed port needs
    #[bpaf(long)]
    stop_first: bool,
}

impl ServiceArgs {
    pub fn into_service(self, name: String, command: Vec<OsString>) -> Result<Service, Failure> {
        let Self { instances, spec, health, restarts } = self;
        let mut service = Service::new(name, command);
        spec.fill(&mut service.spec);
        service.instances = instances;
        service.stop_first = restarts.stop_first;
        service.backoff = restarts.backoff.unwrap_or(service.backoff);
        service.max_backoff = restarts.max_backoff.unwrap_or(service.max_backoff);
        let HealthFlags { http, tcp, command, port, interval, timeout, grace, failures } = health;
        let checks = CheckFlags { http, tcp, command, port, interval, timeout, grace, failures };
        service.checks = checks.into_checks().map_err(Failure::usage)?;
        service.check().map_err(Failure::usage)?;
        Ok(service)
    }
}
