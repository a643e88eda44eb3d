//! When to tell a client why its job has got no slot.

use std::time::{Duration, Instant};

use kaon_schema::JobId;
use kaon_schema::message::{Notice, Reason};

/// How long a job waits before its client is told why.
const NOTABLE_WAIT: Duration = Duration::from_secs(1);

/// A client is told once for each job.
#[derive(Clone, Copy, Default)]
pub(crate) enum WaitNotice {
    #[default]
    NotWaiting,
    Due(Instant),
    Told,
}

impl WaitNotice {
    /// Returns whether to ask the allocator for the reason now. If it has none, it is asked again later.
    pub fn step(&mut self, is_waiting: bool, now: Instant) -> bool {
        let is_due = is_waiting && self.deadline().is_some_and(|due| due <= now);
        match *self {
            Self::Told => {}
            _ if !is_waiting => *self = Self::NotWaiting,
            Self::Due(_) if !is_due => {}
            _ => *self = Self::Due(now + NOTABLE_WAIT),
        }
        is_due
    }

    pub fn deadline(&self) -> Option<Instant> {
        if let Self::Due(due) = *self { Some(due) } else { None }
    }

    /// The words for the client, unless the wait has ended meanwhile.
    pub fn on_reason(&mut self, job: JobId, reason: &Reason) -> Option<Notice> {
        self.deadline()?;
        *self = Self::Told;
        Some(Notice {
            job,
            message: format!("job {} waits, because {}; {}", job.0, reason.message, reason.cure),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_is_told_once_and_only_of_an_unbroken_wait() {
        let (mut notice, start, reason) = (WaitNotice::default(), Instant::now(), Reason::default());
        let at = |halves: u32| start + NOTABLE_WAIT / 2 * halves;
        let asked = [(true, 0), (false, 1), (true, 2), (true, 3), (true, 4)]
            .map(|(waits, t)| notice.step(waits, at(t)));
        assert_eq!(asked, [false, false, false, false, true]);
        assert!(notice.on_reason(JobId(1), &reason).is_some());
        assert!(!notice.step(true, at(9)) && notice.on_reason(JobId(1), &reason).is_none());
    }
}
