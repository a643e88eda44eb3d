//! Real seccomp filters, as container runtimes and hardened hosts have them.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Has these system calls fail with `errno`, in the command and in all that it starts.
#[allow(unsafe_code)]
pub fn forbid(command: &mut Command, syscalls: &[i64], errno: i32) {
    let always = syscalls.iter().map(|&syscall| (syscall, Vec::new())).collect();
    let machine = std::env::consts::ARCH.try_into().expect("seccompiler knows this machine");
    let filter =
        SeccompFilter::new(always, SeccompAction::Allow, SeccompAction::Errno(errno as u32), machine);
    let program: BpfProgram = filter.and_then(TryInto::try_into).expect("the filter is a small one");
    let install = move || seccompiler::apply_filter(&program).map_err(|_| io::Error::last_os_error());
    // SAFETY: between fork and exec it makes two system calls, and allocates nothing.
    unsafe { command.pre_exec(install) };
}
