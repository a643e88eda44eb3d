//! What a daemon needs of its host in order to be reached.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::process::{Resource, Rlimit};

/// Returns the limit that there was, which is the one for tasks: a program that uses `select` breaks with a high one.
pub fn raise_descriptor_limit() -> Option<u64> {
    let Rlimit { current, maximum } = rustix::process::getrlimit(Resource::Nofile);
    if let Err(error) = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        tracing::warn!(%error, "can't raise the limit on open files");
    }
    current
}

/// The addresses at which peers can reach a port. A wildcard stands for the host's interfaces, and then loopback.
pub fn advertised(bound: SocketAddr, advertise: Option<&str>) -> Vec<String> {
    let with_port = |host: &str| match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, bound.port()).to_string(),
        Err(_) if crate::port_of(host).is_some() => host.to_owned(),
        Err(_) => format!("{host}:{}", bound.port()),
    };
    if let Some(address) = advertise {
        return vec![with_port(address)];
    }
    if !bound.ip().is_unspecified() {
        return vec![bound.to_string()];
    }
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let reachable = interfaces.iter().filter(|it| !it.is_loopback() && !it.is_link_local()).map(|it| it.ip());
    let loopback: IpAddr =
        if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let ips = reachable.filter(|ip| ip.is_ipv4() || bound.is_ipv6()).chain([loopback]);
    ips.map(|ip| with_port(&ip.to_string())).collect()
}
