//! Waits for a master to replace the one that a run has lost, and has that one accept the job again.

use std::time::{Duration, Instant};

use kaon_runtime::{GREETING_TIMEOUT, Link, LinkError};
use kaon_schema::Message;
use kaon_schema::message::{Accepted, Submit};

use crate::connection::MASTER_TIMEOUT;
use crate::{Client, Error};

const REDIAL_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Outage {
    since: Instant,
    next_dial: Instant,
    cause: String,
}

impl Outage {
    /// Gives the error back if no master will take the job.
    pub fn begin(cause: LinkError, client: &Client) -> Result<Self, Error> {
        let (words, error) = (cause.to_string(), Error::Link(cause));
        if client.connector.is_worth_redialing(&error) { Ok(Self::of(words)) } else { Err(error) }
    }

    fn of(cause: String) -> Self {
        let now = Instant::now();
        Self { since: now, next_dial: now, cause }
    }

    pub fn notice(&self) -> String {
        format!(
            "lost the master: {}; running tasks go on, and the job resumes when a master is back",
            self.cause
        )
    }

    /// Dials once, unless the deadline comes first. Returns the new master's answer, if there is one.
    pub fn try_to_resume(
        &mut self,
        client: &mut Client,
        submit: impl FnOnce() -> Submit,
        deadline: Option<Instant>,
    ) -> Result<Option<Accepted>, Error> {
        let until = deadline.map_or(self.next_dial, |deadline| deadline.min(self.next_dial));
        std::thread::sleep(until.saturating_duration_since(Instant::now()));
        if until < self.next_dial {
            return Ok(None);
        }
        match client.redial().and_then(|()| {
            Ok(submit_to(&mut client.link, submit(), Some(Instant::now() + GREETING_TIMEOUT))?)
        }) {
            Ok(accepted) => Ok(Some(accepted)),
            Err(error @ (Error::Link(_) | Error::Unreachable { .. }))
                if client.connector.is_worth_redialing(&error) =>
            {
                if self.since.elapsed() >= MASTER_TIMEOUT {
                    return Err(
                        LinkError::Dropped(format!("{}, and it has not come back", self.cause)).into()
                    );
                }
                self.next_dial = Instant::now() + REDIAL_PAUSE;
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}

pub(super) fn submit_to(
    master: &mut Link,
    submit: Submit,
    deadline: Option<Instant>,
) -> Result<Accepted, LinkError> {
    master.send(submit);
    loop {
        // Anything else is about a run that was dropped.
        if let Message::Accepted(accepted) = master.receive(deadline)? {
            return Ok(accepted);
        }
    }
}
