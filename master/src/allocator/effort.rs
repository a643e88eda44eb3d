//! How far a pass looks for slots to recall. Such a search can cover the cluster and find nothing, again at every event.
//! So a pass gives up early, and goes further only while no mail waits.

use std::cell::Cell;

/// How many leases or claims each search looks at, in a pass that has mail.
const LOOKS: usize = 16;
/// After this many passes in a row that gave up, one doesn't, so that steady mail hides nothing for long.
const MOST_CUT_SHORT: u32 = 1024;

#[derive(Default)]
pub(super) struct Effort {
    looks: usize,
    is_cut_short: Cell<bool>,
    passes_cut_short: u32,
}

impl Effort {
    /// Doubling delays the next mail by no more than the time since the last.
    pub fn begin_pass(&mut self, has_news: bool) {
        self.passes_cut_short = if self.is_cut_short.take() { self.passes_cut_short + 1 } else { 0 };
        self.looks = match () {
            () if self.passes_cut_short >= MOST_CUT_SHORT => usize::MAX,
            () if has_news => LOOKS,
            () => self.looks.saturating_mul(2).max(LOOKS),
        };
    }

    /// Whether a search may go on, once it has had this many looks.
    pub fn allows(&self, looks: usize) -> bool {
        self.is_cut_short.set(self.is_cut_short.get() || looks >= self.looks);
        looks < self.looks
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
        for (has_news, most_passes) in [(false, 20), (true, MOST_CUT_SHORT + 1)] {
            let mut effort = Effort::default();
            assert!((0..most_passes).any(|_| {
                effort.begin_pass(has_news);
                effort.allows(1_000_000)
            }));
            assert!(!effort.is_cut_short());
            effort.begin_pass(true);
            assert!(!effort.allows(LOOKS) && effort.is_cut_short());
        }
    }
}
