//! Named resources such as GPUs: which the agent has (`inventory`), which a task gets (`pool`, `locks`), and what a container
//! needs in order to use them (`container`).

mod cdi;
pub(crate) mod container;
pub mod inventory;
pub(crate) mod locks;
mod nvidia;
pub(crate) mod pool;
