//! The parts of a task's process: its arguments, its environment, its container, and what it inherits.

pub(super) mod command;
pub(super) mod container;
pub(super) mod environment;
pub(super) mod inheritance;
pub(super) mod network;
