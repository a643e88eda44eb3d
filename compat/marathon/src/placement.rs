//! Where an app's tasks may run.

use serde_json::json;

use super::Service;
use super::fields::JsonFields;

const HINT: &str = "kaon meets UNIQUE, MAX_PER 1 and GROUP_BY on `hostname`; CLUSTER, IS and LIKE with one plain value; \
                    and UNLIKE with plain values between bars";

/// Returns whether each needs an agent of its own.
pub(super) fn read(app: &mut JsonFields<'_>, service: &mut Service) -> bool {
    let roles = [json!("*"), json!(["*"]), json!("slave_public")];
    app.refuse(
        &["role", "acceptedResourceRoles"],
        &roles,
        "kaon has no roles; label the agents, and give a constraint",
    );
    let defaults = [(0, 0), (300, 600)]
        .map(|(inactive, expunge)| json!({"inactiveAfterSeconds": inactive, "expungeAfterSeconds": expunge}));
    app.refuse(
        &["unreachableStrategy"],
        &defaults,
        "a task is replaced once its agent is lost; leave it out",
    );
    let mut one_per_agent = false;
    for (at, words) in app.or("constraints", Vec::<Vec<String>>::new()).iter().enumerate() {
        let words = Vec::from_iter(words.iter().map(String::as_str));
        let is_host = matches!(words.first(), Some(&"hostname" | &"@hostname"));
        let condition = |sign, value: &str| {
            let key = if is_host { "name" } else { words[0] };
            format!("{key}{sign}{}", value.replace("\\.", ".")).parse().ok()
        };
        let conditions = match words[..] {
            [_, "UNIQUE"] | [_, "UNIQUE", ""] | [_, "MAX_PER", "1"] if is_host => {
                one_per_agent = true;
                continue;
            }
            // Every service is spread over the agents.
            [_, "GROUP_BY", ..] if is_host => continue,
            [_, "CLUSTER" | "IS" | "LIKE", value] => condition("=", value).map(|it| vec![it]),
            [_, "UNLIKE", values] => values.split('|').map(|value| condition("!=", value)).collect(),
            _ => None,
        };
        match conditions {
            Some(conditions) => service.on.extend(conditions),
            None => app.reject(&format!("constraints({at})"), HINT),
        }
    }
    one_per_agent
}
