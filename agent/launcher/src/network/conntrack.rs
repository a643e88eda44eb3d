//! Makes the kernel forget UDP flows that lead to the wrong place. It applies NAT rules only to a flow's first packet, so a
//! client that keeps sending would never reach a port's new task.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;

use netlink_bindings::conntrack::{IterableConntrackAttrs, Nfgenmsg, PushConntrackAttrs, Request};
use netlink_bindings::traits::{NetlinkRequest, Protocol, Pusher};
use netlink_socket2::NetlinkSocket;

use super::links::Route;
use super::nftables::UDP;

/// UDP ports of the host, each with the task that it now leads to, if any.
pub(super) type ChangedPorts = BTreeMap<u16, Option<Ipv4Addr>>;

/// The library has no such request.
struct DeleteFlow(Vec<u8>);

impl NetlinkRequest for DeleteFlow {
    type ReplyType<'a> = ();

    fn protocol(&self) -> Protocol {
        const IPCTNL_MSG_CT_DELETE: u16 = 2;
        let request_type = (libc::NFNL_SUBSYS_CTNETLINK as u16) << 8 | IPCTNL_MSG_CT_DELETE;
        Protocol::Raw { protonum: libc::NETLINK_NETFILTER as u16, request_type }
    }

    fn flags(&self) -> u16 {
        0
    }

    fn payload(&self) -> &[u8] {
        &self.0
    }

    fn decode_reply(_: &[u8]) {}
}

pub(super) fn forget_stale_flows(ports: &ChangedPorts, routes: &[Route]) -> io::Result<()> {
    const FILTER_BY_PROTOCOL: u32 = 1 << 3;
    let header = Nfgenmsg { nfgen_family: libc::AF_INET as u8, ..Nfgenmsg::default() };
    let deletion = |flow: IterableConntrackAttrs<'_>| {
        let original = flow.get_tuple_orig().ok()?;
        let (transport, destination) =
            (original.get_tuple_proto().ok()?, original.get_tuple_ip().ok()?.get_ip_v4_dst().ok()?);
        let wanted = ports.get(&transport.get_proto_dst_port().ok()?)?;
        let answerer = flow.get_tuple_reply().ok()?.get_tuple_ip().ok()?.get_ip_v4_src().ok()?;
        let is_stale = transport.get_proto_num().ok()? == UDP
            && routes.iter().any(|route| route.is_local && route.destination.contains(destination))
            && *wanted != Some(answerer);
        is_stale.then(|| {
            let mut bytes = header.as_slice().to_vec();
            PushConntrackAttrs::new(&mut bytes).nested_tuple_orig().as_vec_mut().extend(original.get_buf());
            DeleteFlow(bytes)
        })
    };
    let mut request = Request::new().op_get_dump(&header);
    request.encode().nested_tuple_orig().nested_tuple_proto().push_proto_num(UDP);
    request.encode().nested_filter().push_orig_flags(FILTER_BY_PROTOCOL).push_reply_flags(0);
    let (mut socket, mut stale) = (NetlinkSocket::new(), Vec::new());
    let mut replies = socket.request(&request)?;
    while let Some((_, flow)) = replies.recv().transpose()? {
        stale.extend(deletion(flow));
    }
    for request in stale {
        // It may have expired.
        let _ = socket.request(&request)?.recv_ack();
    }
    Ok(())
}
