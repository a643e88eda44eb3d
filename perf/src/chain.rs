//! The floor of a call: two or three processes that pass a message there and back on blocking sockets, and do nothing else.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::Result;
use kaon_testbed::Process;

/// The arguments that make this program a link of the chain. Its stdin leads to the client.
pub const RELAY: &str = "--chain-relay";
pub const WORKER: &str = "--chain-worker";

const MESSAGE_BYTES: usize = 64;

/// The client's end. `UnixStream` only sends and receives, which is the same on TCP.
pub struct Chain {
    socket: UnixStream,
    _next: Process,
}

impl Chain {
    /// Two processes, with no relay between them.
    pub fn without_relay() -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok(Self { socket: ours, _next: start(WORKER, theirs.into())? })
    }

    pub fn over_unix() -> Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        Ok(Self { socket: ours, _next: start(RELAY, theirs.into())? })
    }

    /// The relay still reaches the worker on a Unix socket.
    pub fn over_tcp() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (ours, (theirs, _)) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?);
        ours.set_nodelay(true).and(theirs.set_nodelay(true))?;
        Ok(Self { socket: OwnedFd::from(ours).into(), _next: start(RELAY, theirs.into())? })
    }

    pub fn call(&self) -> Result<()> {
        exchange(&self.socket, &mut [0; MESSAGE_BYTES])
    }
}

/// Serves until the client has gone.
pub fn serve(is_relay: bool) -> Result<()> {
    let mut client = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let (next, theirs) = UnixStream::pair()?;
    let worker = is_relay.then(|| start(WORKER, theirs.into())).transpose()?;
    let mut message = [0; MESSAGE_BYTES];
    while client.read_exact(&mut message).is_ok() {
        if worker.is_some() {
            exchange(&next, &mut message)?;
        }
        client.write_all(&message)?;
    }
    Ok(())
}

fn exchange(mut socket: &UnixStream, message: &mut [u8]) -> Result<()> {
    socket.write_all(message)?;
    Ok(socket.read_exact(message)?)
}

fn start(role: &str, socket: OwnedFd) -> Result<Process> {
    Ok(Process::spawn(Command::new(std::env::current_exe()?).arg(role).stdin(socket)))
}
