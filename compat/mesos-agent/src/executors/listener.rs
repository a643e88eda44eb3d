//! The port of the executor API. Executors send no credentials, so it is on loopback, is open only while one runs, and
//! has the kernel say whose each connection is.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};

use kaon_agent::AgentEvent;
use kaon_launcher::orphans::threads_of;
use kaon_runtime::saved::{As, Descriptor};
use kaon_runtime::{Link, NewConnection, PausableThread, PauseFlag, Sender};
use serde::{Deserialize, Serialize};

/// How many of an executor's processes are looked at.
const MAX_PROCESSES: usize = 256;

/// From the listener's thread to the shard.
pub(crate) struct ExecutorConnection {
    pub link: NewConnection,
    pub peer: ExecutorPeer,
}

/// The account at the other end of a connection.
#[derive(Serialize, Deserialize)]
pub(crate) struct ExecutorPeer {
    uid: u32,
    /// The executors that root started, and that have become that account since.
    descended_from: Vec<u32>,
}

impl ExecutorPeer {
    /// Whether it may speak for the executor that started as this process and this account.
    pub(crate) fn may_be(&self, pid: u32, uid: u32) -> bool {
        self.uid == uid || self.descended_from.contains(&pid)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct ExecutorListener {
    #[serde(with = "As::<Descriptor>")]
    listener: Arc<TcpListener>,
    pub address: SocketAddr,
    /// The processes of the executors that root started. Its lock is held only for a change or a copy.
    roots: Arc<Mutex<BTreeSet<u32>>>,
    #[serde(skip)]
    thread: Option<PausableThread<()>>,
}

impl ExecutorListener {
    pub fn open(shard: Sender<AgentEvent>) -> io::Result<Self> {
        let socket = Arc::new(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?);
        socket.set_nonblocking(true)?;
        let mut listener =
            Self { address: socket.local_addr()?, listener: socket, roots: Arc::default(), thread: None };
        listener.resume(shard).map(|()| listener)
    }

    /// Ends its thread. New connections then wait in the kernel.
    pub fn pause(&mut self) {
        if let Some(thread) = self.thread.take() {
            thread.pause();
        }
    }

    /// Starts its thread.
    pub fn resume(&mut self, mut shard: Sender<AgentEvent>) -> io::Result<()> {
        let (socket, roots) = (self.listener.clone(), self.roots.clone());
        let accept = move |pause: &PauseFlag| {
            while pause.wait_for(&socket) {
                let socket = match socket.accept() {
                    Ok((socket, _)) => socket,
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    // The listener was shut down.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Err(_) => {
                        std::thread::sleep(std::time::Duration::from_millis(100));
                        continue;
                    }
                };
                let Some(uid) = owner(&socket) else { continue };
                let mut descended_from =
                    Vec::from_iter(roots.lock().unwrap_or_else(PoisonError::into_inner).iter().copied());
                descended_from.retain(|&pid| uid != 0 && has_process_of(pid, uid));
                if let Ok(link) = Link::http(socket, None) {
                    let connection = ExecutorConnection {
                        link: NewConnection::new(link),
                        peer: ExecutorPeer { uid, descended_from },
                    };
                    shard.send_blocking(AgentEvent::Extension(Box::new(connection)));
                }
            }
        };
        self.thread = Some(PausableThread::spawn("executors", accept)?);
        Ok(())
    }

    /// Hears that an executor runs as root, and so may become any account, or that it has ended.
    pub fn set_root(&self, pid: u32, is_running: bool) {
        let mut roots = self.roots.lock().unwrap_or_else(PoisonError::into_inner);
        if is_running {
            roots.insert(pid);
        } else {
            roots.remove(&pid);
        }
    }
}

impl Drop for ExecutorListener {
    fn drop(&mut self) {
        // On Linux this ends the listening, and so the thread.
        let _ = rustix::net::shutdown(&*self.listener, rustix::net::Shutdown::Read);
    }
}

/// The uid of the socket's other end. There is none once that is closed: the kernel then lists it as root's, with no inode.
fn owner(socket: &TcpStream) -> Option<u32> {
    let text = |address| match address {
        SocketAddr::V4(it) => Some(format!("{:08X}:{:04X}", u32::from_ne_bytes(it.ip().octets()), it.port())),
        SocketAddr::V6(_) => None,
    };
    let (theirs, ours) = (text(socket.peer_addr().ok()?)?, text(socket.local_addr().ok()?)?);
    // An IPv6 socket can reach an IPv4 port.
    let mapped = format!("{:024X}", u32::from_ne_bytes([0, 0, 0xff, 0xff]));
    [("tcp", ""), ("tcp6", &*mapped)].into_iter().find_map(|(table, prefix)| {
        let lines =
            BufReader::new(File::open(format!("/proc/net/{table}")).ok()?).lines().map_while(Result::ok);
        let ends = format!(" {prefix}{theirs} {prefix}{ours} ");
        lines.filter(|line| line.contains(&ends)).find_map(|line| {
            match Vec::from_iter(line.split_whitespace())[..] {
                [_, _, _, _, _, _, _, uid, _, inode, ..] if inode != "0" => uid.parse().ok(),
                _ => None,
            }
        })
    })
}

fn has_process_of(first: u32, uid: u32) -> bool {
    let (mut left, wanted) = (vec![first as i32], uid.to_string());
    for _ in 0..MAX_PROCESSES {
        let Some(pid) = left.pop() else { break };
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        if status
            .lines()
            .find_map(|line| line.strip_prefix("Uid:"))
            .is_some_and(|ids| ids.split_whitespace().any(|it| it == wanted))
        {
            return true;
        }
        left.extend(threads_of(pid).flat_map(|(_, children)| children));
    }
    false
}
