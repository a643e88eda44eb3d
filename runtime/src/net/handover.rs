//! Passes a client's descriptor to a task on the same host, bypassing the master and the agent's shard.
//!
//! The client binds an abstract datagram socket. The launcher sends the secret there, and the answer has the descriptor.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::OnceLock;

use kaon_schema::Handover;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrAny,
    SocketAddrUnix, SocketFlags, SocketType,
};

use super::tls;

/// The client's end. It is readable when a request may have come.
pub struct DescriptorOffer {
    socket: OwnedFd,
    handover: Handover,
}

/// A launcher that has shown the secret.
pub struct DescriptorRequest(SocketAddrAny);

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
        let mut secret = [0; 64];
        while let Ok((length, _, from)) = net::recvfrom(&self.socket, &mut secret, RecvFlags::DONTWAIT) {
            if secret[..length] == *self.handover.secret.as_bytes() {
                return from.map(DescriptorRequest);
            }
        }
        None
    }

    /// Sends the descriptor. It fails if the task has gone meanwhile.
    pub fn answer(
        &self,
        DescriptorRequest(to): &DescriptorRequest,
        descriptor: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let (mut space, descriptors) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [descriptor]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&descriptors));
        net::sendmsg_addr(&self.socket, to, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT)?;
        Ok(())
    }
}

impl AsFd for DescriptorOffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Asks for the descriptor without waiting, and gives the socket on which it will come. There is none if the client is
/// on another host, where anyone could have bound the same name.
pub fn request(handover: &Handover) -> Option<OwnedFd> {
    if this_host()? != handover.host {
        return None;
    }
    let socket = datagram_socket().ok()?;
    // The kernel picks a name, for the answer to go to.
    net::bind(&socket, &SocketAddrUnix::new_unnamed()).ok()?;
    net::connect(&socket, &address(&handover.socket).ok()?).ok()?;
    net::send(&socket, handover.secret.as_bytes(), SendFlags::DONTWAIT).ok()?;
    Some(socket)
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
