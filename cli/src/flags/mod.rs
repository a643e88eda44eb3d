//! The parts of the command line that several commands share: task flags, value parsers, help and parse errors.

pub mod command;
pub mod errors;
mod foreign;
pub mod help;
pub mod spec;
pub mod task;
pub mod values;
