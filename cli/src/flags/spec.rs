//! Makes a flag of each of the client's [`KEYS`], so that a task's settings are listed in one place.

use std::ffi::OsString;

use bpaf::{Parser, construct};
use kaon_client::TaskSpec;
use kaon_client::spec::{KEYS, KeyScope, SpecKey, ValueType};

/// The flags of a spec that were given, each with its value. All of them are known to be valid together.
pub struct SpecFlags(Vec<(&'static SpecKey, OsString)>);

impl SpecFlags {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sets them in a spec that has its defaults.
    pub fn fill(&self, spec: &mut TaskSpec) {
        self.try_fill(spec).expect("the parser has tried these values");
    }

    fn try_fill(&self, spec: &mut TaskSpec) -> Result<(), &'static str> {
        self.0.iter().try_for_each(|(key, value)| key.set(spec, value))
    }

    fn checked(self) -> Result<Self, &'static str> {
        self.try_fill(&mut TaskSpec::default())?;
        Ok(self)
    }

    fn join((mut first, second): (Self, Self)) -> Self {
        first.0.extend(second.0);
        first
    }
}

/// The flags that jobs and services share.
pub fn common_flags() -> impl Parser<SpecFlags> {
    flags_of(KeyScope::JobsAndServices).group_help("What each one gets:")
}

/// Those, and the flags that only a job has.
pub fn job_flags() -> impl Parser<SpecFlags> {
    let job_only = flags_of(KeyScope::Jobs).group_help("How they run:");
    construct!(common_flags(), job_only).map(SpecFlags::join)
}

fn flags_of(scope: KeyScope) -> impl Parser<SpecFlags> {
    all_of(&Vec::from_iter(KEYS.iter().filter(|key| key.scope == scope))).parse(SpecFlags::checked)
}

/// Joins by halves, because bpaf copies the help of both sides at each join.
fn all_of(keys: &[&'static SpecKey]) -> Box<dyn Parser<SpecFlags>> {
    if let [key] = keys {
        return flag(key);
    }
    let (first, second) = keys.split_at(keys.len() / 2);
    let (first, second) = (all_of(first), all_of(second));
    construct!(first, second).map(SpecFlags::join).boxed()
}

fn flag(key: &'static SpecKey) -> Box<dyn Parser<SpecFlags>> {
    let mut name = bpaf::long(key.flag).help(key.help);
    if let Some(letter) = key.short {
        name = name.short(letter);
    }
    if key.value_type == ValueType::Switch {
        let given = move |is_on| SpecFlags(if is_on { vec![(key, OsString::new())] } else { Vec::new() });
        return name.switch().map(given).boxed();
    }
    // Each value is tried here, where bpaf can still quote it in the error.
    let value = name
        .argument::<OsString>(key.metavar)
        .parse(move |value| key.set(&mut TaskSpec::default(), &value).map(|()| (key, value)));
    if key.value_type.is_repeatable() {
        value.many().map(SpecFlags).boxed()
    } else {
        value.optional().map(|given| SpecFlags(Vec::from_iter(given))).boxed()
    }
}
