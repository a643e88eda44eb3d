//! Says what starting a service would change, without changing it.

use kaon_schema::message::PlanService;

use super::{Service, ServicePlan, Services};
use crate::Error;
use crate::connection::{Bundle, ask};

/// The main effect of a [`ServicePlan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PlannedAction {
    /// There is no such service yet.
    Create,
    /// Its instances would be replaced.
    Update,
    /// Only their number would change.
    Scale,
    /// Nothing would change.
    None,
}

impl PlannedAction {
    /// Its name in JSON.
    pub fn word(self) -> &'static str {
        ["create", "update", "scale", "none"][self as usize]
    }
}

/// The main effect of a plan.
pub fn action(plan: &ServicePlan) -> PlannedAction {
    if plan.version == 0 {
        PlannedAction::Create
    } else if plan.new_version != plan.version || plan.retries_update {
        PlannedAction::Update
    } else if plan.new_instances != plan.instances {
        PlannedAction::Scale
    } else {
        PlannedAction::None
    }
}

impl Services {
    /// Has the master check a service as [`start`](Self::start) would, and says what that would change. The service needs
    /// a command or an image. Files to send are read, and not uploaded.
    pub fn plan(&mut self, service: &Service) -> Result<ServicePlan, Error> {
        let mut apply = service.to_request()?;
        if !service.send.is_empty() {
            Bundle::unsent(&service.send, &self.connection)?.attach_to(&mut apply.template);
        }
        ask!(self, PlanService { apply }, ServicePlan)
    }
}
