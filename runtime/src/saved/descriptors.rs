//! Descriptors in a saved state. Each is saved as its number, and stays open across the exec.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_with::{DeserializeAs, SerializeAs};

use crate::shm::SharedMemory;

thread_local! {
    /// The descriptors that this thread has saved.
    static SAVED: RefCell<BTreeSet<RawFd>> = const { RefCell::new(BTreeSet::new()) };
    /// Those that the earlier program passed on, and that nothing owns alone yet.
    static INHERITED: RefCell<BTreeMap<RawFd, Arc<OwnedFd>>> = const { RefCell::new(BTreeMap::new()) };
    /// During a trial, what stands in for every descriptor.
    static STAND_IN: RefCell<Option<Arc<OwnedFd>>> = const { RefCell::new(None) };
}

/// Saves a descriptor that the state owns. An `Arc<OwnedFd>` may be saved several times, and comes back shared.
pub struct Descriptor;

impl<T: AsFd> SerializeAs<T> for Descriptor {
    fn serialize_as<S: Serializer>(descriptor: &T, out: S) -> Result<S::Ok, S::Error> {
        let number = descriptor.as_fd().as_raw_fd();
        SAVED.with_borrow_mut(|saved| saved.insert(number));
        number.serialize(out)
    }
}

impl<'de> DeserializeAs<'de, Arc<OwnedFd>> for Descriptor {
    fn deserialize_as<D: Deserializer<'de>>(input: D) -> Result<Arc<OwnedFd>, D::Error> {
        let number = RawFd::deserialize(input)?;
        let found = STAND_IN.with_borrow(Clone::clone);
        let found = found.or_else(|| INHERITED.with_borrow(|inherited| inherited.get(&number).cloned()));
        found.ok_or_else(|| D::Error::custom(format!("descriptor {number} was not passed on")))
    }
}

fn claim(number: RawFd) -> io::Result<OwnedFd> {
    if let Some(stand_in) = STAND_IN.with_borrow(Clone::clone) {
        return stand_in.try_clone();
    }
    let found = INHERITED.with_borrow_mut(|inherited| inherited.remove(&number)).and_then(Arc::into_inner);
    found.ok_or_else(|| io::Error::other(format!("descriptor {number} was not passed on")))
}

macro_rules! owners {
    ($($owner:ty),*) => {$(
        impl<'de> DeserializeAs<'de, $owner> for Descriptor {
            fn deserialize_as<D: Deserializer<'de>>(input: D) -> Result<$owner, D::Error> {
                claim(RawFd::deserialize(input)?).map(Into::into).map_err(D::Error::custom)
            }
        }
    )*};
}
owners!(OwnedFd, File, TcpListener, UnixListener);

/// One that its owner shares with a thread.
impl<'de> DeserializeAs<'de, Arc<TcpListener>> for Descriptor {
    fn deserialize_as<D: Deserializer<'de>>(input: D) -> Result<Arc<TcpListener>, D::Error> {
        <Self as DeserializeAs<TcpListener>>::deserialize_as(input).map(Arc::new)
    }
}

/// The descriptors of a saved state, whose owner must keep them open for as long as this lives.
pub struct DescriptorsToPass(BTreeSet<RawFd>);

impl DescriptorsToPass {
    /// Starts a new list, to which every descriptor that the calling thread saves is added.
    pub fn begin() {
        SAVED.take();
    }

    /// Takes that list.
    pub fn take() -> Self {
        Self(SAVED.take())
    }

    /// What [`inherit`] needs.
    pub fn numbers(&self) -> Vec<RawFd> {
        self.0.iter().copied().collect()
    }

    /// Lets them outlast an exec, until this is dropped. No child may be started meanwhile.
    pub fn keep_across_exec(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|&number| set_flags(number, 0))
    }
}

impl Drop for DescriptorsToPass {
    fn drop(&mut self) {
        for &number in &self.0 {
            let _ = set_flags(number, libc::FD_CLOEXEC);
        }
    }
}

#[allow(unsafe_code)]
fn set_flags(number: RawFd, flags: i32) -> io::Result<()> {
    // SAFETY: it takes no pointer, and fails for a number that isn't open.
    if unsafe { libc::fcntl(number, libc::F_SETFD, flags) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

/// Takes the descriptors that the earlier program passed on, for the state that the calling thread reads next.
///
/// # Safety
/// Nothing else in this process may own any of them.
#[allow(unsafe_code)]
pub unsafe fn inherit(numbers: &[RawFd]) -> io::Result<()> {
    for &number in BTreeSet::from_iter(numbers) {
        set_flags(number, libc::FD_CLOEXEC)?;
        // SAFETY: it is open, since its flags could be set, and the caller says that it has no owner.
        let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
        INHERITED.with_borrow_mut(|inherited| inherited.insert(number, Arc::new(descriptor)));
    }
    Ok(())
}

/// Closes the inherited descriptors that this version had no field for.
pub fn close_unclaimed() {
    INHERITED.take();
}

/// From now on the calling thread reads states only to see whether it can. It gets a stand-in for each descriptor.
pub fn begin_trial() -> io::Result<()> {
    STAND_IN.set(Some(Arc::new(SharedMemory::new_file()?)));
    Ok(())
}

/// Whether the state that is being read still belongs to another process, so that dropping it must delete nothing.
pub fn is_trial() -> bool {
    STAND_IN.with_borrow(Option::is_some)
}
