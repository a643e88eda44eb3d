//! Named locks that every launcher on the host sees. Each is an abstract socket, so a crash can't leave one behind.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::descriptors::CountedFd;

/// Holds the lock until the result is dropped. Fails with [`io::ErrorKind::AddrInUse`] if it is taken.
pub(crate) fn lock_name(name: &str) -> io::Result<CountedFd> {
    Ok(CountedFd::new(UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?))
}
