//! Whom a child runs as.
//!
//! A child that changes its ids still shares the launcher's memory. At that change the kernel marks the memory as not
//! dumpable, which closes it to the new ids, and forgets the child's parent-death signal.

use super::failure::{ChildFailure, ChildStep};
use super::{address, call, join_own_group, must};
use crate::environment::ProcessIdentity;

/// To the calls that set ids, this leaves one as it is.
const SAME: usize = u32::MAX as usize;

impl ProcessIdentity {
    /// Takes on these ids for good. Root keeps these capabilities, and no program gains any. The child must have closed the launcher's
    /// descriptors, which a path through `/proc/self/fd` would lead to.
    pub(super) fn assume(&self, capabilities: u64) -> Result<(), ChildFailure> {
        const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
        let (step, uid) = (ChildStep::Identity, self.uid as usize);
        // Whoever inherits a keyring may read its keys. A kernel or a filter may allow no keyrings at all.
        call(libc::SYS_keyctl, [libc::KEYCTL_JOIN_SESSION_KEYRING as usize]);
        self.set_groups()?;
        must(step, libc::SYS_setresgid, [self.gid as usize; 3])?;
        if uid != 0 {
            // Otherwise it could not open /dev/stdout.
            for output in [1, 2] {
                if is_pipe(output) {
                    call(libc::SYS_fchown, [output, uid, SAME]);
                }
            }
            must(step, libc::SYS_setresuid, [uid; 3])?;
        }
        let (low, high) = if uid == 0 { (capabilities as u32, (capabilities >> 32) as u32) } else { (0, 0) };
        // Effective, permitted and inheritable: of the first 32, and then of the rest.
        let (mut header, sets) = ([CAPABILITY_VERSION_3, 0], [low, low, 0, high, high, 0]);
        must(step, libc::SYS_capset, [&raw mut header as usize, address(&sets)])?;
        must(step, libc::SYS_prctl, [libc::PR_SET_NO_NEW_PRIVS as usize, 1]).map(drop)
    }

    fn set_groups(&self) -> Result<(), ChildFailure> {
        must(ChildStep::Identity, libc::SYS_setgroups, [self.groups.len(), self.groups.as_ptr() as usize])
            .map(drop)
    }
}

/// Does something with an account's rights alone, if there is one, and is then root again. Meanwhile the account can't
/// signal it.
pub(super) fn acting_as<T>(
    account: Option<&ProcessIdentity>,
    act: impl FnOnce() -> Result<T, ChildFailure>,
) -> Result<T, ChildFailure> {
    let Some(account) = account else { return act() };
    account.set_groups()?;
    must(ChildStep::Identity, libc::SYS_setresgid, [SAME, account.gid as usize, SAME])?;
    must(ChildStep::Identity, libc::SYS_setresuid, [SAME, account.uid as usize, SAME])?;
    let done = act();
    must(ChildStep::Identity, libc::SYS_setresuid, [SAME, 0, SAME])?;
    must(ChildStep::Identity, libc::SYS_setresgid, [SAME, call(libc::SYS_getgid, []) as usize, SAME])?;
    join_own_group().and(done)
}

pub(super) fn is_pipe(fd: usize) -> bool {
    call(libc::SYS_fcntl, [fd, libc::F_GETPIPE_SZ as usize]) > 0
}
