//! The flags that describe a service.

use std::ffi::OsString;

use bpaf::{Parser, construct};
use kaon_client::services::{CheckFlags, HEALTH_KEYS, SERVICE_KEYS, Service};

use crate::failure::Failure;
use crate::flags::spec::{SpecFlags, common_flags, flags_of};

pub struct ServiceArgs {
    own: SpecFlags<Service>,
    spec: SpecFlags,
    health: SpecFlags<CheckFlags>,
}

pub fn service_args() -> impl Parser<ServiceArgs> {
    let own = flags_of(SERVICE_KEYS).group_help("Instances, restarts and updates:");
    let spec = common_flags();
    let health = flags_of(HEALTH_KEYS).group_help("Health checks, which must all pass:");
    construct!(ServiceArgs { own, spec, health })
}

impl ServiceArgs {
    pub fn into_service(self, name: String, command: Vec<OsString>) -> Result<Service, Failure> {
        let (mut service, mut checks) = (Service::new(name, command), CheckFlags::default());
        self.own.fill(&mut service);
        self.spec.fill(&mut service.spec);
        self.health.fill(&mut checks);
        service.checks = checks.into_checks().map_err(Failure::usage)?;
        service.check().map_err(Failure::usage)?;
        Ok(service)
    }
}
