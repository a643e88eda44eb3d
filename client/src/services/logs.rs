//! Reads what a service's instances have written, from the files on their agents.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use kaon_schema::message::{Denial, ReadLog};
use kaon_schema::{JobId, Stream};

use super::{ServiceInfo, ServiceState, Services, has_settled};
use crate::Error;
use crate::connection::ask;
use crate::detached::{Log, STREAMS};

const POLL_TIME: Duration = Duration::from_millis(200);
/// The most of one log in one round. It is more than an agent keeps, and ends the turn of a log that never ends.
const TURN_BYTES: usize = 24 << 20;
/// A longer line is not held back for its end.
const LINE_BYTES: usize = 1 << 20;

/// Names one log file.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct LogKey {
    index: u64,
    agent: String,
    /// Its position in [`STREAMS`].
    stream: usize,
}

/// How far one log has been read.
#[derive(Default)]
struct LogCursor {
    /// Absent until the agent has said where the log begins.
    offset: Option<u64>,
    /// Until then, how many lines before its end to begin.
    tail_lines: Option<u64>,
    unended_line: Vec<u8>,
    has_failed: bool,
}

/// The logs of one index of a service, or of all. With several, each piece is whole lines.
pub struct Logs {
    name: String,
    service: JobId,
    index: Option<u64>,
    follows: bool,
    places: BTreeMap<LogKey, LogCursor>,
    /// The logs that have a member in this round. Any other is read for the last time.
    current: BTreeSet<LogKey>,
    /// The logs that this round has yet to read, and the bytes that the first has given.
    round: VecDeque<LogKey>,
    turn_bytes: usize,
    is_last_round: bool,
    keeps_lines: bool,
    ready: VecDeque<Log>,
}

impl Logs {
    /// With `follows`, it goes on until the service has stopped or is removed.
    pub fn open(
        services: &mut Services,
        name: &str,
        index: Option<u64>,
        follows: bool,
    ) -> Result<Self, Error> {
        let info = services.status(name)?;
        let exists =
            |index| index < u64::from(info.instances) || info.members.iter().any(|it| it.index == index);
        if let Some(index) = index.filter(|&index| !exists(index)) {
            let message =
                format!("service {name} has no instance {index}; its status lists those that it has");
            return Err(Error::Denied { kind: Denial::NotFound, message });
        }
        let mut logs = Self {
            name: name.into(),
            service: info.service,
            index,
            follows,
            places: BTreeMap::new(),
            current: BTreeSet::new(),
            round: VecDeque::new(),
            turn_bytes: 0,
            is_last_round: false,
            keeps_lines: false,
            ready: VecDeque::new(),
        };
        if info.members.is_empty() && !follows {
            let why = "the master knows of no instance; the logs of earlier ones are in their agents' state directories";
            logs.ready.push_back(Log::Lacks(index.unwrap_or(0), why.into()));
        }
        logs.begin_round(Some(info));
        Ok(logs)
    }

    /// Leaves out all but the last lines of each stream of each instance. The logs of instances that start later are
    /// given whole. Call it before [`next`](Self::next).
    pub fn tail(&mut self, lines: u64) {
        for place in self.places.values_mut() {
            place.tail_lines = Some(lines);
        }
    }

    /// Whether [`next`](Self::next) has something without asking the master.
    pub fn is_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next part of the output, or `None` at its end.
    pub fn next(&mut self, services: &mut Services) -> Result<Option<Log>, Error> {
        while self.ready.is_empty() {
            match self.round.front() {
                Some(key) => self.read(services, key.clone())?,
                None if self.is_last_round => break,
                None => {
                    services.connection.pause(POLL_TIME)?;
                    self.begin_round(self.look_up(services)?);
                }
            }
        }
        Ok(self.ready.pop_front())
    }

    /// There is none once it has been removed, even if another has its name.
    fn look_up(&self, services: &mut Services) -> Result<Option<ServiceInfo>, Error> {
        match services.status(&self.name) {
            Err(Error::Denied { kind: Denial::NotFound, .. }) => Ok(None),
            other => Ok(Some(other?).filter(|info| info.service == self.service)),
        }
    }

    fn begin_round(&mut self, info: Option<ServiceInfo>) {
        let Some(info) = info else {
            self.is_last_round = true;
            self.round.clear();
            for (key, place) in std::mem::take(&mut self.places) {
                self.close(&key, place);
            }
            return;
        };
        self.is_last_round = !self.follows || (info.state == ServiceState::Stopped && has_settled(&info));
        let members = info.members.iter().filter(|it| self.index.is_none_or(|index| index == it.index));
        self.current = members
            .flat_map(|it| [0, 1].map(|stream| LogKey { index: it.index, agent: it.agent.clone(), stream }))
            .collect();
        for key in &self.current {
            self.places.entry(key.clone()).or_default();
        }
        self.round = self.places.keys().cloned().collect();
        self.keeps_lines |= self.places.len() > STREAMS.len() || (self.index.is_none() && info.instances > 1);
    }

