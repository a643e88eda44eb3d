//! When an agent hands its host back. No I/O.
//!
//! It never just leaves, since a lease may be on its way. It asks to retire, and goes once the master has said that
//! no more will come and the last has ended.

use std::time::{Duration, Instant};

/// How long services have to move, once nothing else runs.
const MOVING_TIME: Duration = Duration::from_secs(60);

/// How long an agent stays.
#[derive(Clone, Copy, Debug, Default)]
pub struct Terms {
    /// It retires after this long without a lease.
    pub idle_timeout: Option<Duration>,
    /// It retires at this age.
    pub lifetime: Option<Duration>,
}

/// What an agent has to finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Load {
    None,
    Services,
    /// Also results that are not stored yet.
    Tasks,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// With the time to look again.
    Stay(Option<Instant>),
    /// For this reason.
    Retire(&'static str),
    Leave,
}

#[derive(Default)]
pub(crate) struct Tenure {
    idle_timeout: Option<Duration>,
    /// When it retires at the latest, and why.
    end: Option<(Instant, &'static str)>,
    /// Its load, and since when.
    load: Option<(Load, Instant)>,
    pub is_retiring: bool,
    /// Whether a master may still order slots.
    pub expects_orders: bool,
}

impl Tenure {
    pub fn set_terms(&mut self, Terms { idle_timeout, lifetime }: Terms, now: Instant) {
        self.idle_timeout = idle_timeout;
        self.end = lifetime.and_then(|it| now.checked_add(it)).map(|end| (end, "its lifetime is over"));
    }

    pub fn cut_short(&mut self, now: Instant) {
        self.end = Some((now, "it was asked to"));
    }

    /// Whether [`Self::step`] has anything to weigh.
    pub fn is_limited(&self) -> bool {
        self.idle_timeout.is_some() || self.end.is_some()
    }

    pub fn step(&mut self, load: Load, now: Instant) -> Step {
        let since = self.load.filter(|(old, _)| *old == load).map_or(now, |(_, since)| since);
        self.load = Some((load, since));
        if self.is_retiring {
            return match load {
                _ if self.expects_orders => Step::Stay(None),
                Load::Tasks => Step::Stay(None),
                Load::Services if now < since + MOVING_TIME => Step::Stay(Some(since + MOVING_TIME)),
                Load::Services | Load::None => Step::Leave,
            };
        }
        let idle_end = self.idle_timeout.filter(|_| load == Load::None).and_then(|it| since.checked_add(it));
        match idle_end.map(|end| (end, "it has been idle")).into_iter().chain(self.end).min() {
            Some((end, why)) if end <= now => {
                (self.is_retiring, self.load) = (true, None);
                Step::Retire(why)
            }
            later => Step::Stay(later.map(|(end, _)| end)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn work_puts_the_idle_timeout_off_and_a_late_lease_is_still_served() {
        let (mut tenure, start) = (Tenure { expects_orders: true, ..Tenure::default() }, Instant::now());
        tenure.set_terms(Terms { idle_timeout: Some(MINUTE), lifetime: None }, start);
        assert_eq!(tenure.step(Load::None, start), Step::Stay(Some(start + MINUTE)));
        assert_eq!(tenure.step(Load::Services, start + MINUTE), Step::Stay(None));
        assert_eq!(tenure.step(Load::None, start + MINUTE * 2), Step::Stay(Some(start + MINUTE * 3)));
        assert_eq!(tenure.step(Load::None, start + MINUTE * 3), Step::Retire("it has been idle"));
        assert_eq!(tenure.step(Load::None, start + MINUTE * 4), Step::Stay(None));
        tenure.expects_orders = false;
        assert_eq!(tenure.step(Load::Tasks, start + MINUTE * 99), Step::Stay(None));
        assert_eq!(tenure.step(Load::None, start + MINUTE * 99), Step::Leave);
    }

    #[test]
    fn a_service_with_nowhere_to_go_keeps_it_only_for_a_while() {
        let (mut tenure, start) = (Tenure::default(), Instant::now());
        tenure.set_terms(Terms { idle_timeout: None, lifetime: Some(MINUTE * 9) }, start);
        assert_eq!(tenure.step(Load::Services, start), Step::Stay(Some(start + MINUTE * 9)));
        let end = start + MINUTE * 9;
        assert_eq!(tenure.step(Load::Services, end), Step::Retire("its lifetime is over"));
        assert_eq!(tenure.step(Load::Services, end), Step::Stay(Some(end + MOVING_TIME)));
        assert_eq!(tenure.step(Load::Services, end + MOVING_TIME), Step::Leave);
    }
}
