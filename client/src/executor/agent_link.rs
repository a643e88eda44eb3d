//! An executor's socket to its agent: the greeting, pauses, and the pieces of whatever is too large for a ring.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use kaon_runtime::shm::SharedMemory;
use kaon_runtime::{Link, LinkError};
use kaon_schema::message::{
    AgentToExecutor, Endpoint, ExecutorToAgent, Fetch, Partial, Paused, Piece, Ready,
};
use kaon_schema::{LeaseId, limits};

use super::ExecutorError;

/// What the agent hands an executor that is ready.
pub(super) struct GivenRings {
    pub memory: SharedMemory,
    /// Where it and its client wake each other. Without it, the agent writes the calls.
    pub client: Option<OwnedFd>,
    pub is_timed: bool,
    /// Empty if the client has no values.
    pub store_secret: String,
}

/// How this executor reaches its agent.
#[derive(Clone)]
pub(super) struct AgentAddress {
    pub endpoint: Endpoint,
    shard: u32,
    pub lease: LeaseId,
    pub number: u64,
    token: String,
}

impl AgentAddress {
    pub fn from_environment() -> Result<Self, ExecutorError> {
        let input = std::env::var("KAON_INPUT").unwrap_or_default();
        let parse = || {
            let [socket, uid, shard, lease, number, token] = *input.split(' ').take(6).collect::<Vec<_>>()
            else {
                return None;
            };
            Some(Self {
                endpoint: Endpoint { socket: socket.into(), uid: uid.parse().ok()?, ..Endpoint::default() },
                shard: shard.parse().ok()?,
                lease: LeaseId(lease.parse().ok()?),
                number: number.parse().ok()?,
                token: token.into(),
            })
        };
        parse().ok_or(ExecutorError::NoAgent)
    }

    /// The first connection is the executor's own, and the second is for the calls that its calls make.
    pub fn dial(&self) -> Result<Link, ExecutorError> {
        Ok(kaon_runtime::dial(&self.endpoint, self.shard, &self.token).map_err(Box::new)?)
    }
}

pub(super) struct AgentLink {
    link: Link,
    lease: LeaseId,
    number: u64,
    /// Whether it has to [pause](Self::pause) before the next call.
    pub must_pause: bool,
}

impl AgentLink {
    pub fn dial(address: &AgentAddress) -> Result<Self, ExecutorError> {
        let mut link = address.dial()?;
        link.accept_descriptors();
        Ok(Self { link, lease: address.lease, number: address.number, must_pause: false })
    }

    pub fn send(&mut self, message: impl Into<ExecutorToAgent>) {
        self.link.send(message.into());
        self.link.drain(None);
    }

    pub fn send_partial(&mut self, index: u64, value: Vec<u8>) {
        self.send(Partial { lease: self.lease, index, value });
    }

    pub fn hang_up(&self) {
        self.link.hang_up();
    }

    /// Says that it is ready for calls.
    pub fn ask_for_rings(&mut self) -> Result<GivenRings, ExecutorError> {
        self.send(Ready { takes_rings: true });
        let AgentToExecutor::Rings(rings) = self.receive()? else { return Err(ExecutorError::NoRings) };
        let mut descriptor = || self.link.take_descriptor().ok_or(ExecutorError::NoRings);
        let memory = SharedMemory::map(descriptor()?).map_err(ExecutorError::Exhausted)?;
        let client = if rings.client_has_rings { Some(descriptor()?) } else { None };
        Ok(GivenRings { memory, client, is_timed: rings.is_timed, store_secret: rings.store_secret })
    }

    /// Says that no call runs, and waits until it may go on. The agent may close the socket instead.
    pub fn pause(&mut self) -> Result<(), LinkError> {
        self.send(Paused {});
        match self.receive()? {
            AgentToExecutor::Resume(_) => self.must_pause = false,
            other => return Err(unexpected(other)),
        }
        self.take_notices()
    }

    /// Reads what has come, without waiting.
    pub fn check(&mut self) -> Result<(), LinkError> {
        self.link.fill()?;
        self.take_notices()
    }

