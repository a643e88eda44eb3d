//! The output of `kaon service apply --dry-run`.

use kaon_client::json;
use kaon_client::services::{PlannedAction, ServicePlan, action};

use crate::output::table;

pub fn describe(plan: &ServicePlan, is_json: bool) -> String {
    if is_json {
        return format!("{}\n", json::service_plan(plan));
    }
    let change = |old: u32, new: u32| {
        Some(if old == new || plan.version == 0 { new.to_string() } else { format!("{old} -> {new}") })
    };
    let action = match action(plan) {
        PlannedAction::Update if plan.retries_update => "try the halted update again",
        other => other.word(),
    };
    table::fields([
        ("name", Some(plan.name.clone())),
        ("action", Some(action.into())),
        ("version", change(plan.version, plan.new_version)),
        ("instances", change(plan.instances, plan.new_instances)),
        ("changes", (!plan.changes.is_empty()).then(|| plan.changes.join(", "))),
        ("note", (!plan.note.is_empty()).then(|| plan.note.clone())),
    ])
}
