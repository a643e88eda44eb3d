//! `kaon doctor`: finds what stops or slows kaon on this host or in its cluster.

mod cluster_checks;
mod finding;
mod host;
mod host_checks;
mod master_checks;

use kaon_client::Stream;

use self::finding::Severity;
use self::host::HostFacts;
use crate::cluster::connect::ClusterFlags;
use crate::failure::{Failure, status};
use crate::output::sink::Sink;

pub fn run(args: ClusterFlags, sink: &mut Sink) -> Result<u8, Failure> {
    let host = host_checks::check_all(&HostFacts::read());
    let cluster = cluster_checks::check_all(args.access);
    for finding in host.iter().chain(&cluster) {
        let text = if args.json { finding.json_line() } else { finding.to_string() };
        sink.write(Stream::Stdout, text.as_bytes())?;
    }
    Ok(if host.iter().any(|finding| finding.level == Severity::Error) {
        status::UNFIT_HOST
    } else if cluster.iter().any(|finding| finding.level == Severity::Error) {
        status::CLUSTER
    } else {
        status::SUCCESS
    })
}
