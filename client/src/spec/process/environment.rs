//! A task's environment: what it inherits, and what its job sets.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;

use kaon_schema::{MilliCpus, Template, Word};

use crate::spec::BadJob;
use crate::spec::placeholders::{self, InputKind};
use crate::spec::shell::VALUE_PREFIX;

/// What belongs to the caller's host or login, and so reaches only the tasks of an embedded cluster.
const LOCAL_PREFIXES: [&[u8]; 5] = [b"KAON_", b"SSH_", b"SLURM_", b"XDG_SESSION_", b"WATCHDOG_"];
const LOCAL_NAMES: [&[u8]; 21] = [
    b"CUDA_VISIBLE_DEVICES",
    b"DBUS_SESSION_BUS_ADDRESS",
    b"DISPLAY",
    b"GPG_AGENT_INFO",
    b"GPG_TTY",
    b"GPU_DEVICE_ORDINAL",
    b"HIP_VISIBLE_DEVICES",
    b"HOSTNAME",
    b"INVOCATION_ID",
    b"JOURNAL_STREAM",
    b"NOTIFY_SOCKET",
    b"NVIDIA_VISIBLE_DEVICES",
    b"ROCR_VISIBLE_DEVICES",
    b"STY",
    b"TMPDIR",
    b"TMUX",
    b"TMUX_PANE",
    b"WAYLAND_DISPLAY",
    b"XAUTHORITY",
    b"XDG_RUNTIME_DIR",
    b"ZE_AFFINITY_MASK",
];
/// Of kaon's own variables, the ones that users set. The others describe the task that the caller may itself be.
const SETTINGS: [&[u8]; 4] = [b"KAON_ACCESS", b"KAON_IO", b"KAON_NO_LOCAL", b"KAON_NO_TRACE"];
const RESERVED_NAMES: [&str; 5] = ["KAON_JOB", "KAON_INDEX", "KAON_ATTEMPT", "KAON_AGENT", "KAON_INPUT"];

/// Each variable that sizes a library's thread pool, and the others that the library reads if that one is unset.
const THREAD_LIMITS: [(&str, &[&str]); 8] = [
    ("OMP_NUM_THREADS", &[]),
    ("OPENBLAS_NUM_THREADS", &["GOTO_NUM_THREADS", "OMP_NUM_THREADS"]),
    ("MKL_NUM_THREADS", &["OMP_NUM_THREADS"]),
    ("BLIS_NUM_THREADS", &["OMP_NUM_THREADS"]),
    ("NUMEXPR_NUM_THREADS", &["NUMEXPR_MAX_THREADS", "OMP_NUM_THREADS"]),
    ("NUMBA_NUM_THREADS", &[]),
    ("RAYON_NUM_THREADS", &[]),
    ("POLARS_MAX_THREADS", &[]),
];

/// A variable for a job's tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// Its name.
    pub name: OsString,
    /// Its value, with placeholders. Without one it has this process's value, as it is.
    pub value: Option<OsString>,
}

/// Whether bash has passed this process a function of this name.
pub(in crate::spec) fn is_exported_function(name: &str) -> bool {
    !name.contains(['=', '\0']) && std::env::var_os(format!("BASH_FUNC_{name}%%")).is_some()
}

/// The job's own `NAME=VALUE` entries. Of those with one name, the last counts.
pub(in crate::spec) fn own(variables: &[Variable], input_kind: &InputKind) -> Result<Vec<Word>, BadJob> {
    let last_of = BTreeMap::from_iter(variables.iter().enumerate().map(|(at, it)| (&it.name, at)));
    let mut entries = Vec::new();
    for (at, Variable { name, value }) in variables.iter().enumerate() {
        if name.is_empty() || name.as_bytes().contains(&b'=') {
            return Err(BadJob::VariableName(name.clone()));
        }
        if RESERVED_NAMES.iter().any(|reserved| name == reserved)
            || name.as_bytes().starts_with(VALUE_PREFIX.as_bytes())
        {
            return Err(BadJob::ReservedVariable(name.clone()));
        }
        let mut entry = Word::literal([name.as_bytes(), b"="].concat());
        match value {
            Some(value) => placeholders::append(&mut entry, value.as_bytes(), input_kind)?,
            None => {
                let unset = || match name.display().to_string() {
                    name if is_exported_function(&name) => BadJob::FunctionAsVariable(name),
                    name => BadJob::UnsetVariable(name),
                };
                entry.text.extend(std::env::var_os(name).ok_or_else(unset)?.as_bytes());
            }
        }
        if last_of[name] == at {
            entries.push(entry);
        }
    }
    Ok(entries)
}

