//! Makes the client's stdin a child's own.

use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::rc::Rc;

use super::failure::{ChildFailure, ChildStep};
use super::must;
use crate::sys::descriptors::CountedFd;

/// Where a child gets its stdin.
pub(crate) enum ChildStdin {
    Pipe(Rc<CountedFd>),
    /// A socket on which the client sends its descriptor. The child waits for it, so that the launcher needn't.
    Handover(CountedFd),
}

/// A control message with room for one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

impl ChildStdin {
    pub(super) fn descriptor(&self) -> RawFd {
        match self {
            Self::Pipe(pipe) => pipe.as_fd().as_raw_fd(),
            Self::Handover(socket) => socket.as_fd().as_raw_fd(),
        }
    }

    pub(super) fn install(&self) -> Result<(), ChildFailure> {
        let stdin = match self {
            Self::Pipe(pipe) => pipe.as_fd().as_raw_fd(),
            Self::Handover(socket) => receive(socket.as_fd().as_raw_fd())?,
        };
        must(ChildStep::SetUp, libc::SYS_dup3, [stdin as usize, 0]).map(drop)
    }
}

fn receive(socket: RawFd) -> Result<RawFd, ChildFailure> {
    // SAFETY: all zeros are valid for both.
    let (mut rights, mut message): (Rights, libc::msghdr) = unsafe { std::mem::zeroed() };
    // With the padding that follows it, there would be room for a second descriptor.
    message.msg_controllen = (size_of::<libc::cmsghdr>() + size_of::<RawFd>()) as _;
    message.msg_control = (&raw mut rights).cast();
    let flags = libc::MSG_CMSG_CLOEXEC as usize;
    must(ChildStep::SetUp, libc::SYS_recvmsg, [socket as usize, &raw mut message as usize, flags])?;
    if (rights.header.cmsg_level, rights.header.cmsg_type) != (libc::SOL_SOCKET, libc::SCM_RIGHTS) {
        return Err((ChildStep::SetUp, -libc::EBADF as isize));
    }
    Ok(rights.descriptor)
}
