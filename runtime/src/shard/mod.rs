//! What daemons run on. A shard is a pinned thread that owns its sockets and state. Shards share nothing, and send
//! each other batches through bounded mailboxes.
//!
//! A daemon implements `Shard` and sees the world through `Network` (both in `network`), so the simulator can run whole
//! shards. `event_loop` drives a real one, whose `connections` do their I/O through a `backend`.

#[cfg(feature = "shards")]
pub(crate) mod backend;
#[cfg(feature = "shards")]
mod buffer_pool;
#[cfg(feature = "shards")]
pub(crate) mod connections;
#[cfg(feature = "shards")]
pub(crate) mod event_loop;
#[cfg(feature = "shards")]
mod http_codec;
pub(crate) mod mailbox;
#[cfg(feature = "shards")]
pub(crate) mod network;
