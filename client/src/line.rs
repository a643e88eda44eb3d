//! A connection to the master's store that outlasts the master: a request that gets no answer is sent again.

use std::time::{Duration, Instant};

use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{AgentInfo, Denial, Endpoint};
use kaon_schema::{Message, STORE_SHARD};

use crate::client::{Door, busy_pause, is_busy, list_agents};
use crate::{Error, Options};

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

/// Takes an answer of one kind.
macro_rules! answer {
    ($message:expr, $kind:ident) => {
        match $message {
            kaon_schema::Message::$kind(answer) => Ok(answer),
            other => Err($crate::Error::from(kaon_runtime::LinkError::Unexpected(other.name()))),
        }
    };
}

/// Asks once more after a lost connection, and takes the answer of one kind.
macro_rules! ask {
    ($client:expr, $request:expr, $kind:ident) => {{
        let request = $request;
        $client.line.converse(|line, _| $crate::line::answer!(line.exchange(request.clone())?, $kind))
    }};
}

/// Makes a client of a type whose one field is a `line`.
macro_rules! over_line {
    ($client:ident) => {
        impl $client {
            /// Connects to the cluster that is configured. For an embedded one, convert a
            /// [`Client::line`](crate::Client::line).
            pub fn connect(options: &$crate::Options) -> Result<Self, $crate::Error> {
                Line::connect(options).map(Self::from)
            }
        }

        impl From<Line> for $client {
            fn from(line: Line) -> Self {
                Self { line }
            }
        }

        impl From<$client> for Line {
            fn from(client: $client) -> Self {
                client.line
            }
        }

        impl std::ops::Deref for $client {
            type Target = Line;

            fn deref(&self) -> &Line {
                &self.line
            }
        }

        impl std::ops::DerefMut for $client {
            fn deref_mut(&mut self) -> &mut Line {
                &mut self.line
            }
        }
    };
}
pub(crate) use {answer, ask, over_line};

/// A connection that rides through a restart of the master. [`Jobs`](crate::detached::Jobs),
/// [`Services`](crate::services::Services) and [`Images`](crate::images::Images) are each made from one.
pub struct Line {
    door: Door,
    /// Absent after a failure, when an answer may still be on its way.
    link: Option<Link>,
    patience: Duration,
    hook: Box<dyn FnMut(Pause) -> bool + Send>,
}

impl Line {
    /// Connects to the cluster that is configured.
    pub fn connect(options: &Options) -> Result<Self, Error> {
        Self::open(Door::of_file(options.access_file().ok_or(Error::NoCluster)?)?)
    }

    /// Connects with no access file, and so does not wait for a master that has gone.
    pub fn connect_to(endpoint: Endpoint, token: String) -> Result<Self, Error> {
        Self::open(Door::at(endpoint, token))
    }

    pub(crate) fn open(door: Door) -> Result<Self, Error> {
        let link = Some(door.enter(STORE_SHARD)?);
        Ok(Self { door, link, patience: Duration::from_secs(60), hook: Box::new(|_| true) })
    }

    /// How long a master that has gone is waited for. By default, a minute.
    pub fn set_patience(&mut self, patience: Duration) {
        self.patience = patience;
    }

    /// Has `hook` called about ten times a second while a request takes long. If it returns false, the request ends
    /// with [`Error::Interrupted`].
    pub fn on_pause(&mut self, hook: impl FnMut(Pause) -> bool + Send + 'static) {
        self.hook = Box::new(hook);
    }

    /// The cluster's agents, by name.
    pub fn agents(&mut self) -> Result<Vec<AgentInfo>, Error> {
        self.converse(|line, _| {
            let mut link = line.take_link()?;
            list_agents(&mut link).inspect(|_| line.link = Some(link))
        })
    }

    pub(crate) fn door(&self) -> &Door {
        &self.door
    }

    fn take_link(&mut self) -> Result<Link, Error> {
        self.link.take().map_or_else(|| self.door.renewed().dial(STORE_SHARD), Ok)
    }

    /// Lets time pass between two requests of a long series, which the hook may end.
    pub(crate) fn rest(&mut self, time: Duration) -> Result<(), Error> {
        std::thread::sleep(time);
        if (self.hook)(Pause::Waiting) { Ok(()) } else { Err(Error::Interrupted) }
    }

    /// Makes a request that deletes something, which a repeat may find gone.
    pub(crate) fn delete(&mut self, request: impl Into<Message> + Clone) -> Result<(), Error> {
        self.converse(|line, is_repeat| match line.exchange(request.clone()) {
            Err(Error::Denied { kind: Denial::NotFound, .. }) if is_repeat => Ok(()),
            other => other.map(drop),
        })
    }

    /// Has a conversation, and starts it again whenever the connection fails. `talk` is told whether it is a repeat.
    pub(crate) fn converse<T>(
        &mut self,
        mut talk: impl FnMut(&mut Self, bool) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut lost_at = None;
        loop {
            let error = match talk(self, lost_at.is_some()) {
                Err(error) if is_busy(&error) => {
                    // The master is there, so the wait for it begins anew.
                    lost_at = lost_at.map(|_| Instant::now());
                    self.rest(busy_pause())?;
                    continue;
                }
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
    pub(crate) fn exchange(&mut self, request: impl Into<Message>) -> Result<Message, Error> {
        let mut link = self.take_link()?;
        link.send(request);
        self.answer_on(link)
    }

    /// The same, and does something while the master works. If that fails, the connection ends.
    pub(crate) fn exchange_while(
        &mut self,
        request: Message,
        meanwhile: impl FnOnce() -> Result<(), Error>,
    ) -> Result<Message, Error> {
        let (mut link, deadline) = (self.take_link()?, Instant::now() + SLICE);
        link.send(request);
        link.drain(Some(deadline));
        meanwhile()?;
        self.answer_on(link)
    }

    fn answer_on(&mut self, mut link: Link) -> Result<Message, Error> {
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
