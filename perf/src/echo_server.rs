//! The floor of a heartbeat: one thread on epoll that sends back whatever comes, with no TLS and no parsing. Light
//! agents dial it as they do a master.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use kaon_runtime::Access;
use kaon_schema::message::{Joined, Welcome};
use kaon_testbed::{Fleet, Process};
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

/// The arguments that make this program the server, whose stdin is its listener, and its agents.
pub const SERVER: &str = "--echo-server";
pub const AGENTS: &str = "--echo-agents";

/// That of a master with default settings.
pub const HEARTBEAT: Duration = Duration::from_millis(2500);

/// Starts the server, and says its address.
pub fn start() -> Result<(Process, String)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    rustix::net::listen(&listener, i32::MAX)?;
    let address = listener.local_addr()?.to_string();
    Ok((
        Process::spawn(Command::new(std::env::current_exe()?).arg(SERVER).stdin(OwnedFd::from(listener))),
        address,
    ))
}

/// The agents have a process of their own, since two fleets can be over one's limit on open files. `address` is
/// the server's, or the path of a master's access file.
pub fn add_agents(address: &str, count: usize) -> Result<Process> {
    let agents =
        Process::spawn(Command::new(std::env::current_exe()?).args([AGENTS, address, &count.to_string()]));
    agents.wait_for_log("joined");
    Ok(agents)
}

pub fn beat() -> Result<()> {
    let argument = |at| std::env::args().nth(at).context("an argument is missing");
    let (token, local_uid, certificate) = Default::default();
    let access = match argument(2)? {
        path if path.starts_with('/') => Access::load(path.as_ref())?,
        address => Access { masters: vec![address], token, local_uid, certificate },
    };
    let _fleet = Fleet::join(access, argument(3)?.parse()?, 1);
    eprintln!("joined");
    loop {
        std::thread::park();
    }
}

pub fn serve() -> Result<()> {
    const LISTENER: u64 = u64::MAX;
    let joined = Joined { heartbeat_us: HEARTBEAT.as_micros() as u64, ..Joined::default() };
    let greeting = [Welcome::default().into(), joined.into()].map(|it| kaon_schema::encode(&it)).concat();
    let listener = TcpListener::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let epoll = epoll::create(CreateFlags::CLOEXEC)?;
    epoll::add(&epoll, &listener, EventData::new_u64(LISTENER), EventFlags::IN)?;
    let (mut sockets, mut events, mut bytes) = (Vec::<TcpStream>::new(), Vec::with_capacity(1024), [0; 4096]);
    loop {
        epoll::wait(&epoll, spare_capacity(&mut events), None)?;
        for key in events.drain(..).map(|event: epoll::Event| event.data.u64()) {
            if let Some(socket) = sockets.get_mut(key as usize) {
                match socket.read(&mut bytes)? {
                    0 => return Ok(()),
                    count => socket.write_all(&bytes[..count])?,
                }
            } else {
                let (mut socket, _) = listener.accept()?;
                socket.set_nodelay(true)?;
                socket.write_all(&greeting)?;
                epoll::add(&epoll, &socket, EventData::new_u64(sockets.len() as u64), EventFlags::IN)?;
                sockets.push(socket);
            }
        }
    }
}
