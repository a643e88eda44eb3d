//! Chooses the ports at which load balancers offer services. Nothing in kaon listens on them.

use std::collections::BTreeSet;

use kaon_schema::message::{Denial, Denied};

/// It ends where the ports that agents hand out begin.
const RANGE: std::ops::Range<u32> = 10_000..20_000;

/// Replaces each 0 with the port that the service had in that place, or else with one that isn't `taken`.
pub(super) fn assign(ports: &mut [u32], old: &[u32], taken: impl Iterator<Item = u32>) -> Result<(), Denied> {
    for (at, &kept) in old.iter().enumerate().take(ports.len()) {
        if ports[at] == 0 && !ports.contains(&kept) {
            ports[at] = kept;
        }
    }
    if !ports.contains(&0) {
        return Ok(());
    }
    let taken = BTreeSet::from_iter(taken.chain(ports.iter().copied()));
    let mut free = RANGE.filter(|port| !taken.contains(port));
    for port in ports.iter_mut().filter(|port| **port == 0) {
        *port = free.next().ok_or_else(|| {
            let message =
                format!("no service port from {} to {} is free; name one", RANGE.start, RANGE.end - 1);
            Denied::new(Denial::Conflict, message)
        })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_kept_unless_it_has_moved_and_a_new_one_is_nobodys() {
        let mut ports = [0, 0, 10_002, 0];
        assign(&mut ports, &[10_005, 10_002], [10_000, 10_005].into_iter()).unwrap();
        assert_eq!(ports, [10_005, 10_001, 10_002, 10_003]);
        assert!(assign(&mut [0], &[], RANGE).is_err());
    }
}