    /// Sleeps until the agent says anything, or `also` is readable. Returns whether it is.
    pub fn sleep(&mut self, also: Option<BorrowedFd<'_>>) -> Result<bool, LinkError> {
        let is_readable = self.link.wait(also, None)?;
        self.take_notices().map(|()| is_readable)
    }

    pub fn fetch(&mut self, blob: u64) -> Result<Vec<u8>, ExecutorError> {
        let mut whole = Vec::new();
        self.fetch_pieces(blob, |total, piece| {
            whole.try_reserve_exact(total.saturating_sub(whole.len()))?;
            whole.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(whole)
    }

    /// Gives `take` the blob's size with each of its pieces.
    pub fn fetch_pieces(
        &mut self,
        blob: u64,
        mut take: impl FnMut(usize, &[u8]) -> io::Result<()>,
    ) -> Result<(), ExecutorError> {
        let (lease, executor) = (self.lease, self.number);
        let (mut asked, mut awaited, mut failure) = (limits::PIECE_BYTES, 1, None);
        self.link.send(Fetch { lease, executor, blob, offset: 0 });
        while awaited > 0 {
            let piece = match self.receive()? {
                AgentToExecutor::Piece(piece) => piece,
                other => return Err(unexpected(other).into()),
            };
            awaited -= 1;
            // After a failure, the pieces that were asked for still have to be read.
            if failure.is_some() {
                continue;
            }
            let total = piece.total.map(|total| (total as usize).min(limits::PAYLOAD_BYTES));
            let taken = total.map(|total| take(total, &piece.bytes).map_err(ExecutorError::Exhausted));
            failure = taken.unwrap_or(Err(ExecutorError::NoBlob(blob))).err();
            while failure.is_none() && awaited < limits::PIECE_WINDOW && Some(asked) < total {
                self.link.send(Fetch { lease, executor, blob, offset: asked as u64 });
                asked += limits::PIECE_BYTES;
                awaited += 1;
            }
        }
        self.take_notices()?;
        failure.map_or(Ok(()), Err)
    }

    /// Returns once the client has the whole value.
    pub fn send_pieces(&mut self, index: u64, value: &[u8]) -> Result<(), LinkError> {
        let (lease, executor, total) = (self.lease, self.number, Some(value.len() as u64));
        let mut pieces = (0..).step_by(limits::PIECE_BYTES).zip(value.chunks(limits::PIECE_BYTES));
        let mut untaken = 0;
        loop {
            for (offset, bytes) in pieces.by_ref().take(limits::PIECE_WINDOW - untaken) {
                self.link.send(Piece { lease, executor, index, offset, total, bytes: bytes.to_vec() });
                untaken += 1;
            }
            if untaken == 0 {
                return self.take_notices();
            }
            match self.receive()? {
                AgentToExecutor::PieceTaken(_) => untaken -= 1,
                other => return Err(unexpected(other)),
            }
        }
    }

    /// Waits for the answer to something that it has sent.
    fn receive(&mut self) -> Result<AgentToExecutor, LinkError> {
        loop {
            match self.pop()? {
                Some(message) => return Ok(message),
                None => self.link.wait(None, None)?,
            };
        }
    }

    /// Handles what has been read already, which would wake no sleep.
    pub fn take_notices(&mut self) -> Result<(), LinkError> {
        self.pop()?.map_or(Ok(()), |message| Err(unexpected(message)))
    }

    /// The next message, apart from those that may come at any time.
    fn pop(&mut self) -> Result<Option<AgentToExecutor>, LinkError> {
        while let Some(message) = self.link.pop()? {
            match AgentToExecutor::try_from(message).map_err(|error| LinkError::Unexpected(error.0))? {
                AgentToExecutor::Wake(_) => {}
                AgentToExecutor::Pause(_) => self.must_pause = true,
                other => return Ok(Some(other)),
            }
        }
        Ok(None)
    }
}

fn unexpected(message: AgentToExecutor) -> LinkError {
    LinkError::Unexpected(kaon_schema::Message::from(message).name())
}