/// This process's entries, each ended by a NUL, less the local ones and those that `own` replaces. `PWD` and `OLDPWD` are
/// as a shell in `directory` would have them, but for `PWD` after a `cd`, which the agent sets.
pub(in crate::spec) fn inherited(own: &[Word], directory: &[u8], starts_elsewhere: bool) -> Vec<u8> {
    let (mut entries, mut pwd) = (Vec::with_capacity(4096), None);
    for_each_entry(|entry| match name_of(entry) {
        Some(b"PWD") => pwd = Some(entry[4..entry.len() - 1].to_vec()),
        Some(b"OLDPWD") if starts_elsewhere => {}
        Some(name) if !is_local(name) && !is_replaced(name, own) => entries.extend_from_slice(entry),
        _ => {}
    });
    if pwd.is_none() && !starts_elsewhere {
        return entries;
    }
    // A program that has changed its directory has a stale `PWD`.
    let leads_here = |pwd: &Vec<u8>| {
        let resolved = || std::fs::canonicalize(OsStr::from_bytes(pwd));
        pwd == directory
            || (pwd.starts_with(b"/") && resolved().is_ok_and(|it| it.as_os_str().as_bytes() == directory))
    };
    let pwd = pwd.filter(leads_here).unwrap_or_else(|| directory.to_vec());
    for name in [&b"PWD"[..]].into_iter().chain(starts_elsewhere.then_some(&b"OLDPWD"[..])) {
        if !is_replaced(name, own) {
            entries.extend([name, b"=", &pwd, b"\0"].concat());
        }
    }
    entries
}

/// Adds the entries that [`inherited`] leaves out, for tasks that run on this host.
pub(in crate::spec) fn add_local(template: &mut Template) {
    for_each_entry(|entry| {
        if let Some(name) = name_of(entry)
            && is_local(name)
            && (!name.starts_with(b"KAON_") || SETTINGS.contains(&name))
            && !is_replaced(name, &template.env)
        {
            template.inherited_env.extend_from_slice(entry);
        }
    });
}

fn name_of(entry: &[u8]) -> Option<&[u8]> {
    entry.iter().position(|&byte| byte == b'=').map(|end| &entry[..end])
}

fn is_local(name: &[u8]) -> bool {
    LOCAL_NAMES.contains(&name) || LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

fn is_replaced(name: &[u8], own: &[Word]) -> bool {
    own.iter().any(|word| name_of(&word.text) == Some(name))
}

/// Limits the thread pools of tasks that run side by side to their cpus, where the caller has set no limit. Otherwise
/// each task would start a thread for every core of its host.
pub(in crate::spec) fn limit_threads(template: &mut Template, cpus: MilliCpus) {
    let is_set = |name: &str| {
        let own = template.env.iter().map(|word| &word.text[..]);
        let mut entries = own.chain(template.inherited_env.split(|&byte| byte == 0));
        entries.any(|entry| entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"=")))
    };
    let unset =
        THREAD_LIMITS.iter().filter(|(name, others)| !is_set(name) && !others.iter().any(|it| is_set(it)));
    let entries = Vec::from_iter(unset.map(|(name, _)| format!("{name}={}", (cpus.0 / 1000).max(1))));
    if template.container.is_some() {
        // An image's variables take the place of inherited ones.
        template.env.extend(entries.into_iter().map(Word::literal));
    } else {
        template.inherited_env.extend(entries.iter().flat_map(|entry| entry.bytes().chain([0])));
    }
}

/// Visits each entry with its NUL. `std::env::vars_os` copies every name and value, which takes a fiftieth of a
/// whole short task.
#[allow(unsafe_code)]
fn for_each_entry(mut visit: impl FnMut(&[u8])) {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    // SAFETY: it is null, or a null-ended array of C strings. Whoever changes it must ensure that no other
    // thread reads it meanwhile, as for `getenv`.
    unsafe {
        let mut next = environ;
        while !next.is_null() && !(*next).is_null() {
            visit(CStr::from_ptr(*next).to_bytes_with_nul());
            next = next.add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_limited_unless_a_library_would_follow_a_variable_of_the_callers() {
        let limits = |inherited: &str, milli_cpus| {
            let mut template = Template { inherited_env: inherited.into(), ..Template::default() };
            limit_threads(&mut template, MilliCpus(milli_cpus));
            String::from_utf8(template.inherited_env).unwrap()
        };
        assert!(limits("", 100).starts_with("OMP_NUM_THREADS=1\0OPENBLAS_NUM_THREADS=1\0"));
        assert!(limits("MKL_NUM_THREADS=9\0", 3500).contains("OPENBLAS_NUM_THREADS=3\0BLIS"));
        assert!(limits("OMP_NUM_THREADS=9\0", 1000).starts_with("OMP_NUM_THREADS=9\0NUMBA_NUM_THREADS=1\0"));
    }

    #[test]
    fn the_last_value_of_each_name_counts_among_any_number() {
        let variable = |at: u32| Variable {
            name: format!("V{}", at % 50_000).into(),
            value: Some(at.to_string().into()),
        };
        let entries = own(&Vec::from_iter((0..50_002).map(variable)), &InputKind::Nothing).unwrap();
        let wanted = (2..50_002).map(|at| Word::literal(format!("V{}={at}", at % 50_000)));
        assert!(entries.into_iter().eq(wanted));
    }
}