    fn read(&mut self, services: &mut Services, key: LogKey) -> Result<(), Error> {
        let (index, stream) = (key.index, STREAMS[key.stream]);
        let offset = self.places.get(&key).and_then(|place| place.offset);
        let (service, agent) = (self.service, key.agent.clone());
        let tail_lines =
            self.places.get(&key).and_then(|place| place.tail_lines).filter(|_| offset.is_none());
        let request = ReadLog {
            service,
            agent,
            index,
            stream,
            offset: offset.unwrap_or(0),
            tail_lines,
            ..ReadLog::default()
        };
        let answer = match ask!(services, request, LogPiece) {
            Ok(piece) if piece.error.is_empty() => Ok(piece),
            Ok(piece) => Err(format!("{}: {}", key.agent, piece.error)),
            Err(Error::Denied { kind: Denial::NotFound, .. }) if self.look_up(services)?.is_none() => {
                self.begin_round(None);
                return Ok(());
            }
            Err(Error::Denied { kind: Denial::NotFound, message }) => Err(message),
            Err(other) => return Err(other),
        };
        let mut place = self.places.remove(&key).unwrap_or_default();
        let had_failed = std::mem::replace(&mut place.has_failed, answer.is_err());
        let bytes = match answer {
            Ok(piece) => {
                if offset.is_some_and(|offset| piece.offset > offset) {
                    self.end_line(index, stream, &mut place);
                    self.ready
                        .push_back(Log::Lacks(index, "the log was rotated before it could be read".into()));
                }
                place.offset = Some(piece.offset.saturating_add(piece.bytes.len() as u64));
                piece.bytes
            }
            Err(why) => {
                if !had_failed {
                    self.ready.push_back(Log::Lacks(index, why));
                }
                Vec::new()
            }
        };
        self.turn_bytes += bytes.len();
        let ends_turn = bytes.is_empty() || self.turn_bytes >= TURN_BYTES;
        let whole = place.add(bytes, self.keeps_lines);
        if !whole.is_empty() {
            self.ready.push_back(Log::Bytes(index, stream, whole));
        }
        if ends_turn {
            self.round.pop_front();
            self.turn_bytes = 0;
        }
        if ends_turn && (self.is_last_round || !self.current.contains(&key)) {
            self.close(&key, place);
        } else {
            self.places.insert(key, place);
        }
        Ok(())
    }

    fn close(&mut self, key: &LogKey, mut place: LogCursor) {
        self.end_line(key.index, STREAMS[key.stream], &mut place);
    }

    fn end_line(&mut self, index: u64, stream: Stream, place: &mut LogCursor) {
        if !place.unended_line.is_empty() {
            self.ready.push_back(Log::Bytes(index, stream, place.add(b"\n".into(), false)));
        }
    }
}

/// The end of one log.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogTail {
    /// How many bytes were written before these.
    pub offset: u64,
    /// They may begin and end within a line.
    pub bytes: Vec<u8>,
}

impl Services {
    /// At most the last `max_bytes` that the instances of one index wrote to one stream on one agent.
    pub fn log_tail(
        &mut self,
        service: JobId,
        agent: &str,
        index: u64,
        stream: Stream,
        max_bytes: usize,
    ) -> Result<LogTail, Error> {
        let log = ReadLog { service, agent: agent.into(), index, stream, ..ReadLog::default() };
        let (mut request, mut tail) =
            (ReadLog { tail_bytes: Some(max_bytes as u64), ..log.clone() }, LogTail::default());
        loop {
            let piece = ask!(self, request.clone(), LogPiece)?;
            if !piece.error.is_empty() {
                return Err(Error::Denied {
                    kind: Denial::NotFound,
                    message: format!("{agent}: {}", piece.error),
                });
            }
            // The first piece says where the tail begins, and so does one after a gap.
            if request.tail_bytes.is_some() || piece.offset != request.offset {
                tail = LogTail { offset: piece.offset, bytes: Vec::new() };
            }
            tail.bytes.extend(&piece.bytes);
            if piece.bytes.is_empty() || tail.bytes.len() >= max_bytes {
                let excess = tail.bytes.len().saturating_sub(max_bytes);
                return Ok(LogTail {
                    offset: tail.offset + excess as u64,
                    bytes: tail.bytes.split_off(excess),
                });
            }
            request = ReadLog { offset: tail.offset + tail.bytes.len() as u64, ..log.clone() };
        }
    }
}

impl LogCursor {
    /// Adds bytes, and returns those that can be printed now. With `keeps_lines`, an unended line is held back.
    fn add(&mut self, bytes: Vec<u8>, keeps_lines: bool) -> Vec<u8> {
        let mut text = std::mem::take(&mut self.unended_line);
        text.extend(bytes);
        let whole = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        if keeps_lines && text.len() - whole < LINE_BYTES {
            self.unended_line = text.split_off(whole);
        }
        text
    }
}
