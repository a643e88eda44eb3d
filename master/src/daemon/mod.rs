//! A master as a process: its files, its ports and its threads.

pub(crate) mod parts;
pub(crate) mod ports;
pub(crate) mod serve;
pub(crate) mod state_dir;
pub(crate) mod threads;
