//! A task's environment: what it inherits, and what its job sets.

use std::collections::BTreeMap;
use std::ffi::{CStr, OsString, c_char};
use std::os::unix::ffi::OsStrExt;

use kaon_schema::Word;

use super::BadJob;
use super::placeholders::{self, Scope};
use super::shell::VALUE_PREFIX;

/// What belongs to one login or one host, and so is not inherited.
const LOCAL_PREFIXES: [&[u8]; 3] = [b"KAON_", b"SSH_", b"SLURM_"];
const LOCAL_NAMES: [&[u8]; 4] = [b"DISPLAY", b"TMPDIR", b"CUDA_VISIBLE_DEVICES", b"NOTIFY_SOCKET"];
const RESERVED_NAMES: [&str; 5] = ["KAON_JOB", "KAON_INDEX", "KAON_ATTEMPT", "KAON_AGENT", "KAON_INPUT"];

/// A variable for a job's tasks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Variable {
    /// Its name.
    pub name: OsString,
    /// Its value, with placeholders. Without one it has this process's value, as it is.
    pub value: Option<OsString>,
}

/// The job's own `NAME=VALUE` entries. Of those with one name, the last counts.
pub(super) fn own(variables: &[Variable], scope: &Scope) -> Result<Vec<Word>, BadJob> {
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
            Some(value) => placeholders::append(&mut entry, value.as_bytes(), scope)?,
            None => {
                let unset = || BadJob::UnsetVariable(name.display().to_string());
                entry.text.extend(std::env::var_os(name).ok_or_else(unset)?.as_bytes());
            }
        }
        entries.extend((last_of[name] == at).then_some(entry));
    }
    Ok(entries)
}

/// This process's entries, each ended by a NUL, less those that `own` replaces.
pub(super) fn inherited(own: &[Word], starts_elsewhere: bool) -> Vec<u8> {
    let mut entries = Vec::with_capacity(4096);
    for_each_entry(|entry| {
        let Some(name) = entry.iter().position(|&byte| byte == b'=').map(|end| &entry[..end]) else { return };
        let is_replaced = own.iter().any(|word| word.text.starts_with(&entry[..=name.len()]));
        let is_local =
            LOCAL_NAMES.contains(&name) || LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        if !(is_local || is_replaced || (starts_elsewhere && name == b"PWD")) {
            entries.extend_from_slice(entry);
        }
    });
    entries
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
    fn the_last_value_of_each_name_counts_among_any_number() {
        let variable = |at: u32| Variable {
            name: format!("V{}", at % 50_000).into(),
            value: Some(at.to_string().into()),
        };
        let entries = own(&Vec::from_iter((0..50_002).map(variable)), &Scope::Nothing).unwrap();
        let wanted = (2..50_002).map(|at| Word::literal(format!("V{}={at}", at % 50_000)));
        assert!(entries.into_iter().eq(wanted));
    }
}
