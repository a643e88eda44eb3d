//! A call that waits for calls lends them its slot, and so does a task that has a pool inside it.

use std::time::{Duration, Instant};

/// Slots stay lent this long after a wait, so that the executor which borrows them isn't started anew for each wait.
const LINGER: Duration = Duration::from_millis(250);

/// The slots that are lent of one lease.
#[derive(Default)]
pub(super) struct Loan {
    pub slots: u32,
    /// While fewer wait: when `slots` falls to their number.
    falls_at: Option<Instant>,
}

impl Loan {
    /// Takes the number of slots whose work waits now. Says when to look again.
    pub fn follow(&mut self, waiting: u32, now: Instant) -> Option<Instant> {
        if waiting >= self.slots || *self.falls_at.get_or_insert(now + LINGER) <= now {
            self.slots = waiting;
            self.falls_at = None;
        }
        self.falls_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loan_grows_at_once_and_falls_only_after_a_pause() {
        let (mut loan, now) = (Loan::default(), Instant::now());
        assert_eq!((loan.follow(2, now), loan.slots), (None, 2));
        assert_eq!((loan.follow(1, now), loan.slots), (Some(now + LINGER), 2));
        assert_eq!((loan.follow(1, now + LINGER), loan.slots), (None, 1));
    }
}
