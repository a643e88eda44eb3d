//! Makes a descriptor a child's stdin or stdout, and passes descriptors over sockets.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::rc::Rc;

use super::failure::{ChildFailure, ChildStep};
use super::must;
use crate::sys::descriptors::CountedFd;

/// Where a child gets its stdin or its stdout.
pub(crate) enum ChildDescriptor {
    Pipe(Rc<CountedFd>),
    /// A socket on which the client sends its descriptor. The child waits for it, so that the launcher needn't.
    Handover(CountedFd),
}

/// A control message with room for that many descriptors.
#[repr(C)]
struct Rights<const N: usize> {
    header: libc::cmsghdr,
    descriptors: [RawFd; N],
}

impl ChildDescriptor {
    pub(super) fn descriptor(&self) -> RawFd {
        match self {
            Self::Pipe(pipe) => pipe.as_fd().as_raw_fd(),
            Self::Handover(socket) => socket.as_fd().as_raw_fd(),
        }
    }

    pub(super) fn install(&self, number: usize) -> Result<(), ChildFailure> {
        let descriptor = match self {
            Self::Pipe(pipe) => pipe.as_fd().as_raw_fd(),
            Self::Handover(socket) => receive(socket.as_fd().as_raw_fd())?,
        };
        must(ChildStep::SetUp, libc::SYS_dup3, [descriptor as usize, number]).map(drop)
    }
}

fn receive(socket: RawFd) -> Result<RawFd, ChildFailure> {
    // SAFETY: all zeros are valid for both.
    let (mut rights, mut message): (Rights<1>, libc::msghdr) = unsafe { std::mem::zeroed() };
    // With the padding that follows it, there would be room for a second descriptor.
    message.msg_controllen = (size_of::<libc::cmsghdr>() + size_of::<RawFd>()) as _;
    message.msg_control = (&raw mut rights).cast();
    let flags = libc::MSG_CMSG_CLOEXEC as usize;
    must(ChildStep::SetUp, libc::SYS_recvmsg, [socket as usize, &raw mut message as usize, flags])?;
    if (rights.header.cmsg_level, rights.header.cmsg_type) != (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
        return Err((ChildStep::SetUp, -libc::EBADF as isize));
    }
    Ok(rights.descriptors[0])
}

/// Sends all the bytes on a stream socket, and the descriptors with the first.
pub(super) fn send<const N: usize>(
    socket: RawFd,
    bytes: &[u8],
    descriptors: [RawFd; N],
) -> Result<(), ChildFailure> {
    // SAFETY: all zeros are valid for both.
    let (mut rights, mut message): (Rights<N>, libc::msghdr) = unsafe { std::mem::zeroed() };
    rights.header.cmsg_len = (size_of::<libc::cmsghdr>() + size_of_val(&descriptors)) as _;
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.descriptors = descriptors;
    message.msg_control = (&raw mut rights).cast();
    message.msg_controllen = size_of::<Rights<N>>() as _;
    let mut rest = bytes;
    while !rest.is_empty() {
        let mut part = libc::iovec { iov_base: rest.as_ptr().cast_mut().cast(), iov_len: rest.len() };
        (message.msg_iov, message.msg_iovlen) = (&raw mut part, 1);
        let arguments = [socket as usize, &raw const message as usize, libc::MSG_NOSIGNAL as usize];
        rest = rest.get(must(ChildStep::HandOver, libc::SYS_sendmsg, arguments)?..).unwrap_or_default();
        message.msg_controllen = 0;
    }
    Ok(())
}
