//! Whom a child runs as.
//!
//! A child that changes its ids still shares the launcher's memory. At that change the kernel marks the memory as not
//! dumpable, which closes it to the new ids, and forgets the child's parent-death signal.

use super::failure::{Failure, Step};
use super::{address, call, must, stand_alone};

/// To the calls that set ids, this leaves one as it is.
const SAME: usize = u32::MAX as usize;

#[derive(PartialEq, Eq)]
pub(crate) struct Identity {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Identity {
    /// For good. Root keeps these capabilities, and no program gains any. The child must have closed the launcher's
    /// descriptors, which a path through `/proc/self/fd` would lead to.
    pub(super) fn assume(&self, capabilities: u64) -> Result<(), Failure> {
        const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
        let (step, uid) = (Step::Identity, self.uid as usize);
        // Whoever inherits a keyring may read its keys. A kernel or a filter may allow no keyrings at all.
        call(libc::SYS_keyctl, [libc::KEYCTL_JOIN_SESSION_KEYRING as usize]);
        self.set_groups()?;
        must(step, libc::SYS_setresgid, [self.gid as usize; 3])?;
        if uid != 0 {
            // Otherwise it could not open /dev/stdout.
            (1..=2)
                .filter(|&output| is_pipe(output))
                .for_each(|output| _ = call(libc::SYS_fchown, [output, uid, SAME]));
            must(step, libc::SYS_setresuid, [uid; 3])?;
        }
        let kept = if uid == 0 { capabilities as u32 } else { 0 };
        // Effective, permitted and inheritable: of the first 32, and then of the rest.
        let (mut header, sets) = ([CAPABILITY_VERSION_3, 0], [kept, kept, 0, 0, 0, 0]);
        must(step, libc::SYS_capset, [&raw mut header as usize, address(&sets)])?;
        must(step, libc::SYS_prctl, [libc::PR_SET_NO_NEW_PRIVS as usize, 1]).map(drop)
    }

    fn set_groups(&self) -> Result<(), Failure> {
        must(Step::Identity, libc::SYS_setgroups, [self.groups.len(), self.groups.as_ptr() as usize])
            .map(drop)
    }
}

/// Does something with an account's rights alone, if there is one, and is then root again. Meanwhile the account can't
/// signal it.
pub(super) fn acting_as<T>(
    account: Option<&Identity>,
    act: impl FnOnce() -> Result<T, Failure>,
) -> Result<T, Failure> {
    let Some(account) = account else { return act() };
    account.set_groups()?;
    must(Step::Identity, libc::SYS_setresgid, [SAME, account.gid as usize, SAME])?;
    must(Step::Identity, libc::SYS_setresuid, [SAME, account.uid as usize, SAME])?;
    let done = act();
    must(Step::Identity, libc::SYS_setresuid, [SAME, 0, SAME])?;
    must(Step::Identity, libc::SYS_setresgid, [SAME, call(libc::SYS_getgid, []) as usize, SAME])?;
    stand_alone().and(done)
}

pub(super) fn is_pipe(fd: usize) -> bool {
    call(libc::SYS_fcntl, [fd, libc::F_GETPIPE_SZ as usize]) > 0
}
