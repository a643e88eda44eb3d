//! What a call may ask for, beyond its pool's settings.

use std::sync::Arc;

use kaon_schema::{Named, limits};
use kaon_values::wire::{CallTarget, CallTerms};

use crate::TaskSpec;
use crate::spec::KEYS;

/// The settings of a pool that one call may change.
const FLAGS: [&str; 6] = ["cpus", "mem", "resource", "on", "timeout", "retries"];

/// An option that can't be used. The message says what to give instead.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadOption(String);

/// The options of calls and actors.
///
/// ```
/// let options = kaon_client::CallOptions::default().with("cpus", 4)?.with("resource", "gpu=0.5")?.returns(2)?;
/// # Ok::<(), kaon_client::BadOption>(())
/// ```
#[derive(Clone, Debug)]
pub struct CallOptions {
    terms: Option<Arc<CallTerms>>,
    pub(super) returns: u32,
    pub(super) may_recompute: bool,
    pub(super) restarts: u32,
    pub(super) context: Option<u64>,
}

impl Default for CallOptions {
    fn default() -> Self {
        Self { terms: None, returns: 1, may_recompute: true, restarts: 0, context: None }
    }
}

impl CallOptions {
    /// Sets `cpus`, `mem`, `resource`, `on`, `timeout` or `retries`, as the flag of `kaon run` takes it. Such calls get
    /// executors of their own. Resources replace the pool's, and conditions in `on` are added to the pool's.
    pub fn with(mut self, flag: &str, value: impl ToString) -> Result<Self, BadOption> {
        let key = KEYS.iter().find(|key| FLAGS.contains(&key.flag) && key.is_named(flag));
        let key = key
            .ok_or_else(|| BadOption(format!("a call has no option {flag}; it has {}", FLAGS.join(", "))))?;
        let (terms, value) = (Arc::make_mut(self.terms.get_or_insert_default()), value.to_string());
        let name_of =
            |value: &str| value.split('=').next().filter(|_| key.flag == "resource").map(str::to_owned);
        terms.retain(|(old, old_value)| {
            old != key.flag || key.flag == "on" || name_of(old_value) != name_of(&value)
        });
        terms.push((key.flag.into(), value));
        apply_terms(terms, &mut TaskSpec::default()).map_err(BadOption)?;
        Ok(self)
    }

    /// Each call returns this many values, which are stored and freed apart.
    pub fn returns(self, returns: u32) -> Result<Self, BadOption> {
        if !(1..=limits::RETURNS).contains(&returns) {
            return Err(BadOption(format!(
                "returns can't be {returns}: give a number from 1 to {}",
                limits::RETURNS
            )));
        }
        Ok(Self { returns, ..self })
    }

    /// Whether a call runs again if its value is lost with an agent. By default it does.
    pub fn recompute(self, may_recompute: bool) -> Self {
        Self { may_recompute, ..self }
    }

    /// How often an actor that is lost starts over. By default it never does.
    pub fn restarts(self, restarts: u32) -> Self {
        Self { restarts, ..self }
    }

    /// Keeps the [`Blob`](crate::Blob) of this number for as long as a call may run, or run again.
    pub fn keeping_blob(self, number: u64) -> Self {
        Self { context: Some(number), ..self }
    }

    pub(crate) fn target(&self) -> CallTarget {
        self.terms.clone().map_or(CallTarget::Pool, CallTarget::Terms)
    }
}

/// Returns a message for the user if a value is wrong.
pub(in crate::calls) fn apply_terms(terms: &CallTerms, spec: &mut TaskSpec) -> Result<(), String> {
    if terms.iter().any(|(flag, _)| flag == "resource") {
        spec.needs.named = Named::NONE;
    }
    for (flag, value) in terms {
        let key = KEYS.iter().find(|key| key.flag == flag && FLAGS.contains(&key.flag));
        let set = key.map_or(Err("no such option"), |key| key.set(spec, value.as_ref()));
        set.map_err(|hint| format!("{flag} can't be {value:?}: {hint}"))?;
    }
    Ok(())
}
