//! What daemons run on. A shard is a pinned thread that owns its sockets and state. Shards share nothing, and send
//! each other batches through bounded mailboxes.
//!
//! A daemon implements `Shard` and sees the world through `Network` (both in `network`), so the simulator can run whole
//! shards. `event_loop` drives a real one, on a `backend`.
//!
//! Six choices come from measuring glommio:
//!
//! | Choice | Why |
//! |---|---|
//! | A plain thread accepts connections | glommio's listeners silently share a port, and a socket must reach the shard that its preamble names |
//! | A shard with work left wakes itself through its mailbox | That polls the ring between turns, with no preemption timer |
//! | The first ready socket is served from its waker, and the shard then yields | glommio resets its timers before it runs a woken task, which takes longer than the turn |
//! | glommio's preemption timer is off | If it fires between a poll and the first task, the shard sleeps without running that task |
//! | A thread keeps a shard's alarm | A pending glommio timer costs two more system calls at every sleep |
//! | A shard with over 256 connections moves to epoll | glommio cancels its timers at every sleep, and the kernel searches the polls of all sockets for each. With 10,000, a heartbeat costs three times as much as on epoll |

#[cfg(feature = "shards")]
mod alarm;
#[cfg(feature = "shards")]
pub(crate) mod backend;
#[cfg(feature = "shards")]
mod buffer_pool;
#[cfg(feature = "shards")]
mod connections;
#[cfg(feature = "shards")]
pub(crate) mod event_loop;
#[cfg(feature = "shards")]
mod http_codec;
pub(crate) mod mailbox;
#[cfg(feature = "shards")]
mod migration;
#[cfg(feature = "shards")]
pub(crate) mod network;
#[cfg(feature = "shards")]
mod readiness;
