//! Which addresses a daemon tells its peers, and what to do if it can't listen.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::access::port_of;

/// The most of a host's own addresses that peers are given. Each that is silent delays them.
const MAX_ADDRESSES: usize = 16;

/// The addresses at which peers can reach a port. A wildcard stands for the host's interfaces, and then loopback.
pub fn advertised(bound: SocketAddr, advertise: Option<&str>) -> Vec<String> {
    let with_port = |host: &str| match host.parse::<IpAddr>() {
        Ok(ip) => SocketAddr::new(ip, bound.port()).to_string(),
        Err(_) if port_of(host).is_some() => host.to_owned(),
        Err(_) => format!("{host}:{}", bound.port()),
    };
    if let Some(address) = advertise {
        return vec![with_port(address)];
    }
    if !bound.ip().is_unspecified() {
        return vec![bound.to_string()];
    }
    let mut interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    // Interfaces without a carrier go last: one may get it later, but an idle container bridge leads nowhere.
    interfaces.sort_by_key(|it| !it.is_oper_up());
    let reachable = interfaces.iter().filter(|it| !it.is_loopback() && !it.is_link_local()).map(|it| it.ip());
    let loopback: IpAddr =
        if bound.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let ips = reachable.filter(|ip| ip.is_ipv4() || bound.is_ipv6()).take(MAX_ADDRESSES).chain([loopback]);
    ips.map(|ip| with_port(&ip.to_string())).collect()
}

/// What to do about an address, given by `flag`, that can't be listened on.
pub fn listen_hint(flag: &str, address: &str, cause: &io::Error) -> String {
    let port = port_of(address).unwrap_or_default();
    match cause.kind() {
        io::ErrorKind::AddrInUse => format!(
            "give {flag} another port, or 0 for a free one; `ss -ltnp sport = {port}` shows what has this one"
        ),
        io::ErrorKind::PermissionDenied => format!("give {flag} a port above 1023"),
        _ => format!(
            "give {flag} an address or a name of this host, or 0.0.0.0:{port} for all of its IPv4 ones"
        ),
    }
}
