//! The variables that a task gets by default.

use std::sync::Arc;

use kaon_runtime::lease_token::{self, MASTER_VARIABLE, TOKEN_VARIABLE};
use kaon_schema::message::{Credential, Resize};
use kaon_schema::{Template, Word};

/// The start of the entry that tells a task how many cpus it has.
pub(super) const THREADS: &[u8] = b"OMP_NUM_THREADS=";

/// Whether an entry of an environment is for the variable of this name.
pub(super) fn sets(entry: &[u8], name: &str) -> bool {
    entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
}

pub(super) fn port_variables(ports: &[u32]) -> Vec<(String, String)> {
    let Some(first) = ports.first() else { return Vec::new() };
    let all = Vec::from_iter(ports.iter().map(u32::to_string));
    let mut variables = vec![("PORT".into(), first.to_string()), ("PORTS".into(), all.join(","))];
    variables.extend(all.into_iter().enumerate().map(|(n, port)| (format!("PORT{n}"), port)));
    variables
}

/// Lets a template's tasks reach the master as their lease's user. A service's instances can't, and neither can the
/// tasks of a job that sets the token's variable itself.
pub(crate) fn add_lease_variables(template: &mut Arc<Template>, order: &Resize, agent: &str) {
    let is_set = template.env.iter().any(|entry| sets(&entry.text, TOKEN_VARIABLE));
    if order.credential_key.is_empty() || template.service.is_some() || is_set {
        return;
    }
    let Some(token) = lease_token::sign(Credential::new(order, agent, template), &order.credential_key)
    else {
        return;
    };
    let template = Arc::make_mut(template);
    for entry in [format!("{TOKEN_VARIABLE}={token}"), format!("{MASTER_VARIABLE}={}", order.master)] {
        // An image's variables take the place of inherited ones, which cost a task less.
        if template.container.is_some() {
            template.env.push(Word::literal(entry));
        } else {
            template.inherited_env.extend(entry.bytes().chain([0]));
        }
    }
}
