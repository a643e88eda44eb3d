//! `kaon doctor`: what on this host, or in its cluster, stops or slows kaon.

mod cluster;
mod finding;
mod host;
mod judge;
mod masters;

use kaon_client::Stream;

use self::finding::Level;
use self::host::Host;
use crate::cluster::connect::Common;
use crate::failure::{Failure, status};
use crate::output::sink::Sink;

pub fn run(args: Common, sink: &mut Sink) -> Result<u8, Failure> {
    let (host, answer) = (judge::host(&Host::read()), cluster::ask(args.access));
    let masters = if let cluster::Answer::Welcomed(file, _) = &answer { masters::check(file) } else { None };
    let cluster = Vec::from_iter([cluster::judge(answer)].into_iter().chain(masters));
    for finding in host.iter().chain(&cluster) {
        let text = if args.json { finding.json_line() } else { finding.to_string() };
        sink.write(Stream::Stdout, text.as_bytes())?;
    }
    Ok(if host.iter().any(|finding| finding.level == Level::Error) {
        status::UNFIT_HOST
    } else if cluster.iter().any(|finding| finding.level == Level::Error) {
        status::CLUSTER
    } else {
        status::SUCCESS
    })
}
