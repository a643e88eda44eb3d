//! Checks a cluster with several masters: which one leads, whether a standby could take over, and whether etcd works.

use std::path::Path;

use kaon_runtime::{Access, LeaderDiscovery};
use kaon_schema::message::{Endpoint, Masters};

use super::finding::{DoctorCheck, DoctorFinding};

/// Returns `None` for a single master, or if no leader answers.
pub fn check(file: &Path) -> Option<DoctorFinding> {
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
    let mut summary = format!("{} leads, in epoch {epoch}", leader.first()?);
    for (label, addresses) in
        [("standing by", &up), ("down", &down)].into_iter().filter(|(_, it)| !it.is_empty())
    {
        summary += &format!("; {label}: {addresses}");
    }
    let check = DoctorCheck("masters");
    Some(match trouble.split_once("\n  hint: ") {
        Some((cause, hint)) => check.error(format!("{summary}; {cause}"), hint),
        None if up.is_empty() => {
            check.warning(format!("{summary}; none could take over"), "start another master")
        }
        None if !down.is_empty() => check.warning(summary, "start those that are down"),
        None => check.ok(summary),
    })
}
