//! Who leads among several masters, whether the others could take over, and whether etcd serves.

use std::path::Path;

use kaon_runtime::{Access, LeaderDiscovery};
use kaon_schema::message::{Endpoint, Masters};

use super::finding::{Check, Finding};

/// There is none for a single master, or where no leader answers.
pub fn check(file: &Path) -> Option<Finding> {
    let (access, leader_discovery) = (Access::load(file).ok()?, LeaderDiscovery::default());
    leader_discovery.dial(&access.endpoint(), 0, &access.token).ok()?;
    let Masters { epoch, leader, standbys, trouble, .. } = leader_discovery.masters();
    let answers = |standby: &&Endpoint| {
        let endpoint = Endpoint { certificate: access.certificate.clone(), ..Endpoint::clone(standby) };
        kaon_runtime::dial(&endpoint, 0, &access.token).is_ok()
    };
    let (up, down): (Vec<_>, Vec<_>) = standbys.iter().partition(answers);
    let [up, down] = [up, down]
        .map(|all| Vec::from_iter(all.iter().filter_map(|it| Some(&**it.addresses.first()?))).join(", "));
    let mut standing = format!("{} leads, in epoch {epoch}", leader.first()?);
    for (label, addresses) in
        [("standing by", &up), ("down", &down)].into_iter().filter(|(_, it)| !it.is_empty())
    {
        standing += &format!("; {label}: {addresses}");
    }
    let check = Check("masters");
    Some(match trouble.split_once("\n  hint: ") {
        Some((cause, cure)) => check.error(format!("{standing}; {cause}"), cure),
        None if up.is_empty() => {
            check.warning(format!("{standing}; none could take over"), "start another master")
        }
        None if !down.is_empty() => check.warning(standing, "start those that are down"),
        None => check.ok(standing),
    })
}
