//! Named resources such as GPUs: which the agent has (`inventory`), which a task gets (`pool`), and what a container
//! needs in order to use them (`container`).

mod cdi;
pub(crate) mod container;
pub mod inventory;
mod nvidia;
pub(crate) mod pool;
