//! The variables that a task gets by default.

use std::sync::Arc;

use kaon_runtime::lease_token::{self, MASTER_VARIABLE, TOKEN_VARIABLE};
use kaon_schema::message::{Credential, Resize};
use kaon_schema::{Bridge, Template, Word};

/// The start of the entry that tells a task how many cpus it has.
pub(super) const THREADS: &[u8] = b"OMP_NUM_THREADS=";

/// Whether an entry of an environment is for the variable of this name.
pub(super) fn sets(entry: &[u8], name: &str) -> bool {
    entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
}

pub(super) fn port_variables(ports: &[u32], bridge: Option<&Bridge>) -> Vec<(String, String)> {
    let Some(first) = ports.first() else { return Vec::new() };
    let all = Vec::from_iter(ports.iter().map(u32::to_string));
    let mut variables = vec![("PORT".into(), first.to_string()), ("PORTS".into(), all.join(","))];
    let mappings = bridge.into_iter().flat_map(|bridge| &bridge.mappings);
    variables
        .extend(mappings.zip(&all).filter_map(|(mapping, port)| Some((mapping.variable()?, port.clone()))));
    variables.extend(all.into_iter().enumerate().map(|(n, port)| (format!("PORT{n}"), port)));
    variables
}

/// Makes the variables with which tasks reach the master as their lease's user.
#[derive(Default)]
pub(crate) struct LeaseVariables {
    /// A lease's next job mostly has the same credential, and signing it would take a fiftieth of a short task.
    last: Option<(Credential, [String; 2])>,
}

impl LeaseVariables {
    /// The tasks of a job that sets the token's variable itself get none.
    pub fn add_to(&mut self, template: &mut Arc<Template>, order: &Resize, agent: &str) {
        let is_set = template.env.iter().any(|entry| sets(&entry.text, TOKEN_VARIABLE));
        if order.credential_key.is_empty() || is_set {
            return;
        }
        let credential = Credential::new(order, agent, template);
        if self.last.as_ref().is_none_or(|(last, _)| *last != credential) {
            self.last = lease_token::sign(credential.clone(), &order.credential_key).map(|token| {
                (
                    credential,
                    [format!("{TOKEN_VARIABLE}={token}"), format!("{MASTER_VARIABLE}={}", order.master)],
                )
            });
        }
        let template = Arc::make_mut(template);
        for entry in self.last.iter().flat_map(|(_, entries)| entries) {
            // An image's variables take the place of inherited ones, which cost a task less.
            if template.container.is_some() {
                template.env.push(Word::literal(entry.as_bytes()));
            } else {
                template.inherited_env.extend_from_slice(entry.as_bytes());
                template.inherited_env.push(0);
            }
        }
    }
}
