//! Which devices are taken, among all of an agent's launchers. They share an empty file, and each task holds locks on
//! its bytes through a descriptor of its own, so a crash leaves no lock behind.
//!
//! The first block of bytes has one for each device. A task that has the device alone holds a write lock there, and
//! tasks that share it hold read locks. Those also lock the device's byte in the block of their [`SharedItemId`], which is
//! how the next one finds it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use kaon_schema::SharedItemId;
use rustix::fs::MemfdFlags;

use crate::sys::descriptors::CountedFd;

/// More than an agent has devices, of all kinds together.
const BLOCK_BYTES: i64 = 4096;
/// Held while a task looks for its shared device.
const SEARCH_BYTE: i64 = BLOCK_BYTES - 1;

/// Makes the file that an agent gives to each of its launchers.
pub fn new_device_locks() -> io::Result<OwnedFd> {
    Ok(rustix::fs::memfd_create("kaon-devices", MemfdFlags::CLOEXEC)?)
}

/// One task's locks, which end when this is dropped. A device is named by its byte.
pub(crate) struct DeviceLocks(CountedFd);

impl DeviceLocks {
    pub fn open(file: &OwnedFd) -> io::Result<Self> {
        // A duplicate of the descriptor would share its locks.
        let file = File::options()
            .read(true)
            .write(true)
            .open(format!("/proc/thread-self/fd/{}", file.as_raw_fd()))?;
        Ok(Self(CountedFd::new(file)))
    }

    /// Takes that many of the devices for this task alone. Returns fewer if the others are taken.
    pub fn take_whole(&self, devices: impl Iterator<Item = i64>, count: usize) -> io::Result<Vec<i64>> {
        let lock = |device| self.try_lock(device, libc::F_WRLCK).map(|it| it.then_some(device)).transpose();
        devices.filter_map(lock).take(count).collect()
    }

    /// Takes a share of the device that this item's other tasks have, or else of one that is free.
    pub fn take_share(
        &self,
        devices: impl Iterator<Item = i64>,
        item: SharedItemId,
    ) -> io::Result<Option<i64>> {
        if !self.try_lock(SEARCH_BYTE, libc::F_WRLCK)? {
            return Ok(None);
        }
        // An id has its epoch from bit 44 on, and a counter below that. This keeps the low bits of both.
        let (epoch, counter) = ((item.0 >> 44) % (1 << 18), item.0 % (1 << 32));
        let block = (1 + (epoch << 32) + counter) as i64 * BLOCK_BYTES;
        let other = self.fcntl(libc::F_OFD_GETLK, libc::F_WRLCK, block, BLOCK_BYTES)?;
        let mut device = match i32::from(other.l_type) {
            libc::F_UNLCK => self.take_whole(devices, 1)?.pop(),
            _ => Some(other.l_start - block),
        };
        if let Some(byte) = device
            && !(self.try_lock(byte, libc::F_RDLCK)? && self.try_lock(block + byte, libc::F_RDLCK)?)
        {
            device = None;
        }
        self.try_lock(SEARCH_BYTE, libc::F_UNLCK)?;
        Ok(device)
    }

    fn try_lock(&self, byte: i64, kind: i32) -> io::Result<bool> {
        match self.fcntl(libc::F_OFD_SETLK, kind, byte, 1) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            other => other.map(|_| true),
        }
    }

    #[allow(unsafe_code)]
    fn fcntl(&self, command: i32, kind: i32, l_start: i64, l_len: i64) -> io::Result<libc::flock> {
        let mut lock =
            libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, l_pid: 0 };
        // SAFETY: both commands take a pointer to such a struct, and keep none.
        match unsafe { libc::fcntl(self.0.as_fd().as_raw_fd(), command, &raw mut lock) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(lock),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tasks_share_a_device_only_within_their_item_and_until_the_last_has_ended() {
        let file = new_device_locks().unwrap();
        let [first, second, other, whole] = [(); 4].map(|()| DeviceLocks::open(&file).unwrap());
        let share =
            |locks: &DeviceLocks, item: u64| locks.take_share(0..2, SharedItemId(u64::MAX - item)).unwrap();
        assert_eq!([share(&first, 1), share(&other, 2), share(&second, 1)], [Some(0), Some(1), Some(0)]);
        drop(first);
        assert_eq!((share(&whole, 3), whole.take_whole(0..2, 1).unwrap()), (None, vec![]));
        drop(second);
        assert_eq!(whole.take_whole(0..2, 2).unwrap(), [0]);
    }
}
