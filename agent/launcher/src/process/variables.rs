//! The variables that a task gets by default.

/// The start of the entry that tells a task how many cpus it has.
pub(super) const THREADS: &[u8] = b"OMP_NUM_THREADS=";

/// Whether an entry of an environment is for the variable of this name.
pub(super) fn sets(entry: &[u8], name: &str) -> bool {
    entry.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.starts_with(b"="))
}

pub(super) fn port_variables(ports: &[u32]) -> Vec<(String, String)> {
    let Some(first) = ports.first() else { return Vec::new() };
    let all = Vec::from_iter(ports.iter().map(u32::to_string));
    let mut variables = vec![("PORT".into(), first.to_string()), ("PORTS".into(), all.join(","))];
    variables.extend(all.into_iter().enumerate().map(|(n, port)| (format!("PORT{n}"), port)));
    variables
}
