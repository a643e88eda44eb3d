//! Passes a descriptor between a client and a task on the same host, bypassing the master and the agent's shard.
//!
//! The client binds an abstract datagram socket. The launcher sends the secret and two numbers there. It either attaches
//! descriptors of its own, or gets the client's in the answer.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use kaon_schema::Handover;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType,
};

use super::tls;

/// The client's end. It is readable when a request may have come.
pub struct DescriptorOffer {
    socket: OwnedFd,
    handover: Handover,
}

/// A launcher that has shown the secret.
pub struct DescriptorRequest {
    from: Option<SocketAddrAny>,
    /// What it is about: a task's index and attempt, or a lease and one of its streams.
    pub numbers: [u64; 2],
    /// The descriptors that it has given, as far as this process had room for them.
    pub given: Vec<OwnedFd>,
}

impl DescriptorOffer {
    /// Binds a socket with a random name.
    pub fn new() -> io::Result<Self> {
        let host = this_host().ok_or_else(|| io::Error::other("/proc is not mounted"))?.to_owned();
        let [name, secret] = [tls::random::<16>(), tls::random()].map(|bytes| tls::hex(&bytes));
        let socket = datagram_socket()?;
        net::bind(&socket, &address(&name)?)?;
        Ok(Self { socket, handover: Handover { host, socket: name, secret } })
    }

    /// What a launcher needs to make its request.
    pub fn handover(&self) -> Handover {
        self.handover.clone()
    }

    /// The next request that has come with the right secret.
    pub fn next_request(&self) -> Option<DescriptorRequest> {
        let (mut bytes, mut space) = ([0; 128], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))]);
        loop {
            let (mut control, flags) =
                (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
            let received =
                net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).ok()?;
            let mut given = Vec::new();
            for message in control.drain() {
                if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                    given.extend(descriptors);
                }
            }
            if let Some(rest) = bytes[..received.bytes].strip_prefix(self.handover.secret.as_bytes())
                && let (&[first, second], []) = rest.as_chunks()
            {
                let numbers = [first, second].map(u64::from_le_bytes);
                return Some(DescriptorRequest { from: received.address, numbers, given });
            }
        }
    }

    /// Sends the descriptor. It fails if the task has gone meanwhile.
    pub fn answer(&self, request: &DescriptorRequest, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        send(&self.socket, request.from.as_ref().ok_or(io::ErrorKind::NotConnected)?, &[0], &[descriptor])
    }
}

impl AsFd for DescriptorOffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Asks for the descriptor without waiting, and gives the socket on which it will come. There is none if the client is
/// on another host, where anyone could have bound the same name.
pub fn request(handover: &Handover, numbers: [u64; 2]) -> Option<OwnedFd> {
    if this_host()? != handover.host {
        return None;
    }
    let socket = datagram_socket().ok()?;
    // The kernel picks a name, for the answer to go to.
    net::bind(&socket, &SocketAddrUnix::new_unnamed()).ok()?;
    net::connect(&socket, &address(&handover.socket).ok()?).ok()?;
    net::send(&socket, &datagram(handover, numbers), SendFlags::DONTWAIT).ok()?;
    Some(socket)
}

/// Gives the client a pipe's two ends without waiting, if it is on this host and has room for the message.
pub fn give(handover: &Handover, numbers: [u64; 2], ends: [BorrowedFd<'_>; 2]) -> io::Result<()> {
    if this_host() != Some(&handover.host) {
        return Err(io::ErrorKind::HostUnreachable.into());
    }
    send(&datagram_socket()?, &address(&handover.socket)?, &datagram(handover, numbers), &ends)
}

fn datagram(handover: &Handover, numbers: [u64; 2]) -> Vec<u8> {
    [handover.secret.as_bytes(), numbers.map(u64::to_le_bytes).as_flattened()].concat()
}

fn send(
    socket: &OwnedFd,
    to: &impl SocketAddrArg,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    net::sendmsg_addr(socket, to, &[IoSlice::new(bytes)], &mut control, SendFlags::DONTWAIT)?;
    Ok(())
}

fn datagram_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?)
}

/// The prefix keeps a template from pointing an agent at another program's socket.
fn address(name: &str) -> io::Result<SocketAddrUnix> {
    Ok(SocketAddrUnix::new_abstract_name(format!("kaon-handover-{name}").as_bytes())?)
}

/// Two processes that get the same text see the same abstract sockets.
fn this_host() -> Option<&'static str> {
    static HOST: OnceLock<Option<String>> = OnceLock::new();
    let read = || {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
        let network = std::fs::read_link("/proc/self/ns/net").ok()?;
        Some(format!("{} {}", boot.trim(), network.display()))
    };
    HOST.get_or_init(read).as_deref()
}
