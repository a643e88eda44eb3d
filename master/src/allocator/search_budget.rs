//! How far a pass looks for slots to recall. Such a search can cover the cluster and find nothing, again at every event.
//! So a pass gives up early, and goes further only while no mail waits.

use std::cell::Cell;

/// How many leases or claims each search looks at, in a pass that has mail.
const STEPS: usize = 16;
/// After this many passes in a row that gave up, one doesn't, so that steady mail hides nothing for long.
const MAX_CUT_SHORT: u32 = 1024;

#[derive(Default)]
pub(super) struct SearchBudget {
    steps: usize,
    is_cut_short: Cell<bool>,
    passes_cut_short: u32,
}

impl SearchBudget {
    /// Doubling delays the next mail by no more than the time since the last.
    pub fn begin_pass(&mut self, has_mail: bool) {
        self.passes_cut_short = if self.is_cut_short.take() { self.passes_cut_short + 1 } else { 0 };
        self.steps = if self.passes_cut_short >= MAX_CUT_SHORT {
            usize::MAX
        } else if has_mail {
            STEPS
        } else {
            self.steps.saturating_mul(2).max(STEPS)
        };
    }

    /// Whether a search may go on, after this many steps.
    pub fn allows(&self, steps: usize) -> bool {
        self.is_cut_short.set(self.is_cut_short.get() || steps >= self.steps);
        steps < self.steps
    }

    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short.get()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_search_of_any_length_is_finished_with_or_without_mail() {
        for (has_mail, most_passes) in [(false, 20), (true, MAX_CUT_SHORT + 1)] {
            let mut budget = SearchBudget::default();
            assert!((0..most_passes).any(|_| {
                budget.begin_pass(has_mail);
                budget.allows(1_000_000)
            }));
            assert!(!budget.is_cut_short());
            budget.begin_pass(true);
            assert!(!budget.allows(STEPS) && budget.is_cut_short());
        }
    }
}
