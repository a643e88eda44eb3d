//! The handles with which a program, or one of its calls, uses a pool's values and actors.
//!
//! | Module | Job |
//! |---|---|
//! | `submitter` | Putting values, and making calls and actors |
//! | `handles` | A value, and an actor |
//! | `options` | What a call may ask for |
//! | `arguments` | Storing equal large arguments once, and bounding their memory |
//! | `port` | Whether requests go to this process's own driver, or to the client of the pool that this call is in |
//! | `own_port`, `nested_port` | Those two |

mod arguments;
mod handles;
mod nested_port;
mod options;
mod own_port;
mod port;
mod submitter;

pub use self::handles::{Actor, Value};
pub(crate) use self::nested_port::NestedPort;
pub(super) use self::options::apply_terms;
pub use self::options::{BadOption, CallOptions};
pub(crate) use self::own_port::OwnPort;
pub(super) use self::own_port::is_full;
pub(crate) use self::port::PoolPort;
pub use self::submitter::Submitter;
