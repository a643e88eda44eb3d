//! When an agent hands its host back. No I/O.
//!
//! It never just leaves, since a lease or a task may be on its way. It asks for no more work, finishes what it has, and
//! goes once the master has stored that nothing is left with it.

use std::time::{Duration, Instant};

/// How long it waits, with nothing else to do, for its services to move or for a master that is away.
const PATIENCE: Duration = Duration::from_secs(60);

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
    /// It asks for no more work, for this reason.
    Retire(&'static str),
    /// It says that it has none.
    AskLeave,
    Leave,
}

/// How far it has got with the master.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Footing {
    #[default]
    NeverJoined,
    CutOff,
    TakesOrders,
    GetsNoOrders,
    AsksLeave,
    HasLeave,
}

#[derive(Default)]
pub(crate) struct Tenure {
    idle_timeout: Option<Duration>,
    /// When it retires at the latest, and why.
    end: Option<(Instant, &'static str)>,
    /// Its load, and since when.
    load: Option<(Load, Instant)>,
    pub is_retiring: bool,
    pub footing: Footing,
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

    /// `may_ask` says whether the master's first shard can be reached.
    pub fn step(&mut self, load: Load, may_ask: bool, now: Instant) -> Step {
        let since = self.load.filter(|(old, _)| *old == load).map_or(now, |(_, since)| since);
        self.load = Some((load, since));
        if self.is_retiring {
            return match (load, self.footing) {
                (Load::Tasks, _) => Step::Stay(None),
                (Load::None, Footing::NeverJoined | Footing::HasLeave) => Step::Leave,
                (Load::None, Footing::GetsNoOrders) if may_ask => {
                    self.footing = Footing::AsksLeave;
                    Step::AskLeave
                }
                _ if now < since + PATIENCE => Step::Stay(Some(since + PATIENCE)),
                _ => Step::Leave,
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

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn work_puts_the_idle_timeout_off_and_a_late_lease_is_still_served() {
        let (mut tenure, start) =
            (Tenure { footing: Footing::TakesOrders, ..Tenure::default() }, Instant::now());
        tenure.set_terms(Terms { idle_timeout: Some(HOUR), lifetime: None }, start);
        let at = |hours| start + HOUR * hours;
        assert_eq!(tenure.step(Load::None, true, at(0)), Step::Stay(Some(at(1))));
        assert_eq!(tenure.step(Load::Services, true, at(1)), Step::Stay(None));
        assert_eq!(tenure.step(Load::None, true, at(2)), Step::Stay(Some(at(3))));
        assert_eq!(tenure.step(Load::None, true, at(3)), Step::Retire("it has been idle"));
        assert_eq!(tenure.step(Load::None, true, at(3)), Step::Stay(Some(at(3) + PATIENCE)));
        tenure.footing = Footing::GetsNoOrders;
        assert_eq!(tenure.step(Load::Tasks, true, at(9)), Step::Stay(None));
        assert_eq!(tenure.step(Load::None, true, at(9)), Step::AskLeave);
        tenure.footing = Footing::HasLeave;
        assert_eq!(tenure.step(Load::None, true, at(9)), Step::Leave);
    }

    #[test]
    fn a_service_with_nowhere_to_go_or_a_master_that_is_away_keeps_it_only_for_a_while() {
        for (load, footing) in [(Load::Services, Footing::GetsNoOrders), (Load::None, Footing::CutOff)] {
            let (mut tenure, start) = (Tenure { footing, ..Tenure::default() }, Instant::now());
            tenure.set_terms(Terms { idle_timeout: None, lifetime: Some(HOUR) }, start);
            assert_eq!(tenure.step(load, true, start), Step::Stay(Some(start + HOUR)));
            assert_eq!(tenure.step(load, true, start + HOUR), Step::Retire("its lifetime is over"));
            assert_eq!(tenure.step(load, true, start + HOUR), Step::Stay(Some(start + HOUR + PATIENCE)));
            assert_eq!(tenure.step(load, true, start + HOUR + PATIENCE), Step::Leave);
        }
    }
}
