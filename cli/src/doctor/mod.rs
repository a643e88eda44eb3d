//! `kaon doctor`: what on this host, or in its cluster, stops or slows kaon.

mod cluster;
mod finding;
mod host;
mod judge;

use kaon_client::Stream;

use self::finding::Level;
use self::host::Host;
use crate::failure::{Failure, status};
use crate::request::Common;
use crate::sink::Sink;

pub fn run(args: Common, sink: &mut Sink) -> Result<u8, Failure> {
    let (host, cluster) = (judge::host(&Host::read()), cluster::judge(cluster::ask(args.access)));
    for finding in host.iter().chain([&cluster]) {
        let text = if args.json { finding.json_line() } else { finding.to_string() };
        sink.write(Stream::Stdout, text.as_bytes())?;
    }
    Ok(if host.iter().any(|finding| finding.level == Level::Error) {
        status::UNFIT_HOST
    } else if cluster.level == Level::Error {
        status::CLUSTER
    } else {
        status::SUCCESS
    })
}
