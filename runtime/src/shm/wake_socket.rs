//! The socket on which a client and an executor wake each other.
//!
//! Unlike an eventfd, it has no state that the peer could change to make a write block.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

/// Makes the peer's end readable. If that fails, it is so already, or the peer has gone.
pub fn wake(socket: &OwnedFd) {
    let _ = rustix::net::send(socket, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

/// Call once it is readable. Returns whether the peer is still there.
pub fn acknowledge(socket: &OwnedFd) -> bool {
    let received = rustix::net::recv(socket, &mut [0; 64], RecvFlags::DONTWAIT);
    matches!(received, Ok((1.., _)) | Err(Errno::AGAIN | Errno::INTR))
}
