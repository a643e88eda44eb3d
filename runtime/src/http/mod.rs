//! HTTP: a daemon's port, which hyper serves, and the one client, which is `ureq`.

mod client;
#[cfg(feature = "shards")]
pub(crate) mod executor;
mod forward;
#[cfg(feature = "shards")]
mod handler;
#[cfg(feature = "shards")]
pub mod probe;
#[cfg(feature = "shards")]
mod routes;
#[cfg(feature = "shards")]
mod server;

pub use client::{ClientConfig, Trust, client};
pub use forward::forward;
#[cfg(feature = "shards")]
pub use {
    handler::{BearerToken, HttpHandler},
    routes::{HttpRoutes, token_in},
    server::{HttpConnection, HttpListener},
};
