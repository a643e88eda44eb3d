//! A connection to the master's store that outlasts the master: a request that gets no answer is sent again.

use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::{Message, STORE_SHARD};

use crate::Error;
use crate::client::Door;

/// The longest that a request goes without a [`Pause`].
const SLICE: Duration = Duration::from_millis(100);
/// How long the master has to answer, before it is dialed anew.
const ANSWER_TIME: Duration = Duration::from_secs(30);

/// Why a request is taking a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pause {
    /// The answer has not come yet.
    Waiting,
    /// The master has been away for this long.
    Redialing(Duration),
}

pub(super) type Hook = Box<dyn FnMut(Pause) -> bool + Send>;

pub(super) struct Line {
    door: Door,
    /// Absent after a failure, when an answer may still be on its way.
    link: Option<Link>,
    pub patience: Duration,
    pub hook: Hook,
}

impl Line {
    pub fn open(door: Door) -> Result<Self, Error> {
        let link = Some(door.dial(STORE_SHARD)?);
        Ok(Self { door, link, patience: Duration::from_secs(60), hook: Box::new(|_| true) })
    }

    /// Has a conversation, and starts it again whenever the connection fails. `talk` is told whether it is a repeat.
    pub fn converse<T>(
        &mut self,
        mut talk: impl FnMut(&mut Self, bool) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut lost_at = None;
        loop {
            let error = match talk(self, lost_at.is_some()) {
                Err(error @ (Error::Link(_) | Error::Unreachable { .. }))
                    if self.door.is_worth_redialing(&error) =>
                {
                    error
                }
                other => return other,
            };
            let away = lost_at.get_or_insert_with(Instant::now).elapsed();
            if away >= self.patience {
                return Err(error);
            }
            if !(self.hook)(Pause::Redialing(away)) {
                return Err(Error::Interrupted);
            }
            std::thread::sleep(away.min(SLICE));
        }
    }

    /// One request and its answer, with no second try.
    pub fn exchange(&mut self, request: impl Into<Message>) -> Result<Message, Error> {
        let mut link = self.link.take().map_or_else(|| self.door.renewed().dial(STORE_SHARD), Ok)?;
        link.send(request);
        let asked_at = Instant::now();
        let answer = loop {
            match link.receive(Some(Instant::now() + SLICE)) {
                Err(LinkError::Silent) if asked_at.elapsed() < ANSWER_TIME => {
                    if !(self.hook)(Pause::Waiting) {
                        return Err(Error::Interrupted);
                    }
                }
                other => break other?,
            }
        };
        self.link = Some(link);
        match answer {
            Message::Denied(denied) => Err(Error::Denied { kind: denied.kind, message: denied.message }),
            other => Ok(other),
        }
    }
}
