//! Makes a flag of each key in one of the client's tables, such as [`KEYS`], so that a setting is listed in one place.

use std::ffi::OsString;

use bpaf::{Parser, construct};
use kaon_client::TaskSpec;
use kaon_client::spec::{KEYS, KeyScope, SpecKey, ValueType};

/// The flags of a `T` that were given, each with its value. All of them are known to be valid together.
pub struct SpecFlags<T: 'static = TaskSpec>(Vec<(&'static SpecKey<T>, OsString)>);

impl<T: Default> SpecFlags<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Sets them in a `T` that has its defaults.
    pub fn fill(&self, target: &mut T) {
        self.try_fill(target).expect("the parser has tried these values");
    }

    fn try_fill(&self, target: &mut T) -> Result<(), &'static str> {
        self.0.iter().try_for_each(|(key, value)| key.set(target, value))
    }

    fn checked(self) -> Result<Self, &'static str> {
        self.try_fill(&mut T::default())?;
        Ok(self)
    }

    fn join((mut first, second): (Self, Self)) -> Self {
        first.0.extend(second.0);
        first
    }
}

/// The flags that jobs and services share.
pub fn common_flags() -> impl Parser<SpecFlags> {
    flags_of(KEYS.iter().filter(|key| key.scope == KeyScope::JobsAndServices))
        .group_help("What each one gets:")
}

/// Those, and the flags that only a job has.
pub fn job_flags() -> impl Parser<SpecFlags> {
    let job_only =
        flags_of(KEYS.iter().filter(|key| key.scope == KeyScope::Jobs)).group_help("How they run:");
    construct!(common_flags(), job_only).map(SpecFlags::join)
}

pub fn flags_of<T: Default + 'static>(
    keys: impl IntoIterator<Item = &'static SpecKey<T>>,
) -> impl Parser<SpecFlags<T>> {
    all_of(&Vec::from_iter(keys)).parse(SpecFlags::checked)
}

/// Joins by halves, because bpaf copies the help of both sides at each join.
fn all_of<T: Default>(keys: &[&'static SpecKey<T>]) -> Box<dyn Parser<SpecFlags<T>>> {
    if let [key] = keys {
        return flag(key);
    }
    let (first, second) = keys.split_at(keys.len() / 2);
    let (first, second) = (all_of(first), all_of(second));
    construct!(first, second).map(SpecFlags::join).boxed()
}

fn flag<T: Default>(key: &'static SpecKey<T>) -> Box<dyn Parser<SpecFlags<T>>> {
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
        .parse(move |value| key.set(&mut T::default(), &value).map(|()| (key, value)));
    if key.value_type.is_repeatable() {
        value.many().map(SpecFlags).boxed()
    } else {
        value.optional().map(|given| SpecFlags(Vec::from_iter(given))).boxed()
    }
}
