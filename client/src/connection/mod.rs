//! Connections to a cluster's master.
//!
//! A [`Client`] is one connection, and the job or pool that runs on it ends with it. A [`RetryingConnection`] carries
//! requests about what the master stores, and outlasts a restart of the master. Both dial through a `Connector`.

mod bundle;
mod client;
mod connector;
pub mod embedded;
mod retrying;
pub(crate) mod upload;

pub(crate) use self::bundle::{Bundle, HeldBundle};
pub use self::client::Client;
pub(crate) use self::client::agents_once_joined;
pub use self::connector::Options;
pub(crate) use self::connector::{Connector, MASTER_TIMEOUT};
pub use self::retrying::{Pause, RetryingConnection};
pub(crate) use self::retrying::{answer, ask, wraps_connection};
pub(crate) use self::upload::BlobUse;
