//! Which failures of a registry are worth another try, and when.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant, SystemTime};

use ureq::http::HeaderMap;

use crate::ImageError;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The pauses double, so these take about a minute.
const MAX_RETRIES: u32 = 8;
/// For a host that has never answered, whose name may well be wrong. These take about 4 s.
const MAX_RETRIES_UNCONNECTED: u32 = 4;
/// Where the registry says when to come back.
const MAX_REQUESTED_RETRIES: u32 = 60;

/// A failed request.
pub(super) enum RequestFailure {
    /// Another try would end the same way.
    Final(ImageError),
    /// With the pause that the registry asks for.
    Transient(ImageError, Option<Duration>),
}

impl From<ImageError> for RequestFailure {
    fn from(error: ImageError) -> RequestFailure {
        RequestFailure::Final(error)
    }
}

/// The retries of one request.
pub(super) struct Backoff {
    retry_time: Duration,
    first_failure: Option<Instant>,
    retries: u32,
    requested_retries: u32,
}

impl Backoff {
    /// No retry begins later than `retry_time` after the first failure.
    pub fn new(retry_time: Duration) -> Backoff {
        Backoff { retry_time, first_failure: None, retries: 0, requested_retries: 0 }
    }

    /// Sleeps until the next try, or gives the error if there is to be none.
    pub fn wait(&mut self, failure: RequestFailure, has_answered: bool) -> Result<(), ImageError> {
        match failure {
            RequestFailure::Final(error) => Err(error),
            RequestFailure::Transient(error, asked) => {
                self.pause(asked, has_answered, Instant::now()).map(std::thread::sleep).ok_or(error)
            }
        }
    }

    fn pause(&mut self, asked: Option<Duration>, has_answered: bool, now: Instant) -> Option<Duration> {
        let pause = match asked {
            Some(asked) => {
                self.requested_retries += 1;
                (self.requested_retries <= MAX_REQUESTED_RETRIES).then_some(asked.max(FIRST_PAUSE))?
            }
            None => {
                self.retries += 1;
                let max = if has_answered { MAX_RETRIES } else { MAX_RETRIES_UNCONNECTED };
                (self.retries <= max).then(|| FIRST_PAUSE * (1 << (self.retries - 1)))?
            }
        };
        let left = self.retry_time.saturating_sub(now - *self.first_failure.get_or_insert(now));
        // Agents that failed together come back apart.
        let jitter = (pause / 4000).saturating_mul((RandomState::new().hash_one(now) % 1000) as u32);
        (pause <= left).then(|| pause.saturating_add(jitter))
    }
}

/// Overload, maintenance, or a gateway that can't reach the registry. Those from 520 are Cloudflare's.
pub(super) fn is_transient(status: u16) -> bool {
    matches!(status, 408 | 425 | 429 | 500 | 502..=504 | 507 | 509 | 520..=524 | 529)
}

/// It is a number of seconds, or a date by the server's clock.
pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let header = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(header(name)?).ok();
    header("retry-after")?.parse().ok().map(Duration::from_secs).or_else(|| {
        let now = date("date").unwrap_or_else(SystemTime::now);
        Some(date("retry-after")?.duration_since(now).unwrap_or_default())
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn retries_end_within_their_time_limit_and_never_come_sooner_than_asked(
            asked in prop::option::of(prop_oneof![0..400u64, Just(u64::MAX)]),
            has_answered: bool,
        ) {
            let (retry_time, asked, start) = (Duration::from_secs(300), asked.map(Duration::from_secs), Instant::now());
            let (mut backoff, mut now, mut last) = (Backoff::new(retry_time), start, Duration::ZERO);
            while let Some(pause) = backoff.pause(asked, has_answered, now) {
                prop_assert!(pause >= asked.unwrap_or(last).max(FIRST_PAUSE));
                (now, last) = (now + pause, pause);
            }
            prop_assert!(now - start <= retry_time * 5 / 4);
            prop_assert_eq!(now == start, asked > Some(retry_time));
        }
    }
}
