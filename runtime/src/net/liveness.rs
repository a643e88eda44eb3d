//! Tells a peer whose host is gone from one that only doesn't read.
//!
//! `TCP_USER_TIMEOUT` can't: it also ends a connection whose window stays closed, although the peer's kernel answers
//! every probe. So the kernel is asked what it has sent that has no answer.

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

/// How long the peer of an idle connection may be silent, unless a shorter limit is set.
pub const DEFAULT_SILENCE_LIMIT: Duration = Duration::from_secs(30);
/// Keepalive probes are whole seconds apart, and two must go unanswered.
const SHORTEST_LIMIT: Duration = Duration::from_secs(2);
/// How long the answer to a segment may take.
const ANSWER_TIME: Duration = Duration::from_millis(200);

/// Has the kernel probe often enough for [`next_check`] to keep this limit.
#[cfg(feature = "shards")]
pub(crate) fn probe_within(socket: impl AsFd, limit: Duration) {
    use rustix::net::sockopt;
    /// From Linux 6.15 on. Before that, probes of a closed window come up to two minutes apart.
    const TCP_RTO_MAX_MS: libc::c_int = 44;

    let part = |parts: u64, max: u64| Duration::from_secs(limit.as_secs().div_ceil(parts).clamp(1, max));
    // A failure only makes a loss take longer to notice.
    let _ = sockopt::set_tcp_keepidle(&socket, part(4, 15));
    let _ = sockopt::set_tcp_keepintvl(&socket, part(16, 3600));
    let _ = sockopt::set_tcp_keepcnt(&socket, 32);
    let longest_pause_ms = part(4, 120).as_millis() as libc::c_int;
    #[allow(unsafe_code)]
    // SAFETY: the pointer and the length are those of a live integer.
    unsafe {
        libc::setsockopt(
            socket.as_fd().as_raw_fd(),
            libc::IPPROTO_TCP,
            TCP_RTO_MAX_MS,
            (&raw const longest_pause_ms).cast(),
            size_of::<libc::c_int>() as libc::socklen_t,
        )
    };
}

/// How soon to ask again, unless the peer's host has left the socket unanswered for `limit`.
pub(crate) fn next_check(socket: impl AsFd, limit: Duration) -> Option<Duration> {
    let limit = limit.max(SHORTEST_LIMIT);
    let Some(info) = tcp_info(socket) else { return Some(limit) };
    let [since_ack, since_sent] =
        [info.tcpi_last_ack_recv, info.tcpi_last_data_sent].map(|ms| Duration::from_millis(ms.into()));
    let has_unanswered_data = info.tcpi_unacked > 0 && (ANSWER_TIME..=since_ack).contains(&since_sent);
    // The answer to the last probe may be on its way.
    let is_unanswered = has_unanswered_data || info.tcpi_probes >= 2;
    (since_ack < limit || !is_unanswered).then(|| limit.saturating_sub(since_ack).max(ANSWER_TIME))
}

/// There is none for a Unix socket.
#[allow(unsafe_code)]
fn tcp_info(socket: impl AsFd) -> Option<libc::tcp_info> {
    let mut length = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the struct has only integers, and the kernel writes no more than `length` bytes to it.
    unsafe {
        let mut info: libc::tcp_info = std::mem::zeroed();
        let fd = socket.as_fd().as_raw_fd();
        let status =
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut length);
        (status == 0).then_some(info)
    }
}
